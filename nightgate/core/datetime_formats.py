"""Date and time formats, as RE2 regular expressions for Arrow."""

import re
from functools import cache

from nightgate.core.zone_names import ZONE_NAME

MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = (
    "jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    "|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?"
)
_WEEKDAY = "(?:mon|tues?|wed(?:nes)?|thu(?:rs?)?|fri|sat(?:ur)?|sun)(?:day)?"
_TWO_DIGITS = {"m": "month", "d": "day", "H": "hour", "I": "hour", "M": "minute", "S": "second"}
CODES = {
    **{code: rf"(?P<{name}>\d\d?)" for code, name in _TWO_DIGITS.items()},
    **dict.fromkeys("bBh", f"(?P<month_name>{_MONTH})"),
    **dict.fromkeys("aA", _WEEKDAY),
    **dict.fromkeys("zZ", r"(?P<zone>z|utc|gmt|(?:utc|gmt)?[+-]\d\d(?::\d\d:\d\d|:?\d\d)?)"),
    "Y": r"(?P<year>\d{4})",
    "y": r"(?P<short_year>\d\d)",
    "j": r"(?P<day_of_year>\d{1,3})",
    "f": r"(?P<fraction>\d+)",
    "p": r"(?P<half>[ap])\.?m\.?",
    "s": r"(?P<epoch>-?\d{1,11})",
    "%": "%",
}
FORMAT_ALIASES = {"%F": "%Y-%m-%d", "%T": "%H:%M:%S", "%R": "%H:%M", "%D": "%m/%d/%y", "%e": "%d"}
UTC_LITERAL = r"(?<![a-z])(?:Z|(?:UTC|GMT)(?:[+-]\d\d?(?::?\d\d)?)?)(?![a-z])"
OFFSET_LITERAL = r"(?<![a-z])(?:[+-]\d\d:?\d\d|\+\d\d)(?!\d)"


def _expand_template(template: str) -> str:
    return re.sub("%(.)", lambda code: CODES[code[1]], template)


_TIME = r"(?:(?:[T_]|,? +|,? at )%H(?::%M(?::%S(?:[.,]%f)?)?)?(?: ?%p)?(?: ?%z)?)?"
_DAY_NAME = r"(?:%a\.?,? +)?"
YEAR_FIRST_REGEX = _expand_template(f"%Y[-/.]%m[-/.]%d{_TIME}")
_MONTH_NAME_TEMPLATES = (
    rf"{_DAY_NAME}%d(?:st|nd|rd|th)?(?: of)?[-/. ]*%b[-/., ]*%Y{_TIME}",
    rf"{_DAY_NAME}%b[-/. ]*%d(?:st|nd|rd|th)?[-/., ]+%Y{_TIME}",
    rf"%Y[-/. ]%b[-/. ]%d{_TIME}",
    r"%a %b +%d %H:%M:%S(?: %z)? %Y",
)
MONTH_NAME_REGEXES = tuple(map(_expand_template, _MONTH_NAME_TEMPLATES))
NUMERIC_REGEXES = (
    _expand_template(rf"{_DAY_NAME}(?P<first>\d\d?)[-/.] ?(?P<next>\d\d?)[-/.] ?%Y{_TIME}"),
    _expand_template(rf"%Y ?[年년] ?%m ?[月월] ?%d ?[日일]{_TIME}"),
    _expand_template(
        r"(?P<year>(?:19|20)\d\d)(?P<month>\d\d)(?P<day>\d\d)"
        r"(?:[T ]?(?P<hour>\d\d)(?P<minute>\d\d)(?P<second>\d\d)(?:\.%f)?(?:%z)?)?"
    ),
)


@cache
def translate_format(time_format: str) -> str:
    """Return the regex for a strptime format. Raise ValueError if it cannot yield a date."""
    unpadded = re.sub("%[-#]", "%", time_format.strip())
    expanded = re.sub("%.", lambda code: FORMAT_ALIASES.get(code[0], code[0]), unpadded)
    tokens = re.split("%(.?)", expanded)
    literals, codes = tokens[::2], tokens[1::2]
    if unknown := set(codes) - CODES.keys():
        known = " ".join(f"%{code}" for code in sorted(CODES, key=str.lower))
        raise ValueError(f"`%{min(unknown)}` is not a supported format code. Supported: {known}")
    literal_regexes = _translate_literals(literals, codes)
    regex = literal_regexes[0]
    for index, code in enumerate(codes):
        neighbors = [other for other in (index - 1, index + 1) if 0 <= other < len(codes)]
        # Numeric fields with no separator between them must have a fixed width.
        touching = {codes[other] for other in neighbors if not literals[max(index, other)]}
        is_adjacent = not touching.isdisjoint("YymdHIMS")
        regex += CODES[code].replace(r"\d\d?", r"\d\d") if is_adjacent else CODES[code]
        regex += literal_regexes[index + 1]
    fields = re.findall(r"\(\?P<(\w+)>", regex)
    if len(set(fields)) < len(fields):
        raise ValueError(f"`{time_format}` contains the same date or time field twice")
    if "s" not in codes and not ({"Y", "y"} & set(codes) and set("mbBhj") & set(codes)):
        raise ValueError(f"`{time_format}` needs a year and a month, as in %d/%m/%Y")
    if "I" in codes and "p" not in codes:
        raise ValueError(f"`{time_format}` has %I, which needs %p for AM or PM")
    return regex


def _translate_literals(literals: list[str], codes: list[str]) -> list[str]:
    """Return each literal's regex. Without `%z`, a literal such as Z or EST is the zone."""
    regexes = list(map(_escape_literal, literals))
    if {"z", "Z"} & set(codes):
        return regexes
    for index, literal in enumerate(literals):
        follows_time = index > 0 and codes[index - 1] in "HMSfp"
        pattern = f"{UTC_LITERAL}|{OFFSET_LITERAL}" if follows_time else UTC_LITERAL
        offset = re.search(pattern, literal, re.IGNORECASE)
        if zone := offset or re.search(ZONE_NAME, literal):
            group = "zone" if offset else "zone_name"
            prefix, suffix = map(_escape_literal, (literal[: zone.start()], literal[zone.end() :]))
            regexes[index] = f"{prefix}(?P<{group}>{_escape_literal(zone[0])}){suffix}"
            break
    return regexes


def _escape_literal(text: str) -> str:
    return re.sub(r"\s+", r"\\s+", re.sub(r"[!-/:-@\[-`{-~]", r"\\\g<0>", text))
