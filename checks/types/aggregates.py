"""Checks on one aggregate of the whole load."""

import re
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any

from pydantic import Field

from nightgate.checks.base import Check, Finding, Night
from nightgate.checks.failing_rows import Rows
from nightgate.checks.measures import Aggregate, Counted, InvalidMetricError
from nightgate.checks.subject import Subject
from nightgate.checks.thresholds import parse_bound, reject_text_metric, to_decimal, to_json_number
from nightgate.checks.types.rows import Bounded, IncompatibleTypeError
from nightgate.core.formatting import format_count, format_number
from nightgate.core.schema import LOAD_DATE, is_temporal_type
from nightgate.core.settings import Duration

# The extreme of a column involves no arithmetic, so it has no rounding error to allow for.
COLUMN_EXTREME = re.compile(r'\s*(min|max)\s*\(\s*(\w+|"[^"]+")\s*\)\s*', re.IGNORECASE)


class BoundedMetric(Bounded):
    def get_sql(self) -> str:
        raise NotImplementedError

    def measure(self, load: Subject) -> Aggregate:
        return Aggregate(self.get_sql(), self.where)

    def judge(self, measured: Any, night: Night) -> Finding:
        low, high = (None if text is None else parse_bound(text) for text in (self.min, self.max))
        is_numeric = isinstance(low, Decimal) or isinstance(high, Decimal)
        if is_numeric:
            reject_text_metric(measured, self.get_sql())
        value = to_decimal(measured) if is_numeric else measured
        if value is None:
            return Finding(1, f"{self.get_sql()} has no value.")
        is_double = is_numeric and isinstance(measured, float)
        if is_double:
            value = self._round_double(measured)
        lower, upper = (
            self._round_double(float(bound)) if is_double and isinstance(bound, Decimal) else bound
            for bound in (low, high)
        )
        below = lower is not None and _subtract_bound(value, lower, night) < 0
        above = upper is not None and _subtract_bound(value, upper, night) > 0
        details = {
            key: to_json_number(item) if item is None or isinstance(item, Decimal) else str(item)
            for key, item in {"value": value, "low": low, "high": high}.items()
        }
        negation = "not " if below or above else ""
        display_value = format_number(value)
        if negation and display_value in (format_number(low), format_number(high)):
            display_value = str(value)
        message = f"{self.get_sql()} is {display_value}, which is {negation}{self.format_bounds()}."
        return Finding(int(below or above), message, details)

    def _round_double(self, value: float) -> Decimal:
        """Round the metric and its bounds alike, so that equal doubles stay equal."""
        rounded = None if COLUMN_EXTREME.fullmatch(self.get_sql()) else to_decimal(value)
        return Decimal(repr(value)) if rounded is None else rounded


def _subtract_bound(value: Any, bound: Decimal | date, night: Night) -> Decimal | float:
    if isinstance(bound, Decimal):
        return Decimal(value) - bound
    if not isinstance(value, date):
        raise InvalidMetricError("The bounds are dates, and the metric is not one.")
    if not isinstance(bound, datetime):
        return value.toordinal() - bound.toordinal()
    timestamp = value if isinstance(value, datetime) else datetime.combine(value, time())
    zone = night.due.tzinfo
    left, right = (item.replace(tzinfo=item.tzinfo or zone) for item in (timestamp, bound))
    return left.timestamp() - right.timestamp()


class RowCount(BoundedMetric):
    """The number of rows is within the bounds."""

    type = "row_count"

    def get_sql(self) -> str:
        return "count(*)"

    def get_default_name(self) -> str:
        return f"row count {self.format_bounds()}"


class Metric(BoundedMetric):
    """A SQL aggregate is within the bounds. It fails when the load gives no value."""

    type = "metric"
    metric: str = Field(description="A SQL aggregate, such as sum(amount).")

    def get_sql(self) -> str:
        return self.metric

    def get_default_name(self) -> str:
        return f"{self.metric} {self.format_bounds()}"


class NullRate(Check):
    """No more than a share of the rows are blank in the column."""

    type = "null_rate"
    column: str = Field(description="The column to check.")
    max_percent: Decimal = Field(ge=0, le=100, description="From 0 to 100.")

    def measure(self, load: Subject) -> Rows:
        return Rows(load.blank(self.column), self.where)

    def judge(self, measured: Counted, night: Night) -> Finding:
        percent, limit = Decimal(100 * measured.failures) / max(measured.of, 1), self.max_percent
        message = (
            f"{self.column} is blank in {measured.failures:,} of {format_count(measured.of, 'row')}"
            f" ({percent:.4g}%); the limit is {limit:f}%."
        )
        details = {"value": to_json_number(percent), "low": None, "high": to_json_number(limit)}
        return Finding(int(percent > limit), message, details)


class Freshness(Check):
    """The newest value is no older than `max_age` at the moment that the load is due."""

    type = "freshness"
    column: str = Field(description="The column to check.")
    max_age: Duration = Field(description="Such as 90m, 6h or 2d.")

    def measure(self, load: Subject) -> Aggregate:
        column_type = load.type(self.column)
        if not (is_temporal_type(column_type) or column_type == "text"):
            message = f"{self.column} is of type {column_type}, and holds no time."
            raise IncompatibleTypeError(message)
        value = load.cast_value(self.column, "timestamp")
        newest = f"max({value}) FILTER (WHERE {value} < {LOAD_DATE} + {load.lag_days + 1})"
        # Use epoch seconds, because subtracting local timestamps ignores DST transitions.
        return Aggregate(f"epoch(CAST({newest} AS TIMESTAMPTZ))", self.where)

    def judge(self, measured: float | None, night: Night) -> Finding:
        if measured is None:
            return Finding(1, f"{self.column} has no value up to the end of {night.due:%Y-%m-%d}.")
        age = timedelta(seconds=max(night.due.timestamp() - measured, 0))
        is_stale = age > self.max_age
        if not night.load.can_show_values(self.column):
            comparison = "older" if is_stale else "no older"
            return Finding(int(is_stale), f"The newest {self.column} is {comparison} than allowed.")
        newest = datetime.fromtimestamp(measured, night.due.tzinfo)
        hours, limit = (span / timedelta(hours=1) for span in (age, self.max_age))
        message = (
            f"The newest {self.column} is {newest:%Y-%m-%d %H:%M}, {format_number(round(hours, 2))}"
            f" hours before the load was due; the limit is {format_number(round(limit, 2))}."
        )
        return Finding(int(is_stale), message, {"value": hours, "low": None, "high": limit})
