"""Recording each change of a load's state: its files, ledger rows and alerts, in one commit.

Each function raises `IllegalTransitionError`, and changes nothing, if `states.TRANSITIONS` does not
allow the change. The caller holds the dataset's lock.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import Any

from nightgate.checks.results import Report
from nightgate.core.records import DECISION_ACTIONS, Action, Load, LoadState
from nightgate.quarantine import evidence
from nightgate.quarantine.alerts import messages
from nightgate.quarantine.evaluated_load import EvaluatedLoad, ModelChanges
from nightgate.quarantine.load_history import LoadHistory
from nightgate.quarantine.states import OPEN_STATES, apply_transition
from nightgate.warehouse.ledger.database import COLUMN_TYPES_KEY, METRICS_KEY, REPORT_KEY
from nightgate.warehouse.store import Commit
from nightgate.warehouse.tables import derived
from nightgate.warehouse.tables.definitions import Table

FAILING_MODEL_PREFIX = "failing:"


@dataclass(frozen=True)
class AuditInfo:
    """The action that changes a load, who performed it and, for a decision, why."""

    action: Action
    who: str
    reason: str = ""

    @property
    def is_decision(self) -> bool:
        return self.action in DECISION_ACTIONS


def record_quarantine(history: LoadHistory, candidate: EvaluatedLoad, audit: AuditInfo) -> None:
    """Hold `candidate` with its evidence, and alert unless it was already held."""
    store = history.store
    with store.commit() as commit:
        previous = history.find_load(candidate.report.date, LoadState.HELD)
        load = _record_evaluation(history, candidate, LoadState.HELD, audit)
        if candidate.waiver:
            metadata = candidate.waiver.to_metadata()
            store.ledger.put_metadata({(load.id, key): metadata[key] for key in metadata})
        evidence.store_evidence(commit, load, candidate)
        if previous is None or previous.id != load.id:
            messages.enqueue_alert(history, messages.build_open_load_alert(history, load))
    if not candidate.failing_rows:
        # An earlier evaluation of the same export may have stored failing rows.
        (store.get_evidence_directory(load) / evidence.FAILING_ROWS_FILE).unlink(missing_ok=True)


def record_publication(history: LoadHistory, candidate: EvaluatedLoad, audit: AuditInfo) -> None:
    """Make `candidate` the live load of its date, and add it to the baseline if it is accepted."""
    staged, table, report = candidate.staged, candidate.table, candidate.report
    assert staged and table and isinstance(staged.data, Path)
    load_date, ledger = report.date, history.store.ledger
    waiver = candidate.waiver if report.outcome == "released" else None
    is_release = waiver is not None
    accepted = waiver.action == Action.NEW_NORMAL if waiver else report.passed
    # A run publishes a load that was released earlier, once the rest of its group passes.
    cause = AuditInfo(waiver.action, waiver.who, waiver.reason) if waiver else audit
    is_report_only = not (report.passed or is_release)
    with history.store.commit() if is_report_only else _commit_with_recovery(history) as commit:
        replaced = history.find_load(load_date, LoadState.LIVE)
        warning = messages.build_new_warnings_alert(history, report)
        if replaced:
            evidence.store_published_rows(commit, replaced)
            if replaced.digest != candidate.export.digest:
                apply_transition(ledger, replaced, LoadState.REPLACED, audit.action)
        if replaced or is_release:
            notes = _enqueue_change_alert(
                history, load_date, cause, replaced, candidate.metrics, candidate.models
            )
            candidate = replace(candidate, report=replace(report, notes=report.notes + notes))
        load = _record_evaluation(history, candidate, LoadState.LIVE, audit)
        ledger.update_load(load, accepted=accepted, released=is_release, rows=staged.row_count)
        ledger.set_baseline_resets(load, candidate.reset_keys if accepted and is_release else ())
        if not report.passed or report.rows_set_aside:
            evidence.store_evidence(commit, load, candidate)
        rewritten = candidate.rewritten_files
        for key in rewritten.keys() - {str(load_date)}:
            commit.put(table.name, key, Path(rewritten[key]), at_once=True)
        commit.put(table.name, str(load_date), staged.data, at_once=bool(rewritten))
        commit.define_table(table)
        commit_model_changes(commit, candidate.models)
        if is_report_only:
            messages.enqueue_alert(history, messages.build_report_only_alert(history, load, report))
        elif warning and not is_release:
            messages.enqueue_alert(history, warning)


def record_missing(history: LoadHistory, load_date: date, reason: str, audit: AuditInfo) -> None:
    """Record that `load_date` has no export, and alert unless it was already missing."""
    ledger = history.store.ledger
    with history.store.commit():
        previous = ledger.add_load(history.name, load_date)
        report = Report(history.name, load_date, "missing", notes=[reason])
        ledger.put_metadata({(previous.id, REPORT_KEY): report.to_dict()})
        load = _record_event(history, previous, LoadState.MISSING, audit, report)
        if previous.state != LoadState.MISSING:
            messages.enqueue_alert(history, messages.build_open_load_alert(history, load))


def record_closure(
    history: LoadHistory, load_date: date, state: LoadState, audit: AuditInfo
) -> Load:
    """Move the held or missing load of `load_date` to `state`. Create it if the date never ran."""
    with _commit_with_recovery(history):
        load = history.find_load(load_date, *OPEN_STATES)
        load = load or history.store.ledger.add_load(history.name, load_date)
        return _record_event(history, load, state, audit, history.read_stored_report(load))


def record_retraction(
    history: LoadHistory, load: Load, audit: AuditInfo, models: ModelChanges
) -> Load:
    """Remove the live `load` from its table, and keep its rows in quarantine."""
    with history.store.commit() as commit:
        evidence.store_published_rows(commit, load)
        commit.put_empty(load.dataset, str(load.load_date))
        _save_model_results(commit, models)
        notes = _enqueue_change_alert(history, load.load_date, audit, load, {}, models)
        report = history.read_stored_report(load)
        report = replace(report, notes=notes, quoted_results=list(models.failed_results))
        history.store.ledger.put_metadata({(load.id, REPORT_KEY): report.to_dict()})
        return _record_event(history, load, LoadState.RETRACTED, audit, report)


def commit_model_changes(commit: Commit, models: ModelChanges) -> None:
    """Add the references, SQL, rows and check failures in `models` to `commit`."""
    for reference in models.references.values():
        derived.save_reference(commit, reference)
    for view in models.views:
        commit.define_view(view)
    _save_model_results(commit, models)


def _save_model_results(commit: Commit, models: ModelChanges) -> None:
    for name, version in models.derived_versions.items():
        derived.save_derived_version(commit, name, version)
    for name, checks in models.failing.items():
        commit.store.ledger.set_setting(FAILING_MODEL_PREFIX + name, checks or None)


@contextmanager
def _commit_with_recovery(history: LoadHistory) -> Iterator[Commit]:
    """Yield a commit that enqueues a recovery alert if it closes the last blocking date."""
    with history.store.commit() as commit:
        blocking_dates = history.list_blocking_dates()
        load = history.find_current_load(max(blocking_dates)) if blocking_dates else None
        report = history.read_stored_report(load) if load else None
        yield commit
        if blocking_dates and not history.list_blocking_dates():
            messages.enqueue_alert(history, messages.build_recovery_alert(history, report))


def _record_evaluation(
    history: LoadHistory, candidate: EvaluatedLoad, state: LoadState, audit: AuditInfo
) -> Load:
    """Store `candidate` in `state`, and supersede any other open load of its date."""
    ledger, report, export = history.store.ledger, candidate.report, candidate.export
    for other in history.list_versions(report.date):
        if other.state in OPEN_STATES and other.digest != export.digest:
            apply_transition(ledger, other, LoadState.SUPERSEDED, audit.action)
    load = ledger.add_load(
        history.name, report.date, export.digest, export.size_bytes, candidate.age_days
    )
    metadata = candidate.measurements | {
        REPORT_KEY: report.to_dict(),
        COLUMN_TYPES_KEY: candidate.staged.columns if candidate.staged else None,
        METRICS_KEY: candidate.metrics,
    }
    ledger.delete_measurements(load)
    ledger.put_metadata({(load.id, key): value for key, value in metadata.items()})
    ledger.put_metadata(candidate.backfilled_measurements)
    ledger.update_load(load, rows=report.rows, accepted=False, released=False)
    return _record_event(history, load, state, audit, report)


def _record_event(
    history: LoadHistory, load: Load, state: LoadState, audit: AuditInfo, report: Report
) -> Load:
    details = {
        "outcome": report.outcome,
        "rows": report.rows,
        "passed": report.passed if report.checks else None,
        "total_checks": report.total_checks,
        "failed_count": report.failed_count,
        "warning_count": report.warning_count,
    }
    load = apply_transition(history.store.ledger, load, state, audit.action)
    history.store.ledger.add_event(load, audit.action, audit.who, audit.reason, details)
    return load


def _enqueue_change_alert(
    history: LoadHistory,
    load_date: date,
    audit: AuditInfo,
    previous: Load | None,
    metrics: dict[str, Any],
    models: ModelChanges,
) -> list[str]:
    """Alert that published data changed, and return the lines that describe the change."""
    old_metrics = history.store.ledger.get_metadata(previous, METRICS_KEY) if previous else {}
    summary = " ".join(
        [messages.describe_metric_changes(old_metrics, metrics), *models.metric_changes]
    )
    tables = Table(history.name, {}, history.mode).view_names + [v.name for v in models.views]
    notes = [summary, f"It touches {load_date} in {', '.join(tables)}.", *models.effects]
    lines = [f"Decided by {audit.who}: {audit.reason}", *notes] if audit.is_decision else notes
    alert = messages.build_change_alert(history.name, load_date, audit.action, lines, summary)
    messages.enqueue_alert(history, alert)
    return notes
