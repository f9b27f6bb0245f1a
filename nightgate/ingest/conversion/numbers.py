"""Lossless parsing of numbers with either decimal mark."""

import re
from dataclasses import dataclass, field
from decimal import Decimal
from functools import partial
from typing import Literal

import numpy as np
import pyarrow as pa

from nightgate.core.schema import MAX_DECIMAL_PRECISION
from nightgate.ingest.conversion import arrays
from nightgate.ingest.conversion import compute as pc
from nightgate.ingest.conversion.arrays import Mask, match_regex

MAX_EXPONENT_DIGITS = 2
MIN_TRUNCATED_EXPONENT = 11

AMBIGUOUS_NUMBER_PATTERN = r"[+-]?[1-9]\d{0,2}[.,]\d{3}"
NOT_FINITE = r"(?i)[+-]?(?:nan|inf|infinity)"
CANDIDATE_PATTERN = rf"[\s\pZ\d.,'’eE+−-]+|[\s\pZ]*(?:{NOT_FINITE})[\s\pZ]*"
GROUP_SEPARATORS = " \u00a0\u202f\u2009'’"
AMBIGUOUS_HINT = (
    "A number with three digits after its one mark can be read two ways: "
    'set `decimal_mark` to "." or ",".'
)
OTHER_MARK_HINT = "Some numbers do not use the mark that `decimal_mark` names."
PRECISION_HINT = "Some numbers have more digits than the type holds, and none is ever rounded."


@dataclass
class Marks:
    """A column's decimal mark, and the evidence for or against it in the values so far.

    Only a number such as 1,234 depends on the mark. `trust` is `stated` for a configured mark,
    `usual` for the file format's default, which holds until a value contradicts it, and `none`
    after values have used both marks.
    """

    decimal: str
    trust: Literal["stated", "usual", "none"]
    seen: set[Literal["mark", "contrary", "ambiguous"]] = field(default_factory=set)

    @property
    def other(self) -> str:
        return "," if self.decimal == "." else "."

    def get_revision(self) -> "Marks | None":
        """Return the marks for a second pass, or None if no value would change."""
        if self.trust != "usual" or "contrary" not in self.seen:
            return None
        if "mark" in self.seen:
            return Marks(self.decimal, "none")
        return Marks(self.other, "usual") if "ambiguous" in self.seen else None


def read_numbers(text: pa.Array, data_type: pa.DataType, marks: Marks, hints: set[str]) -> pa.Array:
    """Parse `text` as `data_type`, with null for each value that does not convert exactly."""
    data, offsets = arrays.get_buffers(text)
    if "mark" not in marks.seen and (data == ord(marks.decimal)).any():
        marks.seen.add("mark")

    def parse_selected(mask: Mask) -> pa.Array:
        parse = partial(_parse_formatted, data_type=data_type, marks=marks, hints=hints)
        return arrays.convert_where(text, mask & match_regex(text, CANDIDATE_PATTERN), parse)

    if marks.trust == "none":
        return parse_selected(arrays.get_validity_mask(text))
    normalized = text
    if marks.decimal == ",":  # swap "," and ".", so that Arrow parses commas and rejects points
        swapped = data ^ (((data | 2) == ord(".")).view(np.uint8) << 1)
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(swapped)]
        normalized = pa.Array.from_buffers(pa.string(), len(text), buffers)
        normalized = arrays.mask_rows(normalized, arrays.get_validity_mask(text))
    # Arrow's cast accepts 0x10 and nan(1), and silently overflows on a long decimal.
    is_safe_cast = data.max(initial=0) <= ord("9") and not (
        pa.types.is_decimal(data_type)
        and np.diff(offsets).max(initial=0) + data_type.scale > MAX_DECIMAL_PRECISION
    )
    if is_safe_cast and (values := arrays.try_cast(normalized, data_type)) is not None:
        return values
    is_plain = match_regex(normalized, _build_plain_regex(data_type))
    plain = arrays.mask_rows(normalized, is_plain).cast(data_type)
    if plain.null_count == text.null_count:
        return plain
    return pc.coalesce(plain, parse_selected(~is_plain))


def _build_plain_regex(data_type: pa.DataType) -> str:
    """Return a regex for the strings that Arrow casts to `data_type` without loss."""
    if pa.types.is_floating(data_type):
        return r"-?\d+(?:\.\d+)?(?:[eE][+-]?\d{1,3})?"
    decimal_type = pa.decimal128(18, 0) if data_type == pa.int64() else data_type
    whole, scale = decimal_type.precision - decimal_type.scale, decimal_type.scale
    fraction = rf"(?:\.\d{{1,{scale}}})?" if scale else ""
    return rf"-?\d{{1,{whole}}}{fraction}" if whole else f"-?0{fraction}"


def _build_number_regex(mark: str, thousands: str) -> str:
    point = re.escape(mark)
    grouped = [rf"[1-9]\d{{0,2}}(?:[{group}]\d{{3}})+" for group in (thousands, GROUP_SEPARATORS)]
    lakhs = [r"[1-9]\d?(?:,\d\d)+,\d{3}"] if thousands == "," else []
    whole = "|".join([r"\d+", *grouped, *lakhs])
    return rf"[+-]?(?:(?:{whole})(?:{point}\d*)?|{point}\d+)(?:[eE][+-]?\d+)?"


def _parse_formatted(
    text: pa.Array, data_type: pa.DataType, marks: Marks, hints: set[str]
) -> pa.Array:
    """Parse numbers that have padding, thousands separators, signs or exponents."""
    text = pc.replace_substring(pc.utf8_trim_whitespace(text), "−", "-")
    primary, other = _classify_marks(text, data_type, marks, hints)
    is_float = pa.types.is_floating(data_type)
    plain = arrays.mask_rows(text, match_regex(text, NOT_FINITE) & is_float)
    for mark, mask in ((marks.decimal, primary), (marks.other, other)):
        if mask.any():
            digits = pc.replace_substring_regex(
                arrays.mask_rows(text, mask), rf"[^\deE{mark}+-]", ""
            )
            plain = pc.coalesce(plain, pc.replace_substring(digits, mark, "."))
    values = plain.cast(data_type) if is_float else _cast_exact(plain, data_type)
    if values.null_count > plain.null_count:
        hints.add(PRECISION_HINT)
    return values


def _classify_marks(
    text: pa.Array, data_type: pa.DataType, marks: Marks, hints: set[str]
) -> tuple[Mask, Mask]:
    """Return masks of the values to parse with `marks.decimal` and with `marks.other`."""
    primary = match_regex(text, _build_number_regex(marks.decimal, marks.other))
    other = match_regex(text, _build_number_regex(marks.other, marks.decimal)) & ~primary
    if marks.trust == "stated":
        if other.any():
            hints.add(OTHER_MARK_HINT)
        return primary, np.zeros_like(other)
    if other.any():
        marks.seen.add("contrary")
    ambiguous = match_regex(text, AMBIGUOUS_NUMBER_PATTERN)
    if marks.trust == "usual" and data_type != pa.int64():
        ambiguous &= arrays.to_mask(pc.match_substring(text, marks.other))
    if ambiguous.any():
        marks.seen.add("ambiguous")
        hints.add(AMBIGUOUS_HINT)
    return primary & ~ambiguous, other


def _cast_exact(plain: pa.Array, data_type: pa.DataType) -> pa.Array:
    if (has_exponent := match_regex(plain, ".*[eE].*")).any():
        values = arrays.filter_rows(plain, has_exponent).to_pylist()
        expanded = arrays.from_strings([_expand_exponent(value) for value in values])
        expanded = arrays.scatter_rows(expanded, has_exponent)
        plain = pc.coalesce(expanded, arrays.mask_rows(plain, ~has_exponent))
    decimal_type = pa.decimal128(19, 0) if data_type == pa.int64() else data_type
    whole, scale = decimal_type.precision - decimal_type.scale, decimal_type.scale
    fits = match_regex(plain, rf"[+-]?0*\d{{0,{whole}}}(?:\.\d{{0,{scale}}}0*)?")
    # Strip leading and trailing zeros, which could overflow Arrow's decimal parser.
    plain = pc.replace_substring_regex(
        arrays.mask_rows(plain, fits), r"^(?:\+|(-))?0*(\d*)", r"\10\2"
    )
    plain = pc.replace_substring_regex(plain, r"\.0*$|(\.\d*[1-9])0+$", r"\1")
    values = plain.cast(decimal_type)
    if data_type == decimal_type:
        return values
    minimum, maximum = arrays.from_strings([str(-(2**63)), str(2**63 - 1)]).cast(decimal_type)
    in_range = pc.and_(pc.greater_equal(values, minimum), pc.less_equal(values, maximum))
    return arrays.mask_rows(values, arrays.to_mask(in_range)).cast(data_type)


def _expand_exponent(value: str) -> str | None:
    if len(value.lower().rpartition("e")[2].lstrip("+-0")) > MAX_EXPONENT_DIGITS:
        return None
    number = Decimal(value)
    # Spreadsheets truncate a number of 12 or more digits to a form such as 1.23457E+11.
    if number.adjusted() >= MIN_TRUNCATED_EXPONENT and int(number.as_tuple().exponent) > 0:
        return None
    return f"{number:f}"
