"""Mark a table as under investigation, or end that, and tell its readers."""

from argparse import ArgumentParser, Namespace

from nightgate.cli import options, terminal


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("table", metavar="TABLE", help="a dataset or model")
    options.add_reason(parser)
    parser.add_argument("--done", action="store_true", help="end the investigation")


def run(arguments: Namespace) -> int:
    from nightgate.api.gate import Gate

    gate = Gate(arguments.project, terminal.print_error)
    gate.investigate(arguments.table, arguments.reason, done=arguments.done, who=arguments.who)
    if not arguments.json:
        print(f"{arguments.table} is {'no longer ' if arguments.done else ''}under investigation.")
    return 0
