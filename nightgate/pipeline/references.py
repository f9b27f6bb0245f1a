"""Remove private columns that no model reads from the published copies of references."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from tempfile import mkdtemp

from nightgate.config.project import Project
from nightgate.pipeline.table_resolver import filter_private_columns
from nightgate.warehouse.store import Commit
from nightgate.warehouse.tables.data_files import UNPARTITIONED_KEY
from nightgate.warehouse.tables.definitions import Table, View
from nightgate.warehouse.tables.derived import is_intact


def remove_unread_private_columns(
    project: Project,
    reference: Table,
    file: Path,
    tables: Sequence[Table],
    views: Sequence[View],
    temp_directory: Path,
) -> tuple[Table, Path]:
    """Return `reference` and a copy of `file`, without the private columns that no view reads.

    A column that a view needs only in order to bind is set to NULL. If there is nothing to
    remove, the arguments are returned.
    """
    if not (private := filter_private_columns(project, reference.columns)):
        return reference, file
    import pyarrow as pa
    import pyarrow.parquet as pq

    from nightgate.warehouse.tables.column_usage import find_unread_columns

    tables = [table for table in tables if "." not in table.name]
    unread, dropped = find_unread_columns(reference, private, tables, views)
    if not unread:
        return reference, file
    columns = {
        name: column_type for name, column_type in reference.columns.items() if name not in dropped
    }
    output_path = Path(mkdtemp(dir=temp_directory)) / "reference.parquet"
    with pq.ParquetFile(file) as source:
        fields = [source.schema_arrow.field(name).with_nullable(True) for name in columns]
        with pq.ParquetWriter(output_path, schema := pa.schema(fields)) as writer:
            for batch in source.iter_batches():
                arrays = [
                    pa.nulls(len(batch), field.type) if field.name in unread else batch[field.name]
                    for field in fields
                ]
                writer.write_batch(pa.RecordBatch.from_arrays(arrays, schema=schema))
    return Table(reference.name, columns), output_path


def clean_stored_references(project: Project, commit: Commit, temp_directory: Path) -> None:
    """Apply the current privacy settings and views to the references that the store has."""
    store = commit.store
    for name in project.references:
        stored = store.get_table(name)
        if not stored or not (private := filter_private_columns(project, stored.columns)):
            continue
        views = sorted(store.get_views().values(), key=lambda view: view.name)
        digest = hashlib.sha256(repr((sorted(private), views)).encode()).hexdigest()
        if store.ledger.get_setting(f"cleaned:{name}") == digest:
            continue
        files = store.get_data_files(name)
        if not (files and is_intact(store, name, files)):
            continue
        store.ledger.set_setting(f"cleaned:{name}", digest)
        file = Path(files[UNPARTITIONED_KEY])
        table, cleaned_file = remove_unread_private_columns(
            project, stored, file, store.list_tables(), views, temp_directory
        )
        if cleaned_file != file:
            commit.put(name, UNPARTITIONED_KEY, cleaned_file, at_once=True)
            commit.define_table(table)
