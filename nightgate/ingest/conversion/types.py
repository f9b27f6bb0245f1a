"""Mapping between Arrow types and column types, and formatting of values as text."""

import json
from collections.abc import Iterable
from decimal import Decimal
from functools import cache

import pyarrow as pa

from nightgate.core.errors import ExportReadError
from nightgate.core.schema import DECIMAL, MAX_DECIMAL_PRECISION
from nightgate.ingest import limits
from nightgate.ingest.conversion import arrays
from nightgate.ingest.conversion import compute as pc
from nightgate.ingest.readers.base import translate_decode_errors

ARROW_TYPES = {
    "text": pa.string(),
    "integer": pa.int64(),
    "double": pa.float64(),
    "boolean": pa.bool_(),
    "date": pa.date32(),
    "timestamp": pa.timestamp("us"),
    "timestamptz": pa.timestamp("us", "UTC"),
}
LONG_INTEGER = "decimal(38,0)"
TEXTS = (pa.string(), pa.large_string(), pa.string_view())


@cache
def to_arrow_type(column_type: str) -> pa.DataType:
    if sizes := DECIMAL.fullmatch(column_type):
        return pa.decimal128(int(sizes[1]), int(sizes[2]))
    return ARROW_TYPES[column_type]


def to_column_type(data_type: pa.DataType) -> str | None:
    """Return the column type that holds these values, or None if they can only be null."""
    if pa.types.is_dictionary(data_type):
        return to_column_type(data_type.value_type)
    if pa.types.is_integer(data_type):
        return LONG_INTEGER if data_type == pa.uint64() else "integer"
    if pa.types.is_decimal(data_type):
        precision, scale = data_type.precision, data_type.scale
        if 0 <= scale <= precision <= MAX_DECIMAL_PRECISION:
            return f"decimal({precision},{scale})"
    if pa.types.is_timestamp(data_type):
        return "timestamptz" if data_type.tz else "timestamp"
    if pa.types.is_floating(data_type):
        return "double"
    if pa.types.is_date(data_type):
        return "date"
    if pa.types.is_boolean(data_type):
        return "boolean"
    _check_nesting(data_type, 0)
    return None if pa.types.is_null(data_type) else "text"


def _check_nesting(data_type: pa.DataType, depth: int) -> None:
    if depth > limits.MAX_NESTING_DEPTH:
        raise ExportReadError(
            f"a column nests deeper than {limits.MAX_NESTING_DEPTH} levels, the limit"
        )
    for index in range(data_type.num_fields):
        _check_nesting(data_type.field(index).type, depth + 1)


def find_common_type(types: Iterable[str | None]) -> str | None:
    """Return the type that holds values of all these types."""
    distinct = set(filter(None, types))
    if len(distinct) <= 1:
        return distinct.pop() if distinct else None
    if distinct == {"date", "timestamp"}:
        return "timestamp"
    if distinct <= {"date", "timestamp", "timestamptz"}:
        return "timestamptz"
    exact = [DECIMAL.fullmatch(name.replace("integer", "decimal(19,0)")) for name in distinct]
    sizes = [(int(match[1]), int(match[2])) for match in exact if match]
    if len(sizes) + ("double" in distinct) < len(distinct):
        return "text"
    if "double" in distinct:
        return "double"
    scale = max(scale for _, scale in sizes)
    return f"decimal({min(38, scale + max(p - s for p, s in sizes))},{scale})"


def as_text(values: pa.Array) -> pa.Array:
    """Convert `values` to strings, with nested values as JSON."""
    data_type = values.type
    if data_type == pa.string():
        return values
    if pa.types.is_timestamp(data_type):
        text = values.view(pa.timestamp(data_type.unit)).cast(pa.string())
        text = pc.replace_substring_regex(text, r"\.0+$|(\.\d*[1-9])0+$", r"\1")
        return pc.replace_substring_regex(text, "(.)$", r"\1Z") if data_type.tz else text
    if pa.types.is_floating(data_type):  # Arrow formats integers of 11+ digits with an exponent
        whole = arrays.mask_rows(values, is_whole(values)).cast(pa.int64(), safe=False)
        return pc.coalesce(whole.cast(pa.string()), values.cast(pa.string()))
    is_castable = pa.types.is_decimal(data_type) or pa.types.is_time(data_type)
    if is_castable or data_type in TEXTS or to_column_type(data_type) != "text":
        return values.cast(pa.string())
    serialize = to_json_text if pa.types.is_nested(data_type) else _format_scalar
    with translate_decode_errors(f"column of type {data_type}"):
        items = values.to_pylist(maps_as_pydicts="strict")
    return arrays.from_strings([None if value is None else serialize(value) for value in items])


def is_whole(floats: pa.Array) -> arrays.Mask:
    """Return a mask of the floats that are exactly representable integers."""
    exact_below = arrays.from_strings([str(2**53 if floats.type == pa.float64() else 2**24)])
    is_small = pc.less(pc.abs(floats), exact_below.cast(floats.type)[0])
    return arrays.to_mask(pc.and_(is_small, pc.equal(pc.floor(floats), floats)))


class Number(str):
    """The source text of a JSON number."""

    __slots__ = ()


def to_json_text(value: object, depth: int = 0) -> str:
    """Serialize `value` as JSON. Unlike `json.dumps`, keep every digit of a number."""
    if isinstance(value, dict | list | tuple) and depth >= limits.MAX_NESTING_DEPTH:
        raise RecursionError
    if isinstance(value, dict):
        pairs = ((_encode(_format_scalar(k)), to_json_text(v, depth + 1)) for k, v in value.items())
        return "{" + ",".join(map(":".join, pairs)) + "}"
    if isinstance(value, pa.MonthDayNano):  # a named tuple, which would become an array
        return _encode(_format_scalar(value))
    if isinstance(value, list | tuple):
        return "[" + ",".join(to_json_text(item, depth + 1) for item in value) + "]"
    if isinstance(value, Number | Decimal):
        return str(value)
    return _encode(value)


def format_interval(months: int, days: int, nanoseconds: int) -> str:
    """Format an interval for DuckDB and PostgreSQL, such as `1 month 2 days 03:00:00`."""
    years = int(months / 12)
    counts = {"year": years, "month": months - 12 * years, "day": days}
    parts = [f"{n} {unit}{'' if abs(n) == 1 else 's'}" for unit, n in counts.items() if n]
    if nanoseconds or not parts:
        seconds, fraction = divmod(abs(nanoseconds), 10**9)
        clock = f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}.{fraction:09}"
        parts.append(("-" if nanoseconds < 0 else "") + clock.rstrip("0").rstrip("."))
    return " ".join(parts)


def _format_scalar(value: object) -> str:
    if isinstance(value, pa.MonthDayNano):
        return format_interval(*value)
    if not isinstance(value, bytes):
        return str(value)
    try:
        return value.decode()
    except UnicodeDecodeError:
        return f"\\x{value.hex()}"


_encode = json.JSONEncoder(ensure_ascii=False, default=_format_scalar).encode
