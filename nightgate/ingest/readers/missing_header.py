"""Detects a data row in the position of the header. No message quotes that row."""

import re
from collections.abc import Sequence
from itertools import pairwise

from nightgate.ingest.readers.base import ExpectedSchema

NUMERIC_CELL = re.compile(r"[-+−(]?[$€£]?\d[\d\s.,:/'T+-]*[%)Z]?")
YEAR = re.compile(r"(?:19|20)\d\d")
PERIOD = re.compile(r"\d+(?:[-/:]\d+)+|\d\d?\.\d\d?\.\d{4}|\d+\+|(?:19|20)\d\d[01]\d(?:[0-3]\d)?")
IDENTIFIER = re.compile(r"[^@\s]+@[^@\s]+\.\w+|[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}", re.I)
MAX_LABEL_DIGITS, MIN_SERIES_LABELS = 4, 3
NO_HEADER_FIX = "If the file has no header, set `header: false` and list `columns` in order"
RENAMED_FIX = "If the columns were renamed, add `aliases`"


def diagnose_header(
    row: Sequence[str], sample: Sequence[Sequence[str]], match_count: int, expected: ExpectedSchema
) -> str | None:
    """Return why `row` is not a header, or None. It has `match_count` expected names."""
    cells = [cell.strip() for cell in row]
    is_declared, is_private = expected.options.header, expected.is_private
    # One match may be a value that equals a column name.
    is_uncertain = match_count <= (1 if is_private and len(cells) > 1 else 0)
    if is_uncertain and not is_declared and _is_data_row(cells, sample):
        return f"looks like data, not a header. {NO_HEADER_FIX}. Otherwise set `header: true`"
    known_count = len({*expected.names.values()})
    has_known_width = not is_declared and 1 < known_count == len(cells)
    if known_count and not match_count and (is_private or has_known_width):
        fixes = f"{NO_HEADER_FIX}. {RENAMED_FIX}. If they are not split, set `delimiter`"
        return f"has none of the expected column names. {fixes}"
    # The `schema` check would hold this load too, but its message lists the cells.
    missing = {*expected.options.columns} - {*map(expected.resolve_name, cells)}
    if is_private and is_uncertain and missing:
        return f"has only one of the expected column names. {NO_HEADER_FIX}. {RENAMED_FIX}"
    return None


def mask_digits(cell: str) -> str:
    return re.sub(r"\d+", "0", cell.strip())


def _is_data_row(cells: list[str], sample: Sequence[Sequence[str]]) -> bool:
    is_series = _is_label_series(cells)
    # A repeated header has its own error.
    rows = [[cell.strip() for cell in row] for row in sample if len(row) == len(cells)]
    rows = [row for row in rows if row != cells]
    return any(
        _matches_values(cell, [row[index] for row in rows if row[index]])
        for index, cell in enumerate(cells)
        if cell and not (is_series and cell.isdecimal())
    )


def _is_label_series(cells: list[str]) -> bool:
    """Return whether the integers in `cells` are labels: years, `store,1,2,3` or `0,1,2`."""
    labels = [cell for cell in cells if cell.isdecimal() and len(cell) <= MAX_LABEL_DIGITS]
    steps = {int(second) - int(first) for first, second in pairwise(labels)}
    if steps and all(map(YEAR.fullmatch, labels)):
        return min(steps) > 0 or max(steps) < 0
    if cells[:3] == ["", "0", "1"]:  # pandas writes this for an index and unnamed columns
        return steps == {1}
    is_consecutive = len(labels) >= MIN_SERIES_LABELS and steps == {1}
    return is_consecutive and (cells[0] == "0" or not cells[0].isdecimal())


def _matches_values(cell: str, values: list[str]) -> bool:
    for pattern in (YEAR, PERIOD):
        if pattern.fullmatch(cell):
            return bool(values) and all(map(pattern.fullmatch, values))
    if NUMERIC_CELL.fullmatch(cell) or IDENTIFIER.fullmatch(cell):
        return True
    if not values:
        return False
    if (shape := mask_digits(cell)) != cell:
        return all(mask_digits(value) == shape for value in values)
    return 2 * values.count(cell) > len(values)
