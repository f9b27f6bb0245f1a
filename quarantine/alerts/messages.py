"""The alerts for a load that is held, missing, changed or recovered."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from typing import Any, Literal, Self

from nightgate.checks.results import CheckResult, Report
from nightgate.checks.thresholds import to_decimal
from nightgate.core.formatting import format_count, format_list, format_number
from nightgate.core.records import ATTEMPT_ACTIONS, Action, Load, LoadState, Note
from nightgate.core.schedule import DAY
from nightgate.quarantine.load_history import LoadHistory, get_outcome
from nightgate.warehouse.store import Store

MAX_LISTED_CHECKS = 8
INITIAL_REMINDER_STREAKS = (1, 2, 4)
REMINDER_INTERVAL_LOADS = 7
ACTIONS_HEADING = "What to do:"
# Apprise's types of notification, in increasing order of severity.
AlertLevel = Literal["info", "success", "warning", "failure"]
# The `Alert` attribute for each key of the stored JSON.
STORED_FIELDS = {
    "dataset": "dataset",
    "headline": "headline",
    "lines": "lines",
    "plain": "stakeholder_text",
    "tags": "tags",
    "quiet": "is_repeat",
    "level": "level",
    "load_date": "load_date",
    "load_state": "load_state",
    "dashboard_state": "dashboard_state",
    "group": "group",
    "held_by_group": "is_held_by_group",
}


@dataclass(frozen=True)
class Alert:
    dataset: str
    headline: str
    lines: list[str]
    """The details for engineers."""
    stakeholder_text: str = ""
    """If empty, stakeholders do not receive the alert."""
    tags: list[str] = field(default_factory=list)
    is_repeat: bool = False
    """If true, the alert is listed in a summary, but does not trigger one."""
    level: AlertLevel = "warning"
    load_date: str | None = None
    """For a held or missing load. This and the next two fields are checked again at delivery."""
    load_state: str | None = None
    dashboard_state: str = ""
    group: str | None = None
    is_held_by_group: bool = False
    """If true, the alert is merged into that of the member that holds the group."""

    def to_dict(self) -> dict[str, Any]:
        return {key: getattr(self, name) for key, name in STORED_FIELDS.items()}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        return cls(**{STORED_FIELDS[key]: value for key, value in stored.items()})


def refresh_alert(alert: Alert, histories: Mapping[str, LoadHistory]) -> Alert | None:
    """Return `alert` updated to the current state, or None for an outdated recovery alert."""
    if alert.level == "info":
        # Opsgenie and others create no alert for `info`, which stored alerts can have.
        alert = replace(alert, level="warning")
    if (history := histories.get(alert.dataset)) is None:
        return alert
    if alert.level == "success":
        if history.list_blocking_dates():
            return None
        return replace(build_recovery_alert(history, None), tags=alert.tags)
    if alert.load_date is None:
        return alert
    load_date = date.fromisoformat(alert.load_date)
    load = history.find_current_load(load_date)
    if load and load.state != alert.load_state:
        state = load.state if load.state == LoadState.HELD else get_outcome(load)
        change = f"was {alert.load_state}, and is now {state}"
        return replace(
            alert,
            headline=f"{alert.dataset} {load_date} {change}",
            lines=[f"For details: {history.format_command('show', load_date)}"],
            stakeholder_text=f"The {alert.dataset} data for {load_date} {change}.",
            level="warning",
            group=None,
        )
    previous, current = alert.dashboard_state, history.describe_dashboard_state(load_date)
    lines = [current if line == previous else line for line in alert.lines]
    return replace(
        alert, lines=lines, stakeholder_text=alert.stakeholder_text.replace(previous, current)
    )


def enqueue_alert(history: LoadHistory, alert: Alert) -> None:
    """Add `alert` to the outbox, with the dataset's tags."""
    history.store.ledger.enqueue_alert(replace(alert, tags=[*history.tags, *alert.tags]).to_dict())


def enqueue_investigation_alert(store: Store, note: Note, tags: Sequence[str]) -> None:
    """Alert that the investigation in `note` has started or ended."""
    negation = "" if note.kind == "investigating" else "no longer "
    headline = f"{note.table_name} is {negation}under investigation"
    lines, text = [f"{note.who}: {note.text}"], f"{headline}: {note.text}"
    store.ledger.enqueue_alert(Alert(note.table_name, headline, lines, text, [*tags]).to_dict())


def build_open_load_alert(history: LoadHistory, load: Load) -> Alert:
    """Return the alert for a held or missing `load`."""
    name, load_date, report = history.name, load.load_date, history.build_report(load)
    streak = _count_failure_streak(history, load, report)
    suffix = f" ({streak} nights running)" if streak > 1 else ""
    commands, dashboard_state = report.next_commands, history.describe_dashboard_state(load_date)
    if history.is_held_by_group(load):
        description = f"is being held back with the rest of {history.group}"
    elif load.state == LoadState.HELD:
        description = "looks wrong, so it is being held back"
        commands = [history.format_command("show", load_date), *commands]
    else:
        # The export may exist: a date is also missing if it was not run, or could not be read.
        description = "has not been loaded"
    return Alert(
        name,
        f"{name} {load_date} is {load.state}{suffix}",
        [*_format_findings(report), *report.notes, *_format_actions(*commands)],
        f"The {name} data for {load_date} {description}{suffix}. {dashboard_state}",
        _collect_tags(report.failed),
        is_repeat=not _is_reminder(streak),
        level="failure",
        load_date=str(load_date),
        load_state=load.state,
        dashboard_state=dashboard_state,
        group=history.group,
        is_held_by_group=history.is_held_by_group(load),
    )


def _format_actions(*commands: str) -> list[str]:
    return [ACTIONS_HEADING, *(f"  {command}" for command in commands)]


def _is_reminder(streak: int) -> bool:
    return streak in INITIAL_REMINDER_STREAKS or streak % REMINDER_INTERVAL_LOADS == 0


def build_report_only_alert(history: LoadHistory, load: Load, report: Report) -> Alert:
    name, load_date = history.name, report.date
    return Alert(
        name,
        f"{name} {load_date} failed its checks, and was published (report-only)",
        [*_format_findings(report), *_format_actions(history.format_command("show", load_date))],
        f"The {name} data for {load_date} is on the dashboard, but it looks wrong. "
        "Treat it with care.",
        _collect_tags(report.failed),
        is_repeat=not _is_reminder(_count_failure_streak(history, load, report)),
    )


def build_new_warnings_alert(history: LoadHistory, report: Report) -> Alert | None:
    """Return an alert for the warnings in `report` that the preceding load lacked, if any."""
    name, load_date, ledger = history.name, report.date, history.store.ledger
    earlier_loads = ledger.iter_loads_before(name, load_date, LoadState.LIVE, LoadState.HELD)
    previous = history.find_load(load_date, LoadState.LIVE) or next(earlier_loads, None)
    known = {r.name for r in history.read_stored_report(previous).warnings} if previous else set()
    if not (new := [result for result in report.warnings if result.name not in known]):
        return None
    headline = f"{name} {load_date} was published with {format_count(len(new), 'new warning')}"
    lines = [
        *_format_results(report, new),
        *_format_actions(history.format_command("show", load_date)),
    ]
    return Alert(name, headline, lines, tags=_collect_tags(new))


def build_change_alert(
    name: str, load_date: date, action: Action, lines: list[str], summary: str
) -> Alert:
    """Return the alert for an `action` that changed the published data of dataset `name`."""
    if action in ATTEMPT_ACTIONS:
        verb, text = "restated", f"numbers for {load_date} were corrected"
    elif action == Action.RETRACT:
        verb, text = "retracted", f"data for {load_date} was taken off the dashboard"
    else:
        verb, text = "released", f"data for {load_date} was looked at, and is now on the dashboard"
    return Alert(name, f"{name} {load_date} was {verb}", lines, f"The {name} {text}. {summary}")


def build_recovery_alert(history: LoadHistory, closed: Report | None) -> Alert:
    """Return the alert that no date is blocking. `closed` is the report of the last that was."""
    name, newest = history.name, history.get_latest_live_load()
    content = f"{name} up to {newest.load_date}" if newest else f"no {name} yet"
    text = f"No {name} load is held or missing any more. The dashboard has {content}."
    tags = _collect_tags(closed.checks) if closed else []
    return Alert(name, f"{name} is well again", [text], text, tags, level="success")


def describe_metric_changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> str:
    """Describe the change of each metric. A date without a load has an empty mapping."""
    changes = []
    for name in {**before, **after}:
        old, new = (to_decimal(side.get(name) if side else 0) for side in (before, after))
        if old is not None and new is not None:
            percentage = f" ({(new - old) / abs(old):+.1%})" if old and new and new != old else ""
            old_text = format_number(old) if before else "none"
            new_text = format_number(new) if after else "none"
            changes.append(f"{name} from {old_text} to {new_text}{percentage}")
    return f"Change: {'; '.join(changes)}."


def _count_failure_streak(history: LoadHistory, load: Load, report: Report) -> int:
    """Count the consecutive expected dates up to `load` with its state and its failed checks."""
    failed = {result.name for result in report.failed}
    streak, load_date = 1, load.load_date - DAY
    while (earlier := history.find_current_load(load_date)) or not history.schedule.is_expected(
        load_date
    ):
        if earlier:
            names = {result.name for result in history.read_stored_report(earlier).failed}
            if earlier.state != load.state or not failed <= names:
                break
            streak += 1
        load_date -= DAY
    return streak


def _format_findings(report: Report) -> list[str]:
    lines = [cause.message for cause in report.causes]
    if report.failed:
        lines += [f"{report.failed_count} of {report.total_checks} checks failed:"]
        lines += _format_results(report, report.failed)
    if report.warnings:
        lines += [f"Warnings: {format_list(result.name for result in report.warnings)}."]
    return lines


def _format_results(report: Report, results: list[CheckResult]) -> list[str]:
    lines = [f"- {r.name}: {report.summarize_result(r)}" for r in results[:MAX_LISTED_CHECKS]]
    omitted_count = len(results) - len(lines)
    return [*lines, f"- and {omitted_count} more"] if omitted_count else lines


def _collect_tags(results: list[CheckResult]) -> list[str]:
    return sorted({tag for result in results for tag in result.tags})
