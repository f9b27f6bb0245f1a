"""An in-memory DuckDB database for users' SQL, restricted to reading registered tables."""

from __future__ import annotations

import logging
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from threading import Event, Lock, RLock, Thread
from typing import TYPE_CHECKING, Any, cast

import duckdb

from nightgate.core.schema import (
    FILE_INDEX_COLUMN,
    INTERNAL_COLUMN_PREFIX,
    ROW_NUMBER_COLUMN,
    normalize_name,
)
from nightgate.core.sql import (
    GREGORIAN_CALENDAR,
    NO_EXTENSIONS,
    build_parquet_scan,
    escape_glob,
    literal,
    quote_identifier,
    quote_qualified_name,
)
from nightgate.ingest.staged import PARQUET_ROW_INDEX, StagedLoad
from nightgate.warehouse.query_errors import QueryTimeoutError, convert_query_error
from nightgate.warehouse.sql_parsing import find_table_names

if TYPE_CHECKING:
    import pyarrow as pa
    from numpy.typing import NDArray

sql_logger = logging.getLogger(f"{__name__}.sql")

PUBLISHED_SCHEMA = "published"
TIMEOUT_POLL_SECONDS = 0.25
# Up to this cell count, copying into DuckDB is faster than setting up an Arrow scan.
MAX_COPIED_CELLS = 200_000
DUCKDB_TYPES = {
    "VARCHAR": "text",
    "BOOLEAN": "boolean",
    "DATE": "date",
    "DOUBLE": "double",
    "FLOAT": "double",
    "TIMESTAMP": "timestamp",
    "TIMESTAMP WITH TIME ZONE": "timestamptz",
}


class Session:
    """Runs queries over registered tables. A table becomes a view when a query first reads it.

    It is thread-safe, and can read files only under `temp_directory` and `tables_directory`. The
    query methods raise `InvalidQueryError`, `QueryError` or `DiskFullError`.
    """

    def __init__(
        self,
        temp_directory: Path,
        timezone: str,
        memory_limit: str | None = None,
        tables_directory: Path | None = None,
    ) -> None:
        self.temp_directory = temp_directory
        self.timezone = timezone
        self.timeout_seconds = 60.0
        self.can_show_values = True
        self.cached_references: dict[str, StagedLoad] = {}
        """Staged references by name, reused for every load that this session evaluates."""
        self._tables: dict[str, tuple[str, Callable[[], str]]] = {}
        self._views: dict[str, str] = {}
        self._current_views: set[str] = set()
        self._arrow_scans: dict[str, tuple[str, pa.Table]] = {}
        self._catalog_lock, self._deadline_lock, self._closed = RLock(), Lock(), Event()
        self._deadlines: dict[duckdb.DuckDBPyConnection, float] = {}
        # Connect in the background, so that the caller can start reading the export.
        executor = ThreadPoolExecutor(max_workers=1)
        self._connection = executor.submit(
            _open_database, temp_directory, timezone, memory_limit, tables_directory
        )
        executor.shutdown(wait=False)
        # One watchdog per session: a `threading.Timer` per query would start a thread for each.
        Thread(target=self._watch_deadlines, daemon=True).start()

    @property
    def _database(self) -> duckdb.DuckDBPyConnection:
        return self._connection.result()

    def close(self) -> None:
        self._closed.set()
        self._database.close()

    def replace_tables(self, tables: Mapping[str, Callable[[], str]]) -> None:
        """Replace all tables with `tables`, which maps a name to a function that builds its SQL."""
        if self._views:
            self._database.execute("".join(f"DROP VIEW {view};" for view in self._views.values()))
            self._views = {}
        self.release_scans()
        self._tables, self._current_views = {}, set()
        for name, select in tables.items():
            self.register_table(name, select)

    def register_table(self, name: str, select: Callable[[], str]) -> None:
        self._tables[normalize_name(name)] = (name, select)
        self._current_views.discard(normalize_name(name))

    def scan(self, staged: StagedLoad, row_indices: Sequence[int] = ()) -> str:
        """Return a FROM item for the rows of `staged` at `row_indices`, or for all if empty."""
        if not isinstance(data := staged.data, Path):
            import pyarrow as pa

            rows = [data.slice(index, 1) for index in row_indices]
            return self.scan_arrow(pa.concat_tables(rows).combine_chunks() if rows else data)
        source = build_parquet_scan([escape_glob(self.link_file(data))])
        columns = "*"
        if staged.in_place:
            columns += f", {PARQUET_ROW_INDEX} + 1 AS {ROW_NUMBER_COLUMN}, 0 AS {FILE_INDEX_COLUMN}"
        if row_indices:
            source += f" WHERE {PARQUET_ROW_INDEX} IN ({', '.join(map(str, row_indices))})"
        return f"(SELECT {columns} FROM {source})"

    def scan_arrow(self, table: pa.Table) -> str:
        """Return the name under which SQL can read `table`, until `release_scans`."""
        name = f"{INTERNAL_COLUMN_PREFIX}arrow_{id(table)}"
        with self._catalog_lock:
            if name not in self._arrow_scans:
                is_small = table.num_rows * table.num_columns <= MAX_COPIED_CELLS
                if is_small:
                    self._database.from_arrow(table.__arrow_c_stream__()).create(name)
                else:
                    rows = self._database.from_arrow(table)
                    rows.select(", ".join(map(_disable_filter_pushdown, table.schema))).create_view(
                        name
                    )
                self._arrow_scans[name] = "TABLE" if is_small else "VIEW", table
        return name

    def link_file(self, file: Path) -> Path:
        """Return a symbolic link to `file` in `temp_directory`, where DuckDB may read it."""
        link = self._make_temp_path()
        link.symlink_to(file.resolve())
        return link

    def _make_temp_path(self) -> Path:
        return self.temp_directory / f"{os.urandom(8).hex()}.parquet"

    def release_scans(self) -> None:
        """Drop the Arrow scans, except those of `cached_references`."""
        for name, (object_type, table) in list(self._arrow_scans.items()):
            if not any(table is staged.data for staged in self.cached_references.values()):
                del self._arrow_scans[name]
                self._database.execute(f"DROP {object_type} {name}")

    def prepare(self, query: str) -> str:
        """Validate `query`, create the views that it reads, and return it."""
        with self._catalog_lock:
            table_names = find_table_names(query, self._database)
            for key in sorted(table_names & self._tables.keys() - self._current_views):
                name, select = self._tables[key]
                view = quote_qualified_name(name)
                statement = f"CREATE OR REPLACE VIEW {view} AS {select()}"
                with self._open_cursor(statement) as cursor:
                    cursor.execute(statement)
                self._views[key] = view
                self._current_views.add(key)
        return query

    def fetch_rows(self, query: str) -> list[tuple[Any, ...]]:
        with self._open_cursor(self.prepare(query)) as cursor:
            return cursor.execute(query).fetchall()

    def fetch_arrow(self, query: str) -> pa.Table:
        with self._open_cursor(self.prepare(query)) as cursor:
            # `execute` would stream the result, mostly on one core.
            return cursor.sql(query).to_arrow_table()

    def fetch_numpy(self, query: str) -> NDArray[Any]:
        """Return the only column of `query`, which must be numeric and have no NULLs."""
        with self._open_cursor(self.prepare(query)) as cursor:
            [column] = cursor.sql(query).fetchnumpy().values()
        return cast("NDArray[Any]", column)

    def describe_columns(self, query: str) -> dict[str, str]:
        """Return the closest column type of each output column, without executing `query`."""
        types = self.describe_sql_types(query)
        return {name: _to_column_type(duckdb_type) for name, duckdb_type in types.items()}

    def describe_sql_types(self, query: str) -> dict[str, str]:
        """Return the DuckDB type of each output column, without executing `query`."""
        with self._open_cursor(self.prepare(query)) as cursor:
            rows = cursor.execute(f"DESCRIBE {query}").fetchall()
        return {name: duckdb_type for name, duckdb_type, *_ in rows}

    def write_parquet(self, query: str) -> tuple[Path, int]:
        """Write the rows of `query` to a temporary Parquet file. Return its path and row count."""
        path = self._make_temp_path()
        with self._open_cursor(self.prepare(query)) as cursor:
            [(row_count,)] = cursor.execute(f"COPY ({query}) TO {literal(path)}").fetchall()
        return path, row_count

    @contextmanager
    def _open_cursor(self, sql: str) -> Iterator[duckdb.DuckDBPyConnection]:
        """Log `sql`, and yield a cursor for it that is interrupted after `timeout_seconds`."""
        sql_logger.debug("%s", sql)
        with self._catalog_lock:
            cursor = self._database.cursor()
        self._deadlines[cursor] = time.monotonic() + self.timeout_seconds
        try:
            yield cursor
        except duckdb.InterruptException as error:
            raise QueryTimeoutError(
                f"The query was stopped after {self.timeout_seconds:g} s. "
                "Make it cheaper, or raise `query_timeout`."
            ) from error
        except duckdb.Error as error:
            # Not chained: DuckDB's message may quote a private value.
            raise convert_query_error(error, self.can_show_values) from None
        finally:
            with self._deadline_lock:
                del self._deadlines[cursor]
            cursor.close()

    def _watch_deadlines(self) -> None:
        while not self._closed.wait(TIMEOUT_POLL_SECONDS):
            with self._deadline_lock:
                for cursor, deadline in list(self._deadlines.items()):
                    if time.monotonic() > deadline:
                        cursor.interrupt()


def _open_database(
    temp_directory: Path, timezone: str, memory_limit: str | None, tables_directory: Path | None
) -> duckdb.DuckDBPyConnection:
    directories = filter(None, [temp_directory, tables_directory])
    allowed = {form for path in directories for form in (str(path), escape_glob(path))}
    database = duckdb.connect(
        config={
            **NO_EXTENSIONS,
            "python_enable_replacements": False,
            "temp_directory": str(temp_directory / "spill"),
            **({"memory_limit": memory_limit} if memory_limit else {}),
        }
    )
    return database.execute(f"""
        {GREGORIAN_CALENDAR};
        SET GLOBAL TimeZone = {literal(timezone)};
        SET enable_external_file_cache = false;
        SET allowed_directories = [{", ".join(map(literal, allowed))}];
        SET enable_external_access = false;
        CREATE SCHEMA {PUBLISHED_SCHEMA}""")


def _disable_filter_pushdown(field: pa.Field) -> str:
    """Wrap a double column: filters pushed down to Arrow do not order NaN above every number."""
    name = quote_identifier(field.name)
    return f"greatest({name}) AS {name}" if str(field.type) == "double" else name


def _to_column_type(duckdb_type: str) -> str:
    if re.fullmatch(r"U?(TINY|SMALL|BIG|HUGE)?INT(EGER)?", duckdb_type):
        return "integer"
    return DUCKDB_TYPES.get(duckdb_type, duckdb_type.lower())
