"""Imported suites, run on data. Expected verdicts follow the source's macro or standard."""

from datetime import date

import pytest

from nightgate.tools.importers.dbt import from_dbt
from nightgate.tools.importers.odcs import from_odcs
from nightgate.tools.importers.target import import_files
from nightgate.tools.validation import load_project_offline, validate_project

EXPECT = "dbt_expectations.expect_"
COMBINATION = "dbt_utils.unique_combination_of_columns: {combination_of_columns: [x, y]"
COMPOUND = EXPECT + "compound_columns_to_be_unique: {column_list: [x, y]"
EQUAL_COUNT = EXPECT + "table_row_count_to_equal_other_table: {compare_model: ref('other')"
MIDNIGHT, MORNING = "2026-01-01 00:00:00", "2026-01-01 09:00:00"
MAX_DATE = "{max_value: \"'2026-01-01'\"}"


def import_suite(workspace, importer, text):
    result = import_files(importer, [workspace.write("source.yml", text)])
    workspace.write("nightgate.yml", result.to_yaml())
    return result.warnings


def import_dbt_test(workspace, test, data_type="null"):
    column = f"  - name: x\n    data_type: {data_type}\n    data_tests:\n    - {test}\n"
    return import_suite(workspace, from_dbt, f"models:\n- name: t\n  columns:\n{column}")


def import_contract(workspace, property_settings="", table_rule=""):
    properties = f"[{{name: x, {property_settings}}}, {{name: Label, physicalName: y}}]"
    schema = f"[{{name: t, properties: {properties}, quality: [{table_rule}]}}]"
    return import_suite(
        workspace, from_odcs, f"apiVersion: v3.1.0\nkind: DataContract\nschema: {schema}"
    )


def get_verdict(workspace, rows):
    """Check `rows`, given as "x,y;x,y" with `y` optional, and return pass, fail or broken."""
    workspace.write("other.csv", "x,y\na,1\nb,2\nb,3\n")
    lines = [f"{row if ',' in row else row + ','},{n}\n" for n, row in enumerate(rows.split(";"))]
    export = workspace.write("t.csv", "x,y,n\n" + "".join(lines))
    report = workspace.gate.check("t", export, date=date(2026, 1, 10))
    assert "column_type" not in [result.type for result in report.failed]
    return min((result.status for result in report.failed), default="pass")


def assert_verdicts(workspace, passing_rows, failing_rows):
    issues = validate_project(*load_project_offline(workspace.directory))
    assert [issue for issue in issues if issue.level == "error"] == []
    assert (get_verdict(workspace, passing_rows), get_verdict(workspace, failing_rows)) == (
        "pass",
        "fail",
    )


# fmt: off
DBT_CASES = {
    "row_condition_both_tables": (EQUAL_COUNT + ", row_condition: \"x = 'a'\"}", "a;b", "a;a;a"),
    "compare_row_condition": (
        EQUAL_COUNT + ", row_condition: \"x = 'a'\", compare_row_condition: \"x = 'b'\"}",
        "a;a", "a"),
    "where_own_table_only": (EQUAL_COUNT + ", config: {where: \"x = 'a'\"}}", "a;a;a", "a"),
    "factor": (EQUAL_COUNT + ", factor: 2}", "a;a;a;a;a;a", "a;a;a"),
    "escaped_quote": ("accepted_values: {values: [O''Brien]}", "O'Brien", "O''Brien"),
    "escaped_quote_unquoted": (
        "accepted_values: {values: [\"'O''Brien'\"], quote: false}", "O'Brien", "O''Brien"),
    "escaped_quote_negated": (
        "dbt_utils.not_accepted_values: {values: [O''Brien]}", "Brien", "O'Brien"),
    "escaped_quote_like": (
        EXPECT + "column_values_to_not_match_like_pattern: {like_pattern: O''%}", "O", "O'B"),
    "escaped_quote_regex": (
        EXPECT + "column_values_to_match_regex: {regex: ^O''B}", "O'B", "O''B"),
    "date_bound": (f"dbt_utils.accepted_range: {MAX_DATE}", MIDNIGHT, MORNING),
    "date_bound_aggregate": (f"{EXPECT}column_max_to_be_between: {MAX_DATE}", MIDNIGHT, MORNING),
    "combination_null": (COMBINATION + "}", "a,;b,;a,1", "a,;a,"),
    "combination_all_null": (COMBINATION + "}", ",;a,", ",;,"),
    "combination_where": (COMBINATION + ", where: \"x <> 'a'\"}", "a,;a,", "b,;b,"),
    "combination_threshold": (COMBINATION + ", error_if: '>1'}", "a,;a,;a,", "a,;a,;b,1;b,1"),
    "compound_default": (COMPOUND + "}", ",;,", "a,;a,"),
    "compound_ignore_any": (
        COMPOUND + ", ignore_row_if: any_value_is_missing}", "a,;a,", "a,1;a,1"),
    "in_set_null": (EXPECT + "column_values_to_be_in_set: {value_set: [a]}", "a", "a;"),
    "in_set_counts_rows": (
        EXPECT + "column_values_to_be_in_set: {value_set: [a], error_if: '>1'}", "a;", "a;;"),
    "distinct_in_set_counts_values": (
        EXPECT + "column_distinct_values_to_be_in_set: {value_set: [a], error_if: '>1'}",
        "b;b", "b;"),
    "accepted_counts_values": ("accepted_values: {values: [a], error_if: '>1'}", "b;b;", "b;c"),
    "not_accepted_counts_values": (
        "dbt_utils.not_accepted_values: {values: [a, b], error_if: '>1'}", "a;a", "a;b"),
    "null_aggregate": (EXPECT + "column_mean_to_be_between: {min_value: 5}", ";", "4"),
    "null_aggregate_strict": (
        EXPECT + "column_sum_to_be_between: {min_value: 5, strictly: true}", ";", "5"),
    "null_proportion_no_rows": (
        "dbt_utils.not_null_proportion: {at_least: 0.1, at_most: 0.5, where: \"x = 'a'\"}",
        "b", "a"),
    "sequence_duplicate": ("dbt_utils.sequential_values: {interval: 1}", "9;10;", "9;10;10"),
    "sequence_groups": (
        "dbt_utils.sequential_values: {group_by_columns: [y]}", "1,a;2,a;1,", "1,;1,"),
    "sequence_timestamps": (
        "dbt_utils.sequential_values: {datepart: day}",
        f"{MORNING};2026-01-02 09:00:00", f"{MORNING};2026-01-02 10:00:00"),
}
ODCS_PROPERTY_CASES = {
    "between_lower": ("quality: [{metric: nullValues, mustBeBetween: [0, 2]}]", "a;", "a"),
    "between_upper": ("quality: [{metric: nullValues, mustBeBetween: [0, 2]}]", "a;", "a;;"),
    "not_between": ("quality: [{metric: nullValues, mustNotBeBetween: [0, 2]}]", "a;;", "a;"),
    "unit_case": (
        "quality: [{metric: nullValues, unit: Percent, mustBeLessThan: 50}]", "a;a;", "a;"),
    "zero_in_unknown_unit": ("quality: [{metric: nullValues, unit: ppm, mustBe: 0}]", "a", ""),
    "missing_without_null": (
        "quality: [{metric: missingValues, arguments: {missingValues: [N/A]}}]", "a;", "N/A"),
    "missing_number": (
        "logicalType: number, quality: [{metric: missingValues, arguments: {missingValues: [-9]}}]",
        "9", "-9"),
    "date_bound": (
        "physicalType: timestamp, logicalTypeOptions: {maximum: '2026-01-01'}", MIDNIGHT, MORNING),
    "untyped_exclusive_bound": ("logicalTypeOptions: {exclusiveMinimum: 9}", "10", "9"),
}
ODCS_TABLE_CASES = {
    "row_count_lower": ("{metric: rowCount, mustBeBetween: [1, 3]}", "a;b", "a"),
    "row_count_upper": ("{metric: rowCount, mustBeBetween: [1, 3]}", "a;b", "a;b;c"),
    "duplicate_key_with_null": (
        "{metric: duplicateValues, mustBe: 0, arguments: {properties: [x, Label]}}",
        "a,1;a,", "a,;a,"),
}
# fmt: on


@pytest.mark.parametrize("case", DBT_CASES)
def test_dbt_verdict_matches_macro(workspace, case):
    test, passing_rows, failing_rows = DBT_CASES[case]
    assert "left out" not in str(import_dbt_test(workspace, test))
    assert_verdicts(workspace, passing_rows, failing_rows)


@pytest.mark.parametrize("data_type", ["timestamp", "timestamptz"])
def test_dbt_date_bound_is_midnight_for_typed_column(workspace, data_type):
    assert import_dbt_test(workspace, f"dbt_utils.accepted_range: {MAX_DATE}", data_type) == []
    assert_verdicts(workspace, MIDNIGHT, MORNING)


@pytest.mark.parametrize(
    ("test", "passing_rows", "failing_rows"),
    [
        ("unique: {}", "1;2", "1;1.0"),
        ("accepted_values: {values: [1, 2]}", "1.0", "3"),
        ("relationships: {to: ref('other'), field: y}", "1.0", "4"),
        ("dbt_utils.not_constant: {}", "1;2", "1;1.0"),
        ("dbt_utils.not_accepted_values: {values: [1]}", "2", "1.0"),
        ("dbt_utils.expression_is_true: {expression: \"= '1'\"}", "1.0", "2"),
    ],
)
def test_dbt_untyped_comparison_is_reported_until_typed(
    workspace, test, passing_rows, failing_rows
):
    [remark] = import_dbt_test(workspace, test)
    assert "compared as text" in remark and ": x." in remark
    assert import_dbt_test(workspace, test, "'decimal(9,2)'") == []
    assert_verdicts(workspace, passing_rows, failing_rows)


def test_dbt_recency_reports_due_and_matches_once_set(workspace):
    [remark] = import_dbt_test(
        workspace, "dbt_utils.recency: {field: x, datepart: hour, interval: 6}"
    )
    assert "`due`" in remark
    project = (workspace.directory / "nightgate.yml").read_text()
    workspace.write("nightgate.yml", project.replace('due: "00:00"', 'due: "09:00"'))
    assert_verdicts(workspace, "2026-01-10 03:00:00", "2026-01-10 02:59:00")


@pytest.mark.parametrize(
    ("test", "expected"),
    [
        (EXPECT + "column_pair_values_to_be_equal: {column_A: x, column_B: y}", ": y."),
        (EXPECT + r"column_values_to_match_regex: {regex: '\\d'}", "backslash"),
        (EXPECT + r"column_values_to_match_like_pattern: {like_pattern: 'a\_'}", "backslash"),
        (EQUAL_COUNT + ", compare_row_condition: x > y}", "CAST"),
    ],
)
def test_dbt_difference_is_reported(workspace, test, expected):
    [remark] = import_dbt_test(workspace, test, "text")
    assert expected in remark


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("models: [{name: t, constraints: [{type: not_null, columns: [x]}]}]", "always enforced"),
        (
            "sources: [{name: raw, loaded_at_field: x, tables: [{name: t}], "
            "freshness: {error_after: {count: 1, period: day}}}]",
            "`due`",
        ),
        (
            "models: [{name: t, tests: [dbt_utils.fewer_rows_than: "
            "{compare_model: ref('other'), group_by_columns: [x]}]}]",
            "only one table",
        ),
    ],
)
def test_dbt_table_difference_is_reported(workspace, text, expected):
    assert expected in import_suite(workspace, from_dbt, text)[0]


@pytest.mark.parametrize("case", ODCS_PROPERTY_CASES)
def test_odcs_property_verdict_matches_standard(workspace, case):
    settings, passing_rows, failing_rows = ODCS_PROPERTY_CASES[case]
    assert import_contract(workspace, settings) == []
    assert_verdicts(workspace, passing_rows, failing_rows)


@pytest.mark.parametrize("case", ODCS_TABLE_CASES)
def test_odcs_table_verdict_matches_standard(workspace, case):
    rule, passing_rows, failing_rows = ODCS_TABLE_CASES[case]
    assert import_contract(workspace, table_rule=rule) == []
    assert_verdicts(workspace, passing_rows, failing_rows)


@pytest.mark.parametrize(("metric", "unit"), [("nullValues", "ratio"), ("rowCount", "percent")])
def test_odcs_unsupported_unit_is_omitted(workspace, metric, unit):
    rule = f"{{metric: {metric}, unit: {unit}, mustBeLessThan: 0.5}}"
    [remark] = import_contract(workspace, f"quality: [{rule}]")
    assert "left out" in remark and f"`{unit}`" in remark
    assert not workspace.gate.load_project().datasets["t"].checks


@pytest.mark.parametrize(("unit", "expected"), [("h", "`due`"), ("M", "minutes or months")])
def test_odcs_latency_difference_is_reported(workspace, unit, expected):
    contract = (
        "apiVersion: v3.0.2\nkind: DataContract\n"
        "schema: [{name: t, properties: [{name: x, logicalType: date}]}]\n"
        f"slaProperties: [{{property: latency, element: t.x, value: 4, unit: {unit}}}]"
    )
    [remark] = import_suite(workspace, from_odcs, contract)
    assert expected in remark
