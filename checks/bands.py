"""Expected ranges (bands) computed from baseline samples."""

from collections.abc import Sequence
from decimal import Decimal
from statistics import mean, median, stdev

Band = tuple[Decimal, Decimal]
MAD_TO_STDEV = Decimal("1.4826")
# Used if the spread is 0, where any change would have an infinite z-score.
FALLBACK_SPREAD_RATIO = Decimal("0.01")


def compute_median_band(samples: Sequence[Decimal], tolerance: Decimal) -> Band:
    center = median(samples)
    return _build_band(center, tolerance * abs(center))


def compute_mad_band(samples: Sequence[Decimal], z: Decimal) -> Band:
    center = median(samples)
    mad = median(abs(sample - center) for sample in samples)
    return _build_deviation_band(center, MAD_TO_STDEV * mad, z)


def compute_zscore_band(samples: Sequence[Decimal], z: Decimal) -> Band:
    spread = stdev(samples) if len(samples) > 1 else Decimal(0)
    return _build_deviation_band(mean(samples), spread, z)


def _build_deviation_band(center: Decimal, spread: Decimal, z: Decimal) -> Band:
    return _build_band(center, z * (spread or FALLBACK_SPREAD_RATIO * abs(center)))


def _build_band(center: Decimal, radius: Decimal) -> Band:
    return center - radius, center + radius
