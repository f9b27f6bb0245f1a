"""Prefilters, which find a check's candidate rows with NumPy and Parquet statistics."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from nightgate.ingest.conversion import arrays
from nightgate.ingest.limits import MB
from nightgate.ingest.readers.arrow import get_batch_size
from nightgate.ingest.staged import Prefilter, StagedLoad

if TYPE_CHECKING:
    from pyarrow.parquet import Statistics

# The row groups that are searched are read again by the query, so they must be a small part.
MAX_SCAN_RATIO = 1 / 4
type Chunks = Iterator[tuple[int, pa.Array]]
"""The chunks of a column, each with the index of its first row."""


def apply_prefilters(
    staged: StagedLoad, prefilters: Sequence[Prefilter], max_matches: int
) -> dict[Prefilter, list[int]]:
    """Return each prefilter's matching row indices, if there are at most `max_matches`.

    Parquet statistics omit NaN, so for a file `bounds` are valid only if the column has no NaN.
    """
    data = staged.data
    source = _ParquetSource(data) if isinstance(data, Path) else _ArrowSource(data)
    matches = {}
    for prefilter in prefilters:
        if prefilter.column not in staged.columns or prefilter.column in staged.unconverted:
            continue
        # The query reports a corrupt file.
        with suppress(OSError, pa.ArrowException):
            chunks = source.iter_chunks(prefilter)
            if chunks and (indices := _find_matches(chunks, prefilter, max_matches)) is not None:
                matches[prefilter] = indices
    return matches


def _find_matches(chunks: Chunks, prefilter: Prefilter, max_matches: int) -> list[int] | None:
    row_indices: list[int] = []
    for start, chunk in chunks:
        bounds = prefilter.bounds
        indices = _find_out_of_range(chunk, *bounds) if bounds else _find_nulls(chunk)
        if len(row_indices) + len(indices) > max_matches:
            return None
        row_indices += (indices + start).tolist()
    return row_indices


def _find_nulls(chunk: pa.Array) -> arrays.Integers:
    if not chunk.null_count:
        return np.empty(0, np.int64)
    return np.flatnonzero(~arrays.get_validity_mask(chunk))


def _find_out_of_range(chunk: pa.Array, minimum: float, maximum: float) -> arrays.Integers:
    values = arrays.to_numpy(chunk, np.float64)
    if minimum <= values.min(initial=minimum) and values.max(initial=maximum) <= maximum:
        return np.empty(0, np.int64)
    is_in_range = (minimum <= values) & (values <= maximum)
    return np.flatnonzero(~is_in_range & arrays.get_validity_mask(chunk))


class _ArrowSource:
    def __init__(self, table: pa.Table) -> None:
        self.table = table

    def iter_chunks(self, prefilter: Prefilter) -> Chunks:
        chunks = self.table[prefilter.column].chunks
        return zip(accumulate(map(len, chunks), initial=0), chunks, strict=False)


class _ParquetSource:
    def __init__(self, path: Path) -> None:
        from pyarrow.parquet import read_metadata

        with pa.OSFile(bytes(path)) as file:
            self.path, self.metadata = path, read_metadata(file)
        self.columns = self.metadata.schema.names
        self.groups = list(map(self.metadata.row_group, range(self.metadata.num_row_groups)))
        self.starts = list(accumulate((group.num_rows for group in self.groups), initial=0))

    def iter_chunks(self, prefilter: Prefilter) -> Chunks | None:
        """Return the chunks of the row groups that can match, or None above `MAX_SCAN_RATIO`."""
        column_index = self.columns.index(prefilter.column)
        stats = enumerate(group.column(column_index).statistics for group in self.groups)
        candidates = [index for index, item in stats if not _excludes_matches(item, prefilter)]
        if sum(self.groups[i].num_rows for i in candidates) > self.starts[-1] * MAX_SCAN_RATIO:
            return None
        return self._read_chunks(prefilter.column, candidates)

    def _read_chunks(self, column: str, groups: Sequence[int]) -> Chunks:
        from pyarrow.parquet import ParquetFile

        if not groups:
            return
        with pa.OSFile(bytes(self.path)) as source:
            file = ParquetFile(source, metadata=self.metadata, buffer_size=MB)
            for index in groups:
                start, size = self.starts[index], get_batch_size(1)
                for batch in file.iter_batches(size, [index], [column], use_threads=False):
                    yield start, batch.column(0)
                    start += len(batch)


def _excludes_matches(stats: "Statistics | None", prefilter: Prefilter) -> bool:
    if stats is None:
        return False
    if not prefilter.bounds:
        return bool(stats.has_null_count and not stats.null_count)
    minimum, maximum = prefilter.bounds
    return bool(stats.has_min_max and minimum <= stats.min_raw and stats.max_raw <= maximum)
