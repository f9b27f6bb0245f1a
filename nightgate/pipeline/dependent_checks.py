"""Evaluate published loads again when a dataset that their checks read has changed."""

import hashlib
import shlex
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property

from nightgate.checks.base import Check
from nightgate.checks.results import CheckResult
from nightgate.config import lineage
from nightgate.config.project import Project
from nightgate.core.formatting import format_count, format_list
from nightgate.core.records import Load, LoadState
from nightgate.core.schedule import DAY
from nightgate.pipeline.context import RunContext
from nightgate.pipeline.published_loads import iter_failures
from nightgate.pipeline.table_resolver import open_session
from nightgate.quarantine.alerts import messages
from nightgate.quarantine.stale_reasons import set_stale_reason
from nightgate.warehouse.store import Commit

FAILURES_PREFIX = "dependent_failures:"
LAST_EVENT_KEY = "dependent_checks_last_event"
STALE_CAUSE = "dependent_checks"

type Failures = dict[str, list[str]]
"""The names of the failing checks, by ISO load date."""


def reevaluate_dependent_checks(project: Project, commit: Commit) -> None:
    """Mark the datasets whose checks `commit` breaks as stale, and clear those that pass again."""
    context = RunContext(project, commit.store, persist=False)
    changed_dates = _collect_changed_dates(commit)
    for name in project.datasets:
        _DependentDataset(context, name, changed_dates).update_failures(commit.changed_keys)


def _collect_changed_dates(commit: Commit) -> defaultdict[str, set[date]]:
    """Return the dates that `commit` publishes or retracts, by dataset.

    A migration, a repair or a rename writes files too, but changes no rows and adds no event.
    """
    ledger, changed_dates = commit.store.ledger, defaultdict[str, set[date]](set)
    last_event_id = ledger.get_last_event_id()
    for event in ledger.list_events_after(ledger.get_setting(LAST_EVENT_KEY, last_event_id)):
        if str(event.load_date) in commit.changed_keys.get(event.dataset, ()):
            changed_dates[event.dataset].add(event.load_date)
    ledger.set_setting(LAST_EVENT_KEY, last_event_id)
    return changed_dates


@dataclass
class _DependentDataset:
    """The dataset `name`, whose checks may read other datasets, its parents."""

    context: RunContext
    name: str
    changed_dates: Mapping[str, set[date]]

    @cached_property
    def parents_by_check(self) -> dict[str, list[str]]:
        project = self.context.project
        others = project.datasets.keys() - {self.name}
        return {
            check.title: parents
            for check in project.datasets[self.name].checks
            if check.severity == "error"
            and (parents := sorted(lineage.get_check_inputs(project, [check]) & others))
        }

    @cached_property
    def checks(self) -> list[Check]:
        checks = self.context.get_dataset(self.name).checks
        return [check for check in checks if check.title in self.parents_by_check]

    @cached_property
    def live_loads(self) -> dict[str, Load]:
        """The loads that dashboards see, by ISO date."""
        loads = self.context.store.ledger.get_live_loads(self.name)
        if self.context.get_dataset(self.name).mode == "snapshot" and loads:
            return {max(loads): loads[max(loads)]}
        return loads

    def update_failures(self, changed_tables: Container[str]) -> None:
        store = self.context.store
        recorded = store.ledger.get_setting(FAILURES_PREFIX + self.name, {})
        previous: Failures = recorded.get("failures", {})
        if not (previous or self.checks):
            return
        digest = hashlib.sha256(repr(self.checks).encode()).hexdigest()
        keys = self._select_dates()
        parents = (parent for names in self.parents_by_check.values() for parent in names)
        has_new_files = any(name in changed_tables for name in (self.name, *parents))
        if has_new_files or recorded.get("digest") != digest:
            keys |= previous.keys()
        if not keys:
            return
        results = self._evaluate_loads([self.live_loads[k] for k in keys if k in self.live_loads])
        failures = {key: names for key, names in previous.items() if key not in keys}
        failures |= {key: [result.name for result in failed] for key, failed in results.items()}
        record = {"digest": digest, "failures": failures} if failures else None
        store.ledger.set_setting(FAILURES_PREFIX + self.name, record)
        set_stale_reason(store, self.name, STALE_CAUSE, self._describe_failures(failures))
        history = self.context.get_history(self.name)
        if any({*failures[key]} - {*previous.get(key, ())} for key in results):
            messages.enqueue_alert(history, self._build_alert(results))
        elif previous and not failures:
            messages.enqueue_alert(history, messages.build_recovery_alert(history, None))

    # Selecting the loads

    def _select_dates(self) -> set[str]:
        """Return the ISO dates whose loads may have started to fail."""
        keys: set[str] = set()
        own_dates = self.changed_dates[self.name]
        members = self.context.project.list_members(self.name)
        for check in self.checks:
            for parent in self.parents_by_check[check.title]:
                affected = self._list_affected_dates(check, parent)
                if parent in members:
                    # The group's run has evaluated this date on the same rows.
                    affected -= set(map(str, own_dates))
                elif own_dates and self._has_revisions(parent, date.min, max(own_dates)):
                    # A load is evaluated outside the store lock, so a revision may be newer.
                    affected |= set(map(str, own_dates))
                keys |= affected
        if own_dates and self.context.get_dataset(self.name).mode == "snapshot":
            # A retraction exposes an older snapshot.
            keys |= self.live_loads.keys() - set(map(str, own_dates))
        return keys

    def _list_affected_dates(self, check: Check, parent: str) -> set[str]:
        """Return the live dates for which `check` can fail after the changes to `parent`."""
        mode, keys = self.context.get_dataset(parent).mode, set[str]()
        is_direct = check.get_table_names() == (parent,) and not check.is_plugin
        is_lookup = is_direct and check.type == "relationships"
        for first in self.changed_dates[parent]:
            last = date.max
            if is_direct and check.type == "reconcile" and mode == "append":
                last = first
            elif is_direct and mode == "snapshot":
                later = self.context.store.ledger.list_loads(parent, first)
                dates = [load.load_date for load in later if load.state == LoadState.LIVE]
                last = next((other - DAY for other in dates if other > first), date.max)
            elif is_lookup and not self._has_revisions(parent, first, first):
                continue  # The date only added keys.
            keys |= {key for key in self.live_loads if str(first) <= key <= str(last)}
        return keys

    def _has_revisions(self, dataset: str, first: date, last: date) -> bool:
        loads = self.context.store.ledger.list_loads(dataset, first, last)
        return any(load.state in (LoadState.REPLACED, LoadState.RETRACTED) for load in loads)

    # Evaluating them

    def _evaluate_loads(self, loads: Sequence[Load]) -> dict[str, list[CheckResult]]:
        """Return the failed results of each of `loads` that has any, by ISO date."""
        if not (loads and self.checks):
            return {}
        project, store = self.context.project, self.context.store
        failures = defaultdict(list)
        with (
            store.create_temp_directory() as temp_directory,
            open_session(project, store, temp_directory) as session,
        ):
            for check in self.checks:
                for load, result in iter_failures(self.context, session, check, loads):
                    if not self._is_waived(load, result):
                        failures[str(load.load_date)].append(result)
        return dict(sorted(failures.items()))

    def _is_waived(self, load: Load, result: CheckResult) -> bool:
        """Return whether `load` was released, or published report-only, with these failures."""
        return any(
            stored.type == result.type
            # A default name changes with the parent's name.
            and (stored.name == result.name or stored.name not in self.parents_by_check)
            and stored.failures >= result.failures
            for stored in self.context.get_history(self.name).read_stored_report(load).failed
        )

    # Reporting

    def _describe_failures(self, failures: Failures) -> str | None:
        """Return the reason for dashboards. It omits the messages, which quote values."""
        if not failures:
            return None
        dates = sorted(failures, reverse=True)
        names = list(dict.fromkeys(name for key in dates for name in failures[key]))
        noun, verb = ("loads", "fail") if dates[1:] else ("load", "fails")
        return (
            f"After a change to {self._format_parents(names)}, the published {noun} for "
            f"{format_list(dates)} {verb} {format_count(len(names), 'check')}: "
            f"{format_list(names)}."
        )

    def _format_parents(self, check_names: Iterable[str]) -> str:
        parents = {parent for name in check_names for parent in self.parents_by_check[name]}
        return format_list(sorted(parents))

    def _build_alert(self, results: Mapping[str, list[CheckResult]]) -> messages.Alert:
        failed = [(key, result) for key in reversed([*results]) for result in results[key]]
        parents = self._format_parents(result.name for _, result in failed)
        history, newest = self.context.get_history(self.name), date.fromisoformat(failed[0][0])
        lines = [
            f"{key}: {result.name}: {result.message}"
            for key, result in failed[: messages.MAX_LISTED_CHECKS]
        ]
        run_command = (
            f"nightgate run {shlex.quote(self.name)} --date {newest} {history.project_option}"
        )
        lines += [
            f"{self.name} stays published, and is stale until these checks pass.",
            messages.ACTIONS_HEADING,
            f"  {run_command.strip()}  # once the source has corrected the export",
            f"  {history.format_command('retract', newest, '--reason WHY')}  # to remove the load",
        ]
        return messages.Alert(
            self.name,
            f"{self.name} fails its checks after a change to {parents}",
            lines,
            f"The {self.name} data on the dashboard no longer agrees with {parents}.",
            sorted({tag for _, result in failed for tag in result.tags}),
            level="failure",
        )
