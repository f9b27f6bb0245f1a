"""Evaluate models against a proposed change, before it is published."""

import hashlib
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any

from nightgate.checks import built_in
from nightgate.checks.base import Finding, Night
from nightgate.checks.baseline import Baseline
from nightgate.checks.results import CheckResult
from nightgate.checks.subject import ReferenceTable
from nightgate.checks.suite import build_result, collect_measurements, collect_reset_keys, run_suite
from nightgate.config import lineage
from nightgate.config.project import Project
from nightgate.core.errors import CannotRun
from nightgate.core.formatting import format_count
from nightgate.core.records import LoadState
from nightgate.core.sql import quote_identifier
from nightgate.pipeline.context import LoadRequest, RunContext
from nightgate.pipeline.measurement_redaction import is_private_model
from nightgate.pipeline.metric_changes import describe_metric_changes, register_stored_model
from nightgate.pipeline.proposed_tables import ProposedTables, build_model_view
from nightgate.pipeline.table_resolver import TableResolver, open_resolver
from nightgate.quarantine import transitions
from nightgate.quarantine.evaluated_load import EvaluatedLoad, ModelChanges
from nightgate.warehouse.store import Store


@dataclass
class ModelEvaluation:
    results: list[CheckResult] = field(default_factory=list)
    models: ModelChanges = field(default_factory=ModelChanges)
    measurements: dict[str, Any] = field(default_factory=dict)
    reset_keys: list[str] = field(default_factory=list)


def evaluate_with_load(
    context: RunContext, request: LoadRequest, candidate: EvaluatedLoad, temp_directory: Path
) -> EvaluatedLoad:
    """Return `candidate` with the results of the models that its load affects."""
    names = lineage.get_affected_models(
        context.project, [request.dataset_name], references_too=True
    )
    if not (names and candidate.staged and candidate.table):
        return candidate
    with open_resolver(
        context, request.dataset_name, request.load_date, temp_directory, candidate.staged.row_count
    ) as resolver:
        resolver.propose_load(candidate.table, candidate.rewritten_files, candidate.staged)
        evaluation = evaluate_models(resolver, names, arriving=request.dataset_name)
    return replace(
        candidate,
        report=replace(candidate.report, checks=candidate.report.checks + evaluation.results),
        models=evaluation.models,
        measurements=candidate.measurements | evaluation.measurements,
        reset_keys=(*candidate.reset_keys, *evaluation.reset_keys),
    )


def evaluate_without_load(
    context: RunContext, request: LoadRequest, temp_directory: Path
) -> ModelChanges:
    """Return the model changes that retracting the request's date would cause."""
    names = lineage.get_affected_models(
        context.project, [request.dataset_name], references_too=False
    )
    if not names:
        return ModelChanges()
    with open_resolver(
        context, request.dataset_name, request.load_date, temp_directory
    ) as resolver:
        resolver.propose_load(resolver.get_table(request.dataset_name)[0], {}, None)
        resolver.uses_stored_references = True
        return evaluate_models(resolver, names, arriving=request.dataset_name).models


def publish_changed_models(
    project: Project, store: Store, changed_references: Sequence[str] = ()
) -> list[str]:
    """Publish the models whose SQL is new, if they pass. Return a message per failed check.

    The models that read `changed_references` are also published, with those references.
    """
    stored = store.get_views()
    changed = [
        name
        for name, model in project.models.items()
        if name not in stored or stored[name].sql != model.sql
    ]
    names = lineage.get_affected_models(
        project, [*changed, *changed_references], references_too=True
    )
    newest = {
        load.load_date: name
        for name in project.datasets
        if names
        and (load := next(store.ledger.iter_loads_before(name, date.max, LoadState.LIVE), None))
    }
    if not newest:
        return []
    context, load_date = RunContext(project, store), max(newest)
    with store.create_temp_directory() as temp_directory, store.lock():
        with open_resolver(context, newest[load_date], load_date, temp_directory) as resolver:
            changes = evaluate_models(resolver, names, arriving=None).models
        if not changes.failed_results:
            with store.commit() as commit:
                transitions.commit_model_changes(commit, changes)
    return [
        f"The change of models is not published. {result.name}: {result.message}"
        for result in changes.failed_results
    ]


def evaluate_models(
    resolver: TableResolver, names: Sequence[str], arriving: str | None
) -> ModelEvaluation:
    """Evaluate the models `names`. `arriving` is the dataset being changed, if any."""
    resolver.persists_references = resolver.context.persist
    resolver.reference_date = _get_reference_date(resolver, names)
    with closing(ProposedTables(resolver, names)) as tables:
        return _evaluate_in_order(resolver, tables, names, arriving)


def _evaluate_in_order(
    resolver: TableResolver, tables: ProposedTables, names: Sequence[str], arriving: str | None
) -> ModelEvaluation:
    project, evaluation = resolver.project, ModelEvaluation()
    views, effects, failing = [], [], {}
    for name in names:
        input_datasets = lineage.get_upstream_tables(project, name) & project.datasets.keys()
        empty_datasets = sorted(
            dataset
            for dataset in input_datasets - resolver.proposed_loads.keys()
            if not resolver.store.ledger.count_live_rows(dataset)
        )
        results, row_count = _evaluate_model(resolver, name, empty_datasets, evaluation)
        evaluation.results += [replace(result, name=f"{name}: {result.name}") for result in results]
        if row_count is not None:
            views.append(build_model_view(project, name))
        failing[name] = ", ".join(result.name for result in results if result.is_blocking)
        if resolver.context.persist and not empty_datasets:
            effects.append(_describe_effect(resolver, name, row_count, results))
    # The first load of a date sends no alert about a change.
    is_announced = (
        resolver.context.persist
        and arriving
        and resolver.context.get_history(resolver.dataset_name).list_versions(resolver.load_date)
    )
    changes = (
        describe_metric_changes(resolver, [view.name for view in views]) if is_announced else ()
    )
    failed = tuple(result for result in evaluation.results if result.is_blocking)
    evaluation.models = ModelChanges(
        views=tuple(views),
        references=tables.get_references(views),
        derived_versions=tables.get_derived_versions(views),
        effects=tuple(effects),
        failing=failing,
        metric_changes=changes,
        failed_results=failed,
    )
    return evaluation


def _get_reference_date(resolver: TableResolver, names: Sequence[str]) -> date:
    """Return the newest date in the models' datasets: a model spans every published date."""
    upstream = {
        table for name in names for table in lineage.get_upstream_tables(resolver.project, name)
    }
    newest_loads = (
        next(resolver.store.ledger.iter_loads_before(table, date.max, LoadState.LIVE), None)
        for table in upstream
    )
    return max([resolver.load_date, *(load.load_date for load in newest_loads if load)])


def _evaluate_model(
    resolver: TableResolver, name: str, empty_datasets: list[str], evaluation: ModelEvaluation
) -> tuple[list[CheckResult], int | None]:
    """Return a model's results and its row count, which is None if it cannot be built."""
    model, builds = resolver.project.models[name], built_in.Builds()
    if empty_datasets:
        finding = Finding(0, f"It waits for the first rows of {', '.join(empty_datasets)}.")
        return [build_result(builds, "skipped", finding)], None
    try:
        # An error in any column must show. Writing the rows to a file has computed them all.
        aggregates = "count(*)" if resolver.context.persist else "count(*), max(hash(COLUMNS(*)))"
        [(row_count, *_)] = resolver.session.fetch_rows(
            f"SELECT {aggregates} FROM {quote_identifier(name)}"
        )
        subject = resolver.create_query_subject(name, f"FROM {quote_identifier(name)}", row_count)
    except CannotRun as error:
        message = resolver.project.mask_sql_values(f"Could not run. {error}")
        return [build_result(builds, "broken", Finding(0, message))], None
    if is_private_model(resolver.project, name):
        subject = replace(subject, private=frozenset(subject.columns))
    user_checks = resolver.context.select_checks(model.checks)
    required_columns = [
        *model.grain,
        *(column for check in user_checks for column in check.get_column_names()),
    ]
    checks = [
        builds,
        built_in.Schema(found=tuple(subject.columns), required=tuple(required_columns)),
        *built_in.build_grain_checks(model.grain, model.checks, strict=False),
        *user_checks,
    ]
    prefix = f"{name} {hashlib.sha256(model.sql.encode()).hexdigest()[:12]} "
    baseline = Baseline(
        resolver.dataset_name, resolver.load_date, resolver.store.ledger, prefix=prefix
    )
    subject = replace(
        subject,
        resolve_table=partial(_resolve_whole_table, resolver),
        lag_days=resolver.dataset.lag_days,
    )
    evaluations = run_suite(
        checks,
        Night(
            subject,
            resolver.dataset.get_due_time(resolver.load_date, resolver.project.zone),
            baseline,
        ),
    )
    evaluation.measurements |= {
        prefix + key: value for key, value in collect_measurements(evaluations).items()
    }
    evaluation.reset_keys += [prefix + key for key in collect_reset_keys(evaluations)]
    return [evaluated.result for evaluated in evaluations], row_count


def _resolve_whole_table(resolver: TableResolver, name: str, one_load: bool) -> ReferenceTable:
    """Resolve `name` over all dates, since a model spans every date."""
    return ReferenceTable(
        quote_identifier(name), resolver.session.describe_columns(f"FROM {quote_identifier(name)}")
    )


def _describe_effect(
    resolver: TableResolver, name: str, row_count: int | None, results: list[CheckResult]
) -> str:
    try:
        [(previous_row_count,)] = resolver.session.fetch_rows(
            f"SELECT count(*) FROM {register_stored_model(resolver, name)}"
        )
    except CannotRun:
        previous_row_count = 0
    size = (
        "cannot be built"
        if row_count is None
        else f"goes from {previous_row_count:,} to {format_count(row_count, 'row')}"
    )
    failing = [f"{result.name} ({result.message})" for result in results if result.is_blocking]
    return f"The model {name} {size}" + (f", and fails {'; '.join(failing)}." if failing else ".")
