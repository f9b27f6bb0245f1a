"""Detection of untyped columns whose comparison as text can change a check's verdict."""

from collections.abc import Iterator

from nightgate.checks.registry import build_check
from nightgate.checks.sql_ordering import CLOCKS
from nightgate.core.schema import is_reserved, normalize_name
from nightgate.tools.importers.rules import try_parse_bound
from nightgate.tools.importers.target import KEY_CHECK_TYPES, Table
from nightgate.warehouse.sql_parsing import list_syntax_nodes


def list_text_compared_columns(table: Table) -> list[str]:
    """Return the untyped columns of `table` that its checks compare by value."""
    columns = list(table.columns)
    for block in table.checks:
        check = build_check(block)
        if block["type"] in KEY_CHECK_TYPES or any(map(_is_typed_literal, block.get("values", ()))):
            columns += check.get_column_names()
        for query in check.list_sql_queries():
            columns += _find_compared_columns(query)
    untyped_columns = {
        normalize_name(column): column for column in columns if not table.has_type(column)
    }
    return [
        name for key, name in untyped_columns.items() if key not in CLOCKS and not is_reserved(name)
    ]


def _find_compared_columns(query: str) -> Iterator[str]:
    """Yield the columns that `query` deduplicates, or compares with a column or typed literal."""
    for node in list_syntax_nodes(query):
        if node.get("class") == "COMPARISON":
            operands = [node["left"], node["right"]]
        elif node.get("type") in ("COMPARE_IN", "COMPARE_NOT_IN") or node.get("distinct"):
            operands = node.get("children", [])
        else:
            continue
        columns = [item["column_names"][-1] for item in operands if item["class"] == "COLUMN_REF"]
        literals = [item["value"].get("value") for item in operands if item["class"] == "CONSTANT"]
        if len(columns) == len(operands) or any(map(_is_typed_literal, literals)):
            yield from columns


def _is_typed_literal(value: object) -> bool:
    """Return whether `value` is a string that represents a number, a date or a boolean."""
    if not isinstance(value, str):
        return False
    return try_parse_bound(value) is not None or value.lower() in ("true", "false")
