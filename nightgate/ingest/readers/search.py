"""A vectorized substring search, fast enough to run on every text column of a load."""

from collections.abc import Iterable
from functools import cache

import numpy as np
import pyarrow as pa

from nightgate.ingest.conversion import arrays
from nightgate.ingest.conversion.arrays import Integers

LOWERCASE_BIT = 0x20


def find_candidate_rows(column: pa.Array, needles: Iterable[bytes]) -> Integers:
    """Return a superset of the rows that contain one of `needles`, ignoring ASCII case."""
    data, starts = arrays.get_buffers(column)
    # Most columns lack one of a needle's letters, and memchr proves that in one fast pass.
    has_byte = cache(data.tobytes().__contains__)
    offsets = [np.empty(0, np.int64)]
    for needle in needles:
        letters = zip(needle.lower()[::-1], needle.upper()[::-1], strict=True)
        if len(needle) > len(data) or not all(has_byte(a) or has_byte(b) for a, b in letters):
            continue
        folded, length = data | LOWERCASE_BIT, len(data) - len(needle) + 1
        matches = folded[:length] == needle[0] | LOWERCASE_BIT
        for index, byte in enumerate(needle[1:], 1):
            matches &= folded[index : index + length] == byte | LOWERCASE_BIT
        offsets.append(np.flatnonzero(matches))
    rows = np.sort(starts.searchsorted(np.concatenate(offsets).astype(np.int32), "right") - 1)
    return rows[np.diff(rows, prepend=-1) > 0]


def take_rows(column: pa.Array, indices: Integers) -> pa.Array:
    return column.take(arrays.from_numpy(indices, pa.int64()))
