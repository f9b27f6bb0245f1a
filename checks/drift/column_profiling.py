"""Computing the profile of a column from its sampled values."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nightgate.checks.drift.labels import to_label
from nightgate.checks.drift.profiles import QUANTILES, ColumnProfile
from nightgate.checks.drift.statistics import HOURS_PER_DAY, Floats
from nightgate.ingest.conversion import arrays

MIN_TOP_VALUES, MAX_TOP_VALUES, MIN_TOP_SHARE = 4, 24, 0.005
MIN_MATCHING_SHARE = 0.9  # Of the rows, for text to be profiled as numbers or times.
MIN_ASSOCIATION_ROWS = 8  # Rows that differ from the most frequent value.
MAX_MAGNITUDE = 1e100  # Larger numbers count as infinite, so that no sum or ratio overflows.
SECONDS_PER_DAY, SECONDS_PER_HOUR = 86400, 3600
EPOCH = date(1970, 1, 1)
NUMBER_PATTERN = r"-?(?:\d{1,30}\.?\d*|\.\d+)(?:[eE][+-]?\d\d?)?"
TIMESTAMP_PATTERN = r"\d{4}-\d\d-\d\d(?:[ T]\d\d:\d\d.*)?"
TIME_PATTERN = r"(?:[01]?\d|2[0-3]):[0-5]\d(?::[0-5]\d)?"
SHAPE_PATTERNS = {
    "padded": r"^\s|\s$",
    "garbled": r"[ÃÂÐÑ][\x{80}-\x{bf}]|â€|\x{fffd}",
    "zero_led": r"^0\d",
    "digits": r"\d",
}


@dataclass(frozen=True)
class Profiler:
    """Profiles one column. For a private one it hashes the labels and rounds the statistics."""

    load_date: date
    is_private: bool
    scale: float
    """The number of the load's rows that each sampled row represents."""

    def profile_numbers(self, values: Floats) -> ColumnProfile:
        """Profile non-null numbers."""
        # Adding 0.0 turns -0.0 into 0.0.
        return self._add_magnitudes(self._count_numbers(values + 0.0, ".15g"), values)

    def profile_times(self, seconds: Floats) -> ColumnProfile:
        """Profile non-null timestamps, given as wall-clock seconds since the epoch."""
        offsets, time_of_day = np.divmod(seconds, SECONDS_PER_DAY)
        offsets -= (self.load_date - EPOCH).days
        median = float(np.sort(offsets)[len(offsets) // 2])
        median = float(f"{median:.1g}") if self.is_private else median
        profile = self._count_numbers(offsets, ".0f")
        if time_of_day.any():
            profile = _add_hours(profile, time_of_day // SECONDS_PER_HOUR, len(np.unique(seconds)))
        return replace(profile, is_date=True, median_day_offset=median)

    def profile_text(self, text: pa.Array) -> tuple[ColumnProfile, Floats]:
        """Return the profile of `text`, and each row's rank among its distinct values."""
        encoded, filled = text.dictionary_encode(), arrays.get_validity_mask(text)
        # Sort the dictionary, so that the profile does not depend on the row order.
        order = pc.sort_indices(encoded.dictionary)
        values = encoded.dictionary.take(order)
        codes = arrays.to_numpy(encoded.indices, np.int32)[filled]
        ranks = np.full(len(text), np.nan)
        ranks[filled] = codes = np.argsort(arrays.to_numpy(order))[codes]
        counts = np.bincount(codes)
        indices = _find_top_indices(counts)
        top_values = values.take(arrays.from_numpy(indices, pa.int64())).to_pylist()
        profile = _add_shapes(self._count_labels(top_values, counts, indices), values, counts)

        def match_values(pattern: str) -> tuple[pa.Array, arrays.Integers] | None:
            if not any(re.fullmatch(pattern, value) for value in top_values[:MIN_TOP_VALUES]):
                return None
            mask = arrays.match_regex(values, pattern)
            is_match = counts[mask].sum() >= MIN_MATCHING_SHARE * counts.sum()
            return (arrays.filter_rows(values, mask), counts[mask]) if is_match else None

        # An undeclared CSV column is text, even if it contains numbers or times.
        if matches := match_values(NUMBER_PATTERN):
            numbers = arrays.to_numpy(matches[0].cast(pa.float64()), np.float64)
            profile = self._add_magnitudes(profile, np.repeat(numbers, matches[1]))
        elif matches := match_values(TIMESTAMP_PATTERN):
            local_times = pc.utf8_slice_codeunits(matches[0], 0, len("YYYY-MM-DD hh:mm:ss"))
            if (timestamps := arrays.try_cast(local_times, pa.timestamp("s"))) is not None:
                seconds = np.repeat(arrays.to_numpy(timestamps), matches[1]).astype(np.float64)
                profile = replace(self.profile_times(seconds), filled_count=len(codes))
        elif matches := match_values(TIME_PATTERN):
            hours = [float(value.partition(":")[0]) for value in matches[0].to_pylist()]
            profile = _add_hours(profile, np.repeat(hours, matches[1]), len(values))
        return profile, ranks

    def _count_numbers(self, values: Floats, format_spec: str) -> ColumnProfile:
        distinct, counts = np.unique(values, return_counts=True)
        indices = _find_top_indices(counts)
        top_values = [format(value, format_spec) for value in distinct[indices].tolist()]
        return self._count_labels(top_values, counts, indices)

    def _count_labels(
        self, top_values: Sequence[str], counts: arrays.Integers, indices: arrays.Integers
    ) -> ColumnProfile:
        top_counts: Counter[str] = Counter()
        for value, count in zip(top_values, counts[indices].tolist(), strict=True):
            top_counts[to_label(value, self.is_private)] += count
        return ColumnProfile(int(counts.sum()), len(counts), dict(top_counts))

    def _add_magnitudes(self, profile: ColumnProfile, values: Floats) -> ColumnProfile:
        finite = values[np.abs(values) < MAX_MAGNITUDE]
        magnitudes = np.sort(np.abs(finite[np.abs(finite) > 1 / MAX_MAGNITUDE]))
        profile = replace(profile, is_numeric=True, non_finite_count=len(values) - len(finite))
        if not len(magnitudes):
            return profile
        logs = np.log10(magnitudes[[*(int(level * len(magnitudes)) for level in QUANTILES), -1]])
        return replace(
            profile,
            nonzero_count=len(magnitudes),
            log_quantiles=np.round(logs, 1 if self.is_private else 3).tolist(),
            negative_count=int((finite < 0).sum()),
            fractional_count=int((magnitudes != np.floor(magnitudes)).sum()),
            total=None if self.is_private else float(f"{np.sort(finite).sum() * self.scale:.10g}"),
        )


def _find_top_indices(counts: arrays.Integers) -> arrays.Integers:
    """Return the indices of the largest counts. Of many distinct values, omit the rare ones."""
    indices = np.argsort(-counts, kind="stable")[:MAX_TOP_VALUES]
    if len(counts) <= MAX_TOP_VALUES:
        return indices
    is_frequent = counts[indices] > max(1, counts.sum() * MIN_TOP_SHARE)
    return indices[: max(MIN_TOP_VALUES, int(is_frequent.sum()))]


def _add_hours(profile: ColumnProfile, hours: Floats, distinct_count: int) -> ColumnProfile:
    counts = np.bincount(hours.astype(int), minlength=HOURS_PER_DAY)
    return replace(profile, hour_counts=counts.tolist(), distinct_time_count=distinct_count)


def _add_shapes(profile: ColumnProfile, values: pa.Array, counts: arrays.Integers) -> ColumnProfile:
    flags = {name: pc.match_substring_regex(values, text) for name, text in SHAPE_PATTERNS.items()}
    flags |= {"upper": pc.utf8_is_upper(values), "lower": pc.utf8_is_lower(values)}
    shape_counts = {name: int(counts[arrays.to_mask(flag)].sum()) for name, flag in flags.items()}
    lengths = arrays.to_numpy(pc.utf8_length(values), np.int32)
    return replace(
        profile,
        is_text=True,
        shape_counts={name: count for name, count in shape_counts.items() if count},
        mean_length=round(float(lengths @ counts / counts.sum()), 2),
        max_length=int(lengths.max()),
        max_length_count=int(counts[lengths == lengths.max()].sum()),
    )


def find_associations(sort_keys: dict[str, Floats]) -> dict[str, tuple[float, str]]:
    """Return for each column the strength (0 to 1) and the name of its best predictor.

    The strength is Chatterjee's rank correlation: with the rows sorted by the predictor, it
    measures how close the column's consecutive ranks are.
    """
    ranks = {}
    for name, keys in sort_keys.items():
        _, codes, counts = np.unique(keys, return_inverse=True, return_counts=True)
        if len(keys) - counts.max() >= MIN_ASSOCIATION_ROWS:
            ranks[name] = (np.cumsum(counts) - counts // 2)[codes].astype(np.int16)
    if len(ranks) <= 1:
        return {}
    names, table = list(ranks), np.column_stack(list(ranks.values()))
    size = len(table)
    expected_steps = (2 * np.arange(size) - size + 1) @ np.sort(table, axis=0) * 2 / size
    orders = (np.argsort(column, kind="stable") for column in ranks.values())
    steps = [np.abs(np.diff(table[order], axis=0)).sum(0) for order in orders]
    strengths = 1 - np.array(steps) / expected_steps
    np.fill_diagonal(strengths, -1)
    return {
        names[index]: (round(float(strengths[best, index]), 2), names[best])
        for index, best in enumerate(strengths.argmax(0))
    }
