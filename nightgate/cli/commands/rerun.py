"""Judge a held load again, or all of them oldest first, with today's suite."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from nightgate.cli import options, terminal


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("dataset", metavar="DATASET")
    parser.add_argument("date", nargs="?", type=options.parse_date, metavar="DATE")
    parser.add_argument(
        "--file",
        type=Path,
        action="append",
        default=[],
        metavar="F",
        help="in place of the held copy",
    )
    parser.add_argument("--refetch", action="store_true", help="judge the export as it is now")


def run(arguments: Namespace) -> int:
    from nightgate.cli.progress import execute_with_progress
    from nightgate.config.loader import load_project
    from nightgate.flows.orchestration.running import plan_rerun

    project = load_project(arguments.project)
    plan = plan_rerun(project, arguments.dataset, arguments.date, arguments.file, arguments.refetch)
    if not plan.requests:
        terminal.print_error(f"{arguments.dataset} has no held load, so there is nothing to rerun.")
    return execute_with_progress(plan, arguments.json)
