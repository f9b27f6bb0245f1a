"""Resolves the names and types of a load's columns from those of its files."""

from collections.abc import Sequence

from nightgate.core.errors import ExportReadError
from nightgate.core.schema import is_reserved, normalize_name
from nightgate.ingest import limits
from nightgate.ingest.conversion.types import find_common_type
from nightgate.ingest.readers.base import ExpectedSchema, FileReader, translate_read_errors


class ColumnNameError(ExportReadError):
    """A column name is reserved, is duplicated, or is missing from one file of a load."""


def plan_columns(
    readers: Sequence[FileReader], expected: ExpectedSchema
) -> tuple[dict[str, str], list[list[str]]]:
    """Return the load's column types by name, and the resolved column names of each reader.

    Raise `ColumnNameError` for a reserved, duplicated or missing name.
    """
    names_by_key: dict[str, str] = {}
    types: dict[str, str | None] = {}
    reader_names = []
    for reader in readers:
        with translate_read_errors(reader.name):
            names = _resolve_names(reader, expected)
            reader_names.append([names_by_key.setdefault(normalize_name(n), n) for n in names])
            for name, column_type in zip(reader_names[-1], reader.types, strict=True):
                types[name] = find_common_type([types.get(name), column_type])
            limits.check_columns(len(types))
    declared = {name: column.type for name, column in expected.options.columns.items()}
    for reader, names in zip(readers, reader_names, strict=True):
        required = set(declared)
        if not reader.columns_may_vary:
            # If no file has all the columns, one of them may have lost its header.
            has_complete_file = max(map(len, reader_names)) == len(types)
            required.update(expected.known_types if has_complete_file else types)
        if names and (missing := (required & types.keys()) - set(names)):
            cause = f"it lacks `{min(missing)}`, which another part has"
            raise ColumnNameError(f"{reader.name}: {cause}.")
    for name in types:
        types[name] = declared.get(name, types[name] or expected.known_types.get(name))
    return {name: column_type or "text" for name, column_type in types.items()}, reader_names


def _resolve_names(reader: FileReader, expected: ExpectedSchema) -> list[str]:
    headers: dict[str, str] = {}
    names = []
    for position, header in enumerate(reader.headers, 1):
        name = expected.resolve_name(header) or f"column_{position}"
        if is_reserved(name) or "\0" in name:
            cause = f"a column cannot be named {name!r}"
            raise ColumnNameError(f"{cause}. Give it another, with `aliases`")
        if (key := normalize_name(name)) in headers:
            cause = f"has two columns of one name, `{headers[key]}` and `{header}`"
            raise ColumnNameError(f"{reader.header_location} {cause}")
        headers[key] = header
        names.append(name)
    return names
