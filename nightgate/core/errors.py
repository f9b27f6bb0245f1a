"""The errors that Nightgate reports as a message and an exit status."""

import logging
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

logger = logging.getLogger(__name__)

MAX_TRACEBACK_FRAMES = 3


class NightgateError(Exception):
    """Base class of user-facing errors. The message names the cause and the fix."""

    exit_status = 3


class UsageError(NightgateError):
    """The command's arguments or the project file are invalid."""

    exit_status = 2


class Fault(NightgateError):  # noqa: N818
    """An infrastructure failure, such as a disk or network error. A retry may succeed."""


class ExportReadError(NightgateError):
    """An export cannot be read completely. The message includes `line N` if it is known."""

    exit_status = 1


class CannotRun(UsageError):  # noqa: N818
    """A query or a check cannot run as it is written."""


def build_missing_extra_error(feature: str, extra: str) -> UsageError:
    command = f'pip install ".[{extra}]"'
    return UsageError(f"{feature} needs the `{extra}` extra. In a clone, run: {command}")


@contextmanager
def translate_io_errors() -> Iterator[None]:
    """Re-raise operating system and SQLite I/O errors as `Fault`."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        location = f" ({error.filename})" if error.filename else ""
        raise Fault(f"{error.strerror or error}{location}. Fix that, and try again.") from error
    except Exception as error:
        # Do not import sqlite3: commands that open no store must work if it cannot be loaded.
        sqlite3 = sys.modules.get("sqlite3")
        if not sqlite3 or type(error) not in (sqlite3.OperationalError, sqlite3.DatabaseError):
            raise
        raise Fault(
            f"The ledger cannot be used: {error}. Check the disk's space and permissions, "
            "or restore `home` from a backup."
        ) from error


def normalize_error(error: Exception) -> NightgateError:
    """Convert `error` to a `NightgateError`, omitting unexpected text that may hold a secret."""
    try:
        with translate_io_errors():
            raise error
    except NightgateError as normalized:
        return normalized
    except Exception:
        logger.debug("Unexpected error", exc_info=error)
        frames = traceback.extract_tb(error.__traceback__)[::-1][:MAX_TRACEBACK_FRAMES]
        location = ", called by ".join(
            f"{frame.name} ({Path(frame.filename).name}, line {frame.lineno})" for frame in frames
        )
        fault = Fault(f"An unexpected {type(error).__name__} was raised in {location}.")
        fault.__cause__ = error
        return fault
