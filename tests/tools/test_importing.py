import json
from datetime import date

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from nightgate.config.yaml_reader import parse_yaml
from nightgate.config.yaml_writer import format_comment, format_inline_yaml
from nightgate.core.errors import UsageError
from nightgate.tools.importers.dbt import from_dbt
from nightgate.tools.importers.odcs import from_odcs
from nightgate.tools.importers.pycharter import from_pycharter
from nightgate.tools.importers.target import import_files
from nightgate.tools.validation import load_project_offline, validate_project

CONTRACT = "apiVersion: v3.0.2\nkind: DataContract\n"
EXPECT = "dbt_expectations.expect_"


def import_suite(workspace, importer, text):
    result = import_files(importer, [workspace.write("source.yml", text)])
    workspace.write("nightgate.yml", result.to_yaml())
    return result


def assert_verdicts(workspace, passing, failing):
    """Assert that the imported suite is valid, accepts `passing` and rejects `failing`."""
    assert "error" not in [
        issue.level for issue in validate_project(*load_project_offline(workspace.directory))
    ]
    workspace.write("other.csv", "x\n1\n2\n")
    for values, outcome in ((passing, []), (failing, ["fail"])):
        rows = "".join(f"{value},{index}\n" for index, value in enumerate(values.split(",")))
        report = workspace.gate.check(
            "t", workspace.write("t.csv", f"x,n\n{rows}"), date=date(2026, 1, 10)
        )
        assert sorted({result.status for result in report.failed}) == outcome, report.failed


def build_dbt_file(test):
    return f"models:\n- name: t\n  columns:\n  - name: x\n    data_tests:\n    - {test}\n"


# fmt: off
DBT_TESTS = [
    ("unique", "1,2,,", "1,1"),
    ("not_null: {config: {where: \"n <> '0'\"}}", ",1", "1,"),
    ("not_null: {config: {error_if: '>=2'}}", ",1", ",,1"),
    ("{test_name: not_null, name: filled, error_if: '> 1'}", ",1", ",,1"),
    ("accepted_values: {values: [NO, 007, null_, 'a: b']}", "NO,007,a: b", "7"),
    ("accepted_values: {arguments: {values: [1, 2], quote: false}}", "1,2.0", "3"),
    ("relationships: {to: \"{{ ref('pack', 'other') }}\", field: x}", "1,2", "3"),
    ("relationships: {to: \"source('raw', 'other')\", field: x}", "1,2", "3"),
    ("dbt_utils.accepted_range: {min_value: 0, max_value: 10}", "0,9,10", "11"),
    ("dbt_utils.accepted_range: {min_value: 2, inclusive: false}", "10", "2"),
    ("dbt_utils.accepted_range: {max_value: \"'2026-01-01'\"}", "2026-01-01", "2026-01-02"),
    ("dbt_utils.expression_is_true: {expression: '<> n'}", "1", "0"),
    ("dbt_utils.not_accepted_values: {values: [\"o'k\"]}", "ok", "o'k"),
    ("dbt_utils.not_null_proportion: {at_least: 0.5}", "1,", "1,,"),
    ("dbt_utils.not_null_proportion: {at_least: 0.1, at_most: 0.5}", "1,", "1,1"),
    ("dbt_utils.at_least_one", "1,", ","),
    ("dbt_utils.not_constant", "1,2", "1,1"),
    ("dbt_utils.sequential_values: {interval: 2}", "8,10,12", "8,12"),
    ("dbt_utils.recency: {field: x, datepart: day, interval: 2}", "2026-01-08", "2026-01-07"),
    ("dbt_utils.equal_rowcount: {compare_model: ref('other')}", "7,8", "7"),
    ("dbt_utils.fewer_rows_than: {compare_model: ref('other')}", "7", "7,8"),
    ("dbt_utils.cardinality_equality: {to: ref('other'), field: x}", "2,1", "1,1"),
    (EXPECT + "column_values_to_match_regex: {regex: 'b\\d', flags: i}", "aB1c", "ab"),
    (EXPECT + "column_values_to_match_regex: {regex: '^a|b$'}", "ax,xb", "xa"),
    (EXPECT + "column_values_to_not_match_like_pattern: {like_pattern: 'a%'}", "ba", "ab"),
    (EXPECT + "column_value_lengths_to_be_between: {max_value: 3, strictly: true}", "éé", "abc"),
    (EXPECT + "column_mean_to_be_between: {min_value: 5}", "1,10", "1,8"),
    (EXPECT + "column_max_to_be_between: {max_value: 10, strictly: true}", "9", "9,10"),
    (EXPECT + "table_row_count_to_equal: {value: 1, row_condition: \"x = 'a'\"}", "a,b", "a,a"),
    (EXPECT + "table_row_count_to_be_between: {min_value: 1, strictly: true, where: \"x = 'a'\"}",
     "a,a", "a,b"),
]
ODCS_PROPERTIES = [
    ("required: true", "a", ""),
    ("primaryKey: true", "a,b", "a,a"),
    ("logicalType: number, physicalType: 'NUMERIC(5, 1)'", "1.5", "1.55"),
    ("logicalType: integer, logicalTypeOptions: {maximum: 9, exclusiveMaximum: true}", "8", "9"),
    ("logicalType: integer, logicalTypeOptions: {exclusiveMinimum: 0}", "1", "0"),
    ("logicalType: number, logicalTypeOptions: {multipleOf: 0.1}", "0.3", "0.35"),
    ("logicalType: date, logicalTypeOptions: {format: dd/MM/yyyy, maximum: '2026-02-01'}",
     "01/02/2026", "02/02/2026"),
    ("logicalTypeOptions: {minLength: 2, pattern: '^a'}", "ab", "a"),
    ("quality: [{rule: validValues, validValues: [a, null]}]", "a,", "b"),
    ("quality: [{rule: duplicateCount, mustBeLessThan: 2}]", "a,a", "a,a,a"),
    ("quality: [{metric: nullValues, unit: percent, mustBeLessOrEqualTo: 50}]", "a,", "a,,"),
    ("quality: [{metric: missingValues, arguments: {missingValues: [null, N/A]}}]", "a", "N/A"),
    ("quality: [{rule: rowCount, mustNotBeBetween: [1, 3]}]", "a", "a,b"),
    ("quality: [{rule: rowCount, mustBeBetween: [1, 3]}]", "a,b", "a"),
    ("quality: [{type: sql, mustBe: 0, query: 'SELECT count(${property}) FROM ${object};'}]",
     "", "a"),
]
PYCHARTER_CHECKS = [
    ("{type: row_count, min: 2, severity: fail}", "a,b", "a"),
    ("{type: row_count, expected: 3, tolerance_percent: 40}", "a,b", "a"),
    ("{type: null_rate, fields: [n, x], max_null_percent: 50}", "a,", "a,,"),
    ("{type: uniqueness, fields: [x, n], name: twice}", "a,b", "a,a"),
]
# fmt: on


@pytest.mark.parametrize(("test", "passing", "failing"), DBT_TESTS)
def test_dbt_import_preserves_verdict(workspace, test, passing, failing):
    assert "left out" not in str(import_suite(workspace, from_dbt, build_dbt_file(test)).warnings)
    assert_verdicts(workspace, passing, failing)


@pytest.mark.parametrize(("settings", "passing", "failing"), ODCS_PROPERTIES)
def test_odcs_import_preserves_verdict(workspace, settings, passing, failing):
    contract = f"{CONTRACT}schema: [{{name: t, properties: [{{name: x, {settings}}}]}}]"
    assert import_suite(workspace, from_odcs, contract).warnings == []
    assert_verdicts(workspace, passing, failing)


@pytest.mark.parametrize(("check", "passing", "failing"), PYCHARTER_CHECKS)
def test_pycharter_import_preserves_verdict(workspace, check, passing, failing):
    import_suite(
        workspace, from_pycharter, f"- target: {{path: out/t.csv, quality_checks: [{check}]}}"
    )
    assert_verdicts(workspace, passing, failing)


def test_dbt_freshness_is_inherited_overridden_or_disabled(workspace):
    tables = import_suite(
        workspace,
        from_dbt,
        """sources:
        - name: raw
          loaded_at_field: at
          config:
            freshness: {warn_after: {count: 12, period: hour}, error_after: {count: 1, period: day}}
          tables:
          - name: a
          - {name: b, freshness: {error_after: {count: 90, period: minute}, warn_after: null}}
          - {name: c, freshness: null}""",
    ).tables
    ages = {n: [(c["max_age"], c.get("severity")) for c in t.checks] for n, t in tables.items()}
    assert ages == {"a": [("12h", "warn"), ("1d", None)], "b": [("90m", None)], "c": []}


def test_dbt_import_infers_grain_and_deduplicates_names(workspace):
    tables = import_suite(
        workspace,
        from_dbt,
        """
        models:
        - {name: a, columns: [{name: id, tests: [unique, not_null]}, {name: absent}]}
        - {name: a_history, columns: [{name: id, tests: [unique, not_null: {severity: warn}]}]}
        - {name: b, constraints: [{type: primary_key, columns: [x, y]}]}
        sources: [{name: raw, tables: [{name: a, tests: [unique: {column_name: x || y}]}]}]""",
    ).tables
    assert [table.grain for table in tables.values()] == [["id"], [], ["x", "y"], []]
    assert tables["a"].columns == {} and tables["raw_a"].checks[0]["type"] == "sql"


@pytest.mark.parametrize(
    ("test", "reason"),
    [
        ("my_macro", "no counterpart"),
        ("dbt_utils.recency: {field: x, datepart: day, interval: 1, error_if: '>1'}", "known key"),
        ("unique: {config: {enabled: false}}", "disabled"),
        ("unique: {config: {fail_calc: sum(n_records)}}", "`fail_calc`"),
        ("unique: {config: {error_if: '=5'}}", "not an upper limit"),
        ("dbt_utils.at_least_one: {group_by_columns: [n]}", "`group_by_columns`"),
        ("dbt_utils.expression_is_true: {expression: '> {{ 7 * 7 }}'}", "Jinja"),
        ("dbt_utils.expression_is_true: {expression: '= 1; DROP TABLE t'}", "SQL"),
        ("dbt_utils.expression_is_true: {expression: in (select x from raw.u)}", "reads raw.u"),
        ("accepted_values: {values: ['${HOME}']}", "variable"),
        ("accepted_values: {values: [[1]]}", "needs one value"),
        ("accepted_values: {values: []}", "values"),
        (EXPECT + "column_values_to_match_regex: {regex: '(?=a)'}", "RE2"),
    ],
)
def test_unsupported_rule_is_listed_in_stderr_and_yaml(workspace, capsys, test, reason):
    file = workspace.write("source.yml", build_dbt_file(test) + "    - not_null\n")
    assert workspace.run_command("import", "dbt", file) == 0
    output = capsys.readouterr()
    assert "line 6" in output.err and reason in output.err
    assert "is left out" in " ".join(output.out.replace("#", "").split())
    workspace.write("nightgate.yml", output.out)
    assert [check.type for check in workspace.gate.load_project().datasets["t"].checks] == [
        "not_null"
    ]


def test_pycharter_import_skips_python_and_lists_unknown_keys(workspace, capsys):
    marker = workspace.directory / "ran"
    check = {"type": "expression", "expression": f"open({str(marker)!r}, 'w')"}
    file = workspace.write("load.yml", json.dumps({"quality_checks": [check], "retries": 2}))
    assert workspace.run_command("import", "pycharter", file, "--json") == 0
    first, second = json.loads(capsys.readouterr().out)["not_carried"]
    assert "type: python" in first and "retries" in second and not marker.exists()


@pytest.mark.parametrize("tool", ["dbt", "odcs", "pycharter"])
@pytest.mark.parametrize("text", ["", "a: 1", "[1]", "word", "a: [", CONTRACT])
def test_import_rejects_file_without_tables(workspace, capsys, tool, text):
    assert workspace.run_command("import", tool, workspace.write("source.yml", text)) == 2
    assert capsys.readouterr().out == ""


@given(st.text(st.characters(codec="utf-8") | st.sampled_from("\n\x85\u2028'\"#:, 0~")))
def test_yaml_writer_round_trips_any_text(text):
    nested, scalar = format_inline_yaml({"a": text}), format_inline_yaml(text)
    yaml_text = f"{format_comment(text)}\nkey: {nested}\nalone: {scalar}"
    assert parse_yaml(yaml_text, "x").data == {"key": {"a": text}, "alone": text}


SOURCE_FILES = [
    *((from_dbt, build_dbt_file(test)) for test, *_ in DBT_TESTS),
    *(
        (from_odcs, f"{CONTRACT}schema: [{{name: t, properties: [{{name: x, {settings}}}]}}]")
        for settings, *_ in ODCS_PROPERTIES
    ),
    *((from_pycharter, f"quality_checks: [{check}]") for check, *_ in PYCHARTER_CHECKS),
]
INVALID_VALUES = [
    None,
    "",
    " ",
    [],
    {},
    [None],
    {"a": 1},
    "${HOME}",
    "a\n#b",
    "1e999",
    -1,
    "x" * 2000,
]


@settings(max_examples=400)
@given(st.sampled_from(SOURCE_FILES), st.sampled_from(INVALID_VALUES), st.randoms())
def test_import_with_invalid_value_returns_project_or_usage_error(
    tmp_path_factory, file, invalid_value, random
):
    importer, text = file
    document, data = parse_yaml(text, "x"), yaml.safe_load(text)
    *path, last = random.choice([location for location in document.lines if location])
    parent = data
    for step in path:
        parent = parent[step]
    parent[last] = invalid_value
    source_file = tmp_path_factory.getbasetemp() / "mutated.yml"
    source_file.write_text(yaml.safe_dump(data))
    try:
        yaml_text = import_files(importer, [source_file]).to_yaml()
    except UsageError as error:
        assert "The imported suite" not in str(error)
    else:
        assert "${HOME}" not in str(yaml.safe_load(yaml_text))


def build_contract(*properties):
    listed = ", ".join(f"{{{settings}}}" for settings in properties)
    return f"{CONTRACT}schema: [{{name: t, properties: [{listed}]}}]"


def is_rejected(workspace, rows):
    return bool(
        workspace.gate.check("t", workspace.write("t.csv", rows), date=date(2026, 1, 10)).failed
    )


@pytest.mark.parametrize(
    "test",
    [
        "dbt_utils.accepted_range: {max_value: n}",
        "dbt_utils.expression_is_true: {expression: <= n}",
        "dbt_utils.expression_is_true: {expression: between x and n}",
        "dbt_utils.expression_is_true: {expression: '<= coalesce(n, x)'}",
        "dbt_utils.expression_is_true: {expression: '= least(x, n)'}",
        "dbt_utils.expression_is_true: {expression: <= (select max(n) from t)}",
        "dbt_utils.expression_is_true: {expression: <= all (select n from t)}",
        "dbt_utils.expression_is_true: {expression: \"<= '20'\"}",
        "dbt_utils.expression_is_true: {expression: is null, where: x > n}",
        EXPECT + "column_values_to_be_between: {max_value: n}",
        EXPECT + "column_pair_values_A_to_be_greater_than_B: {column_A: n, column_B: x}",
    ],
)
def test_dbt_ordering_requires_typed_columns(workspace, test):
    result = import_suite(workspace, from_dbt, build_dbt_file(test))
    [remark] = result.warnings
    assert "left out" in remark and "`data_type`" in remark and not result.tables["t"].checks
    typed = build_dbt_file(test) + "    data_type: int\n  - {name: n, data_type: int}\n"
    assert import_suite(workspace, from_dbt, typed).warnings == []
    assert (is_rejected(workspace, "x,n\n9,20\n"), is_rejected(workspace, "x,n\n100,20\n")) == (
        False,
        True,
    )


@pytest.mark.parametrize(
    "sql", ["<= current_date", "<= _load_date", "is null or length(a) < length(b)"]
)
def test_dbt_non_text_ordering_is_imported(workspace, sql):
    test = build_dbt_file(f"dbt_utils.expression_is_true: {{expression: {sql}}}")
    assert import_suite(workspace, from_dbt, test + "    data_type: date\n").warnings == []


def test_odcs_query_can_order_later_typed_property(workspace):
    rule = "quality: [{type: sql, mustBe: 0, query: SELECT count(*) FROM t WHERE x > n}]"
    [remark] = import_suite(
        workspace, from_odcs, build_contract(f"name: x, {rule}", "name: n")
    ).warnings
    assert "left out" in remark and "`logicalType`" in remark
    typed = build_contract(
        f"name: x, logicalType: integer, {rule}", "name: n, logicalType: integer"
    )
    assert import_suite(workspace, from_odcs, typed).warnings == []
    assert (is_rejected(workspace, "x,n\n9,20\n"), is_rejected(workspace, "x,n\n100,20\n")) == (
        False,
        True,
    )


@pytest.mark.parametrize(
    ("settings", "private"),
    [
        ("classification: Highly Confidential", True),
        ("classification: private", True),
        ("classification: personal", True),
        ("classification: [pii]", True),
        ("items: {properties: [{name: ssn, classification: pii}]}", True),
        ("classification: Public", False),
        ("classification: ' internal'", False),
        ("classification: null", False),
    ],
)
def test_odcs_classification_sets_private(workspace, settings, private):
    import_suite(workspace, from_odcs, build_contract(f"name: x, {settings}"))
    assert workspace.gate.load_project().datasets["t"].columns["x"].private == private


@pytest.mark.parametrize(
    ("importer", "text", "column_type"),
    [
        *(
            (from_odcs, build_contract(f"name: x, {settings}"), column_type)
            for settings, column_type in [
                ("physicalType: number, logicalType: integer, unique: true", "integer"),
                ("logicalType: number, primaryKey: true", "decimal(38,9)"),
                ("physicalType: float, primaryKey: true", "decimal(38,9)"),
                ("physicalType: numeric, unique: true", "decimal(38,9)"),
            ]
        ),
        (from_dbt, build_dbt_file("unique") + "    data_type: number\n", "decimal(38,9)"),
        (
            from_dbt,
            build_dbt_file(
                "unique\n    - dbt_utils.accepted_range: {min_value: 0, inclusive: false}"
            ),
            "decimal(38,9)",
        ),
    ],
)
def test_imported_key_type_distinguishes_long_numbers(workspace, importer, text, column_type):
    assert import_suite(workspace, importer, text).tables["t"].columns["x"]["type"] == column_type
    assert not is_rejected(workspace, "x\n9007199254740993\n9007199254740992\n")
    assert is_rejected(workspace, "x\n9007199254740993\n9007199254740993\n")


def test_import_dbt_mutual_relationships_emits_group(workspace):
    def build_model(name, parent):
        test = f"relationships: {{to: \"ref('{parent}')\", field: id}}"
        return f"- name: {name}\n  columns:\n  - name: id\n    data_tests:\n    - {test}\n"

    models = map(build_model, "abcde", "bcaaa")
    import_suite(workspace, from_dbt, "models:\n" + "".join(models))
    groups = workspace.gate.load_project(alerts=False).groups
    assert {name: group.datasets for name, group in groups.items()} == {"a_group": ("a", "b", "c")}
