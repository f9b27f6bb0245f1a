"""Detects the dialect and the header of a delimited file from its first lines."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from nightgate.core.errors import ExportReadError
from nightgate.ingest.readers import header_detection
from nightgate.ingest.readers.base import ExpectedSchema
from nightgate.ingest.readers.header_detection import SAMPLE_ROWS, list_nonblank
from nightgate.ingest.readers.streams import BlockError
from nightgate.ingest.readers.substitution import Substitution

DELIMITERS = ",;\t|"
HEAD_BYTES = 1 << 20
BLANK_CHARACTERS = ' \t\r\n"'
NO_HEADER = "it has no header in its first megabyte: a name is too long, or a quote never closes"
LINE = re.compile(rb"[^\r\n]*+(?:\r\n?|\n)|[^\r\n]+")
SEP_DIRECTIVE = re.compile(rb'"?sep=([^"\r\n\x80-\xff])"?[,;\t ]*(?:\r\n?|\n|$)', re.IGNORECASE)
SEPARATOR = re.compile(r"(?:[~^|;,:!@#*\t\x01-\x08\x1c-\x1f]|[^\w\s\0-\x7f\ufffd]|þ)+")
OTHER_DELIMITER = "seems to have a delimiter that is not detected automatically. Set `delimiter`"


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    is_padded: bool
    """A space follows each delimiter."""
    names: list[str | None]
    start: int
    """The offset of the first byte after the header, once `substitution` is applied."""
    first_row: int
    substitution: Substitution


@dataclass(frozen=True)
class _Candidate:
    """The first rows of a file, parsed with one candidate delimiter."""

    substitution: Substitution
    head: bytes
    rows: list[list[str]]
    offsets: list[int]
    """The start of each row in `head`, and the end of the last."""
    table: header_detection.Table

    def score(self) -> tuple[int, bool, bool, int, int]:
        """Return a sort key. The most plausible candidate has the greatest."""
        row_index = self.table.start - 1
        if row_index < 0:  # no header: the declared columns give the width
            row_index = next(i for i, row in enumerate(self.rows) if list_nonblank(row))
            match_count = int(len(self.rows[row_index]) >= len(self.table.names))
        else:
            match_count = self.table.match_count
        width = len(self.rows[row_index])
        is_uniform = width > 1 and header_detection.has_uniform_width(self.rows, row_index)
        return match_count, is_uniform, width > 1, -row_index, width


def find_dialect(head: bytes, is_complete: bool, expected: ExpectedSchema) -> Dialect | None:
    """Return the dialect, or None for a blank file.

    `is_complete` is true if `head` is the entire file. Raise `BlockError` or `ExportReadError` if
    no valid header is found.
    """
    sep = SEP_DIRECTIVE.match(head)
    start, options = sep.end() if sep else 0, expected.options
    configured = options.delimiter or (sep and sep[1].decode())
    # One column has no delimiter in its header, and its values may hold a decimal comma.
    preferred = ";" if options.decimal_mark == "," else ","
    others = (other for other in DELIMITERS if other != preferred and other.encode() in head)
    delimiters = [configured] if configured else [preferred, *others]
    blank = BLANK_CHARACTERS + "".join(delimiters)
    if is_complete and not head[start:].decode(errors="replace").strip(blank).strip():
        return None
    candidates = [_parse_sample(head, start, delimiter, expected) for delimiter in delimiters]
    best = max(filter(None, candidates), key=_Candidate.score, default=None)
    if best is None and is_complete and len(head) < csv.field_size_limit():
        return None
    if best is None:
        raise ExportReadError(NO_HEADER)
    table, substitution, offsets = best.table, best.substitution, best.offsets
    delimiter, end = substitution.delimiter, offsets[table.start]
    begin, header_end = offsets[max(table.start, 1) - 1 :][:2]
    problem = table.problem
    if not (configured or table.match_count) and _has_other_delimiter(best):
        problem = max(table.start - 1, 0), OTHER_DELIMITER
    tie_count = sum(other.score() == best.score() for other in filter(None, candidates))
    if options.header is False and tie_count > 1 and len(table.names) > 1:
        problem = 0, "can be split by more than one delimiter. Set `delimiter`"
    if problem:
        raise BlockError(substitution.restore_bytes(best.head[: offsets[problem[0]]]), problem[1])
    if end == len(best.head) and not is_complete:
        raise ExportReadError(NO_HEADER)
    header, rows = best.head[begin:header_end], best.head[header_end : offsets[-1]]
    is_padded = _is_padded(header, rows, delimiter.encode())
    return Dialect(delimiter, is_padded, table.names, end, table.start + 1, substitution)


def _has_other_delimiter(candidate: _Candidate) -> bool:
    """Return whether an undetected separator splits the header and all sampled rows alike."""
    delimiter = candidate.substitution.delimiter
    rows = candidate.rows[max(candidate.table.start - 1, 0) :]
    header, *lines = (delimiter.join(row) for row in rows if list_nonblank(row))
    separators = SEPARATOR.findall(header)
    if len(set(separators)) != 1 or not lines or not all(SEPARATOR.split(header)):
        return False
    separator = separators[0]
    is_ordinary = separator in ":@#*!" or not separator.strip(delimiter)
    return not is_ordinary and all(line.count(separator) == len(separators) for line in lines)


def _is_padded(header: bytes, rows: bytes, delimiter: bytes) -> bool:
    if delimiter == b" " or delimiter + b" " not in header:
        return False
    unquoted = re.sub(rb'"[^"]*"', b'"', header + rows)
    return not re.search(re.escape(delimiter) + rb'[^ "\r\n]', unquoted)


def _parse_sample(
    head: bytes, start: int, delimiter: str, expected: ExpectedSchema
) -> _Candidate | None:
    substitution = Substitution(delimiter, expected.options)
    end = len(substitution.apply(head[:start]))
    head, delimiter = substitution.apply(head), substitution.delimiter

    def iter_lines() -> Iterator[str]:
        nonlocal end
        for line in LINE.finditer(head, end):
            end = line.end()
            yield line[0].decode(errors="replace")

    rows: list[list[str]] = []
    offsets = [end]
    reader = csv.reader(iter_lines(), delimiter=delimiter, skipinitialspace=delimiter != " ")

    nonblank_count = 0
    with suppress(csv.Error):  # a cell too long for the csv module ends the sample
        for row in reader:
            if substitution.rules:
                row = [substitution.restore_bytes(cell.encode()).decode() for cell in row]
            rows.append(row)
            offsets.append(end)
            if (nonblank_count := nonblank_count + any(map(str.strip, row))) == SAMPLE_ROWS:
                break
    table = header_detection.find_table(rows, expected)
    return table and _Candidate(substitution, head, rows, offsets, table)
