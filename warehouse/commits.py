"""The commit protocol, which changes the ledger and the files atomically, and crash recovery.

A commit creates pending/NUMBER, writes its evidence there and its data files under tables/, and
commits the ledger with that number. It then moves the evidence and publishes the manifest.
Recovery completes a pending commit if the ledger has its number, and otherwise deletes its files.
"""

import logging
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from nightgate.warehouse.ledger.data_files import list_data_files
from nightgate.warehouse.ledger.database import LAST_COMMIT_KEY
from nightgate.warehouse.locks import StoreLocks
from nightgate.warehouse.paths import StorePaths
from nightgate.warehouse.tables import data_files, restore
from nightgate.warehouse.tables.catalog import Catalog
from nightgate.warehouse.tables.registry import TableRegistry
from nightgate.warehouse.tables.writer import TableWriter

logger = logging.getLogger(__name__)

SWEEP_INTERVAL = 25


class CommitManager:
    """Commits and recovers. `catalog` is None for a store that has no dashboard."""

    def __init__(
        self, paths: StorePaths, locks: StoreLocks, registry: TableRegistry, catalog: Catalog | None
    ) -> None:
        self._paths, self._locks, self._registry, self._catalog = paths, locks, registry, catalog
        self._ledger = registry.ledger
        self._is_committing = False

    @contextmanager
    def begin_commit[W: TableWriter](self, create_writer: Callable[[int], W]) -> Iterator[W]:
        """Yield `create_writer(commit_number)`, inside the project lock and a transaction."""
        with self._locks.lock():
            self._resolve_pending()
            writer = create_writer(self._get_last_commit_number() + 1)
            directory = self._paths.create_private_directory("pending") / str(writer.number)
            directory.mkdir()
            self._paths.fsync_parents(directory)
            self._is_committing = True
            try:
                with self._ledger.begin_transaction():
                    yield writer
                    self._ledger.set_setting(LAST_COMMIT_KEY, writer.number)
                    self._end_grace_periods(writer.purged_tables)
                    written = [*directory.rglob("*"), *writer.new_files]
                    self._paths.fsync_paths(*written)
                    self._paths.fsync_parents(*written)
                logger.debug("Recorded commit %d in the ledger", writer.number)
            finally:
                self._is_committing = False
                # `delete_superseded_files` follows each run, but a backfill has many commits.
                is_sweep_due = writer.number % SWEEP_INTERVAL == 0
                self._resolve_pending(None if is_sweep_due else writer.purged_tables)

    def list_pending(self) -> list[Path]:
        """Return the directories of commits that are neither completed nor rolled back yet."""
        return list(self._paths.pending_directory.glob("[0-9]*"))

    def recover_store(self) -> None:
        """Repair the effects of a crash, a restored ledger or a moved `home`."""
        if (
            self.list_pending()
            or restore.find_orphans(self._paths, self._ledger)
            or (self._catalog and self._catalog.is_outdated(self._get_last_commit_number()))
        ):
            with self._locks.lock():
                self._resolve_pending()
                restore.rollback_tables(self._paths, self._ledger)
                self.publish_commit()

    def publish_commit(self, force: bool = False) -> None:
        """Make the manifest and the catalog match the ledger. With `force`, rewrite both."""
        if self._catalog:
            self._catalog.publish_commit(self._get_last_commit_number(), force)

    @contextmanager
    def lock_dataset(self, dataset: str) -> Iterator[None]:
        """Lock `dataset`, and complete any commit that the lock's previous holder left pending."""
        with self._locks.lock(f"dataset.{dataset}"):
            if self._locks.is_enabled and not self._is_committing and self.list_pending():
                with self._locks.lock():
                    self._resolve_pending()
            yield

    def delete_superseded_files(self) -> None:
        """Delete the manifests and data files whose grace period is over."""
        with self._locks.lock():
            self._resolve_pending()
            self._sweep_tables(self._paths.list_table_names())

    def _sweep_tables(self, tables: Collection[str]) -> None:
        if tables and self._catalog:
            self._catalog.manifests.wait_until_visible()
            self._catalog.manifests.delete_old_manifests()
        for table in tables:
            data_files.delete_superseded_files(
                self._paths.get_data_directory(table),
                self._get_current_names(table),
                self._get_last_commit_number(),
            )

    def _get_last_commit_number(self) -> int:
        return int(self._ledger.get_setting(LAST_COMMIT_KEY, 0))

    def _get_current_names(self, table: str) -> set[str]:
        return {file.path.rpartition("/")[2] for file in list_data_files(self._ledger, table)}

    def _end_grace_periods(self, tables: Iterable[str]) -> None:
        for table in tables:
            directory, current = (
                self._paths.get_data_directory(table),
                self._get_current_names(table),
            )
            for file in data_files.iter_stored_files(directory):
                if file.name not in current:
                    data_files.mark_superseded(directory / file.name, at_once=True)

    def _resolve_pending(self, swept_tables: Collection[str] | None = None) -> None:
        """Complete or roll back each pending commit. `swept_tables` defaults to all tables."""
        for directory in self.list_pending():
            if (number := int(directory.name)) <= self._get_last_commit_number():
                self._move_evidence(directory)
                self.publish_commit()
                self._sweep_tables(
                    self._paths.list_table_names() if swept_tables is None else swept_tables
                )
            else:
                logger.debug("Rolling back commit %d", number)
                for path_number, path in restore.list_commit_files(self._paths):
                    if path_number == number:
                        Path(path).unlink()
            shutil.rmtree(directory)

    def _move_evidence(self, directory: Path) -> None:
        home = self._paths.home
        self._paths.create_private_directory("quarantine")
        files = [path.relative_to(directory) for path in directory.rglob("*") if path.is_file()]
        for file in files:
            (home / file).parent.mkdir(parents=True, exist_ok=True)
            (directory / file).replace(home / file)
        self._paths.fsync_parents(*(home / file for file in files))
