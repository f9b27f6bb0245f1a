"""Splits delimited text at row boundaries, and normalizes quotes that Arrow would misread.

Arrow drops the quotes of `"Big" box`, and merges the rows after an unclosed quote into one cell.
"""

import re
from collections.abc import Iterator
from itertools import islice

import numpy as np

from nightgate.ingest.readers.streams import BlockError, find_line_start

UNCLOSED_QUOTE = "has a quote that opens a cell and never closes it. If it is data, set `quote: ''`"
ESCAPED_QUOTE = "has a quote escaped with a backslash. Set `escape: '\\'`, or `escape: ''` if not"


class Quoting:
    def __init__(
        self, delimiter: str, is_padded: bool = False, detects_escapes: bool = False
    ) -> None:
        self.detects_escapes = detects_escapes
        self.delimiter, self.is_padded = delimiter.encode(), is_padded
        escaped = re.escape(self.delimiter)
        self._terminators = terminators = escaped + rb"\r\n"
        padded = rb'|(?<=%s ")' % escaped if is_padded else b""
        self._opening = rb'"(?:(?<![^%s]")%s)' % (terminators, padded)

    def split_complete_rows(self, data: bytes, is_last: bool) -> tuple[bytes, bytes]:
        """Return the complete rows at the start of `data`, and the remainder."""
        if is_last and data and not data.endswith((b"\n", b"\r")):
            data += b"\n"
        end = len(data) if is_last else find_line_start(data, len(data))
        if data.find(b'"', 0, end) < 0:
            return self._strip_padding(data[:end]), data[end:]
        split_offset = self._find_rfc4180_end(data, end)
        if split_offset is None or (is_last and split_offset < end):
            return self._repair_quotes(data, end, is_last)
        if not self.is_padded:
            return data[:split_offset], data[split_offset:]
        segments = data[:split_offset].split(b'"')
        segments[::2] = self._strip_padding(b'"'.join(segments[::2])).split(b'"')
        return b'"'.join(segments), data[split_offset:]

    def slice_rows(self, rows: bytes, row_count: int) -> bytes:
        """Return the first `row_count` of `rows`, which come from `split_complete_rows`."""
        return rows[: max((m.end() for m in islice(self.match_rows(rows), row_count)), default=0)]

    def match_rows(self, data: bytes) -> Iterator[re.Match[bytes]]:
        row = rb'(?:[^"\r\n]++|%s(?:[^"]++|"")*+"|")*+(?:\r\n?|\n|\Z)' % self._opening
        return (match for match in re.finditer(row, data) if match.end() > match.start())

    def _has_escaped_quote(self, data: bytes, start: int) -> bool:
        """Return whether the cell at `start` is valid if a backslash escapes a quote."""
        cell = re.compile(rb'(?s)"(?:[^"\\]++|\\.)*+"[%s]' % self._terminators).match(data, start)
        return bool(cell and b'\\"' in cell[0][:-2])

    def _strip_padding(self, text: bytes) -> bytes:
        return text.replace(self.delimiter + b" ", self.delimiter) if self.is_padded else text

    def _find_rfc4180_end(self, data: bytes, end: int) -> int | None:
        """Return the end of the last complete row, or None if a quote violates RFC 4180."""
        view = np.frombuffer(data, np.uint8, end)
        quotes = np.flatnonzero(view == ord('"'))
        is_boundary = np.zeros(256, bool)
        is_boundary[list(self.delimiter + b'\r\n"')] = True
        # For a quote at offset 0, index -1 wraps to the final line break, which is a boundary.
        before, after = quotes[::2] - 1, quotes[1::2] + 1
        if self.is_padded:
            before -= (view[before] == ord(" ")) & (view[before - 1] == self.delimiter[0])
        if not (is_boundary[view[before]].all() and is_boundary[view[after]].all()):
            return None
        count = len(quotes)
        while count % 2:
            end = find_line_start(data, int(quotes[count - 1]))
            count = int(quotes.searchsorted(end))
        return end

    def _repair_quotes(self, data: bytes, end: int, is_last: bool) -> tuple[bytes, bytes]:
        """Split like `split_complete_rows`, and requote each cell that has literal quotes."""
        cells = re.compile(
            rb'%s(?:(?:[^"]++|"")*+(?:(?P<closed>"(?=[%s]))|(?P<open>\Z))'
            rb'|(?P<text>(?:[^"%s]++|"")*+"[^%s]*)|)' % (self._opening, *[self._terminators] * 3)
        )
        output: list[bytes] = []
        row: list[bytes] = []
        offset = row_start = 0
        for cell in cells.finditer(data, 0, end):
            if start := find_line_start(data, cell.start(), offset):
                output += [*row, self._strip_padding(data[offset:start])]
                row, offset, row_start = [], start, start
            if cell.lastgroup == "open" and not is_last:
                return b"".join(output), data[row_start:]
            is_invalid = self.detects_escapes and cell.lastgroup != "closed"
            if is_invalid and self._has_escaped_quote(data, cell.start()):
                raise BlockError(data[: cell.start()], ESCAPED_QUOTE)
            if cell.lastgroup not in ("closed", "text"):
                raise BlockError(data[: cell.start()], UNCLOSED_QUOTE)
            quoted = b'"%s"' % cell[0].replace(b'"', b'""') if cell["text"] else cell[0]
            row += [self._strip_padding(data[offset : cell.start()]), quoted]
            offset = cell.end()
        return b"".join([*output, *row, self._strip_padding(data[offset:end])]), data[end:]
