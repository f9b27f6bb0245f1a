"""Manual decisions on a table, or on one date of a dataset and the rest of its group."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import date
from typing import Literal

from nightgate.checks.results import Report
from nightgate.config.project import Project
from nightgate.core.errors import UsageError
from nightgate.core.records import Action, Load, LoadState, Note
from nightgate.core.schedule import reject_future_date
from nightgate.core.settings import suggest_name
from nightgate.pipeline import group_evaluation, groups, models, outcomes, publication, steps
from nightgate.pipeline.context import Candidate, LoadRequest, RunContext, get_current_time
from nightgate.pipeline.redaction import redact_report
from nightgate.pipeline.release_selection import LoadStateError, select_group_loads
from nightgate.quarantine import evidence, transitions, waivers
from nightgate.quarantine.alerts import messages
from nightgate.quarantine.evaluated_load import EvaluatedLoad
from nightgate.quarantine.transitions import AuditInfo
from nightgate.warehouse.ledger.database import format_current_time
from nightgate.warehouse.store import Store


class UnreleasableLoadError(UsageError):
    """The load is unreadable, or has values that did not convert."""


class MissingReasonError(UsageError):
    """The reason or text is empty."""


class AnnotationTargetError(UsageError):
    """The table is unknown, or not under investigation."""


def release_loads(
    context: RunContext,
    request: LoadRequest,
    reason: str,
    *,
    new_normal: bool = False,
    blank_bad_values: bool = False,
    version: str | None = None,
) -> list[Report]:
    """Waive the failures of a held, retracted or replaced load, and publish its group.

    `request` may name a group. If another member fails or is missing, the group stays held.
    """
    names = context.project.expand_names([request.dataset_name])
    audit_info = _build_audit_info(
        request.who, Action.NEW_NORMAL if new_normal else Action.RELEASE, reason
    )
    reject_future_date(request.load_date, context.now, context.project.zone)
    with (
        groups.lock_members(context, request.dataset_name),
        context.store.create_temp_directory() as temp_directory,
    ):
        selected = select_group_loads(context, request, version, new_normal)
        requests = [replace(request, dataset_name=name) for name in selected]
        members = [
            group_evaluation.stage_member(
                context,
                member_request,
                evidence.get_stored_export(context.store, selected[member_request.dataset_name]),
                temp_directory,
            )
            for member_request in requests
        ]
        loads = group_evaluation.evaluate_group_checks(context, members, temp_directory)
        for name in loads.keys() & names:
            _require_releasable(context, loads[name], blank_bad_values)
        with context.store.lock():
            loads = group_evaluation.evaluate_group_models(context, requests, loads, temp_directory)
            audits = {}
            for name, load in loads.items():
                waiver = _build_waiver(context, selected[name], load.report, names, audit_info)
                loads[name] = replace(load, waiver=waiver)
                audits[name] = (
                    replace(audit_info, action=waiver.action)
                    if waiver
                    else AuditInfo(Action.RERUN, request.who)
                )
            loads = outcomes.resolve_group_outcome(context, requests, loads)
            if publication.is_quarantined(loads):
                loads = _exclude_closed_loads(request, names, selected, loads)
            publication.commit_loads(context, loads, audits)
        return [
            redact_report(context.project, steps.get_load_report(context, member_request))
            for member_request in requests
        ]


def _require_releasable(context: RunContext, load: EvaluatedLoad, blank_bad_values: bool) -> None:
    name, load_date = load.report.dataset, load.report.date
    if load.blocking_errors:
        refetch = context.get_history(name).format_command("rerun", load_date, "--refetch")
        raise UnreleasableLoadError(
            f"{name} {load_date} cannot be released. "
            f"{' '.join(load.blocking_errors)} Once the export is fixed: {refetch}"
        )
    if load.unconverted and not blank_bad_values:
        raise UnreleasableLoadError(
            "\n  ".join(["These values did not convert, and would become NULL:", *load.unconverted])
            + "\nFix the column's type and rerun, or add --blank-bad-values to agree to that."
        )


def _build_waiver(
    context: RunContext, stored: Load, report: Report, names: Sequence[str], audit: AuditInfo
) -> waivers.Waiver | None:
    """Return the waiver that releasing the datasets `names` gives the load `stored`, if any."""
    if stored.dataset in names:
        failures = waivers.list_failure_keys(report)
        return waivers.Waiver(audit.action, audit.who, audit.reason, failures)
    history = context.get_history(stored.dataset)
    # The failures of a released member's published load are in the reports of the others.
    failures = tuple(
        waivers.get_failure_key(report, result) for result in report.failed if result.table in names
    )
    if stored.state in (LoadState.RETRACTED, LoadState.REPLACED):
        failures += waivers.list_failure_keys(history.read_stored_report(stored))
    elif stored.state == LoadState.HELD and not failures:
        return None
    if previous := history.find_waiver(stored.load_date, stored.digest):
        return replace(previous, failures=previous.failures + failures)
    return waivers.Waiver(Action.RELEASE, audit.who, audit.reason, failures)


def _exclude_closed_loads(
    request: LoadRequest,
    names: Sequence[str],
    selected: Mapping[str, Load],
    loads: Mapping[str, EvaluatedLoad],
) -> dict[str, EvaluatedLoad]:
    """Return the `loads` that can stay held. Raise LoadStateError if a released one cannot."""
    held = {name: load for name, load in loads.items() if selected[name].state == LoadState.HELD}
    for name in names:
        if name in loads and name not in held:
            problems = [item.message for item in loads[name].report.failed if item.type == "group"]
            raise LoadStateError(
                f"{name} {request.load_date} cannot be released yet. {' '.join(problems)} "
                "Fix or release that member first."
            )
    return held


def discard_loads(context: RunContext, request: LoadRequest, reason: str) -> list[Report]:
    """Close the held and missing loads of a group's date without publishing them."""
    audit_info, load_date = (
        _build_audit_info(request.who, Action.DISCARD, reason),
        request.load_date,
    )
    members = groups.list_members(context.project, request.dataset_name)
    with groups.lock_members(context, request.dataset_name):
        histories = [
            history
            for history in map(context.get_history, members)
            if load_date in history.list_open_dates()
        ]
        if not histories:
            raise _build_state_error(context, request, "Only a held or missing load is discarded.")
        reports = []
        with context.store.commit():
            for history in histories:
                load = transitions.record_closure(
                    history, load_date, LoadState.DISCARDED, audit_info
                )
                notes = [history.describe_dashboard_state(load_date)]
                reports.append(replace(history.build_report(load), notes=notes))
        return [redact_report(context.project, report) for report in reports]


def retract_loads(context: RunContext, request: LoadRequest, reason: str) -> list[Report]:
    """Remove a group's published loads from the tables and the baseline, and keep their files."""
    audit_info, store = _build_audit_info(request.who, Action.RETRACT, reason), context.store
    with (
        groups.lock_members(context, request.dataset_name),
        store.create_temp_directory() as temp_directory,
        store.lock(),
    ):
        if not (loads := groups.list_live_loads(context, request)):
            raise _build_state_error(context, request, "Only a published load is retracted.")
        removals = {
            load.dataset: Candidate(table, None)
            for load in loads
            if (table := store.get_table(load.dataset))
        }
        effects = [
            models.evaluate_without_load(
                group_evaluation.with_other_candidates(context, removals, load.dataset),
                replace(request, dataset_name=load.dataset),
                temp_directory,
            )
            for load in loads
        ]
        with store.commit():
            retracted = [
                transitions.record_retraction(
                    context.get_history(load.dataset), load, audit_info, changes
                )
                for load, changes in zip(loads, effects, strict=True)
            ]
        return [
            redact_report(context.project, context.get_history(load.dataset).build_report(load))
            for load in retracted
        ]


def annotate_table(
    project: Project,
    store: Store,
    note_type: Literal["note", "investigating", "resolved"],
    table: str,
    text: str,
    who: str,
    note_date: date | None = None,
) -> None:
    """Add a note for charts, or start or end an investigation of a table or a group."""
    table_names = [
        *project.datasets,
        *project.models,
        *(project.metrics if note_type == "note" else ()),
    ]
    tables = project.expand_names([table]) if table in project.groups else [table]
    if tables[0] not in table_names:
        raise AnnotationTargetError(
            f"There is no table `{table}`. {suggest_name(table, table_names)}"
        )
    if not text.strip():
        raise MissingReasonError(
            "The text must not be empty. Say in a few words what this is about."
        )
    note_date = note_date or get_current_time().astimezone(project.zone).date()
    with store.commit():
        if note_type == "resolved":
            tables = [name for name in tables if name in list_investigations(store)]
        if not tables:
            raise AnnotationTargetError(f"{table} is not under investigation.")
        for name in tables:
            note = Note(note_type, name, note_date, text.strip(), who, format_current_time())
            store.ledger.add_note(note)
            if note_type != "note":
                tags = (project.datasets.get(name) or project.models[name]).tags
                messages.enqueue_investigation_alert(store, note, tags)


def list_investigations(store: Store) -> dict[str, Note]:
    """Return the open investigation of each table that has one."""
    latest = {note.table_name: note for note in store.ledger.list_notes() if note.kind != "note"}
    return {table: note for table, note in latest.items() if note.kind == "investigating"}


def _build_audit_info(who: str, action: Action, reason: str) -> AuditInfo:
    if not reason.strip():
        raise MissingReasonError("Give a reason: it is recorded with the decision.")
    return AuditInfo(action, who, reason.strip())


def _build_state_error(context: RunContext, request: LoadRequest, rule: str) -> UsageError:
    name = context.project.expand_names([request.dataset_name])[0]
    report = context.get_history(name).find_report(request.load_date)
    return LoadStateError(
        f"{request.dataset_name} {request.load_date} is "
        f"{report.outcome if report else 'not loaded'}. {rule}"
    )
