"""Read-only queries over one dataset's loads: the state of each date, and its report."""

import shlex
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import date, datetime, tzinfo
from itertools import groupby

from nightgate.checks.results import Decision, Outcome, Report
from nightgate.core.formatting import format_count
from nightgate.core.records import DECISION_ACTIONS, Load, LoadState
from nightgate.core.schedule import DAY, Schedule, get_max_date, iter_dates
from nightgate.core.sql import escape_glob, literal
from nightgate.quarantine.evidence import find_failing_rows_file
from nightgate.quarantine.states import OPEN_STATES
from nightgate.quarantine.waivers import WAIVER_KEY, Waiver
from nightgate.warehouse.ledger.database import REPORT_KEY
from nightgate.warehouse.store import Store
from nightgate.warehouse.tables.definitions import Mode

OUTCOMES: dict[LoadState, Outcome] = {
    LoadState.HELD: "quarantined",
    LoadState.LIVE: "published",
    LoadState.MISSING: "missing",
    LoadState.RETRACTED: "retracted",
    LoadState.DISCARDED: "discarded",
}
STATE_PRIORITIES = {LoadState.HELD: 2, LoadState.LIVE: 1}


def get_outcome(load: Load) -> Outcome:
    return "released" if load.state == LoadState.LIVE and load.released else OUTCOMES[load.state]


def select_current_load(versions: list[Load]) -> Load | None:
    """Return the load that determines a date's state: held, else live, else the last changed."""
    current = [load for load in versions if load.state in OUTCOMES]
    current.sort(key=lambda load: (STATE_PRIORITIES.get(load.state, 0), load.last_event))
    return current[-1] if current else None


@dataclass(frozen=True)
class LoadHistory:
    """The loads of the dataset `name` at the time `now`."""

    store: Store
    name: str
    mode: Mode
    schedule: Schedule
    zone: tzinfo
    now: datetime
    tags: tuple[str, ...] = ()
    project_option: str = ""
    """The command-line option that selects the project, if one is needed."""
    group: str | None = None

    def list_versions(self, load_date: date) -> list[Load]:
        return self.store.ledger.list_loads(self.name, load_date, load_date)

    def find_load(self, load_date: date, *states: LoadState) -> Load | None:
        """Return the most recently changed load of `load_date` that is in one of `states`."""
        return next(
            (load for load in self.list_versions(load_date)[::-1] if load.state in states), None
        )

    def find_current_load(self, load_date: date) -> Load | None:
        return select_current_load(self.list_versions(load_date))

    def get_loads_by_date(self, first: date = date.min, last: date = date.max) -> dict[date, Load]:
        """Return the current load of each date from `first` to `last`, oldest first."""
        loads = self._exclude_premature(self.store.ledger.list_loads(self.name, first, last))
        groups = groupby(loads, lambda load: load.load_date)
        return {key: load for key, group in groups if (load := select_current_load(list(group)))}

    def get_premature_dates(self) -> list[date]:
        """Return the dates that are recorded as missing but not due, because a clock was ahead."""
        loads = self.store.ledger.list_loads(self.name, self._get_latest_due_date() + DAY)
        return [load.load_date for load in loads if load.state == LoadState.MISSING]

    def _get_latest_due_date(self) -> date:
        return self.schedule.get_latest_due_date(self.now, self.zone)

    def _exclude_premature(self, loads: Iterable[Load]) -> list[Load]:
        due = self._get_latest_due_date()
        return [load for load in loads if load.state != LoadState.MISSING or load.load_date <= due]

    def describe_future_loads(self) -> str:
        """Return a warning about live loads dated in the future, or "" if there are none."""
        loads = self.store.ledger.list_loads(self.name, get_max_date(self.now, self.zone) + DAY)
        if not (dates := [load.load_date for load in loads if load.state == LoadState.LIVE]):
            return ""
        effect = "" if self.mode == "append" else ", and it overrides every earlier load"
        return (
            f"The published load for {dates[-1]} has a date in the future{effect}. "
            f"To remove it: {self.format_command('retract', dates[-1], '--reason WHY')}"
        )

    def get_latest_live_load(self, before: date = date.max) -> Load | None:
        return next(self.store.ledger.iter_loads_before(self.name, before, LoadState.LIVE), None)

    def list_open_dates(self) -> dict[date, LoadState]:
        """Return the held and missing dates. An expected date that never ran is missing."""
        loads = self.store.ledger.iter_loads_before(self.name, date.max, *OPEN_STATES)
        states = {load.load_date: load.state for load in self._exclude_premature(loads)}
        known_dates = self.store.ledger.list_dates(self.name)
        if known_dates and len(known_dates) <= (known_dates[-1] - known_dates[0]).days:
            last = min(known_dates[-1], self._get_latest_due_date())
            gaps = set(iter_dates(known_dates[0], last)).difference(known_dates)
            states |= dict.fromkeys(filter(self.schedule.is_expected, gaps), LoadState.MISSING)
        return dict(sorted(states.items()))

    def list_blocking_dates(self) -> dict[date, LoadState]:
        """Return the open dates that affect the table. A newer snapshot overrides older ones."""
        states = self.list_open_dates()
        newest = self.get_latest_live_load(before=get_max_date(self.now, self.zone) + DAY)
        if self.mode == "snapshot" and newest:
            return {key: state for key, state in states.items() if key >= newest.load_date}
        return states

    def describe_dashboard_state(self, load_date: date) -> str:
        """Describe the data that the dashboard shows instead of the load of `load_date`."""
        newest, prefix = self.get_latest_live_load(), "The dashboard still shows"
        if live := self.find_load(load_date, LoadState.LIVE):
            return f"{prefix} the earlier load of {load_date} ({_format_row_count(live)})."
        if newest is None:
            return f"The dashboard has no {self.name} data yet."
        if self.mode == "snapshot":
            return f"{prefix} the snapshot of {newest.load_date} ({_format_row_count(newest)})."
        if newest.load_date > load_date:
            return f"The dashboard shows {self.name} up to {newest.load_date}, without {load_date}."
        return f"{prefix} {self.name} up to {newest.load_date}."

    def read_stored_report(self, load: Load) -> Report:
        stored = self.store.ledger.get_metadata(load, REPORT_KEY)
        return Report.from_dict(stored) if stored else Report(self.name, load.load_date, "missing")

    def find_waiver(self, load_date: date, digest: str) -> Waiver | None:
        """Return the waiver of the held load of `load_date`, if its export has `digest`."""
        held = self.find_load(load_date, LoadState.HELD)
        if not (held and held.digest == digest):
            return None
        stored = self.store.ledger.get_metadata(held, WAIVER_KEY)
        return Waiver.from_dict(stored) if stored else None

    def is_held_by_group(self, load: Load) -> bool:
        """Return whether `load` is held only because of another member of its group."""
        if not self.group or load.state != LoadState.HELD:
            return False
        return {result.type for result in self.read_stored_report(load).failed} == {"group"}

    def build_report(self, load: Load) -> Report:
        """Return the report of `load` with its current outcome, decisions and next commands."""
        report = self.read_stored_report(load)
        notes = [self.describe_dashboard_state(load.load_date)] if load.state in OPEN_STATES else []
        age_days = self.schedule.get_age_days(load.load_date, self.now, self.zone)
        return replace(
            report,
            outcome=get_outcome(load),
            notes=report.notes + notes,
            provisional=load.state == LoadState.LIVE and self.schedule.is_provisional(age_days),
            decisions=[
                Decision(event.action, event.who, event.created_at, event.reason)
                for event in self.store.ledger.list_events(self.name, load.load_date)
                if event.action in DECISION_ACTIONS
            ],
            next_commands=self._list_next_commands(load),
        )

    def find_report(self, load_date: date) -> Report | None:
        """Return the report of the date, or None if it has no load and is not open."""
        if load := self.find_current_load(load_date):
            return self.build_report(load)
        if load_date not in self.list_open_dates():
            return None
        notes = ["No run has taken this date.", self.describe_dashboard_state(load_date)]
        commands = [self.format_command("rerun", load_date)]
        return Report(self.name, load_date, "missing", notes=notes, next_commands=commands)

    def format_command(self, verb: str, load_date: date, options: str = "") -> str:
        arguments = [
            "nightgate",
            verb,
            shlex.quote(self.name),
            str(load_date),
            options,
            self.project_option,
        ]
        return " ".join(filter(None, arguments))

    def _list_next_commands(self, load: Load) -> list[str]:
        refetch = ("rerun", "--refetch", "once the source has sent a good export")
        discard = ("discard", "--reason WHY", "to do without this load")
        rerun = ("rerun", "", "after a change to the suite")
        release = ("release", "--reason WHY", "if the data is right after all")
        choices = {
            LoadState.HELD: [refetch, rerun, release, discard],
            LoadState.MISSING: [refetch, discard],
            LoadState.RETRACTED: [("release", "--reason WHY", "to bring it back")],
        }
        target = self
        if self.group and self.is_held_by_group(load):
            target = replace(self, name=self.group)
            choices[LoadState.HELD] = [("show", "", "the other members"), refetch, discard]
        commands = [
            f"{target.format_command(verb, load.load_date, options)}  # {comment}"
            for verb, options, comment in choices.get(load.state, [])
        ]
        if file := find_failing_rows_file(self.store, load):
            is_local = file.is_relative_to(file.cwd()) and not self.project_option
            path = escape_glob(file.relative_to(file.cwd()) if is_local else file)
            query = f"FROM {literal(path)}"
            is_shell_safe = not set(query) & set('"$`\\!')
            arguments = ["nightgate sql", f'"{query}"' if is_shell_safe else shlex.quote(query)]
            commands.insert(
                0, f"{' '.join([*arguments, self.project_option]).strip()}  # failing rows"
            )
        return commands


def _format_row_count(load: Load) -> str:
    return format_count(load.row_count or 0, "row")
