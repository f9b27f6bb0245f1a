"""Reads JSON Lines. Any line may add a key, so all lines are parsed before conversion."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import json as arrow_json

from nightgate.core.errors import ExportReadError
from nightgate.ingest import limits
from nightgate.ingest.conversion import arrays
from nightgate.ingest.conversion.blanks import get_blank_mask
from nightgate.ingest.conversion.types import Number, find_common_type, to_column_type, to_json_text
from nightgate.ingest.parallel import run_in_order
from nightgate.ingest.readers import streams
from nightgate.ingest.readers.base import ExpectedSchema, FileReader, ReadTask, RowBatch
from nightgate.ingest.readers.cells import build_text_column
from nightgate.ingest.readers.spool import Spool
from nightgate.ingest.readers.streams import TOO_LONG, BlockError, TextStream, find_line_start

BLOCK_BYTES = 2 * limits.MB
# Arrow parses ten times as fast as Python, but only flat rows whose types the first rows show.
ARROW_MIN_BYTES = 16_384
ARROW_TYPES = {str: pa.string(), int: pa.int64(), Number: pa.float64(), bool: pa.bool_()}


class ParsedBlock(NamedTuple):
    batch: pa.RecordBatch
    types: list[str | None]
    span: int
    offsets: arrays.Integers | None = None


class JsonLinesReader(FileReader):
    may_have_totals = True

    def __init__(self, name: str, text: TextStream, expected: ExpectedSchema, spool: Spool) -> None:
        self.name, self.text, self.expected, self.spool = name, text, expected, spool
        self.excluded_rows: arrays.Integers = np.empty(0, np.int64)
        self._parse_file()

    def iter_tasks(self) -> Iterator[ReadTask]:
        return iter(self._tasks)

    def exclude_rows(self, row_numbers: arrays.Integers) -> None:
        self.excluded_rows = row_numbers
        self._parse_file()  # a label may have been the only text in a numeric column

    def _parse_file(self) -> None:
        self.preserves_number_text = False
        if self._scan_file():
            self.preserves_number_text = True
            self._scan_file()

    def _scan_file(self) -> bool:
        """Parse and spool all blocks.

        Return whether Arrow parsed doubles in a text column, which loses their source text.
        """
        self._tasks: list[ReadTask] = []
        types: dict[str, str | None] = {}
        double_keys: set[str] = set()
        line_count, blocks = 0, self._iter_blocks()
        if len(self.excluded_rows):
            blocks = _erase_lines(blocks, set(self.excluded_rows.tolist()))
        try:
            for block in run_in_order(partial(self._parse_block, b) for b in blocks):
                for field, column_type in zip(block.batch.schema, block.types, strict=True):
                    types[field.name] = find_common_type([types.get(field.name), column_type])
                    if field.type == pa.float64():
                        double_keys.add(field.name)
                limits.check_columns(len(types))
                get_batch = self.spool.put(block.batch)
                self._tasks.append(partial(self._load_batch, get_batch, block.span, block.offsets))
                line_count += block.span
        except BlockError as error:
            raise error.to_read_error(line_count) from None
        self.headers, self.types = list(types), list(types.values())
        return any(types[k] == "text" and not self.expected.get_column(k) for k in double_keys)

    def _load_batch(
        self, get_batch: Callable[[], pa.RecordBatch], span: int, offsets: arrays.Integers | None
    ) -> RowBatch:
        batch = get_batch()
        columns = dict(zip(batch.schema.names, batch.columns, strict=True))
        nulls = pa.nulls(span if offsets is None else len(offsets))
        return RowBatch([columns.get(key, nulls) for key in self.headers], span, offsets)

    def _iter_blocks(self) -> Iterator[bytes]:
        remainder, max_bytes = b"", limits.MAX_ROW_BYTES
        for chunk in self.text.iter_chunks(BLOCK_BYTES):
            data = remainder + chunk
            if end := find_line_start(data, len(data)):
                # Only the first line of a block can be longer than a chunk.
                if end > max_bytes and not find_line_start(data, max_bytes + 1):
                    raise BlockError(b"", TOO_LONG)
                yield data[:end]
            if len(remainder := data[end:]) > max_bytes:
                raise BlockError(b"", TOO_LONG)
        if remainder:
            yield remainder.removesuffix(b"\r") + b"\n"

    def _parse_block(self, data: bytes) -> ParsedBlock:
        self.text.validate_block(data)
        if len(data) > ARROW_MIN_BYTES and (block := self._parse_with_arrow(data)):
            return block
        lines = data.splitlines()
        objects = _parse_objects(lines)
        keys = list(dict.fromkeys(chain.from_iterable(objects.values())))
        limits.check_columns(len(keys))
        try:
            columns = [
                build_text_column([row.get(key) for row in objects.values()], key, self.expected)
                for key in keys
            ]
            batch = pa.record_batch([text for text, _ in columns], names=keys)
        except (RecursionError, UnicodeError):
            _parse_objects(lines, validate=lambda row: to_json_text(row).encode())
            raise
        offsets = np.fromiter(objects, np.int64, len(objects))
        return ParsedBlock(batch, [column_type for _, column_type in columns], len(lines), offsets)

    def _parse_with_arrow(self, data: bytes) -> ParsedBlock | None:
        """Parse `data` with Arrow. Return None if the result might differ from Python's."""
        sample = _parse_objects(data[: find_line_start(data, ARROW_MIN_BYTES)].splitlines())
        types_by_key: dict[str, set[type]] = {}
        for key, value in chain.from_iterable(row.items() for row in sample.values()):
            types_by_key.setdefault(key, set()).update([] if value is None else [type(value)])
        fields = []
        for key, value_types in types_by_key.items():
            declared = self.expected.get_column(key)
            if Number in value_types or (declared and declared.type == "double"):
                value_types = {Number if t is int else t for t in value_types}
            value_type, *others = value_types or [str]
            if others or value_type not in ARROW_TYPES:
                return None
            if value_type is Number and self._needs_digits(key, data):
                return None
            fields.append((key, ARROW_TYPES[value_type]))
        line_count = _count_object_lines(data)
        if not fields or not line_count:
            return None
        read_options = arrow_json.ReadOptions(use_threads=False, block_size=len(data) + 1)
        schema = pa.schema(fields)
        parse_options = arrow_json.ParseOptions(schema, unexpected_field_behavior="error")
        try:
            table = arrow_json.read_json(pa.BufferReader(data), read_options, parse_options)
            table.validate(full=True)
        except pa.ArrowException:
            return None
        batch = table.combine_chunks().to_batches()[0]
        doubles = (arrays.to_numpy(c, np.float64) for c in batch.columns if c.type == pa.float64())
        if len(batch) != line_count or not all(np.isfinite(column).all() for column in doubles):
            return None
        return ParsedBlock(
            batch, [self._infer_type(column) for column in batch.columns], line_count
        )

    def _needs_digits(self, key: str, data: bytes) -> bool:
        """Return whether parsing the numbers of `key` as doubles could lose information."""
        declared = self.expected.get_column(key)
        if not declared or declared.type == "double":
            return self.preserves_number_text
        if not declared.type.startswith(("integer", "decimal")):
            return True
        block = arrays.from_strings([data.decode()])
        return bool(arrays.match_regex(block, r"(?s).*:\s*-?(?:[\d.]{16}|[\d.]+[eE]).*")[0])

    def _infer_type(self, column: pa.Array) -> str | None:
        is_text = column.type == pa.string()
        is_blank = is_text and get_blank_mask(column, self.expected.options.null_values).all()
        return None if is_blank else to_column_type(column.type)


def _erase_lines(blocks: Iterator[bytes], line_numbers: set[int]) -> Iterator[bytes]:
    """Replace these lines with empty ones, so that all other lines keep their numbers."""
    first_line = 1
    for block in blocks:
        lines = block.splitlines()
        numbered = enumerate(lines, first_line)
        yield b"".join(b"\n" if n in line_numbers else line + b"\n" for n, line in numbered)
        first_line += len(lines)


def _count_object_lines(data: bytes) -> int:
    """Return the line count if every line is enclosed in braces, otherwise 0.

    Arrow does not require one object per line.
    """
    view = np.frombuffer(data, np.uint8)
    ends = np.flatnonzero(view == ord("\n"))
    last = view[ends - 1 - (view[ends - 1] == ord("\r"))]
    is_valid = (last == ord("}")).all() and (view[(ends + 1) % len(view)] == ord("{")).all()
    return len(ends) if is_valid and len(ends) == streams.count_lines(data) else 0


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        raise ExportReadError("has an object with the same key twice")
    return members


_decode_json = json.JSONDecoder(
    object_pairs_hook=_build_object, parse_float=Number, parse_constant=Number
).decode


def _parse_objects(
    lines: list[bytes], validate: Callable[[Any], object] | None = None
) -> dict[int, dict[str, Any]]:
    """Return the object of each nonblank line, by line index."""
    objects = {}
    for index, line in enumerate(lines):
        if not (text := line.decode().strip()):
            continue
        try:
            objects[index] = row = _decode_json(text)
            if type(row) is not dict:
                raise ExportReadError("is not a JSON object. JSON Lines has one on each line")
            if validate:
                validate(row)
        except (ExportReadError, RecursionError, ValueError) as error:
            raise BlockError(b"\n" * index, _describe_error(error)) from None
    return objects


def _describe_error(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        detail = f"{error.msg.removesuffix(' at')} at character {error.colno}"
        return f"is not JSON ({detail}). JSON Lines has one whole object on each line"
    if isinstance(error, RecursionError):
        return f"nests deeper than {limits.MAX_NESTING_DEPTH} levels, which is the limit"
    if isinstance(error, UnicodeError):
        return "has a \\u escape that is only half of a character"
    return str(error) if isinstance(error, ExportReadError) else "has a number with too many digits"
