"""Select the published rows that the `new_keys` check must read."""

import hashlib
import os
from functools import partial

import duckdb

from nightgate.checks.subject import Subject
from nightgate.core.schema import INTERNAL_COLUMN_PREFIX
from nightgate.core.sql import quote_identifier
from nightgate.pipeline.table_resolver import TableResolver
from nightgate.warehouse.tables.definitions import build_files_select

VIEW = f"{INTERNAL_COLUMN_PREFIX}other_dates"
# Up to this many files, a scan is faster than the key index.
MAX_UNINDEXED_FILES = 4


def register_overlapping_rows(resolver: TableResolver, load: Subject, retyped: bool) -> str | None:
    """Register the published rows that may share a key with `load`. Return the view, if any."""
    session = resolver.session
    table, files = resolver.get_table(resolver.dataset_name)
    dates_by_file = {file.rpartition(os.sep)[2]: load_date for load_date, file in files.items()}

    def register_files(*names: str) -> str:
        selected = {dates_by_file[name]: files[dates_by_file[name]] for name in names}
        session.register_table(VIEW, partial(build_files_select, table, selected, table.name))
        return quote_identifier(VIEW)

    candidate_files = set(dates_by_file)
    if len(dates_by_file) > MAX_UNINDEXED_FILES and not retyped and not load.unconverted:
        from nightgate.warehouse.tables.key_index import KeyIndex

        key = ", ".join(map(load.value, table.grain))
        hash_definition = repr((duckdb.__version__, key, list(map(load.type, table.grain))))
        directory = (
            resolver.store.key_index_directory
            / resolver.dataset_name
            / hashlib.sha256(hash_definition.encode()).hexdigest()[:16]
        )
        index = KeyIndex(directory, resolver.store.fsync_paths)
        if resolver.context.persist:
            index.add(
                dates_by_file,
                lambda name: session.fetch_numpy(f"SELECT hash({key}) FROM {register_files(name)}"),
            )
        candidate_files = index.find_candidate_files(
            dates_by_file, lambda: session.fetch_numpy(f"SELECT hash({key}) FROM {load.table}")
        )
    return register_files(*candidate_files) if candidate_files else None
