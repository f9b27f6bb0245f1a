"""Verifying the store's files against its ledger."""

from collections.abc import Iterator
from pathlib import Path

from nightgate.core.records import NO_EXPORT, Load, LoadState
from nightgate.core.sql import quote_qualified_name
from nightgate.quarantine.evaluated_load import Export
from nightgate.quarantine.evidence import ROWS_FILE, list_stored_files
from nightgate.quarantine.retention import PRUNED_KEY
from nightgate.warehouse.store import Store
from nightgate.warehouse.tables.catalog import open_warehouse
from nightgate.warehouse.tables.data_files import exclude_empty_files
from nightgate.warehouse.tables.parquet_files import count_rows


def verify_store(store: Store) -> Iterator[str]:
    """Read every stored file and view, and yield a message per inconsistency with the ledger."""
    yield from (f"ledger.sqlite is damaged: {error}" for error in store.ledger.check_integrity())
    for dataset in store.ledger.list_datasets():
        with store.lock_dataset(dataset):
            files = exclude_empty_files(store.get_data_files(dataset))
            for load in store.ledger.list_loads(dataset):
                if load.state != LoadState.LIVE:
                    error = _verify_evidence(store, load)
                elif file := files.pop(str(load.load_date), None):
                    error = _verify_row_count(Path(file), load)
                else:
                    error = "its table file is gone."
                if error:
                    yield f"{dataset} {load.load_date} ({load.state}): {error}"
            yield from (f"{file} is in the table but not in the ledger." for file in files.values())
    yield from _verify_views(store)


def _verify_evidence(store: Store, load: Load) -> str | None:
    if load.digest == NO_EXPORT or store.ledger.get_metadata(load, PRUNED_KEY):
        return None
    if not (files := list_stored_files(store, load)):
        return f"its files are gone from {store.get_evidence_directory(load)}."
    if files[0] == store.get_evidence_directory(load) / ROWS_FILE:
        return _verify_row_count(files[0], load)
    return None if Export(files).digest == load.digest else f"{files[0].parent} has been changed."


def _verify_row_count(file: Path, load: Load) -> str | None:
    if (count := count_rows(file)) is None:
        return f"{file} is damaged."
    return (
        None if count == load.row_count else f"{file} has {count:,} rows, not {load.row_count:,}."
    )


def _verify_views(store: Store) -> Iterator[str]:
    import duckdb

    table_views = [name for table in store.list_tables() for name in table.view_names]
    for name in [*table_views, *store.get_views()]:
        try:
            with open_warehouse(store.catalog_path) as warehouse:
                # Closing a connection with an unfetched result can deadlock DuckDB.
                warehouse.sql(f"FROM {quote_qualified_name(name)} LIMIT 1").to_arrow_table()
        except duckdb.Error as error:
            yield f"The view {name} cannot be read. {str(error).splitlines()[0]}"
