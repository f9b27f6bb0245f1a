"""Copy one commit of the store to a directory that opens as a `home`."""

import shutil
from pathlib import Path

from nightgate.config.project import Project
from nightgate.core.errors import UsageError, translate_io_errors
from nightgate.pipeline import maintenance
from nightgate.quarantine.integrity import verify_store
from nightgate.warehouse.ledger.database import Ledger
from nightgate.warehouse.paths import OWNER_ONLY_MODE, StorePaths, link_or_copy
from nightgate.warehouse.store import Store

LEDGER_FILE = "ledger.sqlite"


class BackupTargetError(UsageError):
    """There is no store, or the output directory is not empty or is inside `home`."""


def create_backup(project: Project, output_directory: Path) -> list[str]:
    """Copy the store to `output_directory`. Return a message per error in the copy."""
    store = maintenance.read_store(project, preview_renames=False)
    output_directory = output_directory.resolve()
    with translate_io_errors():
        _validate_target(store, output_directory)
        # The mode of `home` may be what keeps other users from reading the tables.
        mode = store.home.stat().st_mode | OWNER_ONLY_MODE
        output_directory.mkdir(mode, parents=True, exist_ok=True)
        paths = StorePaths(output_directory, durable=True)
        paths.tables_directory.mkdir()
        paths.create_private_directory("quarantine")
        ledger_path = paths.create_private_directory("pending") / LEDGER_FILE
        ledger_path.touch(0o600)
        if store.is_read_only:
            store.ledger.copy_to(ledger_path)
            _copy_files(store.home, _list_files(store), paths)
        else:
            with store.create_temp_directory() as snapshot_directory:
                files = _create_snapshot(store, snapshot_directory, ledger_path)
                _copy_files(snapshot_directory, files, paths)
        Ledger(ledger_path).enable_write_ahead_log()
        # The ledger goes last, so that an interrupted backup does not open.
        paths.fsync_paths(ledger_path)
        ledger_path.replace(output_directory / LEDGER_FILE)
        paths.fsync_paths(output_directory, output_directory.parent)
        return list(verify_store(Store.open(output_directory)))


def _validate_target(store: Store, directory: Path) -> None:
    if not store.exists:
        raise BackupTargetError(f"{store.home} has no store to back up. Check `home`.")
    if directory.is_relative_to(store.home):
        raise BackupTargetError(f"{directory} is inside {store.home}. Give a directory outside it.")
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise BackupTargetError(f"{directory} already exists. Give a new or empty directory.")


def _create_snapshot(store: Store, directory: Path, ledger_path: Path) -> list[Path]:
    """Copy the ledger and link its files into `directory`, so that commits wait only briefly."""
    with store.lock():
        # Opening completes a commit that a killed process left pending.
        Store.open(store.home)
        store.ledger.copy_to(ledger_path)
        files = _list_files(store)
        for file in files:
            link_or_copy(store.home / file, directory / file)
    return files


def _list_files(store: Store) -> list[Path]:
    """Return the existing data files and evidence, relative to `home`."""
    data_files = [store.home / file.path for file in store.list_data_files()]
    paths = [*data_files, *store.quarantine_directory.rglob("*")]
    return [path.relative_to(store.home) for path in paths if path.is_file()]


def _copy_files(source_directory: Path, files: list[Path], paths: StorePaths) -> None:
    targets = [paths.home / file for file in files]
    for file, target in zip(files, targets, strict=True):
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source_directory / file, target)
    paths.fsync_paths(*targets)
    paths.fsync_parents(*targets)
