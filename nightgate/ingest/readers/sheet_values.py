"""Decodes the strings, numbers and serial dates that an xlsx cell stores."""

import re
from datetime import date, datetime, time, timedelta
from typing import Literal

type FormatKind = Literal["date", "duration"]

ESCAPE_RUN = re.compile(r"(?:_x[0-9A-Fa-f]{4}_)+")
FORMAT_LITERAL = re.compile(r'"[^"]*"|[\\_*].|\[(?![hms]+\])[^\]]*\]', re.IGNORECASE)
# The format IDs that ECMA-376 predefines. Those from 27 to 36 and from 50 are East Asian and Thai.
BUILTIN_FORMAT_KINDS: dict[int, FormatKind | None] = {
    **dict.fromkeys([*range(14, 23), *range(27, 37), 45, 47, *range(50, 59)], "date"),
    **dict.fromkeys(range(71, 82), "date"),
    46: "duration",
    79: "duration",
}
EPOCH_1900, EPOCH_1904 = datetime(1899, 12, 30), datetime(1904, 1, 1)
# The 1900 date system counts a 29 February 1900, which did not exist.
LEAP_DAY_1900_SERIAL = 60
MILLISECONDS_PER_DAY = 86_400_000


def decode_escapes(text: str) -> str:
    """Decode each `_xHHHH_` as a UTF-16 code unit. `_x005F_` is a literal underscore."""
    return ESCAPE_RUN.sub(_decode_escape_run, text) if "_x" in text else text


def _decode_escape_run(match: re.Match[str]) -> str:
    try:
        return bytes.fromhex(re.sub("[_x]", "", match[0])).decode("utf-16-be")
    except UnicodeDecodeError:  # an unpaired surrogate, which UTF-8 cannot encode
        return match[0]


def classify_format(format_code: str) -> FormatKind | None:
    """Return what a number format displays, or None if it displays a number."""
    codes = FORMAT_LITERAL.sub("", format_code).split(";")[0].lower()
    if "[" in codes:
        return "duration"
    has_digit_placeholder = re.search("[0#?]", re.sub(r"s[.,]0+", "s", codes))
    return "date" if re.search("[ymdhs]", codes) and not has_digit_placeholder else None


def parse_number(text: str) -> int | float:
    """Parse a number. An integer keeps every digit, even beyond the 53 bits of a double."""
    return int(text) if text.removeprefix("-").isdecimal() else float(text)


def convert_serial(
    serial: float, format_kind: FormatKind, epoch: datetime
) -> date | time | timedelta | float:
    """Convert a serial date. An invalid one stays a number, and so fails a date conversion."""
    try:
        elapsed = timedelta(milliseconds=round(serial * MILLISECONDS_PER_DAY))
        if format_kind == "duration":
            return elapsed
        if elapsed.days == 0:
            return (epoch + elapsed).time()
        if elapsed.days < 0 or (epoch == EPOCH_1900 and elapsed.days == LEAP_DAY_1900_SERIAL):
            return serial
        if epoch == EPOCH_1900 and elapsed.days < LEAP_DAY_1900_SERIAL:
            elapsed += timedelta(days=1)
        timestamp = epoch + elapsed
    except (OverflowError, ValueError):
        return serial
    return timestamp if elapsed.seconds or elapsed.microseconds else timestamp.date()
