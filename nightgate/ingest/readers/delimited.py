"""Reads delimited text, such as CSV, into text columns."""

import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from functools import partial
from itertools import islice

import numpy as np
import pyarrow as pa
from pyarrow import csv

from nightgate.core.errors import ExportReadError
from nightgate.core.schema import ReadOptions
from nightgate.ingest import limits
from nightgate.ingest.conversion import arrays
from nightgate.ingest.conversion.arrays import Integers
from nightgate.ingest.conversion.blanks import get_blank_mask
from nightgate.ingest.readers import header_detection, stray_quotes, streams
from nightgate.ingest.readers.base import ExpectedSchema, FileReader, ReadTask, RowBatch
from nightgate.ingest.readers.dialect import Dialect, find_dialect
from nightgate.ingest.readers.quoting import Quoting
from nightgate.ingest.readers.streams import TOO_LONG, BlockError, TextStream

BLOCK_BYTES = 4 * limits.MB
# Arrow passes over the parsed text once for each column, so a block should fit in the CPU cache.
PARSE_BLOCK_BYTES = limits.MB
WIDE_COLUMN_COUNT = 16
MAX_FOOTER_BYTES = limits.MB
TRAILING_NUL = "ends in NUL bytes. The file was not fully written"


def open_delimited(
    name: str, text: TextStream, head: bytes, is_complete: bool, expected: ExpectedSchema
) -> FileReader | None:
    """Detect the dialect from `head`, and return the file's reader, or None if it is blank.

    `is_complete` is true if `head` is the entire file.
    """
    try:
        if not (dialect := find_dialect(head, is_complete, expected)):
            return None
        header = dialect.substitution.apply(head)[: dialect.start]
        text.validate_block(source := dialect.substitution.restore_bytes(header))
        Quoting(dialect.delimiter, dialect.is_padded).split_complete_rows(header, is_last=True)
    except BlockError as error:
        raise error.to_read_error(0) from None
    return DelimitedReader(name, text, dialect, streams.count_lines(source), expected.options)


class DelimitedReader(FileReader):
    columns_may_vary = False
    is_grid = may_have_totals = True

    def __init__(
        self, name: str, text: TextStream, dialect: Dialect, line_count: int, options: ReadOptions
    ) -> None:
        """Create the reader. `line_count` is the number of lines before the first data row."""
        self.name, self.text, self.dialect, self.options = name, text, dialect, options
        self.header_line_count, self.first_row = line_count, dialect.first_row
        self.header_location = f"line {max(line_count, 1)}"
        self.headers = [header for header in dialect.names if header]
        self.types = ["text"] * len(self.headers)
        self.default_mark = "," if dialect.delimiter == ";" else "."
        self.quoting = Quoting(dialect.delimiter, dialect.is_padded, options.escape is None)
        self.substitution = dialect.substitution
        self.excluded_rows: Integers | None = None
        self.row_counts: dict[int, int] = {}
        """The number of rows in each parsed block, by its index."""
        self.empty_row = re.compile(rf'[\s\x1a"{re.escape(dialect.delimiter)}]*')
        self.keys = [str(index) for index in range(len(dialect.names))]
        column_types = dict.fromkeys(self.keys, pa.string())
        self.conversion = csv.ConvertOptions(column_types=column_types, check_utf8=False)

    def iter_tasks(self) -> Iterator[ReadTask]:
        for index, block in enumerate(self._iter_blocks()):
            yield partial(self._read_block, index, block)

    def exclude_rows(self, row_numbers: Integers) -> None:
        self.excluded_rows = row_numbers

    def find_line_number(self, row_number: int) -> int:
        line_count, row_index = self.header_line_count, row_number - self.first_row
        for index, block in enumerate(self._iter_blocks()):
            if row_index < self.row_counts[index]:
                return line_count + self._count_lines(self.quoting.slice_rows(block, row_index)) + 1
            line_count += self._count_lines(block)
            row_index -= self.row_counts[index]
        return line_count

    def _count_lines(self, block: bytes) -> int:
        return streams.count_lines(self.substitution.restore_bytes(block))

    def _iter_blocks(self) -> Iterator[bytes]:
        # Each column of a block has a fixed cost, so a wide file gets larger blocks.
        size = BLOCK_BYTES * min(4, 1 + len(self.keys) // WIDE_COLUMN_COUNT)
        remainder, skip_bytes, block_index = b"", self.dialect.start, 0
        footer_rows = self.options.skip_footer
        chunks = self.substitution.apply_to_chunks(self.text.iter_chunks(size))
        # The last chunk is at least a quarter of this size, and must hold the whole footer.
        tail_size = 4 * MAX_FOOTER_BYTES if footer_rows else size
        for chunk, is_last in streams.mark_last_chunk(chunks, tail_size):
            data, skip_bytes = remainder + chunk[skip_bytes:], max(0, skip_bytes - len(chunk))
            if is_last and footer_rows:
                data = self._drop_footer(data, footer_rows, is_complete=not block_index)
            try:
                block, remainder = self.quoting.split_complete_rows(data, is_last)
                # Only the first row of a block can be longer than a chunk.
                is_large = len(block) > limits.MAX_ROW_BYTES
                if is_large and len(self.quoting.slice_rows(block, 1)) > limits.MAX_ROW_BYTES:
                    raise BlockError(b"", TOO_LONG)
                if len(remainder) > limits.MAX_ROW_BYTES:
                    raise BlockError(block, f"has a quote that never closes, or {TOO_LONG}")
                if is_last and data.endswith(b"\0"):
                    raise BlockError(block[:-1], TRAILING_NUL)
            except BlockError as error:
                raise self._locate_error(error, block_index) from None
            if block:
                yield block
                block_index += 1

    def _drop_footer(self, data: bytes, row_count: int, is_complete: bool) -> bytes:
        starts = [
            row.start()
            for row in self.quoting.match_rows(data)
            if not self.empty_row.fullmatch(row[0].decode(errors="replace"))
        ]
        if len(starts) >= row_count:
            return data[: starts[-row_count]]
        if is_complete:
            return b""
        size = MAX_FOOTER_BYTES // limits.MB
        raise limits.ExportLimitError(f"`skip_footer` covers more than {size} MB, the limit")

    def _locate_error(self, error: BlockError, block_index: int) -> ExportReadError:
        """Add the line number. Earlier blocks are read again, so a valid file counts no lines."""
        earlier = islice(self._iter_blocks(), block_index)
        error = BlockError(self.substitution.restore_bytes(error.before), error.cause)
        return error.to_read_error(self.header_line_count + sum(map(self._count_lines, earlier)))

    def _read_block(self, index: int, block: bytes) -> RowBatch:
        try:
            self.text.validate_block(block)
            has_quotes = b'"' in block
            batch = self._parse_block(block, has_quotes)
            self.row_counts[index] = batch.span
            if has_quotes and self.options.quote is None:
                self._check_quoted_cells(batch, block)
            columns = [self.substitution.restore_column(column, block) for column in batch.columns]
            return self._filter_batch(batch._replace(columns=columns), block, index)
        except BlockError as error:
            raise self._locate_error(error, index) from None

    def _check_quoted_cells(self, batch: RowBatch, block: bytes) -> None:
        if stray_quotes.has_multiline_cells(block, batch.span):
            index = stray_quotes.find_merged_row(batch.columns, self.dialect.delimiter)
            if index is not None:
                before = self.quoting.slice_rows(block, batch.get_row_numbers(0)[index])
                raise BlockError(before, stray_quotes.MERGED_ROWS)

    def _parse_block(self, block: bytes, has_quotes: bool) -> RowBatch:
        empty_rows: list[int] = []
        invalid_rows: list[csv.InvalidRow] = []

        def handle_invalid_row(row: csv.InvalidRow) -> str:
            if self.empty_row.fullmatch(row.text):
                empty_rows.append(row.number - 1)
                return "skip"
            invalid_rows.append(row)
            return "error"

        # Arrow drops a byte order mark from the start of its input, even where that is a value.
        data = BOM_UTF8 + block if block.startswith(BOM_UTF8) else block
        is_wide = len(self.keys) >= WIDE_COLUMN_COUNT
        is_split = is_wide and not has_quotes and _has_short_lines(data, PARSE_BLOCK_BYTES)
        size = PARSE_BLOCK_BYTES if is_split else len(data) + 1
        read_options = csv.ReadOptions(column_names=self.keys, use_threads=False, block_size=size)
        parse_options = csv.ParseOptions(
            delimiter=self.dialect.delimiter,
            quote_char='"' if has_quotes else False,
            newlines_in_values=has_quotes,
            ignore_empty_lines=False,
            invalid_row_handler=handle_invalid_row,
        )
        try:
            table = csv.read_csv(
                pa.BufferReader(data), read_options, parse_options, self.conversion
            )
        except pa.ArrowInvalid:
            if not invalid_rows:
                raise
            row = invalid_rows[0]
            before = self.quoting.slice_rows(block, row.number - 1)
            cause = _describe_width_error(row, before, self.options)
            raise BlockError(before, cause) from None
        columns = [c.chunk(0) if c.num_chunks == 1 else c.combine_chunks() for c in table.columns]
        span = table.num_rows + len(empty_rows)
        offsets = np.delete(np.arange(span), empty_rows) if empty_rows else None
        return RowBatch(columns, span, offsets)

    def _filter_batch(self, batch: RowBatch, block: bytes, index: int) -> RowBatch:
        """Drop empty rows, unnamed columns and `excluded_rows`."""
        offsets = batch.get_row_numbers(0)
        keep = np.zeros(len(offsets), bool)
        for column_index, column in enumerate(batch.columns):
            is_unnamed = not self.dialect.names[column_index]
            if is_unnamed or not keep.all():
                keep |= (has_value := ~get_blank_mask(column))
                if is_unnamed and has_value.any():
                    before = self.quoting.slice_rows(block, offsets[has_value.argmax()])
                    raise BlockError(before, header_detection.describe_unnamed_value(column_index))
        columns = [c for c, name in zip(batch.columns, self.dialect.names, strict=True) if name]
        if self.excluded_rows is not None:
            first_row = self.first_row + sum(self.row_counts[i] for i in range(index))
            keep &= ~np.isin(first_row + offsets, self.excluded_rows)
        if keep.all():
            return batch._replace(columns=columns)
        return RowBatch([arrays.filter_rows(c, keep) for c in columns], batch.span, offsets[keep])


def _has_short_lines(data: bytes, size: int) -> bool:
    """Return whether each `size` bytes have a line break, which Arrow requires of a block."""
    return all(data.find(b"\n", i + 1, i + size) >= 0 for i in range(0, len(data), size))


def _describe_width_error(row: csv.InvalidRow, before: bytes, options: ReadOptions) -> str:
    actual, expected = row.actual_columns, row.expected_columns
    if actual < expected:
        hint = "The file may be cut short, or have a line break outside quotes"
    elif expected == 1:
        hint = "Set `delimiter`, or declare a column so that its header can be found"
    else:
        hint = "A value that holds the delimiter needs quotes"
    noun = "cell" if actual == 1 else "cells"
    source = "`columns`" if options.header is False else "the header"
    message = f"has {actual} {noun}, and {source} has {expected}. {hint}"
    if options.header is False:
        return message
    # An escaped line break leaves its backslash at the end of the previous line.
    if ("\\" in row.text or before.endswith((b"\\\n", b"\\\r\n"))) and options.escape is None:
        return f"{message}. If a backslash escapes the next character, set `escape: '\\'`"
    if re.search(r"[\r\n]", row.text) and options.quote is None:
        return f"{message}. If quotes are data, set `quote: ''`"
    if actual < expected:
        return f"{message}. If the row is a trailer or a closing line, set `skip_footer`"
    return message
