"""Chart data: each metric's value by load date, with its band and annotations."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from math import isfinite
from typing import Any

from nightgate.checks.results import CheckResult
from nightgate.config.project import Project
from nightgate.core.schema import LOAD_DATE
from nightgate.core.sql import quote_qualified_name
from nightgate.report.load_calendar import CalendarEntry, LoadCalendar, get_recent_start
from nightgate.warehouse.store import Store
from nightgate.warehouse.tables.definitions import DERIVED_PREFIX

ROW_COUNT_SQL = "count(*)"
SQL_METRIC_CHECK_TYPES = ("row_count", "metric", "history")


@dataclass(frozen=True)
class Point:
    load_date: date
    value: float | None
    low: float | None = None
    high: float | None = None
    status: str = "published"
    """The load's key in `STATUS_STYLES`."""
    is_published: bool = True


@dataclass(frozen=True)
class Mark:
    """An annotation: a change of definition, a baseline reset or a note."""

    table: str
    load_date: date
    type: str
    text: str
    who: str | None = None


@dataclass(frozen=True)
class Series:
    title: str
    points: list[Point] = field(default_factory=list)
    marks: list[Mark] = field(default_factory=list)
    sql: str = ""
    error: str = ""

    def filter_since(self, first: date) -> "Series":
        points = [point for point in self.points if point.load_date >= first]
        marks = [mark for mark in self.marks if mark.load_date >= first]
        return replace(self, points=points, marks=marks)

    def get_recent(self) -> "Series":
        return (
            self.filter_since(get_recent_start(self.points[-1].load_date)) if self.points else self
        )

    @property
    def has_band(self) -> bool:
        return any(p.value is not None and (p.low, p.high) != (None, None) for p in self.points)

    @property
    def latest(self) -> list[Point]:
        """The newest published point, followed by the newest point if that is unpublished."""
        measured = [point for point in self.points if point.value is not None]
        published = [point for point in measured if point.is_published]
        return list(dict.fromkeys(published[-1:] + measured[-1:]))


def _to_finite(value: Any) -> float | None:
    return value if isinstance(value, int | float) and isfinite(value) else None


def _build_point(entry: CalendarEntry, value: Any, low: Any = None, high: Any = None) -> Point:
    return Point(
        entry.load_date,
        _to_finite(value),
        _to_finite(low),
        _to_finite(high),
        entry.status,
        entry.is_published,
    )


def build_check_series(calendar: LoadCalendar, marks: Sequence[Mark] = ()) -> list[Series]:
    """Build a series for each check with a numeric value, and for the row count if none has it."""
    results: dict[str, dict[date, CheckResult]] = defaultdict(dict)
    for entry in calendar.entries.values():
        for result in entry.report.checks:
            if _to_finite(result.details.get("value")) is not None:
                results[result.name][entry.load_date] = result
    all_series = [
        _build_check_series(name, by_date, calendar, marks) for name, by_date in results.items()
    ]
    if not any(series.sql == ROW_COUNT_SQL for series in all_series):
        rows = [_build_point(entry, entry.report.rows) for entry in calendar.entries.values()]
        all_series.insert(0, Series("rows", rows, list(marks), ROW_COUNT_SQL))
    return [series for series in all_series if series.latest]


def _build_check_series(
    name: str, results: dict[date, CheckResult], calendar: LoadCalendar, marks: Sequence[Mark]
) -> Series:
    sql, changes = "", []
    for load_date, result in results.items():
        if result.type in SQL_METRIC_CHECK_TYPES and result.metric_sql:
            if sql and sql != result.metric_sql:
                changes.append(
                    Mark(name, load_date, "definition", f"From {sql} to {result.metric_sql}")
                )
            sql = result.metric_sql
    points = [
        _build_point(entry, *map(details.get, ("value", "low", "high")))
        for load_date, entry in calendar.entries.items()
        for details in [results[load_date].details if load_date in results else {}]
    ]
    return Series(name, points, _sort_marks([*changes, *marks]), sql)


def build_metric_series(
    project: Project,
    store: Store,
    name: str,
    calendars: Sequence[LoadCalendar],
    marks: Sequence[Mark],
) -> Series:
    """Build the series of the published metric `name`, with its datasets' unpublished loads."""
    import duckdb

    metric = project.metrics[name]
    series = Series(name, marks=_sort_marks(marks), sql=metric.versions[-1].sql)
    try:
        points = {
            load_date: Point(load_date, _to_finite(value))
            for load_date, value in _query_metric(store, name)
        }
    except duckdb.Error:
        query = f"FROM {quote_qualified_name(f'metrics.{name}')}"
        return replace(series, error=f"It cannot be computed. To see why, query: {query}")
    for calendar in calendars:
        for load_date, entry in calendar.entries.items():
            if not entry.is_published:
                points[load_date] = replace(
                    points.get(load_date) or _build_point(entry, None), status=entry.status
                )
    dataset = project.datasets.get(metric.table)
    # Only in this case does a date of the metric correspond to exactly one evaluated load.
    if dataset and dataset.mode != "upsert" and metric.date == LOAD_DATE:
        for checked in _get_check_points(project, name, calendars[0]):
            published = points.get(checked.load_date)
            if published and published.value is not None:
                checked = replace(checked, value=published.value, is_published=True)
            points[checked.load_date] = checked
    return replace(series, points=[points[load_date] for load_date in sorted(points)])


def _query_metric(store: Store, name: str) -> list[tuple[date, float | None]]:
    if not store.get_table(f"{DERIVED_PREFIX}metrics.{name}"):
        return []
    with store.open_warehouse() as warehouse:
        return warehouse.execute(
            f"SELECT date, CAST(value AS DOUBLE) FROM {quote_qualified_name(f'metrics.{name}')} "
            "WHERE date BETWEEN DATE '1900-01-01' AND DATE '2999-12-31'"
        ).fetchall()


def _get_check_points(project: Project, name: str, calendar: LoadCalendar) -> list[Point]:
    """Return the points of a check on the metric's current SQL, which provide its band."""
    metric = project.metrics[name]
    titles = {
        check.title
        for check in project.datasets[metric.table].checks
        if getattr(check, "metric", None) == metric.versions[-1].sql and not check.where
    }
    for series in build_check_series(calendar):
        if series.title in titles and series.sql == metric.versions[-1].sql:
            return series.filter_since(
                max((mark.load_date for mark in series.marks), default=date.min)
            ).points
    return []


def _sort_marks(marks: Iterable[Mark]) -> list[Mark]:
    return sorted(marks, key=lambda mark: mark.load_date)
