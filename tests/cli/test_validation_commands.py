import json
import subprocess
import sys
from xml.etree import ElementTree

import jsonschema
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from nightgate.checks.results import CheckResult, Report
from nightgate.cli.junit import write_junit
from nightgate.config.json_schema import build_project_schema
from nightgate.tools.validation import load_project_offline, validate_project

PROJECT = """\
timezone: Europe/London
alerts: ["${NIGHTGATE_UNSET}", {url: "${NIGHTGATE_UNSET}", audience: stakeholders}]
references:
  customers: {path: customers.csv}
  billing: {path: "${NIGHTGATE_UNSET}/b.csv", columns: {land: text, total: double}, grain: land}
datasets:
  stock:
    export: {url: "${NIGHTGATE_UNSET}", query: SELECT 1}
    mode: snapshot
    grain: [item]
    checks:
  orders:
    export: orders_{date}.csv
    due: "02:00"
    grain: [id]
    null_values: [-999]
    columns:
      id:
      land: text
      day: {type: date, format: "%d/%m/%Y", aliases: [date]}
      amount: decimal(18,2)
    checks:
      - {type: accepted_values, column: status, values: [paid, 7], fail_above: 1%}
      - {type: range, column: amount, min: 0, where: "status = 'paid'", tags: money}
      - {type: relationships, column: customer, to: customers, field: id}
      - {type: relationships, column: item, to: stock, field: item}
      - {type: reconcile, metric: sum(amount), to: billing, reference: sum(total), by: land}
      - {type: history, metric: sum(amount), by: land, window: 14, tolerance: 0.3}
      - {type: freshness, column: day, max_age: 2d}
      - {type: sql, query: FROM orders JOIN published.stock_history USING (item)}
      - {type: python, function: "math:sqrt", where: amount > 0}
      - {type: drift, ignore: [unit_change, {column: land}]}
      - {type: expression, sql: amount < 9}
models:
  by_land:
    sql: SELECT land, sum(amount) AS total FROM orders GROUP BY 1
    grain: [land]
    checks: [{type: metric, metric: max(total), min: 0}]
  top:
    sql: FROM by_land ORDER BY total LIMIT 1
    grain: []
metrics:
  revenue:
    table: orders
    date: day
    versions: [{sql: sum(amount * 1), effective: "2026-01-01"}]
"""
LAST_CHECK = "{type: expression, sql: amount < 9}"


def find_problems(workspace, old="", new=""):
    assert old in PROJECT
    workspace.write("nightgate.yml", PROJECT.replace(old, new))
    return validate_project(*load_project_offline(workspace.directory))


def test_validate_needs_no_data_or_secrets(workspace, capsys):
    assert find_problems(workspace) == []
    assert workspace.run_command("validate", "--strict") == 0
    assert "2 datasets, 12 checks, 2 models, 1 metric" in capsys.readouterr().out
    assert [file.name for file in workspace.directory.iterdir()] == ["nightgate.yml"]


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("amount < 9", "amout < 9", "amout"),
        ("amount < 9", "amount <", "does not parse"),
        ("amount < 9", "land > 9", "VARCHAR"),
        ("amount < 9", "nonesuch(amount)", "nonesuch"),
        ("where: amount > 0", "where: amout > 0", "amout"),
        ("sum(total), by", "sum(totl), by", "totl"),
        ("metric: sum(amount), by", "metric: amount, by", "GROUP BY"),
        ("published.stock_history", "published.stok", "stok"),
        (LAST_CHECK, "{type: sql, query: FROM read_csv('x.csv')}", "read_csv"),
        (LAST_CHECK, "{type: pattern, column: land, regex: '('}", "missing )"),
        (LAST_CHECK, "{type: accepted_values, column: day, values: [soon]}", "soon"),
        (LAST_CHECK, "{type: freshness, column: amount, max_age: 1d}", "holds no time"),
        ("sum(amount) AS total", "sum(amout) AS total", "the model by_land"),
        ("grain: [land]", "grain: [lands]", "Did you mean `land`"),
        ("max(total)", "max(amount)", "amount"),
        ("sum(amount * 1)", "sum(amout)", "the metric revenue"),
        ("date: day", "date: night", "night"),
    ],
)
def test_validate_reports_error_once_with_line(workspace, old, new, expected):
    [problem] = find_problems(workspace, old, new)
    line = PROJECT[: PROJECT.index(old)].count("\n") + 1
    assert (problem.level, problem.where) == (
        "error",
        f"{workspace.directory}/nightgate.yml, line {line}",
    )
    assert expected in problem.message
    assert workspace.run_command("validate") == 2


@pytest.mark.parametrize(
    ("check", "expected"),
    [
        ("{type: sql, query: FROM customers WHERE region = 'x'}", "until customers declares"),
        ("{type: sql, query: FROM published.stock WHERE item > 1}", "until stock declares"),
        ("{type: sql, query: SELECT lower(region) AS region FROM customers}", "until customers"),
        ("{type: not_null, column: amout}", "Did you mean `amount`"),
    ],
)
def test_validate_warns_when_export_is_needed(workspace, check, expected):
    [problem] = find_problems(workspace, LAST_CHECK, check)
    assert problem.level == "warning" and expected in problem.message
    assert (workspace.run_command("validate"), workspace.run_command("validate", "--strict")) == (
        0,
        2,
    )


@pytest.fixture(scope="module")
def editor():
    schema = json.loads(json.dumps(build_project_schema()))
    jsonschema.Draft202012Validator.check_schema(schema)
    return jsonschema.Draft202012Validator(schema)


def test_schema_accepts_valid_project(editor):
    editor.validate(yaml.safe_load(PROJECT))
    editor.validate(yaml.safe_load(PROJECT.replace("window: 14", "window: '${WINDOW}'")))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("timezone", "time_zone"),
        ("mode: snapshot", "mode: replace"),
        ("    grain: [id]\n", ""),
        ("land: text\n", "land: varchar\n"),
        ("type: range", "type: ranges"),
        ("type: range, ", ""),
        ("min: 0, where", "minimum: 0, where"),
        (", max_age: 2d", ""),
        ("max_age: 2d", "max_age: soon"),
        ("window: 14", "window: 0"),
        ("[unit_change,", "[unit,"),
        ("metric: max(total)", "sql: max(total)"),
    ],
)
def test_schema_rejects_invalid_project(workspace, editor, old, new):
    broken = PROJECT.replace(old, new)
    workspace.write("nightgate.yml", broken)
    assert workspace.run_command("validate") == 2
    assert not editor.is_valid(yaml.safe_load(broken))


def test_schema_includes_plugins_when_project_is_invalid(workspace):
    workspace.write("own.py", "import nightgate\nclass Odd(nightgate.RowCheck):\n    type = 'odd'")
    workspace.write_suite("grain: 7\nmode: wrong", top="plugins: [own]")
    words = [sys.executable, "-m", "nightgate", "schema"]
    done = subprocess.run(words, cwd=workspace.directory, capture_output=True, check=True)
    assert "odd" in json.loads(done.stdout)["$defs"]["AnyCheck"]["properties"]["type"]["enum"]


def test_junit_fails_only_blocking_results(workspace):
    workspace.write_suite("""
        grain: []
        checks:
          - {type: accepted_values, column: a, values: [x], name: fails}
          - {type: accepted_values, column: a, values: [x], name: warns, severity: warn}
          - {type: expression, sql: nothing, name: broken}
          - {type: history, metric: count(*), name: skipped}""")
    files, report = (
        [workspace.write("a.csv", "a\n<&]]>\n"), workspace.write("b.csv", "a\nx\n")],
        "o/j.xml",
    )
    for _ in range(2):
        assert (
            workspace.run_command("check", "d", *files, "--junit", workspace.directory / report)
            == 1
        )
    root = ElementTree.parse(workspace.directory / report).getroot()
    assert [root.get(key) for key in ("failures", "errors", "skipped")] == ["1", "2", "2"]
    assert [suite.get("failures") for suite in root] == ["1", "0"]
    assert "<&]]>" in root.find(".//testcase[@name='fails']/failure").text
    assert "Warning" in root.find(".//testcase[@name='warns']/system-out").text


def test_junit_never_overwrites_export(workspace):
    first, second = (workspace.write_suite().write(name, "id\n1\n") for name in ("a.csv", "b.csv"))
    assert workspace.run_command("check", "d", "--junit", first, second) == 2
    assert first.read_text() == "id\n1\n"


@given(st.text(st.characters() | st.sampled_from('\x00\x1b\ud800\uffff<&"')))
def test_junit_escapes_any_text(tmp_path_factory, text):
    file = tmp_path_factory.getbasetemp() / "any.xml"
    result = CheckResult(text, text, "error", "fail", 1, text)
    write_junit([(text, Report(text, None, "quarantined", 1, [result], notes=[text]))], file)
    assert ElementTree.parse(file).getroot().get("failures") == "1"


@pytest.mark.parametrize(
    ("check", "expected"),
    [
        ("{type: expression, sql: status <= customer}", "`status` and `customer`"),
        ("{type: not_null, column: id, where: status > item}", "`status` and `item`"),
        ("{type: metric, metric: count_if(status > item), max: 0}", "as text"),
        ("{type: sql, query: SELECT status AS a FROM orders WHERE a > item;}", "`status`"),
        ("{type: reconcile, metric: count(*), to: customers, to_where: id < id}", "as text"),
        ("{type: relationships, column: land, to: billing, field: lands}", "Did you mean `land`"),
        ("{type: relationships, columns: [id], to: orders, fields: [idd]}", "Did you mean `id`"),
        ("{type: reconcile, metric: count(*), to: billing, by: {land: lnd}}", "mean `land`"),
        ("{type: not_null, column: idd}", "Did you mean `id`"),
    ],
)
def test_validate_warns_on_text_ordering_and_similar_names(workspace, check, expected):
    [problem] = find_problems(workspace, LAST_CHECK, check)
    assert problem.level == "warning" and expected in problem.message


@pytest.mark.parametrize(
    "check",
    [
        "{type: expression, sql: id < land AND status <> item}",
        "{type: expression, sql: status::INT < item::INT}",
        "{type: sql, query: 'SELECT count(id) a, count(item) b FROM orders HAVING a < b OR b < a'}",
    ],
)
def test_validate_accepts_ordering_of_known_types(workspace, check):
    assert find_problems(workspace, LAST_CHECK, check) == []


def test_validate_infers_model_column_types(workspace):
    check = "{type: expression, sql: total <= total AND land <= land}"
    assert find_problems(workspace, "{type: metric, metric: max(total), min: 0}", check) == []
