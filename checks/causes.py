"""Diagnosing the root causes of failed checks. Profiling code is imported only when needed."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from difflib import SequenceMatcher

from nightgate.checks.base import Night
from nightgate.checks.built_in import NewKeys, Repeat, Schema
from nightgate.checks.drift.anomaly import Anomaly
from nightgate.checks.duplicates import Repeats
from nightgate.checks.measures import Counted, restrict_condition
from nightgate.checks.results import Cause
from nightgate.checks.subject import Subject
from nightgate.checks.suite import CheckEvaluation
from nightgate.checks.types.drift import Drift
from nightgate.checks.types.rows import AcceptedValues, NotNull
from nightgate.core.errors import CannotRun
from nightgate.core.formatting import format_count, format_value
from nightgate.core.schema import normalize_name
from nightgate.core.sql import literal

logger = logging.getLogger(__name__)

MAX_CAUSES = 6
# Fewer failing rows are isolated errors, which the check's own message describes.
MIN_WIDESPREAD_ROWS, MIN_WIDESPREAD_SHARE = 2, 0.02
MIN_BLANKED_SHARE = 0.1
MAX_KEY_REPLAY_SHARE = 0.9  # Never a full replay, since new rows may reuse keys.
MIN_NAME_SIMILARITY = 0.6
# Without a `drift` check no profiles are stored, so baseline loads must be read again.
MAX_PROFILED_LOADS, MAX_PROFILED_ROWS = 14, 20_000_000


def diagnose_causes(evaluations: Sequence[CheckEvaluation], night: Night) -> list[Cause]:
    """Return the causes of the failures in `evaluations`, in descending order of priority."""
    failed = [item for item in evaluations if item.result.status == "fail"]
    widespread = list(filter(_is_widespread, failed))
    if not widespread or not night.load.rows:
        return []
    from nightgate.checks.drift.detection import select_root_causes

    causes = [cause for item in failed for cause in _detect_renamed_columns(item, night.load)]
    missing = {
        normalize_name(name) for item in failed for name in item.result.details.get("missing", ())
    }
    anomalies: list[Anomaly] = []
    for evaluation in widespread:
        with _suppress_diagnosis_errors():
            anomalies += _infer_anomalies(evaluation, night.load)
    with _suppress_diagnosis_errors():
        # These come last and replace a check's anomaly, because their messages have more detail.
        anomalies += _find_baseline_anomalies(evaluations, widespread, night)
    anomalies = [item for item in anomalies if normalize_name(item.column or "") not in missing]
    unique = list({(item.type, item.column): item for item in anomalies}.values())
    causes += [Cause(item.type, item.column, item.message) for item in select_root_causes(unique)]
    return causes[:MAX_CAUSES]


@contextmanager
def _suppress_diagnosis_errors() -> Iterator[None]:
    """Log and suppress errors: causes only explain a verdict, which must still be reported."""
    try:
        yield
    except (CannotRun, ArithmeticError, LookupError, ValueError) as error:
        logger.debug("Skipped a diagnosis that raised %s", type(error).__name__)


def _is_widespread(evaluation: CheckEvaluation) -> bool:
    if not isinstance(counted := evaluation.value, Counted):
        return True
    min_rows = max(MIN_WIDESPREAD_ROWS, MIN_WIDESPREAD_SHARE * counted.of)
    return (counted.rows or counted.failures) >= min_rows


def _find_baseline_anomalies(
    evaluations: Sequence[CheckEvaluation], failed: Sequence[CheckEvaluation], night: Night
) -> list[Anomaly]:
    """Return the drift anomalies that are blocking, or that concern what a failed check reads."""
    drifts = [
        item for item in evaluations if isinstance(item.check, Drift) and not item.check.where
    ]
    anomalies = []
    if not drifts:
        measure = Drift().measure(night.load)
        window = max(min(MAX_PROFILED_LOADS, MAX_PROFILED_ROWS // night.load.rows), 1)
        if history := night.baseline.values(measure, window):
            anomalies = Drift().find_anomalies(measure.take(night.load), history, night)
    filtered = [item for item in failed if isinstance(item.check, Drift) and item.check.where]
    for evaluation in drifts[:1] + filtered:
        anomalies += map(Anomaly.from_dict, evaluation.result.details.get("findings", ()))
    checks = [item.check for item in failed if not isinstance(item.check, Drift)]
    terms = [f"{check.get_column_names()} {getattr(check, 'metric', '')}" for check in checks]
    terms += ["count(*)" for check in checks if check.type == "row_count"]
    text = " ".join(terms).casefold()
    has_gap = any(item.is_blocking and item.type.startswith("missing") for item in anomalies)
    return [
        item
        for item in anomalies
        if item.is_blocking
        or (item.type == "partial_load" and (has_gap or "count(" in text or "sum(" in text))
        or (
            item.column
            and re.search(rf"(?<!\w){re.escape(normalize_name(item.column))}(?!\w)", text)
        )
    ]


def _infer_anomalies(evaluation: CheckEvaluation, load: Subject) -> Iterator[Anomaly]:
    """Yield the anomalies that a failed check proves without a baseline."""
    check, counted = evaluation.check, evaluation.value
    if isinstance(check, Repeat):
        message = f"The export is the one of {check.same_as}. That load would be shown as new."
        yield Anomaly("replayed_load", None, message)
    if not isinstance(counted, Counted):
        return
    share = counted.failures / max(counted.of, 1)
    if isinstance(check, NewKeys):
        message = f"{share:.0%} of the rows have a key that is already published"
        message += ", and would count twice."
        yield Anomaly("replayed_load", None, message, True, min(share, MAX_KEY_REPLAY_SHARE))
    elif isinstance(evaluation.measure, Repeats):
        yield Anomaly("repeated_rows", None, _describe_repeats(evaluation.measure, counted, load))
    elif isinstance(check, NotNull) and share >= MIN_BLANKED_SHARE:
        message = f"{check.column} is blank in {share:.0%} of rows."
        message += " Figures that use it would leave them out."
        yield Anomaly("blanked_column", load.resolve_column(check.column), message)
    elif isinstance(check, AcceptedValues) and load.type(check.column) == "text":
        yield from _detect_case_change(check, counted, load)


def _describe_repeats(measure: Repeats, counted: Counted, load: Subject) -> str:
    """Describe duplicate keys as whole-row copies, if those explain at least half of them."""
    from nightgate.checks.drift.detectors.volume import describe_duplicates
    from nightgate.checks.drift.profiling import profile_load

    profile, excess_rows = profile_load(load, measure.where), counted.rows - counted.failures
    rows, excess_share = profile.duplicates, excess_rows / counted.of
    if rows.repeated_count and 1 - rows.distinct_count / rows.row_count >= excess_share / 2:
        return describe_duplicates(profile)
    return (
        f"{format_count(excess_rows, 'row repeats', 'rows repeat')} the "
        f"{', '.join(measure.columns)} of another with other values: a join that fans out? "
        f"Counts would be {excess_share / (1 - excess_share):.0%} too high."
    )


def _detect_case_change(
    check: AcceptedValues, counted: Counted, load: Subject
) -> Iterator[Anomaly]:
    value, column = load.value(check.column), load.resolve_column(check.column)
    accepted = ", ".join(map(literal, check.values))
    lowercase = ", ".join(literal(text.lower()) for text in check.values)
    condition = f"{value} NOT IN ({accepted}) AND lower({value}) IN ({lowercase})"
    source = f"{load.table} WHERE {restrict_condition(check.where, condition)}"
    [(row_count, first)] = load.session.fetch_rows(f"SELECT count(*), min({value}) FROM {source}")
    if row_count >= counted.failures / 2:
        example = f", as in `{format_value(first)}`" if load.can_show_values(column) else ""
        message = (
            f"{column} is in another case in {row_count / counted.of:.0%} of rows{example}. "
            "Filters and groups on the usual spelling would miss them."
        )
        yield Anomaly("case_change", column, message)


def _detect_renamed_columns(evaluation: CheckEvaluation, load: Subject) -> Iterator[Cause]:
    """Match each missing column with a new one that has a similar name or is the only one."""
    if not isinstance(check := evaluation.check, Schema):
        return
    missing, added = evaluation.result.details["missing"], list(evaluation.result.details["new"])
    if check.previous is None:
        required = set(map(normalize_name, check.required))
        added = [name for name in check.found if normalize_name(name) not in required]
    is_only_change = len(missing) == len(added) == 1 and check.previous is not None
    for name in missing:
        key = normalize_name(name)
        scores = [(SequenceMatcher(None, key, normalize_name(new)).ratio(), new) for new in added]
        similarity, new_name = max(scores, default=(0, ""))
        if similarity >= MIN_NAME_SIMILARITY or is_only_change:
            added.remove(new_name)
            message = (
                f"The column {format_value(name)} is gone and {format_value(new_name)} is new: "
                f"renamed? It would be blank in all {format_count(load.rows, 'row')}. "
                "If so, list the name in `aliases`."
            )
            yield Cause("renamed_column", name, message)
