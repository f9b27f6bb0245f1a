"""Evaluate the loads of a group's date against each other, without writing to the store."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import mkdtemp

from nightgate.checks.base import Check
from nightgate.checks.results import CheckResult
from nightgate.config import lineage
from nightgate.core.records import Load, LoadState
from nightgate.core.schema import normalize_name
from nightgate.ingest.staged import StagedLoad
from nightgate.pipeline import evaluation, models, published_loads
from nightgate.pipeline.context import Candidate, LoadRequest, RunContext
from nightgate.pipeline.staging import stage_load
from nightgate.pipeline.step_executor import (
    EVALUATE,
    EVALUATE_MODELS,
    STAGE,
    StepExecutor,
    execute_locally,
)
from nightgate.pipeline.table_change import plan_change
from nightgate.pipeline.table_resolver import open_resolver
from nightgate.quarantine.evaluated_load import EvaluatedLoad, Export
from nightgate.warehouse.sql_parsing import list_syntax_nodes

MAX_SET_ASIDE_ROUNDS = 8
UNSTABLE_SET_ASIDE = (
    f"The rows that the group sets aside still change after {MAX_SET_ASIDE_ROUNDS} evaluations. "
    "Remove `set_aside` from a check that reads another member."
)


@dataclass(frozen=True)
class StagedExport:
    request: LoadRequest
    export: Export
    staged: StagedLoad | str
    """The export's rows, or an error message if it is unreadable."""


def stage_member(
    context: RunContext,
    request: LoadRequest,
    export: Export,
    temp_directory: Path,
    execute: StepExecutor = execute_locally,
) -> StagedExport:
    staged = execute(STAGE, stage_load, context, request, export, temp_directory)
    return StagedExport(request, export, staged)


def evaluate_group_checks(
    context: RunContext,
    members: Sequence[StagedExport],
    temp_directory: Path,
    execute: StepExecutor = execute_locally,
) -> dict[str, EvaluatedLoad]:
    """Evaluate each of `members` against the candidates of the others. Return them by dataset."""
    candidates = {
        member.request.dataset_name: _plan_candidate(
            context, member.request, member.staged, temp_directory
        )
        for member in members
        if len(members) > 1 and isinstance(member.staged, StagedLoad)
    }
    loads: dict[str, EvaluatedLoad] = {}
    # Rows that one member sets aside are not published, so the others must pass without them.
    for _ in range(MAX_SET_ASIDE_ROUNDS):
        for member in members:
            name = member.request.dataset_name
            loads[name] = execute(
                EVALUATE,
                evaluate_checks,
                with_other_candidates(context, candidates, name),
                member.request,
                member.export,
                member.staged,
                temp_directory,
            )
        previous, candidates = candidates, _collect_candidates(loads)
        if len(members) == 1 or _count_rows(previous) == _count_rows(candidates):
            break
    else:
        loads = {
            name: replace(load, blocking_errors=(*load.blocking_errors, UNSTABLE_SET_ASIDE))
            for name, load in loads.items()
        }
    results = _evaluate_published_members(
        context, members[0].request, loads, temp_directory, execute
    )
    return {name: add_results(load, results) for name, load in loads.items()}


def evaluate_group_models(
    context: RunContext,
    requests: Sequence[LoadRequest],
    loads: Mapping[str, EvaluatedLoad],
    temp_directory: Path,
    execute: StepExecutor = execute_locally,
) -> dict[str, EvaluatedLoad]:
    """Return `loads` with the results of the models that each affects."""
    evaluated, candidates = dict(loads), _collect_candidates(loads)
    for request in requests:
        name = request.dataset_name
        if lineage.get_affected_models(context.project, [name], references_too=False):
            evaluated[name] = execute(
                EVALUATE_MODELS,
                models.evaluate_with_load,
                with_other_candidates(context, candidates, name),
                request,
                loads[name],
                temp_directory,
            )
            computed = {**context.derived_versions, **evaluated[name].models.derived_versions}
            context = replace(context, derived_versions=computed)
    return evaluated


def evaluate_checks(
    context: RunContext,
    request: LoadRequest,
    export: Export,
    staged: StagedLoad | str,
    temp_directory: Path,
) -> EvaluatedLoad:
    """Evaluate the dataset's checks. `staged` is an error message if staging failed."""
    if isinstance(staged, str):
        return evaluation.evaluate_unreadable_export(context, request, export, staged)
    return evaluation.evaluate_load(context, request, export, staged, temp_directory)


def with_other_candidates(
    context: RunContext, candidates: Mapping[str, Candidate], name: str
) -> RunContext:
    """Return the context in which dataset `name` is evaluated."""
    return replace(context, candidates={key: candidates[key] for key in candidates if key != name})


def add_results(load: EvaluatedLoad, results: Sequence[CheckResult]) -> EvaluatedLoad:
    return replace(load, report=replace(load.report, checks=[*load.report.checks, *results]))


def _plan_candidate(
    context: RunContext, request: LoadRequest, staged: StagedLoad, temp_directory: Path
) -> Candidate:
    with open_resolver(
        context, request.dataset_name, request.load_date, temp_directory, staged.row_count
    ) as resolver:
        change = plan_change(resolver, staged, Path(mkdtemp(dir=temp_directory)))
    return Candidate(change.table, staged, change.rewritten)


def _collect_candidates(loads: Mapping[str, EvaluatedLoad]) -> dict[str, Candidate]:
    return {
        name: Candidate(load.table, load.staged, load.rewritten_files)
        for name, load in loads.items()
        if load.table and load.staged
    }


def _count_rows(candidates: Mapping[str, Candidate]) -> dict[str, int]:
    return {name: item.staged.row_count for name, item in candidates.items() if item.staged}


def _evaluate_published_members(
    context: RunContext,
    request: LoadRequest,
    loads: Mapping[str, EvaluatedLoad],
    temp_directory: Path,
    execute: StepExecutor,
) -> list[CheckResult]:
    """Return the failures that `loads` cause in the published loads of the other members."""
    context, results = replace(context, candidates=_collect_candidates(loads)), []
    for name in context.project.list_members(request.dataset_name):
        if name in loads or not _list_candidate_checks(context, name):
            continue
        if live := context.get_history(name).find_load(request.load_date, LoadState.LIVE):
            results += execute(EVALUATE, evaluate_published_load, context, live, temp_directory)
    return results


def evaluate_published_load(
    context: RunContext, load: Load, temp_directory: Path
) -> list[CheckResult]:
    """Return the failures that `context.candidates` would cause in the live `load`."""
    name = load.dataset
    known = {result.name for result in context.get_history(name).read_stored_report(load).failed}
    with open_resolver(context, name, load.load_date, temp_directory) as resolver:
        return [
            replace(result, name=f"{name}: {result.name}")
            for check in _list_candidate_checks(context, name)
            for _, result in published_loads.iter_failures(context, resolver.session, check, [load])
            if result.name not in known
        ]


def _reads_candidate_by_name(context: RunContext, check: Check) -> bool:
    """Return whether the SQL of `check` reads a changed member by its name, without a schema."""
    keys = set(map(normalize_name, context.candidates))
    return any(
        normalize_name(node.get("table_name", "")) in keys
        for query in check.list_sql_queries()
        for node in list_syntax_nodes(query)
    )


def _list_candidate_checks(context: RunContext, name: str) -> list[Check]:
    """Return the checks of dataset `name` that read one of `context.candidates`."""
    return [
        check
        for check in context.select_checks(context.get_dataset(name).checks)
        if lineage.get_check_inputs(context.project, [check]) & context.candidates.keys()
        or _reads_candidate_by_name(context, check)
    ]
