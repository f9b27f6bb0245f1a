"""Detectors of a column's value distribution: blanks, absent values, defaults and shuffling."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from math import log, log1p
from statistics import fmean, median, pvariance

from nightgate.checks.drift import labels
from nightgate.checks.drift.anomaly import Anomaly
from nightgate.checks.drift.comparison import (
    MIN_AFFECTED_ROWS,
    MIN_MATURE_LOADS,
    Baseline,
    Comparison,
    Detector,
    collect_labels,
    is_load_stamp,
)
from nightgate.checks.drift.profiles import ColumnProfile, LoadProfile
from nightgate.checks.drift.profiling import MAX_ASSOCIATION_ROWS
from nightgate.checks.drift.statistics import Margin, Proportion, format_percent


@dataclass(frozen=True)
class BlankDetector(Detector):
    """Detects an increase in blank or non-finite values."""

    min_rows: float = MIN_AFFECTED_ROWS - 0.01  # Allows for rounding.
    min_increase_share: float = 0.05
    max_rare_share: float = 0.01  # Blanks are new if no baseline load has this many.
    min_unpaired_share: float = 0.1  # Rows that are blank here, but not in a paired column.
    immature_blocking_share: float = 0.3
    warning_margin: Margin = (0.05, 3.5)
    blocking_margin: Margin = (0.07, 6)
    new_blocking_margin: Margin = (0.07, 4)
    large_blocking_margin: Margin = (0.2, 4)
    paired_blocking_margin: Margin = (0.3, 6)

    def detect(self, comparison: Comparison) -> Iterator[Anomaly]:
        def get_blank_share(load: LoadProfile) -> float:
            profile = comparison.get_column(load)
            return 1 - (profile.filled_count - profile.non_finite_count) / load.sample_size

        column, current, load = comparison.column, comparison.current, comparison.load
        if not (share := get_blank_share(load)):
            return
        loads = comparison.get_loads("blanked_column")
        baseline = list(map(get_blank_share, loads))
        blanks = Proportion(share, load.sample_size * comparison.row_weight, baseline)
        if not loads or share * blanks.sample_size < self.min_rows:
            return
        if share < blanks.median + self.min_increase_share:
            return
        paired = _find_paired_columns(comparison, loads) if blanks.median else []
        excess_rows = max((other.filled_count for other in paired), default=0)
        is_alone = excess_rows - current.filled_count >= self.min_unpaired_share * load.sample_size
        is_new = max(baseline) < self.max_rare_share
        if paired:
            # A class of rows that lacks all these columns, such as cancelled flights, has peaks.
            is_blocking = is_alone or blanks.has_risen(self.paired_blocking_margin)
        else:
            margin = self.new_blocking_margin if is_new else self.blocking_margin
            is_blocking = blanks.has_risen(margin) or blanks.has_risen(self.large_blocking_margin)
        if is_blocking or blanks.has_risen(self.warning_margin):
            state = "blank or not a finite number" if current.non_finite_count else "blank"
            message = f"{column} is {state} in {blanks}. Figures that use it would leave them out."
            is_blocking &= comparison.is_mature or (is_new and share > self.immature_blocking_share)
            is_indirect = not (is_new or is_alone)
            yield Anomaly("blanked_column", column, message, is_blocking, share, None, is_indirect)


def _find_paired_columns(comparison: Comparison, loads: list[LoadProfile]) -> list[ColumnProfile]:
    """Return the other columns that have as many blanks as this one in each of `loads`."""
    counts = [(load.columns, comparison.get_column(load).filled_count) for load in loads]
    return [
        profile
        for name, profile in comparison.load.columns.items()
        if name != comparison.column
        and len(loads) >= MIN_MATURE_LOADS
        and all(name in past and past[name].filled_count == count for past, count in counts)
    ]


@dataclass(frozen=True)
class AbsentValueDetector(Detector):
    """Detects that a regular value is absent: renamed if a new value has its share, else lost."""

    loads_per_tolerated_absence: int = 12
    max_expected_rows_if_absent: int = 6  # A value once absent despite more is not regular.
    min_unlisted_ratio: int = 4  # Expected rows, over the most that an unlisted value can have.
    prior_dispersion: float = 0.3
    min_other_share: float = 0.01
    min_segment_share: float = 0.02
    blocking_segment_share: float = 0.04
    large_segment_share: float = 0.15
    large_segment_log_odds: float = 6
    small_segment_log_odds: float = 10  # Small segments are many, so chance absences are too.
    numeric_log_odds_ratio: float = 2  # A count or an amount may skip a value.
    min_new_value_rows: int = MIN_AFFECTED_ROWS - 1
    min_new_value_share: float = 0.02
    min_renamed_ratio: float = 0.3  # The new value's share, over the old value's.
    max_renamed_ratio: float = 3.5
    max_novelty_log_odds: float = 5
    min_similar_name_log_odds: float = 2
    min_absence_log_odds: float = 3
    min_rename_log_odds: float = 8

    def detect(self, comparison: Comparison) -> Iterator[Anomaly]:
        column, current = comparison.column, comparison.current
        if not current.filled_count or current.is_date:
            return
        if current.is_text and (renamed := self._find_renamed_value(comparison)):
            yield renamed
            return
        baseline = comparison.get_filled_baseline("missing_segment")
        is_categorical = current.is_text or not any(
            past.fractional_count or _get_max_unlisted_count(past) for past in baseline
        )
        if not baseline or not is_categorical or is_load_stamp(baseline):
            return
        for log_odds, label, share in self._list_absent_values(comparison, baseline)[:1]:
            is_large = share >= self.large_segment_share
            min_log_odds = self.large_segment_log_odds if is_large else self.small_segment_log_odds
            min_log_odds *= 1 if current.is_text else self.numeric_log_odds_ratio
            if log_odds >= min_log_odds and share >= self.min_segment_share:
                message = (
                    f"No row has {labels.quote_label(label)} as {column}, which usually has "
                    f"{format_percent(share)} of them. Its figures would show as zero."
                )
                is_blocking = comparison.is_mature and share >= self.blocking_segment_share
                lost_share = median(
                    past.top_counts.get(label, 0) / load.sample_size
                    for load in comparison.get_loads("missing_segment")
                    if (past := comparison.get_column(load)).filled_count
                )
                yield Anomaly("missing_segment", column, message, is_blocking, lost_share)

    def _list_absent_values(
        self, comparison: Comparison, baseline: Baseline
    ) -> list[tuple[float, str, float]]:
        """Return (log odds against the absence, label, median share), the least likely first."""
        current, absent = comparison.current, []
        for label in collect_labels([baseline[0], baseline[-1]]).difference(current.top_counts):
            lacking = [past.filled_count for past in baseline if label not in past.top_counts]
            if len(lacking) > len(baseline) // self.loads_per_tolerated_absence:
                continue
            shares = comparison.compute_label_proportion(baseline, label)
            mean = fmean(shares.baseline)
            min_rows = self.min_unlisted_ratio * _get_max_unlisted_count(current)
            is_irregular = mean * max(lacking, default=0) > self.max_expected_rows_if_absent
            if is_irregular or mean * current.filled_count < min_rows:
                continue
            # The probability of a zero count under a negative binomial distribution.
            sampling_variance = fmean(mean * (1 - mean) / past.filled_count for past in baseline)
            dispersion = max(pvariance(shares.baseline) - sampling_variance, 0) / mean**2
            dispersion += self.prior_dispersion / len(baseline)
            expected_rows = -log(max(1 - mean, self.min_other_share)) * shares.sample_size
            absent.append((log1p(expected_rows * dispersion) / dispersion, label, shares.median))
        return sorted(absent, reverse=True)

    def _find_renamed_value(self, comparison: Comparison) -> Anomaly | None:
        current, baseline = comparison.current, comparison.get_filled_baseline("renamed_value")
        known, counts = collect_labels(baseline), current.top_counts
        min_rows = max(self.min_new_value_rows, self.min_new_value_share * current.filled_count)
        new_labels = [label for label in counts if counts[label] >= min_rows and label not in known]
        if not (baseline and new_labels):
            return None
        loads = comparison.get_loads("renamed_value")
        last_date = [load.load_date for load in loads if comparison.get_column(load).filled_count][
            -1
        ]
        is_stamp = is_load_stamp(baseline)
        is_new_month = is_stamp and last_date.month != comparison.load.load_date.month
        absent = [] if is_new_month else self._list_absent_values(comparison, baseline)
        removed = [old for old in known if old not in counts and not labels.is_private_label(old)]
        for label in new_labels:
            share = counts[label] / current.filled_count
            novelty = min(counts[label] * comparison.row_weight, self.max_novelty_log_odds)
            if len(baseline) > 1 and _get_max_transient_share(baseline) >= share / 2:
                novelty = 0
            similar = [old for old in removed if _is_extended_label(old, label)]
            candidates = (
                (log_odds, old)
                for log_odds, old, old_share in absent
                if self.min_renamed_ratio < share / old_share < self.max_renamed_ratio
            )
            absence, old_label = next(candidates, (0, ""))
            is_blocking = comparison.is_mature and not is_stamp
            if similar and novelty >= self.min_similar_name_log_odds:
                old_label, is_blocking = max(sorted(similar), key=len), True
            elif (
                absence < self.min_absence_log_odds or absence + novelty < self.min_rename_log_odds
            ):
                continue
            message = (
                f"In {comparison.column}, {labels.quote_label(old_label)} is gone and "
                f"{labels.quote_label(label)} has its share. "
                f"{format_percent(share)} of rows would be shown under the new name."
            )
            return Anomaly("renamed_value", comparison.column, message, is_blocking, share)
        return None


def _get_max_unlisted_count(column: ColumnProfile) -> int:
    """Return the most rows that a value can have without being in `top_counts`."""
    return min(column.top_counts.values()) if column.distinct_count > len(column.top_counts) else 0


def _get_max_transient_share(baseline: Baseline) -> float:
    """Return the largest share of a label that occurs in only one load of `baseline`."""
    load_counts = Counter(label for past in baseline for label in past.top_counts)
    shares = (item for past in baseline for item in _get_label_shares(past).items())
    return max((share for label, share in shares if load_counts[label] == 1), default=0)


def _get_label_shares(column: ColumnProfile) -> dict[str, float]:
    return {label: count / column.filled_count for label, count in column.top_counts.items()}


def _is_extended_label(old: str, new: str) -> bool:
    """Return whether `new` is `old` with one affix: true for N and N_v2, false for 12 and 120."""
    prefix, match, suffix = new.partition(old)
    is_word = bool(match) and not prefix[-1:].isalnum() and not suffix[:1].isalnum()
    is_different = labels.normalize_label(old) != labels.normalize_label(new)
    return is_word and is_different and not (prefix and suffix)


@dataclass(frozen=True)
class DefaultValueDetector(Detector):
    """Detects one value with a far larger share than in any baseline load.

    A surge is a share minus its median. The replaced share is of the rows with other values.
    """

    max_candidates: int = 4
    min_share: float = 0.05
    common_share: float = 0.1  # The share of a common value also varies in valid data.
    candidate_margin: Margin = (0.03, 3.5)
    warning_margin: Margin = (0.1, 6)
    warning_surge_margin: Margin = (0.1, 3)
    blocking_margin: Margin = (0.25, 6)
    blocking_surge_margin: Margin = (0.15, 4.5)
    blocking_replaced_share: float = 0.75
    placeholder_margin: Margin = (0.08, 6)
    placeholder_surge_margin: Margin = (0.05, 3)
    placeholder_replaced_share: float = 0.5
    dominant_placeholder_margin: Margin = (0.05, 4)
    dominant_placeholder_replaced_share: float = 0.65

    def detect(self, comparison: Comparison) -> Iterator[Anomaly]:
        column, current = comparison.column, comparison.current
        baseline = comparison.get_filled_baseline("default_value")
        if not baseline or current.is_date or is_load_stamp(baseline):
            return
        last_shares = _get_label_shares(baseline[-1])
        for label, share in list(_get_label_shares(current).items())[: self.max_candidates]:
            if current.top_counts[label] < MIN_AFFECTED_ROWS or share < self.min_share:
                return
            if share < last_shares.get(label, 0) + self.candidate_margin[0]:
                continue
            shares = comparison.compute_label_proportion(baseline, label)
            if not shares.has_risen(self.candidate_margin):
                continue
            # If other values surge in the baseline, this one may surge too.
            surge = Proportion(
                share - shares.median, shares.sample_size, self._list_surges(baseline)
            )
            replaced = surge.current / (1 - shares.median)
            is_default = self._is_default(label, shares, surge, replaced)
            is_suspect = shares.has_risen(self.warning_margin)
            if is_default or (is_suspect and surge.has_risen(self.warning_surge_margin)):
                loss = f"About {format_percent(replaced)} of its other values would be lost"
                suffix = f": a default? {loss}" if is_default else ""
                message = f"{column} is {labels.quote_label(label)} in {shares}{suffix}."
                is_blocking = is_default and comparison.is_mature
                is_indirect = shares.median >= self.common_share and share < 1
                yield Anomaly(
                    "default_value", column, message, is_blocking, replaced, None, is_indirect
                )
                return

    def _is_default(
        self, label: str, shares: Proportion, surge: Proportion, replaced: float
    ) -> bool:
        if not labels.is_placeholder(label):
            return (
                shares.has_risen(self.blocking_margin)
                and surge.has_risen(self.blocking_surge_margin)
                and (replaced >= self.blocking_replaced_share or not shares.median)
            )
        is_dominant = replaced >= self.dominant_placeholder_replaced_share
        return (is_dominant and shares.has_risen(self.dominant_placeholder_margin)) or (
            shares.has_risen(self.placeholder_margin)
            and (surge.has_risen(self.placeholder_surge_margin) or not max(shares.baseline))
            and (replaced >= self.placeholder_replaced_share or shares.median < self.common_share)
        )

    def _list_surges(self, baseline: Baseline) -> list[float]:
        """Return for each load the largest surge among its most frequent values."""
        loads, limit = list(map(_get_label_shares, baseline)), self.max_candidates
        leading = {label for load in loads for label in list(load)[:limit]}
        medians = {label: median(load.get(label, 0) for load in loads) for label in leading}
        return [max(load[label] - medians[label] for label in list(load)[:limit]) for load in loads]


@dataclass(frozen=True)
class ShuffleDetector(Detector):
    """Detects a column that another predicts in the baseline, and none predicts in this load."""

    max_correlation: float = 0.5
    min_baseline_share: float = 0.8  # Of the baseline loads, which must have an association.
    min_correlation_drop: float = 0.2
    min_drop_to_spread_ratio: float = 1.2
    max_remaining_ratio: float = 0.25  # Of the lowest baseline correlation.
    chance_z: float = 2.2

    def detect(self, comparison: Comparison) -> Iterator[Anomaly]:
        column, association = comparison.column, comparison.current.association
        if not association or association[0] > self.max_correlation:
            return
        baseline = comparison.get_baseline("shuffled_column", "association")
        min_loads = len(comparison.get_loads("shuffled_column")) * self.min_baseline_share
        if not baseline or len(baseline) < min_loads:
            return
        associations = [past.association for past in baseline if past.association]
        strengths, predictors = zip(*associations, strict=True)
        row_count = min(max(comparison.load.duplicates.distinct_count, 1), MAX_ASSOCIATION_ROWS)
        noise, lowest = self.chance_z / row_count**0.5, min(strengths)
        spread = (median(strengths) - lowest) * self.min_drop_to_spread_ratio
        has_dropped = lowest - association[0] >= max(self.min_correlation_drop, spread, noise)
        if has_dropped and association[0] < max(noise, self.max_remaining_ratio * lowest):
            [(predictor, _)] = Counter(predictors).most_common(1)
            message = f"{column} no longer goes with {predictor}: are its values in the wrong rows?"
            yield Anomaly(
                "shuffled_column", column, message, comparison.is_mature, is_indirect=True
            )
