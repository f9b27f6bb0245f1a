"""Reads Parquet: exports, saved query results and staged files."""

import json
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from nightgate.core.schema import INTERNAL_COLUMN_PREFIX, LOAD_DATE, ROW_NUMBER_COLUMN, ReadOptions
from nightgate.ingest import limits
from nightgate.ingest.conversion import arrays
from nightgate.ingest.conversion import compute as pc
from nightgate.ingest.conversion.blanks import excludes_blanks
from nightgate.ingest.conversion.converter import get_typed_nulls
from nightgate.ingest.conversion.timezones import DAY, MAX_TIME, MIN_TIME
from nightgate.ingest.conversion.types import as_text, to_arrow_type, to_column_type
from nightgate.ingest.readers import arrow, totals
from nightgate.ingest.readers.base import FileReader, ReadTask, RowBatch, translate_decode_errors
from nightgate.ingest.readers.parquet_types import resolve_logical_types
from nightgate.ingest.readers.row_audit import EDGE_ROWS
from nightgate.ingest.staged import has_row_index_column

COLUMN_TYPES_KEY = b"nightgate.types"
"""The metadata key for a JSON list of the column types that a query result stores as text."""
MIN_ROW_GROUP_ROWS = 4096
MAX_FULL_SEARCH_ROWS = 100_000
MAX_BATCH_BYTES = 64 * limits.MB


class ParquetReader(FileReader):
    row_noun = "row"

    def __init__(self, path: Path, is_external: bool = False) -> None:
        self.name, self.path, self.file_size = path.name, path, path.stat().st_size
        with translate_decode_errors("Parquet file"), self._open_file() as file:
            self.metadata, self.schema = file.metadata, file.schema_arrow
            self.is_staged = ROW_NUMBER_COLUMN in self.schema.names
            self.logical_types = resolve_logical_types(self.schema, self.metadata)
            fields = [
                field.with_type(self.logical_types.get(field.name, field.type))
                for field in filter(self._is_data, self.schema)
            ]
            arrow.set_schema(self, pa.schema(fields))
            if types_json := (self.metadata.metadata or {}).get(COLUMN_TYPES_KEY):
                pairs = zip(json.loads(types_json), self.headers, strict=True)
                self.types = [column_type for column_type, _ in pairs if to_arrow_type(column_type)]
                self.is_query_result = True
            self._probe_footer()
            self.groups = list(map(self.metadata.row_group, range(file.num_row_groups)))
            row_counts = [group.num_rows for group in self.groups]
            # Readers stop at a group's count, and would silently drop its other rows.
            if min(row_counts, default=0) < 0 or sum(row_counts) != self.metadata.num_rows:
                raise ValueError("the footer's counts of rows do not add up")
        self.is_fragmented = sum(row_counts) < len(row_counts) * MIN_ROW_GROUP_ROWS
        self.uncompressed_bytes = sum(group.total_byte_size for group in self.groups)
        self.is_export = is_external or not (self.is_staged or self.is_query_result)
        self.may_have_totals = self.is_export
        self.excluded_rows: arrays.Integers | None = None
        self._check_uncompressed_size(max(self.uncompressed_bytes, self.metadata.num_rows))

    def _check_uncompressed_size(self, byte_count: int) -> None:
        """Apply the decompression limit, unless Nightgate wrote the file."""
        if self.is_export:
            limits.check_uncompressed_size(byte_count, self.file_size)

    def _open_file(self, dictionaries: Sequence[str] = ()) -> pq.ParquetFile:
        return pq.ParquetFile(
            pa.OSFile(bytes(self.path)),
            read_dictionary=dictionaries,
            buffer_size=limits.MB,
            page_checksum_verification=True,
            coerce_int96_timestamp_unit="us",  # in nanoseconds, the year 9999 wraps around
        )

    def _probe_footer(self) -> None:
        """Raise for corrupt column chunk metadata, by planning a read.

        Accessing such metadata directly makes Arrow abort the process.
        """
        # Without a memory map, Arrow reads 32 MB around the group that it decodes.
        with pa.memory_map(bytes(self.path)) as mapped:
            file = pq.ParquetFile(mapped, metadata=self.metadata, pre_buffer=True)
            # Arrow decodes the first listed group, and the file's last is usually the smallest.
            if groups := list(reversed(range(file.num_row_groups))):
                next(file.iter_batches(1, groups, use_threads=False), None)

    def _is_data(self, field: pa.Field) -> bool:
        is_internal = field.name.startswith(INTERNAL_COLUMN_PREFIX) or field.name == LOAD_DATE
        is_pandas_index = field.name.startswith("__index_level_")
        return not (self.is_staged and is_internal) and not is_pandas_index

    def _get_batch_size(self) -> int:
        row_bytes = 1 + self.uncompressed_bytes // max(self.metadata.num_rows, 1)
        max_rows = arrow.get_batch_size(len(self.headers))
        return int(max(1, min(max_rows, MAX_BATCH_BYTES // row_bytes)))

    def iter_tasks(self) -> Iterator[ReadTask]:
        names = [*self.headers, ROW_NUMBER_COLUMN] if self.is_staged else self.headers
        expanded_bytes, first_row = 0, self.first_row
        with (
            translate_decode_errors("Parquet file"),
            self._open_file(self._list_dictionaries(self.groups)) as file,
        ):
            for batch in file.iter_batches(
                self._get_batch_size(), columns=names, use_threads=False
            ):
                long_bytes = sum(map(_measure_long_values, batch.columns))
                self._check_uncompressed_size(expanded_bytes := expanded_bytes + long_bytes)
                step = 1 + len(batch) // (1 + long_bytes // MAX_BATCH_BYTES)
                for start in range(0, len(batch), step):
                    yield partial(self._read_batch, batch.slice(start, step), first_row + start)
                first_row += len(batch)

    def exclude_rows(self, row_numbers: arrays.Integers) -> None:
        self.excluded_rows = row_numbers

    def _list_dictionaries(self, groups: Sequence[pq.RowGroupMetaData]) -> list[str]:
        """List the dictionary-encoded text columns, whose decoded size the footer omits."""
        chunks = (group.column(i) for group in groups for i in range(group.num_columns))
        encoded = {
            chunk.path_in_schema
            for chunk in chunks
            if chunk.physical_type == "BYTE_ARRAY"
            and chunk.has_dictionary_page
            and chunk.total_compressed_size + chunk.dictionary_page_offset - chunk.data_page_offset
            < chunk.num_values
        }
        return [name for name in self.headers if name in encoded]

    def _read_batch(self, record_batch: pa.RecordBatch, first_row: int) -> RowBatch:
        batch = self._build_batch(record_batch)
        if self.excluded_rows is None:
            return batch
        offsets = batch.get_row_numbers(0)
        base = self.first_row if self.is_staged else first_row
        keep = ~np.isin(base + offsets, self.excluded_rows)
        columns = [arrays.filter_rows(column, keep) for column in batch.columns]
        return RowBatch(columns, batch.span, offsets[keep])

    def _build_batch(self, batch: pa.RecordBatch) -> RowBatch:
        with translate_decode_errors("Parquet file"):
            batch.validate(full=True)
            types = self.logical_types
            columns = [batch[n].view(types[n]) if n in types else batch[n] for n in self.headers]
            if self.is_staged:  # with a span of 0, offsets are relative to the file's first row
                row_numbers = arrays.to_numpy(batch[ROW_NUMBER_COLUMN].cast(pa.int64()))
                return RowBatch(columns, 0, row_numbers - 1)
        return RowBatch(columns, batch.num_rows)

    def count_rows_in_place(self, columns: dict[str, str], options: ReadOptions) -> int | None:
        """Return the row count if the footer proves that conversion would change nothing."""
        null_values, has_same_names = options.null_values, self.schema.names == list(columns)
        if not has_same_names or get_typed_nulls(null_values) or has_row_index_column(columns):
            return None
        for index, (field, column_type) in enumerate(
            zip(self.schema, columns.values(), strict=True)
        ):
            arrow_type = pa.string() if field.type == pa.large_string() else field.type
            if arrow_type != to_arrow_type(column_type) or field.name in self.logical_types:
                return None
            if column_type in ("text", "date", "timestamp", "timestamptz"):
                chunks = (group.column(index) for group in self.groups)
                if not all(
                    _is_chunk_canonical(chunk, column_type, null_values) for chunk in chunks
                ):
                    return None
        if self.may_have_totals and options.totals != "keep":
            with translate_decode_errors("Parquet file"):
                if options.totals == "skip" or self._has_total_label():
                    return None
        return int(self.metadata.num_rows)

    def _has_total_label(self) -> bool:
        """Return whether the first or last row has a label, or, in a small file, any row."""
        indices = [index for index, group in enumerate(self.groups) if group.num_rows]
        if not indices or not self.headers:
            return False
        is_small = self.metadata.num_rows <= MAX_FULL_SEARCH_ROWS
        searched = indices if is_small else indices[-1:]
        # The first column counts whatever its type, since a blank there may stand for a label.
        names = [n for i, n in enumerate(self.headers) if not i or self.types[i] == "text"]
        groups = [self.groups[index] for index in (indices[0], *searched)]
        with self._open_file(self._list_dictionaries(groups)) as file:
            first = next(file.iter_batches(EDGE_ROWS, indices[:1], names, use_threads=False))
            for last in file.iter_batches(self._get_batch_size(), searched, names):
                if is_small and any(map(_contains_label, last.columns)):
                    return True
        for row, *neighbors in (_to_rows(first), _to_rows(last[-EDGE_ROWS:])[::-1]):
            if totals.has_edge_label(row, neighbors) or _contains_label(arrays.from_strings(row)):
                return True
        return False


def _contains_label(column: pa.Array) -> bool:
    values = column.dictionary if pa.types.is_dictionary(column.type) else column
    if to_column_type(values.type) != "text":
        return False
    # Most columns are ruled out here, without importing `pyarrow.compute`.
    content = bytes(values.buffers()[-1] or b"").lower()
    has_needle = any(needle in content for needle in totals.NEEDLES)
    return has_needle and len(totals.find_labeled_rows(as_text(values))) > 0


def _to_rows(batch: pa.RecordBatch) -> list[tuple[str, ...]]:
    """Return the rows as text, with "0" in place of each value of another type."""
    columns = [
        [cell or "" for cell in column.to_pylist()]
        if to_column_type(column.type) == "text"
        else ["0" if is_valid else "" for is_valid in arrays.get_validity_mask(column)]
        for column in batch.columns
    ]
    return list(zip(*columns, strict=True))


def _measure_long_values(column: pa.Array) -> int:
    """Return the decoded size in bytes of a dictionary column with long values, otherwise 0."""
    if not pa.types.is_dictionary(column.type) or to_column_type(column.type) != "text":
        return 0
    sizes = pc.binary_length(column.dictionary)
    if (pc.max(sizes).as_py() or 0) < arrow.LONG_VALUE_BYTES:
        return 0
    return pc.sum(sizes.take(column.indices)).as_py() or 0


def _is_chunk_canonical(
    chunk: pq.ColumnChunkMetaData, column_type: str, null_values: Sequence[str]
) -> bool:
    """Return whether the statistics rule out blank text and out-of-range dates."""
    stats = chunk.statistics
    if stats is None or not stats.has_min_max:
        return stats is not None and stats.has_null_count and stats.null_count == chunk.num_values
    minimum, maximum = stats.min_raw, stats.max_raw
    if column_type == "text":
        bounds = (bound.decode(errors="replace") for bound in (minimum, maximum))
        return excludes_blanks(next(bounds), next(bounds), null_values)
    scale = DAY if column_type == "date" else 1
    return bool(minimum * scale >= MIN_TIME and maximum * scale <= MAX_TIME)
