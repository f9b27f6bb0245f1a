"""Running a plan's loads, with one Prefect flow run for each date of a dataset or group.

Prefect is imported only where a run is recorded: an invalid setting makes its import fail.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from contextvars import copy_context
from functools import partial
from logging import WARNING
from threading import Event, Lock, Semaphore, Thread
from typing import TYPE_CHECKING, Any, cast
from uuid import UUID

from nightgate.core.errors import Fault, NightgateError, normalize_error, translate_io_errors
from nightgate.flows.orchestration import cluster
from nightgate.flows.orchestration.dependencies import QueueEntry, build_queues
from nightgate.flows.orchestration.outages import post_outage
from nightgate.flows.orchestration.plan import LoadOutcome, Plan, RunListener
from nightgate.flows.orchestration.prefect_home import PrefectHome
from nightgate.flows.orchestration.prefetch import Prefetcher
from nightgate.pipeline import groups, maintenance, steps
from nightgate.pipeline.context import LoadRequest
from nightgate.pipeline.step_executor import (
    EXTRACT,
    FINALIZE,
    STAGE,
    Step,
    StepExecutor,
    execute_locally,
)
from nightgate.quarantine.alerts import messages

if TYPE_CHECKING:
    from prefect import State

# Limits peak memory. Any number of loads may wait for their exports.
MAX_MEMORY_INTENSIVE_STEPS = 2


class RunCancelledError(NightgateError):
    """The run was interrupted before this step."""


class PlanExecutor:
    """Runs a plan. With `use_current_run`, a single batch runs in the current flow run."""

    def __init__(
        self,
        plan: Plan,
        listener: RunListener,
        prefetcher: Prefetcher | None = None,
        use_current_run: bool = False,
    ) -> None:
        self._plan, self._listener, self._prefetcher = plan, listener, prefetcher
        self._context = plan.context
        self._requests: Sequence[LoadRequest] = plan.requests
        self._batches = plan.batches
        self._use_current_run = use_current_run and len(plan.batches) == 1
        self._outcomes: dict[int, list[LoadOutcome]] = {}
        self._done = [Event() for _ in plan.batches]
        self._reported_count = 0
        self._remaining_counts = Counter(map(self._get_alert_group, plan.batches))
        self._pending_alert_groups = set(self._remaining_counts)
        self._open_runs: set[UUID] = set()
        self._thread_errors: list[BaseException] = []
        self._is_recording = True
        self._lock = Lock()
        self._memory_slots = Semaphore(MAX_MEMORY_INTENSIVE_STEPS)
        self._cluster = (
            cluster.DaskCluster(plan.context.project) if plan.context.project.dask else None
        )

    def run(self) -> list[LoadOutcome]:
        first, *others = build_queues(self._context.project, self._batches)
        # Daemon threads, since a ThreadPoolExecutor would delay the exit after SIGINT.
        threads = [
            Thread(target=copy_context().run, args=(self._run_queue_in_thread, queue), daemon=True)
            for queue in others
        ]
        with self._cluster.connect() if self._cluster else nullcontext(), self._clean_up_on_exit():
            for thread in threads:
                thread.start()
            self._run_queue(first)
            for thread in threads:
                thread.join()
            for error in self._thread_errors:
                raise error
        return [outcome for index in sorted(self._outcomes) for outcome in self._outcomes[index]]

    def stop_recording(self, request: LoadRequest, cause: str) -> None:
        """Continue from `request` without Prefect. Reports `cause` once, to listener and routes."""
        with self._lock:
            was_recording, self._is_recording = self._is_recording, False
        if not was_recording:
            return
        headline = (
            f"Loads from {request.dataset_name} {request.load_date} on are not recorded in Prefect"
        )
        detail = f"They still run, and are in the ledger. {cause}"
        self._listener.on_problem(f"{headline}. {detail}")
        datasets = dict.fromkeys(other.dataset_name for other in (request, *self._requests))
        with suppress(Fault), translate_io_errors():
            post_outage(
                self._context.project, self._context.store, datasets, headline, detail, "warning"
            )
        # The alerts of the last load may have been sent already.
        self._pending_alert_groups.add(None)

    def _report_prefect_error(self, request: LoadRequest, error: Exception) -> None:
        response = getattr(error, "response", None)
        cause = f"HTTP {response.status_code}" if response is not None else type(error).__name__
        self.stop_recording(
            request,
            f"A request to Prefect failed ({cause}). Check the server's log: for the project's "
            f"own server, {PrefectHome(self._context.store.home).log}.",
        )

    @contextmanager
    def _clean_up_on_exit(self) -> Iterator[None]:
        """On any exit, send pending alerts, cancel open flow runs and report finished loads."""
        try:
            yield
        except BaseException:
            self._listener.stop.set()
            raise
        finally:
            if self._pending_alert_groups:
                self._send_alerts(None, execute_locally)
            for run_id in list(self._open_runs) if self._is_recording else ():
                from prefect import get_client
                from prefect.states import Cancelled

                with suppress(Exception), get_client(sync_client=True) as client:
                    client.set_flow_run_state(run_id, Cancelled(message="Interrupted."), force=True)
            self._report_outcomes(skip_unfinished=True)

    def _run_queue_in_thread(self, queue: list[QueueEntry]) -> None:
        try:
            self._run_queue(queue)
        except BaseException as error:
            self._thread_errors.append(error)
            self._listener.stop.set()

    def _run_queue(self, queue: list[QueueEntry]) -> None:
        try:
            for entry in queue:
                for index in entry.dependency_indices:
                    self._done[index].wait()
                if self._listener.stop.is_set():
                    return
                self._start_batch(entry.index)
                self._done[entry.index].set()
                self._report_outcomes()
        finally:
            for entry in queue:
                self._done[entry.index].set()

    def _start_batch(self, index: int) -> None:
        batch, body = self._batches[index], partial(self._run_in_flow, index)
        request = batch[0]
        try:
            if self._use_current_run:
                body()
            elif self._is_recording and not request.skip_reason:
                from nightgate.flows.orchestration import tasks

                name = groups.get_group_name(self._context.project, request.dataset_name)
                tasks.run_flow(name, str(request.load_date), body)
        except Exception as error:
            self._report_prefect_error(request, error)
        if index not in self._outcomes and not self._listener.stop.is_set():
            self._finish_batch(index, self._run_batch(batch))

    def _run_in_flow(self, index: int) -> State[Any]:
        from prefect.runtime import flow_run
        from prefect.states import Cancelled

        from nightgate.flows.orchestration import tasks

        run_id = UUID(flow_run.id)
        self._open_runs.add(run_id)
        outcomes = self._run_batch(self._batches[index])
        results = [outcome.result for outcome in outcomes]
        if isinstance(results[0], RunCancelledError):
            return Cancelled(message=str(results[0]))
        for problem in self._finish_batch(index, outcomes):
            tasks.log_message(WARNING, problem)
        try:
            for result in results:
                tasks.record_outcome(result)
        except Exception as error:
            self._listener.on_problem(
                f"Prefect has no artifact for a load. {normalize_error(error)}"
            )
        self._open_runs.discard(run_id)
        return tasks.build_batch_state(results)

    def _finish_batch(self, index: int, outcomes: list[LoadOutcome]) -> list[str]:
        """Store `outcomes`, and alert if they are their alert group's last. Returns the errors."""
        self._outcomes[index] = outcomes
        group = self._get_alert_group(self._batches[index])
        with self._lock:
            self._remaining_counts[group] -= 1
            is_last = not self._remaining_counts[group]
        return (
            self._send_alerts(group, self._bind_executor(self._requests[-1]))
            if is_last and not self._listener.stop.is_set()
            else []
        )

    def _run_batch(self, batch: Sequence[LoadRequest]) -> list[LoadOutcome]:
        requests = {request.dataset_name: request for request in batch}
        try:
            reports = steps.run_loads(self._context, batch, self._bind_executor(batch[0]))
        except (Fault, RunCancelledError) as error:
            return [LoadOutcome(request, error) for request in batch]
        except Exception as error:
            failure = normalize_error(error)
            for request in batch:
                self._enqueue_failure_alert(request, failure)
            return [LoadOutcome(request, failure) for request in batch]
        return [LoadOutcome(requests[report.dataset], report) for report in reports]

    def _enqueue_failure_alert(self, request: LoadRequest, error: NightgateError) -> None:
        headline = f"{request.dataset_name} {request.load_date} could not be run"
        detail = self._context.project.redact_variables(str(error))
        alert = messages.Alert(request.dataset_name, headline, [detail], level="failure")
        with suppress(Fault), translate_io_errors():
            messages.enqueue_alert(self._context.get_history(request.dataset_name), alert)

    def _bind_executor(self, request: LoadRequest) -> StepExecutor:
        """Return an executor that names `request` if Prefect fails."""
        return cast("StepExecutor", partial(self._execute_step, request))

    def _execute_step[**P, T](
        self,
        request: LoadRequest,
        step: Step,
        function: Callable[P, T],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        target: Callable[..., Any] = function
        if self._cluster and step.is_remote:
            target = partial(self._cluster.run, function)
        elif self._prefetcher and step is EXTRACT:
            target = self._prefetcher.extract
        elif self._prefetcher and step is STAGE:
            target = self._prefetcher.write_staging
        call: Callable[[], T] = partial(execute_locally, step, target, *args, **kwargs)
        with (
            self._memory_slots if step.is_memory_intensive and not self._cluster else nullcontext()
        ):
            if self._listener.stop.is_set():
                raise RunCancelledError("The run was interrupted, and this load is unchanged.")
            if not self._is_recording:
                return call()
            from nightgate.flows.orchestration import tasks

            return tasks.run_task(step, call, partial(self._report_prefect_error, request))

    def _get_alert_group(self, batch: Sequence[LoadRequest]) -> str | None:
        """Return the key by which alerts are sent: the dataset or group name, or None for all."""
        name = groups.get_group_name(self._context.project, batch[0].dataset_name)
        return name if self._plan.alerts_per_dataset else None

    def _send_alerts(self, group: str | None, run: StepExecutor) -> list[str]:
        # The last group also sends what earlier commands left in the outbox.
        dataset = group if self._remaining_counts.total() else None
        try:
            problems = run(
                FINALIZE,
                maintenance.finalize_run,
                self._context.project,
                self._context.store,
                dataset,
            )
        except Exception as error:
            problems = [str(normalize_error(error))]
        self._pending_alert_groups.discard(group)
        for problem in problems:
            self._listener.on_problem(problem)
        return problems

    def _report_outcomes(self, skip_unfinished: bool = False) -> None:
        """Pass the finished loads to the listener, in plan order."""
        with self._lock:
            while self._reported_count < len(self._batches) and (
                skip_unfinished or self._done[self._reported_count].is_set()
            ):
                self._reported_count += 1
                for outcome in self._outcomes.get(self._reported_count - 1, ()):
                    self._listener.on_load(outcome)
