"""Take a published load out of the tables and the baseline. `release` brings it back."""

from argparse import ArgumentParser, Namespace

from nightgate.cli import options, terminal


def add_arguments(parser: ArgumentParser) -> None:
    options.add_load(parser)
    options.add_reason(parser)


def run(arguments: Namespace) -> int:
    from nightgate.api.gate import Gate
    from nightgate.pipeline.decisions import retract_loads

    gate = Gate(arguments.project, terminal.print_error)
    with gate.open_decision(arguments.dataset, arguments.date, arguments.who) as (context, request):
        reports = retract_loads(context, request, arguments.reason)
    for report in reports:
        terminal.print_report(report, arguments.json)
    return 0
