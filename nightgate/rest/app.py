"""The REST API's application and server."""

import logging
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from importlib.metadata import version

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.base import RequestResponseEndpoint

from nightgate.api.gate import Gate
from nightgate.core.errors import Fault, UsageError, normalize_error
from nightgate.flows.orchestration.connection import keep_connection_open
from nightgate.pipeline import maintenance
from nightgate.rest.auth import build_error, find_token, validate_request
from nightgate.rest.exports import ForbiddenFileError
from nightgate.rest.routes import router

SECURITY_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
MAX_VALIDATION_ERRORS = 10


class ListenError(Fault):
    """The server cannot bind its address."""


def create_app(gate: Gate, token: str) -> FastAPI:
    """Create the application, which serves `gate` to requests that present `token`."""
    app = FastAPI(
        title="Nightgate",
        summary="A gate between nightly exports and the dashboards that read them.",
        version=version("nightgate"),
        # These pages would load their scripts from another host.
        docs_url=None,
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.gate, app.state.home = gate, gate.load_project().home_path
    app.include_router(router)

    @app.get("/health", name="health")
    async def get_health() -> dict[str, str]:
        """Whether the server is up. It needs no token."""
        return {"status": "ok"}

    @app.middleware("http")
    async def handle_request(request: Request, call_next: RequestResponseEndpoint) -> Response:
        try:
            response = validate_request(request, token) or await call_next(request)
        except Exception as error:
            response = _handle_error(error, gate)
        response.headers.update(SECURITY_HEADERS)
        return response

    @app.exception_handler(HTTPException)
    async def handle_http_error(_: Request, error: HTTPException) -> Response:
        if isinstance(error.__cause__, UnicodeDecodeError):
            return build_error(400, "The body is not JSON. Send it as UTF-8.")
        return build_error(error.status_code, error.detail, error.headers)

    @app.exception_handler(RequestValidationError)
    async def handle_validation_error(_: Request, error: RequestValidationError) -> Response:
        if reason := _explain_invalid_json(error):
            return build_error(400, f"The body is not JSON. {reason}")
        messages = (
            f"{'.'.join(map(str, item['loc']))}: {item['msg'].removeprefix('Value error, ')}."
            for item in error.errors()[:MAX_VALIDATION_ERRORS]
        )
        return build_error(422, " ".join(messages))

    return app


def _explain_invalid_json(error: RequestValidationError) -> str | None:
    first = error.errors()[0]
    if first["type"] == "json_invalid":
        return f"At character {first['loc'][1] + 1}: {first['ctx']['error']}."
    if isinstance(error.body, bytes):
        return "Send it with the header `Content-Type: application/json`."
    return None


def _handle_error(error: Exception, gate: Gate) -> Response:
    normalized = normalize_error(error)
    if isinstance(normalized, UsageError):
        return build_error(
            403 if isinstance(normalized, ForbiddenFileError) else 409, str(normalized)
        )
    gate.on_problem(str(normalized))
    return build_error(503, str(normalized))


def run_server(gate: Gate, host: str, port: int, on_ready: Callable[[str, str], None]) -> None:
    """Serve until interrupted, or raise `ListenError` if `host` and `port` cannot be bound.

    `on_ready` is called with the URL and the location of the token.
    """
    store = maintenance.open_store(gate.load_project(alerts=True))
    token, token_location = find_token(store)
    # The access log is off, since a client might put the token in a URL by mistake.
    app = create_app(gate, token)
    config = uvicorn.Config(
        app, log_config=None, log_level=logging.ERROR, access_log=False, ws="none"
    )
    with (
        suppress(KeyboardInterrupt),
        _create_listener(host, port) as listener,
        keep_connection_open(store.home),
    ):
        # uvicorn raises its signal again when it has stopped, and Prefect must still be closed.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        name = f"[{host}]" if ":" in host else host
        on_ready(f"http://{name}:{listener.getsockname()[1]}", token_location)
        # Requests must not inherit this thread's Prefect client.
        Context().run(uvicorn.Server(config).run, [listener])


def _create_listener(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError, TypeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ListenError(f"Cannot listen: {reason}. Give another --port or --host.") from error
    # asyncio leaves this unset on such a socket, and each response would then be delayed by 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
