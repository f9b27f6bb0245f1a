"""Pointing Prefect at the right server for the length of a run, and at nothing else."""

import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from nightgate.core.errors import Fault
from nightgate.flows.orchestration.prefect_home import PrefectHome, Server
from nightgate.flows.orchestration.workarounds import (
    bypass_proxy_for_loopback,
    check_health,
    enable_event_authentication,
    flush_workers,
)
from nightgate.ingest.sources.retries import redact_secrets

STARTUP_TIMEOUT_SECONDS, HEALTH_TIMEOUT_SECONDS = 300, 15
SILENCED_LOGGERS = ("prefect", "EventsWorker", "APILogWorker", "distributed", "websockets")


class PrefectUnavailableError(Fault):
    """The Prefect server failed its health check."""


class _SharedConnection:
    """Prefect has one stream of events per process, so threads share one server at a time."""

    def __init__(self) -> None:
        self.user_count = 0
        self._condition = threading.Condition()
        self._cleanup = ExitStack()
        self._home: Path | None = None
        self._server: Server | None = None

    @contextmanager
    def acquire_server(self, home: Path | None) -> Iterator[Server | None]:
        """Yield the server of `home`, or None (the user's server) if `home` is None."""
        with self._condition:
            self._condition.wait_for(lambda: not self.user_count or self._home == home)
            if not self.user_count:
                with ExitStack() as stack:
                    # The server starts while Prefect is being imported here.
                    self._server = (
                        stack.enter_context(PrefectHome(home).open_server()) if home else None
                    )
                    _import_prefect()
                    flush_workers()
                    if home:
                        stack.enter_context(bypass_proxy_for_loopback())
                    stack.callback(flush_workers)
                    self._home, self._cleanup = home, stack.pop_all()
            self.user_count += 1
        try:
            yield self._server
        finally:
            with self._condition:
                try:
                    if self.user_count == 1:
                        self._cleanup.close()
                finally:
                    self.user_count -= 1
                    self._condition.notify_all()


_shared = _SharedConnection()


@contextmanager
def connect_prefect(home: Path) -> Iterator[None]:
    """Connect to the enclosing flow's server, else the user's, else that of `home`."""
    if _is_inside_run():
        yield
        return
    with (
        _shared.acquire_server(None if get_user_api_url() else home) as server,
        use_server(server, home),
    ):
        yield


@contextmanager
def keep_connection_open(home: Path) -> Iterator[None]:
    """Keep one connection for a long-lived process, unless to `serve`, which may stop."""
    with ExitStack() as stack:
        # If Prefect is unavailable, each run connects again and reports its own failure.
        with suppress(Exception):
            if get_user_api_url() or not PrefectHome(home).find_running_server():
                stack.enter_context(connect_prefect(home))
        yield


def get_user_api_url() -> str | None:
    """Return the API URL from the environment, a profile or a Prefect settings file."""
    from prefect.settings import Settings, get_current_settings

    # Reading them afresh is quicker than importing the context that would hold them.
    return (get_current_settings() if "prefect.context" in sys.modules else Settings()).api.url


@contextmanager
def use_server(server: Server | None, home: Path) -> Iterator[None]:
    """Apply `server` to this thread's settings, if given. Raises `Fault` if it is unhealthy."""
    _import_prefect()
    from prefect.context import SettingsContext, SyncClientContext, get_settings_context
    from pydantic import SecretStr

    context = get_settings_context()
    settings = context.settings
    if server:
        enable_event_authentication()
        api = {"url": server.api_url, "auth_string": SecretStr(server.password), "key": None}
        settings = settings.model_copy(
            update={"api": settings.api.model_copy(update=api), "ui_url": server.address}
        )
    with SettingsContext(profile=context.profile, settings=settings), ExitStack() as stack:
        client = SyncClientContext()
        try:
            http = stack.enter_context(client.client)._client
            check_health(http, STARTUP_TIMEOUT_SECONDS if server else HEALTH_TIMEOUT_SECONDS)
            stack.enter_context(client)
        except Exception as error:
            if server:
                PrefectHome(home).check_database()
            cause = redact_secrets(str(error) or type(error).__name__, ())
            raise PrefectUnavailableError(
                "The project's Prefect server did not start, or has stopped. "
                f"Restart `nightgate api` if you use it. {PrefectHome(home).log} says why. "
                "That directory holds only the run history, "
                "and may be deleted while nothing is running."
                if server
                else f"The Prefect server at {redact_secrets(str(settings.api.url), ())} "
                f"cannot be used: {cause}. "
                "Start it, or unset PREFECT_API_URL to use the project's own history."
            ) from None
        yield


def _is_inside_run() -> bool:
    if "prefect.context" not in sys.modules:
        return False
    from prefect.context import FlowRunContext, TaskRunContext

    return bool(FlowRunContext.get() or TaskRunContext.get())


def _import_prefect() -> None:
    """Import Prefect, restore the caller's logging, and silence the console logs of our runs."""
    if "prefect.main" in sys.modules:
        return
    root = logging.getLogger()
    handlers, level = list(root.handlers), root.level
    import prefect.main  # noqa: F401

    for handler in (*root.handlers, *logging.getLogger("prefect._internal").handlers):
        handler.addFilter(
            lambda record: not (_shared.user_count and record.name.startswith(SILENCED_LOGGERS))
        )
    if handlers:
        prefect_logger = logging.getLogger("prefect")
        prefect_logger.handlers, prefect_logger.propagate, root.handlers = (
            root.handlers,
            False,
            handlers,
        )
    root.setLevel(level)
