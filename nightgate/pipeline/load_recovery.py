"""Rebuild the rows of a published load from its export, and confirm that they are the same."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from nightgate.core.errors import Fault
from nightgate.core.records import Load
from nightgate.ingest.staged import StagedLoad
from nightgate.pipeline.context import LoadRequest, RunContext
from nightgate.pipeline.duplicate_loads import ROW_DIGEST
from nightgate.pipeline.evaluation import evaluate_load
from nightgate.pipeline.extraction import extract_export
from nightgate.pipeline.read_options import READ_OPTIONS_KEY, compute_read_options_digest
from nightgate.pipeline.staging import stage_load
from nightgate.quarantine import evidence
from nightgate.quarantine.evaluated_load import EvaluatedLoad, Export
from nightgate.warehouse.ledger.database import METRICS_KEY, round_trip_json
from nightgate.warehouse.tables.data_files import compute_checksum


class RepairError(Fault):
    """No kept copy or export has the content of a missing or damaged file."""


def fetch_current_export(context: RunContext, load: Load, temp_directory: Path) -> Export:
    """Copy the export that the source has now for the date of `load`, or raise RepairError."""
    request = LoadRequest(load.dataset, load.load_date, rerun=True, refetch=True)
    export = extract_export(context, request, temp_directory)
    if not export.files:
        raise RepairError(export.missing_reason)
    return export


def rebuild_load_file(context: RunContext, load: Load, checksum: str, temp_directory: Path) -> Path:
    """Return a new data file with the rows of the live `load`, or raise RepairError.

    `checksum` is that of the lost file, or empty if the ledger does not have it.
    """
    request = LoadRequest(load.dataset, load.load_date)
    for export in _iter_exports(context, load, temp_directory):
        staged = stage_load(context, request, export, temp_directory)
        if not isinstance(staged, StagedLoad):
            continue
        assert isinstance(staged.data, Path)
        if compute_checksum(staged.data) == checksum:
            return staged.data
        # Evaluation removes the rows that were set aside, and measures the others.
        candidate = evaluate_load(context, request, export, staged, temp_directory)
        assert candidate.staged and isinstance(candidate.staged.data, Path)
        file = candidate.staged.data
        if compute_checksum(file) == checksum or _has_same_rows(context, load, candidate):
            return file
    if export.digest == load.digest:
        raise RepairError(
            "Its export is unchanged, but the dataset's current settings give other rows. Restore "
            "the settings with which it was published, and repair again."
        )
    raise RepairError(
        "Its export no longer has the published rows. To publish it as a restatement: "
        f"nightgate run {load.dataset} --date {load.load_date}"
    )


def _iter_exports(context: RunContext, load: Load, temp_directory: Path) -> Iterator[Export]:
    """Yield the copy of the export in quarantine, if it is intact, and then the source's."""
    stored = Export(evidence.list_stored_files(context.store, load))
    if stored.digest == load.digest:
        yield replace(stored, stored_identity=(load.digest, load.size_bytes))
    yield fetch_current_export(context, load, temp_directory)


def _has_same_rows(context: RunContext, load: Load, candidate: EvaluatedLoad) -> bool:
    """Compare by the ledger's records, since a library upgrade changes a Parquet file's bytes."""
    assert candidate.staged
    ledger, table = context.store.ledger, context.store.get_table(load.dataset)
    row_digest = ledger.get_metadata(load, ROW_DIGEST)
    has_same_digest = row_digest and row_digest == candidate.measurements.get(ROW_DIGEST)
    return bool(
        (has_same_digest or _has_same_source(context, load, candidate))
        and table
        and candidate.staged.row_count == load.row_count
        and candidate.staged.columns.items() <= table.columns.items()
        and (load.released or not candidate.unconverted)
    )


def _has_same_source(context: RunContext, load: Load, candidate: EvaluatedLoad) -> bool:
    """Return whether `candidate` has the bytes of `load`, and was read with the same options."""
    ledger, timezone = context.store.ledger, context.project.timezone
    if candidate.export.digest != load.digest:
        return False
    if digest := ledger.get_metadata(load, READ_OPTIONS_KEY):
        return bool(
            digest == compute_read_options_digest(context.get_dataset(load.dataset), timezone)
        )
    # For a load without recorded options, equal metrics are the available evidence.
    metrics, stored = round_trip_json(candidate.metrics), ledger.get_metadata(load, METRICS_KEY)
    return all(metrics.get(name, value) == value for name, value in (stored or {}).items())
