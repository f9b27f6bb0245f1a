"""Write the HTML report: can each table be trusted, and what happened each night."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from nightgate.cli import terminal
from nightgate.core.formatting import escape_control_characters

DEFAULT_OUTPUT_DIRECTORY = "nightgate-report"


def add_arguments(parser: ArgumentParser) -> None:
    help_text = f"default: {DEFAULT_OUTPUT_DIRECTORY}, beside the project file"
    parser.add_argument("--out", type=Path, metavar="DIR", help=help_text)


def run(arguments: Namespace) -> int:
    from nightgate.api.gate import Gate
    from nightgate.report.pages import write_report
    from nightgate.warehouse.store import OWNER_ONLY_MODE

    project = Gate(arguments.project).load_project()
    out = arguments.out or project.directory / DEFAULT_OUTPUT_DIRECTORY
    if not arguments.out:
        # It quotes held rows, so other users see it only where someone chose to put it.
        out.mkdir(OWNER_ONLY_MODE, exist_ok=True)
    index = write_report(project, out)
    if arguments.json:
        terminal.print_json({"report": index})
    else:
        print(escape_control_characters(f"The report is at {index}"))
    return 0
