"""Static analysis that decides when a query's stored result must be recomputed."""

import re
from collections import Counter
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from nightgate.core.schema import normalize_name
from nightgate.warehouse.sql_parsing import MAX_CACHED_QUERIES, list_syntax_nodes

Node = dict[str, Any]
# DuckDB parses these keywords as column references.
CLOCK_KEYWORDS = {
    "current_date",
    "current_time",
    "current_timestamp",
    "localtime",
    "localtimestamp",
}
VOLATILE_FUNCTIONS = CLOCK_KEYWORDS | {
    "current_localtime",
    "current_localtimestamp",
    "gen_random_uuid",
    "get_current_time",
    "get_current_timestamp",
    "now",
    "random",
    "today",
    "transaction_timestamp",
    "uuid",
    "uuidv4",
    "uuidv7",
}
# Allowlists of syntax tree keys: any other clause, such as LIMIT or QUALIFY, may combine dates.
REFERENCE_KEYS = {"type", "alias", "query_location"}
PER_DATE_KEYS = {
    "SELECT_NODE": {
        *("type", "select_list", "from_table", "where_clause", "having"),
        *("group_expressions", "group_sets", "aggregate_handling"),
    },
    "BASE_TABLE": REFERENCE_KEYS | {"schema_name", "table_name"},
    "SUBQUERY": REFERENCE_KEYS | {"subquery"},
    "JOIN": {
        *("type", "query_location", "left", "right", "condition"),
        *("join_type", "ref_type", "using_columns", "delim_flipped"),
    },
    "STAR": {"class", "type", "query_location", "relation_name", "columns"},
}
# Matched in the text, since the serialized tree omits the empty grouping set.
GROUPING_SETS_PATTERN = re.compile(r"\b(rollup|cube|grouping)\b", re.IGNORECASE)
# The sides of each join type whose rows are joined independently of one another.
INDEPENDENT_SIDES = {
    "INNER": ("left", "right"),
    "LEFT": ("left",),
    "SEMI": ("left",),
    "ANTI": ("left",),
}


@lru_cache(MAX_CACHED_QUERIES)
def find_volatile_call(query: str) -> str | None:
    """Return a function or clause in `query` whose result changes although its inputs do not."""
    for node in list_syntax_nodes(query):
        function = node.get("function_name", "").lower()
        # With one argument, age() subtracts from the current date.
        if function in VOLATILE_FUNCTIONS or (
            function == "age" and len(node.get("children", ())) == 1
        ):
            return f"{function}()"
        if (name := ".".join(node.get("column_names", ())).lower()) in CLOCK_KEYWORDS:
            return name
        if "sample" in node:
            return "SAMPLE"
    return None


def find_date_lineage(query: str, date_columns: Mapping[str, str]) -> tuple[str, str] | None:
    """Return (input table, output column) if `query` is provably computed date by date.

    `date_columns` maps normalized table names to their date column. The output rows of each date
    then depend only on that date's rows of the input table, and on the other tables as a whole.
    """
    for table, column in sorted(date_columns.items()):
        if output_column := _trace_query(query, table, column):
            return table, output_column
    return None


@lru_cache(MAX_CACHED_QUERIES)
def _trace_query(query: str, table: str, column: str) -> str | None:
    if GROUPING_SETS_PATTERN.search(query):
        return None
    nodes = list_syntax_nodes(query)
    scan_counts = Counter(normalize_name(node.get("table_name", "")) for node in nodes)
    # A window can span dates, and unnest() can add output columns of unknown names.
    if scan_counts[table] != 1 or any(
        node.get("class") == "WINDOW"
        or node.get("function_name", "").lower() in {"unnest", "unlist"}
        for node in nodes
    ):
        return None
    qualified_names = {
        normalize_name(n["table_name"]) for n in nodes if {"schema_name", "table_name"} <= n.keys()
    }
    root = dict(nodes[0]["statements"][0]["node"])
    # The relations that carry the date, and that nothing else reads, with their date column.
    date_columns: dict[str, str | None] = {table: column}
    for entry in root.pop("cte_map", {}).get("map", ()):
        name, cte = normalize_name(entry["key"]), entry["value"]
        # A name with a schema bypasses a CTE of that name.
        if name == table or name in qualified_names:
            return None
        if scan_counts[name] == 1 and "aliases" not in cte:
            date_columns[name] = _trace_select(cte["query"]["node"], date_columns)
    return _trace_select(root, date_columns)


def _has_only_per_date_keys(node: Node) -> bool:
    return node.keys() <= PER_DATE_KEYS.get(node["type"], set())


def _trace_select(node: Node, date_columns: Mapping[str, str | None]) -> str | None:
    """Return the output column of `node` that is a copy of one of `date_columns`.

    The binder accepts such a column in an aggregation only if it is a grouping key.
    """
    if not _has_only_per_date_keys(node):
        return None
    if not (source := _trace_from(node["from_table"], date_columns)):
        return None
    alias, column = source
    key = normalize_name(column)
    items = node["select_list"]
    names = [normalize_name(_get_output_name(item)) for item in items]
    if stars := [item for item in items if _contains_star(item)]:
        star, is_join = stars[0], node["from_table"]["type"] == "JOIN"
        relation = normalize_name(star.get("relation_name", ""))
        is_plain = star["type"] == "STAR" and _has_only_per_date_keys(star) and not star["columns"]
        is_source = relation == alias if relation else not is_join
        return column if len(stars) == 1 and is_plain and is_source and key not in names else None
    for item, name in zip(items, names, strict=True):
        if name and names.count(name) == 1 and _get_path(item) in ([key], [alias, key]):
            return _get_output_name(item)
    return None


def _trace_from(node: Node, date_columns: Mapping[str, str | None]) -> tuple[str, str] | None:
    """Return the alias and the column by which the FROM clause `node` exposes the date."""
    if not _has_only_per_date_keys(node):
        return None
    alias = normalize_name(node.get("alias", ""))
    if node["type"] == "BASE_TABLE":
        name = normalize_name(node["table_name"])
        return (alias or name, column) if (column := date_columns.get(name)) else None
    if node["type"] == "SUBQUERY":
        output_column = _trace_select(node["subquery"]["node"], date_columns)
        return (alias, output_column) if output_column else None
    if node["ref_type"] in ("REGULAR", "CROSS"):
        using_columns = set(map(normalize_name, node.get("using_columns", ())))
        for side in INDEPENDENT_SIDES.get(node["join_type"], ()):
            if (source := _trace_from(node[side], date_columns)) and normalize_name(
                source[1]
            ) not in using_columns:
                return source
    return None


def _get_path(expression: Node) -> list[str]:
    """Return the name parts of a column reference, ignoring a cast to DATE."""
    if expression.get("cast_type") == {"id": "DATE"}:
        return _get_path(expression["child"])
    return list(map(normalize_name, expression.get("column_names", ())))


def _get_output_name(expression: Node) -> str:
    return str(expression.get("alias") or expression.get("column_names", [""])[-1])


def _contains_star(tree: object) -> bool:
    if isinstance(tree, dict):
        return tree.get("type") == "STAR" or any(map(_contains_star, tree.values()))
    return isinstance(tree, list) and any(map(_contains_star, tree))
