"""Detectors for numbers: changed units, jumps, flipped signs, rounding and swapped columns."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations, pairwise
from operator import attrgetter
from statistics import median

import numpy as np

from nightgate.checks.drift.anomaly import Anomaly
from nightgate.checks.drift.comparison import (
    MIN_MATURE_LOADS,
    Baseline,
    Comparison,
    Detector,
    collect_labels,
    is_load_stamp,
)
from nightgate.checks.drift.profiles import (
    MAXIMUM,
    P10,
    P25,
    P50,
    P75,
    P90,
    P97,
    QUANTILES,
    ColumnProfile,
)
from nightgate.checks.drift.sketches import count_shared_rows
from nightgate.checks.drift.statistics import (
    Floats,
    Margin,
    format_approximate,
    format_percent,
    to_angle,
)

MIN_VALUES = 5
INNER_QUANTILES = slice(P10, P90 + 1)
UNIT_HINTS = {
    2: ": cents?",
    -2: ": cents made into whole units?",
    3: ": a unit 1,000 times smaller?",
}
get_nonzero_count = attrgetter("nonzero_count")

type ShiftMargin = tuple[float, float, float]
"""Minimum decades beyond the baseline's range, z-score, and decades from its median."""


@dataclass(frozen=True)
class UnitChangeDetector(Detector):
    """Detects that all of a column's magnitudes have shifted, or else that some of them have."""

    prior_noise_decades: float = 0.15  # Divided by the number of baseline loads.
    min_noise_decades: float = 0.015
    included_sampling_share: float = 0.8  # Of the sampling variance, in the baseline's variance.
    power_tolerance_decades: float = 0.15  # How close to a power of 10 counts as one.
    max_spread_ratio: float = 0.6  # A uniform shift's spread over the quantiles, over its size.
    spread_tolerance_decades: float = 0.02
    warning_margin: ShiftMargin = (0.04, 5, 0.105)
    large_margin: ShiftMargin = (0.7, 4, 0)
    uniform_margins: tuple[ShiftMargin, ...] = ((0.35, 5, 0.85), (0.1, 7, 0.17))
    immature_blocking_decades: float = 1
    min_stamp_shift_decades: float = 1.9
    min_stamp_gap_decades: float = 1
    stamp_tolerance_decades: float = 0.005
    min_duplication_ratio: float = 1.1
    min_tail_gap_decades: float = 0.8
    lower_tail_tolerance_decades: float = 0.5  # Values near zero, as of temperatures, vary more.
    min_tail_z: float = 6
    min_tail_rows: int = 4
    extreme_tail_gap_decades: float = 0.7  # Above the baseline's maximum.
    min_extreme_tail_rows: int = 2
    outlier_gap_decades: float = 1

    def detect(self, comparison: Comparison) -> Iterator[Anomaly]:
        column, current = comparison.column, comparison.current
        if current.nonzero_count < MIN_VALUES:
            return
        candidates = comparison.get_baseline("unit_change", "log_quantiles")
        baseline = [past for past in candidates if past.nonzero_count >= MIN_VALUES]
        if not baseline or 2 * len(baseline) < len(candidates):
            return
        history = np.array([past.log_quantiles for past in baseline])
        quantiles = np.array(current.log_quantiles)
        gaps = quantiles - np.clip(quantiles, history.min(0), history.max(0))
        if np.abs(gaps).max() < self.warning_margin[0]:
            return
        shifts = quantiles - np.median(history, axis=0)
        z_scores = shifts / self._estimate_noise(comparison, baseline, history)
        shift, direction = float(np.median(shifts[INNER_QUANTILES])), np.sign(shifts[P50])
        z_score = float(np.median(z_scores[INNER_QUANTILES] * direction))
        gap = float(np.sort(gaps[INNER_QUANTILES] * direction)[1])
        power_error = abs(shift - round(shift))

        def is_beyond(margin: ShiftMargin) -> bool:
            return gap >= margin[0] and z_score >= margin[1] and abs(shift) >= margin[2]

        if is_stamp := is_load_stamp(baseline):
            # A month or a week number wraps around to 1, but never changes by exactly 100 times.
            is_large = (
                abs(shift) > self.min_stamp_shift_decades and gap > self.min_stamp_gap_decades
            )
            is_certain = is_large and power_error < self.stamp_tolerance_decades
        elif np.ptp(shifts[INNER_QUANTILES]) < (
            self.max_spread_ratio * abs(shift) + self.spread_tolerance_decades
        ):
            is_certain = any(map(is_beyond, (self.large_margin, *self.uniform_margins)))
        else:
            is_certain = shift > 0 and is_beyond(self.large_margin)
        is_blocking = is_certain and (comparison.is_mature or gap >= self.immature_blocking_decades)
        is_suspect = is_beyond(self.warning_margin) and abs(shift) > self.warning_margin[2]
        if is_certain or (is_suspect and not is_stamp):
            is_power = power_error < self.power_tolerance_decades and round(shift) != 0
            message = self._describe_shift(comparison, shift, is_power)
            yield Anomaly("unit_change", column, message, is_blocking, is_indirect=not is_power)
        if not is_blocking and not is_stamp:
            yield from self._detect_tail_shift(comparison, baseline, history, z_scores)

    def _estimate_noise(
        self, comparison: Comparison, baseline: Baseline, history: Floats
    ) -> Floats:
        """Return each log quantile's standard deviation, which is larger for a small load."""
        medians = np.median(history, axis=0)
        prior = self.prior_noise_decades / len(history)
        variance = history.var(0) + prior**2 + self.min_noise_decades**2
        included = self.included_sampling_share / median(past.nonzero_count for past in baseline)
        excess = 1 / max(comparison.current.nonzero_count * comparison.row_weight, 1) - included
        sampling_variance = ((medians[P90] - medians[P10]) / 2) ** 2 * max(excess, 0)
        return np.asarray(np.sqrt(variance + sampling_variance))

    def _describe_shift(self, comparison: Comparison, shift: float, is_power: bool) -> str:
        factor = 10.0 ** (round(shift) if is_power else shift)
        times, divisor = format_approximate(factor), format_approximate(1 / factor)
        ratio = f"{times} times" if shift > 0 else f"1/{divisor} of"
        hint = UNIT_HINTS.get(round(shift), ".") if is_power else "."
        message = f"{comparison.column} is about {ratio} its usual size{hint}"
        if not (total := comparison.current.total):
            return message
        copies = comparison.load.duplicates.copies_per_row
        baseline = [load.duplicates.copies_per_row for load in comparison.history if load.row_count]
        is_duplicated = copies > self.min_duplication_ratio * max(baseline)
        excess = copies / max(median(baseline), 1) if is_duplicated else 1
        qualifier = ", with the repeated rows," if excess > 1 else ""
        actual, expected = format_approximate(total), format_approximate(total / factor / excess)
        return f"{message} Its total{qualifier} would show as about {actual} instead of {expected}."

    def _detect_tail_shift(
        self, comparison: Comparison, baseline: Baseline, history: Floats, z_scores: Floats
    ) -> Iterator[Anomaly]:
        column, current = comparison.column, comparison.current
        quantiles, highest, lowest = current.log_quantiles, history.max(0), history.min(0)
        row_count = current.nonzero_count * comparison.row_weight
        total_text = _describe_total(current, baseline)
        # Compare with the next outer quantile, so that a new mix of known values is no anomaly.
        bounds = [*highest[P10:MAXIMUM], max(np.median(history[:, MAXIMUM]), highest[P97])]
        tails = [(index, quantiles[index] - bounds[index], 1) for index in (P50, P75, P90, P97)]
        tails += [
            (index, lowest[index - 1] - quantiles[index] - self.lower_tail_tolerance_decades, -1)
            for index in (P50, P25, P10)
        ]
        for index, gap, direction in tails:
            share = min(QUANTILES[index], 1 - QUANTILES[index])
            is_extreme = quantiles[index] > highest[MAXIMUM] + self.extreme_tail_gap_decades
            is_far = (
                gap >= self.min_tail_gap_decades and z_scores[index] * direction >= self.min_tail_z
            )
            min_rows = self.min_extreme_tail_rows if is_extreme else self.min_tail_rows
            if (is_extreme or is_far) and share * row_count >= min_rows:
                side = "above" if direction > 0 else "below"
                message = f"At least {share:.0%} of {column} is far {side} its usual size"
                message += f": mixed units?{total_text}"
                yield Anomaly(
                    "unit_change", column, message, comparison.is_mature, share, None, True
                )
                return
        if quantiles[MAXIMUM] > highest[MAXIMUM] + self.outlier_gap_decades:
            ratio = format_approximate(10 ** (quantiles[MAXIMUM] - highest[MAXIMUM]))
            message = f"The largest {column} is {ratio} times the largest in recent loads."
            yield Anomaly("outlier", column, message + total_text, False, 0, is_indirect=True)


def _describe_total(current: ColumnProfile, baseline: Baseline) -> str:
    if not current.total:
        return ""
    actual = format_approximate(current.total)
    expected = format_approximate(median(past.total or 0 for past in baseline))
    return f" Its total would show as about {actual}, against a usual {expected}."


@dataclass(frozen=True)
class TotalJumpDetector(Detector):
    """Detects one bad cell in a snapshot, whose totals otherwise change in small steps."""

    min_change_share: float = 0.2
    min_change_to_step_ratio: float = 5
    max_step_share: float = 0.1
    min_shared_row_share: float = 0.1
    min_retained_row_share: float = 0.95

    def detect(self, comparison: Comparison) -> Iterator[Anomaly]:
        column, load, total = comparison.column, comparison.load, comparison.current.total
        if not total or load.sample_size != load.row_count:
            return
        loads = comparison.get_loads("outlier", "log_quantiles")
        totals = [comparison.get_column(past).total or 0 for past in loads]
        if len(loads) < MIN_MATURE_LOADS or not all(totals):
            return
        last, step = loads[-1], max(abs(after / before - 1) for before, after in pairwise(totals))
        min_change = max(self.min_change_share, self.min_change_to_step_ratio * step)
        min_change += step * (abs((load.load_date - last.load_date).days) - 1)
        if step >= self.max_step_share or abs(total / totals[-1] - 1) < min_change:
            return
        rows, last_rows = load.duplicates, last.duplicates
        shared, compared = count_shared_rows(rows.undated_sketch, last_rows.undated_sketch)
        is_complete = rows.distinct_count > self.min_retained_row_share * last_rows.row_count
        if is_complete and shared > self.min_shared_row_share * compared:
            message = (
                f"{column} adds up to {format_approximate(total)}, against "
                f"{format_approximate(totals[-1])} on {last.load_date}. "
                f"Lately it has not moved by more than {format_percent(step)} in a night."
            )
            yield Anomaly("outlier", column, message, comparison.is_mature, 0, is_indirect=True)


@dataclass(frozen=True)
class SignFlipDetector(Detector):
    """Detects a change in the share of negative values."""

    margin: Margin = (0.15, 6)
    max_shift_decades: float = 0.3  # A quantity that really crosses zero changes its magnitude.
    min_direct_share: float = 0.8

    def detect(self, comparison: Comparison) -> Iterator[Anomaly]:
        column, current = comparison.column, comparison.current
        baseline = comparison.get_baseline("sign_flip", "log_quantiles")
        if not (baseline and current.log_quantiles):
            return
        shares = comparison.compute_proportion(
            baseline, lambda c: c.negative_count, get_nonzero_count
        )
        if shares.has_risen(self.margin) or shares.has_fallen(self.margin):
            message = f"{column} is negative in {shares}.{_describe_total(current, baseline)}"
            shift = current.log_quantiles[P50] - median(
                past.log_quantiles[P50] for past in baseline
            )
            is_blocking = abs(shift) < self.max_shift_decades and comparison.is_mature
            share = abs(shares.current - shares.median)
            is_indirect = share < self.min_direct_share
            yield Anomaly("sign_flip", column, message, is_blocking, share, None, is_indirect)


@dataclass(frozen=True)
class RoundingDetector(Detector):
    """Detects that a column has lost all its decimals."""

    margin: Margin = (0.1, 3)
    min_expected_rows: int = 8
    min_distinct_values: int = 5
    max_shift_decades: float = 1  # Cents have no decimals either, but are a unit change.

    def detect(self, comparison: Comparison) -> Iterator[Anomaly]:
        column, current = comparison.column, comparison.current
        if not current.log_quantiles or current.fractional_count:
            return
        baseline = comparison.get_baseline("rounded_values", "log_quantiles")
        if not baseline or is_load_stamp(baseline):
            return
        shares = comparison.compute_proportion(
            baseline, lambda c: c.fractional_count, get_nonzero_count
        )
        highest = max(past.log_quantiles[P50] for past in baseline)
        if (
            shares.has_fallen(self.margin)
            and min(shares.baseline) * shares.sample_size >= self.min_expected_rows
            and current.log_quantiles[P50] < highest + self.max_shift_decades
            and median(past.distinct_count for past in baseline) >= self.min_distinct_values
        ):
            yield Anomaly("rounded_values", column, f"{column} has decimals in {shares}: rounded?")


@dataclass(frozen=True)
class SwapDetector(Detector):
    """Detects two columns that are each far closer to the other's baseline than to their own."""

    is_per_column = False
    recent_loads: int = 14
    max_columns: int = 60
    min_column_z: float = 3
    min_pair_z: float = 8
    max_swapped_z: float = 4
    min_improvement_ratio: float = 2.5
    type_change_z: float = 20
    new_values_z: float = 8  # The distance of a column that has none of its known values.
    min_length_noise: float = 0.3  # Characters.
    length_range_z: float = 3  # The range of the baseline's mean lengths.
    min_feature_noise: float = 0.02  # Decades or radians, as are the next two.
    prior_feature_noise: float = 0.15
    feature_variance_per_row: float = 0.3

    def detect(self, comparison: Comparison) -> Iterator[Anomaly]:
        columns, baselines, distances = comparison.load.columns, {}, {}
        for name, scope in zip(columns, comparison.split_by_column(), strict=True):
            baselines[name] = scope.get_filled_baseline("swapped_columns")[-self.recent_loads :]
            if baselines[name] and columns[name].filled_count >= MIN_VALUES:
                distances[name] = self._compute_distance(columns[name], baselines[name])
        unpaired = [name for name in distances if distances[name] > self.min_column_z]
        pairs = []
        for left, right in combinations(unpaired[: self.max_columns], 2):
            forward = self._compute_distance(columns[left], baselines[right])
            backward = self._compute_distance(columns[right], baselines[left])
            min_distance = max(self.min_pair_z, self.min_improvement_ratio * (forward + backward))
            is_close = max(forward, backward) < self.max_swapped_z
            if is_close and distances[left] + distances[right] > min_distance:
                pairs.append((forward + backward, left, right))
        for _, left, right in sorted(pairs):
            if left in unpaired and right in unpaired:
                unpaired = [name for name in unpaired if name not in (left, right)]
                message = f"{left} and {right} look swapped: each would show the other's values."
                yield Anomaly("swapped_columns", left, message, comparison.is_mature, 1.0, right)

    def _compute_distance(self, column: ColumnProfile, baseline: Baseline) -> float:
        """Return the largest z-score among the features of `column`."""
        if bool(column.log_quantiles) != bool(baseline[-1].log_quantiles):
            return 0 if column.is_numeric and baseline[-1].is_numeric else self.type_change_z
        if column.log_quantiles:
            features = np.array([_list_features(past) for past in baseline if past.log_quantiles])
            variance = features.var(0) + self.min_feature_noise**2
            variance += self.feature_variance_per_row / column.filled_count
            noise = np.sqrt(variance + (self.prior_feature_noise / len(features)) ** 2)
            return float(np.abs((_list_features(column) - features.mean(0)) / noise).max())
        known = collect_labels(baseline)
        known_rows = sum(count for label, count in column.top_counts.items() if label in known)
        coverage = median(sum(past.top_counts.values()) / past.filled_count for past in baseline)
        new_share = 0 if is_load_stamp(baseline) else coverage - known_rows / column.filled_count
        lengths = [past.mean_length for past in baseline]
        length_noise = self.min_length_noise + (max(lengths) - min(lengths)) / self.length_range_z
        length_z = abs(column.mean_length - median(lengths)) / length_noise
        return max(length_z, self.new_values_z * new_share)


def _list_features(column: ColumnProfile) -> list[float]:
    nonzero = column.nonzero_count
    shares = (
        nonzero / column.filled_count,
        column.fractional_count / nonzero,
        column.negative_count / nonzero,
    )
    return [*column.log_quantiles[P25 : P75 + 1], *map(to_angle, shares)]
