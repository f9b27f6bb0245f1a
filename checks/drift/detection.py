"""Running the detectors, and reducing their anomalies to root causes."""

import logging
from collections.abc import Sequence
from typing import get_args

from nightgate.checks.drift.anomaly import Anomaly, AnomalyType
from nightgate.checks.drift.comparison import Comparison, Detector
from nightgate.checks.drift.detectors import categorical, numeric, temporal, text, volume

logger = logging.getLogger(__name__)

DETECTORS: Sequence[Detector] = (
    volume.ReplayDetector(),
    volume.DuplicateDetector(),
    volume.RowCountDetector(),
    numeric.SwapDetector(),
    categorical.BlankDetector(),
    text.VariantDetector(),
    categorical.AbsentValueDetector(),
    categorical.DefaultValueDetector(),
    text.ShapeDetector(),
    categorical.ShuffleDetector(),
    numeric.UnitChangeDetector(),
    numeric.TotalJumpDetector(),
    numeric.SignFlipDetector(),
    numeric.RoundingDetector(),
    temporal.TimeDetector(),
)
PRIORITIES = {name: index for index, name in enumerate(get_args(AnomalyType))}
FULL_REPLAY_SHARE = 0.9  # A replay of more rows than this explains every other anomaly.


def detect_anomalies(comparison: Comparison) -> list[Anomaly]:
    """Return one anomaly at most per type and column: blocking ones first, then by priority."""
    if not comparison.load.sample_size:
        return list(volume.RowCountDetector().detect(comparison))
    anomalies = [
        anomaly
        for scope in (comparison, *comparison.split_by_column())
        for detector in DETECTORS
        if detector.is_per_column == (scope.column is not None)
        for anomaly in detector.detect(scope)
    ]
    # The last one of each type and column is kept.
    anomalies.sort(key=lambda anomaly: (anomaly.is_blocking, not anomaly.is_indirect))
    unique = {(anomaly.type, anomaly.column): anomaly for anomaly in anomalies}
    logger.debug("Anomalies of %s: %s", comparison.load.load_date, list(unique))
    return sorted(unique.values(), key=lambda item: (not item.is_blocking, _get_rank(item)))


def select_root_causes(anomalies: Sequence[Anomaly]) -> list[Anomaly]:
    """Return the anomalies that are not a consequence of another."""
    causes: list[Anomaly] = []
    for anomaly in sorted(anomalies, key=lambda item: (item.is_indirect, _get_rank(item))):
        if not any(_is_consequence(anomaly, cause) for cause in causes):
            causes.append(anomaly)
    # A default value displaces other values, and a lost segment raises the share of the rest.
    # Only the row count distinguishes the two.
    is_partial = any(anomaly.type == "partial_load" for anomaly in anomalies)
    ambiguous = {cause.column for cause in causes if cause.type == "default_value"}
    ambiguous &= {cause.column for cause in causes if cause.type == "missing_segment"}
    consequence = "default_value" if is_partial else "missing_segment"
    return [cause for cause in causes if cause.type != consequence or cause.column not in ambiguous]


def _get_rank(anomaly: Anomaly) -> tuple[int, float]:
    return PRIORITIES[anomaly.type], -anomaly.affected_share


def _is_consequence(anomaly: Anomaly, cause: Anomaly) -> bool:
    if cause.type == "replayed_load":
        is_full_replay = cause.affected_share > FULL_REPLAY_SHARE
        return is_full_replay or anomaly.type in ("time_shift", "extra_rows")
    if cause.type == "missing_segment" and not anomaly.is_indirect:
        return anomaly.type == "missing_segment"
    if anomaly.column and anomaly.column in (cause.column, cause.other_column):
        return True
    if anomaly.type in ("shuffled_column", "extra_rows"):
        return cause.type != anomaly.type
    return anomaly.is_indirect and cause.type in ("missing_segment", "partial_load")
