"""The HTML report: static pages that work offline."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cache, cached_property, partial
from itertools import pairwise
from pathlib import Path

from nightgate.checks.results import Report
from nightgate.config import lineage
from nightgate.config.project import Project
from nightgate.core.errors import translate_io_errors
from nightgate.pipeline import maintenance
from nightgate.pipeline.context import get_current_time, get_load_history
from nightgate.pipeline.status import WORST_FIRST, TableStatus, get_status
from nightgate.pipeline.system_tables import iter_annotation_rows
from nightgate.report.load_calendar import CalendarEntry, LoadCalendar, build_calendar
from nightgate.report.output import INDEX, SUBDIRECTORY, Pages, write_pages
from nightgate.report.rendering import render_template
from nightgate.report.series import Mark, Series, build_check_series, build_metric_series
from nightgate.warehouse.store import Store

METRICS_PAGE = f"{SUBDIRECTORY}/all.metrics.html"
DECISION_TYPES = ("release", "discard", "retract")


def write_report(project: Project, output_directory: Path, now: datetime | None = None) -> Path:
    """Write the project's report to `output_directory`, and return the index page's path."""
    with translate_io_errors():
        site = Site(project, maintenance.recover_store(project), now or get_current_time())
        return write_pages(site.list_pages(), output_directory)


def write_backtest(
    project: Project, dataset: str, reports: Sequence[Report], output_directory: Path, summary: str
) -> Path:
    """Write the backtest's `reports` to `output_directory`, and return the index page's path."""
    ordered = sorted(reports, key=lambda report: report.date)
    calendar = LoadCalendar(dataset, {report.date: CalendarEntry(report) for report in ordered})
    now = get_current_time()
    render = partial(render_template, project=project, now=now, backtest=True, calendar=calendar)
    index = partial(render, "backtest.html", summary=summary, charts=build_check_series(calendar))
    pages = _list_month_pages(calendar, render) | {INDEX: index}
    with translate_io_errors():
        return write_pages(pages, Path(output_directory))


def _list_month_pages(calendar: LoadCalendar, render: Callable[..., str]) -> Pages:
    months = calendar.group_by_month()
    render = partial(render, "month.html", root="../", months=list(months))
    return {
        calendar.get_month_path(month): partial(render, month=month, entries=entries)
        for month, entries in months.items()
    }


@dataclass(frozen=True)
class Period:
    """An interval in which no table becomes stale, and the tables that are not fresh during it."""

    start: datetime | None
    end: datetime | None
    unfresh_tables: list[TableStatus]


class Site:
    """A project's report pages. The store is read only when a page needs it."""

    def __init__(self, project: Project, store: Store, now: datetime) -> None:
        self.project, self.store, self.now = project, store, now
        self.get_calendar = cache(self._build_calendar)
        self.get_check_series = cache(self._build_check_series)
        self._render = partial(render_template, project=project, now=now, metrics_page=METRICS_PAGE)

    def _build_calendar(self, name: str) -> LoadCalendar:
        history = get_load_history(self.project, self.store, name, self.now)
        return build_calendar(self.project, history)

    def _build_check_series(self, name: str) -> list[Series]:
        return build_check_series(self.get_calendar(name), self._select_marks([name]))

    def list_pages(self) -> Pages:
        pages = self._list_project_pages()
        for name in self.project.datasets:
            pages |= self._list_dataset_pages(name)
        return pages

    def render_page(self, path: str) -> str | None:
        """Render the page at `path`, or return None if the report has no such page."""
        pages = self._list_project_pages()
        dataset = path.removeprefix(f"{SUBDIRECTORY}/").partition(".")[0]
        if path not in pages and dataset in self.project.datasets:
            pages = self._list_dataset_pages(dataset)
        return pages[path]() if path in pages else None

    def _list_project_pages(self) -> Pages:
        pages: Pages = {METRICS_PAGE: self._render_metrics} if self.project.metrics else {}
        return pages | {INDEX: self._render_index}

    def _list_dataset_pages(self, name: str) -> Pages:
        calendar = self.get_calendar(name)
        render = partial(self._render, calendar=calendar, root="../")
        return _list_month_pages(calendar, render) | {
            calendar.page_path: lambda: render("dataset.html", charts=self.get_check_series(name))
        }

    def _render_index(self) -> str:
        tables = get_status(self.project, self.store, self.now)
        return self._render(
            "index.html",
            tables=sorted(tables, key=lambda table: WORST_FIRST.index(table.state)),
            periods=_list_periods(tables),
            calendars={name: self.get_calendar(name) for name in self.project.datasets},
            get_check_series=self.get_check_series,
            metrics=self.metrics,
        )

    def _render_metrics(self) -> str:
        return self._render("metrics.html", root="../", charts=self.metrics)

    @cached_property
    def metrics(self) -> list[Series]:
        all_series = []
        for name, metric in self.project.metrics.items():
            tables = {metric.table}
            if metric.table in self.project.models:
                tables |= lineage.get_upstream_tables(self.project, metric.table)
            calendars = [self.get_calendar(t) for t in self.project.datasets if t in tables]
            marks = self._select_marks([name, *tables])
            all_series.append(build_metric_series(self.project, self.store, name, calendars, marks))
        return all_series

    @cached_property
    def _marks(self) -> list[Mark]:
        """The annotations, except decisions, which the load's status already shows."""
        marks = (Mark(*row[:5]) for row in iter_annotation_rows(self.project, self.store))
        return [mark for mark in marks if mark.type not in DECISION_TYPES]

    def _select_marks(self, tables: Sequence[str]) -> list[Mark]:
        return [mark for mark in self._marks if mark.table in tables]


def _list_periods(tables: list[TableStatus]) -> list[Period]:
    deadlines = sorted({t.stale_at for t in tables if t.state == "fresh" and t.stale_at})
    periods = []
    for start, end in pairwise([None, *deadlines, None]):
        states = [t.evaluate_at(start + datetime.resolution) for t in tables] if start else tables
        periods.append(Period(start, end, [table for table in states if table.state != "fresh"]))
    return periods
