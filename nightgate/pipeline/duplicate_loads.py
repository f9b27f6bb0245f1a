"""Find a stored load that has the same rows as a new export."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

import duckdb

from nightgate.checks.row_digests import compute_checksum, compute_digest, have_same_rows
from nightgate.checks.subject import Subject, register_staged_load
from nightgate.core.errors import CannotRun
from nightgate.core.records import NO_EXPORT, Load, LoadState
from nightgate.core.schema import INTERNAL_COLUMN_PREFIX
from nightgate.ingest.staged import StagedLoad
from nightgate.pipeline.context import LoadRequest, RunContext
from nightgate.pipeline.table_resolver import TableResolver, open_resolver
from nightgate.quarantine import evidence
from nightgate.quarantine.evaluated_load import Export
from nightgate.warehouse.tables.derived import is_intact

ROW_DIGEST = "export:row_digest"
ROW_CHECKSUM = "export:row_checksum"


def list_final_versions(context: RunContext, request: LoadRequest) -> list[Load]:
    """Return the date's loads that must not be evaluated again, the published one first."""
    versions = context.get_history(request.dataset_name).list_versions(request.load_date)[::-1]
    states = ["live", "retracted", "discarded", "replaced"]
    # A superseded load has no decision, so it is final only once another one is published.
    if any(load.state == LoadState.LIVE for load in versions):
        states.append("superseded")
    return [
        load
        for state in states
        for load in versions
        if load.state == state and load.digest != NO_EXPORT
    ]


def find_version_with_same_rows(
    context: RunContext,
    request: LoadRequest,
    staged: StagedLoad,
    temp_directory: Path,
    stage_export: Callable[[RunContext, LoadRequest, Export, Path], StagedLoad | str],
) -> Load | None:
    """Return the final version of the request's date that has the rows of `staged`, if any."""
    versions = [
        load
        for load in list_final_versions(context, request)
        if context.get_history(request.dataset_name).read_stored_report(load).rows
        == staged.row_count
    ]
    if not versions:
        return None
    with open_resolver(
        context, request.dataset_name, request.load_date, temp_directory, staged.row_count
    ) as resolver:
        new_rows = _create_subject(resolver, "new", staged)
        for load in versions:
            if files := _get_stored_files(context, request.dataset_name, load):
                # Staged again, so that both sides have the current column names and types.
                export = Export(files, stored_identity=(load.digest, load.size_bytes))
                stored = stage_export(
                    replace(context, persist=False), request, export, temp_directory
                )
                if isinstance(stored, StagedLoad) and have_same_rows(
                    new_rows, _create_subject(resolver, "stored", stored)
                ):
                    return load
            elif context.store.ledger.get_metadata(load, ROW_DIGEST) == compute_digest(new_rows):
                return load
    return None


def _get_stored_files(context: RunContext, dataset_name: str, load: Load) -> tuple[Path, ...]:
    files = evidence.list_stored_files(context.store, load)
    if not files and load.state == LoadState.LIVE:
        key = str(load.load_date)
        table_file = context.store.get_data_files(dataset_name).get(key)
        if table_file and is_intact(context.store, dataset_name, {key: table_file}):
            return (Path(table_file),)
    return files


def _create_subject(resolver: TableResolver, name: str, staged: StagedLoad) -> Subject:
    view = f"{INTERNAL_COLUMN_PREFIX}{name}_rows"
    columns = register_staged_load(resolver.session, view, staged, resolver.load_date, {})
    subject = resolver.create_subject(resolver.dataset_name, view, columns, staged.row_count)
    return replace(subject, unconverted=frozenset(staged.unconverted))


def find_repeated_date(
    context: RunContext,
    request: LoadRequest,
    load: Subject,
    open_load: Callable[[Load], Subject],
    load_metadata: dict[str, Any],
    backfilled_metadata: dict[tuple[int, str], Any],
) -> date | None:
    """Return the newest other date whose published load has the rows of `load`.

    Rows are read only if the row counts are equal. Checksums that are computed are added to
    `load_metadata` and `backfilled_metadata`, for a run to store.
    """
    ledger = context.store.ledger
    others = (
        ledger.get_live_loads_by_row_count(request.dataset_name, load.rows) if load.rows else []
    )
    if not (others := [other for other in others if other.load_date != request.load_date]):
        return None
    schema = repr((duckdb.__version__, sorted(load.columns.items())))
    key = f"{ROW_CHECKSUM}:{hashlib.sha256(schema.encode()).hexdigest()[:16]}"
    checksums = ledger.get_measurements([other.id for other in others], key)
    load_metadata[key] = compute_checksum(load, load.columns)
    for other in others:
        # A load that cannot be read with these columns does not have the same rows.
        with suppress(CannotRun):
            if other.id not in checksums:
                checksum = compute_checksum(open_load(other), load.columns)
                checksums[other.id] = backfilled_metadata[other.id, key] = checksum
            if checksums[other.id] == load_metadata[key] and have_same_rows(load, open_load(other)):
                return other.load_date
    return None
