"""Check builders and type mappings that several importers share."""

import re
from collections.abc import Mapping, Sequence
from datetime import date
from decimal import Decimal
from math import ceil, floor, inf

import duckdb

from nightgate.checks.thresholds import parse_bound
from nightgate.config.yaml_writer import quote_if_needed
from nightgate.core.schema import normalize_name
from nightgate.core.sql import NO_EXTENSIONS, literal, parenthesize_sql
from nightgate.tools.importers.source import UnsupportedRuleError
from nightgate.tools.importers.target import Block, Table

Limits = Mapping[str, str]
"""Each comparison that must hold, such as {">=": "0"}."""
INCLUSIVE = {">=": ["min"], "<=": ["max"], "=": ["min", "max"]}
FLOATS = r"float\d*|double( precision)?|real"
TYPES = {
    "integer": r"(tiny|small|medium|big)?(int|serial)(eger|\d+)?|long",
    "double": rf"{FLOATS}|number|(big)?numeric|decimal",
    "boolean": r"bool(ean)?",
    "date": r"date",
    "timestamptz": r"timestamp(_?l?tz| with time zone)|datetimeoffset",
    "timestamp": r"timestamp(_ntz| without time zone)?|datetime2?",
    "text": r"n?(var)?char2?|character( varying)?|bpchar|string|text|uuid|time",
}
UNITS = ("second", "minute", "hour", "day", "week")
MAX_DECIMAL_DIGITS = 38
WARN_SEVERITIES = ("warn", "warning", "info")
OUTSIDE = "outside"
"""The `Limits` key that excludes an open interval. Its value is "LOW,HIGH"."""
FRESHNESS_WARNING = (
    "is measured from the dataset's `due` time, not from the time of the run. Set `due` to the "
    "time at which the source tool ran. Values after the due date are ignored, and a column with "
    "no values fails."
)


def map_column_type(sql_type: str) -> str | None:
    """Return the column type for the database type `sql_type`, or None if there is none."""
    lowered = " ".join(sql_type.lower().split())
    if sizes := re.fullmatch(r"(?:decimal|numeric|number) ?\((\d\d?)(?:, ?(\d\d?))?\)", lowered):
        digits, scale = int(sizes[1]), int(sizes[2] or 0)
        if max(scale, 1) <= digits <= MAX_DECIMAL_DIGITS:
            return f"decimal({digits},{scale})"
    base_type = re.sub(r" ?[(\[][\w, ]+[)\]]", "", lowered)
    return next((name for name, pattern in TYPES.items() if re.fullmatch(pattern, base_type)), None)


def record_float(table: Table, column: str, sql_type: str) -> None:
    """Record `column` as floating-point in the source tool if `sql_type` is such a type."""
    if re.match(FLOATS, sql_type.strip().lower()):
        table.float_columns.add(normalize_name(column))


def try_parse_bound(text: str) -> Decimal | date | None:
    """Return `text` as a number or a date, or None if it is neither."""
    try:
        return parse_bound(text)
    except ValueError:
        return None


def build_range_check(table: Table, column: str, limits: Limits) -> Block:
    """Build a check of each value against `limits`, which are numbers, dates or SQL."""
    if bounds := _to_inclusive_bounds(limits):
        if table.get_type(column) != "date":
            bounds = _convert_max_to_midnight(bounds)
        return {"type": "range", "column": column, **bounds}
    declare_from_limits(table, column, limits)
    return build_expression(_format_condition(quote_if_needed(column), limits))


def build_aggregate_check(
    table: Table, aggregate: str, limits: Limits, allow_null: bool = False
) -> Block:
    """Build a check of `aggregate` against `limits`. A NULL result passes only if `allow_null`."""
    if aggregate == "count(*)" and (bounds := _to_inclusive_bounds(_close_count_limits(limits))):
        return {"type": "row_count", **bounds}
    name = _format_condition(aggregate, limits)
    if bounds := _convert_max_to_midnight(_to_inclusive_bounds(limits)):
        if not allow_null:
            return {"type": "metric", "metric": aggregate, **bounds}
        # A `metric` check fails on NULL, so substitute a value that is within the bounds.
        metric = f"coalesce({aggregate}, {_format_bound(next(iter(bounds.values())))})"
        return {"type": "metric", "name": name, "metric": metric, **bounds}
    query = f"SELECT {aggregate} FROM {quote_if_needed(table.name)}"
    return build_scalar_check(query, limits, allow_null) | {"name": name}


def build_scalar_check(query: str, limits: Limits, allow_null: bool = False) -> Block:
    """Build a check of the scalar result of `query`. A NULL result passes only if `allow_null`."""
    inner = parenthesize_sql(query) if "--" in query else f"({query.strip().rstrip(';')})"
    failing = f"NOT coalesce({_format_condition('answer', limits)}, {str(allow_null).lower()})"
    return {"type": "sql", "query": f"FROM (SELECT {inner} AS answer) WHERE {failing}"}


def build_duplicate_check(table: Table, columns: Sequence[str], condition: str = "") -> Block:
    """Build a check that counts duplicate keys. Unlike `unique`, it treats two NULLs as equal."""
    table.key_columns.update(map(normalize_name, columns))
    key = ", ".join(map(quote_if_needed, columns))
    rows = quote_if_needed(table.name) + (f" WHERE {condition}" if condition else "")
    return {"type": "sql", "query": f"SELECT {key} FROM {rows} GROUP BY ALL HAVING count(*) > 1"}


def _convert_max_to_midnight(bounds: dict[str, str]) -> dict[str, str]:
    """Append 00:00:00 to a `max` that is a date, which would otherwise cover the entire day."""
    bound = try_parse_bound(bounds.get("max", ""))
    return bounds | {"max": f"{bound} 00:00:00"} if type(bound) is date else bounds


def _close_count_limits(limits: Limits) -> Limits:
    """Return the inclusive equivalent of exclusive `limits` on an integer, if there is one."""
    parsed = {sign: try_parse_bound(text) for sign, text in limits.items()}
    bounds = {sign: bound for sign, bound in parsed.items() if isinstance(bound, Decimal)}
    if len(bounds) < len(limits) or not bounds.keys() <= {">", "<"}:
        return limits
    closed = {f"{op}=": floor(n) + 1 if op == ">" else ceil(n) - 1 for op, n in bounds.items()}
    if closed.get(">=", -inf) > closed.get("<=", inf):
        return limits
    return {sign: str(count) for sign, count in closed.items()}


def declare_from_limits(table: Table, column: str, limits: Limits) -> None:
    """Declare `column` with the type that `limits` imply, so that it is not compared as text."""
    for bound in map(try_parse_bound, limits.values()):
        if bound is not None:
            table.declare(column, "double" if isinstance(bound, Decimal) else "timestamp")


def build_expression(sql: str) -> Block:
    return {"type": "expression", "sql": sql}


def as_text(table: Table, column: str) -> str:
    """Return SQL for the value of `column` as text."""
    is_text = table.get_type(column) == "text" and table.has_type(column)
    return quote_if_needed(column) if is_text else f"CAST({quote_if_needed(column)} AS VARCHAR)"


def build_regex_check(table: Table, column: str, regex: str, negated: bool = False) -> Block:
    """Build a check that `regex` matches a substring of each value, or of none if `negated`."""
    try:
        with duckdb.connect(config=NO_EXTENSIONS) as connection:
            connection.execute("SELECT regexp_matches('', ?)", [regex])
    except duckdb.Error as error:
        raise UnsupportedRuleError(f"`{regex}` is not an RE2 regular expression.") from error
    if not negated and re.fullmatch(r"\^[^|]*[^|\\]\$", regex):
        return {"type": "pattern", "column": column, "regex": regex}
    condition = f"regexp_matches({as_text(table, column)}, {literal(regex)})"
    return build_expression(f"NOT {condition}" if negated else condition)


def build_freshness_check(table: Table, column: str, count: Decimal, unit: str) -> Block:
    """Build a freshness check with a maximum age of `count` times `unit`."""
    if unit.lower() == "m":
        raise UnsupportedRuleError(f"`{unit}` can mean minutes or months. Write `minutes`.")
    name = next((full for full in UNITS if unit.lower() in (full, full + "s", full[0])), None)
    if name is None:
        raise UnsupportedRuleError(f"`{unit}` is not a fixed length of time.")
    table.declare(column, "timestamp")
    age = f"{count * 7:f}d" if name == "week" else f"{count:f}{name[0]}"
    return {"type": "freshness", "column": column, "max_age": age}


def _to_inclusive_bounds(limits: Limits) -> dict[str, str]:
    """Return `limits` as `min` and `max`, or an empty dict if they have no such form."""
    if any(sign not in INCLUSIVE or try_parse_bound(text) is None for sign, text in limits.items()):
        return {}
    pairs = [(key, text) for sign, text in limits.items() for key in INCLUSIVE[sign]]
    return dict(pairs) if len(dict(pairs)) == len(pairs) else {}


def _format_condition(value: str, limits: Limits) -> str:
    if not limits:
        raise UnsupportedRuleError("it gives no limit.")
    return " AND ".join(_format_comparison(value, sign, text) for sign, text in limits.items())


def _format_comparison(value: str, sign: str, bound: str) -> str:
    if sign == OUTSIDE:
        low, high = bound.split(",")
        return f"({value} <= {low} OR {value} >= {high})"
    return f"{value} {sign} {_format_bound(bound)}"


def _format_bound(bound: str) -> str:
    return literal(bound) if isinstance(try_parse_bound(bound), date) else bound
