"""Finding the tables and columns that a query reads, with DuckDB's parser."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Any

import duckdb

from nightgate.core.errors import CannotRun
from nightgate.core.schema import normalize_name
from nightgate.core.sql import literal

ALLOWED_TABLE_FUNCTIONS = {"range", "generate_series", "unnest", "repeat", "json_each", "json_tree"}
COUNT_FUNCTIONS = {"count", "count_star", "count_if", "countif", "approx_count_distinct"}
ALL_COLUMNS = "*"
MAX_CACHED_QUERIES = 1024


class InvalidQueryError(CannotRun):
    """The SQL does not parse, is not exactly one SELECT, or reads something other than tables."""


@dataclass(frozen=True)
class _ParseRequest:
    """A cache key that ignores `database`, which does not affect the result."""

    query: str
    database: duckdb.DuckDBPyConnection | None = field(compare=False)


@cache
def _get_parser_database() -> duckdb.DuckDBPyConnection:
    return duckdb.connect(config={"threads": 1, "enable_external_access": False})


def _walk_tree(tree: Any) -> Iterator[tuple[dict[str, Any], frozenset[str]]]:
    """Yield each node of `tree`, with the names of the CTEs in its scope."""
    stack: list[tuple[Any, frozenset[str]]] = [(tree, frozenset())]
    while stack:
        node, cte_names = stack.pop()
        if isinstance(node, dict):
            for entry in node.get("cte_map", {}).get("map", ()):
                stack.append((entry["value"], cte_names))
                cte_names |= {normalize_name(entry["key"])}
            if node.get("type") == "RECURSIVE_CTE_NODE":
                cte_names |= {normalize_name(node["cte_name"])}
            yield node, cte_names
            stack += [(child, cte_names) for key, child in node.items() if key != "cte_map"]
        elif isinstance(node, list):
            stack += [(child, cte_names) for child in node]


def list_syntax_nodes(query: str) -> list[dict[str, Any]]:
    """Return the nodes of the syntax tree of `query`, or [] if it is not one SELECT."""
    try:
        return [node for node, _ in _walk_tree(_parse_select(query))]
    except InvalidQueryError:
        return []


def find_column_names(query: str) -> set[str]:
    """Return the normalized names of the columns that `query` references, in any table."""
    references = (node for node in list_syntax_nodes(query) if node.get("type") == "COLUMN_REF")
    return {normalize_name(node["column_names"][-1]) for node in references}


def find_value_columns(query: str) -> frozenset[str]:
    """Return the keys of the columns whose values can reach the output of `query`.

    Columns that are only counted, filtered on or tested for NULL are excluded. ALL_COLUMNS stands
    for a star, a positional reference, or a query that does not parse.
    """
    pending, columns = list_syntax_nodes(query)[:1], set()
    if not pending:
        return frozenset({ALL_COLUMNS})
    while pending:
        node = pending.pop()
        if node.get("type") == "COLUMN_REF":
            columns.add(normalize_name(node["column_names"][-1]))
        elif node.get("type") in ("STAR", "POSITIONAL_REFERENCE"):
            columns.add(ALL_COLUMNS)
        elif node.get("type") in ("OPERATOR_IS_NULL", "OPERATOR_IS_NOT_NULL"):
            continue
        elif node.get("function_name", "").lower() not in COUNT_FUNCTIONS:
            for key, value in node.items():
                if key not in ("filter", "where_clause", "when_expr"):
                    children = value if isinstance(value, list) else [value]
                    pending += [child for child in children if isinstance(child, dict)]
    return frozenset(columns)


def find_table_names(
    query: str, database: duckdb.DuckDBPyConnection | None = None
) -> frozenset[str]:
    """Return the tables that `query` reads, as `name` or `schema.name`.

    Raise `InvalidQueryError` unless it is one SELECT over tables. Passing an open `database` saves
    opening one for the parser.
    """
    return _find_table_names(_ParseRequest(query, database))


def _parse_select(query: str, database: duckdb.DuckDBPyConnection | None = None) -> Any:
    options = "skip_null := true, skip_empty := true"
    with (database or _get_parser_database()).cursor() as cursor:
        [(text,)] = cursor.sql(f"SELECT json_serialize_sql({literal(query)}, {options})").fetchall()
    tree = json.loads(text)
    if tree["error"] and tree["error_type"] == "parser":
        raise InvalidQueryError(f"The SQL does not parse: {tree['error_message']}")
    if tree["error"] or len(tree.get("statements", ())) != 1:
        raise InvalidQueryError("The SQL must be exactly one SELECT.")
    return tree


@lru_cache(MAX_CACHED_QUERIES)
def _find_table_names(request: _ParseRequest) -> frozenset[str]:
    names = set()
    for node, cte_names in _walk_tree(_parse_select(request.query, request.database)):
        if node.get("type") == "TABLE_FUNCTION":
            function = node["function"].get("function_name", "")
            if function.lower() not in ALLOWED_TABLE_FUNCTIONS:
                raise InvalidQueryError(f"SQL reads tables by name, and may not call {function}().")
        elif node.get("type") == "BASE_TABLE":
            schema = normalize_name(node.get("schema_name", ""))
            name = normalize_name(node["table_name"])
            if schema or name not in cte_names:
                names.add(name if schema in ("", "main") else f"{schema}.{name}")
    # DuckDB reads a name that has a file extension as a path.
    if files := [name for name in names if "/" in name or "\\" in name]:
        raise InvalidQueryError(f"SQL reads tables by name, and may not read the file {files[0]}.")
    return frozenset(names)
