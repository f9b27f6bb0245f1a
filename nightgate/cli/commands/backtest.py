"""Replay past exports from an empty baseline, and store nothing."""

from __future__ import annotations

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from textwrap import fill
from typing import TYPE_CHECKING

from nightgate.cli import options, terminal
from nightgate.core.formatting import escape_control_characters

if TYPE_CHECKING:
    from nightgate.checks.results import Report
    from nightgate.config.project import Project
    from nightgate.tools.backtest.drill import DrillResult
    from nightgate.tools.backtest.replay import ProgressCallback

LINE_WIDTH = 100


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("dataset", metavar="DATASET")
    options.add_range(parser, required=True)
    parser.add_argument(
        "--drill", action="store_true", help="plant faults, and suggest checks for those that pass"
    )
    parser.add_argument("--out", type=Path, metavar="DIR", help="also write an HTML report there")


def run(arguments: Namespace) -> int:
    from nightgate.config.loader import load_project
    from nightgate.tools.backtest.drill import run_drill
    from nightgate.tools.backtest.replay import open_replay

    project, dataset = load_project(arguments.project, alerts=False), arguments.dataset
    with (
        _show_progress() as progress,
        open_replay(project, dataset, arguments.first, arguments.last, progress) as replay,
    ):
        members = [replay.select_member(name) for name in project.expand_names([dataset])]
        drills = [run_drill(member, progress) if arguments.drill else None for member in members]
    for member, drill_result in zip(members, drills, strict=True):
        _print_backtest(arguments, project, member.dataset, member.reports, drill_result)
    return max((report.exit_status for report in replay.reports), default=0)


def _print_backtest(
    arguments: Namespace,
    project: Project,
    dataset: str,
    reports: list[Report],
    drill_result: DrillResult | None,
) -> None:
    from nightgate.tools.backtest.summary import summarize_backtest

    summary, is_member = summarize_backtest(dataset, reports), dataset != arguments.dataset
    if arguments.json:
        for report in reports:
            extra = (
                {"drill": drill_result.to_dict()} if drill_result and report is reports[-1] else {}
            )
            terminal.print_json(report.to_dict() | extra)
    else:
        if is_member:
            print(f"\n{escape_control_characters(dataset)}\n")
        _print_loads(reports)
        _print_check_counts(reports)
        print(fill(escape_control_characters(summary), LINE_WIDTH))
        if drill_result:
            _print_drill(dataset, drill_result)
    if arguments.out:
        from nightgate.report.pages import write_backtest

        output_directory = arguments.out / dataset if is_member else arguments.out
        write_backtest(project, dataset, reports, output_directory, summary)
        print(f"The report is in {output_directory}.", file=sys.stderr)


@contextmanager
def _show_progress() -> Iterator[ProgressCallback]:
    from nightgate.tools.backtest.replay import ignore_progress

    if not sys.stderr.isatty():
        yield ignore_progress
        return
    import rich.console
    import rich.progress

    with rich.progress.Progress(console=rich.console.Console(stderr=True), transient=True) as bar:
        task = bar.add_task("Replaying")
        yield lambda label, done, total: bar.update(
            task, description=label, completed=done, total=total
        )


def _print_loads(reports: Sequence[Report]) -> None:
    rows = [
        (
            report.date,
            report.outcome,
            None if report.rows is None else f"{report.rows:,}",
            _describe_outcome(report),
        )
        for report in reports
    ]
    terminal.print_table(["date", "outcome", "rows", "why"], rows, state=1)
    print()


def _describe_outcome(report: Report) -> str:
    from nightgate.core.formatting import format_list

    if report.causes:
        return " ".join(cause.message for cause in report.causes)
    if report.failed_count == 1:
        return f"{report.failed[0].name}: {report.failed[0].message}"
    if report.failed:
        return format_list(result.name for result in report.failed)
    warnings = format_list(result.name for result in report.warnings)
    return f"warning: {warnings}" if warnings else " ".join(report.notes)


def _print_check_counts(reports: Sequence[Report]) -> None:
    from nightgate.tools.backtest.summary import count_check_statuses

    counts = {"fail": "failed", "alone": "alone", "broken": "broken", "warn": "warned"}
    counts |= {"skipped": "skipped", "pass": "passed"}
    rows = [
        (name, *(statuses[key] for key in counts))
        for name, statuses in count_check_statuses(reports).items()
    ]
    if rows:
        terminal.print_table(["nights by check", *counts.values()], rows)
        print()


def _print_drill(dataset: str, drill: DrillResult) -> None:
    from nightgate.config.yaml_writer import format_comment
    from nightgate.core.formatting import format_count, format_list
    from nightgate.tools.backtest.drill import DRIFT

    if not drill.trials:
        print("\nNo faults were planted: a drill needs a night that would have been published.")
        return
    undetected = [trial for trial in drill.trials if not trial.stopped]
    print(
        f"\nOf {format_count(len(drill.trials), 'fault')} planted "
        f"in copies of {format_list(drill.nights)}, "
        f"{len(undetected)} would get through.\n"
    )
    rows = [
        (trial.fault, "held" if trial.stopped else "GETS THROUGH", format_list(trial.stopped_by))
        for trial in sorted(drill.trials, key=lambda trial: trial.stopped)
    ]
    terminal.print_table(["fault", "outcome", "by"], rows)
    if drill.skipped:
        names = escape_control_characters(format_list(drill.skipped))
        print(f"\nThese checks had too little history to take part, so replay more nights: {names}")
    if suggestions := drill.select_suggestions():
        print(f"\nTo stop them, add these to the checks of {dataset}. None holds a night above.\n")
    for line, faults in suggestions.items():
        print(*(f"      {format_comment(fault)}" for fault in faults), f"      - {line}", sep="\n")
    if (by_drift := sum(DRIFT in trial.remedies for trial in undetected)) > 1:
        print(f"\n{DRIFT} alone would stop {by_drift} of the {len(undetected)}.")
    if unremedied := [trial.fault for trial in undetected if not trial.remedies]:
        print("\nNo check that was tried stops these and spares the real nights:")
        print(*(f"  {escape_control_characters(fault)}" for fault in unremedied), sep="\n")
