"""Finds the rows of an export that are not data: headers, totals and footers."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from nightgate.core.schema import ReadOptions, is_numeric_type
from nightgate.ingest.conversion import arrays
from nightgate.ingest.conversion import compute as pc
from nightgate.ingest.conversion.arrays import Integers
from nightgate.ingest.conversion.types import as_text
from nightgate.ingest.parallel import run_in_order
from nightgate.ingest.readers import totals
from nightgate.ingest.readers.base import FileReader, RowBatch
from nightgate.ingest.readers.footers import FOOTER, find_footer
from nightgate.ingest.readers.header_detection import Row, list_nonblank
from nightgate.ingest.readers.missing_header import NUMERIC_CELL
from nightgate.ingest.readers.search import find_candidate_rows, take_rows
from nightgate.ingest.readers.streams import InvalidLineError

EDGE_ROWS = 12
HAS_DIGIT = r"\PL*\d\PL*"
NO_ROWS: Integers = np.empty(0, np.int64)
# `measure_candidates` requires a candidate, and no row has this number.
NO_CANDIDATES: Integers = np.array([-1])
REPEATED_HEADER = (
    "repeats the header. If files were concatenated, deliver them as separate parts, "
    "or remove the repeated header"
)


class Scan(NamedTuple):
    """The findings in one batch. Rows are indices into its columns."""

    header_rows: Integers
    labeled_rows: Integers
    numeric_columns: set[int]
    """The columns in which a labeled row has a digit."""


class RowAudit:
    """Collects one file's findings during conversion. Only a label causes a second pass."""

    def __init__(self, reader: FileReader, options: ReadOptions) -> None:
        self.reader, self.options = reader, options
        self.row_count = self.data_row_count = 0
        self.labeled_rows = [NO_ROWS]
        self.numeric_columns: set[int] = set()
        self.first_rows: dict[int, Row] = {}
        self.last_rows: dict[int, Row] = {}
        self.last_batch: tuple[list[pa.Array], Integers] | None = None

    def scan_batch(self, columns: list[pa.Array], text_columns: Sequence[pa.Array]) -> Scan:
        """Scan one batch, on any thread. `text_columns` are those that can hold a word."""
        labeled_rows, numeric_columns = NO_ROWS, set()
        if self.options.totals != "keep":
            labeled_rows = _merge_rows([self._find_labeled_rows(c) for c in text_columns])
        if len(labeled_rows):
            numeric_columns = {
                index
                for index, column in enumerate(columns)
                if arrays.match_regex(_to_text(take_rows(column, labeled_rows)), HAS_DIGIT).any()
            }
        # A header name does not convert to any type but text.
        may_repeat = self.reader.is_grid and len(text_columns) == len(columns)
        header_rows = self._find_header_rows(columns) if may_repeat else NO_ROWS
        return Scan(header_rows, labeled_rows, numeric_columns)

    def _find_labeled_rows(self, column: pa.Array) -> Integers:
        rows = totals.find_labeled_rows(column)
        if self.reader.is_grid or not len(rows):
            return rows
        # A nested value is JSON text, in which "total" is a key and not a label.
        return rows[~arrays.match_regex(take_rows(column, rows), r'(?s)[\[{].*".*[\]}]')]

    def _find_header_rows(self, columns: list[pa.Array]) -> Integers:
        """Return the rows that consist of the header's names, in any order."""
        names = [name.strip().lower() for name in self.reader.headers]
        if not names or (len(names) == 1 and self.options.header):
            return NO_ROWS
        longest = max(self.reader.headers, key=lambda name: (name.isascii(), len(name)))
        needles = [longest.strip().encode()]
        rows = _merge_rows([find_candidate_rows(column, needles) for column in columns])
        if not len(rows):
            return rows
        cells = [pc.utf8_lower(pc.utf8_trim(take_rows(c, rows), ' \t\ufeff"')) for c in columns]
        positions = [pc.index_in(text, value_set=arrays.from_strings(names)) for text in cells]
        has_name = np.zeros((len(rows), len(names)), bool)
        for name_indices in positions:
            is_name = arrays.get_validity_mask(name_indices)
            has_name[is_name, arrays.to_numpy(name_indices, np.int32)[is_name]] = True
        # A generated name stands for a blank cell of the header.
        is_written = [name != f"column_{index}" for index, name in enumerate(names, 1)]
        return rows[has_name[:, is_written].all(1)]

    def add_scan(self, scan: Scan, columns: list[pa.Array], row_numbers: Integers) -> None:
        """Record the scan of a nonempty batch. Batches must be added in file order."""
        if len(scan.header_rows):
            raise self._build_error(row_numbers[scan.header_rows[0]], REPEATED_HEADER)
        self.labeled_rows.append(row_numbers[scan.labeled_rows])
        self.numeric_columns |= scan.numeric_columns
        self.row_count += len(row_numbers)
        if len(self.first_rows) < EDGE_ROWS:
            self.first_rows |= _read_rows(columns, row_numbers, slice(EDGE_ROWS))
        # Converting rows to Python is deferred until a batch is known to be among the last.
        if len(row_numbers) < EDGE_ROWS:
            self._flush_last_batch()
        self.last_batch = columns, row_numbers

    def _flush_last_batch(self) -> None:
        if self.last_batch:
            self.last_rows |= _read_rows(*self.last_batch, slice(-EDGE_ROWS, None))
        self.last_rows = dict([*self.last_rows.items()][-EDGE_ROWS:])
        self.last_batch = None

    def find_rows_to_skip(self, previous_audits: Sequence[Self] = ()) -> Integers:
        """Return the row numbers that `totals: skip` drops.

        `previous_audits` are the concluded audits of files that a grand total may include. Raise
        `InvalidLineError` for any other row that is not data.
        """
        self._flush_last_batch()
        if not self.row_count:
            return NO_ROWS
        is_kept = self.options.totals == "keep"
        total_rows = NO_ROWS if is_kept else self._find_total_rows(previous_audits)
        if len(total_rows) and not self.options.totals:
            raise self._build_error(total_rows[0], totals.TOTAL_ROW)
        if self.reader.is_grid and self.options.skip_footer != 0:
            row_numbers, rows = [*self.last_rows], [*self.last_rows.values()]
            index = find_footer(rows, row_numbers, self.row_count)
            if index is not None and row_numbers[index] not in total_rows:
                raise self._build_error(row_numbers[index], FOOTER)
        self.data_row_count = self.row_count - len(total_rows)
        return total_rows

    def _find_total_rows(self, previous_audits: Sequence[Self]) -> Integers:
        certain_rows, candidates = [], [*self.labeled_rows]
        sum_columns = set(self.numeric_columns)
        for edge in ([*self.first_rows.items()], [*self.last_rows.items()][::-1]):
            (row_number, row), neighbors = edge[0], [row for _, row in edge[1:]]
            if totals.is_total_by_label(row, neighbors):
                certain_rows.append(np.array([row_number]))
            if totals.is_edge_candidate(row, neighbors):
                candidates.append(np.array([row_number]))
                sum_columns |= {i for i, c in enumerate(row) if NUMERIC_CELL.fullmatch(c.strip())}
        if not (indices := sorted(sum_columns)):
            return _merge_rows(certain_rows)
        row_numbers = _merge_rows(candidates)
        mark = self.options.decimal_mark or self.reader.default_mark

        measured = totals.measure_candidates(self._reread_columns(indices), row_numbers, mark)
        is_total = totals.match_totals(measured)
        if previous_audits and not is_total[-1]:
            other_files = [
                totals.measure_candidates(audit._reread_columns(indices), NO_CANDIDATES, mark)
                for audit in previous_audits
                if audit.data_row_count and audit.reader.headers == self.reader.headers
            ]
            is_total |= totals.match_grand_totals(measured, other_files)
        if self.options.totals == "skip" and not is_total.any():
            # The setting says that the export has a total, so weaker evidence suffices.
            last_number, last_row = next(reversed(self.last_rows.items()))
            is_labeled = any(map(totals.BARE_LABEL.fullmatch, list_nonblank(last_row)[:1]))
            is_last = is_labeled and row_numbers[-1] == last_number
            is_total[-1] = is_last and totals.is_last_above_mean(measured)
        return _merge_rows([*certain_rows, row_numbers[is_total]])

    def _reread_columns(self, indices: list[int]) -> Iterator[tuple[list[pa.Array], Integers]]:
        first_row = self.reader.first_row
        for batch in run_in_order(self.reader.iter_tasks()):
            if len(row_numbers := batch.get_row_numbers(first_row)):
                yield [self._format_column(batch, index) for index in indices], row_numbers
            first_row += batch.span

    def _format_column(self, batch: RowBatch, index: int) -> pa.Array:
        """Return a column as text, with the decimal mark that the sums are parsed with."""
        text = _to_text(batch.columns[index])
        if self.options.decimal_mark == "," and is_numeric_type(self.reader.types[index] or "text"):
            return pc.replace_substring(text, ".", ",")
        return text

    def _build_error(self, row_number: int, cause: str) -> InvalidLineError:
        line_number = self.reader.find_line_number(int(row_number))
        return InvalidLineError(f"{self.reader.row_noun} {line_number} {cause}")


def _merge_rows(groups: list[Integers]) -> Integers:
    rows = np.sort(np.concatenate([NO_ROWS, *groups]))
    return rows[np.diff(rows, prepend=-1) > 0]


def _to_text(column: pa.Array) -> pa.Array:
    """Return `column` as a string array. A nested value is neither a label nor a number."""
    if pa.types.is_dictionary(column.type):
        return _to_text(column.dictionary).take(column.indices)
    if pa.types.is_nested(column.type):
        return arrays.from_strings(["{}"] * len(column))
    return as_text(column)


def _read_rows(columns: list[pa.Array], row_numbers: Integers, span: slice) -> dict[int, Row]:
    cells = ([cell or "" for cell in _to_text(column[span]).to_pylist()] for column in columns)
    return dict(zip(row_numbers[span].tolist(), zip(*cells, strict=True), strict=False))
