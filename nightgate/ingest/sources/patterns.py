"""Path and URL patterns, in which `{date}` is the load date and `*` is a wildcard."""

import re
from datetime import date, datetime

DATE = re.compile(r"\{date(?::([^{}]+))?\}")
ISO = "%Y-%m-%d"
# The supported strftime codes, and the regex for each.
CODES = {
    **dict.fromkeys("YG", r"\d{4}"),
    **dict.fromkeys("ymdVUWHMS", r"\d\d"),
    **dict.fromkeys("bBaA", r"[^\W\d]+"),
    **dict.fromkeys(["-m", "-d", "u", "w"], r"\d\d?"),
    "j": r"\d{3}",
}
CODE = re.compile(r"%(-?.?)")


def validate_pattern(pattern: str) -> str:
    """Return `pattern`, or raise ValueError if it cannot match any file."""
    if not pattern.strip() or "\0" in pattern:
        raise ValueError("expected a path, such as exports/orders_{date}.csv")
    if re.search("[{}]", DATE.sub("", redact_url(pattern))):
        raise ValueError("braces may contain only {date}, or a format such as {date:%m-%d-%Y}")
    if "**" in pattern:
        raise ValueError("** is not supported: use one * for each directory level")
    for date_format in (match[1] for match in DATE.finditer(pattern) if match[1]):
        codes = CODE.findall(date_format)
        if not codes or not set(codes) <= CODES.keys():
            raise ValueError(f"`{date_format}` is not a date format, such as %Y%m%d or %m-%d-%Y")
    return pattern


def is_url(pattern: str) -> bool:
    return bool(re.match(r"[A-Za-z][\w+]+://", pattern))


def redact_url(pattern: str) -> str:
    """Remove a URL's credentials and query string, which may hold secrets."""
    return re.sub(r"(?<=://).*@|\?.*", "", pattern) if is_url(pattern) else pattern


def expand_date(pattern: str, load_date: date) -> str:
    return DATE.sub(lambda match: load_date.strftime(match[1] or ISO), pattern)


def compile_matcher(name: str) -> re.Pattern[str]:
    """Compile a regex for one path segment, in which only `*` is special."""
    return re.compile(_translate_glob(name), re.DOTALL)


def extract_date(path: str, pattern: str) -> date | None:
    """Return the date for which `pattern` matches `path`, or None."""
    tokens = DATE.split(pattern)
    date_formats = [date_format or ISO for date_format in tokens[1::2]]
    groups = [f"({_format_to_regex(date_format)})" for date_format in date_formats]
    pairs = zip(map(_translate_glob, tokens[::2]), [*groups, ""], strict=True)
    regex = "".join(literal + group for literal, group in pairs)
    if not (match := re.search(f"{regex}$", path)):
        return None
    # strptime rejects a repeated code, and a path may repeat the year.
    values: dict[str, str] = {}
    for date_format, text in zip(date_formats, match.groups(), strict=True):
        if fields := re.fullmatch(_format_to_regex(date_format, "({})"), text):
            codes = (f"%{code[-1]}" for code in CODE.findall(date_format))
            values.update(zip(codes, fields.groups(), strict=True))
    try:
        load_date = datetime.strptime(" ".join(values.values()), " ".join(values)).date()
    except ValueError:
        return None
    regex = _translate_glob(expand_date(pattern, load_date))
    return load_date if re.search(f"{regex}$", path) else None


def to_date_glob(pattern: str) -> str:
    """Replace each date field of `pattern` with `*`."""
    return re.sub(r"\*+", "*", DATE.sub(lambda match: CODE.sub("*", match[1] or ISO), pattern))


def _translate_glob(text: str) -> str:
    return "[^/]*?".join(map(re.escape, text.split("*")))


def _format_to_regex(date_format: str, template: str = "{}") -> str:
    tokens = enumerate(CODE.split(date_format))
    return "".join(template.format(CODES[p]) if index % 2 else re.escape(p) for index, p in tokens)
