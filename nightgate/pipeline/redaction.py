"""Redaction of stored reports, including columns that became private after the evaluation.

A result records the columns that it quotes. For a result stored without that record, the columns
come from the matching check in the project. Without a match, it may quote any column.
"""

from dataclasses import replace

from nightgate.checks import built_in
from nightgate.checks.base import Check
from nightgate.checks.results import Cause, CheckResult, Report
from nightgate.config.project import Project
from nightgate.core.formatting import format_count, format_list
from nightgate.core.schema import normalize_name
from nightgate.pipeline.measurement_redaction import (
    MEASURING_TYPES,
    has_private_columns,
    measures_private_value,
    redact_measurement,
)

type CheckIndex = dict[tuple[str, str], tuple[str, Check]]
"""Maps the (type, name) of a result to its (table, check)."""
VALUE_FREE_CAUSES = ("blanked_column", "renamed_column", "swapped_columns", "rounded_values")
VALUE_FREE_CHECKS = ("schema", "not_empty", "repeat", "row_count", "metric", "null_rate")
# The notes of a retraction start with the metric changes and the affected tables.
RETRACTION_SUMMARY_NOTE_COUNT = 2
NOTICE = "The rest may quote private values. `nightgate check` on the export says what it can."


def redact_report(project: Project, report: Report) -> Report:
    """Return `report` without the values of private columns and of SQL variables."""
    results = report.checks + (report.quoted_results or [])
    notes, causes, is_retracted = report.notes, report.causes, report.outcome == "retracted"
    if has_private_columns(project):
        index = _index_checks(project, report.dataset)
        results = [_copy_value_sources(project, result, index) for result in results]
        causes = [_redact_cause(project, cause) for cause in causes]
        if is_retracted and report.quoted_results is None and notes[RETRACTION_SUMMARY_NOTE_COUNT:]:
            notes = [*notes[:RETRACTION_SUMMARY_NOTE_COUNT], NOTICE]
    redacted = [_redact_quoted_values(project, redact_measurement(project, r)) for r in results]
    # Longest first, because one message can be a substring of another.
    for old, new in sorted(zip(results, redacted, strict=True), key=lambda p: -len(p[0].message)):
        notes = [note.replace(old.message, new.message) for note in notes]
    report = replace(report, causes=causes, quoted_results=[] if is_retracted else None)
    checks = redacted[: len(report.checks)]
    return replace(report, checks=checks, notes=[project.mask_sql(note) for note in notes])


def _index_checks(project: Project, dataset_name: str) -> CheckIndex:
    """Return the checks that a load of `dataset_name` can run, including those of models."""
    checks: CheckIndex = {}
    for name, model in project.models.items():
        for check in (*built_in.list_grain_checks(model.grain), *model.checks):
            checks[check.type, f"{name}: {check.title}"] = name, check
    if dataset := project.datasets.get(dataset_name):
        types = {name: column.type for name, column in dataset.columns.items()}
        implicit = built_in.list_grain_checks(dataset.grain) + built_in.build_type_checks(types, {})
        for check in (*implicit, built_in.NewKeys(columns=dataset.grain), *dataset.checks):
            checks[check.type, check.title] = dataset_name, check
    return checks


def _copy_value_sources(project: Project, result: CheckResult, checks: CheckIndex) -> CheckResult:
    """Return `result` with the value sources of the check in `checks` that produced it, if any."""
    if result.table is not None or (result.type, result.name) not in checks:
        return result
    table, check = checks[result.type, result.name]
    columns, metric = list(check.get_column_names()), getattr(check, "metric", None)
    if check.name:
        # Unlike a default name, `name` survives a change of the check's column or metric.
        # The message must then contain the current expression, and no private column name.
        expression = columns[0] if check.type == "freshness" else metric
        is_private = any(name in normalize_name(result.message) for name in project.private_names)
        if is_private or not expression or expression not in result.message:
            return result
    if check.is_plugin or not (columns or check.type in MEASURING_TYPES):
        return result
    result = replace(result, table=table, quoted_columns=columns, metric_sql=metric)
    return replace(result, reference_sql=check.get_reference_sql(columns))


def _is_private(project: Project, column: str) -> bool:
    return not project.samples or normalize_name(column) in project.private_names


def _redact_cause(project: Project, cause: Cause) -> Cause:
    if cause.column and _is_private(project, cause.column) and cause.kind not in VALUE_FREE_CAUSES:
        label = cause.kind.replace("_", " ").capitalize()
        return replace(cause, message=f"{label} in {cause.column}, whose values are private.")
    return cause


def _redact_quoted_values(project: Project, result: CheckResult) -> CheckResult:
    if not has_private_columns(project):
        return result
    if result.status == "broken":
        return replace(result, message=f"Could not run. {NOTICE}", details={})
    if result.type == "drift" and (findings := result.details.get("findings")):
        causes = [Cause(item["kind"], item["column"], item["message"]) for item in findings]
        messages = [_redact_cause(project, cause).message for cause in causes]
        if messages == [cause.message for cause in causes]:
            return result
        findings = [item | {"message": text} for item, text in zip(findings, messages, strict=True)]
        message = format_list(messages, separator=" ")
        return replace(result, message=message, details={"findings": findings})
    if not _has_values(result) or _has_only_public_values(project, result):
        return result
    details = {"examples": [], "rows": result.details["rows"]} if "rows" in result.details else {}
    message = f"{format_count(result.failures, 'failure')}. {NOTICE}"
    return replace(result, message=message, details=details)


def _has_only_public_values(project: Project, result: CheckResult) -> bool:
    columns = result.quoted_columns
    if columns is None or any(_is_private(project, column) for column in columns):
        return False
    # A model's SQL at the time may have given a private column a public name.
    if columns and result.table not in project.datasets and result.type != "freshness":
        return False
    return not measures_private_value(project, result)


def _has_values(result: CheckResult) -> bool:
    """Return whether `result` may contain cell values of any column."""
    if result.type in VALUE_FREE_CHECKS:
        return False
    if result.type == "freshness":
        return "value" in result.details
    if result.type in ("history", "reconcile"):
        return bool(result.details.get("groups"))
    return bool(result.details.get("examples", result.failures))
