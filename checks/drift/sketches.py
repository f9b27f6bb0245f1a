"""Bottom-k sketches of row hashes, which estimate the overlap of two loads."""

from base64 import b64decode, b64encode

import numpy as np
from numpy.typing import NDArray

SKETCH_SIZE = 128
# A float keeps 24 bits of a hash, however small the lowest hashes of a large load are.
SKETCH_DTYPE = "<f4"


def encode_sketch(sorted_hashes: NDArray[np.uint64]) -> str:
    return b64encode(sorted_hashes[:SKETCH_SIZE].astype(SKETCH_DTYPE).tobytes()).decode()


def count_shared_rows(sketch: str, other: str) -> tuple[int, int]:
    """Return how many rows of `sketch` are also in `other`, and how many could be compared."""
    left, right = (np.frombuffer(b64decode(text), SKETCH_DTYPE) for text in (sketch, other))
    if len(right) == SKETCH_SIZE:
        left = left[left <= right[-1]]
    if not len(right):
        return 0, len(left)
    return int((right.take(right.searchsorted(left), mode="clip") == left).sum()), len(left)
