"""Export of a PostgreSQL query result to a Parquet file."""

from __future__ import annotations

import json
from datetime import date, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from nightgate.core.errors import Fault, UsageError, build_missing_extra_error
from nightgate.core.schema import MAX_DECIMAL_PRECISION
from nightgate.core.sql import parenthesize_sql
from nightgate.ingest.readers.parquet import COLUMN_TYPES_KEY
from nightgate.ingest.sources.patterns import redact_url
from nightgate.ingest.sources.query_parameters import bind_date
from nightgate.ingest.sources.retries import call_with_retries, find_secrets, redact_secrets

if TYPE_CHECKING:
    from psycopg import Column, Connection

FETCH_BATCH_ROWS = 20_000
TYPES = {
    **dict.fromkeys(["int2", "int4", "int8"], "integer"),
    **dict.fromkeys(["float4", "float8"], "double"),
    **{name: name for name in ("numeric", "date", "timestamp", "timestamptz")},
    "bool": "boolean",
}
SESSION_SETUP_SQL = """
    SELECT set_config('TimeZone', $1, true), set_config('DateStyle', 'ISO', true),
           set_config('extra_float_digits', '3', true),
           set_config('standard_conforming_strings', 'on', true),
           set_config('lock_timeout', $2, true), set_config('statement_timeout', $3, true)"""
DEFAULT_LOCK_TIMEOUT = timedelta(minutes=1)
DEFAULT_STATEMENT_TIMEOUT = timedelta(hours=1)
MAX_TIMEOUT_MILLISECONDS = 2**31 - 1


def save_result(
    url: str,
    query: str,
    load_date: date,
    timezone: str,
    target: Path,
    query_timeout: timedelta | None = None,
) -> int:
    """Write the query's result to `target` as Parquet strings, and return the row row_count.

    `query_timeout` replaces both the default lock timeout and the default statement timeout.
    """
    try:
        import psycopg
    except ImportError:
        raise build_missing_extra_error("Reading PostgreSQL", "postgres") from None
    try:
        settings: dict[str, Any] = psycopg.conninfo.conninfo_to_dict(url)
        if "@" in settings.get("host", "") + settings.get("dbname", ""):
            raise psycopg.ProgrammingError  # part of the password, which errors would leak
    except psycopg.Error:
        raise UsageError(
            "The query's `url` is not a PostgreSQL URL. In a password, write @ as %40, / as %2F "
            "and % as %25."
        ) from None
    settings = {"connect_timeout": 20, **settings, "client_encoding": "utf8"}
    description, secrets = f"the query on {redact_url(url)}", list(find_secrets(url, settings))
    sql, has_date = bind_date(query)
    timeouts = (query_timeout or DEFAULT_LOCK_TIMEOUT, query_timeout or DEFAULT_STATEMENT_TIMEOUT)

    def run_query() -> int:
        try:
            with psycopg.connect(**settings, cursor_factory=psycopg.RawCursor) as connection:
                connection.read_only = True
                connection.execute(SESSION_SETUP_SQL, [timezone, *map(_format_timeout, timeouts)])
                return _write_parquet(connection, sql, [load_date] if has_date else [], target)
        except (psycopg.errors.LockNotAvailable, psycopg.errors.QueryCanceled) as error:
            # Not retried, because each attempt would block for the full timeout again.
            is_lock_timeout = isinstance(error, psycopg.errors.LockNotAvailable)
            timeout = timeouts[0] if is_lock_timeout else timeouts[1]
            raise Fault(
                f"PostgreSQL canceled {description}: {error.diag.message_primary}. The timeout is "
                f"{timeout.total_seconds():g} s. Check for a lock on the tables that it reads, "
                "or raise `query_timeout`."
            ) from None
        except psycopg.OperationalError:
            raise
        except psycopg.Error as error:
            error_type = UsageError if isinstance(error, psycopg.ProgrammingError) else Fault
            cause = redact_secrets(error.diag.message_primary or str(error), secrets)
            raise error_type(f"PostgreSQL refused {description}: {cause}") from None

    return call_with_retries(run_query, description, secrets)


def _format_timeout(timeout: timedelta) -> str:
    """Format in milliseconds. PostgreSQL treats 0 as no timeout, and rejects over 32 bits."""
    return str(min(max(1, timeout // timedelta(milliseconds=1)), MAX_TIMEOUT_MILLISECONDS))


def _write_parquet(
    connection: Connection[Any], sql: str, parameters: list[date], target: Path
) -> int:
    from psycopg import RawServerCursor

    sql = parenthesize_sql(sql)
    # A prepared query is limited to one statement, so it cannot end the read-only transaction.
    probe = connection.execute(f"SELECT * FROM {sql} AS q LIMIT 0", parameters, prepare=True)
    columns = probe.description or []
    types = [_get_column_type(connection, column) for column in columns]
    digits = {index: (0, 0) for index, name in enumerate(types) if name == "numeric"}
    aliases = [f"c{index}" for index in range(len(columns))]
    texts = ", ".join(f'{alias}::text COLLATE "C"' for alias in aliases)
    # Sort, so that the file's bytes do not depend on the query plan.
    ordered = f"SELECT {texts} FROM {sql} AS q({', '.join(aliases)}) ORDER BY {texts}"
    schema = pa.schema([(column.name, pa.string()) for column in columns])
    row_count = 0
    target.parent.mkdir(parents=True, exist_ok=True)
    with (
        RawServerCursor(connection, "nightgate") as cursor,
        target.open("wb") as file,
        pq.ParquetWriter(file, schema) as writer,
    ):
        cursor.execute(ordered, parameters)
        while rows := cursor.fetchmany(FETCH_BATCH_ROWS):
            arrays = [pa.array(values, pa.string()) for values in zip(*rows, strict=True)]
            writer.write_batch(pa.record_batch(arrays, schema=schema))
            for index, maxima in digits.items():
                digits[index] = _update_max_digits(arrays[index], *maxima)
            row_count += len(rows)
        for index, (integer_digits, scale) in digits.items():
            is_decimal = integer_digits + scale <= MAX_DECIMAL_PRECISION
            types[index] = f"decimal({MAX_DECIMAL_PRECISION},{scale})" if is_decimal else "text"
        writer.add_key_value_metadata({COLUMN_TYPES_KEY: json.dumps(types)})
    return row_count


def _get_column_type(connection: Connection[Any], column: Column) -> str:
    info = connection.adapters.types.get(column.type_code)
    # `get` also resolves an array's OID, to its element type.
    name = TYPES.get(info.name, "text") if info and info.oid == column.type_code else "text"
    precision, scale = column.precision or 0, column.scale or 0
    if name == "numeric" and 0 < precision <= MAX_DECIMAL_PRECISION and 0 <= scale <= precision:
        return f"decimal({precision},{scale})"
    return name


def _update_max_digits(numbers: pa.Array, integer_digits: int, scale: int) -> tuple[int, int]:
    """Return the running maxima of integer digits and scale, for an unconstrained numeric."""

    def get_max_length(strip_regex: str) -> int:
        stripped = pc.replace_substring_regex(numbers, strip_regex, "")
        return pc.max(pc.binary_length(stripped)).as_py() or 0

    return max(integer_digits, get_max_length(r"^-|\..*")), max(scale, get_max_length(r"^[^.]*\.?"))
