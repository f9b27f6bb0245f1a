"""Migrate a store from format 1, in which the newest `KEY_COMMIT.parquet` of each key is current.

The ledger records which of three steps is next, and each can be repeated after a crash:

1. Complete any pending commit and upgrade the ledger, which locks out the previous release.
2. Add the current files to the tables in one commit. The old files are unchanged.
3. Make the old views fail, and delete the old files.
"""

import logging
import re
import shutil
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from nightgate.core.schema import LOAD_DATE
from nightgate.warehouse.ledger.database import (
    LAST_COMMIT_KEY,
    MIGRATION_KEY,
    ROWS_CHECKSUM_KEY,
    read_sql_file,
)
from nightgate.warehouse.ledger.migrations.check_results import add_metric_sql
from nightgate.warehouse.paths import ROWS_FILE, StorePaths, link_or_copy
from nightgate.warehouse.store import Store
from nightgate.warehouse.tables.data_files import (
    UNPARTITIONED_KEY,
    compute_checksum,
    iter_stored_files,
)
from nightgate.warehouse.tables.definitions import SYSTEM_PREFIX
from nightgate.warehouse.tables.parquet_files import count_rows, read_rows
from nightgate.warehouse.tables.restore import RESTORED_KEY, IncompleteRestoreError

logger = logging.getLogger(__name__)

FILE_NAME_PATTERN = re.compile(r"(.+)_(\d{12})(\.empty)?\.parquet")
# A format 1 view opens every tables/NAME/*.parquet, and DuckDB's error names the invalid one.
MARKER_FILE = "store-upgraded.close-all-connections-and-reconnect.parquet"
IMPORT_STEP, CLEANUP_STEP = "import", "cleanup"
# A running process of the previous release checks the format only when it connects. Renaming
# `settings` makes its next commit fail.
UPGRADE_SQL = f"""
    ALTER TABLE settings RENAME TO store_settings;
    DELETE FROM store_settings WHERE key = 'shown_event'
        OR key GLOB 'materialized:*' OR key GLOB 'inputs:*' OR key GLOB 'written:*';
    INSERT INTO store_settings VALUES ('{MIGRATION_KEY}', '"{IMPORT_STEP}"');
"""


class OldFile(NamedTuple):
    commit_number: int
    path: Path
    is_empty: bool


def migrate_store(store: Store) -> None:
    """Run the remaining steps. The caller holds the project lock."""
    ledger, paths = store.ledger, StorePaths(store.home, durable=True)
    if ledger.get_format() == 1:
        query = "SELECT coalesce(max(value), 0) FROM settings WHERE key = ?"
        [(last_commit,)] = ledger.execute(query, LAST_COMMIT_KEY)
        _resolve_pending_commits(paths, int(last_commit))
        _reject_incomplete_restore(store, paths, int(last_commit))
        ledger.change_schema(UPGRADE_SQL + read_sql_file("data_files.sql"), store_format=2)
    if ledger.get_setting(MIGRATION_KEY) == IMPORT_STEP:
        _import_files(store, paths)
    if ledger.get_setting(MIGRATION_KEY) == CLEANUP_STEP:
        store.rewrite_catalog()
        _delete_old_files(paths)
        ledger.set_setting(MIGRATION_KEY, None)
        logger.warning(
            f"Upgraded {store.home} to store format 2. Dashboards must close all their "
            "connections to warehouse.duckdb, and reconnect."
        )


def _resolve_pending_commits(paths: StorePaths, last_commit: int) -> None:
    for directory in list(paths.pending_directory.glob("[0-9]*")):
        if int(directory.name) <= last_commit:
            paths.create_private_directory("quarantine")
            files = [path.relative_to(directory) for path in directory.rglob("*") if path.is_file()]
            # Dated files go last, so that open views first see the references that they join.
            for file in sorted(files, key=lambda file: (file.name[0] in "123456789", file)):
                (paths.home / file).parent.mkdir(parents=True, exist_ok=True)
                (directory / file).replace(paths.home / file)
            paths.fsync_parents(*(paths.home / file for file in files))
        shutil.rmtree(directory)


def _list_files_by_key(directory: Path) -> dict[str, list[OldFile]]:
    """Return the format 1 files in `directory`, oldest first."""
    files = defaultdict(list)
    for path in sorted(directory.glob("*.parquet")):
        if match := FILE_NAME_PATTERN.fullmatch(path.name):
            files[match[1]].append(OldFile(int(match[2]), path, bool(match[3])))
    return files


def _reject_incomplete_restore(store: Store, paths: StorePaths, last_commit: int) -> None:
    """Raise if a commit that is newer than the ledger deleted the only copy of a live load."""
    for dataset in store.ledger.list_datasets():
        files = _list_files_by_key(store.tables_directory / dataset)
        # An earlier migration has moved these files, and a second one would delete them.
        is_migrated = any(iter_stored_files(paths.get_data_directory(dataset)))
        for key, load in store.ledger.get_live_loads(dataset).items():
            is_overwritten = (
                files[key][0].commit_number > last_commit if files[key] else is_migrated
            )
            is_archived = files[key] and (store.get_evidence_directory(load) / ROWS_FILE).exists()
            if is_overwritten and not is_archived:
                raise IncompleteRestoreError(
                    f"ledger.sqlite is older than {store.tables_directory}, which no longer has "
                    f"its version of {dataset} {key}. Restore tables/ from the same backup as "
                    "the ledger. Nothing was changed."
                )


def _import_files(store: Store, paths: StorePaths) -> None:
    ledger, last_commit = store.ledger, store.ledger.get_setting(LAST_COMMIT_KEY, 0)
    with store.create_temp_directory() as temp_directory, store.commit() as commit:
        imported = set()
        for table in store.list_tables():
            is_dataset = LOAD_DATE in table.columns
            for key, source in _find_sources(store, table.name, is_dataset, last_commit).items():
                link_or_copy(source, temp_directory / ROWS_FILE)
                commit.put(table.name, key, temp_directory / ROWS_FILE)
                imported.add(source)
        _preserve_rejected_files(store, paths, last_commit, imported)
        _add_project_record(store)
        _add_archive_checksums(store)
        add_metric_sql(ledger, list(store.get_views()))
        ledger.set_setting(RESTORED_KEY, True)
        ledger.set_setting(MIGRATION_KEY, CLEANUP_STEP)


def _find_sources(store: Store, table: str, is_dataset: bool, last_commit: int) -> dict[str, Path]:
    """Return the intact file of each key. Format 1 has no checksums, so each file is decoded.

    A live load that is left out is reported as missing, and `verify --repair` can rebuild it.
    """
    sources, loads = {}, store.ledger.get_live_loads(table)
    for key, files in _list_files_by_key(store.tables_directory / table).items():
        committed = [file for file in files if file.commit_number <= last_commit]
        file = committed[-1] if committed else files[0]
        if not is_dataset:
            if not file.is_empty and count_rows(file.path) is not None:
                sources[key] = file.path
        elif load := loads.get(key):
            path = file.path if committed else store.get_evidence_directory(load) / ROWS_FILE
            if count_rows(path) == load.row_count:
                sources[key] = path
    return sources


def _preserve_rejected_files(
    store: Store, paths: StorePaths, last_commit: int, imported: set[Path]
) -> None:
    """Copy to `orphaned/` the files that are damaged, or that the ledger does not have."""
    rejected = [
        file.path
        for table in paths.list_table_names()
        if not table.startswith(SYSTEM_PREFIX)
        for files in _list_files_by_key(store.tables_directory / table).values()
        for file in files
        if (file == files[-1] or file.commit_number > last_commit)
        and not (file.is_empty or file.path in imported)
    ]
    if not rejected:
        return
    parent = paths.create_private_directory("orphaned")
    directory = Path(tempfile.mkdtemp(prefix="format-1-", dir=parent))
    targets = [directory / path.relative_to(store.tables_directory) for path in rejected]
    for path, target in zip(rejected, targets, strict=True):
        link_or_copy(path, target)
    paths.fsync_paths(*targets)
    paths.fsync_parents(*targets)
    logger.warning(
        f"{directory} has the table files that are damaged or not in the ledger. "
        "Run `nightgate verify`."
    )


def _add_archive_checksums(store: Store) -> None:
    for dataset in store.ledger.list_datasets():
        for load in store.ledger.list_loads(dataset):
            path = store.get_evidence_directory(load) / ROWS_FILE
            if path.exists() and count_rows(path) is not None:
                store.ledger.put_metadata({(load.id, ROWS_CHECKSUM_KEY): compute_checksum(path)})


def _add_project_record(store: Store) -> None:
    """Assign the views to the project that wrote the status table, if no project is recorded."""
    status_file = store.get_data_files(f"{SYSTEM_PREFIX}_status").get(UNPARTITIONED_KEY)
    if status_file and store.ledger.get_setting("projects") is None:
        datasets = [row["table_name"] for row in read_rows(status_file) if row["kind"] == "dataset"]
        definitions = dict.fromkeys(datasets, "dataset") | dict.fromkeys(store.get_views(), "")
        store.ledger.set_setting("projects", {"": {"definitions": definitions}} if datasets else {})


def _delete_old_files(paths: StorePaths) -> None:
    directories = [paths.tables_directory / name for name in paths.list_table_names()]
    old_files = [
        file.path
        for directory in directories
        for files in _list_files_by_key(directory).values()
        for file in files
    ]
    # All markers come first, or an open view would return the rows of the remaining files.
    markers = [directory / MARKER_FILE for directory in {path.parent for path in old_files}]
    for marker in markers:
        marker.touch()
    paths.fsync_parents(*markers)
    for path in old_files:
        path.unlink()
    paths.fsync_parents(*markers)
    shutil.rmtree(paths.key_index_directory, ignore_errors=True)
