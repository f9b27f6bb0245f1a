"""Redaction of private measurements and SQL variable values in results and metrics."""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

from nightgate.checks.base import Check
from nightgate.checks.measures import Aggregate, Grouped, Measure
from nightgate.checks.results import CheckResult
from nightgate.config import lineage
from nightgate.config.project import Project
from nightgate.core.schema import LOAD_DATE
from nightgate.core.sql import quote_identifier
from nightgate.warehouse.sql_parsing import ALL_COLUMNS, find_column_names, find_value_columns

MEASURING_TYPES = ("metric", "history", "reconcile")
PRIVATE_NOTICE = "The values are hidden, because they are computed from a private column."

_find_value_columns = lru_cache(maxsize=1024)(find_value_columns)


def has_private_columns(project: Project) -> bool:
    return not project.samples or bool(project.private_names)


def is_private_model(project: Project, name: str) -> bool:
    """Return whether the model, or one that it reads, names a private column.

    Such SQL can output the column's values under any other name.
    """
    if not has_private_columns(project):
        return False
    models = (lineage.get_upstream_tables(project, name) | {name}) & project.models.keys()
    named = {column for model in models for column in find_column_names(project.models[model].sql)}
    return bool(named & project.private_names if project.samples else named)


def reveals_private_value(project: Project, sql: str, table: str = "") -> bool:
    """Return whether the aggregate `sql` over `table` can output a private value. Counts cannot."""
    if not has_private_columns(project):
        return False
    columns = _find_value_columns(f"SELECT {sql}") - {LOAD_DATE}
    if not project.samples or (table in project.models and is_private_model(project, table)):
        return bool(columns)
    # A table's name, used as a column, is a struct of the whole row.
    return bool(columns & {ALL_COLUMNS, *project.private_names, *project.owners})


def measures_private_value(project: Project, result: CheckResult) -> bool:
    """Return whether the SQL that `result` records can output a private value."""
    expressions = [(table, sql) for table, items in result.reference_sql.items() for sql in items]
    if result.metric_sql:
        expressions.append((result.table or "", result.metric_sql))
    return any(
        reveals_private_value(project, project.expand_sql(sql), table) for table, sql in expressions
    )


def _hide_measurement(result: CheckResult) -> CheckResult:
    if result.status == "skipped":
        return replace(result, details={})
    verdict = "outside" if result.failures else "within"
    message = f"The metric is {verdict} the expected range. {PRIVATE_NOTICE}"
    return replace(result, message=message, details={})


def redact_result(
    project: Project, table: str, check: Check, measure: Measure[Any] | None, result: CheckResult
) -> CheckResult:
    """Redact the `result` that `check` has just produced on the dataset or model `table`."""
    if check.is_plugin and isinstance(measure, Aggregate | Grouped):
        labels = [quote_identifier(measure.by)] if isinstance(measure, Grouped) else []
        if any(reveals_private_value(project, sql, table) for sql in (measure.sql, *labels)):
            result = _hide_measurement(result)
    return redact_measurement(project, result)


def redact_measurement(project: Project, result: CheckResult) -> CheckResult:
    """Mask the variables in `result`, and hide its measurement unless its SQL is public."""
    may_leak = has_private_columns(project) and result.type in MEASURING_TYPES and result.details
    if may_leak and (result.metric_sql is None or measures_private_value(project, result)):
        result = _hide_measurement(result)
    mask = project.mask_sql_values
    return replace(
        result,
        name=project.mask_sql(result.name),
        message=mask(result.message),
        metric_sql=result.metric_sql and mask(result.metric_sql),
        reference_sql={table: [*map(mask, items)] for table, items in result.reference_sql.items()},
    )


def redact_figures(project: Project, figures: Mapping[str, Any]) -> dict[str, Any]:
    """Return the public `figures`, whose keys are `rows`, a metric's name or a check's SQL."""

    def is_private(name: str) -> bool:
        if metric := project.metrics.get(name):
            return reveals_private_value(project, metric.versions[-1].sql, metric.table)
        return name != "rows" and reveals_private_value(project, project.expand_sql(name))

    return {project.mask_sql(key): value for key, value in figures.items() if not is_private(key)}
