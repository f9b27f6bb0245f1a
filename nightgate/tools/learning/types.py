"""Inferring a column's type from its past values, with headroom for future ones."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nightgate.checks.drift.column_profiling import EPOCH, SECONDS_PER_DAY
from nightgate.core.formatting import format_count
from nightgate.core.schema import Column, ReadOptions, is_numeric_type
from nightgate.ingest.conversion import arrays
from nightgate.ingest.conversion.converter import get_convertible_mask
from nightgate.ingest.staging import stage_table

NULL_WORD_PATTERN = r"(?i:n/?a|#n/a|null|none|nil|nan|\\N|-+|\?|\.)"
DATE_PATTERN = re.compile(r"\d\d?([-/.])\d\d?\1(\d{4}|\d\d)( \d\d?:\d\d(:\d\d)?( ?[APap][Mm])?)?")
TIME_PATTERN = r".*\d:\d\d.*"
MIN_INTEGER_VALUES = 100  # With fewer whole numbers, a later value may well have decimals.
MAX_NARROW_DECIMAL_LENGTH, MAX_PROBE_VALUES, MAJORITY_SHARE = 12, 200, 0.5
MAX_INVALID_LOAD_SHARE, MIN_LOADS_TO_EXCLUDE_ONE, MIN_INVALID_ROW_SHARE = 0.1, 5, 0.2
MAX_RECENT_OFFSET_DAYS, MIN_RECENT_SHARE = 2, 0.8


@dataclass(frozen=True)
class TypeChoice:
    column: Column
    evidence: str = ""
    null_words: frozenset[str] = frozenset()
    """Values such as NA, which must be in `null_values` for the type to apply."""
    invalid_dates: frozenset[date] = frozenset()
    """The few loads whose values are not of the type."""


class ColumnSample:
    """A column's non-null text in several loads. Masks select from the `distinct` values."""

    def __init__(self, loads: dict[date, pa.Array]) -> None:
        filled = [text.drop_null() for text in loads.values()]
        encoded = pa.concat_arrays(filled).dictionary_encode()
        self.dates, self.distinct = list(loads), encoded.dictionary
        self.codes = arrays.to_numpy(encoded.indices, np.int32)
        self.load_indices = np.repeat(np.arange(len(filled)), [*map(len, filled)])

    def match(self, regex: str) -> arrays.Mask:
        return arrays.match_regex(self.distinct, regex)

    def count_rows_by_load(self, mask: arrays.Mask) -> arrays.Integers:
        return np.bincount(self.load_indices[mask[self.codes]], minlength=len(self.dates))

    def list_values(self, mask: arrays.Mask) -> list[str]:
        return list(arrays.filter_rows(self.distinct, mask).to_pylist())


def choose_type(sample: ColumnSample, decimal_mark: str | None, temporal_only: bool) -> TypeChoice:
    """Return the first candidate type that fits `sample`, or text if none does."""
    is_value = ~sample.match(NULL_WORD_PATTERN)
    if not (count := int(sample.count_rows_by_load(is_value).sum())):
        return TypeChoice(Column(), "no value to judge by")

    def try_convert(values: pa.Array, column: Column) -> arrays.Mask:
        return arrays.to_mask(get_convertible_mask(values, column, decimal_mark=decimal_mark))

    probe = arrays.filter_rows(sample.distinct, is_value)[:MAX_PROBE_VALUES]
    for column in _iter_candidate_types(sample, is_value, temporal_only):
        if not try_convert(probe, column).any():
            continue
        is_valid = try_convert(sample.distinct, column)
        if (invalid_dates := _find_invalid_loads(sample, is_value & ~is_valid)) is None:
            continue
        evidence = f"in {format_count(count, 'value')}"
        if is_numeric_type(column.type):
            column, evidence = _choose_numeric_type(sample, is_value & is_valid, count)
        if column.type == "text":
            return TypeChoice(column, evidence)
        return TypeChoice(column, evidence, frozenset(sample.list_values(~is_value)), invalid_dates)
    if sample.count_rows_by_load(sample.match(DATE_PATTERN.pattern.replace(r"\1", "[-/.]"))).all():
        return TypeChoice(Column(), "dates, but day first or month first? Set `type` and `format`")
    return TypeChoice(Column())


def _find_invalid_loads(sample: ColumnSample, is_invalid: arrays.Mask) -> frozenset[date] | None:
    """Return the dates with invalid values, or None if such values are normal for the column."""
    totals = sample.count_rows_by_load(np.ones_like(is_invalid))
    counts = sample.count_rows_by_load(is_invalid)
    min_tolerance = 1 if len(totals) >= MIN_LOADS_TO_EXCLUDE_ONE else 0
    if (counts > 0).sum() > max(MAX_INVALID_LOAD_SHARE * len(totals), min_tolerance):
        return None
    # A rare 2.5 among integers, or C536 among invoice numbers, will recur.
    has_digits = sample.count_rows_by_load(is_invalid & sample.match(r"(?s).*\d.*")) > 0
    if (has_digits & (counts < MIN_INVALID_ROW_SHARE * totals)).any():
        return None
    return frozenset(sample.dates[index] for index in np.flatnonzero(counts))


def _iter_candidate_types(
    sample: ColumnSample, is_value: arrays.Mask, temporal_only: bool
) -> Iterator[Column]:
    def matches_majority(regex: str) -> bool:
        return bool(
            sample.match(regex)[sample.codes][is_value[sample.codes]].mean() > MAJORITY_SHARE
        )

    if not temporal_only and matches_majority(r"(?i)true|false"):
        yield Column(type="boolean")
    if matches_majority(r"\d\d?[-/.]\d\d?[-/.]\d\d.*"):
        yield from _infer_date_format(sample, is_value)
        return
    if not temporal_only and not matches_majority(r"(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d"):
        yield from (Column(type="integer"), Column(type="double"))
    if sample.match(TIME_PATTERN + r"(Z|UTC|[+-]\d\d(:?\d\d)?)").any():
        yield Column(type="timestamptz")
    if not sample.match(TIME_PATTERN).any():
        yield Column(type="date")
    yield Column(type="timestamp")


def _infer_date_format(sample: ColumnSample, is_value: arrays.Mask) -> Iterator[Column]:
    """Yield the day-month order that parses more values, or else that matches the load dates."""
    matches = filter(None, map(DATE_PATTERN.fullmatch, sample.list_values(is_value)))
    if not (layouts := {(match[1], _build_format_suffix(match)) for match in matches}):
        return
    column_type = "timestamp" if sample.match(TIME_PATTERN).any() else "date"
    scores = []
    for order in ("%d{0}%m{0}", "%m{0}%d{0}"):
        formats = {order.format(separator) + suffix for separator, suffix in layouts}
        column = Column(type=column_type, format=tuple(sorted(formats)))
        scores.append((*_score_format(sample, column), column))
    scores.sort(key=lambda score: score[:2], reverse=True)
    (count, share, best), (other_count, other_share, _) = scores
    if count > other_count or (share > MIN_RECENT_SHARE and other_share < MAJORITY_SHARE):
        yield best


def _build_format_suffix(match: re.Match[str]) -> str:
    _, year, time, seconds, meridiem = match.groups()
    suffix = "%Y" if len(year) == len("YYYY") else "%y"
    if time:
        suffix += f" {'%I' if meridiem else '%H'}:%M{':%S' if seconds else ''}"
    return f"{suffix}{meridiem[:-2]}%p" if meridiem else suffix


def _score_format(sample: ColumnSample, column: Column) -> tuple[int, float]:
    """Return how many values `column` parses, and the share that is near its load's date."""
    options = ReadOptions(columns={"value": column})
    staged = stage_table(pa.table({"value": sample.distinct}), options, timezone="UTC")
    assert isinstance(staged.data, pa.Table)
    timestamps = staged.data["value"].combine_chunks().cast(pa.timestamp("us"))
    days = (arrays.to_numpy(timestamps) // (SECONDS_PER_DAY * 10**6))[sample.codes]
    days -= np.array([(load_date - EPOCH).days for load_date in sample.dates])[sample.load_indices]
    is_parsed = arrays.get_validity_mask(timestamps)[sample.codes]
    return int(is_parsed.sum()), float((is_parsed & (abs(days) <= MAX_RECENT_OFFSET_DAYS)).mean())


def _choose_numeric_type(sample: ColumnSample, mask: arrays.Mask, count: int) -> tuple[Column, str]:
    if (mask & sample.match(r"0\d+|\+\d{7,}|\d{16,}")).any():
        return Column(), "digits, but a code: a number would lose a leading zero or a digit"
    numbers = arrays.filter_rows(sample.distinct, mask)
    if arrays.match_regex(numbers, r"-?\d+").all():
        if count >= MIN_INTEGER_VALUES:
            return Column(type="integer"), f"whole in {format_count(count, 'value')}"
        return Column(type="decimal(38,6)"), f"whole, but in only {format_count(count, 'value')}"
    for scale in range(2, 5):
        if arrays.match_regex(numbers, rf"-?[\d.,]*\d[.,]\d{{{scale}}}").all():
            is_narrow = pc.max(pc.utf8_length(numbers)).as_py() <= MAX_NARROW_DECIMAL_LENGTH
            column = Column(type=f"decimal({18 if is_narrow else 38},{scale + 2})")
            return column, f"always {scale} decimals; the type has room for two more"
    return Column(type="double"), "the number of decimals varies"


def widen_type(column: Column) -> Column:
    """Return the next type to try after a value did not convert."""
    return Column(type="double" if column.type.startswith(("integer", "decimal")) else "text")


def is_valid_code(word: str, samples: Sequence[ColumnSample]) -> bool:
    """Return whether the null word is a real code in one of `samples`, as NA is for Namibia."""
    for sample in samples:
        mask = sample.match(f"[A-Z]{{{len(word)}}}")
        if word in sample.list_values(mask) and mask.mean() > MAJORITY_SHARE and mask.sum() > 1:
            return True
    return False
