"""Arguments that several commands take."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from datetime import date

from nightgate.core.errors import UsageError

YEARS = range(1900, 3000)


class InvalidArgumentsError(UsageError):
    """The arguments are incomplete, out of range or contradictory."""


def parse_date(text: str) -> date:
    try:
        parsed = date.fromisoformat(text)
    except ValueError:
        raise ArgumentTypeError(f"`{text}` is not a date such as 2026-01-31") from None
    if parsed.year not in YEARS:
        raise ArgumentTypeError(f"the year of `{text}` is not from 1900 to 2999")
    return parsed


def add_load(parser: ArgumentParser) -> None:
    parser.add_argument("dataset", metavar="DATASET")
    parser.add_argument("date", type=parse_date, metavar="DATE")


def add_range(parser: ArgumentParser, required: bool = False) -> None:
    for flag, name in (("--from", "first"), ("--to", "last")):
        help_text = f"the {name} date of a range"
        parser.add_argument(
            flag, dest=name, type=parse_date, metavar="D", required=required, help=help_text
        )


def get_date_range(arguments: Namespace) -> tuple[date | None, date | None]:
    """Return the first and last date, from one date or from --from and --to."""
    single_date = getattr(arguments, "date", None)
    if single_date and (arguments.first or arguments.last):
        raise InvalidArgumentsError("Give one date, or --from and --to, but not both.")
    if bool(arguments.first) != bool(arguments.last):
        raise InvalidArgumentsError("Give --from and --to together.")
    return (single_date, single_date) if single_date else (arguments.first, arguments.last)


def add_who(parser: ArgumentParser) -> None:
    parser.add_argument("--who", metavar="NAME", help="who decides (default: your user name)")


def add_reason(parser: ArgumentParser) -> None:
    parser.add_argument("--reason", required=True, metavar="R", help="why; it is recorded")
    add_who(parser)
