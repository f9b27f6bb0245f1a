"""Check builders for the generic tests of dbt, dbt-utils and dbt-expectations."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from nightgate.config.yaml_writer import quote_if_needed
from nightgate.core.sql import literal
from nightgate.tools.importers import rules
from nightgate.tools.importers.rules import build_expression
from nightgate.tools.importers.source import Node, UnsupportedRuleError
from nightgate.tools.importers.target import EXACT_NUMBER, Block, Table

DISTINCT_COUNT = "count(DISTINCT {column})"
DATE_PARTS = (*rules.UNITS, "month", "quarter", "year")


@dataclass(frozen=True)
class DbtTest:
    table: Table
    parent_column: str | None
    """The column under which the test is listed, or None for a table-level test."""
    arguments: Node
    has_thresholds: bool
    """Whether `warn_if` or `error_if` is set, so that the failure count must equal dbt's."""
    resolve_table: Callable[[str], str]
    """Returns the table name for a ref() or source() call."""
    differences: list[str] = field(default_factory=list)
    """The cases in which the imported checks can give a different verdict from dbt's."""

    def __getitem__(self, argument: str) -> Node:
        return self.arguments[argument]

    @property
    def column(self) -> str:
        return self.parent_column or parse_column(self["column_name"])

    @property
    def column_sql(self) -> str:
        return quote_if_needed(self.column)

    @property
    def table_sql(self) -> str:
        return quote_if_needed(self.table.name)

    def get_limits(self, strict: bool) -> dict[str, str]:
        operators = (">", "<") if strict else (">=", "<=")
        nodes = zip(operators, (self["min_value"], self["max_value"]), strict=True)
        return {operator: _unquote_date(node.get_text()) for operator, node in nodes if node}

    def check_aggregate(
        self, template: str, limits: rules.Limits | None = None, nullable: bool = False
    ) -> Block:
        """Build a check of the aggregate `template`, in which `{column}` stands for the column."""
        aggregate = template.format(column=self.column_sql) if "{column}" in template else template
        # dbt selects the rows whose condition is false, so a NULL aggregate passes.
        limits = limits or self.get_limits(self["strictly"].get_flag())
        return rules.build_aggregate_check(self.table, aggregate, limits, allow_null=nullable)

    def parse_string(self, text: str) -> str:
        """Return the value of the SQL literal that dbt builds by putting `text` in quotes."""
        if "\\\\" in text or "\\'" in text:
            self.differences.append(
                f"reads each backslash in `{text}` literally, as DuckDB and PostgreSQL do. "
                "Remove the escaping if it was written for Snowflake, BigQuery or Spark."
            )
        return text.replace("''", "'")


CheckBuilder = Callable[[DbtTest], Block | list[Block]]


def parse_columns(node: Node) -> list[str]:
    return [parse_column(item) for item in node]


def parse_column(node: Node) -> str:
    sql = node.get_text()
    if quoted := re.fullmatch(r'"([^"]+)"|`([^`]+)`|(\w+)', sql.strip()):
        return quoted[quoted.lastindex or 0]
    raise UnsupportedRuleError(f"`{sql}` is SQL, where a column's name is needed.")


def _unquote_date(sql: str) -> str:
    is_date = sql[:1] == sql[-1:] == "'" and rules.try_parse_bound(sql[1:-1]) is not None
    return sql[1:-1] if is_date else sql


def _build_unique(test: DbtTest) -> Block:
    key = test["column_name"].get_text("")
    if test.parent_column or re.fullmatch(r'"[^"]+"|\w*', key):
        return {"type": "unique", "column": test.column}
    rows = f"{test.table_sql} WHERE ({key}) IS NOT NULL"
    query = f"SELECT {key} FROM {rows} GROUP BY 1 HAVING count(*) > 1"
    return {"type": "sql", "name": f"{key} unique", "query": query}


def _build_compound_unique(test: DbtTest, argument: str, ignore_row_if: str = "") -> list[Block]:
    """Build the checks for a compound key, in which dbt treats two NULLs as equal."""
    test["quote_columns"].get_flag()
    columns = parse_columns(test[argument])
    unique: Block = {"type": "unique", "columns": columns}
    if ignore_row_if == "any_value_is_missing" or not columns:
        return [unique]
    null_tests = [f"{quote_if_needed(column)} IS NULL" for column in columns]
    conditions = [f"NOT ({' AND '.join(null_tests)})"] if ignore_row_if else []
    name = f"{', '.join(columns)} unique"
    if test.has_thresholds:
        for column in columns:
            test.table.declare_untyped(column)
        return [rules.build_duplicate_check(test.table, columns, *conditions) | {"name": name}]
    # `unique` covers the keys without a NULL, and can serve as the grain's check.
    condition = " AND ".join([f"({' OR '.join(null_tests)})", *conditions])
    null_check = rules.build_duplicate_check(test.table, columns, condition)
    return [unique, null_check | {"name": f"{name} with blanks"}]


def _build_compound_checks(test: DbtTest) -> list[Block]:
    ignore_row_if = test["ignore_row_if"].get_text("all_values_are_missing")
    if ignore_row_if not in ("all_values_are_missing", "any_value_is_missing"):
        raise UnsupportedRuleError(f"`{ignore_row_if}` is not a valid `ignore_row_if`.")
    return _build_compound_unique(test, "column_list", ignore_row_if)


def _parse_values(test: DbtTest, argument: str, quote_key: str) -> dict[str, str]:
    """Return each value of the list `argument`, mapped to its SQL literal."""
    is_quoted, literals = test[quote_key].get_flag(True), {}
    for text in test[argument].get_texts():
        if is_quoted or re.fullmatch(r"'([^']|'')*'", text):
            value = test.parse_string(text if is_quoted else text[1:-1])
            literals[value] = literal(value)
        elif re.fullmatch(r"-?[\d.]+|true|false", text, re.IGNORECASE):
            test.table.declare(test.column, "boolean" if text[0].isalpha() else "double")
            literals[text] = text
        else:
            raise UnsupportedRuleError(f"the value `{text}` is SQL.")
    return literals


def _build_set_check(test: DbtTest, condition: str, distinct: bool) -> Block:
    """Build a check of `condition` that counts failing rows, or failing values if `distinct`."""
    if test.has_thresholds:
        test.table.declare_untyped(test.column)
    if not (test.has_thresholds and distinct):
        return build_expression(condition)
    query = f"SELECT DISTINCT {test.column_sql} FROM {test.table_sql} WHERE NOT ({condition})"
    return {"type": "sql", "name": condition, "query": query}


def _build_accepted_values(test: DbtTest) -> Block:
    values = _parse_values(test, "values", "quote")
    if test.has_thresholds:
        condition = f"{test.column_sql} IN ({', '.join(values.values())})"
        return _build_set_check(test, condition, distinct=True)
    return {"type": "accepted_values", "column": test.column, "values": list(values)}


def _build_in_set_checks(test: DbtTest, distinct: bool) -> list[Block]:
    """Build the checks for dbt-expectations' `value_set`, which rejects NULL."""
    values = _parse_values(test, "value_set", "quote_values")
    if test.has_thresholds:
        in_set = f"{test.column_sql} IN ({', '.join(values.values())})"
        return [_build_set_check(test, f"{test.column_sql} IS NOT NULL AND {in_set}", distinct)]
    return [
        {"type": "accepted_values", "column": test.column, "values": list(values)},
        {"type": "not_null", "column": test.column, "name": f"{test.column} in set and not null"},
    ]


def _build_not_in(argument: str, quote_key: str, test: DbtTest, distinct: bool = False) -> Block:
    values = ", ".join(_parse_values(test, argument, quote_key).values())
    return _build_set_check(test, f"{test.column_sql} NOT IN ({values})", distinct)


def _build_relationships(test: DbtTest) -> Block:
    field, to = (parse_column(test["field"]), test.resolve_table(test["to"].get_text()))
    return {"type": "relationships", "column": test.column, "to": to, "field": field}


def _build_reconcile(test: DbtTest, argument: str = "compare_model", **settings: object) -> Block:
    to = test.resolve_table(test[argument].get_text())
    groups = parse_columns(test["group_by_columns"])
    if groups:
        test.differences.append(
            "fails on a group that is in only one table, and matches the NULL groups of the two "
            "tables. dbt-utils joins the groups with `=`, and can give a different verdict on both."
        )
    return {"type": "reconcile", "metric": "count(*)", "to": to, "by": groups, **settings}


def _build_row_count_comparison(test: DbtTest) -> Block:
    # `row_condition` filters both tables unless overridden. `config.where` filters only this one.
    condition = test["compare_row_condition"].get_text("") or test["row_condition"].get_text("")
    factor = test["factor"].get_number(1)
    reference = f"count(*) * {factor:f}" if factor != 1 else ""
    return _build_reconcile(test, to_where=condition, reference=reference)


def _build_is_true(test: DbtTest) -> Block:
    sql = test["expression"].get_text()
    has_column = test.parent_column or test["column_name"]
    return build_expression(f"{test.column_sql} {sql}" if has_column else sql)


def _build_not_null_proportion(test: DbtTest) -> Block:
    minimum = test["at_least"].get_number()
    if test["at_most"].get_number(1) < 1:
        limits = {">=": f"{minimum:f}", "<=": test["at_most"].get_text()}
        return test.check_aggregate("count({column}) / nullif(count(*), 0)", limits, nullable=True)
    percent = f"{(100 - minimum * 100).normalize():f}"
    return {"type": "null_rate", "column": test.column, "max_percent": percent}


def _build_recency(test: DbtTest, column: str) -> Block:
    test.differences.append(rules.FRESHNESS_WARNING)
    interval, unit = test["interval"].get_number(), test["datepart"].get_text()
    return rules.build_freshness_check(test.table, column, interval, unit)


def _build_sequence(test: DbtTest) -> Block:
    """Build a SQL check, because a `sequence` check allows the duplicates that dbt rejects."""
    unit, interval = test["datepart"].get_text("").lower(), test["interval"].get_number(1)
    step, is_integer = f"{interval:f}", interval == int(interval)
    if unit and (unit not in DATE_PARTS or not is_integer):
        raise UnsupportedRuleError(f"`{step} {unit}` is not a supported interval.")
    if unit:
        step = f"INTERVAL '{step} {unit}'"
    number_type = "integer" if is_integer else EXACT_NUMBER
    test.table.declare(test.column, "timestamp" if unit else number_type)
    groups = parse_columns(test["group_by_columns"])
    for group in groups:
        test.table.declare_untyped(group)
    partition = f"PARTITION BY {', '.join(map(quote_if_needed, groups))} " if groups else ""
    previous = f"lag({test.column_sql}) OVER ({partition}ORDER BY {test.column_sql})"
    rows = f"{test.table_sql} QUALIFY {test.column_sql} <> {previous} + {step}"
    query = f"SELECT {test.column_sql} FROM {rows}"
    return {"type": "sql", "name": f"{test.column} is sequential", "query": query}


def _build_range(test: DbtTest, strict: bool) -> Block:
    return rules.build_range_check(test.table, test.column, test.get_limits(strict))


def _build_length(test: DbtTest) -> Block:
    offset = int(test["strictly"].get_flag())
    low, high = test["min_value"], test["max_value"]
    bounds = {"min": f"{low.get_number() + offset:f}"} if low else {}
    bounds |= {"max": f"{high.get_number() - offset:f}"} if high else {}
    return {"type": "length", "column": test.column, **bounds}


def _build_regex(test: DbtTest, negated: bool) -> Block:
    regex = test["regex"].get_text()
    regex = regex if test["is_raw"].get_flag() else test.parse_string(regex)
    flags = test["flags"].get_text("")
    regex = f"(?{flags}){regex}" if flags else regex
    return rules.build_regex_check(test.table, test.column, regex, negated)


def _build_like(test: DbtTest, operator: str) -> Block:
    text = rules.as_text(test.table, test.column)
    pattern = test.parse_string(test["like_pattern"].get_text())
    if re.search(r"\\[%_]", pattern):
        test.differences.append("reads a backslash in `like_pattern` literally, not as an escape.")
    return build_expression(f"{text} {operator} {literal(pattern)}")


def _build_comparison(test: DbtTest, sign: str) -> Block:
    names = [parse_column(test[key]) for key in ("column_A", "column_B")]
    return build_expression(f" {sign} ".join(map(quote_if_needed, names)))


def _build_equality(template: str, test: DbtTest) -> Block:
    return test.check_aggregate(template, {"=": test["value"].get_text()})


def _build_aggregate_range(function: str, test: DbtTest) -> Block:
    rules.declare_from_limits(test.table, test.column, test.get_limits(strict=False))
    return test.check_aggregate(function + "({column})", nullable=True)


AGGREGATES = {"mean": "avg", "stdev": "stddev"} | {f: f for f in ("median", "min", "max", "sum")}
DBT: dict[str, CheckBuilder] = {
    "not_null": lambda t: {"type": "not_null", "column": t.column},
    "unique": _build_unique,
    "accepted_values": _build_accepted_values,
    "relationships": _build_relationships,
}
UTILS: dict[str, CheckBuilder] = {
    "accepted_range": lambda t: _build_range(t, strict=not t["inclusive"].get_flag(True)),
    "at_least_one": lambda t: t.check_aggregate("count({column})", {">=": "1"}),
    "cardinality_equality": lambda t: _build_reconcile(
        t, "to", by={t.column: parse_column(t["field"])}
    ),
    "equal_rowcount": _build_reconcile,
    "expression_is_true": _build_is_true,
    "fewer_rows_than": lambda t: _build_reconcile(t, fail_if="metric >= reference"),
    "not_accepted_values": partial(_build_not_in, "values", "quote", distinct=True),
    "not_constant": lambda t: t.check_aggregate(DISTINCT_COUNT, {"<>": "1"}),
    "not_null_proportion": _build_not_null_proportion,
    "recency": lambda t: _build_recency(t, parse_column(t["field"])),
    "relationships_where": _build_relationships,
    "sequential_values": _build_sequence,
    "unique_combination_of_columns": lambda t: _build_compound_unique(t, "combination_of_columns"),
}
EXPECTATIONS: dict[str, CheckBuilder] = {
    "column_values_to_not_be_null": DBT["not_null"],
    "column_values_to_be_null": lambda t: build_expression(f"{t.column_sql} IS NULL"),
    "column_values_to_be_unique": _build_unique,
    "compound_columns_to_be_unique": _build_compound_checks,
    "column_values_to_be_in_set": partial(_build_in_set_checks, distinct=False),
    "column_distinct_values_to_be_in_set": partial(_build_in_set_checks, distinct=True),
    "column_values_to_not_be_in_set": partial(_build_not_in, "value_set", "quote_values"),
    "column_values_to_be_between": lambda t: _build_range(t, strict=t["strictly"].get_flag()),
    "column_value_lengths_to_be_between": _build_length,
    "column_value_lengths_to_equal": lambda t: (
        {"type": "length", "column": t.column}
        | dict.fromkeys(("min", "max"), t["value"].get_text())
    ),
    "column_values_to_match_regex": partial(_build_regex, negated=False),
    "column_values_to_not_match_regex": partial(_build_regex, negated=True),
    "column_values_to_match_like_pattern": partial(_build_like, operator="LIKE"),
    "column_values_to_not_match_like_pattern": partial(_build_like, operator="NOT LIKE"),
    "column_pair_values_to_be_equal": lambda t: _build_comparison(t, "="),
    "column_pair_values_A_to_be_greater_than_B": lambda t: _build_comparison(
        t, ">=" if t["or_equal"].get_flag() else ">"
    ),
    "column_distinct_count_to_equal": partial(_build_equality, DISTINCT_COUNT),
    "column_unique_value_count_to_be_between": lambda t: t.check_aggregate(DISTINCT_COUNT),
    "column_proportion_of_unique_values_to_be_between": lambda t: t.check_aggregate(
        "count(DISTINCT {column}) / nullif(count({column}), 0)", nullable=True
    ),
    "row_values_to_have_recent_data": lambda t: _build_recency(t, t.column),
    "table_row_count_to_be_between": lambda t: t.check_aggregate("count(*)"),
    "table_row_count_to_equal": partial(_build_equality, "count(*)"),
    "table_row_count_to_equal_other_table": _build_row_count_comparison,
}
for name, function in AGGREGATES.items():
    EXPECTATIONS[f"column_{name}_to_be_between"] = partial(_build_aggregate_range, function)
TESTS = DBT | {f"dbt_utils.{name}": builder for name, builder in UTILS.items()}
TESTS |= {f"dbt_expectations.expect_{name}": builder for name, builder in EXPECTATIONS.items()}
