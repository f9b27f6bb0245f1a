"""Decide whether the evaluated loads of a group's date are published or held."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import date

from nightgate.checks import built_in
from nightgate.checks.results import Report
from nightgate.checks.suite import build_result
from nightgate.core.formatting import format_list
from nightgate.core.records import LoadState
from nightgate.pipeline import groups
from nightgate.pipeline.context import LoadRequest, RunContext
from nightgate.pipeline.group_evaluation import add_results
from nightgate.quarantine import waivers
from nightgate.quarantine.evaluated_load import EvaluatedLoad


def resolve_outcome(
    context: RunContext, request: LoadRequest, candidate: EvaluatedLoad
) -> EvaluatedLoad:
    """Set the outcome of `candidate`: a failed or broken error check quarantines it."""
    report = candidate.report
    if report.passed and not candidate.blocking_errors:
        return candidate
    live = context.get_history(request.dataset_name).find_load(request.load_date, LoadState.LIVE)
    must_hold = (
        candidate.blocking_errors
        or candidate.unconverted
        or (live and (live.accepted or live.released))
    )
    if must_hold or not (
        request.report_only or context.get_dataset(request.dataset_name).report_only
    ):
        return replace(candidate, report=replace(report, outcome="quarantined"))
    note = "Report-only: the load is published though it failed, and stays out of the baseline."
    return replace(candidate, report=replace(report, notes=[*report.notes, note]))


def resolve_group_outcome(
    context: RunContext, requests: Sequence[LoadRequest], loads: Mapping[str, EvaluatedLoad]
) -> dict[str, EvaluatedLoad]:
    """Set the outcome of each of `loads`. If one is quarantined, all are."""
    first = requests[0]
    loads = {name: _add_stored_waiver(context, load) for name, load in loads.items()}
    resolved = {
        request.dataset_name: _apply_waivers(context, loads[request.dataset_name], loads)
        or resolve_outcome(context, request, loads[request.dataset_name])
        for request in requests
    }
    if not (group := context.project.get_group(first.dataset_name)):
        return resolved
    problems = {
        name: _describe_failures(resolved[name])
        if name in resolved
        else _describe_absence(context, name, first.load_date)
        for name in context.project.list_members(first.dataset_name)
    }
    is_held = any(problems.values())
    for name, load in loads.items():
        others = {other: text for other, text in problems.items() if text and other != name}
        check = built_in.Group(group=group, problems=others)
        result = build_result(check, "fail" if others else "pass", check.build_finding())
        result = replace(result, quoted_columns=[])
        resolved[name] = add_results(_quarantine(load) if is_held else resolved[name], [result])
    return resolved


def _add_stored_waiver(context: RunContext, load: EvaluatedLoad) -> EvaluatedLoad:
    report = load.report
    if load.waiver or not context.project.get_group(report.dataset):
        return load
    history = context.get_history(report.dataset)
    return replace(load, waiver=history.find_waiver(report.date, load.export.digest))


def _apply_waivers(
    context: RunContext, load: EvaluatedLoad, loads: Mapping[str, EvaluatedLoad]
) -> EvaluatedLoad | None:
    """Return `load` as released if the waivers of `loads` cover all its failures."""
    report, failures = load.report, set(waivers.list_failure_keys(load.report))
    # A model's failure is in the report of each member that the model reads.
    shared = [item.waiver for item in loads.values() if item.waiver]
    waiver = load.waiver or next((item for item in shared if failures & {*item.failures}), None)
    if not waiver or load.blocking_errors or failures.difference(*(w.failures for w in shared)):
        return None
    if not failures and context.project.get_group(report.dataset):
        held = context.get_history(report.dataset).find_load(report.date, LoadState.HELD)
        # A load that was held only for another member belongs in the baseline.
        if held and held.digest == load.export.digest:
            return None
    notes = [f"Published as NULL. {message}" for message in load.unconverted]
    return replace(load, waiver=waiver, report=replace(report, outcome="released", notes=notes))


def _quarantine(load: EvaluatedLoad) -> EvaluatedLoad:
    report, waiver = load.report, load.waiver
    notes = report.notes
    if waiver and waiver.failures:
        notes = [*notes, f"Its failures are waived by {waiver.who}. It waits for its group."]
    return replace(load, report=replace(report, outcome="quarantined", notes=notes))


def _describe_failures(load: EvaluatedLoad) -> str:
    report: Report = load.report
    if report.outcome != "quarantined":
        return ""
    if report.passed:
        return f"{report.dataset} is held. {' '.join(load.blocking_errors)}"
    return f"{report.dataset} fails {format_list(result.name for result in report.failed)}."


def _describe_absence(context: RunContext, name: str, load_date: date) -> str:
    """Describe why the member `name`, which has no candidate, holds its group, or return ""."""
    history = context.get_history(name)
    load = history.find_current_load(load_date)
    if (load and load.state == LoadState.LIVE) or groups.is_export_optional(
        context, name, load_date
    ):
        return ""
    problem = f"{name} is {load.state if load else 'missing'} for {load_date}."
    if load and load.version:
        command = history.format_command("release", load_date, "--reason WHY")
        return f"{problem} To publish it with the group: {command}"
    return problem
