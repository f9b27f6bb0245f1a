"""Reads one sheet of an xlsx workbook."""

from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, compress, islice
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import ZipFile

import numpy as np
import pyarrow as pa

from nightgate.core.errors import ExportReadError
from nightgate.core.schema import normalize_name
from nightgate.ingest import limits
from nightgate.ingest.conversion.arrays import Integers
from nightgate.ingest.conversion.types import Number, find_common_type
from nightgate.ingest.readers import header_detection
from nightgate.ingest.readers.arrow import LONG_VALUE_BYTES
from nightgate.ingest.readers.base import (
    ExpectedSchema,
    FileReader,
    ReadTask,
    RowBatch,
    translate_decode_errors,
)
from nightgate.ingest.readers.cells import build_text_column, format_cell
from nightgate.ingest.readers.sheet_xml import Row, SheetReader, WorkbookXml, is_used
from nightgate.ingest.readers.streams import TOO_LONG, InvalidLineError

BATCH_ROWS = 20_000
MAX_SHEET_ROWS = 1_048_576
BATCH_CHARACTERS = 16 * limits.MB
UNCALCULATED = "has a formula with no saved result. Open the workbook in a spreadsheet and save it"


class SheetSelectionError(ExportReadError):
    """The `sheet` option names no sheet, or is needed to choose among several."""


class Sheet(NamedTuple):
    reader: SheetReader
    table: header_detection.Table
    rows: Iterator[Row]
    error_message: str | None
    """The error to raise if this sheet is selected."""


class WorkbookReader(FileReader):
    is_grid = may_have_totals = True

    def __init__(self, path: Path, archive: ZipFile, expected: ExpectedSchema) -> None:
        self.name, self.expected, self.file_size = path.name, expected, path.stat().st_size
        self.headers, self.types = [], []
        self.batches: list[RowBatch] = []
        self.excluded_rows: set[int] = set()
        self._check_uncompressed_size(sum(member.file_size for member in archive.infolist()))
        with translate_decode_errors("workbook"):
            self.book = WorkbookXml(archive)
        self._load_sheet()

    def iter_tasks(self) -> Iterator[ReadTask]:
        return (partial(_decode_dictionaries, batch) for batch in self.batches)

    def exclude_rows(self, row_numbers: Integers) -> None:
        self.excluded_rows.update((row_numbers - self.first_row).tolist())
        self._load_sheet()

    def _load_sheet(self) -> None:
        with translate_decode_errors("workbook"):
            if sheet := self._select_sheet():
                self._read_sheet(sheet)

    def _check_uncompressed_size(self, byte_count: int) -> None:
        limits.check_uncompressed_size(byte_count, self.file_size)
        if byte_count > limits.MAX_WORKBOOK_BYTES:
            size = limits.MAX_WORKBOOK_BYTES // limits.MB
            cause = f"it unpacks to more than {size:,} MB, the limit for a workbook"
            raise limits.ExportLimitError(cause)

    def _select_sheet(self) -> Sheet | None:
        """Return the named sheet, or the only nonempty one, or the only one with known names."""
        entries = self.book.sheets
        fix = "Set `sheet` to one of " + ", ".join(f"`{entry.name}`" for entry in entries)
        members = [entry.member for entry in entries if entry.is_visible]
        if sheet_name := self.expected.options.sheet:
            key = normalize_name(sheet_name)
            members = [entry.member for entry in entries if normalize_name(entry.name) == key]
            if not members:
                raise SheetSelectionError(f"it has no sheet `{sheet_name}`. {fix}")
        sheets = [sheet for member in members if (sheet := self._open_sheet(member))]
        matches = [sheet for sheet in sheets if sheet.table.match_count or len(sheets) == 1]
        if sheets and len(matches) != 1:
            raise SheetSelectionError(f"it has several sheets. {fix}")
        return matches[0] if sheets else None

    def _open_sheet(self, member: str) -> Sheet | None:
        reader = SheetReader(self.book, member)
        rows = reader.iter_rows()
        sample = list(islice(rows, header_detection.SAMPLE_ROWS))
        width = max((len(row) for _, row in sample), default=0)
        # One empty row stands for each gap, which may be a million rows long.
        numbers = sorted({n + step for n, _ in sample for step in (0, 1)})
        cells = {number: _format_row(_pad_row(row, width)) for number, row in sample}
        texts = [cells.get(number, []) for number in numbers]
        if not (table := header_detection.find_table(texts, self.expected)):
            return None
        data_rows = (row for row in sample if row[0] >= numbers[table.start])
        error_message = None
        if table.problem:
            index, cause = table.problem
            error_message = f"line {numbers[index] + 1} {cause}"
        return Sheet(reader, table, chain(data_rows, rows), error_message)

    def _read_sheet(self, sheet: Sheet) -> None:
        if sheet.error_message:
            raise InvalidLineError(sheet.error_message)
        names = sheet.table.names
        self.headers = [name for name in names if name]
        self.types, self.batches = [None] * len(self.headers), []
        byte_count = 0
        for rows in _group_rows(self._filter_rows(sheet.rows)):
            width = max(len(names), *(len(row) for _, row in rows))
            row_indices = [row_index for row_index, _ in rows]
            columns: list[pa.Array] = []
            padded = (_pad_row(row, width) for _, row in rows)
            for index, values in enumerate(zip(*padded, strict=True)):
                if index < len(names) and (name := names[index]):
                    declared = self.expected.get_column(name)
                    rounds_digits = bool(declared and declared.type != "double")
                    cells, position = _normalize_floats(values, rounds_digits), len(columns)
                    text, column_type = build_text_column(cells, name, self.expected)
                    self.types[position] = find_common_type([self.types[position], column_type])
                    # The archive stores a shared string once, however many cells repeat it.
                    self._check_uncompressed_size(byte_count := byte_count + text.buffers()[2].size)
                    is_long = text.nbytes > LONG_VALUE_BYTES * len(text)
                    columns.append(text.dictionary_encode() if is_long else text)
                elif used := list(compress(row_indices, map(is_used, values))):
                    cause = header_detection.describe_unnamed_value(index)
                    raise InvalidLineError(f"line {used[0] + 1} {cause}")
            self.batches.append(RowBatch(columns, 0, np.array(row_indices, np.int64)))
        if (row_index := sheet.reader.find_uncalculated_row()) is not None:
            raise InvalidLineError(f"line {row_index + 1} {UNCALCULATED}")

    def _filter_rows(self, rows: Iterator[Row]) -> Iterator[Row]:
        """Omit the last `skip_footer` rows and the excluded rows."""
        footer_size = self.expected.options.skip_footer or 0
        pending: deque[Row] = deque()
        row: Row | None = None
        for row in rows:
            pending.append(row)
            first = pending.popleft() if len(pending) > footer_size else None
            if first and first[0] not in self.excluded_rows:
                yield first
        if row and row[0] + 1 == MAX_SHEET_ROWS:
            raise ExportReadError(
                f"the sheet ends at row {MAX_SHEET_ROWS:,}, the maximum for xlsx, so the export "
                "was probably truncated. Deliver it as CSV or Parquet"
            )


def _group_rows(rows: Iterator[Row]) -> Iterator[list[Row]]:
    batch, character_count = [], 0
    for row in rows:
        row_characters = sum([len(cell) for cell in row[1] if type(cell) is str])
        if row_characters > limits.MAX_ROW_BYTES:
            raise limits.ExportLimitError(f"line {row[0] + 1} {TOO_LONG}")
        batch.append(row)
        character_count += row_characters
        if len(batch) == BATCH_ROWS or character_count > BATCH_CHARACTERS:
            yield batch
            batch, character_count = [], 0
    if batch:
        yield batch


def _pad_row(row: list[Any], width: int) -> list[Any]:
    return row if len(row) == width else row + [""] * (width - len(row))


def _decode_dictionaries(batch: RowBatch) -> RowBatch:
    columns = [c.cast(pa.string()) if c.type != pa.string() else c for c in batch.columns]
    return batch._replace(columns=columns)


def _normalize_floats(cells: Iterable[Any], rounds_digits: bool = False) -> list[Any]:
    """Convert floats to integers or `Number`.

    With `rounds_digits`, keep the 15 digits that a spreadsheet displays, so 0.1 + 0.2 is 0.3.
    """

    def convert_float(value: float) -> int | Number:
        if value.is_integer() and abs(value) < 2**53:
            return int(value)
        return Number(f"{value:.15g}" if rounds_digits else value)

    return [convert_float(cell) if type(cell) is float else cell for cell in cells]


def _format_row(row: list[Any]) -> list[str]:
    return [format_cell(cell) or "" for cell in _normalize_floats(row)]
