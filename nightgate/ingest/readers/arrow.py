"""Reads an Arrow table that is already in memory."""

from collections.abc import Iterator
from functools import partial

import pyarrow as pa

from nightgate.ingest import limits
from nightgate.ingest.conversion.types import to_column_type
from nightgate.ingest.readers.base import FileReader, ReadTask, RowBatch

MAX_BATCH_ROWS, MAX_BATCH_CELLS = 122_880, 2_000_000
LONG_VALUE_BYTES = 256
"""Values of this size stay dictionary-encoded until conversion, to bound memory usage."""


def get_batch_size(column_count: int) -> int:
    """Return the number of rows per batch for a table of `column_count` columns."""
    return min(MAX_BATCH_ROWS, MAX_BATCH_CELLS // max(column_count, 1))


def set_schema(reader: FileReader, schema: pa.Schema) -> None:
    """Set the `headers` and `types` of `reader` from an Arrow `schema`."""
    limits.check_columns(len(schema))
    reader.headers, reader.types = schema.names, [to_column_type(field.type) for field in schema]


class ArrowTableReader(FileReader):
    def __init__(self, table: pa.Table) -> None:
        self.name, self.table = "the table", table
        set_schema(self, table.schema)

    def iter_tasks(self) -> Iterator[ReadTask]:
        for batch in self.table.to_batches(get_batch_size(len(self.headers))):
            yield partial(RowBatch, batch.columns, batch.num_rows)
