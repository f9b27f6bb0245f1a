"""Finding the anomalous loads among past ones, and suggesting checks from the rest."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import date
from typing import Any

from nightgate.checks.drift.anomaly import MIN_BASELINE_LOADS
from nightgate.checks.drift.comparison import Comparison
from nightgate.checks.drift.detection import detect_anomalies, select_root_causes
from nightgate.checks.drift.labels import MAX_LABEL_LENGTH
from nightgate.checks.drift.profiles import LoadProfile
from nightgate.core.formatting import format_count
from nightgate.core.schedule import WEEKDAYS, iter_dates
from nightgate.core.schema import is_numeric_type
from nightgate.tools.learning.keys import GrainChoice, TrainingLoads

MIN_TRAINING_LOADS, WINDOW_LOADS, MIN_TRAINING_ROWS = 7, 28, 30
# This many consecutive anomalous loads are a permanent change, which outdates the earlier loads.
PERMANENT_CHANGE_LOADS = 5
MAX_EARLY_ANOMALY_SHARE = 0.25
MIN_IDLE_WEEKS, MIN_DELIVERY_SHARE = 4, 0.6
MAX_ACCEPTED_VALUES, MIN_VALUE_LOAD_SHARE = 12, 0.8

type Suggestion = tuple[dict[str, Any], str]
"""A check's settings, and the evidence for it."""


def find_anomalous_loads(profiles: list[LoadProfile]) -> dict[date, str]:
    """Return the dates to exclude from training, with the reasons. `profiles` are oldest first."""
    reasons, streak = {}, 0
    valid: list[LoadProfile] = []
    for index, load in enumerate(profiles):
        baseline = valid[-WINDOW_LOADS:] if len(valid) >= MIN_TRAINING_LOADS else []
        if not (reason := _describe_anomaly(load, baseline)):
            valid.append(load)
            streak = 0
            continue
        reasons[load.load_date] = reason
        if (streak := streak + 1) == PERMANENT_CHANGE_LOADS:
            start = index + 1 - streak
            change_date = profiles[start].load_date
            reason = f"The data changed for good on {change_date}. {reasons[change_date]}"
            outdated = {past.load_date: reason for past in profiles[:start]}
            return outdated | find_anomalous_loads(profiles[start:])
    # The first loads had no baseline, so compare each of them with the other valid loads.
    early = {}
    for load in valid[:MIN_TRAINING_LOADS]:
        baseline = [other for other in valid[:WINDOW_LOADS] if other is not load]
        if reason := _describe_anomaly(load, baseline):
            early[load.load_date] = reason
    if early and len(early) <= len(valid) * MAX_EARLY_ANOMALY_SHARE:
        # An anomalous load in the baseline may have masked a later one.
        return early | find_anomalous_loads([p for p in profiles if p.load_date not in early])
    return reasons


def _describe_anomaly(load: LoadProfile, baseline: list[LoadProfile]) -> str | None:
    if len(baseline) < MIN_BASELINE_LOADS:
        return None
    anomalies = detect_anomalies(Comparison(load, baseline))
    causes = select_root_causes([anomaly for anomaly in anomalies if anomaly.is_blocking])
    return causes[0].message if causes else None


def infer_expected_weekdays(dates: Sequence[date]) -> list[str] | None:
    """Return the weekdays that have exports, if the others have had none for `MIN_IDLE_WEEKS`."""
    elapsed = Counter(map(date.weekday, iter_dates(dates[0], dates[-1])))
    delivered = Counter(map(date.weekday, dates))
    idle = [weekday for weekday in range(len(WEEKDAYS)) if not delivered[weekday]]
    is_regular = all(delivered[key] >= MIN_DELIVERY_SHARE * elapsed[key] for key in delivered)
    if idle and is_regular and all(elapsed[weekday] >= MIN_IDLE_WEEKS for weekday in idle):
        return [WEEKDAYS[weekday][:3] for weekday in sorted(delivered)]
    return None


def suggest_checks(past: TrainingLoads, key: GrainChoice) -> Iterator[Suggestion]:
    """Yield checks. Most only warn, since a few loads cannot prove that a value never occurs."""
    yield {"type": "drift"}, "holds a load that looks broken beside the accepted ones"
    if key.unique_columns:
        yield {"type": "unique", "columns": key.unique_columns}, "never repeated within a load"
    if past.row_count < MIN_TRAINING_ROWS:
        return
    sample_size = format_count(sum(profile.sample_size for profile in past.profiles), "row")
    is_large = min(load.rows for load in past.loads) >= MIN_TRAINING_ROWS
    share = "20%" if is_large and len(past.loads) >= MIN_TRAINING_LOADS else "45%"
    for column in past.columns:
        if past.is_filled(column) and column not in key.grain:
            settings: dict[str, Any] = {"type": "not_null", "column": column, "fail_above": share}
            yield settings, f"never blank in {sample_size}; any blank warns"
    for column in past.columns:
        is_amount = is_numeric_type(past.get_type(column)) and past.has_fractions(column)
        if is_amount and not past.aggregate("count(*) FILTER (WHERE key < 0)", column):
            settings = {"type": "range", "column": column, "min": "0", "severity": "warn"}
            yield settings, "never negative"
        if values := _infer_accepted_values(past, column):
            settings = {"type": "accepted_values", "column": column, "values": values}
            yield settings | {"severity": "warn"}, "each is in most loads, and no other"


def _infer_accepted_values(past: TrainingLoads, column: str) -> list[str]:
    profiles = past.get_profiles(column)
    load_counts = Counter(label for profile in profiles for label in profile.top_counts)
    is_enumeration = (
        len(profiles) >= MIN_TRAINING_LOADS
        and past.get_type(column) == "text"
        and past.loads[0].can_show_values(column)
        and 1 < len(load_counts) <= MAX_ACCEPTED_VALUES
        and all(profile.is_text and "digits" not in profile.shape_counts for profile in profiles)
        and min(load_counts.values()) >= MIN_VALUE_LOAD_SHARE * len(profiles)
        and all(len(label) < MAX_LABEL_LENGTH and label.isprintable() for label in load_counts)
        and past.aggregate("count(DISTINCT key)", column) == len(load_counts)
    )
    return sorted(load_counts) if is_enumeration else []
