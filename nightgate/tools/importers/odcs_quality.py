"""Check builders for the `quality` rules of an ODCS contract."""

import re
from decimal import Decimal

from nightgate.config.yaml_writer import quote_if_needed
from nightgate.core.schema import is_numeric_type, normalize_name
from nightgate.core.sql import literal
from nightgate.tools.importers import rules
from nightgate.tools.importers.source import Node, UnsupportedRuleError
from nightgate.tools.importers.target import Block, ImportedProject, Table

OPERATORS = {
    "mustBe": "=",
    "mustNotBe": "<>",
    "mustBeGreaterThan": ">",
    "mustBeGreaterOrEqualTo": ">=",
    "mustBeLessThan": "<",
    "mustBeLessOrEqualTo": "<=",
}
ZERO_LIMITS: tuple[rules.Limits, ...] = ({}, {"=": "0"}, {"<=": "0"})
PLACEHOLDER = re.compile(r"\$?\{(object|table|model|property|column|field)\}")


def add_rule(project: ImportedProject, table: Table, column: str | None, rule: Node) -> None:
    """Add the check for `rule` to `table`, or a warning to `project` if it is unsupported."""
    path = f"{table.name}.{column}" if column else table.name
    with project.skip_unsupported(rule, f"A quality rule of {path}"):
        severity = "warn" if rule["severity"].get_text("").lower() in rules.WARN_SEVERITIES else ""
        labels = {key: text for key in ("name", "description") if (text := rule[key].get_text(""))}
        defaults: Block = {"severity": severity, "tags": rule["tags"].get_texts()}
        table.add_checks([_build_check(table, column, rule) | labels], defaults)


def _build_check(table: Table, column: str | None, rule: Node) -> Block:
    rule_type = rule["type"].get_text("library")
    if rule_type == "sql":
        return _build_sql_rule(table, column, rule)
    if rule_type == "custom":
        engine = rule["engine"].get_text("of another tool")
        raise UnsupportedRuleError(f"it is written for the engine {engine}.")
    if rule_type != "library" or not (rule["rule"] or rule["metric"]):
        raise UnsupportedRuleError("it is only a description.")
    name = (rule["metric"] or rule["rule"]).get_text()
    if name in ("rowCount", "countCheck"):
        _parse_unit(rule, ("rows",))
        return rules.build_aggregate_check(table, "count(*)", _parse_limits(rule))
    if name in ("duplicateCount", "duplicateValues"):
        return _build_duplicate_rule(table, column, rule)
    if column:
        return _build_column_rule(table, column, name, rule)
    raise UnsupportedRuleError(f"`{name}` has no counterpart for a whole table.")


def _build_duplicate_rule(table: Table, column: str | None, rule: Node) -> Block:
    names = [] if column else rule["arguments"]["properties"].get_texts()
    properties = [table.physical_names.get(name, name) for name in names]
    key = [column] if column else properties or list(table.columns)
    if column or properties:
        table.key_columns.update(map(normalize_name, key))
    values = ", ".join(map(quote_if_needed, key))
    if len(key) <= 1:
        duplicate_count = f"count({values}) - count(DISTINCT {values})"
        return _limit_failures(table, rule, {"type": "unique", "columns": key}, duplicate_count)
    # `unique` would skip every row that has a NULL in one of the columns.
    duplicate_count = f"count(*) - count(DISTINCT ({values}))"
    check = {"type": "metric", "name": f"{', '.join(key)} unique", "metric": duplicate_count}
    return _limit_failures(table, rule, check | {"max": "0"}, duplicate_count)


def _build_missing_rule(table: Table, column: str, rule: Node, listed: list[str]) -> Block:
    """Build a check that counts the `listed` values. A blank entry, or no list, counts NULL."""
    value, markers = quote_if_needed(column), [text for text in listed if text.strip()]
    if not markers:
        not_null = {"type": "not_null", "column": column}
        return _limit_failures(table, rule, not_null, _count_where(f"{value} IS NULL"))
    conditions = [f"{value} IS NULL"] if len(markers) < len(listed) else []
    conditions.append(f"{rules.as_text(table, column)} IN ({', '.join(map(literal, markers))})")
    # As text, a numeric column's -999 can be -999.0.
    numbers = [f"{n:f}" for n in map(rules.try_parse_bound, markers) if isinstance(n, Decimal)]
    if numbers and is_numeric_type(table.get_type(column) or ""):
        conditions.append(f"{value} IN ({', '.join(numbers)})")
    missing = " OR ".join(conditions)
    check = rules.build_expression(f"NOT ({missing})")
    return _limit_failures(table, rule, check, _count_where(missing))


def _build_column_rule(table: Table, column: str, name: str, rule: Node) -> Block:
    if name in ("nullCheck", "nullValues"):
        return _build_missing_rule(table, column, rule, [])
    if name == "missingValues":
        listed = [entry.get_text("") for entry in rule["arguments"]["missingValues"]]
        return _build_missing_rule(table, column, rule, listed)
    if name in ("validValues", "invalidValues"):
        return _build_valid_values_rule(table, column, rule)
    if name in ("between", "minCheck", "maxCheck"):
        bounds = {item["property"].get_text(): item["value"] for item in rule["customProperties"]}
        signs = {"min": ">=", "max": "<="}
        if bounds.keys() - signs.keys():
            raise UnsupportedRuleError(f"`{name}` has properties other than `min` and `max`.")
        limits = {signs[key]: f"{bound.get_number():f}" for key, bound in bounds.items()}
        if limits and _parse_limits(rule) not in ZERO_LIMITS:
            raise UnsupportedRuleError(f"`{name}` has both `customProperties` and an operator.")
        return rules.build_range_check(table, column, limits or _parse_limits(rule))
    raise UnsupportedRuleError(f"`{name}` has no counterpart.")


def _build_valid_values_rule(table: Table, column: str, rule: Node) -> Block:
    listed = rule["validValues"] or rule["arguments"]["validValues"]
    pattern = rule["arguments"]["pattern"]
    if pattern and listed:
        raise UnsupportedRuleError("it has both a list and a pattern. Write a check for each.")
    if pattern:
        regex = pattern.get_text()
        invalid = f"NOT regexp_matches({rules.as_text(table, column)}, {literal(regex)})"
        check = rules.build_regex_check(table, column, regex)
    else:
        values = [item.get_text() for item in listed if item]
        invalid = f"{quote_if_needed(column)} NOT IN ({', '.join(map(literal, values))})"
        check = {"type": "accepted_values", "column": column, "values": values}
    return _limit_failures(table, rule, check, _count_where(invalid))


def _count_where(condition: str) -> str:
    return f"count(*) FILTER ({condition})"


def _limit_failures(table: Table, rule: Node, strict: Block, failures: str) -> Block:
    """Return `strict` if `rule` allows no failures, or else a check of the `failures` count."""
    limits = _parse_limits(rule)
    if limits in ZERO_LIMITS:
        rule["unit"].mark_consumed()  # Zero is the same limit in every unit.
        return strict
    if _parse_unit(rule, ("rows", "percent")) == "percent":
        failures = f"100 * ({failures}) / count(*)"
    return rules.build_aggregate_check(table, failures, limits)


def _parse_unit(rule: Node, units: tuple[str, ...]) -> str:
    unit = rule["unit"].get_text("rows")
    if unit.lower() not in units:
        raise UnsupportedRuleError(f"its `unit` is `{unit}`, and must be {' or '.join(units)}.")
    return unit.lower()


def _build_sql_rule(table: Table, column: str | None, rule: Node) -> Block:
    def substitute_name(match: re.Match[str]) -> str:
        name = table.name if match[1] in ("object", "table", "model") else column
        if name is None:
            raise UnsupportedRuleError(f"its query has {match[0]}, and it is under no property.")
        return quote_if_needed(name)

    query = PLACEHOLDER.sub(substitute_name, rule["query"].get_text())
    return rules.build_scalar_check(query, _parse_limits(rule))


def _parse_limits(rule: Node) -> dict[str, str]:
    limits = {sign: f"{rule[key].get_number():f}" for key, sign in OPERATORS.items() if rule[key]}
    if rule["mustBeBetween"]:
        if limits:
            raise UnsupportedRuleError("it has `mustBeBetween` beside another operator.")
        # The standard defines it as mustBeGreaterThan together with mustBeLessThan.
        limits = dict(zip((">", "<"), _parse_interval(rule["mustBeBetween"]), strict=True))
    if rule["mustNotBeBetween"]:
        limits[rules.OUTSIDE] = ",".join(_parse_interval(rule["mustNotBeBetween"]))
    return limits


def _parse_interval(node: Node) -> list[str]:
    match sorted(item.get_number() for item in node):
        case [low, high]:
            return [f"{low:f}", f"{high:f}"]
    raise UnsupportedRuleError(f"`{node.key}` needs two numbers.")
