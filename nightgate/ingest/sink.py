"""Collects typed batches, in memory or into a Parquet file."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from nightgate.core.schema import (
    FILE_INDEX_COLUMN,
    INTERNAL_COLUMN_PREFIX,
    LOAD_DATE,
    ROW_NUMBER_COLUMN,
    get_raw_column_name,
)
from nightgate.ingest.conversion import arrays
from nightgate.ingest.conversion.types import to_arrow_type
from nightgate.ingest.limits import MB

if TYPE_CHECKING:
    from concurrent.futures import Future

ROW_GROUP_ROWS = 245_760
ROW_GROUP_BYTES = 64 * MB
CARDINALITY_SAMPLE_ROWS = 2000
type Batch = dict[str, pa.Array]
"""Columns by name. An omitted column is all null."""


class Sink:
    """Buffers up to `memory_limit` bytes, and beyond that streams all rows to `path`."""

    def __init__(
        self, columns: dict[str, str], path: Path, load_date: date, memory_limit: float
    ) -> None:
        self.columns, self.path, self.load_date = columns, path, load_date
        self.memory_limit = memory_limit
        self.batches: list[Batch] = []
        self.row_count = self.buffered_rows = self.buffered_bytes = 0
        self.unconverted: set[str] = set()
        self.file: _ParquetWriter | None = None

    def add_batch(self, batch: Batch, file_index: int, row_numbers: arrays.Integers) -> None:
        """Add the internal columns to `batch`, and buffer it."""
        size = len(row_numbers)
        # np.zeros allocates lazily, and most loads have one file.
        indices = np.full(size, file_index, np.int32) if file_index else np.zeros(size, np.int32)
        batch[ROW_NUMBER_COLUMN] = arrays.from_numpy(row_numbers, pa.int64())
        batch[FILE_INDEX_COLUMN] = arrays.from_numpy(indices, pa.int32())
        self.batches.append(batch)
        self.unconverted.update(n for n in self.columns if get_raw_column_name(n) in batch)
        self.row_count += size
        self.buffered_rows += size
        self.buffered_bytes += sum(array.get_total_buffer_size() for array in batch.values())
        is_full = self.buffered_rows >= ROW_GROUP_ROWS or self.buffered_bytes >= ROW_GROUP_BYTES
        if is_full and (self.file or self.buffered_bytes > self.memory_limit):
            # A later batch may fail conversion, so every typed column needs a raw column.
            self._write([name for name in self.columns if self.columns[name] != "text"])

    def finish(self) -> Path | pa.Table:
        """Return the rows as a table if they fit in memory, otherwise the path of the file."""
        unconverted = [name for name in self.columns if name in self.unconverted]
        if not self.file and self.buffered_bytes <= self.memory_limit:
            return self._build_table(self._build_schema(unconverted))
        self._write(unconverted, is_last=True)
        return self.path

    def abort(self) -> None:
        """Delete the partly written file, if any."""
        if self.file:
            self.file.abort()

    def _build_schema(self, raw_columns: Sequence[str]) -> pa.Schema:
        fields = [(name, to_arrow_type(column_type)) for name, column_type in self.columns.items()]
        raw = [(get_raw_column_name(name), pa.string()) for name in raw_columns]
        internal = [(ROW_NUMBER_COLUMN, pa.int64()), (FILE_INDEX_COLUMN, pa.int32())]
        return pa.schema([*fields, *internal, *raw])

    def _build_table(self, schema: pa.Schema) -> pa.Table:
        sizes = [len(batch[ROW_NUMBER_COLUMN]) for batch in self.batches]
        columns = []
        for field in schema:
            chunks = [batch.get(field.name) for batch in self.batches]
            if omitted := [index for index, chunk in enumerate(chunks) if chunk is None]:
                filler = self._build_filler(field, max(sizes))
                for index in omitted:
                    chunks[index] = filler[: sizes[index]]
            columns.append(pa.chunked_array(chunks, field.type))
        return pa.Table.from_arrays(columns, schema=schema)

    def _build_filler(self, field: pa.Field, size: int) -> pa.Array:
        """Return the values for a batch that omits `field`."""
        if field.name != LOAD_DATE:
            return pa.nulls(size, field.type)
        days = (self.load_date - date(1970, 1, 1)).days
        return arrays.from_numpy(np.full(size, days, np.int32), field.type)

    def _write(self, raw_columns: Sequence[str], is_last: bool = False) -> None:
        schema = self._build_schema(raw_columns).append(pa.field(LOAD_DATE, pa.date32()))
        table = self._build_table(self.file.schema if self.file else schema)
        self.batches, self.buffered_rows, self.buffered_bytes = [], 0, 0
        self.file = self.file or _ParquetWriter(self.path, table)
        self.file.write(table, is_last)


class _ParquetWriter:
    """Encodes each row group on a background thread while the next one is read."""

    def __init__(self, path: Path, table: pa.Table) -> None:
        from concurrent.futures import ThreadPoolExecutor

        import pyarrow.parquet as pq

        path.parent.mkdir(parents=True, exist_ok=True)
        self.path, self.schema = path, table.schema
        self.stream = pa.OSFile(bytes(path), "wb")
        low_cardinality = {name for name in table.column_names if _is_low_cardinality(table[name])}
        with_statistics = [f.name for f in table.schema if _needs_statistics(f, low_cardinality)]
        self.writer = pq.ParquetWriter(
            self.stream,
            table.schema,
            compression="lz4",
            use_dictionary=sorted(low_cardinality - {ROW_NUMBER_COLUMN}),  # one encoding each
            write_statistics=with_statistics,
            column_encoding={ROW_NUMBER_COLUMN: "DELTA_BINARY_PACKED"},
            store_schema=False,
            store_decimal_as_integer=True,
            write_batch_size=8192,
        )
        self.executor = ThreadPoolExecutor(1)
        self.pending_write: Future[None] | None = None

    def write(self, table: pa.Table, is_last: bool) -> None:
        if self.pending_write:
            self.pending_write.result()
        if not is_last:
            self.pending_write = self.executor.submit(self._write, table)
            return
        self._write(table)
        self.executor.shutdown()
        self.writer.close()
        self.stream.close()

    def _write(self, table: pa.Table) -> None:
        if table.num_rows:
            self.writer.write_table(table, min(table.num_rows, 2 * ROW_GROUP_ROWS))

    def abort(self) -> None:
        self.executor.shutdown()
        for resource in (self.writer, self.stream):
            with suppress(OSError, pa.ArrowException):
                resource.close()
        self.writer.is_open = False
        self.path.unlink(missing_ok=True)


def _needs_statistics(field: pa.Field, low_cardinality: set[str]) -> bool:
    """Return whether a query could skip row groups by the column's minimum and maximum."""
    is_categorical = field.type == pa.string() and field.name in low_cardinality
    return not is_categorical and not field.name.startswith(INTERNAL_COLUMN_PREFIX)


def _is_low_cardinality(column: pa.ChunkedArray) -> bool:
    """Return whether dictionary encoding is worthwhile.

    By default Arrow attempts it in every row group, even for unique keys.
    """
    sample = column[:CARDINALITY_SAMPLE_ROWS]
    return bool(4 * len(sample.unique()) < len(sample))
