"""Detect from file metadata that an export changed after it was published."""

from contextlib import suppress
from datetime import date, datetime, timedelta

from nightgate.core.errors import Fault, UsageError
from nightgate.core.records import Load, LoadState
from nightgate.ingest.sources.locations import is_dated, list_export_files
from nightgate.pipeline.context import LoadRequest, RunContext
from nightgate.quarantine.evaluated_load import Export

RECHECK_PERIOD = timedelta(days=7)
MAX_RECORDED_DATES = 14
SIGNATURES_PREFIX = "export_signatures:"


def record_signatures(context: RunContext, request: LoadRequest, export: Export) -> None:
    """Store the signatures of the files that a run read. The caller holds the dataset lock."""
    if not export.signatures:
        return
    recorded, date_key = _get_signatures(context, request.dataset_name), str(request.load_date)
    if recorded.get(date_key) != list(export.signatures):
        recorded.pop(date_key, None)
        recorded[date_key] = list(export.signatures)
        recent = dict(list(recorded.items())[-MAX_RECORDED_DATES:])
        context.store.ledger.set_setting(SIGNATURES_PREFIX + request.dataset_name, recent)


def find_changed_dates(context: RunContext, request: LoadRequest) -> set[date]:
    """Return the recent dates before `request.load_date` that have a new or changed file."""
    changed: set[date] = set()
    if not is_dated(context.get_dataset(request.dataset_name).export):
        return changed
    recorded = _get_signatures(context, request.dataset_name)
    # An unreachable source is reported by the load of `request.load_date`.
    with suppress(Fault, UsageError):
        for load in context.store.ledger.iter_loads_before(
            request.dataset_name, request.load_date, LoadState.LIVE
        ):
            signatures = recorded.get(str(load.load_date))
            is_recent = request.load_date - load.load_date <= RECHECK_PERIOD or (
                signatures
                and context.now - datetime.fromisoformat(load.changed_at) <= RECHECK_PERIOD
            )
            if is_recent and _has_changed(context, request.dataset_name, load, signatures):
                changed.add(load.load_date)
    return changed


def _has_changed(
    context: RunContext, dataset_name: str, load: Load, signatures: list[str] | None
) -> bool:
    dataset = context.get_dataset(dataset_name)
    files = list_export_files(dataset.export, dataset, load.load_date, context.project.directory)
    if signatures is None:
        # `changed_at` is truncated to whole seconds.
        published_at = datetime.fromisoformat(load.changed_at).timestamp() + 1
        return any((file.modified or 0) >= published_at for file in files)
    # A deleted file is not a change: sources archive their old exports.
    return not {file.signature for file in files} <= set(signatures)


def _get_signatures(context: RunContext, dataset_name: str) -> dict[str, list[str]]:
    return dict(context.store.ledger.get_setting(SIGNATURES_PREFIX + dataset_name, {}))
