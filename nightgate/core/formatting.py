"""Formatting of numbers, values and lists for messages."""

import re
from collections.abc import Iterable
from decimal import Decimal
from itertools import islice

MAX_EXAMPLES = 5
MAX_VALUE_LENGTH = 60
# Terminal control and bidirectional override characters, which an export's values may contain.
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def format_count(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def format_number(value: object) -> str:
    """Format a number with thousands separators, and any other value with `str`."""
    if isinstance(value, bool) or not isinstance(value, int | float | Decimal):
        return str(value)
    number = Decimal(str(value))
    if not number.is_finite():
        return str(value)
    scale = min(max(2, 5 - number.adjusted()), 15)  # 6 significant digits, and 2 to 15 decimals
    integer_part, _, fraction = f"{number:,.{scale}f}".partition(".")
    fraction = fraction.rstrip("0")
    return f"{integer_part}.{fraction:0<2}" if fraction else integer_part


def format_value(value: object) -> str:
    """Format `value` on one line, quoted if it has invisible characters or a comma."""
    if value is None:
        return "(blank)"
    text = str(value)
    if len(text) > MAX_VALUE_LENGTH:
        text = text[:MAX_VALUE_LENGTH] + "…"
    return text if text.isprintable() and text == text.strip() and "," not in text else repr(text)


def format_list(items: Iterable[object], total: int = 0, separator: str = ", ") -> str:
    """Join up to `MAX_EXAMPLES` items, with an ellipsis if there are more or `total` is larger."""
    head = [str(item) for item in islice(items, MAX_EXAMPLES + 1)]
    is_truncated = len(head) > MAX_EXAMPLES or total > len(head)
    return separator.join(head[:MAX_EXAMPLES] + (["…"] if is_truncated else []))


def escape_control_characters(text: str) -> str:
    return CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)
