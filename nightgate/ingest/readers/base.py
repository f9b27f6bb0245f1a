"""The interface that the reader of every file format implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from errno import EINVAL
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from nightgate.core.errors import ExportReadError, Fault
from nightgate.core.schema import Column, ReadOptions, normalize_name
from nightgate.ingest.conversion.arrays import Integers

MAX_CAUSE_CHARACTERS = 200


class CorruptFileError(ExportReadError):
    """A file is truncated, or its bytes are invalid for its format."""


class ExpectedSchema:
    """The read options and the column names that the project expects in an export."""

    def __init__(
        self, options: ReadOptions, known_types: Mapping[str, str], has_private_values: bool = False
    ) -> None:
        self.options, self.known_types = options, known_types
        self.is_private = has_private_values or any(c.private for c in options.columns.values())
        self.names = {normalize_name(name): name for name in known_types}
        for name, column in options.columns.items():
            self.names.update(dict.fromkeys(map(normalize_name, (name, *column.aliases)), name))

    def resolve_name(self, header: str) -> str:
        """Return the project's name for the column `header`, or else `header` stripped."""
        return self.names.get(normalize_name(header)) or header.strip()

    def get_column(self, header: str) -> Column | None:
        """Return the declaration of the column `header`, or None if it is undeclared."""
        return self.options.columns.get(self.resolve_name(header))


class RowBatch(NamedTuple):
    """Consecutive rows of a file, before conversion."""

    columns: list[pa.Array]
    """One array for each of the reader's `headers`."""
    span: int
    """The number of source rows that the batch covers, including omitted ones."""
    offsets: Integers | None = None
    """The zero-based offset of each row in the span, or None if no row is omitted."""

    def get_row_numbers(self, first_row: int) -> Integers:
        """Return each row's number, given that the span starts at number `first_row`."""
        if self.offsets is None:
            return np.arange(first_row, first_row + self.span)
        return first_row + self.offsets


type ReadTask = Callable[[], RowBatch]


class FileReader(ABC):
    """Reads one file. A subclass sets `name`, `headers` and `types`, and defines `iter_tasks`.

    A reader only decodes: staging resolves the column names and converts the values. It raises
    `ExportReadError` for invalid input, and staging adds the file name to the message.
    """

    name: str
    """The file name to show in messages."""
    headers: list[str]
    """The column names as the file has them."""
    types: list[str | None]
    """The column type of each column in the file, or None if it has only nulls."""
    first_row = 1
    """The number of the first data row."""
    header_location = "it"
    """The subject of an error message about the header, such as `line 3`."""
    default_mark = "."
    """The decimal mark to assume if `decimal_mark` is unset."""
    columns_may_vary = True
    """Whether an undeclared column may be absent from some files of a load."""
    is_query_result = False
    """Whether Nightgate serialized typed values as text, so `decimal_mark` does not apply."""
    is_fragmented = False
    """Whether parsing the file's metadata costs more than scanning a column."""
    may_have_totals = False
    """Whether to audit the rows for totals and subtotals."""
    is_grid = False
    """Whether the batches are text, which the audit also searches for footers and headers."""
    row_noun = "line"
    """What `find_line_number` counts, as messages call it."""

    @abstractmethod
    def iter_tasks(self) -> Iterator[ReadTask]:
        """Yield one task for each batch, in file order.

        Tasks run concurrently on any thread. Each call starts again at the first row.
        """

    def count_rows_in_place(self, columns: dict[str, str], options: ReadOptions) -> int | None:
        """Return the row count if DuckDB can query the file as `columns`, otherwise None."""
        return None

    def exclude_rows(self, row_numbers: Integers) -> None:
        """Omit these rows from `iter_tasks` and `types`. Required with `may_have_totals`."""
        raise NotImplementedError

    def find_line_number(self, row_number: int) -> int:
        """Return the line on which the row `row_number` starts."""
        return row_number


class EmptyReader(FileReader):
    """Represents a file with no header and no rows."""

    def __init__(self, name: str) -> None:
        self.name, self.headers, self.types = name, [], []

    def iter_tasks(self) -> Iterator[ReadTask]:
        return iter(())


@contextmanager
def translate_read_errors(file_name: str) -> Iterator[None]:
    """Prefix an `ExportReadError` with `file_name`. Raise `Fault` for an I/O or memory error."""
    try:
        yield
    except ExportReadError as error:
        error.args = (f"{file_name}: {str(error).rstrip('.')}.",)
        raise
    except OSError as error:
        raise Fault(f"Could not read {file_name}: {error.strerror or error}.") from error
    except MemoryError as error:
        raise Fault(f"There was not enough memory to read {file_name}.") from error


@contextmanager
def translate_decode_errors(description: str) -> Iterator[None]:
    """Raise `CorruptFileError` for any error of a decoding library, except I/O and memory errors.

    The cause is not chained, because its full text may contain cell values.
    """
    try:
        yield
    except (ExportReadError, MemoryError):
        raise
    except BaseException as error:
        is_panic = type(error).__name__ == "PanicException"  # of a library written in Rust
        is_io_error = isinstance(error, OSError) and error.errno not in (None, EINVAL)
        if is_io_error or not (is_panic or isinstance(error, Exception)):
            raise
        cause = " ".join(str(error).split())[:MAX_CAUSE_CHARACTERS].encode("ascii", "replace")
        message = f"the {description} is cut short or damaged ({cause.decode()})"
        raise CorruptFileError(message) from None
