"""The steps of a load as Prefect task runs, and a load's outcome as a flow run's state.

Prefect is handed closures and messages only. It would log, walk and pickle arguments, results
and exceptions, and a context holds the project's secrets.
"""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from contextvars import ContextVar
from functools import cache
from threading import Lock
from typing import Any

from prefect import State, Task, flow, get_run_logger
from prefect.artifacts import create_markdown_artifact
from prefect.cache_policies import NO_CACHE
from prefect.states import Completed, Failed

from nightgate.checks.results import Report
from nightgate.core.errors import Fault, NightgateError, normalize_error
from nightgate.flows.orchestration import artifact
from nightgate.pipeline.step_executor import Step

MAX_LOGGED_CHECKS = 20


def run_task[T](
    step: Step, call: Callable[[], T], on_prefect_error: Callable[[Exception], None] | None = None
) -> T:
    """Call a step as a task run, in this thread, which may be holding the store's locks.

    If Prefect fails, `on_prefect_error` is called and the step still runs.
    """
    results: list[T] = []
    errors: list[NightgateError] = []

    def call_step() -> State[Any] | None:
        try:
            results.append(call())
        except Exception as error:
            errors.append(normalize_error(error))
            is_transient = isinstance(error, Fault | OSError)
            message = artifact.escape_log_message(errors[-1])
            return Failed(name="Fault" if is_transient else "Failed", message=message)
        return None

    try:
        _build_task(step)(call_step, return_state=True)
        if not results and not errors:
            raise Fault(f"Prefect did not run the step {step.name}.")
    except Exception as error:
        if on_prefect_error:
            on_prefect_error(error)
        if not results and not errors:
            return call()
    if results:
        return results[0]
    raise errors[-1]


@cache
def _build_task(step: Step) -> Task[[Callable[[], State[Any] | None]], State[Any] | None]:
    def run_attempt(attempt: Callable[[], State[Any] | None]) -> State[Any] | None:
        return attempt()

    def is_fault(_build_task: object, _run: object, state: State[Any]) -> bool:
        return getattr(state.data, "name", None) == "Fault"

    task = Task(
        run_attempt,
        name=step.name,
        task_run_name=step.name,
        cache_policy=NO_CACHE,
        persist_result=False,
        log_prints=False,
        retries=step.retries,
        retry_delay_seconds=1,
        retry_condition_fn=is_fault if step.retries else None,
    )
    task.task_key = step.name.replace(" ", "_")
    return task


_body: ContextVar[Callable[[], State[Any]]] = ContextVar("body")
_flow_creation_lock = Lock()


@flow(
    name="nightgate-load",
    flow_run_name="{dataset} {date}",
    retries=0,
    persist_result=False,
    log_prints=False,
    validate_parameters=False,
)
def run_load(dataset: str, date: str) -> State[Any]:
    """Publish or hold one date of a dataset or group."""
    return _body.get()()


def run_flow(dataset: str, date: str, body: Callable[[], State[Any]]) -> None:
    with ExitStack() as lock_stack:

        def run_body() -> State[Any]:
            lock_stack.close()
            return body()

        # A server on SQLite rejects most flow runs that are created concurrently.
        lock_stack.enter_context(_flow_creation_lock)
        token = _body.set(run_body)
        try:
            run_load(dataset, date, return_state=True)
        finally:
            _body.reset(token)


def log_message(level: int, message: object) -> None:
    get_run_logger().log(level, "%s", artifact.escape_log_message(message))


def record_outcome(outcome: Report | NightgateError) -> None:
    """Write `outcome` to the current flow run's log and artifact."""
    level = logging.ERROR if outcome.exit_status else logging.INFO
    if isinstance(outcome, NightgateError):
        log_message(level, outcome)
        return
    log_message(level, artifact.format_summary(outcome))
    for result in (outcome.failed + outcome.warnings)[:MAX_LOGGED_CHECKS]:
        log_message(
            level if result.is_blocking else logging.WARNING, f"{result.name}: {result.message}"
        )
    create_markdown_artifact(artifact.render_report(outcome), artifact.build_key(outcome))


def build_state(outcome: Report | NightgateError, message: str | None = None) -> State[Any]:
    if isinstance(outcome, NightgateError):
        return Failed(message=artifact.escape_log_message(message or outcome))
    state_type = Failed if outcome.exit_status else Completed
    message = artifact.escape_log_message(message or artifact.format_summary(outcome))
    return state_type(name=outcome.outcome.capitalize(), message=message)


def build_batch_state(outcomes: Sequence[Report | NightgateError]) -> State[Any]:
    """Return the state of the worst of `outcomes`, with the messages of all."""
    messages = dict.fromkeys(
        artifact.format_summary(outcome) if isinstance(outcome, Report) else str(outcome)
        for outcome in outcomes
    )
    return build_state(max(outcomes, key=lambda outcome: outcome.exit_status), " ".join(messages))


def _filter_completed_steps(record: logging.LogRecord) -> bool:
    """Drop the log record of each completed step, so that causes appear first."""
    is_nightgate_flow = str(getattr(record, "flow_name", "")).startswith("nightgate-")
    return not (is_nightgate_flow and record.msg == "Finished in state Completed()")


logging.getLogger("prefect.task_runs").addFilter(_filter_completed_steps)
