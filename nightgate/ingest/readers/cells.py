"""Converts individually typed cells, as in JSON and xlsx, to a text column."""

from collections.abc import Sequence
from datetime import date, datetime
from typing import Any

import pyarrow as pa

from nightgate.core.schema import is_numeric_type
from nightgate.ingest.conversion import arrays
from nightgate.ingest.conversion.blanks import get_blank_mask
from nightgate.ingest.conversion.types import LONG_INTEGER, Number, find_common_type, to_json_text
from nightgate.ingest.readers.base import ExpectedSchema

COLUMN_TYPES = {bool: "boolean", Number: "double", date: "date", datetime: "timestamp"}


def format_cell(value: object) -> str | None:
    """Return `value` as text. Booleans and nested values use JSON syntax."""
    if value is None:
        return None
    return to_json_text(value) if type(value) in (bool, list, dict) else str(value)


def build_text_column(
    values: Sequence[Any], header: str, expected: ExpectedSchema
) -> tuple[pa.Array, str | None]:
    """Return `values` as a text array, and the column type that holds all of them."""
    value_types = set(map(type, values)) - {type(None)}
    declared = expected.get_column(header)
    if expected.options.decimal_mark == "," and declared and is_numeric_type(declared.type):
        values = [value.replace(".", ",") if type(value) is Number else value for value in values]
    is_text = value_types <= {str, Number}
    text = arrays.from_strings(values if is_text else list(map(format_cell, values)))
    if str in value_types:
        strings = text
        if len(value_types) > 1:
            strings = arrays.from_strings([value for value in values if type(value) is str])
        if get_blank_mask(strings, expected.options.null_values).all():
            value_types.remove(str)
    types = [COLUMN_TYPES.get(value_type, "text") for value_type in value_types - {int}]
    if int in value_types:
        integers = [value for value in values if type(value) is int]
        magnitude = max(max(integers), -1 - min(integers))
        wide_type = LONG_INTEGER if magnitude < 10**38 - 1 else "text"
        types.append("integer" if magnitude < 2**63 else wide_type)
    return text, find_common_type(types)
