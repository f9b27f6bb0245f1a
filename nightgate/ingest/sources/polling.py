"""Polling for an export until its files are complete, and copying them."""

import logging
import re
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from nightgate.core.errors import Fault
from nightgate.ingest.sources.filesystems import DELTA_LOG, Entry, FileSystem, Listing, get_basename
from nightgate.ingest.sources.patterns import redact_url
from nightgate.ingest.sources.retries import call_with_retries

logger = logging.getLogger(__name__)

# Poll a changing file for this many `settle` intervals, or until the deadline.
MAX_SETTLE_INTERVALS = 120


class SettleTimeoutError(Fault):
    """An export was still changing at the deadline."""


def sleep_before_poll(started: float, deadline: float) -> bool:
    """Sleep with increasing backoff. Return False if `deadline` has passed."""
    now = time.time()
    if now < deadline:
        time.sleep(min(deadline - now, 30, 0.2 + (now - started) / 10))
    return now < deadline


def get_copy_names(paths: Sequence[str]) -> list[str]:
    """Return the basenames of `paths`, prefixed with an index if not unique and sorted."""
    names = [redact_url(path).rpartition("/")[2] for path in paths]
    if names == sorted(set(names)):
        return names
    return [f"{index:0{len(str(len(names)))}}-{name}" for index, name in enumerate(names, 1)]


def get_sort_key(path: str) -> list[str | int]:
    """Sort `a_9.csv` before `a_10.csv`, and `a.csv` before `a-2.csv`."""
    stem = re.sub(r"(\.[A-Za-z]\w*)+$", "", path)
    return [int(text) if index % 2 else text for index, text in enumerate(re.split(r"(\d+)", stem))]


class Delivery(NamedTuple):
    files: list[Path]
    """Empty if the export has not arrived."""
    signatures: tuple[str, ...] = ()
    error: str | None = None
    """Why the files cannot be read as one export."""


@dataclass(frozen=True)
class ExportPoller:
    filesystem: FileSystem
    pattern: str
    marker: str | None
    settle: float
    secrets: Sequence[str]
    latest_only: bool = False

    def collect(self, into: Path | None, deadline: float) -> Delivery:
        """Copy the settled files to `into`, or return the originals if `into` is None."""
        display_path = redact_url(self.pattern)
        started = unchanged_since = time.time()
        settle_timeout, settle_deadline = MAX_SETTLE_INTERVALS * max(self.settle, 0.01), None
        previous: list[Entry] = []
        while True:
            listing, is_complete = self._call_with_retries(self._poll_files)
            files, now = listing.files, time.time()
            if files != previous:
                logger.debug("%s matches %d files", display_path, len(files))
                previous, unchanged_since = files, now
            if not files:
                if sleep_before_poll(started, deadline):
                    continue
                return Delivery([])
            # `unchanged_since` handles clock skew: a file's timestamp may be in the future.
            changed = min(unchanged_since, max(file.changed_at or now for file in files))
            if is_complete or now - changed >= self.settle:
                if into is None:
                    return _create_delivery([Path(file.path) for file in files], listing)
                if copies := self._call_with_retries(partial(self._copy_files, files, into)):
                    return _create_delivery(copies, listing)
            settle_deadline = settle_deadline or max(deadline, now + settle_timeout)
            if now > settle_deadline:
                raise SettleTimeoutError(
                    f"{display_path} is still being written after {now - started:.0f} s "
                    f"(settle={self.settle:g}s). Retry, or increase `wait`."
                )
            time.sleep(min(1, max(0.01, changed + self.settle - now)))

    def list_files(self) -> list[Entry]:
        """Return the export's files as they are now, without waiting for them to settle."""
        return self._call_with_retries(self._poll_files)[0].files

    def _call_with_retries[T](self, operation: Callable[[], T]) -> T:
        return call_with_retries(operation, redact_url(self.pattern), self.secrets)

    def _poll_files(self) -> tuple[Listing, bool]:
        """Return the export's files, and whether they are known to be complete."""
        markers = self._find_markers(self.marker) if self.marker else []
        if self.marker and not markers:
            return Listing([], []), False
        files, unexpected_directories = self.filesystem.list_files(self.pattern)
        files = [file for file in files if file.path not in {marker.path for marker in markers}]
        # A marker that is older than the files belongs to an earlier delivery.
        if not files or (markers and _get_latest_mtime(markers) < _get_latest_mtime(files)):
            return Listing([], []), False
        if markers:
            # `cp -pr` may copy the marker before the files, and keep every modification time.
            is_complete = _get_last_change(markers) >= _get_last_change(files)
        else:
            is_exact = [file.path for file in files] == [self.filesystem.locate(self.pattern)[1]]
            is_complete = self.filesystem.has_atomic_writes and is_exact
        if self.latest_only and not unexpected_directories:
            files = [max(files, key=lambda file: get_sort_key(file.path))]
        return Listing(files, unexpected_directories), is_complete

    def _find_markers(self, marker: str) -> list[Entry]:
        """Find `marker`: a bare name is inside a directory export, or else next to the export."""
        if "/" in marker:
            return self.filesystem.find(marker)
        prefix, wildcard, _ = self.pattern.partition("*")
        entries = [] if wildcard else self.filesystem.matches(*self.filesystem.locate(prefix))
        is_directory = any(entry.is_directory for entry in entries)
        if is_directory and (inside := self.filesystem.find(f"{prefix.rstrip('/')}/{marker}")):
            return inside
        return self.filesystem.find(prefix[: prefix.rfind("/") + 1] + marker)

    def _copy_files(self, files: list[Entry], into: Path) -> list[Path]:
        """Copy `files` to `into`. Return no paths if the export changed during the copy."""
        into.mkdir(parents=True, exist_ok=True)
        copies = [into / name for name in get_copy_names([file.path for file in files])]
        with ExitStack() as cleanup:
            for file, copy in zip(files, copies, strict=True):
                cleanup.callback(copy.unlink, missing_ok=True)
                self.filesystem.copy(file.path, copy)
            if self._poll_files()[0].files != files:
                return []
            for file, copy in zip(files, copies, strict=True):
                if file.size not in (None, size := copy.stat().st_size):
                    raise OSError(f"copied {size} bytes of {copy.name}, expected {file.size}")
            cleanup.pop_all()
        return copies


def _create_delivery(paths: list[Path], listing: Listing) -> Delivery:
    error = None
    names = [get_basename(path) for path in listing.unexpected_directories]
    if DELTA_LOG in names:
        error = (
            f"The export has the subdirectory `{DELTA_LOG}`, so it is a Delta table, whose files "
            "may include deleted rows. Export the table as plain Parquet files."
        )
    elif names:
        error = (
            f"The export has data files in the subdirectory `{names[0]}`, "
            "and only `key=value` subdirectories are read. Move it, or set a path with `*` "
            "that matches the files to read, such as DIRECTORY/*.csv or DIRECTORY/*/*.csv."
        )
    return Delivery(paths, tuple(file.signature for file in listing.files), error)


def _get_last_change(files: list[Entry]) -> float:
    return max(file.changed_at or 0 for file in files)


def _get_latest_mtime(files: list[Entry]) -> float:
    return max(file.modified or 0 for file in files)
