"""Finding which columns of a table the warehouse's views read, from DuckDB's query plans."""

import re
from collections.abc import Collection, Sequence
from graphlib import TopologicalSorter

import duckdb

from nightgate.core.schema import INTERNAL_COLUMN_PREFIX, to_sql_type
from nightgate.core.sql import NO_EXTENSIONS, literal, parenthesize_sql, quote_identifier
from nightgate.warehouse.tables.definitions import Table, View

MARKER = f"{INTERNAL_COLUMN_PREFIX}column_"
SOURCE = f"{INTERNAL_COLUMN_PREFIX}source"
# For each view that binds: its output columns, and the table's columns that it reads.
Usage = dict[str, tuple[list[tuple[str, str]], set[str]]]


def find_unread_columns(
    table: Table, candidates: Collection[str], tables: Sequence[Table], views: Sequence[View]
) -> tuple[set[str], set[str]]:
    """Return the `candidates` in `table` that no view reads, and those that can also be dropped.

    An unread column cannot be dropped if a view depends on its existence or its position, as
    `* EXCLUDE (column)` does.
    """
    # The optimizer would otherwise replace scans of the empty source table with empty results.
    config = {"threads": 1, "disabled_optimizers": "statistics_propagation"}
    with duckdb.connect(config=NO_EXTENSIONS | config) as database:
        database.execute(f"SET enable_external_access = false; CREATE TABLE {SOURCE} (v VARCHAR)")
        for other in tables:
            _create_marker_views(database, other, "", ())

        def get_usage(dropped: Collection[str]) -> Usage:
            _create_marker_views(database, table, MARKER, dropped)
            return _get_usage(database, list(table.columns), views)

        usage = get_usage(())
        unread = set(candidates).difference(*(columns for _, columns in usage.values()))
        droppable: set[str] = set()
        for column in sorted(unread):
            is_last = len(droppable) + 1 == len(table.columns)
            if not is_last and get_usage(droppable | {column}) == usage:
                droppable.add(column)
    return unread, droppable


def _create_marker_views(
    database: duckdb.DuckDBPyConnection, table: Table, prefix: str, dropped: Collection[str]
) -> None:
    """Create views of `table`'s columns, each of which contains a constant to identify it."""
    columns = ", ".join(
        f"CAST(v || '{prefix}{index}' AS {to_sql_type(column_type)}) AS {quote_identifier(name)}"
        for index, (name, column_type) in enumerate(table.columns.items())
        if name not in dropped
    )
    for name in map(quote_identifier, table.view_names):
        database.execute(f"CREATE OR REPLACE VIEW {name} AS SELECT {columns} FROM {SOURCE}")


def _get_usage(
    database: duckdb.DuckDBPyConnection, columns: list[str], views: Sequence[View]
) -> Usage:
    queries, usage = {view.name: view.sql for view in views}, {}
    order = TopologicalSorter({view.name: view.needs for view in views}).static_order()
    for name in filter(queries.__contains__, order):
        query = f"FROM {quote_identifier(name)}"
        try:
            database.execute(f"DROP VIEW IF EXISTS {quote_identifier(name)}")
            database.execute(
                f"CREATE VIEW {quote_identifier(name)} AS FROM {parenthesize_sql(queries[name])}"
            )
        except duckdb.Error:
            continue
        schema = [row[:2] for row in database.execute(f"DESCRIBE {query}").fetchall()]
        serialize = f"SELECT json_serialize_plan({literal(query)}, optimize := true)"
        [(plan,)] = database.execute(serialize).fetchall()
        if plan.startswith('{"error":false'):
            read = {columns[int(index)] for index in re.findall(rf"{MARKER}(\d+)", plan)}
        else:
            read = set(columns)
        usage[name] = schema, read
    return usage
