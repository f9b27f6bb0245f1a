"""The layout of the store under `home`, and flushing its files to disk."""

import os
import shutil
from pathlib import Path

from nightgate.core.records import Load

OWNER_ONLY_MODE = 0o700
ROWS_FILE = "rows.parquet"


def link_or_copy(source: Path, target: Path) -> None:
    """Hard-link the immutable file `source`, or copy it if the file system refuses."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        target.hardlink_to(source)
    except OSError:
        shutil.copyfile(source, target)


class StorePaths:
    """The paths of a store. If `durable` is false, the fsync methods do nothing."""

    def __init__(self, home: Path, durable: bool) -> None:
        self.home, self._durable = home, durable
        self.tables_directory = home / "tables"
        self.manifests_directory = home / "manifests"
        self.quarantine_directory = home / "quarantine"
        self.key_index_directory = home / "keys"
        self.pending_directory = home / "pending"
        self.catalog_path = home / "warehouse.duckdb"

    def get_data_directory(self, table: str) -> Path:
        # A subdirectory, because a view of store format 1 reads every file directly in its parent.
        return self.tables_directory / table / "data"

    def list_table_names(self) -> list[str]:
        """Return the names of the tables that have a directory."""
        return [path.name for path in self.tables_directory.glob("*/")]

    def get_evidence_directory(self, load: Load) -> Path:
        """Return the directory for the export, the results and the archived rows of `load`."""
        return self.quarantine_directory / load.dataset / str(load.load_date) / load.version

    def create_private_directory(self, name: str) -> Path:
        """Return `home`/`name`. If it is absent, create it with access for its owner only."""
        (self.home / name).mkdir(OWNER_ONLY_MODE, exist_ok=True)
        return self.home / name

    def fsync_parents(self, *paths: Path) -> None:
        """Fsync every directory from each path's parent up to `home`, since any may be new."""
        parents = {parent for path in paths for parent in path.parents}
        self.fsync_paths(*(parent for parent in parents if parent.is_relative_to(self.home)))

    def fsync_paths(self, *paths: Path) -> None:
        """Fsync the files and directories in `paths` that exist."""
        for path in paths:
            if self._durable and path.exists():
                descriptor = os.open(path, os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)
