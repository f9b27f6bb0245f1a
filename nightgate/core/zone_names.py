"""Resolves a time zone abbreviation or IANA name that is a literal in a `format`."""

from datetime import datetime
from zoneinfo import ZoneInfo

# UTC offsets in hours. CST, BST, IST and others that name several zones are omitted.
OFFSET_HOURS = {
    **{"HST": -10, "AKST": -9, "AKDT": -8, "PDT": -7, "MST": -7, "MDT": -6, "EST": -5, "EDT": -4},
    **{"WET": 0, "WEST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "MSK": 3, "SAST": 2},
    **{"HKT": 8, "SGT": 8, "JST": 9, "KST": 9, "AWST": 8, "AEST": 10, "AEDT": 11},
    **{"NZST": 12, "NZDT": 13},
}
ZONE_NAME = (
    r"(?<![A-Za-z])(?:[A-Z][a-z]+(?:/[A-Z][\w+-]*)+|[A-Z]{2,4}T|[ECMP]T"
    rf"|(?i:{'|'.join(OFFSET_HOURS)}|[bcip]st|cdt))(?![A-Za-z])"
)
UNRESOLVED_ZONE = (
    "`format` has the time zone {name}, which is not the project's `timezone` and has no single "
    "UTC offset: export the times with an offset, or set `timezone` to that zone."
)


def is_name_of_timezone(name: str, timezone: str) -> bool:
    """Return whether `name` is `timezone` or an abbreviation of it, such as CST, CDT or CT."""
    zone, year = ZoneInfo(timezone), datetime.now().year
    abbreviations = {datetime(year, month, 1, tzinfo=zone).tzname() or "" for month in (1, 7)}
    generic_names = {short[:1] + short[2:] for short in abbreviations}
    return name.upper() in {timezone.upper(), *abbreviations, *generic_names}
