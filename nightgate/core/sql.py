"""SQL quoting and DuckDB connection settings."""

import re
from pathlib import Path
from typing import Any

# DuckDB would otherwise download an extension for a query that names one.
NO_EXTENSIONS: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
}
# DuckDB's default calendar follows the process locale: under th_TH it is the Buddhist one.
GREGORIAN_CALENDAR = "SET GLOBAL Calendar = 'gregorian'"


def quote_identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def quote_qualified_name(name: str) -> str:
    """Quote a table's `name` or `schema.name`."""
    return ".".join(map(quote_identifier, name.split(".", 1)))


def literal(value: object) -> str:
    return "'" + str(value).replace("'", "''") + "'"


def escape_glob(path: Path | str) -> str:
    """Escape glob characters in `path`, because DuckDB expands every path as a glob."""
    return re.sub(r"[\[*?]", r"[\g<0>]", str(path))


def parenthesize_sql(sql: str) -> str:
    """Wrap user SQL as one operand. The newline terminates a trailing `--` comment."""
    return f"({sql.strip().rstrip(';')}\n)"


def build_parquet_scan(patterns: list[str], options: str = "") -> str:
    files = ", ".join(map(literal, patterns))
    # Without can_have_nan, DuckDB prunes row groups by statistics that exclude NaN.
    defaults = "union_by_name = true, hive_partitioning = false, can_have_nan = true"
    return f"read_parquet([{files}], {defaults}{options})"
