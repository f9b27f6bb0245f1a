"""The demo's project: a shop's fortnight, with one night broken in four ways."""

import calendar
import csv
from collections.abc import Iterable, Sequence
from datetime import date
from decimal import Decimal
from pathlib import Path
from random import Random

from nightgate.core.errors import UsageError
from nightgate.core.schedule import iter_dates

FIRST_DATE, BROKEN_DATE, LAST_DATE = date(2025, 6, 2), date(2025, 6, 12), date(2025, 6, 15)
CORRECTED_EXPORT = Path("corrected", f"orders_{BROKEN_DATE}.csv")
MARKER_FILE = ".nightgate-demo"
HEADER = ("order_id", "order_date", "customer_id", "status", "currency", "amount")
REGIONS = ("London", "Midlands", "North", "Scotland", "South", "Wales")
CUSTOMER_COUNT = 240
TEMPLATE = Path(__file__).parent / "templates" / "demo.yml"

type Order = tuple[str, date, str, str, str, Decimal]


class DirectoryNotEmptyError(UsageError):
    """The demo would overwrite the user's files."""


def is_untouched_demo(directory: Path) -> bool:
    """Return whether `directory` holds a demo whose project file is unmodified."""
    file = directory / "nightgate.yml"
    return (directory / MARKER_FILE).exists() and (
        not file.exists() or file.read_bytes() == (directory / MARKER_FILE).read_bytes()
    )


def write_project(directory: Path) -> None:
    if directory.exists() and not (directory.is_dir() and _is_writable_target(directory)):
        raise DirectoryNotEmptyError(
            f"{directory} exists, and is not the demo as it was written. Nothing was changed. "
            "Give another directory: nightgate demo DIR"
        )
    directory.mkdir(parents=True, exist_ok=True)
    for name in (MARKER_FILE, "nightgate.yml"):
        (directory / name).write_bytes(TEMPLATE.read_bytes())
    customers = [
        (_format_customer_id(index), REGIONS[index * index % 11 % len(REGIONS)])
        for index in range(CUSTOMER_COUNT)
    ]
    _write_csv(directory / "customers.csv", ("customer_id", "region"), customers)
    for load_date in iter_dates(FIRST_DATE, LAST_DATE):
        rows = (
            _corrupt_orders(_generate_orders(load_date))
            if load_date == BROKEN_DATE
            else _generate_orders(load_date)
        )
        _write_csv(directory / "exports" / f"orders_{load_date}.csv", HEADER, rows)
    _write_csv(directory / CORRECTED_EXPORT, HEADER, _generate_orders(BROKEN_DATE))


def _is_writable_target(directory: Path) -> bool:
    return is_untouched_demo(directory) or not any(directory.iterdir())


def _format_customer_id(number: int) -> str:
    return f"C-{1001 + number}"


def _generate_orders(load_date: date) -> list[Order]:
    # Only `random()` is promised to give the same numbers in every release of Python.
    random = Random(load_date.toordinal()).random
    row_count = round((132 if load_date.weekday() >= calendar.SATURDAY else 115) + 16 * random())
    return [
        (
            f"KO-{50_000 + 200 * (load_date - FIRST_DATE).days + index}",
            load_date,
            _format_customer_id(int(CUSTOMER_COUNT * random())),
            ("paid", "cancelled", "refunded")[sum(map(random().__gt__, (0.88, 0.95)))],
            "GBP",
            Decimal(int(850 + 18_000 * random() * random())).scaleb(-2),
        )
        for index in range(row_count)
    ]


def _corrupt_orders(orders: list[Order]) -> list[Order]:
    """Return `orders` duplicated, in pence, with upper-case statuses and no currency."""
    return 2 * [
        (order, load_date, customer, status.upper(), "", amount.scaleb(2))
        for order, load_date, customer, status, _, amount in orders
    ]


def _write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    path.parent.mkdir(exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows([header, *rows])
