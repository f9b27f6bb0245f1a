"""Stage an export with the column names and types of its dataset's table."""

from pathlib import Path
from tempfile import mkdtemp

from nightgate.core.errors import ExportReadError
from nightgate.core.schema import ReadOptions, normalize_name
from nightgate.ingest.sources.locations import (
    QuerySource,
)
from nightgate.ingest.sources.polling import get_sort_key
from nightgate.ingest.staged import StagedLoad
from nightgate.ingest.staging import stage_files, stage_table
from nightgate.pipeline import evaluation, table_change
from nightgate.pipeline.context import LoadRequest, RunContext
from nightgate.pipeline.file_counts import check_file_count
from nightgate.pipeline.table_resolver import filter_private_columns
from nightgate.quarantine import evidence
from nightgate.quarantine.evaluated_load import Export
from nightgate.warehouse.tables import schema_evolution


def stage_load(
    context: RunContext, request: LoadRequest, export: Export, temp_directory: Path
) -> StagedLoad | str:
    """Return the export's typed rows, or an error message if it is unreadable."""
    return (
        export.error
        or check_file_count(context, request, export)
        or stage_export(context, request, export, temp_directory)
    )


def _is_written_by_nightgate(context: RunContext, dataset_name: str, file: Path) -> bool:
    """Return whether `file` is a query result, a table file or a stored load's rows."""
    if isinstance(context.get_dataset(dataset_name).export, QuerySource) or file.is_relative_to(
        context.store.tables_directory
    ):
        return True
    return (
        file.is_relative_to(context.store.quarantine_directory)
        and file.parent.name != evidence.EXPORT_DIRECTORY
    )


def stage_export(
    context: RunContext, request: LoadRequest, export: Export, temp_directory: Path
) -> StagedLoad | str:
    name, timezone, files = request.dataset_name, context.project.timezone, export.files
    dataset = context.get_dataset(name)
    # A held copy has every file that was there before `multiple_files` was set.
    if export.stored_identity and dataset.multiple_files == "latest":
        files = (max(files, key=lambda file: get_sort_key(file.name)),)
    published = table_change.get_published_columns(context, name)
    published_names = set(map(normalize_name, published))
    known_columns = {
        column: column_type
        for column, column_type in evaluation.get_required_columns(context, name).items()
        if normalize_name(column) not in published_names
    } | published

    def stage_with(read_options: ReadOptions) -> StagedLoad:
        if (table := context.in_memory_tables.get(name)) is not None:
            return stage_table(table, read_options, timezone=timezone, known=known_columns)
        output_path = Path(mkdtemp(dir=temp_directory)) / "staged.parquet"
        return stage_files(
            files,
            read_options,
            timezone=timezone,
            day=request.load_date,
            into=output_path,
            keep=context.persist,
            known=known_columns,
            memory=context.project.max_in_memory_bytes,
            has_private_values=not context.project.samples
            or bool(filter_private_columns(context.project, known_columns)),
            is_external=not all(_is_written_by_nightgate(context, name, file) for file in files),
        )

    try:
        staged = stage_with(dataset)
        columns = table_change.compute_next_columns(context, request.dataset_name, staged)
        # A typed file's undeclared column may have another type in this load than in the table.
        changed_types = {
            name: columns[name] for name in staged.columns if staged.columns[name] != columns[name]
        }
        if not changed_types:
            return staged
        return stage_with(schema_evolution.add_column_types(dataset, changed_types))
    except ExportReadError as error:
        return str(error)
