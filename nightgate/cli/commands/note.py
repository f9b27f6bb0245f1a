"""Add an annotation to a table or metric on a date, for charts to join."""

from argparse import ArgumentParser, Namespace

from nightgate.cli import options, terminal


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("table", metavar="TABLE", help="a dataset, model or metric")
    parser.add_argument("date", type=options.parse_date, metavar="DATE")
    parser.add_argument("text", metavar="TEXT")
    options.add_who(parser)


def run(arguments: Namespace) -> int:
    from nightgate.api.gate import Gate

    gate = Gate(arguments.project, terminal.print_error)
    gate.note(arguments.table, arguments.date, arguments.text, who=arguments.who)
    if not arguments.json:
        print("The note is in nightgate.annotations.")
    return 0
