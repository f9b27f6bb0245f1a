"""Detection of ordering comparisons in SQL, which are wrong for numeric text: '100' < '20'."""

import re
from collections.abc import Iterator, Mapping, Set
from typing import Any

from nightgate.core.schema import is_reserved, normalize_name
from nightgate.warehouse.sql_parsing import list_syntax_nodes

Node = dict[str, Any]
ORDERING = re.compile(r"COMPARE_(LESS|GREATER)THAN(OREQUALTO)?")
NUMBER = re.compile(r"[-+]?\d*\.?\d+")
TYPE_PRESERVING = re.compile(
    r"(arg_?)?(min|max)(_by)?|(first|last|any|nth)(_value)?|greatest|least|lag|lead|median|mode"
    r"|nullif|row|[lr]?trim|(regexp_)?replace|lower|upper"
)
ALIAS_KEYS = ("column_name_alias", "aliases")
# DuckDB's parser parses these as column references.
CLOCKS = {"current_date", "current_time", "current_timestamp", "localtime", "localtimestamp"}


def find_ordered_columns(query: str) -> list[list[str]]:
    """Return the columns of each ordering comparison that depends only on their types."""
    nodes = list_syntax_nodes(query)
    aliased = {normalize_name(n["alias"]): n for n in nodes if n.get("alias") and "class" in n}
    aliases = (name for node in nodes for key in ALIAS_KEYS for name in node.get(key, ()))
    excluded = CLOCKS.union(map(normalize_name, aliases))
    comparisons = []
    for pair in (pair for node in nodes for pair in _list_operand_pairs(node)):
        sides = [sorted(set(_iter_source_columns(side, aliased, excluded))) for side in pair]
        if any(sides) and all(s or _is_quoted_number(n) for s, n in zip(sides, pair, strict=True)):
            comparisons.append(list(dict.fromkeys(sides[0] + sides[1])))
    return comparisons


def _list_operand_pairs(node: Node) -> list[tuple[Node, Node]]:
    if node.get("class") == "BETWEEN":
        return [(node["input"], node["lower"]), (node["input"], node["upper"])]
    if node.get("class") == "COMPARISON" and ORDERING.fullmatch(node["type"]):
        return [(node["left"], node["right"])]
    if node.get("class") == "SUBQUERY" and ORDERING.fullmatch(node.get("comparison_type", "")):
        return [(node["child"], node)]
    if node.get("function_name") in ("greatest", "least"):
        return [(node["children"][0], other) for other in node.get("children", [])[1:]]
    return []


def _iter_source_columns(
    node: Node, aliased: Mapping[str, Node], excluded: Set[str]
) -> Iterator[str]:
    """Yield the columns that determine the type of `node`."""
    stack, visited = [node], set()
    while stack:
        node = stack.pop()
        if node.get("type") != "COLUMN_REF":
            stack += _list_source_nodes(node)
            continue
        name = node["column_names"][-1]
        key = normalize_name(name)
        if key in aliased and key not in visited:
            visited.add(key)
            stack.append(aliased[key])
        elif key not in excluded and not is_reserved(name):
            yield name


def _list_source_nodes(node: Node) -> list[Node]:
    if node.get("class") == "CASE":
        return [*(case["then_expr"] for case in node["case_checks"]), node["else_expr"]]
    if node.get("class") == "SUBQUERY":
        return list(node["subquery"]["node"].get("select_list", ()))
    function = node.get("function_name")
    if node.get("type") == "OPERATOR_COALESCE" or TYPE_PRESERVING.fullmatch(function or ""):
        is_variadic = function in (None, "greatest", "least", "row")
        return list(node.get("children", [])[: None if is_variadic else 1])
    return []


def _is_quoted_number(node: Node) -> bool:
    value = node["value"].get("value") if node.get("class") == "CONSTANT" else None
    return isinstance(value, str) and bool(NUMBER.fullmatch(value))
