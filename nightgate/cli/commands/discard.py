"""Close a held or missing load, or all those of a range, without publishing."""

from argparse import ArgumentParser, Namespace

from nightgate.cli import options, terminal


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("dataset", metavar="DATASET")
    parser.add_argument("date", nargs="?", type=options.parse_date, metavar="DATE")
    options.add_range(parser)
    options.add_reason(parser)


def run(arguments: Namespace) -> int:
    from nightgate.api.gate import Gate
    from nightgate.pipeline.decisions import discard_loads

    gate, dataset = Gate(arguments.project, terminal.print_error), arguments.dataset
    first, last = options.get_date_range(arguments)
    if not (first and last):
        raise options.InvalidArgumentsError("Give the date to discard, or --from and --to.")
    if arguments.date:
        with gate.open_decision(dataset, first, arguments.who) as (context, request):
            reports = discard_loads(context, request, arguments.reason)
    else:
        reports = gate.discard_range(dataset, first, last, arguments.reason, who=arguments.who)
    for report in reports:
        terminal.print_report(report, arguments.json)
    if not reports:
        terminal.print_error(f"Nothing is held or missing from {first} to {last}.")
    return 0
