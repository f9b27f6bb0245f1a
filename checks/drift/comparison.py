"""The interface of a detector, and its input: a load's profile with those of its baseline."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from statistics import median
from typing import ClassVar, Literal, Self

from nightgate.checks.drift.anomaly import MIN_BASELINE_LOADS, Anomaly, AnomalyType
from nightgate.checks.drift.profiles import ColumnProfile, LoadProfile
from nightgate.checks.drift.statistics import Proportion

MIN_MATURE_LOADS = 5
MIN_AFFECTED_ROWS = 4
MAX_STAMP_VALUES = 2

type Baseline = Sequence[ColumnProfile]
type Feature = Literal["is_text", "log_quantiles", "is_date", "hour_counts", "association"]
"""A field of `ColumnProfile` that is falsy where it does not apply."""


@dataclass(frozen=True)
class Comparison:
    """A load, or one `column` of it, and the accepted loads to compare it with."""

    load: LoadProfile
    history: Sequence[LoadProfile]
    """Oldest first, regardless of baseline resets."""
    get_reset_date: Callable[[AnomalyType, str | None], date | None] = lambda *_: None
    column: str | None = None

    def split_by_column(self) -> list[Self]:
        return [replace(self, column=name) for name in self.load.columns]

    def get_column(self, load: LoadProfile) -> ColumnProfile:
        assert self.column is not None
        return load.columns[self.column]

    @cached_property
    def current(self) -> ColumnProfile:
        """The profile of `column` in the current load."""
        return self.get_column(self.load)

    def get_loads(
        self, anomaly_type: AnomalyType, having: Feature | None = None
    ) -> list[LoadProfile]:
        """Return the non-empty loads since the baseline of `anomaly_type` was last reset.

        With a `column`, return only loads that have it, with the feature `having`. Return no
        loads if too few remain.
        """
        since = self.get_reset_date(anomaly_type, self.column) or date.min
        recent = [load for load in self.history if load.load_date >= since]
        loads = [load for load in recent if load.sample_size]
        if (name := self.column) is not None:
            loads = [load for load in loads if name in load.columns]
            loads = [load for load in loads if not having or getattr(load.columns[name], having)]
        # After a reset, accept fewer loads, or detection would be disabled for the next load.
        return loads if len(loads) >= min(MIN_BASELINE_LOADS, len(recent)) else []

    def get_baseline(self, anomaly_type: AnomalyType, having: Feature | None = None) -> Baseline:
        """Return the profiles of `column` in the loads of `get_loads`."""
        return list(map(self.get_column, self.get_loads(anomaly_type, having)))

    def get_filled_baseline(self, anomaly_type: AnomalyType) -> Baseline:
        """Return `get_baseline` without the loads in which `column` is entirely blank."""
        return [past for past in self.get_baseline(anomaly_type) if past.filled_count]

    @cached_property
    def is_mature(self) -> bool:
        """Whether the history is long enough, and has this weekday, to justify a quarantine.

        Otherwise a weekday with legitimately different data could never enter the baseline.
        """
        weekdays = {load.load_date.weekday() for load in self.history}
        return len(self.history) >= MIN_MATURE_LOADS and self.load.load_date.weekday() in weekdays

    @cached_property
    def row_weight(self) -> float:
        """The effective sample size per row: below 1 if the load has excess duplicates."""
        baseline = median(load.duplicates.cluster_size for load in self.history)
        return float(min(1, baseline / self.load.duplicates.cluster_size))

    def compute_proportion(
        self,
        baseline: Baseline,
        get_count: Callable[[ColumnProfile], float],
        get_total: Callable[[ColumnProfile], int] = lambda column: column.filled_count,
    ) -> Proportion:
        """Return `get_count` as a share of `get_total`, in the current load and in `baseline`."""
        columns = [self.current, *baseline]
        current, *shares = (get_count(column) / max(get_total(column), 1) for column in columns)
        return Proportion(current, get_total(self.current) * self.row_weight, shares)

    def compute_label_proportion(self, baseline: Baseline, label: str) -> Proportion:
        return self.compute_proportion(baseline, lambda column: column.top_counts.get(label, 0))


class Detector(ABC):
    """Subclasses are frozen dataclasses whose fields are their thresholds.

    A threshold's name ends in its unit: a `share` is from 0 to 1, `decades` are a difference of
    log10 values, `z` is in standard deviations and `log_odds` are natural logarithms.
    """

    is_per_column: ClassVar[bool] = True
    """Whether `detect` is called for each column, or once with `comparison.column` None."""

    @abstractmethod
    def detect(self, comparison: Comparison) -> Iterator[Anomaly]:
        """Yield the anomalies of `comparison.load`, which has at least one row."""


def collect_labels(baseline: Baseline) -> set[str]:
    return {label for past in baseline for label in past.top_counts}


def is_load_stamp(baseline: Baseline) -> bool:
    """Return whether a column has about one value per load, as a month or a holiday flag does."""
    counts = [past.distinct_count for past in baseline]
    return median(counts) <= 1 or max(counts) <= MAX_STAMP_VALUES < len(collect_labels(baseline))
