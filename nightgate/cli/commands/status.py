"""Say which tables are fresh, stale or held, as of when, and why."""

from argparse import ArgumentParser, Namespace

from nightgate.cli import terminal
from nightgate.core.formatting import escape_control_characters


def add_arguments(parser: ArgumentParser) -> None:
    """Add no arguments."""


def run(arguments: Namespace) -> int:
    from nightgate.api.gate import Gate

    tables = Gate(arguments.project).status()
    if arguments.json:
        for table in tables:
            terminal.print_json(table.to_dict())
        return 0
    rows = [(table.table, table.state, table.as_of, table.why) for table in tables]
    terminal.print_table(["table", "state", "as of", "why"], rows, state=1)
    for table in tables:
        if table.skipped_checks:
            names = escape_control_characters(", ".join(table.skipped_checks))
            print(f"{table.table} has too little history yet for: {names}.")
    return 0
