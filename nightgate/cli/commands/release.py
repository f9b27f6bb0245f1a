"""Publish a held, retracted or replaced load on your word.

A plain release teaches the baseline nothing.
"""

from argparse import ArgumentParser, Namespace

from nightgate.cli import options, terminal


def add_arguments(parser: ArgumentParser) -> None:
    options.add_load(parser)
    options.add_reason(parser)
    parser.add_argument(
        "--new-normal", action="store_true", help="restart the measurements that failed from here"
    )
    parser.add_argument(
        "--blank-bad-values",
        action="store_true",
        help="agree that values which did not convert become NULL",
    )
    parser.add_argument("--version", metavar="V", help="which of the date's loads, from `show`")


def run(arguments: Namespace) -> int:
    from nightgate.api.gate import Gate
    from nightgate.pipeline.decisions import release_loads

    gate = Gate(arguments.project, terminal.print_error)
    with gate.open_decision(arguments.dataset, arguments.date, arguments.who) as (context, request):
        reports = release_loads(
            context,
            request,
            arguments.reason,
            new_normal=arguments.new_normal,
            blank_bad_values=arguments.blank_bad_values,
            version=arguments.version,
        )
    for report in reports:
        terminal.print_report(report, arguments.json)
    return 0
