"""`run` and `rerun`, as the commands, the Python API and the deployments all do them."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from datetime import date
from pathlib import Path
from threading import Event

from nightgate.checks.results import Report
from nightgate.config.project import Project
from nightgate.core.errors import NightgateError, UsageError, normalize_error, translate_io_errors
from nightgate.flows.orchestration.connection import connect_prefect
from nightgate.flows.orchestration.plan import LoadOutcome, Plan, RunListener
from nightgate.flows.orchestration.prefetch import start_prefetch
from nightgate.pipeline import maintenance, planning
from nightgate.pipeline.context import RunContext


class InvalidDateRangeError(UsageError):
    """`date`, `first` and `last` contradict each other."""


class MissingFileError(UsageError):
    """One of `files` does not exist."""


def resolve_date_range(
    load_date: date | None, first: date | None, last: date | None
) -> tuple[date | None, date | None]:
    if (load_date and (first or last)) or bool(first) != bool(last):
        raise InvalidDateRangeError("Give `date`, or `first` and `last` together, or none of them.")
    return first or load_date, last or load_date


def plan_run(
    project: Project,
    datasets: Sequence[str] = (),
    first: date | None = None,
    last: date | None = None,
    files: Sequence[Path] = (),
    report_only: bool = False,
) -> Plan:
    with translate_io_errors():
        context = _open_context(project, datasets, files)
        requests = planning.plan_run(
            context, datasets, first=first, last=last, files=files, report_only=report_only
        )
    return Plan(context, requests, alerts_per_dataset=first == last)


def plan_rerun(
    project: Project,
    dataset: str,
    load_date: date | None = None,
    files: Sequence[Path] = (),
    refetch: bool = False,
) -> Plan:
    with translate_io_errors():
        context = _open_context(project, [dataset], files)
        requests = planning.plan_rerun(context, dataset, load_date, files=files, refetch=refetch)
    return Plan(context, requests)


def _open_context(project: Project, datasets: Sequence[str], files: Sequence[Path]) -> RunContext:
    project.expand_names(datasets)  # Raises UsageError for an unknown name.
    for file in files:
        if not file.is_file():
            raise MissingFileError(f"There is no file {file}.")
    if project.dask:
        from nightgate.flows.orchestration.cluster import require_extra

        require_extra()
    return RunContext(project, maintenance.open_store(project))


def execute_plan(plan: Plan, listener: RunListener) -> list[LoadOutcome]:
    """Run the loads under Prefect. A load's error becomes its outcome and stops no other."""
    if not plan.requests:
        for problem in maintenance.finalize_run(plan.context.project, plan.context.store):
            listener.on_problem(problem)
        return []
    first_request = next(
        (request for request in plan.requests if not request.skip_reason), plan.requests[0]
    )
    with (
        translate_io_errors(),
        start_prefetch(plan.context, first_request) as prefetcher,
        ExitStack() as stack,
    ):
        connection_error = None
        try:
            stack.enter_context(connect_prefect(plan.context.store.home))
        except Exception as error:
            connection_error = normalize_error(error)
        from nightgate.flows.orchestration.executor import PlanExecutor

        executor = PlanExecutor(plan, listener, prefetcher)
        if connection_error:
            executor.stop_recording(first_request, str(connection_error))
        return executor.run()


def collect_reports(
    plan: Plan, on_problem: Callable[[str], None], stop: Event | None
) -> list[Report]:
    reports = []
    for outcome in execute_plan(plan, RunListener(on_problem, stop=stop or Event())):
        if isinstance(outcome.result, NightgateError):
            outcome.result.add_note(
                f"The load was {outcome.request.dataset_name} {outcome.request.load_date}."
            )
            raise outcome.result
        reports.append(outcome.result)
    return reports
