"""The errors of a query, and the conversion of DuckDB's exceptions to them."""

import re

from nightgate.core.errors import CannotRun, Fault, NightgateError
from nightgate.core.schema import INTERNAL_COLUMN_PREFIX

MAX_MESSAGE_LENGTH = 600
UNKNOWN_COLUMN_PATTERN = r"(?i)column.*(not found|named|does not exist|before it is defined)"


class QueryError(CannotRun):
    """DuckDB could not bind or execute a query."""


class QueryTimeoutError(QueryError):
    """A query ran for longer than `query_timeout`."""


class UnknownColumnError(QueryError):
    """A query names a column that does not exist."""


class ColumnTypeError(QueryError):
    """A query uses a text column where another type is required."""


class DiskFullError(Fault):
    """DuckDB could not write an output or spill file."""


def convert_query_error(error: Exception, can_show_values: bool) -> NightgateError:
    """Convert DuckDB's `error`. Unless `can_show_values`, omit text that may quote a value."""
    import duckdb

    message = " ".join(re.split(r"\n+LINE \d+:|\n\tCandidate functions", str(error))[0].split())
    message = re.sub(rf'(, )?"[^"]*{INTERNAL_COLUMN_PREFIX}[^"]*"', "", message)
    message = message.removesuffix(" Candidate bindings: ")
    if isinstance(error, duckdb.IOException) and "No space left" in message:
        return DiskFullError(f"The disk is full: {message}")
    static_errors = duckdb.BinderException | duckdb.CatalogException | duckdb.ParserException
    if not (can_show_values or isinstance(error, static_errors)):
        message = message.split(":")[0] + " (the rest may quote a private value)"
    error_class = QueryError
    if isinstance(error, duckdb.BinderException) and "VARCHAR" in message:
        message += " A column is text unless `columns` gives it a type."
        error_class = ColumnTypeError
    if re.search(UNKNOWN_COLUMN_PATTERN, message):
        error_class = UnknownColumnError
    return error_class(message[:MAX_MESSAGE_LENGTH])
