"""Detection of blanks: nulls, empty or whitespace-only strings, and `null_values`."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from nightgate.ingest.conversion import arrays
from nightgate.ingest.conversion import compute as pc
from nightgate.ingest.conversion.arrays import Mask

ASCII_SPACE = 32


def get_blank_mask(text: pa.Array, null_values: Sequence[str] = ()) -> Mask:
    data, offsets = arrays.get_buffers(text)
    mask: Mask = offsets[1:] == offsets[:-1]
    if text.null_count:
        mask |= ~arrays.get_validity_mask(text)
    # Every whitespace character offsets with a byte that, as int8, is at most ASCII_SPACE.
    signed = data.view(np.int8)
    may_have_space = len(data) and signed.min() <= ASCII_SPACE
    if may_have_space and signed.take(offsets[:-1], mode="clip").min() <= ASCII_SPACE:
        mask |= arrays.to_mask(pc.utf8_is_space(text))
    if null_values:
        mask |= arrays.to_mask(pc.is_in(text, value_set=arrays.from_strings(null_values)))
    return mask


def excludes_blanks(minimum: str, maximum: str, null_values: Sequence[str]) -> bool:
    """Return whether these bounds on a column's text prove that it has no blank."""
    is_listed = any(minimum <= value <= maximum for value in null_values)
    return minimum >= "!" and maximum < "\x80" and not is_listed
