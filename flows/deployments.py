"""The flows that prefect.yaml and `nightgate serve` deploy. `project` is the project's file."""

import datetime
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from logging import WARNING
from typing import Any

from prefect import State, flow, get_client
from prefect.artifacts import create_markdown_artifact
from prefect.client.schemas.objects import FlowRun
from prefect.context import FlowRunContext
from prefect.states import Completed

from nightgate.checks.results import Report
from nightgate.config.loader import load_project
from nightgate.config.project import DEFAULT_PROJECT_FILE, Project
from nightgate.core.errors import normalize_error
from nightgate.core.formatting import format_count, format_list
from nightgate.flows.orchestration import artifact, deploying, running, schedules, tasks
from nightgate.flows.orchestration.executor import PlanExecutor
from nightgate.flows.orchestration.outages import send_outage
from nightgate.flows.orchestration.plan import LoadOutcome, Plan, RunListener
from nightgate.flows.orchestration.workarounds import enable_event_authentication
from nightgate.pipeline import decisions, groups, maintenance
from nightgate.pipeline.context import LoadRequest, RunContext, get_current_time, get_current_user
from nightgate.pipeline.step_executor import FINALIZE, Step

# The runner's subprocesses import this module before they emit an event.
enable_event_authentication()

# A retry would judge the same bytes again, and Prefect would end a held load's run as Crashed.
FLOW_SETTINGS: dict[str, Any] = {"retries": 0, "persist_result": False, "log_prints": False}


class _NonRaisingState(State[Any]):
    """A state that does not raise. Prefect's runner would print a held load as a crash."""

    def result(self, *_: Any, **__: Any) -> Any:
        return None


def _convert_errors_to_states[**P](body: Callable[P, State[Any]]) -> Callable[P, State[Any]]:
    @wraps(body)
    def run_body(*args: P.args, **kwargs: P.kwargs) -> State[Any]:
        try:
            state = body(*args, **kwargs)
        except Exception as error:
            normalized_error = normalize_error(error)
            tasks.record_outcome(normalized_error)
            state = tasks.build_state(normalized_error)
        # A direct call of the flow still raises on failure.
        return _NonRaisingState(**dict(state)) if _get_flow_run().deployment_id else state

    return run_body


@flow(name="nightgate-nightly", **FLOW_SETTINGS)
@_convert_errors_to_states
def nightly(
    datasets: list[str] | None = None,
    date: datetime.date | None = None,
    project: str = DEFAULT_PROJECT_FILE,
) -> State[Any]:
    """Load each dataset's newest date that is due, and recent dates that were missed.

    Args:
        datasets: Datasets or groups. Default: all of them.
        date: Load this date alone.
    """
    loaded_project = load_project(project)
    try:
        return _run_nightly(loaded_project, datasets or [], date)
    except Exception as error:
        for problem in send_outage(
            loaded_project, "The nightly run failed", str(normalize_error(error))
        ):
            tasks.log_message(WARNING, problem)
        raise


def _run_nightly(
    loaded_project: Project, names: list[str], date: datetime.date | None
) -> State[Any]:
    run = _get_flow_run()
    if date:
        return _execute_plan(running.plan_run(loaded_project, names, date, date))
    paused = (
        deploying.read_paused_datasets(run.deployment_id, loaded_project)
        if run.deployment_id
        else set()
    )
    if run.auto_scheduled and run.deployment_id:
        # The project file may have changed since the schedule was made.
        names += [
            member
            for name, group in loaded_project.groups.items()
            if name in names
            for member in group.datasets
        ]
        schedule_state = deploying.update_schedules(run.deployment_id, loaded_project)
        slug = (run.created_by and run.created_by.display_value) or ""
        if slug.startswith(schedules.SLUG_PREFIX):
            names = (
                names
                or schedule_state.by_slug.get(slug)
                or schedules.list_slug_datasets(loaded_project, slug)
            )
            names = [name for name in names if name not in paused]
        else:
            names = names or list(loaded_project.datasets)
        names = [
            name
            for name in loaded_project.datasets
            if name in names or name in schedule_state.unscheduled
        ]
        if not names:
            return Completed(message="This schedule's datasets are paused, or have left the file.")
    names = loaded_project.expand_names(names)
    start = run.expected_start_time or get_current_time()
    schedules.wait_until(start)
    return _execute_plan(schedules.plan_scheduled_run(loaded_project, names, start, paused))


@flow(name="nightgate-rerun", **FLOW_SETTINGS)
@_convert_errors_to_states
def rerun(
    dataset: str,
    date: datetime.date | None = None,
    refetch: bool = False,
    project: str = DEFAULT_PROJECT_FILE,
) -> State[Any]:
    """Judge a held load again, with today's suite.

    Args:
        date: Default: every held load, oldest first.
        refetch: Judge the export as it is now, in place of the held copy.
    """
    plan = running.plan_rerun(load_project(project), dataset, date, refetch=refetch)
    if not plan.requests:
        return Completed(message=f"{dataset} has no held load, so there is nothing to rerun.")
    return _execute_plan(plan)


@flow(name="nightgate-release", flow_run_name="release {dataset} {date}", **FLOW_SETTINGS)
@_convert_errors_to_states
def release(
    dataset: str,
    date: datetime.date,
    reason: str,
    who: str | None = None,
    new_normal: bool = False,
    blank_bad_values: bool = False,
    version: str | None = None,
    project: str = DEFAULT_PROJECT_FILE,
) -> State[Any]:
    """Publish a held, retracted or replaced load on your word.

    Args:
        reason: It is recorded with the decision.
        who: Your name. Default: the worker's user.
        new_normal: Restart the measurements that failed from this load.
        blank_bad_values: Agree that values which did not convert become NULL.
        version: Which of the date's loads, from `nightgate show`.
    """
    decide = partial(
        decisions.release_loads,
        reason=reason,
        new_normal=new_normal,
        blank_bad_values=blank_bad_values,
        version=version,
    )
    return _run_decision("release", decide, project, dataset, date, who)


@flow(name="nightgate-retract", flow_run_name="retract {dataset} {date}", **FLOW_SETTINGS)
@_convert_errors_to_states
def retract(
    dataset: str,
    date: datetime.date,
    reason: str,
    who: str | None = None,
    project: str = DEFAULT_PROJECT_FILE,
) -> State[Any]:
    """Take a published load out of the tables and the baseline. A release brings it back.

    Args:
        reason: It is recorded with the decision.
        who: Your name. Default: the worker's user.
    """
    decide = partial(decisions.retract_loads, reason=reason)
    return _run_decision("retract", decide, project, dataset, date, who)


def _run_decision(
    step_name: str,
    decide: Callable[[RunContext, LoadRequest], list[Report]],
    file: str,
    dataset: str,
    load_date: datetime.date,
    who: str | None,
) -> State[Any]:
    project = load_project(file)
    project.expand_names([dataset])  # Raises UsageError for an unknown name.
    context = RunContext(project, maintenance.open_store(project))
    request = LoadRequest(dataset, load_date, who=who or get_current_user())
    reports = tasks.run_task(Step(step_name), partial(decide, context, request))
    for problem in tasks.run_task(
        FINALIZE, partial(maintenance.finalize_run, project, context.store)
    ):
        tasks.log_message(WARNING, problem)
    for report in reports:
        tasks.record_outcome(report)
    return tasks.build_batch_state(reports)


def _execute_plan(plan: Plan) -> State[Any]:
    """Run one batch in this flow run, or several as subflows. Returns the worst state."""
    dates = sorted({str(request.load_date) for request in plan.requests})
    names = format_list(
        dict.fromkeys(
            groups.get_group_name(plan.context.project, request.dataset_name)
            for request in plan.requests
        )
    )
    # A failure to name the run must not stop its loads.
    with suppress(Exception), get_client(sync_client=True) as client:
        span = dates[0] if len(dates) == 1 else f"{dates[0]} to {dates[-1]}"
        client.set_flow_run_name(_get_flow_run().id, f"{names} {span}")
    # Each problem is in the log of the load that raised it.
    outcomes = PlanExecutor(plan, RunListener(lambda problem: None), use_current_run=True).run()
    if len(plan.batches) == 1:
        return tasks.build_batch_state([outcome.result for outcome in outcomes])
    outcomes.sort(key=lambda outcome: -outcome.result.exit_status)
    create_markdown_artifact(
        artifact.render_overview([_format_outcome(outcome) for outcome in outcomes])
    )
    failures = [outcome for outcome in outcomes if outcome.result.exit_status]
    if not failures:
        return Completed(
            message=f"{format_count(len(outcomes), 'load')}, and none is held or missing."
        )
    message = " ".join(_format_outcome(outcome) for outcome in failures[:3])
    return tasks.build_state(failures[0].result, f"{len(failures)} of {len(outcomes)}: {message}")


def _format_outcome(outcome: LoadOutcome) -> str:
    if isinstance(outcome.result, Report):
        return artifact.format_summary(outcome.result)
    request = outcome.request
    return f"{request.dataset_name} {request.load_date} could not be run. {outcome.result}"


def _get_flow_run() -> FlowRun:
    context = FlowRunContext.get()
    assert context and context.flow_run
    return context.flow_run
