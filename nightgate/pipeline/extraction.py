"""Fetch a load's export from its source, the given files or quarantine."""

from contextlib import suppress
from pathlib import Path
from tempfile import mkdtemp

from nightgate.core.errors import Fault, UsageError
from nightgate.core.records import LoadState
from nightgate.ingest.sources.locations import (
    copy_files,
    describe_location,
    fetch_delivery,
    is_dated,
)
from nightgate.pipeline.context import LoadRequest, RunContext
from nightgate.quarantine import evidence
from nightgate.quarantine.evaluated_load import Export


def extract_export(context: RunContext, request: LoadRequest, temp_directory: Path) -> Export:
    """Copy the export, so that the evaluated bytes are the stored bytes."""
    history = context.get_history(request.dataset_name)
    if request.skip_reason:
        return Export(missing_reason=request.skip_reason)
    directory = Path(mkdtemp(dir=temp_directory))
    held = history.find_load(request.load_date, LoadState.HELD)
    if request.files:
        return Export(tuple(copy_files(request.files, directory)))
    if request.rerun and held and not request.refetch:
        return evidence.get_stored_export(context.store, held)
    has_arrived = held or history.find_load(request.load_date, LoadState.LIVE)
    if request.rerun and has_arrived and not request.refetch:
        return Export(missing_reason="The published load is kept.")
    return _fetch_export(context, request, directory, not (request.rerun or has_arrived))


def _fetch_export(
    context: RunContext, request: LoadRequest, directory: Path, should_wait: bool, copy: bool = True
) -> Export:
    dataset, project = context.get_dataset(request.dataset_name), context.project
    source, latest_due_date = dataset.export, dataset.get_latest_due_date(context.now, project.zone)
    location_text = project.redact_variables(describe_location(source, request.load_date))
    if not is_dated(source) and request.load_date != latest_due_date:
        return Export(
            missing_reason=f"{location_text} has no date in its name, so it is read for "
            f"{latest_due_date} only. Give this date's export with --file."
        )
    should_wait = should_wait and bool(dataset.wait) and request.load_date == latest_due_date
    deadline = dataset.get_wait_deadline(request.load_date, project.zone) if should_wait else None
    delivery = fetch_delivery(
        source,
        dataset,
        request.load_date,
        base=project.directory,
        into=directory,
        copy=copy,
        until=deadline,
        timezone=project.timezone,
        query_timeout=project.query_timeout,
    )
    missing_reason = f"There is no export at {location_text}."
    if dataset.marker:
        marker = project.redact_variables(describe_location(dataset.marker, request.load_date))
        missing_reason = (
            f"There is no complete export at {location_text}: it has no files, "
            f"or the marker {marker} is absent or older than they are."
        )
    return Export(
        tuple(delivery.files), missing_reason, signatures=delivery.signatures, error=delivery.error
    )


def describe_source_changes(
    context: RunContext, request: LoadRequest, temp_directory: Path
) -> list[str]:
    history = context.get_history(request.dataset_name)
    held = history.find_load(request.load_date, LoadState.HELD)
    # The held copy can be evaluated even if its source is unreachable.
    with suppress(Fault, UsageError):
        current_export = _fetch_export(
            context, request, Path(mkdtemp(dir=temp_directory)), should_wait=False, copy=False
        )
        if held and current_export.files and current_export.digest != held.digest:
            command = history.format_command("rerun", request.load_date, "--refetch")
            return [
                f"The export has changed since it was held. To judge it as it is now: {command}"
            ]
    return []
