"""The statistics that detectors share, and their formatting."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import asin, sqrt
from statistics import median

import numpy as np
from numpy.typing import NDArray

from nightgate.checks.drift.profiles import ColumnProfile

type Floats = NDArray[np.float64]
type Margin = tuple[float, float]
"""The minimum share beyond the baseline's range, and the minimum z-score."""

HOURS_PER_DAY = 24
PRIOR_ANGLE_DEVIATION = 0.15  # Radians. Divided by the number of baseline loads.
MIN_UNDERDISPERSION_LOADS, MIN_UNDERDISPERSION_SHARE, MAX_UNDERDISPERSION_SHARE = 7, 0.05, 0.95
MIN_WHOLE_PERCENT_SHARE, MAX_WHOLE_PERCENT_SHARE = 0.02, 0.99
MIN_GROUPED_NUMBER, MAX_GROUPED_NUMBER = 100, 1e18


def to_angle(share: float) -> float:
    """Apply the arcsine transform, after which sampling variance does not depend on `share`."""
    return asin(sqrt(min(max(share, 0), 1)))


@dataclass(frozen=True)
class Proportion:
    """A share of `sample_size` rows in the current load, and its values in the baseline loads."""

    current: float
    sample_size: float
    baseline: Sequence[float]

    @property
    def median(self) -> float:
        return median(self.baseline)

    @property
    def z_score(self) -> float:
        angles = list(map(to_angle, self.baseline))
        count, mean = len(angles), sum(angles) / len(angles)
        variance = sum((angle - mean) ** 2 for angle in angles) / max(count - 1, 1)
        load_noise = sqrt(variance + (PRIOR_ANGLE_DEVIATION / count) ** 2)
        sampling_noise = 0.5 / sqrt(max(self.sample_size, 1))
        is_central = MIN_UNDERDISPERSION_SHARE < self.median < MAX_UNDERDISPERSION_SHARE
        if count >= MIN_UNDERDISPERSION_LOADS and is_central:
            # Scheduled rows vary less than a random sample does.
            sampling_noise = min(sampling_noise, max(2 * load_noise, sampling_noise / 2))
        # `load_noise` already includes some sampling noise, so halve the smaller term.
        smaller, larger = sorted((load_noise, sampling_noise))
        return (to_angle(self.current) - median(angles)) / sqrt(larger**2 + smaller**2 / 4)

    def has_risen(self, margin: Margin) -> bool:
        """Return whether the share is above every baseline value by `margin`."""
        return self.current >= max(self.baseline) + margin[0] and self.z_score >= margin[1]

    def has_fallen(self, margin: Margin) -> bool:
        """Return whether the share is below every baseline value by `margin`."""
        return self.current <= min(self.baseline) - margin[0] and self.z_score <= -margin[1]

    def __str__(self) -> str:
        current, baseline = format_percent(self.current), format_percent(self.median)
        return f"{current} of rows, against a usual {baseline}"


def get_hour_shares(columns: Sequence[ColumnProfile]) -> Floats:
    """Return one row of 24 shares for each of `columns`."""
    counts = np.array([column.hour_counts for column in columns], np.float64)
    return np.asarray(counts / counts.sum(1, keepdims=True))


def compute_distance(left: Floats, right: Floats) -> Floats:
    """Return the total variation distance of the distributions along the last axis."""
    return np.asarray(np.abs(left - right).sum(-1) / 2)


def format_percent(share: float) -> str:
    is_extreme = 0 < share < MIN_WHOLE_PERCENT_SHARE or MAX_WHOLE_PERCENT_SHARE < share < 1
    return f"{share:.1%}" if is_extreme else f"{share:.0%}"


def format_approximate(value: float) -> str:
    """Format `value` with three significant digits."""
    rounded = float(f"{value:.3g}")
    is_grouped = MIN_GROUPED_NUMBER <= abs(rounded) < MAX_GROUPED_NUMBER
    return f"{rounded:,.0f}" if is_grouped else f"{rounded:g}"
