"""Detectors for whole rows: duplicates, replays and the row count."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from math import exp, sqrt
from statistics import median
from typing import Literal

import numpy as np

from nightgate.checks.drift.anomaly import MIN_BASELINE_LOADS, Anomaly
from nightgate.checks.drift.comparison import Comparison, Detector, is_load_stamp
from nightgate.checks.drift.profiles import LoadProfile
from nightgate.checks.drift.sketches import count_shared_rows
from nightgate.checks.drift.statistics import (
    Margin,
    Proportion,
    compute_distance,
    format_approximate,
    format_percent,
    get_hour_shares,
)
from nightgate.core.formatting import format_count

MAD_TO_DEVIATION = 1.4826
MULTIPLES: dict[float, str] = {2: "twice", 3: "three times", 4: "four times"}
CLUSTER_SIZE_PRECISION = 0.001


@dataclass(frozen=True)
class DuplicateDetector(Detector):
    """Detects an increase in identical rows. Shares are of the distinct rows."""

    is_per_column = False
    min_repeated_rows: int = 3
    warning_margin: Margin = (0.01, 4)
    blocking_margin: Margin = (0.04, 4.5)
    new_blocking_margin: Margin = (0.02, 0)  # Applies where the baseline has no duplicates.
    doubling_margin: Margin = (0.2, 4.5)
    appended_margin: Margin = (0.04, 4)
    min_appended_z: float = 1.5

    def detect(self, comparison: Comparison) -> Iterator[Anomaly]:
        current = comparison.load.duplicates
        baseline = [load.duplicates for load in comparison.get_loads("repeated_rows")]
        if not baseline or current.repeated_count < self.min_repeated_rows:
            return
        counts = [
            (rows.repeated_count, rows.uneven_count, rows.pair_count, rows.distant_count or 0)
            for rows in (current, *baseline)
        ]
        totals = [max(rows.distinct_count, 1) for rows in (current, *baseline)]
        repeated, uneven, paired, distant = (
            Proportion(shares[0], current.distinct_count, shares[1:])
            for shares in (np.transpose(counts) / totals).tolist()
        )
        margin = self.blocking_margin if max(repeated.baseline) else self.new_blocking_margin
        # Where duplicates are common, a doubled load has only even counts, and appended copies
        # come in pairs or far from their originals.
        is_doubled = not current.uneven_count and uneven.has_fallen(self.doubling_margin)
        is_appended = repeated.z_score >= self.min_appended_z and (
            paired.has_risen(self.appended_margin) or distant.has_risen(self.appended_margin)
        )
        is_blocking = repeated.has_risen(margin) or is_doubled or is_appended
        if is_blocking or repeated.has_risen(self.warning_margin):
            copies = median(rows.copies_per_row for rows in baseline)
            message = describe_duplicates(comparison.load, copies)
            yield Anomaly("repeated_rows", None, message, is_blocking, repeated.current)


def describe_duplicates(load: LoadProfile, baseline_copies_per_row: float = 1) -> str:
    """Return a message with the number of duplicates in `load` and their effect on totals."""
    rows, copies = load.duplicates, load.duplicates.copies_per_row
    excess = format_percent(copies / max(baseline_copies_per_row, 1) - 1)
    effect = f"Counts and totals would be about {excess} too high."
    if rows.repeated_count == rows.distinct_count:
        is_uniform = abs(rows.cluster_size - copies) < CLUSTER_SIZE_PRECISION
        multiple = MULTIPLES.get(copies) if is_uniform else None
        return f"Every row is there {multiple or 'more than once'}. {effect}"
    count = format_count(
        round(load.row_count * (1 - 1 / copies)), "row is a copy", "rows are copies"
    )
    return f"{'About ' if load.sample_size < load.row_count else ''}{count} of other rows. {effect}"


@dataclass(frozen=True)
class ReplayDetector(Detector):
    """Detects the rows of an earlier load, with the same or new dates.

    The threshold scales with the overlap between baseline loads, which is high for snapshots
    and for rows with few columns.
    """

    is_per_column = False
    recent_loads: int = 7
    min_shared_rows: int = 4
    min_share: float = 0.05
    min_undated_share: float = 0.5
    min_overlap_ratio: float = 3
    max_overlap_share: float = 0.98
    max_blocking_overlap_share: float = 0.5

    def detect(self, comparison: Comparison) -> Iterator[Anomaly]:
        load, loads = comparison.load, comparison.get_loads("replayed_load")
        loads = [past for past in loads if past.load_date < load.load_date]
        if len(loads) <= 1:
            return
        for is_undated in (False, True):
            share, row_count, source_date = self._find_max_overlap(load, loads, is_undated)
            if share < self.min_share or row_count < self.min_shared_rows:
                continue
            overlap = max(
                self._find_max_overlap(loads[index], loads[:index], is_undated)[0]
                for index in range(1, len(loads))[-self.recent_loads :]
            )
            min_share = self.min_undated_share if is_undated else self.min_share
            min_share = min(self.min_overlap_ratio * overlap + min_share, 1)
            if share >= min_share and overlap < self.max_overlap_share:
                rows = "The rows" if share == 1 else f"About {format_percent(share)} of the rows"
                source = f"{source_date}, but for their dates" if is_undated else source_date
                message = f"{rows} are those of {source}. That load would be shown as new."
                is_blocking = overlap < self.max_blocking_overlap_share
                yield Anomaly("replayed_load", None, message, is_blocking, share)
                return

    def _find_max_overlap(
        self, load: LoadProfile, others: Sequence[LoadProfile], is_undated: bool
    ) -> tuple[float, int, date]:
        """Return the largest share of the sketch of `load` in another, its rows and that date."""
        overlaps = [(0.0, 0, date.min)]
        for other in others:
            shared, compared = count_shared_rows(
                load.duplicates.get_sketch(is_undated), other.duplicates.get_sketch(is_undated)
            )
            if shared >= min(compared, self.min_shared_rows) > 0:
                overlaps.append((shared / compared, shared, other.load_date))
        return max(overlaps)


@dataclass(frozen=True)
class RowCountDetector(Detector):
    """Detects too few or too many rows. Ratios are of the expected row count.

    `noise` is the standard deviation of the logarithm of the row count.
    """

    is_per_column = False
    level_loads: int = 5  # The recent loads that set the current level.
    shrinkage_weight: float = 1.5
    warning_ratio: float = 0.7
    warning_z: float = 3
    blocking_z: float = 5
    min_blocking_z: float = 2.2
    poisson_z: float = 3
    max_fixed_counts: int = 2  # With so few different row counts, Poisson noise does not apply.
    max_blocking_ratio: float = 0.76
    skewed_blocking_ratio: float = 0.62
    full_day_blocking_ratio: float = 0.55
    reset_blocking_ratio: float = 0.5
    noisy_blocking_ratio: float = 0.44
    holiday_blocking_ratio: float = 0.2
    max_steady_noise: float = 0.03
    surplus_z: float = 4
    surplus_warning_multiple: float = 1.3  # Of the largest baseline load, as is the next.
    surplus_blocking_multiple: float = 5
    surplus_blocking_rows: int = 50
    leading_values: int = 2
    min_leading_share: float = 0.3
    leading_margin: Margin = (0.03, 3)
    max_empty_hour_share: float = 0.05
    tolerated_empty_hour_rows: int = 10
    hour_sampling_noise: float = 2  # The distance between hourly shares, for a sample of 1.
    min_holiday_z: float = 1.5

    def detect(self, comparison: Comparison) -> Iterator[Anomaly]:
        row_count, load_date = comparison.load.row_count, comparison.load.load_date
        if not (loads := comparison.get_loads("partial_load")):
            return
        counts = self._get_level_counts(comparison, loads)
        expected, noise = self._estimate_row_count(load_date, counts)
        min_ratio = self.reset_blocking_ratio
        if len(loads) >= MIN_BASELINE_LOADS:
            min_ratio = self._get_blocking_ratio(comparison, noise)
        if len(set(counts.values())) > self.max_fixed_counts:
            min_ratio = min(min_ratio, 1 - self.poisson_z / sqrt(expected))
        has_weekday = any(past.weekday() == load_date.weekday() for past in counts)
        message = (
            f"The load has {format_count(row_count, 'row')}, where about "
            f"{format_approximate(round(expected))} are usual"
        ) + (f" on a {load_date:%A}." if has_weekday else ".")
        ratio = row_count / expected
        if ratio < max(min_ratio, min(self.warning_ratio, exp(-self.warning_z * noise))):
            effect = f"Counts and totals would be about {format_percent(1 - ratio)} too low."
            is_blocking = ratio < min_ratio and comparison.is_mature
            yield Anomaly("partial_load", None, f"{message} {effect}", is_blocking, 1 - ratio)
        largest = max(
            (past.row_count for past in comparison.get_loads("extra_rows")), default=row_count
        )
        if row_count > self.surplus_warning_multiple * largest and ratio > exp(
            self.surplus_z * noise
        ):
            max_rows = self.surplus_blocking_multiple * largest + self.surplus_blocking_rows
            is_blocking = row_count > max_rows and comparison.is_mature
            yield Anomaly("extra_rows", None, message, is_blocking, is_indirect=True)

    def _get_level_counts(
        self, comparison: Comparison, loads: list[LoadProfile]
    ) -> dict[date, float]:
        """Return row counts by date. Rescale those before a reset, to keep their weekly pattern."""
        counts = {load.load_date: load.row_count for load in loads}
        earlier = (load for load in comparison.history if load.load_date < loads[0].load_date)
        older = {load.load_date: load.row_count for load in earlier if load.row_count}
        if not older:
            return dict(counts)
        scale = median(counts[key] / self._estimate_row_count(key, older)[0] for key in counts)
        return {load_date: count * scale for load_date, count in older.items()} | counts

    def _estimate_row_count(
        self, load_date: date, counts: Mapping[date, float]
    ) -> tuple[float, float]:
        """Return the expected row count, from the weekday and the recent level, and its noise."""
        logs = dict(zip(counts, np.log(list(counts.values())).tolist(), strict=True))
        by_weekday: dict[int, list[float]] = {}
        for past_date, value in logs.items():
            by_weekday.setdefault(past_date.weekday(), []).append(value)
        overall = median(logs.values())
        noise = MAD_TO_DEVIATION * median(
            abs(value - median([*values[:index], *values[index + 1 :]] or [overall]))
            for values in by_weekday.values()
            for index, value in enumerate(values)
        )

        def shrink_effect(samples: list[float], center: float = 0) -> float:
            """Return the median of `samples` minus `center`, reduced if noise could explain it."""
            effect = median(samples) - center
            variance = self.shrinkage_weight * noise**2 / len(samples)
            return float(effect**3 / (effect**2 + variance + 1e-12))

        weekday_effect = shrink_effect(by_weekday.get(load_date.weekday(), [overall]), overall)
        recent = list(logs)[-self.level_loads :]
        level = shrink_effect([logs[key] - median(by_weekday[key.weekday()]) for key in recent])
        return exp(overall + weekday_effect + level), noise

    def _get_blocking_ratio(self, comparison: Comparison, noise: float) -> float:
        """Return the ratio below which a load is more likely truncated than legitimately small."""
        columns = comparison.split_by_column()
        if (pattern := self._classify_hours(columns)) == "holiday":
            return self.holiday_blocking_ratio
        ratio = max(exp(-self.blocking_z * noise), self.noisy_blocking_ratio)
        ratio = min(ratio, self.max_blocking_ratio, exp(-self.min_blocking_z * noise))
        if pattern == "regular":
            is_noisy = noise > self.max_steady_noise
            return min(
                ratio, self.full_day_blocking_ratio if is_noisy else self.skewed_blocking_ratio
            )
        return (
            max(ratio, self.skewed_blocking_ratio) if any(map(self._is_skewed, columns)) else ratio
        )

    def _is_skewed(self, comparison: Comparison) -> bool:
        """Return whether a leading value lost half its share, as in a truncated sorted file."""
        baseline = (
            comparison.get_baseline("partial_load", "is_text") if comparison.current.is_text else []
        )
        if not baseline or is_load_stamp(baseline):
            return False
        for label in list(baseline[-1].top_counts)[: self.leading_values]:
            shares = comparison.compute_label_proportion(baseline, label)
            is_halved = (
                shares.median >= self.min_leading_share and shares.current < shares.median / 2
            )
            if is_halved and shares.has_fallen(self.leading_margin):
                return True
        return False

    def _classify_hours(self, columns: list[Comparison]) -> Literal["regular", "holiday"] | None:
        """Classify the hourly distribution of the first time column. Return None if it has gaps.

        Truncation leaves gaps, a holiday changes the distribution, and random loss does neither.
        """
        for column in columns:
            current, weekday = column.current, column.load.load_date.weekday()
            if not (
                current.hour_counts and (loads := column.get_loads("partial_load", "hour_counts"))
            ):
                continue
            baseline = [
                column.get_column(past) for past in loads if past.load_date.weekday() == weekday
            ]
            if not baseline:
                return None
            history, [shares] = get_hour_shares(baseline), get_hour_shares([current])
            expected, time_count = history.mean(0), current.distinct_time_count
            empty_share = expected[shares == 0].sum()
            if (
                empty_share
                > self.max_empty_hour_share + self.tolerated_empty_hour_rows / time_count
            ):
                return None
            load_noise = np.median(compute_distance(history, expected))
            noise = np.hypot(load_noise, self.hour_sampling_noise / np.sqrt(time_count))
            is_different = compute_distance(shares, expected) > self.min_holiday_z * noise
            return (
                "holiday" if is_different and empty_share < self.max_empty_hour_share else "regular"
            )
        return None
