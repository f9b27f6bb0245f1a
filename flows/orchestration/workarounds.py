"""Workarounds for the client of Prefect 3.4. Those for its server are in prefect_server.py."""

import base64
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any
from urllib.request import getproxies_environment

from nightgate.flows.orchestration.prefect_home import HOST

FLUSH_TIMEOUT_SECONDS = 300


@cache
def enable_event_authentication() -> None:
    """Send PREFECT_API_AUTH_STRING in the websocket handshake with a loopback server.

    Prefect 3.4 sends no credentials to /api/events/in and has no setting for them. Credentials
    in the API URL would reach the handshake too, but Prefect logs that URL.
    """
    from prefect._internal.websockets import WebsocketProxyConnect, websocket_connect
    from prefect.events import clients
    from prefect.settings import get_current_settings

    def connect_with_credentials(uri: str, **options: Any) -> WebsocketProxyConnect:
        secret = get_current_settings().api.auth_string
        if secret and uri.startswith(f"ws://{HOST}:"):
            token = base64.b64encode(secret.get_secret_value().encode()).decode()
            options["additional_headers"] = {"Authorization": f"Basic {token}"}
        return websocket_connect(uri, **options)

    clients.websocket_connect = connect_with_credentials  # type: ignore[attr-defined]


def check_health(client: object, timeout_seconds: float) -> None:
    """Request /health once. Prefect's own `send` retries a dead server for a minute."""
    import httpx

    assert isinstance(client, httpx.Client)
    request = client.build_request("GET", "/health", timeout=timeout_seconds)
    httpx.Client.send(client, request).raise_for_status()


@contextmanager
def bypass_proxy_for_loopback() -> Iterator[None]:
    """Add loopback to `no_proxy`, or Prefect's clients would send its requests to the proxy."""
    proxies, previous_value = getproxies_environment(), os.environ.get("no_proxy")
    exempt = proxies.pop("no", "")
    if not proxies or {HOST, "*"} & {name.strip() for name in exempt.split(",")}:
        yield
        return
    os.environ["no_proxy"] = f"{exempt},{HOST}".lstrip(",")
    try:
        yield
    finally:
        del os.environ["no_proxy"]
        os.environ.update({} if previous_value is None else {"no_proxy": previous_value})


def flush_workers() -> None:
    """Send the queued logs and events now. Prefect would wait until the process exits."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    def drain_queues() -> None:
        APILogWorker.drain_all(timeout=FLUSH_TIMEOUT_SECONDS)
        EventsWorker.drain_all(timeout=FLUSH_TIMEOUT_SECONDS)

    # In a thread that has an event loop, as a notebook's does, `drain_all` does not block.
    thread = threading.Thread(target=drain_queues)
    thread.start()
    thread.join()
