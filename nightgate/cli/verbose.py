"""`--verbose`: the debug log on standard error, without secrets or cell values."""

import logging
import os
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import copy
from pathlib import Path
from urllib.parse import quote, unquote

from nightgate.config.project import DEFAULT_PROJECT_FILE
from nightgate.config.yaml_reader import read_yaml
from nightgate.core.errors import UsageError
from nightgate.core.formatting import escape_control_characters

MASK = "***"
# Shorter secrets are masked only as whole words.
MIN_SUBSTRING_LENGTH = 6
SECRET_KEYS = ("alerts", "storage_options")
ROUTE_FILTER_KEYS = ("datasets", "tags", "audience")
URL_CREDENTIALS = re.compile(r"(?<=://)\S*(?=@)")
URL_QUERY = re.compile(r"(://[^\s?]*\?)\S+")
SQL_START = re.compile(r"\b(?:(?i:sql|select|query)|WITH|FROM|CREATE|COPY|INSERT|UPDATE|SET)\b")
SQL_TOKEN = re.compile(
    r"""(?P<identifier>"[^"]*") | --[^\n]* | /\*.*?\*/ | \b[eE]'(?:[^'\\]|\\.|'')*'?
    | '(?:[^']|'')*'? | (?P<tag>\$\w*\$).*?(?P=tag) | \b\d[\w.]*""",
    re.DOTALL | re.VERBOSE,
)


class RedactingFormatter(logging.Formatter):
    """Masks `secrets`, URL credentials and SQL literals, and omits exception texts."""

    def __init__(self, secrets: set[str]) -> None:
        super().__init__()
        forms = {form for s in secrets for form in (s, unquote(s), quote(s, ""), repr(s)[1:-1])}
        self._patterns = [
            re.compile(
                re.escape(form)
                if len(form) >= MIN_SUBSTRING_LENGTH
                else rf"(?<![^\W_]){re.escape(form)}(?![^\W_])"
            )
            for form in sorted(filter(str.strip, forms), key=len, reverse=True)
        ]

    def format(self, record: logging.LogRecord) -> str:
        record = copy(record)
        if isinstance(record.args, tuple):
            record.args = tuple(
                type(arg).__name__ if isinstance(arg, BaseException) else arg for arg in record.args
            )
        message = record.getMessage()
        for pattern in self._patterns:
            message = pattern.sub(MASK, message)
        if record.name.endswith(".sql"):
            message = f"SQL: {message}"
        if start := SQL_START.search(message):
            sql = SQL_TOKEN.sub(lambda token: token["identifier"] or "?", message[start.start() :])
            message = message[: start.start()] + sql
        message = URL_QUERY.sub(rf"\1{MASK}", URL_CREDENTIALS.sub(MASK, message))
        lines = [f"{self.formatTime(record)} {record.name}: {message}"]
        if record.exc_info:
            lines += _format_traceback(record.exc_info[1])
        return escape_control_characters("\n".join(lines))


def _format_traceback(error: BaseException | None) -> Iterator[str]:
    """Yield the type and frames of `error` and its causes. Their texts may quote cell values."""
    visited_ids: set[int] = set()
    while error and id(error) not in visited_ids:
        label = "Caused by" if visited_ids else "Traceback of"
        visited_ids.add(id(error))
        yield f"{label} {type(error).__qualname__}:"
        for frame in traceback.extract_tb(error.__traceback__):
            yield f'  File "{frame.filename}", line {frame.lineno}, in {frame.name}'
        error = error.__cause__ or error.__context__


def _find_secrets(value: object, is_secret: bool = False) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            is_secret_item = key in SECRET_KEYS or (is_secret and key not in ROUTE_FILTER_KEYS)
            yield from _find_secrets(item, is_secret_item)
    elif isinstance(value, list):
        for item in value:
            yield from _find_secrets(item, is_secret)
    elif isinstance(value, str):
        yield from (os.environ.get(name, "") for name in re.findall(r"\$\{(\w+)", value))
        if is_secret:
            yield os.path.expandvars(value)


@contextmanager
def enable_verbose_logging(project_path: Path | None) -> Iterator[None]:
    """Print the `nightgate` loggers' records, masking the secrets of `project_path`."""
    file = project_path or Path()
    file = file / DEFAULT_PROJECT_FILE if file.is_dir() else file
    secrets: set[str] = set()
    # Some commands need no project file, and the others report an unreadable one themselves.
    with suppress(OSError, UsageError):
        secrets.update(_find_secrets(read_yaml(file).data))
    handler, logger = logging.StreamHandler(), logging.getLogger("nightgate")
    handler.setFormatter(RedactingFormatter(secrets))
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    logger.propagate = False  # Prefect's root handler would print the records unredacted.
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate
