"""Reads a load's files into the typed rows that are checked and then published."""

import logging
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from datetime import date
from functools import partial
from importlib import import_module
from pathlib import Path
from threading import Thread

import numpy as np
import pyarrow as pa

from nightgate.core.errors import Fault
from nightgate.core.schema import ReadOptions, get_raw_column_name
from nightgate.ingest.column_planning import plan_columns
from nightgate.ingest.conversion import arrays
from nightgate.ingest.conversion.converter import Converter, build_conversion_hint
from nightgate.ingest.conversion.numbers import Marks
from nightgate.ingest.limits import MAX_ROW_BYTES, MB, ExportLimitError
from nightgate.ingest.parallel import run_in_order
from nightgate.ingest.readers.arrow import ArrowTableReader
from nightgate.ingest.readers.base import (
    ExpectedSchema,
    FileReader,
    ReadTask,
    RowBatch,
    translate_read_errors,
)
from nightgate.ingest.readers.formats import open_readers
from nightgate.ingest.readers.row_audit import RowAudit, Scan
from nightgate.ingest.readers.spool import Spool
from nightgate.ingest.readers.streams import TOO_LONG
from nightgate.ingest.sink import Batch, Sink
from nightgate.ingest.staged import DecimalMark, StagedLoad

logger = logging.getLogger(__name__)

PRELOAD_DATASET_MIN_BYTES = 4 * MB
type _ConvertedBatch = tuple[int, RowBatch, Batch, Scan | None]
"""The file index, the source rows, the converted columns and the audit's findings."""


def stage_files(
    files: Sequence[Path],
    options: ReadOptions,
    *,
    timezone: str,
    day: date,
    into: Path,
    keep: bool = True,
    known: Mapping[str, str] = {},
    memory: int = 1 << 30,
    has_private_values: bool = False,
    is_external: bool = False,
) -> StagedLoad:
    """Read `files` as the load of the date `day`, and write it to the Parquet file `into`.

    With `keep=False` the rows may stay in memory, up to `memory` bytes, or in the user's own
    Parquet file. `known` has the canonical names of undeclared columns, and the type to use for
    one that has only nulls. With `has_private_values`, a header must have a known name. With
    `is_external`, Parquet in Nightgate's own layout is treated like any other export.

    Raise `ExportReadError` if a file is invalid, and `Fault` for an I/O error.
    """
    expected = ExpectedSchema(options, known, has_private_values)
    with ExitStack() as cleanup:
        spool = Spool(into.parent, cleanup)
        readers = []
        for file in files:
            readers += open_readers(file, expected, spool, cleanup, is_external)
        stager = _Stager(readers, expected, timezone)
        if not keep and len(readers) == 1 and (staged := stager.stage_in_place(files[0])):
            return staged
        if not keep and sum(file.stat().st_size for file in files) >= PRELOAD_DATASET_MIN_BYTES:
            Thread(target=_import_arrow_modules).start()
        try:
            return stager.stage(into, day, -1 if keep else memory)
        except OSError as error:
            raise Fault(f"Could not write {into}: {error.strerror or error}.") from error


def _import_arrow_modules() -> None:
    """Import, while the first blocks are parsed, what conversion and then DuckDB's scan need."""
    import_module("pyarrow.compute")
    import_module("pyarrow.dataset")


def stage_table(
    table: pa.Table, options: ReadOptions, *, timezone: str, known: Mapping[str, str] = {}
) -> StagedLoad:
    """Convert an in-memory `table` like a typed file. See `stage_files` for the parameters."""
    stager = _Stager([ArrowTableReader(table)], ExpectedSchema(options, known), timezone)
    return stager.stage(Path(), date.min, math.inf)


class _Stager:
    """Converts the batches of a load's readers, audits them, and passes them to a `Sink`."""

    def __init__(self, readers: list[FileReader], expected: ExpectedSchema, timezone: str) -> None:
        self.readers, self.expected, self.timezone = readers, expected, timezone
        self.options, self.file_names = expected.options, tuple(r.name for r in readers)
        self.audits = {
            i: RowAudit(r, self.options)
            for i, r in enumerate(readers)
            if r.may_have_totals and r.headers
        }
        logger.debug("Staging %s", [f"{r.name} ({type(r).__name__})" for r in readers])
        self._plan_conversion()

    def stage_in_place(self, path: Path) -> StagedLoad | None:
        """Return the only file as the load, or None if it has to be converted."""
        [reader] = self.readers
        if re.search(r"[\[*?]", str(path.absolute())):  # DuckDB would expand it as a glob
            return None
        if (row_count := reader.count_rows_in_place(self.columns, self.options)) is None:
            return None
        logger.debug("Using %s in place: %d rows", path, row_count)
        staged = StagedLoad(path, self.columns, row_count, self.file_names, decimal_mark=self.mark)
        return replace(staged, in_place=True, is_fragmented=reader.is_fragmented)

    def stage(self, path: Path, load_date: date, memory_limit: float) -> StagedLoad:
        """Convert all rows, again if total rows are skipped or a decimal mark is revised."""
        sink = Sink(self.columns, path, load_date, memory_limit)
        try:
            self._fill_sink(sink)
            for requires_reread in (self._exclude_total_rows, self._revise_marks):
                if requires_reread():
                    logger.debug("Reading again after %s", requires_reread.__name__)
                    sink.abort()
                    self._fill_sink(sink := Sink(self.columns, path, load_date, memory_limit))
            data = sink.finish()
        except BaseException:
            sink.abort()
            raise
        advice = {name: self._get_advice(name) for name in self.columns if name in sink.unconverted}
        return StagedLoad(
            data, self.columns, sink.row_count, self.file_names, advice, decimal_mark=self.mark
        )

    def _get_advice(self, name: str) -> str:
        converters = (by_name[name] for by_name in self.converters if name in by_name)
        return build_conversion_hint(
            self.columns[name], {hint for c in converters for hint in c.advice}
        )

    def _plan_conversion(self) -> None:
        self.columns, reader_names = plan_columns(self.readers, self.expected)
        configured = self.options.decimal_mark
        self.default_marks: dict[tuple[str, str], Marks] = {}
        self.mark = DecimalMark(configured or self.readers[0].default_mark, bool(configured))
        self.converters = [
            {name: self._create_converter(reader, index, name) for index, name in enumerate(names)}
            for reader, names in zip(self.readers, reader_names, strict=True)
        ]

    def _create_converter(self, reader: FileReader, index: int, name: str) -> Converter:
        declared, default = self.options.columns.get(name), reader.default_mark
        if not declared or (reader.is_query_result and reader.types[index] != "text"):
            marks = Marks(".", "stated")
        elif self.options.decimal_mark:
            marks = Marks(self.options.decimal_mark, "stated")
        else:  # the files of a load share the evidence for a column's decimal mark
            marks = self.default_marks.setdefault((name, default), Marks(default, "usual"))
        formats, null_values = declared.format if declared else (), self.options.null_values
        return Converter(self.columns[name], self.timezone, marks, formats, null_values)

    def _exclude_total_rows(self) -> bool:
        """Conclude the audits, and return whether `totals: skip` excluded any row."""
        audits, self.audits, has_exclusions = self.audits, {}, False
        for index, audit in audits.items():
            previous_audits = [*audits.values()][:-1] if index == len(self.readers) - 1 else []
            with translate_read_errors(audit.reader.name):
                if len(row_numbers := audit.find_rows_to_skip(previous_audits)):
                    audit.reader.exclude_rows(row_numbers)
                    has_exclusions = True
        if has_exclusions:
            self._plan_conversion()
        return has_exclusions

    def _revise_marks(self) -> bool:
        """Adopt each decimal mark that a column's values imply. Return whether any changed."""
        is_revised = False
        for converters in self.converters:
            for converter in converters.values():
                if revised := converter.marks.get_revision():
                    converter.marks, converter.advice, is_revised = revised, set(), True
        return is_revised

    def _fill_sink(self, sink: Sink) -> None:
        next_row_numbers = [reader.first_row for reader in self.readers]
        with closing(run_in_order(self._iter_tasks())) as results:
            for file_index, source, batch, scan in results:
                row_numbers = source.get_row_numbers(next_row_numbers[file_index])
                next_row_numbers[file_index] += source.span
                if len(row_numbers):
                    if scan:
                        with translate_read_errors(self.file_names[file_index]):
                            self.audits[file_index].add_scan(scan, source.columns, row_numbers)
                    sink.add_batch(batch, file_index, row_numbers)

    def _iter_tasks(self) -> Iterator[partial[_ConvertedBatch]]:
        for file_index, reader in enumerate(self.readers):
            with translate_read_errors(reader.name):
                for task in reader.iter_tasks():
                    yield partial(self._convert_batch, file_index, task)

    def _convert_batch(self, file_index: int, task: ReadTask) -> _ConvertedBatch:
        batch, text_columns, converters = {}, [], self.converters[file_index]
        with translate_read_errors(self.file_names[file_index]):
            source = task()
            for index, (name, convert) in enumerate(converters.items()):
                batch[name], raw = convert(source.columns[index])
                if raw is not None:
                    batch[get_raw_column_name(name)] = raw
                if raw is not None or convert.column_type == "text":
                    text_columns.append(_select_text(source.columns[index], batch[name], raw))
            _check_row_sizes([batch[name] for name in converters])
            if audit := self.audits.get(file_index):
                return file_index, source, batch, audit.scan_batch(source.columns, text_columns)
        return file_index, source._replace(columns=[]), batch, None


def _select_text(source: pa.Array, converted: pa.Array, raw: pa.Array | None) -> pa.Array:
    """Return a string array with the column's words, without converting the column again."""
    if source.type == pa.string():
        return source
    return converted if raw is None else raw


def _check_row_sizes(columns: Sequence[pa.Array]) -> None:
    offsets = [arrays.get_buffers(column)[1] for column in columns if column.type == pa.string()]
    if sum(int(starts[-1]) for starts in offsets) <= MAX_ROW_BYTES:
        return
    if np.max(sum(np.diff(starts).astype(np.int64) for starts in offsets)) > MAX_ROW_BYTES:
        raise ExportLimitError(f"a row {TOO_LONG}")
