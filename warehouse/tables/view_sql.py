"""The SQL with which a catalog view reads the files that the visible manifest names."""

import re
from collections.abc import Mapping
from pathlib import Path

from nightgate.core.schema import SQL_TYPES
from nightgate.core.sql import escape_glob, literal, quote_identifier
from nightgate.warehouse.paths import StorePaths
from nightgate.warehouse.tables import manifests
from nightgate.warehouse.tables.definitions import ViewSource

# DuckDB would estimate from the placeholder file, and build a hash table of all data rows.
ESTIMATED_ROW_COUNT = 1_000_000
MAX_PRUNED_FILE_COUNT = 50
"""DuckDB skips unlisted files only for a list of up to this length."""


def build_view_select(paths: StorePaths, source: ViewSource, file_count: int) -> str:
    """Return the SELECT of view `source.name`. `file_count` affects only its speed."""
    table = source.table
    directory = paths.get_data_directory(table.name)
    prefix = literal(f"{paths.home}/")
    is_own = f"FILTER (table_name = {literal(table.name)} AND signature IS NULL)"
    files = f"list({prefix} || path) {is_own}"
    if source.newest_only:
        files = f"arg_max({prefix} || path, key, 1) {is_own}"
    manifest = _build_manifest_select(paths, source, f"coalesce({files}, [])")
    message = literal(
        f"A data file of {source.name} is missing. Repeat the query. If it fails again, run "
        "`nightgate verify --repair`."
    )
    # This listing follows that of the scan, so a deleted file is never left out silently.
    present = f"(SELECT list(file) FROM glob({_build_glob(directory)}))"
    verified = f"CASE WHEN list_has_all({present}, files) THEN files ELSE error({message}) END"
    columns = ", ".join(
        f"CAST(column{index} AS {_get_sql_type(column_type)}) AS {quote_identifier(name)}"
        for index, (name, column_type) in enumerate(table.columns.items())
    )
    # Positional names, because DuckDB confuses a data column `filename` with the virtual one.
    scan = _build_scan(directory, {f"column{i}": c for i, c in enumerate(table.columns.items())})
    listed = f"(SELECT unnest({verified}) FROM ({manifest}) AS manifest(files)) AS listed(file)"
    # If no file can be skipped, a join on an integer is cheaper for each row.
    key = "hash({})" if file_count > MAX_PRUNED_FILE_COUNT and not source.newest_only else "{}"
    is_listed = f"{key.format('filename')} IN (SELECT {key.format('file')} FROM {listed})"
    return f"SELECT {columns} FROM {scan} WHERE {is_listed}"


def _build_manifest_select(paths: StorePaths, source: ViewSource, value: str) -> str:
    """Return a SELECT of the aggregate `value` over the visible manifest.

    It fails if that manifest has an error or another signature for the view.
    """
    directory = paths.manifests_directory
    scan = _build_scan(directory, {column[0]: column for column in manifests.COLUMNS.items()})
    message = literal(
        f"{source.name} was changed or dropped after this process opened warehouse.duckdb. Close "
        "all connections to it, including pooled ones, and reconnect. If the error persists, run "
        "`nightgate status`."
    )
    is_own = f"FILTER (table_name = {literal(source.name)} AND signature IS NOT NULL)"
    return (
        f"SELECT CASE WHEN max(error) {is_own} != '' THEN error(max(error) {is_own}) "
        f"WHEN max(signature) {is_own} = '{source.compute_signature()}' THEN {value} "
        f"ELSE error({message}) END FROM {scan} "
        f"WHERE filename IN ({manifests.build_visible_path_select(directory)})"
    )


def _build_scan(directory: Path, columns: Mapping[str, tuple[str, str]]) -> str:
    """Return a scan of `directory`. `columns` maps each alias to its stored name and type.

    Unlike `union_by_name`, `schema` opens no file in advance. DuckDB skips the files that a filter
    excludes only if the virtual column is named `filename`.
    """
    schema = ", ".join(
        f"{literal(name)}: {{name: {literal(alias)}, type: {literal(_get_scan_type(column_type))}, "
        "default_value: NULL}"
        for alias, (name, column_type) in columns.items()
    )
    # Without can_have_nan, DuckDB prunes row groups by statistics that exclude NaN.
    return (
        f"read_parquet({_build_glob(directory)}, schema = MAP {{{schema}}}, filename = true, "
        "hive_partitioning = false, can_have_nan = true, "
        f"explicit_cardinality = {ESTIMATED_ROW_COUNT})"
    )


def _get_sql_type(column_type: str) -> str:
    # Unlike `to_sql_type`, this preserves the case of a STRUCT's field names.
    return SQL_TYPES.get(column_type, column_type)


def _get_scan_type(column_type: str) -> str:
    """Return the SQL type for `schema`, which does not resolve type aliases such as JSON."""
    return re.sub(r"\bJSON(?=$|[\[,)])", "VARCHAR", _get_sql_type(column_type))


def _build_glob(directory: Path) -> str:
    return literal(f"{escape_glob(directory)}/*.parquet")
