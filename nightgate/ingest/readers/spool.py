"""Buffers parsed batches until a file's columns and types are known."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from threading import Lock
from typing import IO

import pyarrow as pa

from nightgate.ingest.limits import MB

MEMORY_LIMIT_BYTES = 128 * MB


class Spool:
    """Keeps batches in memory up to a limit, and the remainder in a temporary file."""

    def __init__(self, directory: Path, cleanup: ExitStack) -> None:
        self.directory, self.cleanup = directory, cleanup
        self.total_bytes, self.lock = 0, Lock()
        self.file: IO[bytes] | None = None

    def put(self, batch: pa.RecordBatch) -> Callable[[], pa.RecordBatch]:
        """Store `batch`, and return a thread-safe function that retrieves it."""
        self.total_bytes += batch.get_total_buffer_size()
        if self.total_bytes <= MEMORY_LIMIT_BYTES:
            return lambda: batch
        if self.file is None:
            from tempfile import TemporaryFile

            self.directory.mkdir(parents=True, exist_ok=True)
            self.file = self.cleanup.enter_context(TemporaryFile(dir=self.directory))  # noqa: SIM115
        file, schema = self.file, batch.schema
        start, size = file.seek(0, 2), file.write(batch.serialize())

        def read_batch() -> pa.RecordBatch:
            with self.lock:
                file.seek(start)
                return pa.ipc.read_record_batch(pa.py_buffer(file.read(size)), schema)

        return read_batch
