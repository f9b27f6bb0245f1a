"""Conversions between Arrow, NumPy and Python values.

`pa.array`, `pa.scalar` and `Array.to_numpy` import pandas if it is installed, which doubles the
run time of a small check. These functions use the buffers directly.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

from nightgate.ingest.conversion import compute as pc

MAX_UNSAMPLED_ROWS = 2000
CAST_SAMPLE_ROWS = 50

type Mask = NDArray[np.bool_]
type Integers = NDArray[np.int64]
type Transform = Callable[[pa.Array], pa.Array]


def from_strings(values: Sequence[str | None]) -> pa.Array:
    strings = [value or "" for value in values]
    data = "".join(strings).encode()
    sizes = np.fromiter(map(len, strings), np.int32, len(strings))
    if len(data) != sizes.sum():
        sizes = np.fromiter(map(len, map(str.encode, strings)), np.int32, len(strings))
    offsets = np.zeros(len(strings) + 1, np.int32)
    np.cumsum(sizes, out=offsets[1:])
    valid = np.array([value is not None for value in values]) if None in values else None
    buffers = [_build_bitmap(valid), pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.string(), len(strings), buffers)


def from_numpy(values: NDArray[Any], data_type: pa.DataType, valid: Mask | None = None) -> pa.Array:
    data = _build_bitmap(values) if data_type == pa.bool_() else pa.py_buffer(values)
    return pa.Array.from_buffers(data_type, len(values), [_build_bitmap(valid), data])


def to_numpy(array: pa.Array, dtype: DTypeLike = np.int64) -> NDArray[Any]:
    """Return a view of fixed-width values, undefined where `array` is null."""
    if not len(array):
        return np.empty(0, dtype)
    return np.frombuffer(array.buffers()[1], dtype, array.offset + len(array))[array.offset :]


def to_mask(flags: pa.Array) -> Mask:
    """Convert a boolean array to a NumPy mask, with nulls as false."""
    mask = _read_bitmap(flags, 1)
    return mask & get_validity_mask(flags) if flags.null_count else mask


def get_validity_mask(array: pa.Array) -> Mask:
    if array.null_count in (0, len(array)):
        return np.full(len(array), not array.null_count)
    return _read_bitmap(array, 0)


def get_buffers(text: pa.Array) -> tuple[NDArray[np.uint8], NDArray[np.int32]]:
    """Return the data bytes of a string array, and its offsets rebased to start at zero."""
    _, offsets, data = text.buffers()
    if not len(text):
        return np.empty(0, np.uint8), np.zeros(1, np.int32)
    starts = np.frombuffer(offsets, np.int32, len(text) + 1, 4 * text.offset)
    content = np.frombuffer(data or b"", np.uint8)[starts[0] : starts[-1]]
    return content, starts - starts[0] if starts[0] else starts


def match_regex(text: pa.Array, regex: str) -> Mask:
    return to_mask(pc.match_substring_regex(text, f"^(?:{regex})$"))


def filter_rows(array: pa.Array, keep: Mask) -> pa.Array:
    return array if keep.all() else array.filter(from_numpy(keep, pa.bool_()))


def mask_rows(array: pa.Array, keep: Mask) -> pa.Array:
    """Return `array` with nulls where `keep` is false, without copying its data."""
    if keep.all():
        return array
    valid = np.concatenate([np.zeros(array.offset, bool), keep & get_validity_mask(array)])
    buffers = [_build_bitmap(valid), *array.buffers()[1:]]
    return pa.Array.from_buffers(array.type, len(array), buffers, offset=array.offset)


def scatter_rows(values: pa.Array, mask: Mask) -> pa.Array:
    """Place `values` at the rows where `mask` is true, with nulls elsewhere."""
    return values if mask.all() else values.take(from_numpy(np.cumsum(mask) - 1, pa.int64(), mask))


def map_distinct(values: pa.Array, convert: Transform) -> pa.Array:
    """Convert each distinct value once. Nulls are not passed to `convert`."""
    encoded = values.dictionary_encode()
    return convert(encoded.dictionary).take(encoded.indices)


def convert_where(values: pa.Array, mask: Mask, convert: Transform) -> pa.Array:
    """Convert each distinct value where `mask` is true, with nulls elsewhere."""
    return scatter_rows(map_distinct(filter_rows(values, mask), convert), mask)


def try_cast(values: pa.Array, data_type: pa.DataType) -> pa.Array | None:
    try:
        # Arrow formats an error for every invalid value, so fail early on a sample.
        if len(values) > MAX_UNSAMPLED_ROWS:
            values.slice(0, CAST_SAMPLE_ROWS).cast(data_type)
        return values.cast(data_type)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return None


def _build_bitmap(flags: Mask | None) -> pa.Buffer | None:
    return None if flags is None else pa.py_buffer(np.packbits(flags, bitorder="little"))


def _read_bitmap(array: pa.Array, buffer_index: int) -> Mask:
    byte_offset, start = divmod(array.offset, 8)
    bits = np.frombuffer(array.buffers()[buffer_index] or b"", np.uint8)[byte_offset:]
    return np.unpackbits(bits, count=start + len(array), bitorder="little")[start:].view(bool)
