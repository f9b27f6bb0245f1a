"""Run the nightly flow: publish each load, or hold it and alert."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from nightgate.cli import options


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("datasets", nargs="*", metavar="DATASET", help="default: all")
    parser.add_argument(
        "--date", type=options.parse_date, metavar="D", help="default: the newest due"
    )
    options.add_range(parser)
    parser.add_argument(
        "--file", type=Path, action="append", default=[], metavar="F", help="in place of the export"
    )
    parser.add_argument("--report-only", action="store_true", help="publish a failing load too")


def run(arguments: Namespace) -> int:
    from nightgate.cli.progress import execute_with_progress
    from nightgate.config.loader import load_project
    from nightgate.flows.orchestration.running import plan_run

    first, last = options.get_date_range(arguments)
    project = load_project(arguments.project)
    plan = plan_run(project, arguments.datasets, first, last, arguments.file, arguments.report_only)
    return execute_with_progress(plan, arguments.json)
