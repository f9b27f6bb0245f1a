"""Convert in-memory data to Arrow without changing any value."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from nightgate.core.errors import UsageError
from nightgate.ingest.conversion.types import to_json_text

# Arrow converts other mixtures lossily: a datetime after a date is truncated to a date.
SAFE_MIXTURES = ({int, float}, {int, Decimal}, {str}, {bytes}, {bool}, {date}, {"naive"}, {"aware"})
ACCEPTED_TYPES = "a path, an Arrow table, a pandas or polars DataFrame, or a list of dicts"


class UnsupportedDataError(UsageError):
    """The data cannot be converted to an Arrow table."""


def to_arrow(data: Any) -> pa.Table:
    """Return `data` as an Arrow table. Raise UsageError if it cannot be converted."""
    pandas, polars = sys.modules.get("pandas"), sys.modules.get("polars")
    if pandas and isinstance(data, pandas.DataFrame):
        return _from_pandas(data)
    if polars and isinstance(data, polars.DataFrame | polars.LazyFrame):
        return data.lazy().collect().to_arrow()
    if hasattr(data, "__arrow_c_stream__"):
        with suppress(pa.ArrowException):  # A single column has this method too.
            return pa.table(data)
    if isinstance(data, Iterable) and not isinstance(data, Mapping | bytes):
        return _from_records(list(data))
    raise UnsupportedDataError(f"The data is of type {type(data).__name__}. Give {ACCEPTED_TYPES}.")


def _from_records(records: Sequence[Any]) -> pa.Table:
    for row_number, record in enumerate(records, 1):
        if not isinstance(record, Mapping):
            raise UnsupportedDataError(
                f"Row {row_number} is of type {type(record).__name__}. Give {ACCEPTED_TYPES}."
            )
    keys = dict.fromkeys(key for record in records for key in record)
    columns = [_convert_values(key, [record.get(key) for record in records]) for key in keys]
    return pa.Table.from_arrays(columns, [str(key) for key in keys])


def _from_pandas(frame: Any) -> pa.Table:
    """Convert `frame`, with each named index level as a column."""
    levels = [
        (name, frame.index.get_level_values(level))
        for level, name in enumerate(frame.index.names)
        if name is not None and name not in frame.columns
    ]
    columns = [*levels, *frame.items()]
    return pa.Table.from_arrays(
        [_convert_series(*item) for item in columns], [str(name) for name, _ in columns]
    )


def _convert_series(name: object, series: Any) -> pa.Array:
    if series.dtype.kind != "O" or series.dtype.name in ("string", "category"):
        with suppress(pa.ArrowException, TypeError):
            return pa.array(series, from_pandas=True)
    return _convert_values(name, series.tolist())


def _convert_values(name: object, values: list[Any]) -> pa.Array:
    """Convert `values`. Mixed types become text, which the declared type then parses."""
    values = [_to_builtin(value) for value in values]
    value_types = {_get_value_type(value) for value in values if value is not None}
    try:
        if any(value_types <= mixture for mixture in SAFE_MIXTURES):
            with suppress(pa.ArrowException, OverflowError, TypeError):
                return pa.array(values)
        return pa.array(
            [None if value is None else _to_text(value) for value in values], pa.string()
        )
    except UnicodeError:
        raise UnsupportedDataError(
            f"The column {name} has text that is not valid Unicode."
        ) from None
    except RecursionError:
        raise UnsupportedDataError(f"The column {name} has a value that nests too deep.") from None


def _to_builtin(value: Any) -> Any:
    """Return `value` as a built-in type, or None for NA, NaT and NaN."""
    if isinstance(value, np.datetime64):
        value = value.astype("datetime64[us]")
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    is_missing = type(value).__name__ in ("NAType", "NaTType") or (
        isinstance(value, float) and value != value
    )
    return None if is_missing else value


def _get_value_type(value: object) -> object:
    if isinstance(value, datetime):
        return "aware" if value.tzinfo else "naive"
    return type(value)


def _to_text(value: object) -> str:
    if isinstance(value, bool | dict | list | tuple):
        return to_json_text(value)
    return value.decode() if isinstance(value, bytes) else str(value)
