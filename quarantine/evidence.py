"""The stored evidence of a load: its export, results and failing rows."""

import codecs
import json
import shutil
from collections.abc import Sequence
from pathlib import Path

from nightgate.checks.subject import Subject
from nightgate.checks.suite import CheckEvaluation
from nightgate.core.errors import UsageError
from nightgate.core.records import Load
from nightgate.core.schema import FILE_INDEX_COLUMN, ROW_NUMBER_COLUMN
from nightgate.core.sql import literal, quote_identifier
from nightgate.quarantine.evaluated_load import EvaluatedLoad, Export
from nightgate.quarantine.retention import PRUNED_KEY
from nightgate.warehouse.ledger.data_files import get_data_file
from nightgate.warehouse.ledger.database import EXPORT_ERROR_KEY, ROWS_CHECKSUM_KEY
from nightgate.warehouse.paths import ROWS_FILE as ROWS_FILE
from nightgate.warehouse.store import Commit, Store
from nightgate.warehouse.tables.data_files import compute_checksum

EXPORT_DIRECTORY = "export"
RESULTS_FILE = "results.json"
FAILING_ROWS_FILE = "failing_rows.parquet"
SPREADSHEET_UNSAFE_PATTERN = r"(?i)^(\s*(?:[=+\-@＝＋－＠]|[.(]?\d|true$|false$)|[\t\r])"


class StoredLoadNotFoundError(UsageError):
    """The files of a load have been pruned, lost or damaged."""


def collect_failure_conditions(
    evaluations: Sequence[CheckEvaluation], load: Subject
) -> dict[str, str]:
    """Return the SQL condition that selects the failing rows of each check, by check name."""
    conditions = {
        item.result.name: item.finding.failing_rows or item.measure.build_failure_condition(load)
        for item in evaluations
        if item.measure and item.finding and item.finding.failures
    }
    return {name: condition for name, condition in conditions.items() if condition}


def build_failing_rows_select(conditions: dict[str, str], load: Subject) -> str:
    """Return a SELECT of the rows that meet any of `conditions`, with file, row and reasons."""
    reasons = ", ".join(
        f"CASE WHEN {condition} THEN {literal(name)} END" for name, condition in conditions.items()
    )
    values = "".join(
        f", {load.get_raw_value(name)} AS {quote_identifier(name)}" for name in load.columns
    )
    file_names = ", ".join(map(literal, load.file_names or [""]))
    return f"""
        SELECT * FROM (
            SELECT [{file_names}][{FILE_INDEX_COLUMN} + 1] AS _file, {ROW_NUMBER_COLUMN} AS _row,
                concat_ws('; ', {reasons}) AS _reasons{values}
            FROM {load.table})
        WHERE _reasons != ''"""


def store_evidence(commit: Commit, load: Load, candidate: EvaluatedLoad) -> None:
    directory = commit.store.get_evidence_directory(load)
    if not (candidate.export.stored_identity or (directory / EXPORT_DIRECTORY).exists()):
        for file in candidate.export.files:
            file.replace(commit.get_pending_path(directory / EXPORT_DIRECTORY / file.name))
    results = json.dumps(candidate.report.to_dict(), indent=2, default=str)
    commit.get_pending_path(directory / RESULTS_FILE).write_text(results)
    if candidate.failing_rows:
        candidate.failing_rows.replace(commit.get_pending_path(directory / FAILING_ROWS_FILE))


def store_published_rows(commit: Commit, load: Load) -> None:
    """Copy the rows of the live `load` from its table to its evidence directory, if intact."""
    store, key = commit.store, str(load.load_date)
    file = get_data_file(store.ledger, load.dataset, key)
    source = store.home / file.path if file else None
    if not (file and source and source.exists() and compute_checksum(source) == file.checksum):
        # Restating or retracting a load is the remedy for a file that cannot be repaired.
        store.ledger.put_metadata({(load.id, PRUNED_KEY): True})
        return
    destination = store.get_evidence_directory(load) / ROWS_FILE
    shutil.copyfile(source, commit.get_pending_path(destination))
    store.ledger.put_metadata({(load.id, ROWS_CHECKSUM_KEY): file.checksum})


def replace_stored_export(store: Store, load: Load, export: Export) -> None:
    """Move the files of `export`, which has the digest of `load`, to its evidence directory."""
    directory = store.get_evidence_directory(load) / EXPORT_DIRECTORY
    with store.lock():
        with store.commit() as commit:
            for file in export.files:
                file.replace(commit.get_pending_path(directory / file.name))
        for file in set(directory.iterdir()) - {directory / file.name for file in export.files}:
            file.unlink()


def is_stored_load_intact(store: Store, load: Load, files: tuple[Path, ...]) -> bool:
    """Return whether `files`, from `list_stored_files`, have the checksum in the ledger."""
    if files[0] == store.get_evidence_directory(load) / ROWS_FILE:
        checksum: str | None = store.ledger.get_metadata(load, ROWS_CHECKSUM_KEY)
        return compute_checksum(files[0]) == checksum
    return Export(files).digest == load.digest


def list_stored_files(store: Store, load: Load) -> tuple[Path, ...]:
    """Return the stored export files of `load` or, if there are none, its archived rows."""
    directory = store.get_evidence_directory(load)
    return tuple(sorted(directory.glob(f"{EXPORT_DIRECTORY}/*")) or directory.glob(ROWS_FILE))


def get_stored_export(store: Store, load: Load) -> Export:
    if not (files := list_stored_files(store, load)):
        raise StoredLoadNotFoundError(
            f"{store.get_evidence_directory(load)} no longer has the load. Restore it from a "
            "backup, or fetch the export again with `rerun --refetch` or `rerun --file`."
        )
    if not is_stored_load_intact(store, load, files):
        raise StoredLoadNotFoundError(
            f"The copy of the load in {store.get_evidence_directory(load)} has been changed or "
            "damaged. Run `nightgate verify --repair`, or give another file to `rerun --file`."
        )
    error = store.ledger.get_metadata(load, EXPORT_ERROR_KEY)
    return Export(files, stored_identity=(load.digest, load.size_bytes), error=error)


def find_failing_rows_file(store: Store, load: Load) -> Path | None:
    file = store.get_evidence_directory(load) / FAILING_ROWS_FILE
    return file if file.exists() else None


def export_failing_rows_csv(failing_rows: Path, target: Path) -> None:
    """Write `failing_rows` as CSV, escaping text that a spreadsheet would parse as a formula."""
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.csv
    import pyarrow.parquet as pq

    def escape_strings(values: pa.Array) -> pa.Array:
        if not pa.types.is_string(values.type):
            return values
        return pc.replace_substring_regex(values, SPREADSHEET_UNSAFE_PATTERN, r"'\1")

    with pq.ParquetFile(failing_rows) as source, target.open("wb") as sink:
        names = escape_strings(pa.array(source.schema_arrow.names)).to_pylist()
        sink.write(codecs.BOM_UTF8)
        for index, batch in enumerate(source.iter_batches()):
            options = pyarrow.csv.WriteOptions(include_header=index == 0)
            pyarrow.csv.write_csv(
                pa.record_batch([*map(escape_strings, batch)], names), sink, options
            )
