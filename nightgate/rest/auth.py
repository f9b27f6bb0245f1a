"""The REST API's token, and the checks on a request that precede reading its body."""

import base64
import json
import os
import re
import secrets
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from fastapi import Request, Response
from fastapi.encoders import jsonable_encoder

from nightgate.core.errors import UsageError
from nightgate.core.secret_files import read_or_create_secret
from nightgate.warehouse.store import Store

TOKEN_VARIABLE = "NIGHTGATE_API_TOKEN"
TOKEN_FILE = "api-token"
PUBLIC_PATHS = ("/health", "/openapi.json")
REPORT_PATH = "/report"
MAX_BODY_BYTES = 1 << 20


class InvalidTokenError(UsageError):
    """The configured token does not have the required format."""


def find_token(store: Store) -> tuple[str, str]:
    """Return the token and its location, creating the token file if necessary.

    Raise `InvalidTokenError` if the token is too short, or is not printable ASCII.
    """
    token, location = os.environ.get(TOKEN_VARIABLE, "").strip(), f"${TOKEN_VARIABLE}"
    if not token:
        file = store.home / TOKEN_FILE
        with store.lock():
            token, location = read_or_create_secret(file), str(file)
    if not re.fullmatch(r"[!-~]{16,}", token):
        raise InvalidTokenError(
            f"The token in {location} must be 16 or more ASCII characters, with no spaces. "
            "Change it, or remove it to generate one."
        )
    return token, location


def to_response(
    value: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    # Escape to ASCII, as `--json` does, because a lone surrogate cannot be encoded as UTF-8.
    content = json.dumps(value, default=jsonable_encoder)
    return Response(content, status, headers, media_type="application/json")


def build_error(status: int, message: str, headers: Mapping[str, str] | None = None) -> Response:
    return to_response({"message": message}, status, headers)


def validate_request(request: Request, token: str) -> Response | None:
    """Return an error response if the request's token or body length is invalid, else None."""
    path = request.scope["path"]
    # A browser resends Basic credentials automatically, so they authorize only the report.
    allow_basic = request.method == "GET" and f"{path}/".startswith(f"{REPORT_PATH}/")
    credentials = _get_credentials(request, allow_basic)
    if path not in PUBLIC_PATHS and not secrets.compare_digest(credentials, token.encode()):
        scheme = 'Basic realm="Nightgate"' if allow_basic else "Bearer"
        message = "Send the API's token in the header `Authorization: Bearer TOKEN`."
        return build_error(401, message, {"WWW-Authenticate": scheme})
    if "transfer-encoding" in request.headers:
        return build_error(411, "Send the body with a Content-Length, not in chunks.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        return build_error(413, f"A request's body has at most {MAX_BODY_BYTES:,} bytes.")
    return None


def _get_credentials(request: Request, allow_basic: bool) -> bytes:
    scheme, _, value = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return value.strip().encode()
    if scheme.lower() == "basic" and allow_basic:
        with suppress(ValueError):
            return base64.b64decode(value).partition(b":")[2]
    return b""
