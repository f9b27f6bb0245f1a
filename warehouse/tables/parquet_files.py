"""Reading and writing small Parquet files, and verifying any."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pyarrow as pa


def build_arrow_table(columns: Mapping[str, str], rows: Sequence[tuple[Any, ...]]) -> "pa.Table":
    import pyarrow as pa

    from nightgate.ingest.conversion.types import to_arrow_type

    arrow_types = [to_arrow_type(type_) for type_ in columns.values()]
    if rows:
        arrays = list(map(pa.array, zip(*rows, strict=True), arrow_types))
    else:
        arrays = [pa.nulls(0, type_) for type_ in arrow_types]
    return pa.Table.from_arrays(arrays, list(columns))


def write_arrow_table(path: Path, table: "pa.Table") -> None:
    import pyarrow.parquet as pq

    pq.write_table(table, path)


def write_rows(path: Path, columns: Mapping[str, str], rows: Sequence[tuple[Any, ...]]) -> None:
    write_arrow_table(path, build_arrow_table(columns, rows))


def read_arrow_table(path: Path | str) -> "pa.Table":
    import pyarrow.parquet as pq

    with pq.ParquetFile(path) as file:
        return file.read(use_threads=False)


def read_rows(path: Path | str) -> list[dict[str, Any]]:
    return list(read_arrow_table(path).to_pylist())


def read_row_count(path: Path) -> int:
    """Return the row count in the footer of the Parquet file `path`."""
    import pyarrow.parquet as pq

    return int(pq.read_metadata(path).num_rows)


def count_rows(path: Path) -> int | None:
    """Decode every row of the Parquet file `path` and return the count, or None if damaged."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            return sum(len(batch) for batch in file.iter_batches())
    except (pa.ArrowException, OSError):
        return None
