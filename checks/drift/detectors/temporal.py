"""Detectors for dates and times: shifted hours, shifted dates and hours without rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

import numpy as np

from nightgate.checks.drift.anomaly import Anomaly
from nightgate.checks.drift.comparison import Comparison, Detector, collect_labels
from nightgate.checks.drift.statistics import (
    HOURS_PER_DAY,
    Margin,
    compute_distance,
    format_percent,
    get_hour_shares,
)
from nightgate.core.formatting import format_count

HOURS = np.arange(HOURS_PER_DAY)
ROTATIONS = (HOURS + HOURS[:, None]) % HOURS_PER_DAY


@dataclass(frozen=True)
class DateShiftDetector(Detector):
    """Detects dates at an unexpected offset from the load date. `TimeDetector` runs it."""

    single_date_share: float = 0.7  # A load with this share on one date is a daily load.
    daily_tolerance_days: int = 31
    multi_day_tolerance_days: int = 366
    tolerance_to_range_ratio: int = 3
    immature_blocking_days: int = 31
    max_regular_offsets: int = 12
    max_off_date_share: float = 0.5
    min_shifted_rows: int = 3
    shifted_margin: Margin = (0.05, 4)
    newly_shifted_margin: Margin = (0.05, 0)
    default_date_margin: Margin = (0.1, 5)

    def detect(self, comparison: Comparison) -> Iterator[Anomaly]:
        if anomaly := self.find_median_shift(comparison) or self.find_partial_shift(comparison):
            yield anomaly

    def find_median_shift(self, comparison: Comparison) -> Anomaly | None:
        baseline = comparison.get_baseline("time_shift", "is_date")
        if not (baseline and comparison.current.is_date):
            return None
        offset = comparison.current.median_day_offset
        offsets = [past.median_day_offset for past in baseline]
        # An offset that varies, such as that of the last working day, gets a tolerance.
        tolerance = self.tolerance_to_range_ratio * (max(offsets) - min(offsets))
        if any(
            max(past.top_counts.values()) < self.single_date_share * past.filled_count
            for past in baseline
        ):
            tolerance = max(self.multi_day_tolerance_days, tolerance)
        elif tolerance:
            tolerance = max(self.daily_tolerance_days, tolerance)
        if min(offsets) - tolerance <= offset <= max(offsets) + tolerance:
            return None
        days = round(offset - median(offsets))
        message = (
            f"{comparison.column} is {_format_shift(days, 'day')} than usual for the load's date. "
            "Most rows would be shown under the wrong day."
        )
        is_blocking = comparison.is_mature or abs(days) > self.immature_blocking_days
        return Anomaly("time_shift", comparison.column, message, is_blocking)

    def find_partial_shift(self, comparison: Comparison) -> Anomaly | None:
        column, baseline = comparison.column, comparison.get_baseline("time_shift", "is_date")
        if not (baseline and comparison.current.is_date):
            return None
        known, is_mature = collect_labels(baseline), comparison.is_mature
        if len(known) > self.max_regular_offsets:
            # The dates are dispersed, so only a concentration on one new date is evidence.
            shares = comparison.compute_proportion(baseline, lambda c: max(c.top_counts.values()))
            is_known = next(iter(comparison.current.top_counts)) in known
            if is_known or not shares.has_risen(self.default_date_margin):
                return None
            message = (
                f"One unusual date has {format_percent(shares.current)} of {column}: a default?"
            )
            return Anomaly("default_value", column, message, is_mature, shares.current)
        mode = next(iter(baseline[-1].top_counts))
        off_date = comparison.compute_proportion(
            baseline, lambda c: c.filled_count - c.top_counts.get(mode, 0)
        )
        if max(off_date.baseline) >= self.max_off_date_share:
            return None
        unknown = comparison.compute_proportion(
            baseline, lambda c: c.filled_count - sum(c.top_counts.get(label, 0) for label in known)
        )
        for shares in (off_date, unknown):
            margin = self.shifted_margin if max(shares.baseline) else self.newly_shifted_margin
            row_count = shares.current * shares.sample_size
            if shares.has_risen(margin) and row_count >= self.min_shifted_rows:
                message = (
                    f"{column} is at an unusual distance from the load's date in {shares}. "
                    "They would be shown under the wrong day."
                )
                return Anomaly("time_shift", column, message, is_mature, shares.current)
        return None


@dataclass(frozen=True)
class MissingHoursDetector(Detector):
    """Detects hours without rows, and a lost or new time of day. `TimeDetector` runs it."""

    min_midnight_rows: int = 8
    max_empty_ratio: float = 0.03  # An hour with this part of its expected rows counts as empty.
    min_gap_share: float = 0.04  # In every baseline load.
    min_median_gap_share: float = 0.1
    max_regular_deviation_share: float = 0.003
    min_log_odds: float = 8
    min_regular_log_odds: float = 2.5
    smoothed_total_share: float = 1.001  # Keeps the logarithm finite.

    def detect(self, comparison: Comparison) -> Iterator[Anomaly]:
        column, current = comparison.column, comparison.current
        baseline = comparison.get_baseline("missing_hours", "hour_counts")
        if baseline and current.hour_counts:
            yield from self._detect_gap(comparison)
        elif baseline and current.is_date and current.filled_count >= self.min_midnight_rows:
            if len(baseline) == len(comparison.get_loads("missing_hours")):
                message = f"{column} has lost its time of day: every value is at midnight."
                yield Anomaly("missing_hours", column, message)
        elif current.hour_counts:
            dates = comparison.get_baseline("time_shift", "is_date")
            if dates and not any(past.hour_counts for past in dates):
                message = (
                    f"{column} has always been at midnight, and is not now: another time zone?"
                )
                is_blocking = not current.hour_counts[0] and comparison.is_mature
                yield Anomaly("time_shift", column, message, is_blocking)

    def _detect_gap(self, comparison: Comparison) -> Iterator[Anomaly]:
        column, counts = comparison.column, np.array(comparison.current.hour_counts)
        baseline = comparison.get_baseline("missing_hours", "hour_counts")
        history = get_hour_shares(baseline)
        is_empty = counts <= self.max_empty_ratio * history.mean(0) * counts.sum()
        runs = np.split(HOURS, np.flatnonzero(np.diff(is_empty)) + 1)
        if not (gaps := [run for run in runs if is_empty[run[0]]]):
            return
        gap = max(gaps, key=lambda run: history[:, run].sum())
        shares = history[:, gap].sum(1).tolist()
        share = median(shares)
        baseline_size = median(past.distinct_time_count for past in baseline)
        sample_size = max(comparison.current.distinct_time_count, baseline_size / 2)
        log_odds = -np.log(self.smoothed_total_share - (min(shares) + share) / 2) * sample_size
        is_regular = median(abs(past - share) for past in shares) < self.max_regular_deviation_share
        is_large = min(shares) >= self.min_gap_share and share >= self.min_median_gap_share
        if is_large and log_odds >= (
            self.min_regular_log_odds if is_regular else self.min_log_odds
        ):
            message = (
                f"{column} has next to no rows from {gap[0]:02}:00 to {gap[-1] + 1:02}:00, which "
                f"usually has {format_percent(share)} of them. Totals would be that much too low."
            )
            yield Anomaly("missing_hours", column, message, comparison.is_mature, share, None, True)


@dataclass(frozen=True)
class TimeDetector(Detector):
    """Detects shifted hours, or else shifted dates, or else missing hours.

    Each of these causes the symptoms of the later ones. Distances are total variation distances.
    """

    min_times: int = 12
    min_export_hour_share: float = 0.8
    max_export_shift_days: int = 31
    max_valid_shift_hours: int = 2  # Daylight saving time shifts by 1, and a holiday by up to 2.
    min_gain_distance: float = 0.04
    min_gain_share: float = 0.4
    min_exact_ratio: float = 3  # The distance before the shift is undone, over that after it.

    def detect(self, comparison: Comparison) -> Iterator[Anomaly]:
        if not (comparison.current.is_date or comparison.current.hour_counts):
            return
        if self._is_export_time(comparison):
            return
        dates, (hours, is_exact) = DateShiftDetector(), self._estimate_shift(comparison)
        if abs(hours) > 1 or (hours and not dates.find_median_shift(comparison)):
            message = (
                f"{comparison.column} is about {_format_shift(hours, 'hour')} than usual: another "
                "time zone? Rows would be shown under the wrong hour, and some under the wrong day."
            )
            is_exact = is_exact or dates.find_partial_shift(comparison) is not None
            excess_hours = abs(hours) - self.max_valid_shift_hours
            is_blocking = (
                excess_hours >= 0 if is_exact else excess_hours > 0
            ) and comparison.is_mature
            yield Anomaly(
                "time_shift", comparison.column, message, is_blocking, is_indirect=not is_exact
            )
        else:
            yield from list(dates.detect(comparison)) or MissingHoursDetector().detect(comparison)

    def _is_export_time(self, comparison: Comparison) -> bool:
        """Return whether the column is the export job's run time, which a rerun validly changes."""
        current, baseline = comparison.current, comparison.get_baseline("time_shift", "hour_counts")
        if not (baseline and current.hour_counts):
            return False
        peak_share = median(max(past.hour_counts) / past.filled_count for past in baseline)
        days = abs(current.median_day_offset - baseline[-1].median_day_offset)
        return (
            peak_share > self.min_export_hour_share
            and median(past.filled_count for past in baseline) >= self.min_times
            and days <= self.max_export_shift_days
        )

    def _estimate_shift(self, comparison: Comparison) -> tuple[int, bool]:
        """Return the shift in hours that best explains the load, and whether it does so fully."""
        current, loads = comparison.current, comparison.get_loads("time_shift", "hour_counts")
        if not (loads and current.hour_counts):
            return 0, False
        history = get_hour_shares(list(map(comparison.get_column, loads)))
        weekdays = np.array([load.load_date.weekday() for load in loads])
        # Compare with every weekday, since a holiday resembles a Sunday.
        models = [history.mean(0), *(history[weekdays == day].mean(0) for day in set(weekdays))]
        rotated = get_hour_shares([current])[0][ROTATIONS]
        distances = compute_distance(rotated[:, None], np.array(models)).min(1)
        noise, hours = compute_distance(history, models[0]), int(distances.argmin())
        gain, time_count = distances[0] - distances[hours], current.distinct_time_count
        if (
            distances[0] < np.median(noise)
            or gain < max(self.min_gain_distance, self.min_gain_share * distances[0])
            or (noise.max() and (time_count < self.min_times or gain < 1 / np.sqrt(time_count)))
        ):
            return 0, False
        is_exact = distances[hours] <= min(distances[0] / self.min_exact_ratio, np.median(noise))
        return hours if hours <= HOURS_PER_DAY / 2 else hours - HOURS_PER_DAY, bool(is_exact)


def _format_shift(count: int, unit: str) -> str:
    return f"{format_count(abs(count), unit)} {'later' if count > 0 else 'earlier'}"
