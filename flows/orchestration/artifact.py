"""A load's report as the Prefect UI shows it: Markdown in which users' text stays text."""

import re
from collections.abc import Sequence

from nightgate.checks.results import CheckResult, Report
from nightgate.core.formatting import format_count, format_list

MAX_LIST_ITEMS = 100
# Whatever could start markup, or a link that Markdown finds by itself.
MARKUP = re.compile(r"[\\`*\[\]<>|~&@!#]|(?<![^\W_])_|_(?![^\W_])|:(?=/)|(?<=www)\.|^[-+=]", re.I)
CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")
OUTCOME_LABELS = {"quarantined": "held"}


def format_headline(report: Report) -> str:
    return f"{report.dataset} {report.date} is {OUTCOME_LABELS.get(report.outcome, report.outcome)}"


def format_summary(report: Report) -> str:
    """Return the message of the flow run's state."""
    sentences = [cause.message for cause in report.causes]
    if report.failed:
        names = format_list(result.name for result in report.failed)
        sentences.append(f"{report.failed_count} of {report.total_checks} checks failed: {names}.")
    elif report.rows is not None:
        warnings = [format_count(report.warning_count, "warning")] if report.warnings else []
        sentences.append(", ".join([format_count(report.rows, "row"), *warnings]) + ".")
    return " ".join([f"{format_headline(report)}.", *sentences, *report.notes])


def render_report(report: Report) -> str:
    blocks = [f"# {escape_markdown(format_headline(report))}"]
    if report.causes:
        blocks += ["## What happened", _format_bullets([cause.message for cause in report.causes])]
    if report.failed:
        blocks += [f"## {report.failed_count} of {report.total_checks} checks failed"]
        blocks += [_format_findings(report.failed)]
    decisions = [f"{item.action} by {item.who}: {item.reason}" for item in report.decisions]
    rows = [] if report.rows is None else [f"The load has {format_count(report.rows, 'row')}."]
    if status_lines := [*report.notes, *rows, *decisions]:
        blocks += ["## Where it stands", _format_bullets(status_lines)]
    if report.next_commands:
        blocks += ["## What to do", _format_code_block("\n".join(report.next_commands))]
    if report.warnings:
        blocks += ["## Warnings", _format_findings(report.warnings)]
    if other_results := [
        result for result in report.checks if not (result.is_blocking or result.is_warning)
    ]:
        blocks += ["## Other checks" if len(other_results) < report.total_checks else "## Checks"]
        blocks += [_format_table(other_results)]
    return "\n\n".join(blocks)


def render_overview(lines: Sequence[str]) -> str:
    """Return the artifact of a run of several loads, with one of `lines` per load."""
    return f"# {format_count(len(lines), 'load')}\n\n{_format_bullets(lines)}"


def build_key(report: Report) -> str:
    """Return the artifact key. The UI groups by key, so a date's reruns form a series."""
    return f"{re.sub('[^a-z0-9]+', '-', report.dataset.lower()).strip('-') or 'load'}-{report.date}"


def escape_markdown(value: str) -> str:
    return MARKUP.sub(r"\\\g<0>", " ".join(value.split()))


def escape_log_message(message: object) -> str:
    """Escape URLs, which the UI would link, and control characters, for a worker's terminal."""
    return CONTROL.sub(" ", re.sub(r"(?i)(https?:)(?=//)", "\\1\u200b", str(message)))


def _format_bullets(lines: Sequence[str]) -> str:
    return "\n".join(
        [f"- {escape_markdown(line)}" for line in lines[:MAX_LIST_ITEMS]] + _format_overflow(lines)
    )


def _format_findings(results: Sequence[CheckResult]) -> str:
    """Format `results` as a list, since the UI does not wrap long table cells."""
    lines = [
        f"- **{escape_markdown(item.name)}**: {escape_markdown(item.message)}"
        for item in results[:MAX_LIST_ITEMS]
    ]
    return "\n".join(lines + _format_overflow(results))


def _format_table(results: Sequence[CheckResult]) -> str:
    rows = [
        f"| {escape_markdown(r.name)} | {r.status} | {escape_markdown(r.message)} |"
        for r in results[:MAX_LIST_ITEMS]
    ]
    return "\n".join(
        ["| check | status | found |", "| --- | --- | --- |", *rows, *_format_overflow(results)]
    )


def _format_overflow(items: Sequence[object]) -> list[str]:
    return [f"\nAnd {len(items) - MAX_LIST_ITEMS:,} more."] if len(items) > MAX_LIST_ITEMS else []


def _format_code_block(lines: str) -> str:
    fence = "```" + max(re.findall("`+", lines), key=len, default="")
    return f"{fence}\n{lines}\n{fence}"
