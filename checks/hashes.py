"""Fast detection of a few duplicates in a large array of hashes."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from nightgate.ingest.conversion import arrays

SLOTS_PER_HASH = 64
MAX_SLOT_BITS = 27
MAX_DUPLICATE_RATIO = 1 / 16


class DuplicateHashes(NamedTuple):
    hashes: pa.Table
    row_indices: arrays.Integers
    """The 0-based index of every occurrence."""


def find_duplicate_hashes(hashes: pa.ChunkedArray) -> DuplicateHashes | None:
    """Return the duplicates in `hashes` and their row indices. Nulls are skipped.

    Return None above `MAX_DUPLICATE_RATIO`; the caller then groups all rows.
    """
    duplicate_halves = _find_duplicate_halves(hashes)
    if len(duplicate_halves) > len(hashes) * MAX_DUPLICATE_RATIO:
        return None
    # A sparse bitmap of the halves has few false positives, which are then compared in full.
    slot_bits = min((len(duplicate_halves) * SLOTS_PER_HASH).bit_length(), MAX_SLOT_BITS)
    slot_mask = np.uint64(2**slot_bits - 1)
    bitmap = np.zeros(slot_mask + 1, bool)
    bitmap[duplicate_halves & slot_mask] = True
    values, row_indices, start = [np.empty(0, np.uint64)], [np.empty(0, np.int64)], 0
    for chunk in hashes.chunks:
        chunk_hashes = arrays.to_numpy(chunk, np.uint64)
        is_candidate = bitmap.take((chunk_hashes & slot_mask).view(np.int64))
        indices = np.flatnonzero(is_candidate & arrays.get_validity_mask(chunk))
        values.append(chunk_hashes[indices])
        row_indices.append(indices + start)
        start += len(chunk)
    candidates = np.concatenate(values)
    distinct, inverse, counts = np.unique(candidates, return_inverse=True, return_counts=True)
    table = pa.Table.from_arrays([arrays.from_numpy(distinct[counts > 1], pa.uint64())], ["hash"])
    return DuplicateHashes(table, np.concatenate(row_indices)[counts[inverse] > 1])


def _find_duplicate_halves(hashes: pa.ChunkedArray) -> NDArray[np.uint32]:
    """Return the duplicate low 32 bits, which sort in under half the time of 64-bit hashes."""
    halves, end = np.empty(len(hashes) - hashes.null_count, np.uint32), 0
    for chunk in hashes.chunks:
        values = arrays.to_numpy(chunk, np.uint64)
        non_null = values[arrays.get_validity_mask(chunk)] if chunk.null_count else values
        halves[end : end + len(non_null)] = non_null
        end += len(non_null)
    halves.sort()
    return halves[np.flatnonzero(halves[1:] == halves[:-1])]
