"""File listing and copying, for the local filesystem and for fsspec URLs."""

import hashlib
import os
import re
import shutil
import stat
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from nightgate.core.errors import UsageError, build_missing_extra_error
from nightgate.ingest.sources.patterns import compile_matcher, is_url

HTTP_NOT_FOUND = 404

# A leading `*` skips names with these prefixes: checksums, markers and spreadsheet lock files.
HIDDEN_PREFIXES = (".", "_", "~$")
PARTITION_NAME = re.compile(r"[^.=][^=]*=.*", re.DOTALL)
DELTA_LOG = "_delta_log"
NON_DATA_PATH = re.compile(r"(?i).*(\.(log|md|crc|md5|sha\d+)|/readme(\.txt)?)")


class UnsupportedSchemeError(UsageError):
    """No driver is available for a URL's scheme."""


class Entry(NamedTuple):
    path: str
    is_directory: bool
    size: int | None
    modified: float | None
    version: object = None
    status_changed: float | None = None
    """The ctime, which a copy cannot backdate as `cp -p` does with `modified`."""

    @property
    def changed_at(self) -> float | None:
        return max(filter(None, (self.modified, self.status_changed)), default=None)

    @property
    def signature(self) -> str:
        """A hash that changes when the file is written or replaced."""
        metadata = (get_basename(self.path), self.size, self.modified, self.version)
        return hashlib.sha256(repr(metadata).encode()).hexdigest()[:16]


class Listing(NamedTuple):
    files: list[Entry]
    unexpected_directories: list[str]
    """Subdirectories that have data files and are not named `key=value`."""


class FileSystem(ABC):
    has_atomic_writes = False
    """Whether a file becomes visible only after it is completely written."""

    @abstractmethod
    def locate(self, pattern: str) -> tuple[str, str]:
        """Split `pattern` into a literal directory and the pattern below it."""

    @abstractmethod
    def get_entry(self, path: str) -> Entry: ...

    @abstractmethod
    def list_names(self, directory: str) -> list[str]: ...

    @abstractmethod
    def copy(self, path: str, target: Path) -> None: ...

    def find(self, pattern: str) -> list[Entry]:
        return self.list_files(pattern).files

    def list_files(self, pattern: str) -> Listing:
        """Return the sorted files that match `pattern`, expanding directories recursively."""
        listing = Listing([], [])
        # A final `/*` lists a directory, so treat the directories it matches as subdirectories.
        for entry in self.matches(*self.locate(pattern)):
            self._add_entry(listing, entry, is_child=pattern.endswith("/*"))
        return Listing(sorted(listing.files), sorted(listing.unexpected_directories))

    def _add_entry(self, listing: Listing, entry: Entry, is_child: bool) -> None:
        if not entry.is_directory:
            listing.files.append(entry)
            return
        path, children = entry.path.rstrip("/"), Listing([], [])
        for child in self.matches(path + "/", "*"):
            self._add_entry(children, child, is_child=True)
        if not is_child and self.matches(path + "/", DELTA_LOG):
            children.unexpected_directories.append(f"{path}/{DELTA_LOG}")
        if not is_child or PARTITION_NAME.fullmatch(get_basename(path)):
            listing.files.extend(children.files)
            listing.unexpected_directories.extend(children.unexpected_directories)
        elif files := [file for file in children.files if not NON_DATA_PATH.fullmatch(file.path)]:
            listing.files.extend(files)
            listing.unexpected_directories.append(path)

    def matches(self, directory: str, pattern: str) -> list[Entry]:
        result: list[Entry] = []
        # Propagate other errors, so that an I/O failure is not reported as a missing export.
        with suppress(FileNotFoundError, NotADirectoryError):
            if "*" not in pattern:
                return [self.get_entry(directory + pattern)]
            start = pattern.rfind("/", 0, pattern.index("*")) + 1
            directory += pattern[:start]
            segment, slash, rest = pattern[start:].partition("/")
            for name in filter(compile_matcher(segment).fullmatch, self.list_names(directory)):
                is_hidden = name.startswith(HIDDEN_PREFIXES) and not PARTITION_NAME.fullmatch(name)
                if not (segment.startswith("*") and is_hidden):
                    result += self.matches(directory + name + slash, rest)
        return result


def get_basename(path: str) -> str:
    return path.rpartition("/")[2]


class LocalFileSystem(FileSystem):
    def __init__(self, base: Path) -> None:
        self.base = base

    def locate(self, pattern: str) -> tuple[str, str]:
        if pattern.startswith("~/"):
            return f"{Path.home()}/", pattern[2:]
        return ("" if Path(pattern).is_absolute() else f"{self.base}/"), pattern

    def get_entry(self, path: str) -> Entry:
        result = Path(path).stat()
        version = (result.st_ino, result.st_ctime_ns)
        is_directory = stat.S_ISDIR(result.st_mode)
        return Entry(path, is_directory, result.st_size, result.st_mtime, version, result.st_ctime)

    def list_names(self, directory: str) -> list[str]:
        return os.listdir(directory)  # noqa: PTH208

    def copy(self, path: str, target: Path) -> None:
        shutil.copyfile(path, target)


class RemoteFileSystem(FileSystem):
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        import fsspec

        scheme = url.partition("://")[0]
        if scheme not in fsspec.available_protocols():
            raise UnsupportedSchemeError(f"Unknown URL scheme `{scheme}://`. Use s3:// or a path.")
        self.has_atomic_writes = scheme in ("s3", "s3a", "gs", "gcs")
        try:
            self.driver = fsspec.url_to_fs(url, use_listings_cache=False, **options)[0]
        except ImportError as error:
            if scheme.startswith("s3"):
                raise build_missing_extra_error("Reading S3", "s3") from None
            raise UnsupportedSchemeError(f"Reading {scheme}:// needs a driver. {error}") from error

    def locate(self, pattern: str) -> tuple[str, str]:
        return "", self.driver._strip_protocol(pattern)

    def get_entry(self, path: str) -> Entry:
        try:
            result = self.driver.info(path)
        except FileNotFoundError as error:
            # fsspec's HTTP driver wraps every failure in FileNotFoundError.
            cause, is_http = error.__cause__, path.startswith(("http://", "https://"))
            if is_http and cause and getattr(cause, "status", 0) != HTTP_NOT_FOUND:
                raise cause from None
            raise
        timestamp = result.get("LastModified") or result.get("last_modified") or result.get("mtime")
        modified = timestamp.timestamp() if isinstance(timestamp, datetime) else timestamp
        is_directory = result["type"] == "directory"
        return Entry(path, is_directory, result.get("size"), modified, result.get("ETag"))

    def list_names(self, directory: str) -> list[str]:
        paths = {path.rstrip("/") for path in self.driver.ls(directory, detail=False)}
        return [get_basename(path) for path in paths - {directory.rstrip("/")}]

    def copy(self, path: str, target: Path) -> None:
        self.driver.get_file(path, str(target))


def create_filesystem(pattern: str, options: Mapping[str, Any], base: Path) -> FileSystem:
    return RemoteFileSystem(pattern, options) if is_url(pattern) else LocalFileSystem(base)
