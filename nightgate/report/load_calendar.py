"""A dataset's loads by date, with the status that the report displays for each."""

from calendar import Calendar
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from nightgate.checks.results import Report
from nightgate.config.project import Project
from nightgate.core.records import Event
from nightgate.core.schedule import DAY, iter_dates
from nightgate.pipeline.redaction import redact_report
from nightgate.quarantine.evidence import find_failing_rows_file
from nightgate.quarantine.load_history import LoadHistory
from nightgate.report.output import SUBDIRECTORY


class StatusStyle(NamedTuple):
    symbol: str
    label: str


# Each status has a distinct symbol, so that colour is never the only difference.
STATUS_STYLES = {
    "published": StatusStyle("✓", "published"),
    "warned": StatusStyle("!", "published with warnings"),
    "fixed": StatusStyle("↻", "held, then fixed"),
    "released": StatusStyle("R", "released by a person"),
    "unheld": StatusStyle("F", "failed, and published report-only"),
    "quarantined": StatusStyle("✕", "held"),
    "missing": StatusStyle("?", "missing"),
    "discarded": StatusStyle("D", "discarded"),
    "retracted": StatusStyle("←", "retracted"),
}
RECENT_MONTH_COUNT = 4
MAX_GAP_DAYS = 366
MAX_OPEN_LOADS_ON_INDEX = 3
NO_LIMIT = -1


@dataclass(frozen=True)
class CalendarEntry:
    report: Report
    attempts: list[Event] = field(default_factory=list)
    failing_rows: Path | None = None

    @property
    def load_date(self) -> date:
        return self.report.date

    @cached_property
    def status(self) -> str:
        if self.report.outcome != "published":
            return self.report.outcome
        if self.report.failed:
            return "unheld"
        if any(event.details["outcome"] == "quarantined" for event in self.attempts):
            return "fixed"
        return "warned" if self.report.warnings else "published"

    @property
    def is_open(self) -> bool:
        return self.status in ("quarantined", "missing")

    @property
    def is_published(self) -> bool:
        """Whether the load's rows are in the published table."""
        return self.report.outcome in ("published", "released")


@dataclass(frozen=True)
class LoadCalendar:
    name: str
    entries: dict[date, CalendarEntry]
    """Oldest first."""
    unattempted_dates: frozenset[date] = frozenset()

    @property
    def page_path(self) -> str:
        return f"{SUBDIRECTORY}/{self.name}.html"

    def get_month_path(self, load_date: date) -> str:
        return f"{SUBDIRECTORY}/{self.name}.{load_date.isoformat()[:7]}.html"

    def get_status(self, load_date: date) -> str | None:
        if load_date in self.entries:
            return self.entries[load_date].status
        return "missing" if load_date in self.unattempted_dates else None

    def count_statuses(self) -> dict[str, int]:
        counts = Counter(map(self.get_status, [*self.entries, *self.unattempted_dates]))
        return {status: counts[status] for status in STATUS_STYLES if counts[status]}

    def group_by_month(self) -> dict[date, list[CalendarEntry]]:
        grouped = groupby(self.entries.values(), lambda entry: entry.load_date.replace(day=1))
        return {month: list(entries) for month, entries in grouped}

    def build_month_grids(self) -> dict[date, list[date | None]]:
        """Return each month's cells, in weeks from Monday. Truncate gaps at `MAX_GAP_DAYS`."""
        last = max(self.entries)
        months = {
            load_date
            for month in self.group_by_month()
            for load_date in iter_dates(month, min(month + DAY * MAX_GAP_DAYS, last))
            if load_date.day == 1
        }
        return {
            month: [
                month.replace(day=number) if number else None
                for number in Calendar().itermonthdays(month.year, month.month)
            ]
            for month in sorted(months)
        }

    def get_recent(self) -> "LoadCalendar":
        """Return the calendar of the last `RECENT_MONTH_COUNT` months."""
        first = get_recent_start(max(self.entries)) if self.entries else date.min
        entries = {
            load_date: entry for load_date, entry in self.entries.items() if load_date >= first
        }
        return LoadCalendar(
            self.name, entries, frozenset(d for d in self.unattempted_dates if d >= first)
        )

    def list_index_loads(self) -> list[CalendarEntry]:
        """Return the newest load and the newest open loads, newest first."""
        newest, *earlier = reversed(self.entries.values())
        return [newest, *[entry for entry in earlier if entry.is_open][:MAX_OPEN_LOADS_ON_INDEX]]


def get_recent_start(last: date) -> date:
    first = last.replace(day=1)
    for _ in range(RECENT_MONTH_COUNT - 1):
        first = (first - DAY).replace(day=1)
    return first


def build_calendar(project: Project, history: LoadHistory) -> LoadCalendar:
    """Build the calendar of the dataset in `history`, with redacted reports."""
    attempts: dict[date, list[Event]] = defaultdict(list)
    for event in history.store.ledger.list_attempts(history.name, None, NO_LIMIT)[::-1]:
        attempts[event.load_date].append(event)
    entries = {}
    for load_date, load in history.get_loads_by_date().items():
        report = redact_report(project, history.build_report(load))
        entries[load_date] = CalendarEntry(
            report, attempts[load_date], find_failing_rows_file(history.store, load)
        )
    unattempted_dates = history.list_open_dates().keys() - entries.keys()
    return LoadCalendar(history.name, entries, frozenset(unattempted_dates))
