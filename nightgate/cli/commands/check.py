"""Judge each file as a date's load, and store nothing."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from nightgate.cli import options, startup, terminal
from nightgate.core.errors import UsageError

JUNIT_HEADER_BYTES = 200


class NotJunitReportError(UsageError):
    """--junit names a file that must not be overwritten."""


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("dataset", metavar="DATASET")
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    parser.add_argument(
        "--date", type=options.parse_date, metavar="D", help="default: the newest due"
    )
    parser.add_argument(
        "--select", action="append", default=[], metavar="TAG", help="only checks with this tag"
    )
    parser.add_argument("--junit", type=Path, metavar="FILE", help="also write JUnit XML there")


def run(arguments: Namespace) -> int:
    from nightgate.config.loader import load_project
    from nightgate.pipeline.planning import plan_check

    with startup.guard_library_imports():
        project = load_project(arguments.project, alerts=False)
        from nightgate.pipeline.steps import check_load

    if not project.has_user_code:
        startup.enable_fast_exit()
    if arguments.junit:
        _truncate_junit_report(arguments.junit)
    reports = []
    for file in arguments.files:
        context, request = plan_check(
            project, arguments.dataset, [file], arguments.date, arguments.select
        )
        with terminal.show_elapsed_time(f"Checking {file.name}"):
            report = check_load(context, request)
        terminal.print_report(report, arguments.json, label=str(file))
        reports.append((str(file), report))
    if arguments.junit:
        from nightgate.cli.junit import write_junit

        write_junit(reports, arguments.junit)
    return max(report.exit_status for _, report in reports)


def _truncate_junit_report(junit: Path) -> None:
    """Truncate an old report, so that it cannot outlive a failed run. Reject any other file."""
    if not junit.is_file():
        return
    with junit.open("rb") as file:
        start = file.read(JUNIT_HEADER_BYTES)
    if start and b"<testsuite" not in start:
        raise NotJunitReportError(
            f"{junit} is not a JUnit report, so it is kept. Give --junit another name."
        )
    junit.write_bytes(b"")
