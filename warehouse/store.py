"""The entry point to everything under `home`."""

from __future__ import annotations

import os
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nightgate.core.errors import Fault
from nightgate.warehouse.commits import CommitManager
from nightgate.warehouse.ledger.data_files import DataFile, get_commit_number, list_data_files
from nightgate.warehouse.ledger.database import Ledger
from nightgate.warehouse.locks import StoreLocks
from nightgate.warehouse.paths import OWNER_ONLY_MODE as OWNER_ONLY_MODE
from nightgate.warehouse.paths import StorePaths
from nightgate.warehouse.tables.catalog import Catalog, open_warehouse
from nightgate.warehouse.tables.registry import TableRegistry
from nightgate.warehouse.tables.writer import TableWriter

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

type CommitHook = Callable[[Commit], None]


class ReadOnlyStoreError(Fault):
    """A command would change a store whose `home` it cannot write."""


class MigrationRequiredError(Fault):
    """The store has an earlier format, and the caller cannot upgrade it."""


class LedgerNotFoundError(Fault):
    """`home` has table files but no ledger."""


class Store(threading.local):
    """A facade over the paths, locks, ledger, table registry and commit protocol.

    It can be pickled and shared between threads: `threading.local` runs `__init__` once in each
    thread, so each has its own ledger connection.
    """

    def __init__(
        self,
        home: Path,
        ledger_path: Path | None,
        throwaway: bool = False,
        hooks: Sequence[CommitHook] = (),
        defer_visibility: bool = False,
    ) -> None:
        self._arguments = home, ledger_path, throwaway
        self.home, self.exists = home, ledger_path is not None
        self.is_read_only = self.exists and home.exists() and not os.access(home, os.W_OK)
        self.ledger = Ledger(ledger_path, durable=not throwaway, read_only=self.is_read_only)
        self._hooks, self._defer_visibility = hooks, defer_visibility
        self._open_commit: Commit | None = None
        self._paths = paths = StorePaths(home, durable=not throwaway)
        is_shared = self.exists and not throwaway and not self.is_read_only
        self._locks = locks = StoreLocks(paths, enabled=is_shared)
        self._registry = registry = TableRegistry(self.ledger)
        self._catalog = Catalog(paths, registry)
        self._commits = CommitManager(paths, locks, registry, None if throwaway else self._catalog)

        # The members of the components that other packages use.
        self.tables_directory, self.catalog_path = paths.tables_directory, paths.catalog_path
        self.quarantine_directory = paths.quarantine_directory
        self.key_index_directory = paths.key_index_directory
        self.get_evidence_directory = paths.get_evidence_directory
        self.fsync_paths = paths.fsync_paths
        self.lock, self.lock_dataset = locks.lock, self._commits.lock_dataset
        self.create_temp_directory = locks.create_temp_directory
        self.get_table, self.list_tables = registry.get_table, registry.list_tables
        self.wait_until_visible = self._catalog.manifests.wait_until_visible
        self.get_views = registry.get_views

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, self._arguments

    @classmethod
    def open(
        cls,
        home: Path,
        create: bool = True,
        throwaway: bool = False,
        hooks: Sequence[CommitHook] = (),
        defer_visibility: bool = False,
        migrate: Callable[[Store], None] | None = None,
    ) -> Store:
        """Open the store at `home` and recover from any crash.

        If there is none and `create` is false, return an empty store. A `throwaway` store has one
        user and no dashboard, so it skips locks, fsync and the catalog. `hooks` run at the
        end of every commit. With `defer_visibility`, a commit returns before dashboards see it,
        and the caller must call `wait_until_visible`. `migrate` upgrades an earlier format. Raise
        `LedgerNotFoundError`, `MigrationRequiredError` or `StoreFormatError` if the store cannot
        be read.
        """
        home = home.resolve()
        ledger_path = home / "ledger.sqlite"
        store = cls(home, ledger_path, throwaway, hooks, defer_visibility)
        if create:
            store._reject_read_only()
        if not ledger_path.exists():
            # A concurrent command creates the ledger before its first table.
            if any(home.glob("tables/**/[!!]*.parquet")) and not ledger_path.exists():
                raise LedgerNotFoundError(
                    f"{home} has tables but no ledger.sqlite. Restore it from a backup."
                )
            if not create:
                return cls.create_empty(home)
            store._create_ledger(ledger_path)
        if store.ledger.needs_migration():
            if store.is_read_only or not migrate:
                raise MigrationRequiredError(
                    f"{home} has an earlier store format. To upgrade it, run `nightgate status` "
                    "as a user who can write it, or on a writable copy."
                )
            with store.lock():
                migrate(store)
        if not store.is_read_only:
            store._commits.recover_store()
        return store

    @classmethod
    def create_empty(cls, home: Path) -> Store:
        """Return a store that has no loads or tables, without accessing `home`."""
        return cls(home, None)

    def create_ledger_snapshot(self, temp_directory: Path) -> Store:
        """Return this store with a copy of its ledger, for a reader on another machine."""
        snapshot_path = Path(tempfile.mkdtemp(dir=temp_directory)) / "ledger.sqlite"
        self.ledger.copy_to(snapshot_path)
        return Store(self.home, snapshot_path)

    @contextmanager
    def commit(self) -> Iterator[Commit]:
        """Yield a `Commit`. Its files and the block's ledger changes are applied atomically.

        A nested call joins the open commit.
        """
        if self._open_commit:
            yield self._open_commit
            return
        self._reject_read_only()
        create_commit = partial(Commit, self._paths, self._registry, store=self)
        with self._commits.begin_commit(create_commit) as commit:
            self._open_commit = commit
            try:
                yield commit
                for hook in self._hooks:
                    hook(commit)
            finally:
                self._open_commit = None
        if not self._defer_visibility:
            self.wait_until_visible()

    def rewrite_catalog(self) -> None:
        """Rewrite the manifest and warehouse.duckdb from the ledger."""
        with self.lock():
            self._commits.publish_commit(force=True)

    @contextmanager
    def open_warehouse(self) -> Iterator[DuckDBPyConnection]:
        """Yield a connection to the dashboard tables, even if a read-only `home` was moved."""
        self.wait_until_visible()
        with tempfile.TemporaryDirectory() as directory:
            path = self.catalog_path
            if self.is_read_only:
                path = self._catalog.build_temporary_file(Path(directory))
            with open_warehouse(path) as connection:
                yield connection

    def list_data_files(self, table: str | None = None) -> list[DataFile]:
        """Return the records of the current files of `table`, or of all tables if None."""
        return list_data_files(self.ledger, table)

    def get_data_files(self, table: str) -> dict[str, str]:
        """Return the path of the current file for each partition key of `table`, in key order."""
        return {file.key: f"{self.home}/{file.path}" for file in self.list_data_files(table)}

    def get_checksums(self, table: str) -> dict[str, str]:
        """Return the checksum of the current file for each partition key of `table`."""
        return {file.key: file.checksum for file in self.list_data_files(table)}

    def get_commit_number(self, table: str, key: str) -> int | None:
        """Return the last commit that wrote or removed partition `key` of `table`."""
        return get_commit_number(self.ledger, table, key)

    def list_dates_without_file(self, dataset: str) -> list[date]:
        """Return the dates of `dataset` that are live in the ledger but have no rows on disk."""
        loads, files = self.ledger.get_live_loads(dataset), self.get_data_files(dataset)
        return sorted(
            load.load_date
            for key, load in loads.items()
            if key not in files or not os.path.exists(files[key])  # noqa: PTH110
        )

    def delete_unused_files(self) -> None:
        """Delete old manifests, superseded table files and abandoned temporary directories."""
        self._commits.delete_superseded_files()
        self._locks.delete_abandoned_directories()

    def _reject_read_only(self) -> None:
        if self.is_read_only:
            raise ReadOnlyStoreError(f"{self.home} is read-only. Run as a user who can write it.")

    def _create_ledger(self, ledger_path: Path) -> None:
        new_directories = [path for path in self.tables_directory.parents if not path.exists()]
        self.tables_directory.mkdir(parents=True, exist_ok=True)
        with self.lock():
            if not ledger_path.exists():
                # The ledger quotes values from held loads; mkstemp makes it owner-only.
                directory = self._paths.create_private_directory("staging")
                descriptor, temp_path = tempfile.mkstemp(dir=directory)
                os.close(descriptor)
                Ledger(Path(temp_path)).create_schema()
                Path(temp_path).replace(ledger_path)
                self.fsync_paths(self.home, *(path.parent for path in new_directories))


@dataclass
class Commit(TableWriter):
    """An open commit of `store`."""

    store: Store
