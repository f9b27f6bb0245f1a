"""Learn a suite from past exports, and write it to the project file."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from itertools import groupby
from typing import TYPE_CHECKING

from nightgate.cli import options, terminal
from nightgate.core.formatting import escape_control_characters, format_count

if TYPE_CHECKING:
    from nightgate.tools.learning.learner import LearningResult


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("dataset", metavar="DATASET")
    parser.add_argument("export", metavar="EXPORT", help="such as exports/orders_{date}.csv")
    options.add_range(parser)


def run(arguments: Namespace) -> int:
    from nightgate.tools.learning.learner import learn_dataset

    first, last = options.get_date_range(arguments)
    learned = learn_dataset(arguments.project, arguments.dataset, arguments.export, first, last)
    if arguments.json:
        terminal.print_json(learned.to_dict())
    else:
        print(*map(escape_control_characters, _format_summary(learned)), sep="\n")
    return 0


def _format_summary(learned: LearningResult) -> Iterator[str]:
    dates = learned.dates
    span = f", {dates[0]} to {dates[-1]}" if dates[1:] else ""
    yield f"Learned {learned.dataset} from {format_count(len(dates), 'export')}{span}."
    for reason, group in groupby(learned.excluded, learned.excluded.get):
        first, *rest = group
        yield f"  Left out {first}{f' to {rest[-1]}' if rest else ''}: {reason}"
    yield from (f"  {note}" for note in learned.notes)
    yield (
        f"Added {format_count(learned.columns_added, 'column')} and "
        f"{format_count(learned.checks_added, 'check')} to {learned.project_file}. "
        f"The grain is [{', '.join(learned.grain)}] and the mode is {learned.mode}."
    )
    yield "Read it over, then fill the baseline:"
    yield f"  {learned.next_command}"
