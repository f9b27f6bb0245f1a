"""Detects a trailer record or closing lines in the last rows of a table."""

import re
from collections.abc import Sequence

from nightgate.ingest.readers.header_detection import Row, list_nonblank
from nightgate.ingest.readers.missing_header import NUMERIC_CELL, mask_digits

FOOTER = (
    "looks like a trailer record or a closing line. Set `skip_footer` to the number of "
    "such rows, or to 0 if it is data"
)
TRAILER_LABEL = re.compile(
    r"(?:trailer|trlr?|tlr|footer|ftr|eof|(?:total )?(?:record|row|line)(?:s|[ _]?count))"
    r"(?:[ _]record)?[ :=]*(\d*)",
    re.IGNORECASE,
)
RECORD_TYPE = re.compile(r"[TZF]|TR|END|COUNT|CNT|CONTROL|CTL|9+", re.IGNORECASE)
COUNT_LINE = re.compile(
    r"\(?(\d+) (?:row|record|line)(?:s|\(s\))?(?: \w+ed)?\.?\)?|(?:T|TRL|TRAILER)0+(\d+)",
    re.IGNORECASE,
)
END_LINE = re.compile(r"\W*(?:eof|end of (?:file|report|data|export))\W*", re.IGNORECASE)
CLOSING_LINE = re.compile(
    r"\W*(?:(?:report )?(?:generated|exported|printed|downloaded|created) (?:on|by|at|from|\d)"
    r"|(?:source|notes?):|page \d+ of \d+|copyright\b|confidential\b|for internal use)|©",
    re.IGNORECASE,
)


def find_footer(rows: Sequence[Row], row_numbers: Sequence[int], row_count: int) -> int | None:
    """Return the index in `rows` of the first footer row, or None.

    `rows` are the last of the file's `row_count` rows.
    """
    if _is_trailer(rows[-1], rows[:-1], row_count - 1):
        return len(rows) - 1
    start = len(rows)
    while start and len(list_nonblank(rows[start - 1])) == 1:
        start -= 1
    if not 0 < start < len(rows):
        return None
    # Every row from `start` has one value, and the row before it has several.
    has_gaps = row_numbers[start - 1] - row_numbers[0] >= start
    is_separated = not has_gaps and row_numbers[start] - row_numbers[start - 1] > 1
    lines = [row[0].strip() for row in rows[start:]]
    is_prose = all(re.search(r"[^\W\d]{2}\W* +\w", line) for line in lines)
    if (is_separated and is_prose) or any(map(CLOSING_LINE.match, lines)):
        return start
    return None


def _is_trailer(row: Row, previous_rows: Sequence[Row], data_row_count: int) -> bool:
    label, *others = list_nonblank(row) or [""]
    # A control count may include the header and the trailer.
    counts = {str(data_row_count + extra).lstrip("0") for extra in range(3)}
    has_count = any(cell.lstrip("0") in counts for cell in others)
    if not others and (match := COUNT_LINE.fullmatch(label)):
        return len(row) > 1 or (match[1] or match[2]).lstrip("0") in counts
    if END_LINE.fullmatch(label):
        return not others or has_count
    first_cells = {previous[0].strip() for previous in previous_rows}
    if label in first_cells:
        return False
    has_record_types = len(first_cells) == 1 and len(previous_rows) > 1
    if match := TRAILER_LABEL.fullmatch(label):
        shapes = set(map(mask_digits, first_cells))
        breaks_pattern = has_record_types or (len(shapes) == 1 and "0" in min(shapes))
        is_control = breaks_pattern and all(map(NUMERIC_CELL.fullmatch, others))
        return has_count or is_control or bool(match[1] and match[1].lstrip("0") in counts)
    if not (has_count and RECORD_TYPE.fullmatch(label)):
        return False
    is_label_among_ids = label.isalpha() and all(re.search(r"\d", cell) for cell in first_cells)
    return has_record_types or (bool(first_cells) and is_label_among_ids)
