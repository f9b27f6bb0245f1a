"""Comparison of a metric with its baseline."""

from decimal import Decimal
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from nightgate.checks.bands import Band, compute_mad_band, compute_median_band, compute_zscore_band
from nightgate.checks.base import Check, Finding, Night
from nightgate.checks.measures import Aggregate, Grouped
from nightgate.checks.subject import Subject
from nightgate.checks.thresholds import (
    AmountOrShare,
    reject_text_metric,
    to_decimal,
    to_json_number,
)
from nightgate.core.formatting import format_count, format_list, format_number, format_value

DEFAULT_TOLERANCE = Decimal("0.5")
# method: (band function, default window, default min_history, default tolerance or z)
METHODS = {
    "median": (compute_median_band, 7, 3, DEFAULT_TOLERANCE),
    "mad": (compute_mad_band, 14, 7, Decimal(4)),
    "zscore": (compute_zscore_band, 28, 7, Decimal(3)),
}
MAX_DETAIL_GROUPS = 1000


class HistoryCheck(Check):
    """A metric is within the band that recent accepted loads give. With `by`, counts groups."""

    type = "history"
    metric: str = Field(description="A SQL aggregate, such as sum(amount).")
    method: Literal["median", "mad", "zscore"] = Field("median", description="How to make a band.")
    window: int | None = Field(None, ge=1, description="Loads to look at: 7, 14 or 28 by method.")
    min_history: int | None = Field(None, ge=1, description="Skip with fewer loads: 3, 7 or 7.")
    tolerance: AmountOrShare | None = Field(None, description="For `median`: 0.5 or 50%.")
    z: Decimal | None = Field(None, gt=0, description="Deviations, for `mad` (4) or `zscore` (3).")
    season: Literal["weekday"] | None = Field(None, description="Compare with the same weekday.")
    by: str | None = Field(None, description="A column whose values each get their own band.")

    @model_validator(mode="after")
    def _validate_settings(self) -> Self:
        unused = "z" if self.method == "median" else "tolerance"
        if getattr(self, unused) is not None:
            raise ValueError(f"`{unused}` does not apply to the method `{self.method}`")
        if self.window and self.min_history and self.min_history > self.window:
            raise ValueError("`min_history` is above `window`, so the check would never run")
        return self

    def get_column_names(self) -> tuple[str, ...]:
        return (self.by,) if self.by else ()

    def get_quoted_columns(self, load: Subject) -> list[str]:
        columns = self.get_column_names()
        return list(columns) if load.can_show_values(*columns) else []

    def get_default_name(self) -> str:
        return f"{self.metric}{f' by {self.by}' if self.by else ''} near its history"

    def measure(self, load: Subject) -> Aggregate | Grouped:
        if self.by:
            return Grouped(self.metric, self.by, self.where)
        return Aggregate(self.metric, self.where)

    def judge(self, measured: Any, night: Night) -> Finding:
        measure, baseline = self.measure(night.load), night.baseline
        for value in measured["groups"].values() if self.by else [measured]:
            reject_text_metric(value, self.metric)
        since = baseline.get_reset_date(measure.storage_key)
        is_weekly = bool(self.season)
        samples = baseline.values(measure, self._window, same_weekday=is_weekly, since=since)
        is_reset = since is not None and len(samples) < self._min_samples
        if is_reset and not samples:
            samples = baseline.values(measure, self._window, since=since)
        values = [value for _, value in samples]
        evaluate = self._evaluate_groups if self.by else self._evaluate_total
        return evaluate(measured, values, is_reset, night)

    @property
    def _window(self) -> int:
        return self.window or max(METHODS[self.method][1], self.min_history or 0)

    @property
    def _min_samples(self) -> int:
        return self.min_history or min(METHODS[self.method][2], self._window)

    def _compute_band(self, samples: list[Any], is_reset: bool) -> Band | None:
        numbers = [value for value in map(to_decimal, samples) if value is not None]
        if len(numbers) < (1 if is_reset else self._min_samples):
            return None
        if is_reset:
            return compute_median_band(numbers, DEFAULT_TOLERANCE)
        compute_band, _, _, default_width = METHODS[self.method]
        width = self.tolerance.resolve(1) if self.tolerance else self.z
        return compute_band(numbers, default_width if width is None else width)

    def _build_skip(self, load_count: int, details: dict[str, Any]) -> Finding:
        required = format_count(self._min_samples, "accepted load")
        message = f"Needs {required} to compare with, and has {load_count}."
        return Finding(0, message, details, at_most="skipped")

    def _evaluate_total(
        self, measured: Any, samples: list[Any], is_reset: bool, night: Night
    ) -> Finding:
        value, band = to_decimal(measured), self._compute_band(samples, is_reset)
        key = self.measure(night.load).storage_key
        details = _build_details(value, band)
        if value is None:
            return Finding(1, f"{self.metric} has no value.", details)
        if band is None:
            return self._build_skip(len(samples), details)
        basis = format_count(len(samples), "load") + (" since the new normal" if is_reset else "")
        message = f"{self.metric} is {_format_comparison(value, band)} (from {basis})."
        return Finding(int(not band[0] <= value <= band[1]), message, details, restarts=(key,))

    def _evaluate_groups(
        self, measured: Any, samples: list[Any], is_reset: bool, night: Night
    ) -> Finding:
        if not is_reset and len(samples) < self._min_samples:
            return self._build_skip(len(samples), {})
        current = measured["groups"]
        outliers: dict[str, tuple[Decimal | None, Band]] = {}
        labels = sorted({label for load in samples for label in load["groups"]})
        skipped_count = len(current.keys() - set(labels))
        evaluated_count = 0
        for label in labels:
            # A group's history starts when it first appears. Afterwards, absence means zero rows.
            start = next(index for index, load in enumerate(samples) if label in load["groups"])
            series = [load["groups"].get(label, load["empty"]) for load in samples[start:]]
            value = to_decimal(current.get(label, measured["empty"]))
            band = self._compute_band(series, is_reset)
            is_mostly_absent = series.count(None) * 2 >= len(series)
            if band is None or (value is None and is_mostly_absent):
                skipped_count += band is None and label in current
                continue
            evaluated_count += 1
            if value is None or not band[0] <= value <= band[1]:
                is_public = night.load.can_show_values(*self.get_column_names())
                name = format_value(label or None) if is_public else f"#{len(outliers) + 1}"
                outliers[name] = value, band
        if not outliers and skipped_count:
            message = (
                f"{format_count(evaluated_count, 'group')} of {self.by} within the band, and "
                f"{skipped_count:,} with too little history to judge."
            )
            return Finding(0, message, at_most="fail" if evaluated_count else "skipped")
        if not outliers:
            return Finding(0, f"Every {self.by} is within its band.")
        messages = (f"{name} is {_format_comparison(*pair)}" for name, pair in outliers.items())
        groups = [{"group": name} | _build_details(*pair) for name, pair in outliers.items()]
        count, listing = format_count(len(outliers), "group"), format_list(messages, separator="; ")
        message = f"{self.metric} is unusual for {count} of {self.by}: {listing}"
        details, key = {"groups": groups[:MAX_DETAIL_GROUPS]}, self.measure(night.load).storage_key
        return Finding(len(outliers), message, details, restarts=(key,))


def _format_comparison(value: Decimal | None, band: Band) -> str:
    band_text = f"the band of {format_number(band[0])} to {format_number(band[1])}"
    if value is None:
        return f"gone, against {band_text}"
    side = "below" if value < band[0] else "above" if value > band[1] else "within"
    return f"{format_number(value)}, {side} {band_text}"


def _build_details(value: Decimal | None, band: Band | None) -> dict[str, Any]:
    value_json, low, high = map(to_json_number, (value, *(band or (None, None))))
    return {"value": value_json, "low": low, "high": high}
