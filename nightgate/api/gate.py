"""`Gate`: the interface to a project for Python, the command line and the REST API."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import date as Date
from pathlib import Path
from threading import Event
from typing import Literal

from nightgate.checks.results import Report
from nightgate.config.loader import load_project
from nightgate.config.project import Project
from nightgate.core.errors import UsageError, translate_io_errors
from nightgate.core.schedule import parse_date
from nightgate.pipeline import decisions, groups, maintenance, planning, steps
from nightgate.pipeline.context import LoadRequest, RunContext, get_current_user, get_load_history
from nightgate.pipeline.redaction import redact_report
from nightgate.pipeline.status import TableStatus, get_status
from nightgate.warehouse.store import Store


class LoadNotFoundError(UsageError):
    """The dataset has no load for the date."""


def _log_problem(problem: str) -> None:
    logging.getLogger("nightgate").warning(problem)


async def _run_in_thread(function: Callable[[Event], list[Report]]) -> list[Report]:
    import asyncio

    stop = Event()
    try:
        return await asyncio.to_thread(function, stop)
    finally:
        stop.set()


def select_report(reports: Sequence[Report], name: str) -> Report:
    """Return the report of dataset `name` or, if there is none, the worst of its group's."""
    return max(reports, key=lambda report: (report.dataset == name, report.exit_status))


def list_redacted_reports(
    project: Project, store: Store, name: str, load_date: Date
) -> list[Report]:
    """Return the reports of dataset or group `name`. Raise UsageError if it has no load."""
    histories = [get_load_history(project, store, item) for item in project.expand_names([name])]
    if reports := [report for history in histories if (report := history.find_report(load_date))]:
        return [redact_report(project, report) for report in reports]
    raise LoadNotFoundError(
        f"{name} has no load for {load_date}. `nightgate loads` lists its dates."
    )


class Gate:
    """The project at `path`, a file or its directory. Every call reloads the file.

    A group's name stands for its members. `on_problem` receives each non-fatal problem, such
    as an undelivered alert.
    """

    def __init__(
        self, path: Path | str | None = None, on_problem: Callable[[str], None] = _log_problem
    ) -> None:
        self.path = path
        self.on_problem = on_problem

    def load_project(self, alerts: bool = False) -> Project:
        return load_project(self.path, alerts=alerts)

    def check(
        self, dataset: str, *files: Path | str, date: Date | None = None, select: Sequence[str] = ()
    ) -> Report:
        """Evaluate `files` as the parts of one load, and store nothing."""
        if not files:
            raise UsageError("Give the file to judge, or the files that are one load's parts.")
        paths, load_date = [*map(Path, files)], date and parse_date(date)
        return steps.check_load(
            *planning.plan_check(self.load_project(), dataset, paths, load_date, select)
        )

    def run(
        self,
        *datasets: str,
        date: Date | None = None,
        first: Date | None = None,
        last: Date | None = None,
        files: Sequence[Path | str] = (),
        report_only: bool = False,
        stop: Event | None = None,
    ) -> list[Report]:
        """Run the nightly flow for `date`, from `first` to `last`, or for the dates that are due.

        A held load is a report like any other. If a load could not be run at all, its error is
        raised once the others are done. Setting `stop` ends the run before its next step.
        """
        from nightgate.flows.orchestration import running

        first, last = running.resolve_date_range(
            *(value and parse_date(value) for value in (date, first, last))
        )
        paths = tuple(map(Path, files))
        plan = running.plan_run(
            self.load_project(alerts=True), datasets, first, last, paths, report_only
        )
        return running.collect_reports(plan, self.on_problem, stop)

    def rerun(
        self,
        dataset: str,
        date: Date | None = None,
        *,
        files: Sequence[Path | str] = (),
        refetch: bool = False,
        stop: Event | None = None,
    ) -> list[Report]:
        """Evaluate a held load with the current suite, or all held loads, oldest first."""
        from nightgate.flows.orchestration import running

        paths = tuple(map(Path, files))
        load_date = date and parse_date(date)
        plan = running.plan_rerun(
            self.load_project(alerts=True), dataset, load_date, paths, refetch
        )
        return running.collect_reports(plan, self.on_problem, stop)

    async def arun(
        self,
        *datasets: str,
        date: Date | None = None,
        first: Date | None = None,
        last: Date | None = None,
        files: Sequence[Path | str] = (),
        report_only: bool = False,
    ) -> list[Report]:
        """Await `run`. Cancellation ends the run before its next step."""
        return await _run_in_thread(
            lambda stop: self.run(
                *datasets,
                date=date,
                first=first,
                last=last,
                files=files,
                report_only=report_only,
                stop=stop,
            )
        )

    async def arerun(
        self,
        dataset: str,
        date: Date | None = None,
        *,
        files: Sequence[Path | str] = (),
        refetch: bool = False,
    ) -> list[Report]:
        """Await `rerun`. Cancellation ends the run before its next step."""
        return await _run_in_thread(
            lambda stop: self.rerun(dataset, date, files=files, refetch=refetch, stop=stop)
        )

    def status(self) -> list[TableStatus]:
        """Return the status of each dataset and model."""
        project = self.load_project()
        return get_status(project, maintenance.recover_store(project))

    def loads(self, dataset: str | None = None) -> list[Report]:
        """Return the latest report of each date, oldest first."""
        project = self.load_project()
        store = maintenance.recover_store(project)
        histories = [
            get_load_history(project, store, name)
            for name in (project.expand_names([dataset]) if dataset else project.datasets)
        ]
        reports = [
            history.build_report(load)
            for history in histories
            for load in history.get_loads_by_date().values()
        ]
        reports.sort(key=lambda report: report.date)
        return [redact_report(project, report) for report in reports]

    def show(self, dataset: str, date: Date) -> Report:
        """Return the full report of one load."""
        project = self.load_project()
        store = maintenance.recover_store(project)
        reports = list_redacted_reports(project, store, dataset, parse_date(date))
        return select_report(reports, dataset)

    def release(
        self,
        dataset: str,
        date: Date,
        reason: str,
        *,
        new_normal: bool = False,
        blank_bad_values: bool = False,
        version: str | None = None,
        who: str | None = None,
    ) -> Report:
        """Publish a held, retracted or replaced load, and record `reason`."""
        with self.open_decision(dataset, date, who) as (context, request):
            reports = decisions.release_loads(
                context,
                request,
                reason,
                new_normal=new_normal,
                blank_bad_values=blank_bad_values,
                version=version,
            )
        return select_report(reports, dataset)

    def retract(self, dataset: str, date: Date, reason: str, *, who: str | None = None) -> Report:
        """Take a published load out of the tables and the baseline."""
        with self.open_decision(dataset, date, who) as (context, request):
            return select_report(decisions.retract_loads(context, request, reason), dataset)

    def discard(self, dataset: str, date: Date, reason: str, *, who: str | None = None) -> Report:
        """Close a held or missing load without publishing it."""
        with self.open_decision(dataset, date, who) as (context, request):
            return select_report(decisions.discard_loads(context, request, reason), dataset)

    def discard_range(
        self, dataset: str, first: Date, last: Date, reason: str, *, who: str | None = None
    ) -> list[Report]:
        """Close every held or missing load from `first` to `last`."""
        with self.open_decision(dataset, first, who) as (context, request):
            dates = {
                load_date
                for name in groups.list_members(context.project, dataset)
                for load_date in context.get_history(name).list_open_dates()
                if request.load_date <= load_date <= parse_date(last)
            }
            return [
                report
                for load_date in sorted(dates)
                for report in decisions.discard_loads(
                    context, replace(request, load_date=load_date), reason
                )
            ]

    def note(self, table: str, date: Date, text: str, *, who: str | None = None) -> None:
        """Add an annotation that charts can join."""
        with self._open_for_writing() as (project, store):
            decisions.annotate_table(
                project, store, "note", table, text, who or get_current_user(), parse_date(date)
            )

    def investigate(
        self, table: str, reason: str, *, done: bool = False, who: str | None = None
    ) -> None:
        """Mark a table as under investigation, or with `done` end that."""
        note_type: Literal["resolved", "investigating"] = "resolved" if done else "investigating"
        with self._open_for_writing() as (project, store):
            decisions.annotate_table(
                project, store, note_type, table, reason, who or get_current_user()
            )

    @contextmanager
    def open_decision(
        self, dataset: str, load_date: Date, who: str | None
    ) -> Iterator[tuple[RunContext, LoadRequest]]:
        """Yield the arguments of a function in `decisions`, then send its alerts."""
        with self._open_for_writing() as (project, store):
            project.expand_names([dataset])  # Raises UsageError for an unknown name.
            yield (
                RunContext(project, store),
                LoadRequest(dataset, parse_date(load_date), who=who or get_current_user()),
            )

    @contextmanager
    def _open_for_writing(self) -> Iterator[tuple[Project, Store]]:
        project = self.load_project(alerts=True)
        store = maintenance.open_store(project)
        with translate_io_errors():
            yield project, store
        for problem in maintenance.finalize_run(project, store):
            self.on_problem(problem)
