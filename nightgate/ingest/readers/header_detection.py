"""Locates the header in a grid of cells, below any title rows."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from nightgate.core.schema import normalize_name
from nightgate.ingest import limits
from nightgate.ingest.readers.base import ExpectedSchema
from nightgate.ingest.readers.missing_header import NUMERIC_CELL, diagnose_header

type Row = Sequence[str]
SAMPLE_ROWS = 50
MAX_TITLE_ROWS = 12
MAX_SINGLE_COLUMN_TITLE_ROWS = 2
KEY_VALUE_CELLS = 2
DATA_ABOVE_HEADER = (
    "looks like data, and is above the header. If it is a title, put an empty row below it"
)


class Table(NamedTuple):
    names: list[str | None]
    start: int
    """The index of the first row after the header."""
    match_count: int
    """The number of the header's names that the project expects."""
    problem: tuple[int, str] | None = None
    """The index of a row that makes the table unreadable, and the cause."""


def find_table(rows: Sequence[Row], expected: ExpectedSchema) -> Table | None:
    """Return the column names and the start of the data, or None if all `rows` are empty."""
    if not (widths := [len(row) for row in rows if list_nonblank(row)]):
        return None
    if expected.options.header is False:
        names: list[str | None] = [*expected.options.columns]
        return Table(names + [None] * (widths[0] - len(names)), 0, 0)
    index, match_count, data_row_index = _find_header(rows, expected)
    row, sample = rows[index], rows[index + 1 :]
    table = Table(_list_column_names(row, sample), index + 1, match_count)
    if data_row_index is not None:
        return table._replace(problem=(data_row_index, DATA_ABOVE_HEADER))
    if cause := diagnose_header(row, sample, match_count, expected):
        return table._replace(problem=(index, cause))
    return table


def list_nonblank(row: Row) -> list[str]:
    """Return the nonblank cells of `row`, stripped."""
    return [text for cell in row if (text := cell.strip())]


def _find_header(rows: Sequence[Row], expected: ExpectedSchema) -> tuple[int, int, int | None]:
    """Find the row with the most expected names, or else the first row below a title.

    Return its index, its number of expected names, and the index of any data row above it.
    """
    cells = [list_nonblank(row) for row in rows]
    indices = [index for index, row in enumerate(cells) if row]
    matches = [len(expected.names.keys() & map(normalize_name, row)) for row in cells]
    best = max(indices, key=lambda i: (matches[i], matches[i] and _is_all_text(cells[i])))
    above = [index for index in indices if index < best and not _is_prose(rows, index, best)]
    data_row_index = next((index for index in above if _can_be_data(cells, index, best)), None)
    # A single match may be a value that equals a column name.
    is_plausible = _is_all_text(cells[best]) and not _is_all_text(cells[indices[0]])
    if matches[best] > 1 or (matches[best] and (data_row_index is None or is_plausible)):
        return best, matches[best], data_row_index
    index = indices[0] if matches[indices[0]] else _skip_title(rows, cells, indices)
    return index, matches[index], None


def _is_all_text(cells: Row) -> bool:
    return not any(map(NUMERIC_CELL.fullmatch, cells))


def _is_prose(rows: Sequence[Row], index: int, header: int) -> bool:
    """Return whether the row is a title such as `Orders, 9 January`: words above numbers."""
    width = len(rows[header])
    below = [row for row in filter(list_nonblank, rows[header + 1 :]) if len(row) == width]
    columns = zip(rows[index], *below, strict=False) if index == 0 and below else ()
    return any(
        re.search(r"[^\W\d]{3}", first_cell)
        and all(NUMERIC_CELL.fullmatch(cell.strip()) for cell in others)
        for first_cell, *others in columns
    ) and not NUMERIC_CELL.fullmatch(rows[index][0].strip())


def _can_be_data(cells: Sequence[Row], index: int, header: int) -> bool:
    """Return whether row `index`, which is above row `header`, could be a data row."""
    first, width = cells[index][0], len(cells[index])
    if first.endswith(":"):
        return False
    if width == 1:
        is_too_long = sum(map(bool, cells[:header])) > MAX_SINGLE_COLUMN_TITLE_ROWS
        return len(cells[header]) == 1 and (first.isdecimal() or is_too_long)
    is_detail = width == KEY_VALUE_CELLS and not all(cells[index:header])  # `Exported,2026-01-09`
    return bool(NUMERIC_CELL.fullmatch(first)) or (width >= len(cells[header]) and not is_detail)


def _skip_title(rows: Sequence[Row], cells: Sequence[Row], indices: Sequence[int]) -> int:
    """Return the header's index. A title is single-cell rows, or narrow rows above a gap."""
    max_width, first = 0, cells[indices[0]]
    can_be_header = _is_all_text(first) and not first[0].endswith(":")
    for index in indices[:MAX_TITLE_ROWS]:
        is_separated = max_width == 1 or not cells[index - 1]
        if 0 < max_width < len(cells[index]) and is_separated and _is_all_text(cells[index]):
            return index if has_uniform_width(rows, index) else indices[0]
        is_second_of_table = index == indices[0] + 1 and len(cells[index]) >= max_width > 1
        if cells[index][0].isdecimal() or (is_second_of_table and can_be_header):
            break
        max_width = max(max_width, len(cells[index]))
    return indices[0]


def has_uniform_width(rows: Sequence[Row], header: int) -> bool:
    """Return whether most rows below row `header` have its width."""
    widths = [len(row) for row in rows[header + 1 :] if list_nonblank(row)]
    return 2 * widths.count(len(rows[header])) >= len(widths)


def _list_column_names(header: Row, sample: Sequence[Row]) -> list[str | None]:
    """Return the column names, with None for an unnamed column that must stay empty."""
    counted = header if len(header) > limits.MAX_SHEET_COLUMNS else list_nonblank(header)
    limits.check_columns(len(counted))
    last = max(index for index, cell in enumerate(header) if cell.strip())

    def generate_name(index: int) -> str | None:
        is_used = index < last and any(list_nonblank(row[index : index + 1]) for row in sample)
        return f"column_{index + 1}" if is_used else None

    return [cell if cell.strip() else generate_name(index) for index, cell in enumerate(header)]


def describe_unnamed_value(column_index: int) -> str:
    return f"has a value in column {column_index + 1}, which has no name in the header"
