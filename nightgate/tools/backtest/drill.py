"""Injecting faults into replayed loads, and finding checks for those that go undetected."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from nightgate.checks.base import Check
from nightgate.checks.registry import build_check
from nightgate.checks.results import Report
from nightgate.config.project import Project
from nightgate.config.yaml_reader import parse_yaml
from nightgate.config.yaml_writer import contains_variable, format_inline_yaml
from nightgate.core.errors import CannotRun
from nightgate.core.schema import LOAD_DATE, ROW_NUMBER_COLUMN, normalize_name
from nightgate.pipeline import extraction, steps
from nightgate.pipeline.context import LoadRequest
from nightgate.pipeline.table_resolver import open_resolver
from nightgate.tools.backtest.faults import TABLE, Block, FaultSpec, list_faults
from nightgate.tools.backtest.replay import ProgressCallback, Replay, ignore_progress, open_replay
from nightgate.warehouse.ledger.database import COLUMN_TYPES_KEY
from nightgate.warehouse.tables.definitions import HISTORY_SUFFIX

logger = logging.getLogger(__name__)

DRILL_LOAD_COUNT = 3
WARM_UP_LOAD_COUNT = 3
"""A suggested `history` check would have no band on these first loads."""
NO_FAULT = FaultSpec("Nothing is wrong", f"FROM {TABLE}", ())
DRIFT = "{type: drift}"


@dataclass(frozen=True)
class Trial:
    """The result of injecting one fault."""

    fault: str
    stopped: bool
    """Whether every load with the fault was held."""
    stopped_by: Sequence[str] = ()
    remedies: Sequence[str] = ()
    """Checks, as YAML, that each detect the fault and hold no published load; best first."""

    def to_dict(self) -> dict[str, Any]:
        outcome = {"fault": self.fault, "stopped": self.stopped}
        return outcome | {"stopped_by": self.stopped_by, "remedies": self.remedies}


@dataclass(frozen=True)
class DrillResult:
    nights: Sequence[date]
    trials: Sequence[Trial]
    skipped: Sequence[str] = ()
    """The checks that were skipped because they had too little history."""

    def to_dict(self) -> dict[str, Any]:
        """Return the `drill` object of `backtest --json`."""
        trials = [trial.to_dict() for trial in self.trials]
        return {"nights": self.nights, "trials": trials, "skipped": self.skipped}

    def select_suggestions(self) -> dict[str, list[str]]:
        """Return a small set of checks that covers every detectable fault, each with its faults."""
        chosen: dict[str, list[str]] = {}
        for trial in self.trials:
            if trial.remedies:
                text = next((text for text in trial.remedies if text in chosen), trial.remedies[0])
                chosen.setdefault(text, []).append(trial.fault)
        return chosen


def run_drill(replay: Replay, progress: ProgressCallback = ignore_progress) -> DrillResult:
    """Inject each fault into the newest non-empty published loads, and return the results."""
    loads = _select_loads(replay)
    dates = [report.date for report in loads]
    if not dates:
        return DrillResult((), ())
    faults = _list_faults(replay, dates[-1])
    trials, undetected = {}, []
    for index, fault in enumerate(faults):
        progress("Planting faults", index, len(faults))
        reports = list(filter(None, (_evaluate_fault(replay, d, fault) for d in dates)))
        if passed := [report.date for report in reports if report.passed]:
            trials[fault.name] = Trial(fault.name, stopped=False)
            undetected.append((fault, passed))
        elif reports:
            names = [result.name for result in reports[-1].failed]
            trials[fault.name] = Trial(fault.name, stopped=True, stopped_by=names)
    for name, remedies in _find_remedies(replay, undetected, progress).items():
        trials[name] = replace(trials[name], remedies=remedies)
    return DrillResult(dates, list(trials.values()), _list_skipped(loads[0]))


def _select_loads(replay: Replay) -> list[Report]:
    """Return the newest published loads, except those with more skipped checks than the rest."""
    published = [report for report in replay.published if report.rows]
    newest = published[WARM_UP_LOAD_COUNT:][-DRILL_LOAD_COUNT:] or published[-1:]
    min_skipped = min((len(_list_skipped(report)) for report in newest), default=0)
    eligible = [report for report in newest if len(_list_skipped(report)) == min_skipped]
    # If the unmodified copy is held, holding the corrupted copy proves nothing.
    copies = ((report, _evaluate_fault(replay, report.date, NO_FAULT)) for report in eligible)
    return [report for report, copy in copies if copy and copy.passed]


def _list_skipped(report: Report) -> list[str]:
    return [result.name for result in report.checks if result.status == "skipped"]


def _list_faults(replay: Replay, load_date: date) -> list[FaultSpec]:
    context, name = replay.context, replay.dataset
    with (
        TemporaryDirectory(prefix="nightgate-") as directory,
        open_resolver(context, name, load_date, Path(directory)) as resolver,
    ):
        table, _ = resolver.get_table(name)
        view = normalize_name(name + HISTORY_SUFFIX if table.mode == "snapshot" else name)
        resolver.session.register_table(TABLE, lambda: resolver.build_proposed_select(name, view))
        history = resolver.create_subject(name, TABLE, table.data_columns, 0)
        return list_faults(history, resolver.dataset.grain)


def _evaluate_fault(replay: Replay, load_date: date, fault: FaultSpec) -> Report | None:
    """Evaluate a load with `fault` injected. Return None if the fault changes nothing."""
    logger.debug("Evaluating %s with fault %r", load_date, fault.name)
    context, name = replay.context, replay.dataset
    with TemporaryDirectory(prefix="nightgate-") as directory:
        if fault.select is None:
            earlier = [report.date for report in replay.published if report.date < load_date]
            if not earlier:
                return None
            files = extraction.extract_export(
                context, LoadRequest(name, earlier[-1]), Path(directory)
            ).files
            return steps.check_load(context, LoadRequest(name, load_date, files)) if files else None
        with open_resolver(context, name, load_date, Path(directory)) as resolver:
            rows = resolver.build_proposed_select(name, first=load_date, last=load_date)
            columns = f"* EXCLUDE ({LOAD_DATE}), row_number() OVER () AS {ROW_NUMBER_COLUMN}"
            resolver.session.register_table(TABLE, lambda: f"SELECT {columns} FROM ({rows})")
            select = f"SELECT * EXCLUDE ({ROW_NUMBER_COLUMN}) FROM"
            try:
                original = resolver.session.fetch_arrow(f"{select} {TABLE}")
                corrupted = resolver.session.fetch_arrow(f"{select} ({fault.select})")
            except CannotRun:  # For example, the multiplication overflowed.
                return None
        if fault is not NO_FAULT and corrupted.equals(original):
            return None
        context = replace(context, in_memory_tables={name: corrupted})
        return steps.check_load(context, LoadRequest(name, load_date))


def _find_remedies(
    replay: Replay, undetected: Sequence[tuple[FaultSpec, list[date]]], progress: ProgressCallback
) -> dict[str, list[str]]:
    """Return, for each undetected fault, the checks that detect it with no false positive."""
    if not undetected:
        return {}
    checks = replay.project.datasets[replay.dataset].checks
    drift = [] if any(check.type == "drift" for check in checks) else [DRIFT]
    columns = _get_common_columns(replay)
    by_fault = {f.name: _format_checks(f.remedies, columns) + drift for f, _ in undetected}
    candidates = list(dict.fromkeys(text for texts in by_fault.values() for text in texts))
    first, last = replay.reports[0].date, replay.reports[-1].date
    # With severity `warn`, the candidates run on every load without changing its outcome.
    project = _with_checks(replay, [*checks, *_parse_checks(candidates, "warn")])
    with open_replay(project, replay.dataset, first, last, progress) as trial_replay:
        noisy = _find_noisy_checks(trial_replay, candidates)
        remedies = {}
        for index, (fault, dates) in enumerate(undetected):
            progress("Trying checks", index, len(undetected))
            valid = [text for text in by_fault[fault.name] if text not in noisy]
            for load_date in dates:
                statuses = _try_checks(trial_replay, load_date, fault, valid)
                valid = [text for text in valid if statuses.get(text) == "fail"]
            remedies[fault.name] = valid
        return remedies


def _find_noisy_checks(replay: Replay, candidates: Sequence[str]) -> set[str]:
    """Return the `candidates` that would have held a published load."""
    noisy: set[str] = set()
    for report in replay.published:
        warned = {result.name for result in report.warnings} & set(candidates) - noisy
        # With severity `error`, a check such as drift may still only warn.
        noisy |= warned & _try_checks(replay, report.date, NO_FAULT, sorted(warned)).keys()
    return noisy


def _try_checks(
    replay: Replay, load_date: date, fault: FaultSpec, candidates: list[str]
) -> dict[str, str]:
    """Return the status of each of `candidates` that holds a load with `fault` injected."""
    project = _with_checks(replay, _parse_checks(candidates, "error"))
    report = candidates and _evaluate_fault(replace(replay, project=project), load_date, fault)
    return {result.name: result.status for result in report.failed} if report else {}


def _get_common_columns(replay: Replay) -> set[str]:
    """Return the columns that every published load has; a check on any other would fail some."""
    ledger = replay.store.ledger
    loads = ledger.get_live_loads(replay.dataset).values()
    return set.intersection(*(set(ledger.get_metadata(load, COLUMN_TYPES_KEY)) for load in loads))


def _format_checks(blocks: Iterable[Block], columns: set[str]) -> list[str]:
    usable = (b for b in blocks if columns.issuperset(build_check(b).get_column_names()))
    return [format_inline_yaml(block) for block in usable if not contains_variable(block)]


def _parse_checks(candidates: Iterable[str], severity: str) -> list[Check]:
    """Parse each of `candidates` into a check that is named by its YAML text."""
    blocks = (parse_yaml(text, "a suggestion").data | {"name": text} for text in candidates)
    return [build_check(block | {"severity": severity}) for block in blocks]


def _with_checks(replay: Replay, checks: Sequence[Check]) -> Project:
    project, name = replay.project, replay.dataset
    dataset = project.datasets[name].model_copy(update={"checks": tuple(checks)})
    return project.model_copy(update={"datasets": project.datasets | {name: dataset}})
