"""List each date's latest state, oldest first."""

from argparse import ArgumentParser, Namespace

from nightgate.cli import terminal


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("dataset", nargs="?", metavar="DATASET", help="default: all")


def run(arguments: Namespace) -> int:
    from nightgate.api.gate import Gate

    reports = Gate(arguments.project).loads(arguments.dataset)
    if arguments.json:
        for report in reports:
            terminal.print_report(report, as_json=True)
    elif reports:
        rows = [
            (report.dataset, report.date, report.outcome, report.summarize_counts())
            for report in reports
        ]
        terminal.print_table(["dataset", "date", "outcome", "result"], rows, state=2)
    else:
        print("No loads yet. `nightgate run` takes the first.")
    return 0
