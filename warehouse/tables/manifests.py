"""The COMMIT_VISIBLEFROM.parquet files that name each commit's data files and view signatures.

A view reads the highest commit whose `visible_from` (in microseconds) is not after `now()`. DuckDB
fixes `now()` for a transaction, and a manifest is in place before its `visible_from`, so all scans
of a query select the same one.
"""

import logging
import time
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from nightgate.core.sql import escape_glob, literal
from nightgate.warehouse.ledger.data_files import DataFile
from nightgate.warehouse.paths import StorePaths
from nightgate.warehouse.tables.data_files import COMMIT_DIGITS
from nightgate.warehouse.tables.definitions import ViewSource
from nightgate.warehouse.tables.parquet_files import write_rows

logger = logging.getLogger(__name__)

MICROSECONDS_PER_SECOND = 1_000_000
VISIBILITY_DELAY_SECONDS = 0.05
MAX_VISIBILITY_DELAY_SECONDS = 1.0
MAX_CLOCK_LEAD_SECONDS = 5
"""A `visible_from` that is further ahead than this indicates a wrong clock, and is ignored."""
RETAINED_SECONDS = MAX_CLOCK_LEAD_SECONDS
MIN_RETAINED_COUNT = 3
FILE_PATTERN = "[0-9]*_[0-9]*.parquet"
COLUMNS = {
    "table_name": "text",
    "key": "text",
    "path": "text",
    "size_bytes": "integer",
    "row_count": "integer",
    "checksum": "text",
    "signature": "text",
    "error": "text",
}
"""A row is a data file or, if it has a `signature`, a view of the catalog."""


class Manifest(NamedTuple):
    commit_number: int
    visible_from: float
    path: Path


class ManifestLog:
    """Publishes and deletes manifests. The caller of those methods holds the project lock."""

    def __init__(self, paths: StorePaths) -> None:
        self._paths, self._delay_seconds = paths, VISIBILITY_DELAY_SECONDS

    def list_manifests(self) -> list[Manifest]:
        """Return the manifests, oldest first."""
        manifests = []
        for path in self._paths.manifests_directory.glob(FILE_PATTERN):
            number, _, microseconds = path.stem.partition("_")
            if number.isdecimal() and microseconds.isdecimal():
                visible_from = int(microseconds) / MICROSECONDS_PER_SECOND
                manifests.append(Manifest(int(number), visible_from, path))
        return sorted(manifests)

    def get_last_commit_number(self) -> int:
        return max((manifest.commit_number for manifest in self.list_manifests()), default=0)

    def publish_manifest(
        self, commit_number: int, files: Iterable[DataFile], views: Iterable[ViewSource]
    ) -> None:
        """Write the manifest of `commit_number`, and rename it into place."""
        directory = self._paths.manifests_directory
        directory.mkdir(exist_ok=True)
        temp_path = directory / "incomplete"
        file_rows = [(*file, None, None) for file in files]
        view_rows = [
            (view.name, *[None] * 5, view.compute_signature(), view.table.error) for view in views
        ]
        write_rows(temp_path, COLUMNS, [*file_rows, *view_rows])
        self._paths.fsync_paths(temp_path)
        obsolete = [old for old in self.list_manifests() if old.commit_number >= commit_number]
        # Only the rename follows the clock reading, so the delay need not cover any disk write.
        visible_from = time.time() + self._delay_seconds
        microseconds = int(visible_from * MICROSECONDS_PER_SECOND)
        temp_path.replace(f"{directory}/{commit_number:0{COMMIT_DIGITS}}_{microseconds}.parquet")
        if (lateness := time.time() - visible_from) > 0:
            self._delay_seconds = min(
                2 * (self._delay_seconds + lateness), MAX_VISIBILITY_DELAY_SECONDS
            )
            logger.warning(
                f"The manifest of commit {commit_number} was renamed {lateness:.3f} s late. A "
                "query that started in that interval may have read it and the previous commit."
            )
        # They remain if the ledger was restored from a backup, or the commit is published again.
        for manifest in obsolete:
            _wait_until(visible_from)
            manifest.path.unlink()
        self._paths.fsync_paths(directory, self._paths.home)

    def wait_until_visible(self) -> None:
        """Return when a new query reads the newest manifest."""
        for manifest in self.list_manifests()[-1:]:
            _wait_until(manifest.visible_from)

    def delete_old_manifests(self) -> None:
        """Delete the manifests that no query can select any longer."""
        for manifest, successor in pairwise(self.list_manifests()[: 1 - MIN_RETAINED_COUNT]):
            if abs(time.time() - successor.visible_from) > RETAINED_SECONDS:
                manifest.path.unlink()


def _wait_until(visible_from: float) -> None:
    while 0 <= (seconds := visible_from - time.time()) <= MAX_CLOCK_LEAD_SECONDS:
        time.sleep(seconds + 0.001)


def build_visible_path_select(directory: Path) -> str:
    """Return a SELECT of the path of the manifest in `directory` that is visible at `now()`."""
    lead = r"TRY_CAST(regexp_extract(file, '_(\d+)\.parquet$', 1) AS BIGINT) - epoch_us(now())"
    is_visible = f"{lead} NOT BETWEEN 1 AND {MAX_CLOCK_LEAD_SECONDS * MICROSECONDS_PER_SECOND}"
    pattern = literal(f"{escape_glob(directory)}/{FILE_PATTERN}")
    return f"SELECT coalesce(max(file) FILTER ({is_visible}), max(file)) FROM glob({pattern})"
