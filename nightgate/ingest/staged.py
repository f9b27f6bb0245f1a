"""The result of staging: a load's typed rows, which are checked and then published unchanged."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from nightgate.core.schema import normalize_name

if TYPE_CHECKING:
    import pyarrow as pa

PARQUET_ROW_INDEX = "file_row_number"
"""DuckDB's virtual column with the zero-based row index in a Parquet file."""


def has_row_index_column(columns: Iterable[str]) -> bool:
    return PARQUET_ROW_INDEX in map(normalize_name, columns)


class DecimalMark(NamedTuple):
    """The decimal mark that a load's text was parsed with."""

    mark: str = "."
    is_configured: bool = False
    """True if `decimal_mark` is configured, false if `mark` is the file format's default."""


class Prefilter(NamedTuple):
    """Selects the nulls of `column`, or, with `bounds`, its doubles outside those bounds."""

    column: str
    bounds: tuple[float, float] | None = None


@dataclass(frozen=True)
class StagedLoad:
    """A load's typed rows. `data` has the export's columns, with blanks as NULL, and also:

    - `ROW_NUMBER_COLUMN`, and `FILE_INDEX_COLUMN`, which is an index into `file_names`;
    - `get_raw_column_name(name)` for at least each column in `unconverted`;
    - `LOAD_DATE`, when `data` is a parquet file that staging wrote.
    """

    data: Path | pa.Table
    columns: dict[str, str]
    """The export's columns in order, each with one of the column types."""
    row_count: int
    file_names: tuple[str, ...] = ()
    unconverted: dict[str, str] = field(default_factory=dict)
    """Advice for each column with a failed conversion. The advice quotes no value."""
    in_place: bool = False
    """`data` is the user's own parquet file, which has no internal columns."""
    decimal_mark: DecimalMark = field(default_factory=DecimalMark)
    is_fragmented: bool = False
    """`data` is a file with row groups so small that each additional query is expensive."""
