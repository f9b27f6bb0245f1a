"""Print another tool's checks as a project file, and list what cannot be carried over."""

import sys
from argparse import ArgumentParser, Namespace
from importlib import import_module
from pathlib import Path

from nightgate.cli import terminal


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("tool", choices=["dbt", "odcs", "pycharter"], help="whose file it is")
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help="its YAML files")


def run(arguments: Namespace) -> int:
    from nightgate.tools.importers.target import import_files

    module = import_module(f"nightgate.tools.importers.{arguments.tool}")
    imported = import_files(getattr(module, f"from_{arguments.tool}"), arguments.files)
    if arguments.json:
        terminal.print_json({"yaml": imported.to_yaml(), "not_carried": imported.warnings})
    else:
        # A project file is UTF-8, whatever the terminal's encoding is.
        sys.stdout.flush()
        sys.stdout.buffer.write(imported.to_yaml().encode())
    for remark in imported.warnings:
        terminal.print_error(remark)
    return 0
