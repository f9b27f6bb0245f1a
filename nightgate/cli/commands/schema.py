"""Print the project file's JSON Schema, for editors. It includes the project's own check types."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from nightgate.cli import terminal
from nightgate.core.errors import UsageError


def add_arguments(parser: ArgumentParser) -> None:
    """Add no arguments."""


def run(arguments: Namespace) -> int:
    from nightgate.config.json_schema import build_project_schema
    from nightgate.config.project import DEFAULT_PROJECT_FILE
    from nightgate.tools.validation import load_project_offline

    if arguments.project or Path(DEFAULT_PROJECT_FILE).exists():
        try:
            load_project_offline(arguments.project)
        except UsageError as error:
            # A file with a mistake in it is when the schema is needed most.
            terminal.print_error(f"The project's own check types may be left out. {error}")
    print(json.dumps(build_project_schema(), indent=None if arguments.json else 2))
    return 0
