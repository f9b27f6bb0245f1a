"""Show one load in full, and the command to type next."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from nightgate.cli import options, terminal
from nightgate.core.errors import UsageError


class NoFailingRowsError(UsageError):
    """The load has no failing rows to export."""


def add_arguments(parser: ArgumentParser) -> None:
    options.add_load(parser)
    parser.add_argument(
        "--failing-rows", type=Path, metavar="FILE", help="save them as CSV for a spreadsheet"
    )


def run(arguments: Namespace) -> int:
    from nightgate.api.gate import Gate, list_redacted_reports
    from nightgate.pipeline.context import get_load_history
    from nightgate.pipeline.maintenance import recover_store
    from nightgate.quarantine import evidence
    from nightgate.quarantine.load_history import select_current_load

    project = Gate(arguments.project).load_project()
    store = recover_store(project)
    if arguments.failing_rows:
        project.get_dataset(arguments.dataset)  # Raises UsageError for a group.
    for report in list_redacted_reports(project, store, arguments.dataset, arguments.date):
        terminal.print_report(report, arguments.json, full=True)
        versions = get_load_history(project, store, report.dataset).list_versions(report.date)
        if len(exports := [load for load in versions if load.version]) > 1 and not arguments.json:
            rows = [(load.version, load.state, load.row_count, load.changed_at) for load in exports]
            terminal.print_table(["version", "state", "rows", "since"], rows)
        if arguments.failing_rows:
            load = select_current_load(versions)
            if not (file := load and evidence.find_failing_rows_file(store, load)):
                raise NoFailingRowsError(f"{report.dataset} {report.date} has no failing rows.")
            evidence.export_failing_rows_csv(file, arguments.failing_rows)
    return 0
