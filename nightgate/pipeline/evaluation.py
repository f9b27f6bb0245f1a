"""Evaluate a dataset's checks on a staged load."""

from dataclasses import replace
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any

from nightgate.checks import built_in
from nightgate.checks.base import Check, Finding, Night
from nightgate.checks.baseline import Baseline
from nightgate.checks.causes import diagnose_causes
from nightgate.checks.measures import Aggregate
from nightgate.checks.results import Report
from nightgate.checks.row_digests import compute_digest
from nightgate.checks.subject import Subject, register_staged_load, select_visible_columns
from nightgate.checks.suite import (
    CheckEvaluation,
    build_result,
    collect_measurements,
    collect_reset_keys,
    run_suite,
)
from nightgate.checks.text_ordering import reject_text_orderings
from nightgate.checks.thresholds import to_decimal, to_json_number
from nightgate.core.errors import CannotRun
from nightgate.core.records import Load, LoadState
from nightgate.core.schedule import DAY
from nightgate.core.schema import INTERNAL_COLUMN_PREFIX, LOAD_DATE, normalize_name
from nightgate.ingest.staged import StagedLoad
from nightgate.pipeline.context import LoadRequest, RunContext
from nightgate.pipeline.duplicate_loads import ROW_DIGEST, find_repeated_date
from nightgate.pipeline.file_counts import FILE_COUNT
from nightgate.pipeline.measurement_redaction import redact_figures
from nightgate.pipeline.published_keys import register_overlapping_rows
from nightgate.pipeline.read_options import READ_OPTIONS_KEY, compute_read_options_digest
from nightgate.pipeline.table_change import get_published_columns, plan_change
from nightgate.pipeline.table_resolver import TableResolver, open_resolver
from nightgate.quarantine import evidence, set_aside
from nightgate.quarantine.evaluated_load import EvaluatedLoad, Export
from nightgate.warehouse.ledger.database import COLUMN_TYPES_KEY, EXPORT_ERROR_KEY
from nightgate.warehouse.sql_parsing import find_column_names
from nightgate.warehouse.tables import schema_evolution
from nightgate.warehouse.tables.definitions import Table, build_files_select

LOAD_VIEW = f"{INTERNAL_COLUMN_PREFIX}load"


def get_required_columns(context: RunContext, dataset_name: str) -> dict[str, str]:
    """Return the columns that the project file names, with their types."""
    dataset = context.get_dataset(dataset_name)
    referenced = [
        name for check in context.select_checks(dataset.checks) for name in check.get_column_names()
    ]
    undeclared = schema_evolution.resolve_column_aliases(
        dict.fromkeys([*dataset.grain, *referenced], "text"), dataset
    )
    return undeclared | {name: column.type for name, column in dataset.columns.items()}


def evaluate_unreadable_export(
    context: RunContext, request: LoadRequest, export: Export, problem: str
) -> EvaluatedLoad:
    """Return a quarantined load whose `readable` check fails with `problem`."""
    readable = built_in.Readable(problem=problem)
    skip_finding = Finding(0, "The export could not be read.")
    results = [build_result(readable, "fail", readable.build_finding())]
    results += [
        build_result(check, "skipped", skip_finding)
        for check in context.select_checks(context.get_dataset(request.dataset_name).checks)
    ]
    report = Report(request.dataset_name, request.load_date, "quarantined", None, results)
    metadata = {EXPORT_ERROR_KEY: export.error} if export.error else {}
    return EvaluatedLoad(
        export,
        report,
        _get_age_days(context, request, export),
        blocking_errors=(problem,),
        measurements=metadata,
    )


def evaluate_load(
    context: RunContext,
    request: LoadRequest,
    export: Export,
    staged: StagedLoad,
    temp_directory: Path,
) -> EvaluatedLoad:
    """Run the built-in and user checks on `staged`. Publish nothing."""
    dataset, row_count, age_days = (
        context.get_dataset(request.dataset_name),
        staged.row_count,
        _get_age_days(context, request, export),
    )
    with open_resolver(
        context, request.dataset_name, request.load_date, temp_directory, row_count
    ) as resolver:
        table, rewritten, problem = plan_change(resolver, staged, temp_directory)
        resolver.propose_change(
            table, rewritten or context.store.get_data_files(request.dataset_name), LOAD_VIEW
        )
        provisional_age = age_days if dataset.is_provisional(age_days) else None
        baseline = Baseline(
            request.dataset_name,
            request.load_date,
            context.store.ledger,
            partial(_open_accepted_load, resolver),
            provisional_age,
        )
        check_input = Night(
            _register_load(resolver, staged, table),
            dataset.get_due_time(request.load_date, context.project.zone),
            baseline,
        )
        metadata: dict[str, Any] = {FILE_COUNT: len(export.files)}
        if context.persist:
            timezone = context.project.timezone
            metadata[READ_OPTIONS_KEY] = compute_read_options_digest(dataset, timezone)
        if context.persist and context.project.keep_days:
            # The digest identifies these rows after `keep_days` has deleted their files.
            metadata[ROW_DIGEST] = compute_digest(check_input.load)
        user_checks = context.select_checks(dataset.checks)
        if row_split := set_aside.split_rows(user_checks, check_input, staged):
            staged = row_split.remaining_load
            check_input = replace(check_input, load=_register_load(resolver, staged, table))
        grain = built_in.build_grain_checks(dataset.grain, dataset.checks, dataset.mode == "upsert")
        if dataset.mode == "append" and dataset.grain and LOAD_DATE not in dataset.grain:
            published = register_overlapping_rows(
                resolver, check_input.load, retyped=bool(rewritten or problem)
            )
            grain.append(built_in.NewKeys(columns=dataset.grain, published=published))
        repeated_date = _find_date_with_same_bytes(context, request, export) or find_repeated_date(
            context,
            request,
            check_input.load,
            partial(_open_accepted_load, resolver),
            metadata,
            baseline.backfilled_measurements,
        )
        built_ins = _build_built_in_checks(resolver, staged, problem, repeated_date)
        evaluations = run_suite([*built_ins, *grain, *user_checks], check_input)
        evaluations = reject_text_orderings(evaluations, check_input.load, dataset.columns)
        results = [evaluation.result for evaluation in evaluations]
        report = Report(request.dataset_name, request.load_date, "published", row_count, results)
        failing_rows = None
        if context.persist and (row_split or not report.passed):
            failing_rows = _save_failing_rows(
                [] if report.passed else evaluations, check_input.load, row_split
            )
        if row_split:
            report = replace(
                report,
                checks=row_split.merge_results(results),
                rows_set_aside=row_count - staged.row_count,
            )
        if not report.passed:
            report = replace(report, causes=diagnose_causes(evaluations, check_input))
        return EvaluatedLoad(
            export,
            report,
            age_days,
            staged,
            table,
            rewritten,
            blocking_errors=(
                *filter(None, [problem]),
                *_describe_upsert_key_errors(context, request.dataset_name, evaluations),
            ),
            failing_rows=failing_rows,
            metrics=_compute_metrics(context, request.dataset_name, evaluations, check_input.load)
            if context.persist
            else {},
            measurements=collect_measurements(evaluations) | metadata,
            backfilled_measurements=baseline.backfilled_measurements,
            reset_keys=collect_reset_keys(evaluations),
        )


def _get_age_days(context: RunContext, request: LoadRequest, export: Export) -> int:
    """Return the days between the load date and the export's first evaluation."""
    for load in context.get_history(request.dataset_name).list_versions(request.load_date):
        if load.size_bytes == export.size_bytes and load.digest == export.digest:
            return load.age_days
    return context.get_dataset(request.dataset_name).get_age_days(
        request.load_date, context.now, context.project.zone
    )


def _register_load(resolver: TableResolver, staged: StagedLoad, table: Table) -> Subject:
    session = resolver.session
    columns = register_staged_load(
        session,
        LOAD_VIEW,
        staged,
        resolver.load_date,
        get_required_columns(resolver.context, resolver.dataset_name) | table.data_columns,
    )
    resolver.register_query(resolver.dataset_name, select_visible_columns(LOAD_VIEW))
    return replace(
        resolver.create_subject(resolver.dataset_name, LOAD_VIEW, columns, staged.row_count),
        unconverted=frozenset(staged.unconverted),
        file_names=staged.file_names,
        staged=staged,
        aliases=resolver.dataset.alias_map,
        decimal_mark=staged.decimal_mark,
        lag_days=resolver.dataset.lag_days,
    )


def _open_accepted_load(resolver: TableResolver, load: Load) -> Subject:
    """Return the rows of an accepted `load`, with the table's current columns."""
    dataset, (table, files) = resolver.dataset, resolver.get_table(load.dataset)
    stored_file = resolver.store.get_evidence_directory(load) / evidence.ROWS_FILE
    file = (
        files[str(load.load_date)]
        if load.state == LoadState.LIVE
        else str(resolver.session.link_file(stored_file))
    )
    select = build_files_select(table, {str(load.load_date): file}, table.name)
    resolver.session.register_table(f"{INTERNAL_COLUMN_PREFIX}past", lambda: select)
    subject = resolver.create_query_subject(
        load.dataset, f"FROM {INTERNAL_COLUMN_PREFIX}past", load.row_count or 0
    )
    return replace(
        subject, day=load.load_date, lag_days=dataset.lag_days, aliases=dataset.alias_map
    )


def _build_built_in_checks(
    resolver: TableResolver, staged: StagedLoad, problem: str | None, repeated_date: date | None
) -> list[Check]:
    dataset = resolver.dataset
    previous_load = next(
        resolver.store.ledger.iter_loads_before(
            resolver.dataset_name, resolver.load_date + DAY, LoadState.LIVE
        ),
        None,
    )
    previous = (
        schema_evolution.resolve_column_aliases(
            resolver.store.ledger.get_metadata(previous_load, COLUMN_TYPES_KEY), dataset
        )
        if previous_load
        else None
    )
    # `model_construct` skips building validators, which would slow start-up.
    return [
        built_in.Readable.model_construct(),
        built_in.NotEmpty.model_construct(allowed=dataset.allow_empty),
        built_in.Schema.model_construct(
            found=tuple(staged.columns),
            required=(
                *get_required_columns(resolver.context, resolver.dataset_name),
                *_list_dropped_sql_columns(resolver.context, resolver.dataset_name, staged),
            ),
            previous=tuple(previous) if previous else None,
            problem=problem,
        ),
        *built_in.build_type_checks(
            {name: column.type for name, column in dataset.columns.items()}
            | {name: staged.columns[name] for name in staged.unconverted},
            staged.unconverted,
        ),
        built_in.Repeat.model_construct(
            same_as=repeated_date, severity="warn" if dataset.mode == "snapshot" else "error"
        ),
    ]


def _list_dropped_sql_columns(
    context: RunContext, dataset_name: str, staged: StagedLoad
) -> list[str]:
    """Return dropped columns that check SQL names: it would read NULL and always pass."""
    dropped = [
        name for name in get_published_columns(context, dataset_name) if name not in staged.columns
    ]
    checks = context.select_checks(context.get_dataset(dataset_name).checks) if dropped else []
    referenced = {
        name
        for check in checks
        for sql in check.list_sql_queries()
        for name in find_column_names(sql)
    }
    return [name for name in dropped if normalize_name(name) in referenced]


def _find_date_with_same_bytes(
    context: RunContext, request: LoadRequest, export: Export
) -> date | None:
    # Compare sizes first, so that `check` need not hash a large file.
    same_size_loads = context.store.ledger.find_live_loads_by_size(
        request.dataset_name, export.size_bytes
    )
    return max(
        (
            load.load_date
            for load in same_size_loads
            if load.load_date != request.load_date and load.digest == export.digest
        ),
        default=None,
    )


def _describe_upsert_key_errors(
    context: RunContext, dataset_name: str, evaluations: list[CheckEvaluation]
) -> list[str]:
    """Return an error per failed grain check, which would make an upsert nondeterministic."""
    dataset = context.get_dataset(dataset_name)
    if dataset.mode != "upsert":
        return []
    return [
        f"{evaluation.result.name}: {evaluation.result.message}. "
        "An upsert needs a whole, unique key."
        for evaluation in evaluations
        if evaluation.result.is_blocking
        and built_in.is_grain_check(evaluation.check, dataset.grain)
    ]


def _save_failing_rows(
    evaluations: list[CheckEvaluation], load: Subject, row_split: set_aside.RowSplit | None
) -> Path | None:
    selects = [row_split.select] if row_split else []
    if conditions := evidence.collect_failure_conditions(evaluations, load):
        selects.append(evidence.build_failing_rows_select(conditions, load))
    return load.session.write_parquet(" UNION ALL BY NAME ".join(selects))[0] if selects else None


def _compute_metrics(
    context: RunContext, dataset_name: str, evaluations: list[CheckEvaluation], load: Subject
) -> dict[str, Any]:
    """Return the row count, the checks' metrics and the project's metrics, redacted."""
    values = {"rows": load.rows} | {
        evaluation.measure.sql
        + (
            f" where {evaluation.measure.where}" if evaluation.measure.where else ""
        ): evaluation.value
        for evaluation in evaluations
        if isinstance(evaluation.measure, Aggregate) and hasattr(evaluation.check, "metric")
    }
    values.pop("count(*)", None)
    measures = {
        name: Aggregate(metric.versions[-1].sql)
        for name, metric in context.project.metrics.items()
        if metric.table == dataset_name
    }
    metrics = {}
    for name in {**values, **measures}:
        try:
            metrics[name] = to_json_number(
                to_decimal(measures[name].take(load) if name in measures else values[name])
            )
        except CannotRun:
            continue
    return redact_figures(context.project, metrics)
