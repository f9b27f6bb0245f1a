"""Rewrites other quotes, escapes and delimiters as RFC 4180, and restores the cell values.

Each literal that the parser would misread becomes a placeholder of two Unicode noncharacters.
"""

from collections.abc import Iterator

import pyarrow as pa

from nightgate.core.schema import ReadOptions
from nightgate.ingest import limits
from nightgate.ingest.conversion import compute as pc
from nightgate.ingest.readers.streams import find_line_start

PREFIX = "\ufdd0".encode()
PREFIX_PLACEHOLDER, *PLACEHOLDERS = (PREFIX + chr(code).encode() for code in range(0xFDD1, 0xFDDA))
UNIT_SEPARATOR = "\x1f"


class Substitution:
    def __init__(self, delimiter: str, options: ReadOptions) -> None:
        quote = '"' if options.quote is None else options.quote
        placeholders = iter(PLACEHOLDERS)
        self.delimiter = delimiter if len(delimiter.encode()) == 1 else UNIT_SEPARATOR
        self.rules: list[tuple[bytes, bytes, bytes]] = []
        """The source text, its replacement, and its value inside a cell."""
        if (escape := options.escape) and escape != quote:
            for literal in filter(None, (escape, quote, delimiter, "\r\n", "\n", "\r")):
                source = (escape + literal).encode()
                self.rules.append((source, next(placeholders), literal.encode()))
        for actual, standard in ((delimiter, self.delimiter), (quote, '"')):
            if actual != standard:
                self.rules.append((standard.encode(), next(placeholders), standard.encode()))
                if actual:
                    self.rules.append((actual.encode(), standard.encode(), actual.encode()))
        if self.rules:
            self.rules.insert(0, (PREFIX, PREFIX_PLACEHOLDER, PREFIX))

    def apply(self, data: bytes) -> bytes:
        for source, replacement, _ in self.rules:
            data = data.replace(source, replacement)
        return data

    def apply_to_chunks(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        """Apply the rules to complete lines, since a source sequence may span two chunks."""
        if not self.rules:
            yield from chunks
            return
        remainder = b""
        for chunk in chunks:
            data = remainder + chunk
            is_too_long = len(remainder) > limits.MAX_ROW_BYTES
            if end := (len(data) if is_too_long else find_line_start(data, len(data))):
                yield self.apply(data[:end])
            remainder = data[end:]
        if remainder:
            yield self.apply(remainder)

    def restore_bytes(self, data: bytes) -> bytes:
        for _, replacement, value in reversed(self.rules):
            data = data.replace(replacement, value)
        return data

    def restore_column(self, column: pa.Array, block: bytes) -> pa.Array:
        for _, replacement, value in reversed(self.rules):
            if replacement in block:
                column = pc.replace_substring(column, replacement, value)
        return column
