"""`nightgate serve`: the deployments of prefect.yaml, with no worker or work pool to set up."""

from __future__ import annotations

import asyncio
import os
import signal
import time
from collections.abc import Callable, Coroutine
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING
from uuid import UUID

from nightgate.config.project import Project
from nightgate.core.errors import Fault, UsageError, normalize_error
from nightgate.flows.orchestration import schedules
from nightgate.flows.orchestration.connection import (
    PrefectUnavailableError,
    get_user_api_url,
    use_server,
)
from nightgate.flows.orchestration.fallback import FallbackScheduler
from nightgate.flows.orchestration.outages import send_outage
from nightgate.flows.orchestration.prefect_home import PrefectHome
from nightgate.flows.orchestration.project_monitor import ProjectMonitor
from nightgate.flows.orchestration.workarounds import bypass_proxy_for_loopback
from nightgate.ingest.sources.retries import redact_secrets
from nightgate.pipeline import maintenance
from nightgate.pipeline.context import get_current_time

if TYPE_CHECKING:
    from prefect.runner import Runner

POLL_SECONDS = 3
MIN_RETRY_SECONDS, MAX_RETRY_SECONDS = 5, 600
DATABASE_CHECK_SECONDS = 600
FLOWS = ("nightly", "rerun", "release", "retract")


class DeploymentConflictError(UsageError):
    """A deployment with this name runs another project file."""


def serve_deployments(
    project: Project,
    port: int,
    prefix: str,
    on_ready: Callable[[str, str | None], None],
    on_problem: Callable[[str], None],
) -> None:
    """Run until SIGINT or SIGTERM, on a fallback scheduler while Prefect is unavailable.

    `on_ready` gets the UI's address and, for the project's own server, its password's location.
    """
    home = maintenance.open_store(project).home
    monitor, fallback = ProjectMonitor(project, on_problem), FallbackScheduler()
    retry_seconds = 0
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        stack.callback(fallback.stop_loads)
        previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
        stack.callback(signal.signal, signal.SIGTERM, previous_handler)
        while True:
            start_time = time.monotonic()
            try:
                _serve_with_prefect(monitor, home, port, prefix, on_ready, on_problem)
                return
            except Exception as error:
                # A server that fails again soon after its restart is the same outage.
                was_stable = time.monotonic() - start_time > MAX_RETRY_SECONDS
                if isinstance(error, UsageError) and not retry_seconds:
                    raise
                if was_stable or not retry_seconds:
                    _report_outage(monitor.project, error, on_problem)
                    retry_seconds = MIN_RETRY_SECONDS
            _serve_without_prefect(monitor, home, fallback, retry_seconds)
            retry_seconds = min(2 * retry_seconds, MAX_RETRY_SECONDS)


def _report_outage(project: Project, error: Exception, on_problem: Callable[[str], None]) -> None:
    headline = "`nightgate serve` cannot use Prefect"
    detail = f"Scheduled loads still run, but are not recorded in Prefect. {normalize_error(error)}"
    on_problem(f"{headline}. {detail}")
    for problem in send_outage(project, headline, detail):
        on_problem(problem)


def _serve_without_prefect(
    monitor: ProjectMonitor, home: Path, fallback: FallbackScheduler, duration_seconds: float
) -> None:
    deadline = time.monotonic() + duration_seconds
    while time.monotonic() < deadline:
        monitor.reload_project()
        try:
            paused = PrefectHome(home).read_paused_datasets()
            due = _list_missed_datasets(datetime.min.replace(tzinfo=UTC), monitor.project)
            fallback.start_loads(monitor.project, [name for name in due if name not in paused])
        except Exception as error:
            detail = str(normalize_error(error))
            send_outage(monitor.project, "`nightgate serve` has stopped", detail)
            raise
        time.sleep(POLL_SECONDS)


def _serve_with_prefect(
    monitor: ProjectMonitor,
    home: Path,
    port: int,
    prefix: str,
    on_ready: Callable[[str, str | None], None],
    on_problem: Callable[[str], None],
) -> None:
    prefect_home = PrefectHome(home)
    with ExitStack() as stack:
        server = (
            None if get_user_api_url() else stack.enter_context(prefect_home.open_ui_server(port))
        )
        if server:
            stack.enter_context(bypass_proxy_for_loopback())
            # In the runner's subprocesses, this variable would override the server's password.
            os.environ.pop("PREFECT_API_AUTH_STRING", None)
        stack.enter_context(use_server(server, home))
        from prefect.runner import Runner
        from prefect.settings import get_current_settings

        # With no limit, a run that waits for its export keeps no other from starting.
        runner = Runner(
            "nightgate", query_seconds=POLL_SECONDS, limit=None, pause_on_shutdown=False
        )
        nightly = _create_deployments(runner, monitor.project, prefix, shared=server is None)

        async def run_monitors() -> None:
            address = redact_secrets(str(get_current_settings().ui_url), ())
            on_ready(address, prefect_home.get_password_source() if server else None)
            await asyncio.gather(
                _watch_project_file(nightly, monitor, on_problem),
                _monitor_server(nightly, monitor, prefect_home),
                *([_monitor_database(prefect_home)] if server else []),
            )

        try:
            asyncio.run(_run_until_stopped(runner, run_monitors))
        finally:
            # Closing the event loop resets the handler.
            signal.signal(signal.SIGTERM, signal.default_int_handler)


def _create_deployments(runner: Runner, project: Project, prefix: str, shared: bool) -> UUID:
    from prefect import get_client
    from prefect.deployments.runner import RunnerDeployment
    from prefect.exceptions import ObjectNotFound
    from prefect.types.entrypoint import EntrypointType

    from nightgate.flows import deployments
    from nightgate.flows.orchestration import deploying

    with get_client(sync_client=True) as client:
        try:
            existing = client.read_deployment_by_name(f"{deployments.nightly.name}/{prefix}nightly")
        except ObjectNotFound:
            existing = None
        if shared and existing and existing.parameters.get("project") != str(project.file):
            raise DeploymentConflictError(
                f"The server's `{prefix}nightly` deployment runs another project file. "
                "Delete it, or give this project's deployments their own names: --prefix NAME-"
            )
        ids = []
        for name in FLOWS:
            deployment = RunnerDeployment.from_flow(
                getattr(deployments, name),
                prefix + name,
                parameters={"project": str(project.file)},
                entrypoint_type=EntrypointType.MODULE_PATH,
            )
            ids.append(runner.add_deployment(deployment, _sync=True))  # type: ignore[call-arg]
        nightly = UUID(str(ids[0]))
        # After a restart, what a person paused stays paused, and what was missed is run.
        paused = (
            deploying.get_schedule_state(existing.schedules, project).paused if existing else set()
        )
        if existing and existing.paused:
            paused = set(project.datasets)
        deploying.update_schedules(nightly, project, paused)
        missed = (
            _list_missed_datasets(existing.created or get_current_time(), project)
            if existing
            else []
        )
        if datasets := [name for name in missed if name not in paused]:
            client.create_flow_run_from_deployment(nightly, parameters={"datasets": datasets})
    return nightly


def _list_missed_datasets(first_served: datetime, project: Project) -> list[str]:
    """Return the datasets whose latest start is after `first_served` and has no load."""
    store, now = maintenance.open_store(project), get_current_time()
    missed = []
    for start, names in schedules.group_by_start_time(project).items():
        for name in names:
            dataset = project.datasets[name]
            load_date = dataset.get_latest_due_date(now, project.zone)
            start_time = dataset.model_copy(update={"due": start}).get_due_time(
                load_date, project.zone
            )
            if first_served < start_time <= now and schedules.is_load_pending(
                project, store, name, now
            ):
                missed.append(name)
    return missed


async def _watch_project_file(
    nightly: UUID, monitor: ProjectMonitor, on_problem: Callable[[str], None]
) -> None:
    """Update the schedules when the project file changes."""
    from nightgate.flows.orchestration.deploying import restore_parameters, update_schedules

    while True:
        await asyncio.sleep(POLL_SECONDS)
        with suppress(Exception):  # `_monitor_server` reports a server that does not respond.
            await asyncio.to_thread(restore_parameters, nightly, monitor.project)
        try:
            if await asyncio.to_thread(monitor.reload_project):
                await asyncio.to_thread(update_schedules, nightly, monitor.project)
        except Exception as error:
            on_problem(f"The schedules stay as they were. {normalize_error(error)}")


async def _monitor_server(
    nightly: UUID, monitor: ProjectMonitor, prefect_home: PrefectHome
) -> None:
    """Save the paused datasets for the fallback scheduler. Raises on two consecutive failures."""
    from nightgate.flows.orchestration.deploying import read_inactive_datasets

    has_failed = False
    while True:
        try:
            paused = await asyncio.to_thread(read_inactive_datasets, nightly, monitor.project)
        except Exception:
            if has_failed:
                raise
            has_failed = True
        else:
            has_failed = False
            prefect_home.write_paused_datasets(paused)
        await asyncio.sleep(POLL_SECONDS)


async def _monitor_database(prefect_home: PrefectHome) -> None:
    """Check prefect.db periodically: corruption can stop the scheduler but not the API."""
    while True:
        await asyncio.sleep(DATABASE_CHECK_SECONDS)
        await asyncio.to_thread(prefect_home.check_database)


async def _run_until_stopped(
    runner: Runner, run_monitors: Callable[[], Coroutine[None, None, None]]
) -> None:
    runner_task = asyncio.create_task(runner.start())
    await asyncio.sleep(0)  # The runner sets its own handler first.
    stop_requested = asyncio.Event()

    def request_stop() -> None:
        stop_requested.set()
        runner_task.cancel()

    for signal_number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(signal_number, request_stop)
    monitor_task = asyncio.create_task(run_monitors())
    finished, _ = await asyncio.wait(
        [runner_task, monitor_task], return_when=asyncio.FIRST_COMPLETED
    )
    runner_task.cancel()
    monitor_task.cancel()
    await asyncio.gather(runner_task, monitor_task, return_exceptions=True)
    if not stop_requested.is_set():
        task = finished.pop()
        error = asyncio.CancelledError() if task.cancelled() else task.exception()
        if isinstance(error, Fault):
            raise error
        raise PrefectUnavailableError(
            f"The Prefect server stopped answering ({type(error).__name__})."
        )
