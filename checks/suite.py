"""Suite execution: compute the measures in batched queries, then evaluate each check."""

import logging
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from nightgate.checks.base import Check, Finding, Night
from nightgate.checks.failing_rows import Rows
from nightgate.checks.measures import LARGE_LOAD_ROWS, Aggregate, Grouped, Measure
from nightgate.checks.results import CheckResult, Status
from nightgate.checks.subject import ReferenceTable, Subject
from nightgate.core.errors import CannotRun, Fault, NightgateError

logger = logging.getLogger(__name__)
MAX_CONCURRENT_QUERIES = 2


@dataclass(frozen=True)
class CheckEvaluation:
    check: Check
    result: CheckResult
    measure: Measure[Any] | None = None
    value: Any = None
    finding: Finding | None = None


def run_suite(checks: Sequence[Check], night: Night) -> list[CheckEvaluation]:
    """Return one evaluation per check. A check that raises is `broken`; the others still run."""
    measures = [_call_catching_errors(check.measure, night.load) for check in checks]
    values = _compute_measures([m for m in measures if isinstance(m, Measure)], night.load)
    evaluations = []
    for check, measure in zip(checks, measures, strict=True):
        value = values[measure] if isinstance(measure, Measure) else measure
        finding = value
        if not isinstance(value, Exception):
            finding = _call_catching_errors(check.judge, value, night)
        if isinstance(finding, Finding):
            result = build_result(check, check.get_status(finding), finding)
            result = _add_value_sources(result, check, measure, night.load)
        else:
            result = build_result(check, "broken", _build_error_finding(check, finding, night.load))
            measure = value = finding = None
        result = night.load.redact_result(check, measure, result)
        logger.debug("Check %r on %s: %s", result.name, night.load.name, result.status)
        evaluations.append(CheckEvaluation(check, result, measure, value, finding))
    return evaluations


def collect_measurements(evaluations: Sequence[CheckEvaluation]) -> dict[str, Any]:
    """Return the measurements to store with the load, by key."""
    persisted = (item for item in evaluations if item.measure and item.measure.is_persisted)
    return {item.measure.storage_key: item.value for item in persisted if item.measure}


def collect_reset_keys(evaluations: Sequence[CheckEvaluation]) -> tuple[str, ...]:
    """Return the baseline keys of the failed checks, which `new_normal` resets."""
    findings = [item.finding for item in evaluations if item.finding and item.finding.failures]
    return tuple(key for finding in findings for key in finding.restarts)


def build_result(check: Check, status: Status, finding: Finding) -> CheckResult:
    return CheckResult(
        name=check.title,
        type=check.type,
        severity=check.severity,
        status=status,
        failures=finding.failures,
        message=finding.message,
        details=finding.details,
        tags=list(check.tags),
    )


def _add_value_sources(
    result: CheckResult, check: Check, measure: Measure[Any] | None, load: Subject
) -> CheckResult:
    """Record in `result` where its values come from, so that it can be redacted at any time."""
    columns = check.get_quoted_columns(load)
    if check.is_plugin and not isinstance(measure, Rows | Aggregate | Grouped):
        columns = None
    elif columns and isinstance(measure, Rows):
        columns = list(dict.fromkeys([*columns, *measure.show]))
    elif columns and isinstance(measure, Grouped):
        columns = list(dict.fromkeys([*columns, measure.by]))
    metric = getattr(check, "metric", None)
    sql = measure.sql if isinstance(measure, Aggregate | Grouped) else metric
    result = replace(result, table=load.name, metric_sql=sql if isinstance(sql, str) else None)
    reference_sql = check.get_reference_sql(columns or [])
    return replace(result, quoted_columns=columns, reference_sql=reference_sql)


def _compute_measures(measures: Sequence[Measure[Any]], subject: Subject) -> dict[Hashable, Any]:
    """Return each measure's value or exception. Batches with a dependency run first."""
    dependencies = [*chain(*(measure.list_dependencies(subject) for measure in measures))]
    batch_keys = set(map(_get_batch_key, dependencies))
    batched = [measure for measure in measures if _get_batch_key(measure) in batch_keys]
    values = _compute_batches(dependencies + batched, subject)
    remaining = [measure for measure in measures if measure not in values]
    return values | _compute_batches(remaining, replace(subject, dependency_values=values))


def _get_batch_key(measure: Measure[Any]) -> Hashable:
    return type(measure), measure.get_query_group()


def _compute_batches(measures: Iterable[Measure[Any]], subject: Subject) -> dict[Hashable, Any]:
    batches: dict[Hashable, list[Measure[Any]]] = defaultdict(list)
    for measure in dict.fromkeys(measures):
        batches[_get_batch_key(measure)].append(measure)

    def compute_batch(batch: list[Measure[Any]]) -> Sequence[Any]:
        if len(batch) > 1:
            # One invalid measure fails the whole query. Retry separately to isolate it.
            with suppress(CannotRun):
                return type(batch[0]).take_batch(batch, subject)
        return [_call_catching_errors(measure.take, subject) for measure in batch]

    if subject.rows < LARGE_LOAD_ROWS or len(batches) <= 1:
        results = list(map(compute_batch, batches.values()))
    else:
        from concurrent.futures import ThreadPoolExecutor

        # A second query keeps the cores busy while the first plans, sorts or finishes.
        with ThreadPoolExecutor(MAX_CONCURRENT_QUERIES) as pool:
            results = list(pool.map(compute_batch, batches.values()))
    return dict(zip(chain(*batches.values()), chain(*results), strict=True))


def _call_catching_errors(function: Any, *arguments: Any) -> Any:
    """Return the function's value or its error, because a check can be plugin code."""
    try:
        return function(*arguments)
    except Fault:
        raise
    except Exception as error:
        return error


def _build_error_finding(check: Check, error: object, load: Subject) -> Finding:
    if isinstance(error, NightgateError):
        reason = str(error)
    elif not isinstance(error, Exception):
        reason = "judge() must return a Finding."
    elif load.session.can_show_values:
        reason = f"{type(error).__name__}: {error}"
    else:
        reason = type(error).__name__
    tables = [_call_catching_errors(load.resolve_table, n, False) for n in check.get_table_names()]
    notes = [table.note for table in tables if isinstance(table, ReferenceTable)]
    return Finding(0, " ".join(["Could not run.", reason, *(n for n in notes if n not in reason)]))
