"""Binding of `{date}` in a PostgreSQL query as a parameter."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from nightgate.ingest.sources.patterns import DATE

DATE_PARAMETER = "($1::date)"
TOKEN = re.compile(
    r"""
      (?P<comment> --[^\r\n]* | /\* )
    | (?P<parameter> (?i:date\s*)?'\{date\}'(?!') | \{date\} )
    | [eE]'(?:[^'\\]|\\.|'')*+'
    | '(?:[^']|'')*+'
    | "[^"]*+"
    | (?P<dollar_tag>\$(?:[^\W\d]\w*)?\$) .*? (?P=dollar_tag)
    | \{date:[^{}]+\}
    | \w[\w$]*
    | .
    """,
    re.VERBOSE | re.DOTALL,
)
COMMENT_DELIMITER = re.compile(r"/\*|\*/")


class BoundQuery(NamedTuple):
    sql: str
    has_date: bool


def bind_date(query: str) -> BoundQuery:
    """Raise ValueError if `query` has a `{date}` where PostgreSQL accepts no parameter."""
    tokens, has_date = [], False
    for token_type, token in _iter_tokens(query):
        if token_type == "parameter":
            token, has_date = DATE_PARAMETER, True
        elif token_type != "comment" and (placeholder := DATE.search(token)):
            raise ValueError(
                "in a query, {date} is a date: format it with to_char({date}, ...)"
                if placeholder[1]
                else "{date} is a bound parameter, so it cannot be part of a longer string literal "
                "or a quoted identifier. Concatenate it instead, as in 'batch-' || {date}"
            )
        tokens.append(token)
    return BoundQuery("".join(tokens), has_date)


def _iter_tokens(query: str) -> Iterator[tuple[str | None, str]]:
    start = 0
    while match := TOKEN.match(query, start):
        end = _find_comment_end(query, start) if match[0] == "/*" else match.end()
        yield match.lastgroup, query[start:end]
        start = end


def _find_comment_end(query: str, start: int) -> int:
    """Return the end offset of the block comment at `start`, which may be nested."""
    depth = 0
    for delimiter in COMMENT_DELIMITER.finditer(query, start):
        depth += 1 if delimiter[0] == "/*" else -1
        if depth == 0:
            return delimiter.end()
    return len(query)
