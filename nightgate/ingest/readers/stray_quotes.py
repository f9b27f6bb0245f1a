"""Detects two stray quotes that merge whole rows into one cell."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from nightgate.ingest.conversion import arrays
from nightgate.ingest.conversion import compute as pc
from nightgate.ingest.readers.missing_header import NUMERIC_CELL

MERGED_ROWS = (
    "has a quoted cell that spans lines which look like whole rows. If quotes are data, "
    "set `quote: ''`. If the cell is correct, set `quote: '\"'`"
)
MIN_CONCLUSIVE_ROWS = 4


def has_multiline_cells(block: bytes, row_count: int) -> bool:
    line_end = ord("\n" if block.endswith(b"\n") else "\r")
    return bool(np.count_nonzero(np.frombuffer(block, np.uint8) == line_end) != row_count)


def find_merged_row(columns: Sequence[pa.Array], delimiter: str) -> int | None:
    """Return the index of the first row that would be several rows if quotes were data."""
    if len(columns) <= 1:
        return None
    merged_rows = []
    for column_index, column in enumerate(columns):
        data, _ = arrays.get_buffers(column)
        if not len(data) or data.min() > ord("\r"):
            continue
        delimiter_counts = arrays.to_numpy(pc.count_substring(column, delimiter), np.int32)
        is_suspect = (delimiter_counts > 0) & (delimiter_counts % (len(columns) - 1) == 0)
        is_suspect &= arrays.to_mask(pc.match_substring_regex(column, r"[\r\n]"))
        if delimiter in ",;":  # prose, such as an address
            is_suspect &= ~arrays.to_mask(pc.match_substring(column, f"{delimiter} "))
        for row_index in np.flatnonzero(is_suspect).tolist():
            cells = [other[row_index].as_py() for other in columns]
            if _can_split_into_rows(cells, column_index, delimiter):
                merged_rows.append(row_index)
                break
    return min(merged_rows, default=None)


def _can_split_into_rows(cells: list[str], quoted_index: int, delimiter: str) -> bool:
    lines = filter(None, cells[quoted_index].replace("\r", "\n").split("\n"))
    rows = [line.split(delimiter) for line in lines]
    rows[0][:0] = cells[:quoted_index]
    rows[-1] += cells[quoted_index + 1 :]
    if len(rows) <= 1 or any(len(row) != len(cells) for row in rows):
        return False
    # Real rows agree on which of the other columns are numeric.
    return len(rows) >= MIN_CONCLUSIVE_ROWS or all(
        len({bool(NUMERIC_CELL.fullmatch(row[index])) for row in rows if row[index]}) <= 1
        for index in range(len(cells))
        if index != quoted_index
    )
