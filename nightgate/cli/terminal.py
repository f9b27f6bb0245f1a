"""Printing reports and tables for a person, or as JSON."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count, takewhile
from threading import Event, Thread
from typing import TYPE_CHECKING, Any

from nightgate.core.formatting import escape_control_characters

if TYPE_CHECKING:
    from nightgate.checks.results import CheckResult, Report

RED, GREEN, YELLOW, DIM, BOLD = 31, 32, 33, 2, 1
COLOURS = {
    **dict.fromkeys(["published", "released", "pass", "fresh"], GREEN),
    **dict.fromkeys(["quarantined", "fail", "broken", "held"], RED),
    **dict.fromkeys(["missing", "warn", "stale", "investigating"], YELLOW),
}


def apply_style(text: str, style: int | None = None) -> str:
    if not sys.stdout.isatty() or os.environ.get("NO_COLOR"):
        return escape_control_characters(text)
    code = style or COLOURS.get(text.strip().lower(), DIM)
    return f"\x1b[{code}m{escape_control_characters(text)}\x1b[0m"


def print_error(text: str) -> None:
    print(f"nightgate: {escape_control_characters(text)}", file=sys.stderr)


@contextmanager
def show_elapsed_time(label: str) -> Iterator[None]:
    """Show `label` and the elapsed seconds on standard error, if that is a terminal."""
    if not sys.stderr.isatty():
        yield
        return
    done = Event()

    def print_elapsed_time() -> None:
        for seconds in takewhile(lambda _: not done.wait(1), count(1)):
            # The cursor goes back to the start, so that any other output writes over this.
            print(
                f"\x1b[K{escape_control_characters(label)[:60]}: {seconds} s",
                end="\r",
                file=sys.stderr,
                flush=True,
            )
        print("\x1b[K", end="", file=sys.stderr, flush=True)

    ticker = Thread(target=print_elapsed_time, daemon=True)
    ticker.start()
    try:
        yield
    finally:
        done.set()
        ticker.join()


def print_json(value: Any) -> None:
    print(json.dumps(value, default=_serialize_value), flush=True)


def _serialize_value(value: Any) -> str:
    return str(value.isoformat() if hasattr(value, "isoformat") else value)


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]], state: int = -1) -> None:
    """Print aligned columns, colouring the one at index `state`."""
    lines = [[_format_cell(value) for value in row] for row in (header, *rows)]
    widths = [max(len(line[index]) for line in lines) for index in range(len(header))]
    for line_index, line in enumerate(lines):
        cells = [cell.ljust(width) for cell, width in zip(line, widths, strict=True)]
        if line_index and state >= 0:
            cells[state] = apply_style(cells[state])
        text = "  ".join(cells).rstrip()
        print(text if line_index else apply_style(text, BOLD))


def _format_cell(value: Any) -> str:
    return (
        ""
        if value is None
        else escape_control_characters(str(value)).replace("\n", "\\n").replace("\t", "\\t")
    )


def print_report(report: Report, as_json: bool, *, full: bool = False, label: str = "") -> None:
    """Print the outcome, then any causes, failures, warnings and next commands."""
    if as_json:
        print_json(report.to_dict() | ({"file": label} if label else {}))
        return
    name = escape_control_characters(
        f"{report.dataset} {report.date}{f' {label}' if label else ''}"
    )
    print(f"{name}  {apply_style(report.outcome)}  {report.summarize_counts()}".rstrip())
    for cause in report.causes:
        print(f"  {apply_style(cause.message, BOLD)}")
    other_results = [
        result for result in report.checks if full and not (result.is_blocking or result.is_warning)
    ]
    for result in report.failed + report.warnings + other_results:
        print(f"  {_format_result(result, report.summarize_result(result))}")
    for note in report.notes:
        print(f"  {escape_control_characters(note)}")
    for decision in report.decisions:
        print(
            escape_control_characters(
                f"  {decision.action.capitalize()} by {decision.who} "
                f"at {decision.at}: {decision.reason}"
            )
        )
    if report.next_commands and (full or report.exit_status):
        print(
            "  Next:",
            *(f"    {escape_control_characters(command)}" for command in report.next_commands),
            sep="\n",
        )
    sys.stdout.flush()


def _format_result(result: CheckResult, message: str) -> str:
    status = apply_style(f"{result.status.upper():7}")
    return f"{status} " + escape_control_characters(f"{result.name}: {message}")
