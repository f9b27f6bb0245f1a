"""Compute the rows of upsert tables, models and metrics, reusing the stored rows that are valid."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from tempfile import mkdtemp

from nightgate.config.project import Project
from nightgate.core.errors import CannotRun
from nightgate.core.schema import INTERNAL_COLUMN_PREFIX, LOAD_DATE, normalize_name
from nightgate.core.sql import parenthesize_sql, quote_identifier
from nightgate.warehouse.session import Session
from nightgate.warehouse.sql_analysis import find_date_lineage, find_volatile_call
from nightgate.warehouse.sql_parsing import find_table_names
from nightgate.warehouse.store import Store
from nightgate.warehouse.tables import derived
from nightgate.warehouse.tables.data_files import UNPARTITIONED_KEY
from nightgate.warehouse.tables.definitions import (
    DERIVED_PREFIX,
    HISTORY_SUFFIX,
    Table,
    build_files_select,
)
from nightgate.warehouse.tables.derived import TableVersion, compute_fingerprint

OUTPUT_VIEW = f"{INTERNAL_COLUMN_PREFIX}output"
# A counter that every run increments, so that SQL which reads the clock is recomputed.
VOLATILE_EPOCH_KEY = "volatile_epoch"
# DuckDB's Parquet writer rounds, rejects or changes values of these types.
LOSSY_TYPE_PATTERN = re.compile(r"\b(U?HUGEINT|VARINT|INTERVAL|BIT|TIME WITH TIME ZONE)\b")


class MissingInputError(CannotRun):
    """A model or metric reads a table that the store does not have."""


def read_stored_version(store: Store, name: str) -> TableVersion | None:
    """Return the published loads of the dataset `name`, or the stored copy of a reference."""
    if not (table := store.get_table(name)):
        return None
    # One read of the ledger, since another dataset's commit may run at the same time.
    records = store.list_data_files(table.name)
    files = {record.key: f"{store.home}/{record.path}" for record in records}
    checksums = {record.key: record.checksum for record in records}
    if LOAD_DATE in table.columns:
        return TableVersion.from_loads(table, files, checksums)
    return TableVersion(table, files, checksums[UNPARTITIONED_KEY]) if files else None


class Materializer:
    """Computes each derived table at most once, into files under `temp_directory`.

    `queries` has the SQL of the models and metrics by name. `get_source` returns a dataset's loads
    or a reference, by normalized name. Nothing is written to the store.
    """

    def __init__(
        self,
        project: Project,
        store: Store,
        temp_directory: Path,
        queries: Mapping[str, str],
        get_source: Callable[[str], TableVersion | None],
    ) -> None:
        self._project, self._store, self._temp_directory = project, store, temp_directory
        self._queries, self._get_source = queries, get_source
        self.new_row_count = 0
        """The count of proposed rows, which scales the query timeout."""
        self.precomputed: Mapping[str, TableVersion] = {}
        """Unsaved results of another instance by name, reused if their fingerprints match."""
        self._query_names = {normalize_name(name): name for name in queries}
        self._results: dict[str, TableVersion | CannotRun] = {}
        self.derived_versions: dict[str, TableVersion] = {}
        """The derived tables that were requested, directly or as inputs, by name."""

    @cached_property
    def _session(self) -> Session:
        """A session of its own, since each query binds the same names to different files."""
        project, directory = self._project, Path(mkdtemp(dir=self._temp_directory))
        session = Session(
            directory, project.timezone, project.memory_limit, self._store.tables_directory
        )
        session.can_show_values = project.samples and not project.private_names
        return session

    def close(self) -> None:
        if "_session" in vars(self):
            self._session.close()

    def get_version(self, name: str) -> TableVersion:
        """Return the rows that SQL reads as `name`. Raise CannotRun if they cannot be computed."""
        key = normalize_name(name)
        if key not in self._results:
            # Published SQL of different ages can form a cycle.
            self._results[key] = MissingInputError(f"{name} reads itself.")
            try:
                self._results[key] = self._resolve_name(key)
            except CannotRun as error:
                self._results[key] = error
        if isinstance(result := self._results[key], CannotRun):
            raise result
        return result

    def _resolve_name(self, key: str) -> TableVersion:
        if name := self._query_names.get(key):
            self.derived_versions[name] = self._compute_query(name)
            return self.derived_versions[name]
        if not (source := self._get_source(key)):
            loads = self._get_source(key.removesuffix(HISTORY_SUFFIX))
            if loads and loads.table.mode == "snapshot":
                return loads
            raise MissingInputError(f"There is no table {key}.")
        if source.table.mode == "snapshot":
            newest = dict(sorted(source.date_fingerprints.items())[-1:])
            return replace(source.filter_dates(newest), date_fingerprints=newest)
        if source.table.mode == "upsert":
            self.derived_versions[source.table.name] = self._compute_upsert(source)
            return self.derived_versions[source.table.name]
        return source

    def _find_version(
        self, name: str, fingerprint: str, dates: Mapping[str, str]
    ) -> TableVersion | None:
        """Return the precomputed rows of `name` if they match, or else its stored rows."""
        if (version := self.precomputed.get(name)) and version.matches(fingerprint, dates):
            return version
        return derived.read_derived_version(self._store, name)

    def _compute_upsert(self, loads: TableVersion) -> TableVersion:
        table = loads.table
        stored = self._find_version(table.name, loads.fingerprint, loads.date_fingerprints)
        dates = derived.find_unmerged_dates(stored, loads) if stored else None
        if stored and dates == []:
            return stored
        if stored and dates and derived.is_intact(self._store, stored.table.name, stored.files):
            newer = self._link_files(loads.filter_dates(dates))
            # The keys of one load are unique, so it needs no deduplication.
            newer_select = (
                newer.build_select()
                if len(dates) == 1
                else build_files_select(table, newer.files, table.name)
            )
            select = derived.build_merge_select(table, stored.build_select(), newer_select)
        else:
            select = build_files_select(table, self._link_files(loads).files, table.name)
        # `query_timeout` is for users' SQL.
        self._session.timeout_seconds = math.inf
        return TableVersion(
            Table(DERIVED_PREFIX + table.name, table.columns),
            {UNPARTITIONED_KEY: self._write_rows(select)},
            loads.fingerprint,
            loads.date_fingerprints,
            written_keys=frozenset({UNPARTITIONED_KEY}),
        )

    def _compute_query(self, name: str) -> TableVersion:
        sql = self._queries[name]
        inputs = {key: self.get_version(key) for key in sorted(find_table_names(sql))}
        is_volatile = find_volatile_call(sql) is not None
        date_columns = {
            key: source.date_column
            for key, source in inputs.items()
            if source.date_column and source.date_fingerprints and not is_volatile
        }
        dated_input, date_column = find_date_lineage(sql, date_columns) or (None, None)
        fingerprint = compute_fingerprint(
            sql,
            self._project.timezone,
            is_volatile and self._store.ledger.get_setting(VOLATILE_EPOCH_KEY),
            dated_input,
            [
                (source.fingerprint, key == dated_input or sorted(source.date_fingerprints.items()))
                for key, source in inputs.items()
            ],
        )
        dates = inputs[dated_input].date_fingerprints if dated_input else {}
        stored = self._find_version(name, fingerprint, dates)
        if stored and stored.matches(fingerprint, dates):
            return stored
        retained = self._find_reusable_rows(stored, fingerprint, dates)
        stale_dates = dates.keys() - (retained.date_fingerprints if retained else ())
        selects = {
            key: self._link_files(source).build_select()
            for key, source in inputs.items()
            if key != dated_input
        }
        if dated_input:
            selects[dated_input] = self._link_files(inputs[dated_input]).build_dates_select(
                stale_dates
            )
        columns, file = self._write_query(sql, selects)
        table = Table(DERIVED_PREFIX + name, columns)
        files = {UNPARTITIONED_KEY: file}
        version = TableVersion(table, files, fingerprint, dates, date_column, frozenset(files))
        return self._partition_by_month(version, stored, retained) if dated_input else version

    def _find_reusable_rows(
        self, stored: TableVersion | None, fingerprint: str, dates: Mapping[str, str]
    ) -> TableVersion | None:
        """Return `stored` with only the dates whose rows are still valid."""
        if not stored or stored.fingerprint != fingerprint:
            return None
        changed_dates = {key for key, _ in stored.date_fingerprints.items() ^ dates.items()}
        # These files are rewritten, which would give damaged rows a valid checksum.
        rewritten_files = stored.filter_dates(changed_dates).files
        if not derived.is_intact(self._store, stored.table.name, rewritten_files):
            return None
        return replace(
            stored, date_fingerprints=dict(stored.date_fingerprints.items() & dates.items())
        )

    def _partition_by_month(
        self, computed: TableVersion, stored: TableVersion | None, retained: TableVersion | None
    ) -> TableVersion:
        """Combine the `computed` dates with the `retained` dates of `stored`, in a file per month.

        A file per date would slow down readers, and a single file would be rewritten for each load.
        """
        assert computed.date_column
        dates_by_month = defaultdict(set)
        for date_key in computed.date_fingerprints:
            dates_by_month[derived.get_month(date_key)].add(date_key)
        retained_dates = set(retained.date_fingerprints if retained else ())
        stored_dates = stored.date_fingerprints.keys() if stored else set()
        changed_dates = {*stored_dates, *computed.date_fingerprints} - retained_dates
        written_keys = dates_by_month.keys() & map(derived.get_month, changed_dates)
        files = dict(retained.files if retained else {})
        for month in written_keys:
            if len(dates_by_month) == 1 and not retained_dates:
                files[month] = computed.files[UNPARTITIONED_KEY]
                continue
            dates = dates_by_month[month]
            condition = derived.build_date_condition(computed.date_column, dates - retained_dates)
            selects = [retained.build_dates_select(dates & retained_dates)] if retained else []
            selects.append(f"FROM ({computed.build_select()}) WHERE {condition}")
            files[month] = self._write_columns(" UNION ALL ".join(selects), computed.table.columns)
        return replace(
            computed,
            files={month: files[month] for month in dates_by_month},
            written_keys=frozenset(written_keys),
        )

    def _write_query(self, sql: str, selects: Mapping[str, str]) -> tuple[dict[str, str], str]:
        """Run `sql` on the tables `selects`. Return its column types and the file of its rows."""
        session, select = self._session, f"FROM {parenthesize_sql(sql)}"
        session.replace_tables({key: partial(str, query) for key, query in selects.items()})
        session.timeout_seconds = self._project.get_query_timeout_seconds(
            self.new_row_count + self._store.ledger.count_live_rows()
        )
        columns = {
            name: "VARCHAR" if column_type.startswith("ENUM(") else column_type
            for name, column_type in session.describe_sql_types(select).items()
        }
        return columns, self._write_columns(select, columns)

    def _write_columns(self, select: str, columns: Mapping[str, str]) -> str:
        casts = ", ".join(
            f"CAST({quote_identifier(name)} AS {_get_storage_type(column_type)}) "
            f"AS {quote_identifier(name)}"
            for name, column_type in columns.items()
        )
        return self._write_rows(f"SELECT {casts} FROM ({select})")

    def _write_rows(self, select: str) -> str:
        """Write the rows of `select`, which may scan files, to a new file."""
        self._session.register_table(OUTPUT_VIEW, lambda: select)
        return str(self._session.write_parquet(f"FROM {OUTPUT_VIEW}")[0])

    def _link_files(self, version: TableVersion) -> TableVersion:
        return link_files(version, self._store, self._session)


def link_files(version: TableVersion, store: Store, session: Session) -> TableVersion:
    """Return `version` with paths that `session` may read."""
    directory = f"{store.tables_directory}/"
    files = {
        key: file if file.startswith(directory) else str(session.link_file(Path(file)))
        for key, file in version.files.items()
    }
    return replace(version, files=files)


def _get_storage_type(column_type: str) -> str:
    """Return a type that Parquet stores exactly, and that readers cast back to `column_type`."""
    if column_type == "HUGEINT":
        return "DECIMAL(38,0)"
    return "VARCHAR" if LOSSY_TYPE_PATTERN.search(column_type) else column_type
