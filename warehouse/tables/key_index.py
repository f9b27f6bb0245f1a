"""An index of key hashes that finds the files of a table that may contain given keys.

It only narrows the exact search, so it can be deleted at any time. It consists of sorted runs. An
entry has the prefix of a key's hash in its high bits, and its file's index in `FILE_INDEX_MASK`.
"""

import json
import os
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from nightgate.ingest.conversion import arrays

Hashes = NDArray[np.uint64]
FILE_INDEX_MASK = np.uint64(0xFFF)
MAX_RUN_ENTRIES = 1 << 25


@dataclass(frozen=True, eq=False)
class SortedRun:
    entries: Hashes
    files: list[str]
    path: Path | None = None

    def find_files(self, prefixes: Hashes) -> set[str]:
        starts = np.searchsorted(self.entries, prefixes)
        is_match = (self.entries.take(starts, mode="clip") & ~FILE_INDEX_MASK) == prefixes
        has_match = np.zeros(int(FILE_INDEX_MASK) + 1, bool)
        starts, prefixes = starts[is_match], prefixes[is_match]
        # Several files may contain a prefix; their entries are adjacent.
        while len(starts):
            has_match[self.entries[starts] & FILE_INDEX_MASK] = True
            starts = np.searchsorted(self.entries, self.entries[starts], side="right")
            has_next = starts < len(self.entries)
            has_next[has_next] = (self.entries[starts[has_next]] & ~FILE_INDEX_MASK) == prefixes[
                has_next
            ]
            starts, prefixes = starts[has_next], prefixes[has_next]
        return {self.files[index] for index in np.flatnonzero(has_match)}


class KeyIndex:
    def __init__(self, directory: Path, fsync: Callable[[Path], None]) -> None:
        """Open the index. `directory`'s name identifies the hash function; siblings are deleted."""
        self._directory, self._fsync = directory, fsync
        self._runs = list(filter(None, map(_read_run, directory.glob("*.arrow"))))

    def _get_indexed_files(self) -> set[str]:
        return {name for run in self._runs for name in run.files}

    def add(self, files: Iterable[str], compute_hashes: Callable[[str], Hashes]) -> None:
        """Index those of `files` that are not indexed yet."""
        indexed = self._get_indexed_files()
        for name in (name for name in files if name not in indexed):
            run, merged = SortedRun(compute_hashes(name) & ~FILE_INDEX_MASK, [name]), []
            while older := next((other for other in self._runs if _should_merge(other, run)), None):
                self._runs.remove(older)
                merged.append(older)
                entries = [older.entries, run.entries + np.uint64(len(older.files))]
                run = SortedRun(np.concatenate(entries), older.files + run.files)
            run.entries.sort()
            self._runs.append(self._write_run(run))
            for old in merged:
                if old.path:
                    old.path.unlink(missing_ok=True)

    def find_candidate_files(self, files: Iterable[str], hashes: Callable[[], Hashes]) -> set[str]:
        """Return the `files` that may contain one of `hashes`, including any not indexed."""
        names, runs = set(files), [run for run in self._runs if len(run.entries)]
        prefixes = np.sort(hashes() & ~FILE_INDEX_MASK) if runs else np.empty(0, np.uint64)
        return (names - self._get_indexed_files()).union(
            *(run.find_files(prefixes) & names for run in runs)
        )

    def _write_run(self, run: SortedRun) -> SortedRun:
        if not self._directory.exists():
            shutil.rmtree(self._directory.parent, ignore_errors=True)
            self._directory.mkdir(parents=True)
        column = arrays.from_numpy(run.entries, pa.uint64())
        metadata = {"files": json.dumps(run.files)}
        batch = pa.RecordBatch.from_arrays([column], ["entry"], metadata=metadata)
        temp_path, path = (
            self._directory / "unfinished",
            self._directory / f"{os.urandom(8).hex()}.arrow",
        )
        with temp_path.open("wb") as file, pa.ipc.new_file(file, batch.schema) as writer:
            writer.write_batch(batch)
        # After a power failure, a partially written run would cause false negatives.
        self._fsync(temp_path)
        return _read_run(temp_path.replace(path)) or run


def _should_merge(older: SortedRun, newer: SortedRun) -> bool:
    """Return whether to merge. Merging similar sizes bounds the run count and the rewrites."""
    return (
        len(older.files) <= len(newer.files)
        and len(older.entries) + len(newer.entries) <= MAX_RUN_ENTRIES
        and len(older.files) + len(newer.files) <= int(FILE_INDEX_MASK)
    )


def _read_run(path: Path) -> SortedRun | None:
    with suppress(OSError, pa.ArrowException):
        batch = pa.ipc.open_file(pa.memory_map(str(path))).get_batch(0)
        files = json.loads(batch.schema.metadata[b"files"])
        return SortedRun(arrays.to_numpy(batch[0], np.uint64), files, path)
    return None
