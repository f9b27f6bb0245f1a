"""Backtest statistics and a plain-language summary."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import date
from itertools import groupby

from nightgate.checks.results import Report
from nightgate.core.formatting import format_count, format_list

MAX_STREAKS = 5
MAX_CAUSES = 4


def count_check_statuses(reports: Sequence[Report]) -> dict[str, Counter[str]]:
    """Count each check's results by status, ordered by failures and then by warnings.

    The extra key `alone` counts the loads that only that check held.
    """
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for report in reports:
        for result in report.checks:
            counts[result.name][result.status] += 1
        if report.failed_count == 1:
            counts[report.failed[0].name]["alone"] += 1

    def get_sort_key(name: str) -> tuple[int, int]:
        return counts[name]["fail"] + counts[name]["broken"], counts[name]["warn"]

    return {name: counts[name] for name in sorted(counts, key=get_sort_key, reverse=True)}


def summarize_backtest(dataset: str, reports: Sequence[Report]) -> str:
    """Return a paragraph that describes `reports` to a dashboard user."""
    arrived = [report for report in reports if report.outcome != "missing"]
    if not arrived:
        return f"No export of {dataset} was found for these dates, so nothing was tested."
    held = [report for report in arrived if report.outcome == "quarantined"]
    parts = [
        f"We replayed {format_count(len(arrived), 'night')} of {dataset} data, "
        f"{_format_range(reports[0].date, reports[-1].date)}, through today's checks."
    ]
    if held:
        parts.append(
            f"{format_count(len(arrived) - len(held), 'night')} would have reached the dashboards "
            f"as usual, and {len(held):,} would have been stopped for a person to look at first."
        )
    else:
        parts.append(
            "None would have been stopped: all would have reached the dashboards as usual."
        )
    if warned := sum(report.passed and bool(report.warnings) for report in arrived):
        parts.append(f"{format_count(warned, 'night')} would have gone through with a warning.")
    if missing := len(reports) - len(arrived):
        parts.append(f"No data was found for {format_count(missing, 'other night')}.")
    if skipped := sum(r.passed and any(c.status == "skipped" for c in r.checks) for r in arrived):
        load_count = format_count(skipped, "night")
        parts.append(f"On {load_count}, some checks had too little to compare with.")
    return " ".join(parts + _describe_streaks(arrived))


def _describe_streaks(reports: Sequence[Report]) -> list[str]:
    """Describe each streak of consecutive loads that the same checks held."""
    runs = groupby(reports, key=lambda report: [result.name for result in report.failed])
    streaks = [list(loads) for failed, loads in runs if failed]
    parts = [
        f"Stopped {_format_range(streak[0].date, streak[-1].date)}: {_describe_failure(streak[0])}"
        for streak in streaks[:MAX_STREAKS]
    ]
    if remaining := sum(map(len, streaks[MAX_STREAKS:])):
        parts.append(f"That leaves {format_count(remaining, 'stopped night')} not described here.")
    return parts


def _describe_failure(report: Report) -> str:
    if report.causes:
        return " ".join(cause.message for cause in report.causes[:MAX_CAUSES])
    if report.rows is None:
        return "the file could not be read."
    if [result.type for result in report.failed] == ["group"]:
        members = format_list(report.failed[0].details["members"])
        return f"it is published together with {members}, which was stopped or missing."
    names = format_list(f"“{result.name}”" for result in report.failed)
    return f"the data did not pass the {'checks' if report.failed_count > 1 else 'check'} {names}."


def _format_range(first: date, last: date) -> str:
    start, end = (f"{value.day} {value:%B %Y}" for value in (first, last))
    return f"on {start}" if first == last else f"from {start} to {end}"
