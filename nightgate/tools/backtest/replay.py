"""Replaying past exports from an empty baseline, in a temporary store."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import date, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

from nightgate.checks.results import Report
from nightgate.config import lineage
from nightgate.config.project import Project
from nightgate.core.errors import UsageError, translate_io_errors
from nightgate.ingest.sources.locations import is_dated
from nightgate.pipeline import groups, planning, steps
from nightgate.pipeline.context import LoadRequest, RunContext
from nightgate.pipeline.table_resolver import open_session
from nightgate.quarantine.load_history import select_current_load
from nightgate.warehouse.store import Store

ProgressCallback = Callable[[str, int, int], None]
"""Called with the name of the phase, the completed step count and the total step count."""


def ignore_progress(phase: str, completed: int, total: int) -> None:
    pass


@dataclass(frozen=True)
class Replay:
    project: Project
    store: Store
    dataset: str
    """The dataset or group that was replayed."""
    reports: list[Report]

    def select_member(self, name: str) -> "Replay":
        reports = [report for report in self.reports if report.dataset == name]
        return replace(self, dataset=name, reports=reports)

    @property
    def context(self) -> RunContext:
        return RunContext(self.project, self.store)

    @property
    def published(self) -> list[Report]:
        return [report for report in self.reports if report.outcome == "published"]


class UndatedExportError(UsageError):
    """The dataset's `export` has no {date} placeholder."""


@contextmanager
def open_replay(
    project: Project,
    dataset: str,
    first: date,
    last: date,
    progress: ProgressCallback = ignore_progress,
) -> Iterator[Replay]:
    """Replay `dataset`, its group and the datasets that their checks read, from `first` to `last`.

    The yielded store is deleted on exit. Raise `UndatedExportError` if `export` has no {date}.
    """
    names = project.expand_names([dataset])
    for name in groups.list_members(project, dataset):
        if not is_dated(project.datasets[name].export):
            raise UndatedExportError(
                f"The export of {name} has no {{date}}, so it has no past to replay. "
                f"To judge files that you kept: nightgate check {name} FILE..."
            )
    requests = [
        LoadRequest(name, load_date)
        for name in lineage.sort_datasets(project, names, with_needs=True)
        for load_date in planning.list_dates_in_range(project, name, first, last)
    ]
    requests.sort(key=lambda request: request.load_date)
    batches = groups.batch_requests(project, planning.complete_groups(project, requests))
    project = _configure_for_replay(project)
    with TemporaryDirectory(prefix="nightgate-") as home:
        with translate_io_errors():
            replay = Replay(project, Store.open(Path(home), throwaway=True), dataset, [])
        with open_session(project, replay.store, replay.store.home) as session:
            context = replace(replay.context, session=session)
            for completed, batch in enumerate(batches):
                progress("Replaying", completed, len(batches))
                replay.reports.extend(
                    _strip_live_state(report, replay)
                    for report in steps.run_loads(context, batch)
                    if report.dataset in names
                )
        yield replay


def _configure_for_replay(project: Project) -> Project:
    """Return `project` with waiting, provisional loads and report-only mode disabled."""
    settled = {"settle": timedelta()}
    final = settled | {"wait": timedelta(), "restate_days": 0, "report_only": False}
    datasets = {n: d.model_copy(update=final) for n, d in project.datasets.items()}
    references = {n: r.model_copy(update=settled) for n, r in project.references.items()}
    return project.model_copy(update={"datasets": datasets, "references": references})


def _strip_live_state(report: Report, replay: Replay) -> Report:
    """Return `report` without the dashboard note and commands, which assume a real store."""
    history = replay.context.get_history(report.dataset)
    load = select_current_load(history.list_versions(report.date))
    notes = history.read_stored_report(load).notes if load else report.notes
    return replace(report, notes=notes, next_commands=[])
