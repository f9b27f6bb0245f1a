"""Exact numbers: bounds, tolerances and measured values."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal, InvalidOperation
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, PlainValidator, WithJsonSchema

from nightgate.checks.measures import InvalidMetricError
from nightgate.warehouse.query_errors import ColumnTypeError

# A sum of doubles depends on the summation order, but not within this many significant digits.
SIGNIFICANT_DIGITS = 13
NUMBER_OR_TEXT = WithJsonSchema({"type": ["number", "string"]})


def to_decimal(value: object) -> Decimal | None:
    """Return a measured or stored value as an exact number. None if there is no finite one."""
    if value is None:
        return None
    if isinstance(value, bool):
        return Decimal(value)
    text = f"{value:.{SIGNIFICANT_DIGITS}g}" if isinstance(value, float) else str(value)
    try:
        exact = Decimal(text)
    except InvalidOperation as error:
        message = f"The metric must give a number, not {type(value).__name__}."
        raise InvalidMetricError(message) from error
    return exact if exact.is_finite() else None


def reject_text_metric(value: object, sql: str) -> None:
    """Raise `ColumnTypeError` if `value` is text, for which max('9', '100') is '9'."""
    if isinstance(value, str):
        raise ColumnTypeError(
            f"`{sql}` gives text, not a number. "
            "Declare the column's type under `columns`, or cast it inside the aggregate."
        )


def to_json_number(value: Decimal | None) -> int | float | None:
    if value is None:
        return None
    return int(value) if value == value.to_integral_value() else float(value)


def parse_bound(text: str) -> Decimal | date | datetime:
    for parse in (Decimal, date.fromisoformat, datetime.fromisoformat):
        with suppress(InvalidOperation, ValueError):
            bound = parse(text)
            if not isinstance(bound, Decimal) or bound.is_finite():
                return bound
    raise ValueError(f"`{text}` is neither a number such as 1500.50 nor a date such as 2026-01-31")


def _validate_bound(text: str) -> str:
    parse_bound(text)
    return text


Bound = Annotated[str, BeforeValidator(str), AfterValidator(_validate_bound), NUMBER_OR_TEXT]
"""A number, date or time, kept as it was written."""


@dataclass(frozen=True)
class Threshold:
    """An absolute amount or, if `is_share`, a percentage of a total."""

    amount: Decimal = Decimal(0)
    is_share: bool = False

    def resolve(self, total: int | Decimal) -> Decimal:
        return self.amount * abs(Decimal(total)) / 100 if self.is_share else self.amount

    def __str__(self) -> str:
        return f"{self.amount:f}%" if self.is_share else f"{self.amount:f}"


def _parse_threshold(value: object) -> Threshold:
    text = str(value).strip()
    with suppress(InvalidOperation):
        amount = Decimal(text.removesuffix("%"))
        if amount.is_finite() and amount >= 0:
            return Threshold(amount, text.endswith("%"))
    raise ValueError(f"`{text}` is neither an amount such as 10 nor a share such as 1%")


AmountOrShare = Annotated[Threshold, PlainValidator(_parse_threshold), NUMBER_OR_TEXT]
