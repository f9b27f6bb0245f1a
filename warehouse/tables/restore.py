"""Reconciling `tables/` with a ledger that was restored from an older backup."""

import logging
import shutil
import tempfile
from pathlib import Path

from nightgate.core.errors import Fault
from nightgate.warehouse.ledger.data_files import list_data_files
from nightgate.warehouse.ledger.database import LAST_COMMIT_KEY, Ledger
from nightgate.warehouse.paths import ROWS_FILE, StorePaths
from nightgate.warehouse.tables import data_files

RESTORED_KEY = "restored"
"""A ledger setting that is true until the system tables have been rewritten after a restore."""


class IncompleteRestoreError(Fault):
    """A restored ledger names a live load whose rows are no longer in the store."""


def list_commit_files(paths: StorePaths) -> list[tuple[int, str]]:
    """Return the commit number and the path of every data file, current or not."""
    return [
        (file.commit_number, f"{directory}/{file.name}")
        for directory in map(paths.get_data_directory, paths.list_table_names())
        for file in data_files.iter_stored_files(directory)
    ]


def find_orphans(paths: StorePaths, ledger: Ledger) -> list[Path]:
    """Return the data files of commits that are newer than the last one in `ledger`."""
    files, last_commit = list_commit_files(paths), ledger.get_setting(LAST_COMMIT_KEY, 0)
    return [Path(file) for number, file in files if number > last_commit]


def rollback_tables(paths: StorePaths, ledger: Ledger) -> None:
    """Move any orphans to `orphaned/`, and restore the datasets' files that they superseded.

    Every step is idempotent, so the next command completes an interrupted rollback.
    """
    if not (orphans := find_orphans(paths, ledger)):
        return
    # Resolve every source first, so that a refusal changes nothing.
    sources = _find_archived_files(paths, ledger)
    directory = paths.create_private_directory("orphaned")
    for destination, source in sources.items():
        shutil.copyfile(source, directory / "incomplete")
        paths.fsync_paths(directory / "incomplete")
        (directory / "incomplete").replace(destination)
    ledger.set_setting(RESTORED_KEY, True)
    prefix = f"after-{ledger.get_setting(LAST_COMMIT_KEY, 0)}-"
    output_directory = Path(tempfile.mkdtemp(prefix=prefix, dir=directory))
    targets = [output_directory / path.parent.parent.name / path.name for path in orphans]
    for path, target in zip(orphans, targets, strict=True):
        target.parent.mkdir(exist_ok=True)
        path.replace(target)
    paths.fsync_parents(*targets, *orphans)
    logging.getLogger(__name__).warning(
        f"ledger.sqlite is older than the tables. Moved {len(orphans)} newer files to "
        f"{output_directory}. Run the dates after the backup again."
    )


def _find_archived_files(paths: StorePaths, ledger: Ledger) -> dict[Path, Path]:
    """Map each missing file of a live load to its copy in quarantine."""
    sources = {}
    for dataset in ledger.list_datasets():
        loads = ledger.get_live_loads(dataset)
        for file in list_data_files(ledger, dataset):
            if file.key in loads and not (paths.home / file.path).exists():
                source = paths.get_evidence_directory(loads[file.key]) / ROWS_FILE
                if not source.exists() or data_files.compute_checksum(source) != file.checksum:
                    raise IncompleteRestoreError(
                        f"ledger.sqlite is older than {paths.tables_directory}, which no longer "
                        f"has its version of {dataset} {file.key}. Restore tables/ from the same "
                        "backup as the ledger. Nothing was changed."
                    )
                sources[paths.home / file.path] = source
    return sources
