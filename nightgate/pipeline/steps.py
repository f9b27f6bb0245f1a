"""The steps of a group's loads: extract, stage, evaluate, then publish or quarantine."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date, datetime
from pathlib import Path
from tempfile import TemporaryDirectory

from nightgate.checks.results import Report
from nightgate.core.errors import Fault, UsageError, translate_io_errors
from nightgate.core.records import Action, Load, LoadState
from nightgate.ingest.staged import StagedLoad
from nightgate.pipeline import group_evaluation, groups, outcomes, publication
from nightgate.pipeline.context import LoadRequest, RunContext
from nightgate.pipeline.duplicate_loads import find_version_with_same_rows, list_final_versions
from nightgate.pipeline.export_changes import record_signatures
from nightgate.pipeline.extraction import describe_source_changes, extract_export
from nightgate.pipeline.group_evaluation import StagedExport, stage_member
from nightgate.pipeline.models import evaluate_with_load
from nightgate.pipeline.redaction import redact_report
from nightgate.pipeline.staging import stage_export
from nightgate.pipeline.step_executor import (
    EXTRACT,
    RECORD_MISSING,
    StepExecutor,
    execute_locally,
)
from nightgate.pipeline.table_resolver import open_session
from nightgate.quarantine import evidence, transitions
from nightgate.quarantine.alerts import messages
from nightgate.quarantine.evaluated_load import Export
from nightgate.quarantine.load_history import LoadHistory
from nightgate.quarantine.transitions import AuditInfo

logger = logging.getLogger(__name__)

FAULT_REASON = "The load could not be run, through no fault of the data."


class MissingFileError(UsageError):
    """A file to check does not exist."""


def run_loads(
    context: RunContext, requests: Sequence[LoadRequest], execute: StepExecutor = execute_locally
) -> list[Report]:
    """Run one date of a group from exports to outcome. Alerts stay in the outbox.

    `requests` has one request per member. Return a report per member, except for a member whose
    export is optional and absent.
    """
    name, load_date = requests[0].dataset_name, requests[0].load_date
    logger.debug("Running load %s %s", groups.get_group_name(context.project, name), load_date)
    try:
        if requests[0].skip_reason:
            with translate_io_errors(), groups.lock_members(context, name):
                return [
                    get_load_report(context, request)
                    if _has_load(context.get_history(request.dataset_name), load_date)
                    else record_missing(context, request, request.skip_reason)
                    for request in _exclude_optional(context, requests) or requests
                ]
        with translate_io_errors(), context.store.create_temp_directory() as temp_directory:
            # Waiting for a late export happens before the locks, so it blocks no other run.
            previous_versions = _list_versions(context, requests)
            exports = _extract_exports(context, requests, temp_directory, execute)
            with groups.lock_members(context, name):
                if _list_versions(context, requests) != previous_versions:
                    exports = _extract_exports(context, requests, temp_directory, execute)
                for request in requests:
                    _close_premature_dates(context, request)
                reports = _process_exports(context, requests, exports, temp_directory, execute)
                for request in requests:
                    record_signatures(context, request, exports[request.dataset_name])
            return [_add_future_warning(context, report) for report in reports]
    except Fault as fault:
        return _handle_fault(context, requests, fault)


def _list_versions(context: RunContext, requests: Sequence[LoadRequest]) -> list[list[Load]]:
    return [
        context.get_history(request.dataset_name).list_versions(request.load_date)
        for request in requests
    ]


def _exclude_optional(context: RunContext, requests: Sequence[LoadRequest]) -> list[LoadRequest]:
    return [
        request
        for request in requests
        if not groups.is_export_optional(context, request.dataset_name, request.load_date)
    ]


def _extract_exports(
    context: RunContext,
    requests: Sequence[LoadRequest],
    temp_directory: Path,
    execute: StepExecutor,
) -> dict[str, Export]:
    def get_deadline(request: LoadRequest) -> datetime:
        dataset = context.get_dataset(request.dataset_name)
        return dataset.get_wait_deadline(request.load_date, context.project.zone)

    def extract_member(request: LoadRequest) -> Export:
        try:
            with translate_io_errors():
                return execute(EXTRACT, extract_export, context, request, temp_directory)
        except Fault as fault:
            history = context.get_history(request.dataset_name)
            if len(requests) == 1 or _has_load(history, request.load_date):
                raise
            # The other members are then held, which keeps a copy of their exports.
            message = context.project.redact_variables(str(fault))
            return Export(missing_reason=f"{FAULT_REASON} {message}")

    # Latest deadline first, so that an export that arrives during that wait is still found.
    return {
        request.dataset_name: extract_member(request)
        for request in sorted(requests, key=get_deadline, reverse=True)
    }


def _add_future_warning(context: RunContext, report: Report) -> Report:
    warning = context.get_history(report.dataset).describe_future_loads()
    return replace(report, notes=[*report.notes, warning]) if warning else report


def _close_premature_dates(context: RunContext, request: LoadRequest) -> None:
    """Close the dates recorded by a clock that was ahead, so that they alert when due."""
    history = context.get_history(request.dataset_name)
    for load_date in history.get_premature_dates():
        transitions.record_closure(
            history, load_date, LoadState.SUPERSEDED, _build_audit_info(request)
        )


def check_load(context: RunContext, request: LoadRequest) -> Report:
    """Evaluate the request's files or in-memory data, and return the report. Store nothing."""
    context = replace(context, persist=False)
    for file in request.files:
        if not file.is_file():
            raise MissingFileError(f"There is no file {file}.")
    with translate_io_errors(), TemporaryDirectory(prefix="nightgate-") as directory:
        export, temp_directory = Export(request.files), Path(directory)
        # Open the session first, so that DuckDB initializes while the files are read.
        with open_session(context.project, context.store, temp_directory) as session:
            context = replace(context, session=session)
            member = stage_member(context, request, export, temp_directory)
            loads = group_evaluation.evaluate_group_checks(context, [member], temp_directory)
            candidate = evaluate_with_load(
                context, request, loads[request.dataset_name], temp_directory
            )
            return outcomes.resolve_outcome(context, request, candidate).report


def _process_exports(
    context: RunContext,
    requests: Sequence[LoadRequest],
    exports: Mapping[str, Export],
    temp_directory: Path,
    execute: StepExecutor,
) -> list[Report]:
    reports: dict[str, Report] = {}
    members: dict[str, StagedExport] = {}
    notes: dict[str, list[str]] = {}
    absent: list[LoadRequest] = []
    for request in requests:
        name, export = request.dataset_name, exports[request.dataset_name]
        if report := _find_unchanged_report(context, request, export):
            reports[name] = report
            continue
        if not export.files:
            absent.append(request)
            continue
        if export.stored_identity:
            notes[name] = describe_source_changes(context, request, temp_directory)
        member = stage_member(context, request, export, temp_directory, execute)
        if isinstance(member.staged, StagedLoad) and (
            duplicate := find_version_with_same_rows(
                context, request, member.staged, temp_directory, stage_export
            )
        ):
            reports[name] = _report_duplicate(context, request, duplicate)
        else:
            members[name] = member
    for request in _exclude_optional(context, absent) or ([] if reports or members else absent):
        reason = exports[request.dataset_name].missing_reason
        reports[request.dataset_name] = execute(
            RECORD_MISSING, record_missing, context, request, reason
        )
    # With `--file` or a rerun, the held copies are requested, whatever the sources have.
    if members and not any(request.files or request.rerun for request in requests):
        for request in requests:
            if request.dataset_name not in members and exports[request.dataset_name].files:
                reports |= _close_withdrawn_load(context, request)
    if members:
        for request in _evaluate_and_commit(context, requests, members, temp_directory, execute):
            report = get_load_report(context, request)
            reports[report.dataset] = replace(
                report, notes=report.notes + notes.get(report.dataset, [])
            )
    return [
        reports[request.dataset_name] for request in requests if request.dataset_name in reports
    ]


def _close_withdrawn_load(context: RunContext, request: LoadRequest) -> dict[str, Report]:
    """Close the held restatement of a member whose export is an earlier version again.

    Otherwise its group would publish it. Return the new report by dataset, if a load was closed.
    """
    history, load_date = context.get_history(request.dataset_name), request.load_date
    held, live = (history.find_load(load_date, state) for state in (LoadState.HELD, LoadState.LIVE))
    if not (held and live) or history.find_waiver(load_date, held.digest):
        return {}
    transitions.record_closure(history, load_date, LoadState.SUPERSEDED, _build_audit_info(request))
    note = f"The export no longer has the held version {held.version}, so the hold is closed."
    return {request.dataset_name: get_load_report(context, request, note)}


def _evaluate_and_commit(
    context: RunContext,
    requests: Sequence[LoadRequest],
    new_members: Mapping[str, StagedExport],
    temp_directory: Path,
    execute: StepExecutor,
) -> list[LoadRequest]:
    """Publish or hold `new_members` and the others' held loads. Return their requests."""
    members = []
    for request in requests:
        history = context.get_history(request.dataset_name)
        if request.dataset_name in new_members:
            members.append(new_members[request.dataset_name])
        elif held := history.find_load(request.load_date, LoadState.HELD):
            export = evidence.get_stored_export(context.store, held)
            members.append(stage_member(context, request, export, temp_directory, execute))
    evaluated = [member.request for member in members]
    loads = group_evaluation.evaluate_group_checks(context, members, temp_directory, execute)
    # Models span datasets, so nothing else may publish between their evaluation and the commit.
    with context.store.lock():
        loads = group_evaluation.evaluate_group_models(
            context, evaluated, loads, temp_directory, execute
        )
        publication.commit_loads(
            context,
            outcomes.resolve_group_outcome(context, evaluated, loads),
            {request.dataset_name: _build_audit_info(request) for request in evaluated},
            execute,
        )
    return evaluated


def record_missing(context: RunContext, request: LoadRequest, reason: str) -> Report:
    """Record the date as missing for `reason`, unless it is not due yet."""
    history = context.get_history(request.dataset_name)
    if request.load_date > history.schedule.get_latest_due_date(context.now, history.zone):
        notes = [reason, "It is not due yet."]
        return Report(request.dataset_name, request.load_date, "missing", notes=notes)
    transitions.record_missing(history, request.load_date, reason, _build_audit_info(request))
    return get_load_report(context, request)


def _build_audit_info(request: LoadRequest) -> AuditInfo:
    return AuditInfo(Action.RERUN if request.rerun else Action.RUN, request.who)


def get_load_report(context: RunContext, request: LoadRequest, *notes: str) -> Report:
    """Return the date's stored report, with `notes` prepended."""
    report = context.get_history(request.dataset_name).find_report(request.load_date)
    assert report
    # With notes, nothing was evaluated: the report may be from before a column became private.
    report = redact_report(context.project, report) if notes else report
    return replace(report, notes=[*notes, *report.notes])


def _has_load(history: LoadHistory, load_date: date) -> bool:
    states = LoadState.LIVE, LoadState.HELD, LoadState.RETRACTED, LoadState.DISCARDED
    return history.find_load(load_date, *states) is not None


def _find_unchanged_report(
    context: RunContext, request: LoadRequest, export: Export
) -> Report | None:
    """Return the stored report if `export` is a no-op: a run never reverts a decision."""
    history = context.get_history(request.dataset_name)
    if not export.files:
        if not _has_load(history, request.load_date):
            return None
        return get_load_report(context, request, f"{export.missing_reason} Nothing changed.")
    versions = history.list_versions(request.load_date)
    if request.rerun:
        versions = list_final_versions(context, request)
    duplicate = next((load for load in versions if load.digest == export.digest), None)
    if duplicate is None or duplicate.state == LoadState.HELD:
        return None
    return _report_duplicate(context, request, duplicate)


def _report_duplicate(context: RunContext, request: LoadRequest, duplicate: Load) -> Report:
    """Return the date's report for an export that duplicates a stored load."""
    history = context.get_history(request.dataset_name)
    if (
        request.rerun
        and duplicate.state == LoadState.LIVE
        and history.find_load(request.load_date, LoadState.HELD)
    ):
        transitions.record_closure(
            history, request.load_date, LoadState.SUPERSEDED, _build_audit_info(request)
        )
        return get_load_report(
            context, request, "These rows are the ones already published, so the hold is closed."
        )
    state_label = {"live": "published", "superseded": "replaced"}.get(
        duplicate.state, duplicate.state
    )
    note = f"These rows were already {state_label}. Nothing changed."
    if duplicate.state != LoadState.LIVE:
        options = f"--version {duplicate.version} --reason WHY"
        note += f" To publish them: {history.format_command('release', request.load_date, options)}"
    return get_load_report(context, request, note)


def _handle_fault(
    context: RunContext, requests: Sequence[LoadRequest], fault: Fault
) -> list[Report]:
    """Record each member with no load as missing. If one has a load, alert and raise Fault."""
    message = context.project.redact_variables(str(fault))
    reason = f"{FAULT_REASON} {message}"
    with (
        suppress(Fault),
        translate_io_errors(),
        groups.lock_members(context, requests[0].dataset_name),
    ):
        reports, required = [], _exclude_optional(context, requests) or requests
        for request in required:
            history = context.get_history(request.dataset_name)
            if _has_load(history, request.load_date):
                headline = f"{request.dataset_name} {request.load_date} could not be run"
                alert = messages.Alert(request.dataset_name, headline, [reason], level="failure")
                messages.enqueue_alert(history, alert)
            else:
                reports.append(record_missing(context, request, reason))
        if len(reports) == len(required):
            return reports
    raise Fault(message) from None
