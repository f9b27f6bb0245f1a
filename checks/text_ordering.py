"""Rejection of checks whose SQL compares numbers as text, where '100' < '20'."""

import re
from collections.abc import Iterable, Sequence

from nightgate.checks.base import Check, Finding
from nightgate.checks.sql_ordering import find_ordered_columns
from nightgate.checks.subject import Subject
from nightgate.checks.suite import CheckEvaluation, build_result
from nightgate.core.schema import normalize_name

# A prefilter, so that most checks are not parsed.
ORDERING_SYNTAX = re.compile(r"[<>]|between|greatest|least", re.IGNORECASE)


def reject_text_orderings(
    evaluations: Sequence[CheckEvaluation], load: Subject, declared_columns: Iterable[str]
) -> list[CheckEvaluation]:
    """Return `evaluations`, with each check that orders undeclared numbers as text `broken`."""
    text_columns = {normalize_name(name) for name in load.columns if load.type(name) == "text"}
    text_columns -= set(map(normalize_name, declared_columns))
    results = []
    for evaluation in evaluations:
        if columns := _find_misordered_columns(evaluation.check, load, text_columns):
            message = (
                f"Could not run. The numbers in {' and '.join(columns)} would be compared as text, "
                "where 100 is less than 20. Declare each column under `columns`, or CAST it."
            )
            result = build_result(evaluation.check, "broken", Finding(0, message))
            results.append(CheckEvaluation(evaluation.check, result))
        else:
            results.append(evaluation)
    return results


def _find_misordered_columns(check: Check, load: Subject, text_columns: set[str]) -> list[str]:
    for query in check.list_sql_queries():
        normalized = normalize_name(query)
        if ORDERING_SYNTAX.search(query) and any(name in normalized for name in text_columns):
            for columns in find_ordered_columns(query):
                is_text = text_columns.issuperset(map(normalize_name, columns))
                if is_text and _has_numbers(load, columns):
                    return columns
    return []


def _has_numbers(load: Subject, columns: list[str]) -> bool:
    """Return whether `columns` have mostly numbers, so that text order can be wrong."""
    values = ", ".join(map(load.value, columns))
    [(is_numeric, has_fixed_width)] = load.session.fetch_rows(f"""
        SELECT count_if(regexp_full_match(value, '[-+]?[0-9.,]+')) * 2 > count(value),
            bool_and(regexp_full_match(value, '[0-9]+')) AND min(length(value)) = max(length(value))
        FROM (SELECT unnest([{values}]) AS value FROM {load.table})""")
    # Columns of digits of one width, such as 20260131, have the same order either way.
    return bool(is_numeric) and not (has_fixed_width and len(columns) > 1)
