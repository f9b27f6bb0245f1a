"""The process that serves a project's own Prefect history: `python -m ... SOCKET ui|api`.

It ends when its standard input closes, which also happens if its parent is killed.
"""

import asyncio
import base64
import gc
import os
import secrets
import socket
import sys
import threading
import time
from typing import Any
from urllib.parse import urlsplit

import uvicorn
from filelock import FileLock
from starlette.datastructures import Headers
from starlette.responses import JSONResponse, PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

LOOPBACK = ("127.0.0.1", "localhost")
STALL_TIMEOUT_SECONDS = 10
SENDER_IDLE_SECONDS = 0.5
# Prefect checks the password in the first message of these websockets.
SELF_AUTHENTICATING_PATHS = (
    "/api/events/out",
    "/api/logs/out",
    "/api/task_runs/subscriptions/scheduled",
)
# The browser then refuses whatever the UI would load from, or send to, another host.
CONTENT_SECURITY_POLICY = (
    b"default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; frame-ancestors 'none'"
)


def require_local_origin(app: ASGIApp) -> ASGIApp:
    """Reject cross-origin requests, which could use the API through the browser."""

    async def check_origin(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [
                    *message["headers"],
                    (b"content-security-policy", CONTENT_SECURITY_POLICY),
                ]
            await send(message)

        if scope["type"] == "lifespan" or _is_local(Headers(scope=scope)):
            await app(scope, receive, send_with_policy)
        else:
            await PlainTextResponse("Open this as 127.0.0.1.", 403)(scope, receive, send)

    return check_origin


def _is_local(headers: Headers) -> bool:
    origin = f"http://{headers.get('host')}"
    return urlsplit(origin).hostname in LOOPBACK and headers.get("origin", origin) == origin


def require_password(app: ASGIApp, password: str) -> ASGIApp:
    """Reject API requests and websocket handshakes that lack `password`.

    Prefect's own check skips /api/events/in, and every GET whose URL path ends in "health" or
    "ready". It derives that path from the Host header, which the client controls.
    """
    expected_header = b"Basic " + base64.b64encode(password.encode())

    async def authenticate_request(scope: Scope, receive: Receive, send: Send) -> None:
        header = dict(scope.get("headers", ())).get(b"authorization", b"")
        if not _requires_password(scope) or secrets.compare_digest(header, expected_header):
            await app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            await JSONResponse({"exception_message": "Unauthorized"}, 401)(scope, receive, send)

    return authenticate_request


def _requires_password(scope: Scope) -> bool:
    if scope["type"] == "websocket":
        return scope["path"] not in SELF_AUTHENTICATING_PATHS
    # Paths outside /api are the UI's static files, including its login page.
    path = scope.get("path", "")
    return bool(path.startswith("/api") and path != "/api/health")


async def _wait_for_events(server: uvicorn.Server) -> None:
    """Wait until the in-memory events, which carry the task runs, are written."""
    from prefect.server.utilities.messaging.memory import METRICS

    previous_counts, changed_at = None, time.monotonic()
    while time.monotonic() - changed_at < STALL_TIMEOUT_SECONDS:
        counts = [(topic["published"], topic["consumed"]) for topic in METRICS.values()]
        no_sender = (
            not server.server_state.tasks or time.monotonic() - changed_at > SENDER_IDLE_SECONDS
        )
        if counts != previous_counts:
            previous_counts, changed_at = counts, time.monotonic()
        elif no_sender and all(sent == done for sent, done in counts):
            return
        await asyncio.sleep(0.02)


def _serialize_transactions() -> None:
    """Serialize transactions. Otherwise one of two concurrent writes is retried seconds later."""
    from prefect.server.database.configurations import AioSqliteConfiguration
    from prefect.server.database.dependencies import set_database_config

    class SerializedConfiguration(AioSqliteConfiguration):
        def begin_transaction(self, session: Any, with_for_update: bool = False) -> Any:
            return super().begin_transaction(session, with_for_update=True)

    set_database_config(
        SerializedConfiguration(os.environ["PREFECT_SERVER_DATABASE_CONNECTION_URL"])
    )


async def _run_server(listener: socket.socket, with_ui: bool, orphaned: threading.Event) -> None:
    from prefect.server.api.server import create_app

    _serialize_transactions()
    # Two servers must not migrate one database, or unpack the UI, at once.
    with FileLock("starting.lock"):
        password = os.environ["PREFECT_SERVER_API_AUTH_STRING"]
        app = require_local_origin(require_password(create_app(ephemeral=not with_ui), password))
        config = uvicorn.Config(
            app,
            log_level="error",
            lifespan="on",
            timeout_keep_alive=600,
            timeout_graceful_shutdown=2,
        )
        server = uvicorn.Server(config)
        serving = asyncio.create_task(server.serve([listener]))
        while not (server.started or serving.done()):
            await asyncio.sleep(0.02)
    gc.freeze()
    gc.enable()
    while not (orphaned.is_set() or serving.done()):
        await asyncio.sleep(0.05)
    await _wait_for_events(server)
    server.should_exit = True
    await asyncio.wait([serving], timeout=STALL_TIMEOUT_SECONDS)
    os._exit(0)  # All is written, and unloading Prefect would take half a second.


def main() -> None:
    gc.disable()  # Collections would take a fifth of the start-up.
    orphaned = threading.Event()

    def watch_parent() -> None:
        os.read(0, 1)
        orphaned.set()

    threading.Thread(target=watch_parent, daemon=True).start()
    asyncio.run(_run_server(socket.socket(fileno=int(sys.argv[1])), sys.argv[2] == "ui", orphaned))


if __name__ == "__main__":
    main()
