"""Query the dashboard tables, or a file of failing rows."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from math import isfinite
from typing import Any

from nightgate.cli import terminal
from nightgate.core.errors import UsageError
from nightgate.core.sql import literal

MAX_TABLE_ROWS = 1000


class EmptyStoreError(UsageError):
    """No load has created the warehouse."""


class InvalidQueryError(UsageError):
    """QUERY is not one valid SELECT."""


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("query", metavar="QUERY", help="one SELECT, in DuckDB's SQL")


def run(arguments: Namespace) -> int:
    import duckdb

    from nightgate.config.loader import load_project
    from nightgate.pipeline.maintenance import recover_store

    project = load_project(arguments.project, alerts=False)
    store = recover_store(project)
    if not store.exists:
        raise EmptyStoreError("There are no tables yet. `nightgate run` makes them.")
    try:
        with store.open_warehouse() as warehouse:
            warehouse.execute(f"SET TimeZone = {literal(project.timezone)}")
            statement_types = [
                statement.type for statement in warehouse.extract_statements(arguments.query)
            ]
            if statement_types != [duckdb.StatementType.SELECT]:
                raise InvalidQueryError("Give exactly one SELECT. Only loads change the tables.")
            _print_result(warehouse.sql(arguments.query), arguments.json)
    except duckdb.Error as error:
        raise InvalidQueryError(str(error)) from None
    return 0


def _print_result(result: Any, as_json: bool) -> None:
    names = list(_deduplicate_names(result.columns))
    if as_json:
        while rows := result.fetchmany(10_000):
            for row in rows:
                terminal.print_json(dict(zip(names, map(_convert_to_json, row), strict=True)))
        return
    # Closing a connection with a partly fetched result can deadlock DuckDB.
    rows = result.limit(MAX_TABLE_ROWS + 1).fetchall()
    terminal.print_table(names, rows[:MAX_TABLE_ROWS])
    if len(rows) > MAX_TABLE_ROWS:
        terminal.print_error(
            f"These are the first {MAX_TABLE_ROWS:,} rows. --json prints them all."
        )


def _deduplicate_names(names: list[str]) -> Iterator[str]:
    for index, name in enumerate(names):
        duplicate_count = names[:index].count(name)
        yield f"{name}_{duplicate_count}" if duplicate_count else name


def _convert_to_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _convert_to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_convert_to_json, value))
    return str(value) if isinstance(value, float) and not isfinite(value) else value
