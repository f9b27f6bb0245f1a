"""Detect a second file for a dataset whose exports have always had one."""

from datetime import date

from nightgate.core.formatting import format_list
from nightgate.core.records import Load, LoadState
from nightgate.core.schema import FILE_INDEX_COLUMN
from nightgate.pipeline.context import LoadRequest, RunContext
from nightgate.quarantine.evaluated_load import Export

FILE_COUNT = "export:file_count"
MIN_SINGLE_FILE_LOADS = 3


def check_file_count(context: RunContext, request: LoadRequest, export: Export) -> str | None:
    """Return an error message if `export` has several files and needs `multiple_files`."""
    if (
        len(export.files) <= 1
        or request.files
        or context.get_dataset(request.dataset_name).multiple_files
    ):
        return None
    for load in context.get_history(request.dataset_name).list_versions(request.load_date):
        if (
            load.state in (LoadState.LIVE, LoadState.REPLACED, LoadState.RETRACTED)
            and load.digest == export.digest
        ):
            return None
    ledger = context.store.ledger
    loads = list(ledger.iter_accepted_loads(request.dataset_name, date.max, None, None))
    counts = ledger.get_measurements([load.id for load in loads], FILE_COUNT)
    if len(loads) < MIN_SINGLE_FILE_LOADS or any(
        (counts.get(load.id) or _count_parts(context, request.dataset_name, load)) > 1
        for load in loads
    ):
        return None
    return (
        f"The export has {len(export.files)} files "
        f"({format_list(file.name for file in export.files)}), "
        f"but each of the {len(loads)} accepted loads had one, so a file may have been re-sent. "
        "Set `multiple_files: latest` to read only the last by name, or "
        "`multiple_files: combine` to read all of them."
    )


def _count_parts(context: RunContext, dataset_name: str, load: Load) -> int:
    """Return the part count in the table file of a load with no `FILE_COUNT` metadata."""
    import pyarrow.parquet as pq

    with pq.ParquetFile(context.store.get_data_files(dataset_name)[str(load.load_date)]) as file:
        if FILE_INDEX_COLUMN not in file.schema_arrow.names:
            return 1
        batches = file.iter_batches(columns=[FILE_INDEX_COLUMN])
        return 1 + max((max(batch[0].unique().to_pylist()) for batch in batches), default=0)
