"""A table's directory of immutable KEY_COMMIT_CHECKSUM.parquet files.

A dataset's keys are its dates. The ledger records which files are current. The modification time
of any other file is the time at which it was superseded.
"""

import hashlib
import os
import re
import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

UNPARTITIONED_KEY = "_all"
COMMIT_DIGITS = 12
FILE_NAME_PATTERN = re.compile(rf"(.+)_(\d{{{COMMIT_DIGITS}}})_[0-9a-f]+\.parquet")
PLACEHOLDER_FILE = "!placeholder.parquet"
"""A file without rows that sorts first. DuckDB fails on an empty glob, and opens its first file."""
GRACE_SECONDS = 3600
"""How long a superseded file is kept for the queries that are still reading it."""
MAX_SUPERSEDED_VERSIONS = 3
SHORT_GRACE_SECONDS = 5
"""The grace period of a key's versions beyond `MAX_SUPERSEDED_VERSIONS`, which slow queries."""


class StoredFile(NamedTuple):
    key: str
    commit_number: int
    name: str


def build_file_name(key: str, commit_number: int, checksum: str) -> str:
    # Caches identify a file by its name, and a restored store can reuse a commit number.
    return f"{key}_{commit_number:0{COMMIT_DIGITS}}_{checksum[:8]}.parquet"


def compute_checksum(path: Path | str) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def iter_stored_files(directory: Path) -> Iterator[StoredFile]:
    """Yield the data files in `directory`, current or not."""
    # Strings, not Path objects: there are thousands.
    for name in os.listdir(directory) if directory.exists() else []:  # noqa: PTH208
        if match := FILE_NAME_PATTERN.fullmatch(name):
            yield StoredFile(match[1], int(match[2]), name)


def mark_superseded(path: Path, at_once: bool = False) -> None:
    """Start the grace period of `path` or, with `at_once`, end it."""
    with suppress(FileNotFoundError):
        os.utime(path, (0, 0) if at_once else None)


def delete_superseded_files(
    directory: Path, current_names: Collection[str], last_commit: int
) -> None:
    """Delete the files in `directory`, except `current_names`, whose grace period is over.

    Files after `last_commit` stay: they may be the only copy of rows that a restored ledger lacks.
    """
    versions = defaultdict(list)
    for file in sorted(iter_stored_files(directory), reverse=True):
        if file.name not in current_names and file.commit_number <= last_commit:
            versions[file.key].append(directory / file.name)
    for paths in versions.values():
        for index, path in enumerate(paths):
            grace = GRACE_SECONDS if index < MAX_SUPERSEDED_VERSIONS else SHORT_GRACE_SECONDS
            if time.time() - path.stat().st_mtime > grace:
                path.unlink()
