"""Conversion between UTC instants and wall-clock times, both in microseconds since the epoch.

Offsets come from `zoneinfo`, because Arrow's rules end in 2037 and depend on the system's tzdata.
"""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np

from nightgate.ingest.conversion.arrays import Integers, Mask

SECOND = 1_000_000
DAY = 86_400 * SECOND
MIN_TIME, MAX_TIME = -719_162 * DAY, 2_932_897 * DAY - 1  # the years 1 to 9999
_EPOCH = datetime(1970, 1, 1)
_STEP_SIZES = (DAY, 900 * SECOND, SECOND)
_TICK = timedelta(microseconds=1)


def to_clock(instants: Integers, timezone: str) -> Integers:
    if timezone == "UTC":
        return instants
    zone = ZoneInfo(timezone)
    offsets = _compute_offsets(instants, lambda time: time.replace(tzinfo=UTC).astimezone(zone))
    return instants + offsets


def to_instants(clock: Integers, timezone: str) -> tuple[Integers, Mask]:
    """Return UTC instants, and a mask that is false for ambiguous or nonexistent times."""
    if timezone == "UTC":
        return clock, np.ones(len(clock), bool)
    zone = ZoneInfo(timezone)
    before = _compute_offsets(clock, lambda time: time.replace(tzinfo=zone))
    after = _compute_offsets(clock, lambda time: time.replace(tzinfo=zone, fold=1))
    return clock - before, before == after


def _compute_offsets(
    times: Integers, localize: Callable[[datetime], datetime], level: int = 0
) -> Integers:
    """Look up one offset per step, and recurse into the steps that contain a transition."""
    step_size = _STEP_SIZES[level]
    steps = times.clip(MIN_TIME + 2 * DAY, MAX_TIME - 2 * DAY) // step_size
    if len(steps) and np.ptp(steps) < len(steps) // 100:
        distinct, index = np.arange(steps.min(), steps.max() + 1), steps - steps.min()
    else:
        distinct, index = np.unique(steps, return_inverse=True)

    def get_offsets(ticks: Integers) -> Integers:
        deltas = (localize(_EPOCH + tick * _TICK).utcoffset() for tick in ticks.tolist())
        return np.array([(delta or timedelta()) // _TICK for delta in deltas], np.int64)

    start_offsets = get_offsets(distinct * step_size)
    has_transition = start_offsets != get_offsets((distinct + 1) * step_size - 1)
    offsets: Integers = start_offsets[index]
    if has_transition.any():
        inexact = has_transition[index]
        offsets[inexact] = _compute_offsets(times[inexact], localize, level + 1)
    return offsets
