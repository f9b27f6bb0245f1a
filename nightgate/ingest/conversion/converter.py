"""Lossless conversion of a column to its declared type. A value that would change is null."""

import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from decimal import Decimal

import numpy as np
import pyarrow as pa

from nightgate.core.errors import ExportReadError
from nightgate.core.schema import Column, is_numeric_type, is_temporal_type
from nightgate.ingest import limits
from nightgate.ingest.conversion import arrays
from nightgate.ingest.conversion import compute as pc
from nightgate.ingest.conversion.blanks import get_blank_mask
from nightgate.ingest.conversion.numbers import Marks, read_numbers
from nightgate.ingest.conversion.timestamps import cast_times, read_times
from nightgate.ingest.conversion.types import as_text, is_whole, to_arrow_type, to_column_type
from nightgate.ingest.staged import DecimalMark

TRUE, FALSE = ("true", "t", "yes", "y", "1"), ("false", "f", "no", "n", "0")


@dataclass
class Converter:
    """Converts the batches of one column of one file. It may be called from any thread."""

    column_type: str
    timezone: str
    marks: Marks
    formats: Sequence[str] = ()
    null_values: Sequence[str] = ()
    advice: set[str] = field(default_factory=set)
    """Hints for the conversion failures so far."""

    def __call__(self, source: pa.Array) -> tuple[pa.Array, pa.Array | None]:
        """Return the typed values, and the raw text of failed values (None if none failed)."""
        source = self._replace_blanks(_normalize_array(source))
        if source.null_count == len(source):
            return pa.nulls(len(source), to_arrow_type(self.column_type)), None
        is_text = source.type == pa.string()
        values = self._convert_text(source, self.marks) if is_text else self._convert_typed(source)
        if values.null_count == source.null_count:
            return values, None
        failed = arrays.get_validity_mask(source) & ~arrays.get_validity_mask(values)
        return values, arrays.scatter_rows(as_text(arrays.filter_rows(source, failed)), failed)

    def _replace_blanks(self, source: pa.Array) -> pa.Array:
        if source.type == pa.string():
            data, starts = arrays.get_buffers(source)
            if len(data) > limits.MAX_CELL_BYTES and np.diff(starts).max() > limits.MAX_CELL_BYTES:
                size = limits.MAX_CELL_BYTES // limits.MB
                raise ExportReadError(f"a cell is larger than {size} MB, which is the limit")
            return arrays.mask_rows(source, ~get_blank_mask(source, self.null_values))
        if source.type != pa.null() and (null_values := get_typed_nulls(self.null_values)):
            return arrays.mask_rows(source, ~get_blank_mask(as_text(source), null_values))
        return source

    def _convert_text(self, text: pa.Array, marks: Marks) -> pa.Array:
        data_type = to_arrow_type(self.column_type)
        if is_numeric_type(self.column_type):
            return read_numbers(text, data_type, marks, self.advice)
        if is_temporal_type(self.column_type):
            return read_times(text, data_type, self.formats, self.timezone, self.advice)
        return arrays.map_distinct(text, _parse_booleans) if self.column_type == "boolean" else text

    def _convert_typed(self, source: pa.Array) -> pa.Array:
        data_type, source_type = (
            to_arrow_type(self.column_type),
            to_column_type(source.type) or "text",
        )
        if is_temporal_type(source_type) and is_temporal_type(self.column_type):
            return cast_times(source, data_type, self.timezone, self.advice)
        if source.type == data_type:
            return source
        if source_type == "double" and self.column_type == "integer":
            return arrays.mask_rows(source, is_whole(source)).cast(data_type, safe=False)
        is_exact = is_numeric_type(source_type) and source_type != "double"
        # Arrow checks numeric casts for precision loss, except from decimal to double.
        is_checked = self.column_type != "double" or source_type == "integer"
        can_cast = is_exact and is_checked and is_numeric_type(self.column_type)
        if can_cast and (values := arrays.try_cast(source, data_type)) is not None:
            return values
        values = self._convert_text(as_text(source), Marks(".", "stated"))
        if is_exact and self.column_type == "double":
            return arrays.mask_rows(values, _get_lossless_mask(source, values))
        return values


def get_typed_nulls(null_values: Sequence[str]) -> list[str]:
    """Return the `null_values` that a number, a date or a boolean could be, such as -999."""
    lowered = (value.lower() for value in null_values)
    return [value for value in lowered if re.match(r"-?(\d|inf$)|(nan|true|false)$", value)]


def build_conversion_hint(column_type: str, reasons: set[str]) -> str:
    """Return a hint for conversion failures that quotes no value."""
    if reasons:
        return " ".join(sorted(reasons))
    default_hint = "If some stand for a blank, list them in `null_values`."
    if is_temporal_type(column_type):
        return f"If they are dates in another spelling, add it as `format`. {default_hint}"
    if column_type == "boolean":
        return f"A boolean is one of {', '.join(TRUE + FALSE)}. {default_hint}"
    return f"A number has no unit, symbol or brackets, and its sign comes first. {default_hint}"


def get_convertible_mask(
    text: pa.Array | pa.ChunkedArray,
    column: Column,
    *,
    timezone: str = "UTC",
    decimal_mark: str | None = None,
) -> pa.Array:
    """Return whether each value converts to the type of `column`, or null for a blank."""
    mark = DecimalMark(decimal_mark or ".", bool(decimal_mark))
    values, raw = read_text(text, column, timezone, mark)
    is_converted = arrays.get_validity_mask(values)
    is_present = is_converted if raw is None else is_converted | arrays.get_validity_mask(raw)
    return arrays.from_numpy(is_converted, pa.bool_(), is_present)


def read_text(
    text: pa.Array | pa.ChunkedArray, column: Column, timezone: str, mark: DecimalMark
) -> tuple[pa.Array, pa.Array | None]:
    """Convert a complete column. Return the typed values and the raw text of failed values."""
    if isinstance(text, pa.ChunkedArray):
        text = text.combine_chunks()
    marks = Marks(mark.mark, "stated" if mark.is_configured else "usual")
    converted = Converter(column.type, timezone, marks, column.format)(text)
    if revised := marks.get_revision():
        return Converter(column.type, timezone, revised, column.format)(text)
    return converted


def _normalize_array(source: pa.Array) -> pa.Array:
    """Decode dictionaries, and convert all but numeric, temporal and boolean arrays to strings."""
    if pa.types.is_dictionary(source.type):
        source = source.dictionary_decode()
    if source.type == pa.float16():
        source = source.cast(pa.float32())
    return as_text(source) if to_column_type(source.type) == "text" else source


def _parse_booleans(text: pa.Array) -> pa.Array:
    words = pc.ascii_lower(pc.utf8_trim_whitespace(text))
    is_true = arrays.to_mask(pc.is_in(words, arrays.from_strings(TRUE)))
    is_false = arrays.to_mask(pc.is_in(words, arrays.from_strings(FALSE)))
    return arrays.from_numpy(is_true, pa.bool_(), is_true | is_false)


def _get_lossless_mask(exact: pa.Array, doubles: pa.Array) -> arrays.Mask:
    """Return a mask of the `doubles` that round-trip to their value in `exact`."""
    limit = 10.0 ** (sys.float_info.dig - getattr(exact.type, "scale", 0))
    mask: arrays.Mask = np.abs(arrays.to_numpy(doubles, np.float64)) < limit
    if (is_long := ~mask & arrays.get_validity_mask(exact)).any():
        left, right = (arrays.filter_rows(array, is_long).to_pylist() for array in (exact, doubles))
        mask[is_long] = [a in (b, Decimal(repr(b))) for a, b in zip(left, right, strict=True)]
    return mask
