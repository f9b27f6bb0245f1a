"""Copy the store to a new directory, which opens as a `home`. It is safe during a run."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from nightgate.cli import terminal
from nightgate.core.formatting import escape_control_characters


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("directory", type=Path, metavar="DIR", help="a new or empty directory")


def run(arguments: Namespace) -> int:
    from nightgate.config.loader import load_project
    from nightgate.pipeline.backup import create_backup

    project = load_project(arguments.project, alerts=False)
    with terminal.show_elapsed_time("Copying the store"):
        problems = create_backup(project, arguments.directory)
    if arguments.json:
        terminal.print_json({"backup": arguments.directory, "problems": problems})
    else:
        lines = [f"The backup is at {arguments.directory}", *problems]
        print(escape_control_characters("\n".join(lines)))
    if problems:
        terminal.print_error(
            "The backup has the errors above. Keep earlier backups, and run "
            "`nightgate verify --repair`."
        )
    return int(bool(problems))
