"""Migrating a table's published files when its column names or types change."""

from collections.abc import Iterator, Mapping
from datetime import date
from pathlib import Path

import pyarrow as pa

from nightgate.core.errors import CannotRun, ExportReadError
from nightgate.core.schema import Column, ReadOptions, is_numeric_type, normalize_name
from nightgate.ingest.conversion import arrays
from nightgate.ingest.conversion.numbers import AMBIGUOUS_NUMBER_PATTERN
from nightgate.ingest.conversion.types import find_common_type, to_arrow_type
from nightgate.ingest.staged import StagedLoad
from nightgate.ingest.staging import stage_files

LEADING_ZERO = r"\s*[+-]?0\d.*"


class SchemaEvolutionError(CannotRun):
    """A published load cannot be converted to the declared columns without changing a value."""


def resolve_column_aliases(names: Mapping[str, str], options: ReadOptions) -> dict[str, str]:
    """Return `names` with each alias replaced by its column's name in `options`."""
    declared = options.alias_map
    return {declared.get(normalize_name(name), name): type_ for name, type_ in names.items()}


def merge_columns(
    published: Mapping[str, str], staged: StagedLoad, options: ReadOptions
) -> dict[str, str]:
    """Return the table's columns after `staged` is added. Undeclared types only widen."""
    columns = resolve_column_aliases(published, options)
    for name, type_ in staged.columns.items():
        # A value that only text could hold fails the load; it does not widen the column to text.
        common_type = find_common_type([columns.get(name), type_]) or type_
        columns[name] = columns.get(name, type_) if common_type == "text" else common_type
    return columns | {name: column.type for name, column in options.columns.items()}


def is_all_blank(files: Mapping[str, str], column: str) -> bool:
    return not any(
        len(values) > values.null_count
        for f in files.values()
        for values in _read_column(f, column)
    )


def _read_column(file: str | Path, column: str) -> Iterator[pa.Array]:
    import pyarrow.parquet as pq

    with pq.ParquetFile(file) as source:
        if column in source.schema_arrow.names:
            yield from (batch[0] for batch in source.iter_batches(columns=[column]))


def _count_nulls(file: str | Path, column: str) -> int:
    return sum(values.null_count for values in _read_column(file, column))


def add_column_types(options: ReadOptions, columns: Mapping[str, str]) -> ReadOptions:
    """Return `options` with a type declared for each of `columns` that has no declaration."""
    undeclared = {name: Column(type=type_) for name, type_ in columns.items()}
    return options.model_copy(update={"columns": undeclared | options.columns})


def convert_files(
    files: Mapping[str, str], options: ReadOptions, timezone: str, temp_directory: Path
) -> dict[str, str]:
    """Convert `files` to the columns in `options`, or raise `SchemaEvolutionError`."""
    rewritten = {}
    for key, file in files.items():
        path, load_date = temp_directory / f"retyped_{key}.parquet", date.fromisoformat(key)
        try:
            staged = stage_files([Path(file)], options, timezone=timezone, day=load_date, into=path)
        except ExportReadError as error:
            raise SchemaEvolutionError(
                f"The load of {key} cannot take the new columns: {error}"
            ) from None
        for name, reason in _find_lossy_columns(file, staged, options):
            raise SchemaEvolutionError(
                f"{name} cannot become {staged.columns[name]}: the load of {key} has a value that "
                f"{reason}. Change the declaration, or retract that load."
            )
        rewritten[key] = str(path)
    return rewritten


def _find_lossy_columns(
    file: str, staged: StagedLoad, options: ReadOptions
) -> Iterator[tuple[str, str]]:
    """Yield each column in which the conversion changed a value, with the reason."""
    import pyarrow.parquet as pq

    assert isinstance(staged.data, Path)
    yield from ((name, "does not convert exactly") for name in staged.unconverted)
    for field in pq.read_schema(file):
        [name] = resolve_column_aliases({field.name: ""}, options)
        type_ = staged.columns.get(name)
        if type_ and to_arrow_type(type_) == field.type and options.null_values:
            if _count_nulls(file, field.name) != _count_nulls(staged.data, name):
                yield name, "`null_values` would now turn into a blank"
        elif type_ and is_numeric_type(type_) and field.type == pa.string():
            ambiguous = rf"\s*{AMBIGUOUS_NUMBER_PATTERN}\s*"
            for values in _read_column(file, field.name):
                if arrays.match_regex(values, LEADING_ZERO).any():
                    yield name, "would lose its leading zero"
                if not options.decimal_mark and arrays.match_regex(values, ambiguous).any():
                    yield name, "can be read two ways unless `decimal_mark` is set"
