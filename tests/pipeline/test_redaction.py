"""Private values and the values of variables stay out of alerts and of what dashboards can read."""

from dataclasses import replace

import pyarrow.parquet as pq
import pytest

from nightgate import Aggregate, Check, Finding, judge
from nightgate.checks.results import SOURCE_KEYS, CheckResult, Report
from nightgate.pipeline.redaction import redact_report

SECRET = "s3cr3t-salt"
PEOPLE = "grain: [id]\ncolumns: {salary: {type: integer, private: %s}, amount: integer}\n"
CUSTOMERS = """
references:
  customers: {path: customers.csv, columns: {email: {private: %s}}}
models:
  sales: {grain: [], sql: "%s"}
"""
JOIN = "FROM d JOIN customers USING (id)"


def read_public_text(workspace):
    """Return everything that a dashboard user can read, including superseded files."""
    texts = [
        str(pq.read_table(path).to_pylist()) for path in workspace.home.glob("tables/**/*.parquet")
    ]
    texts += [path.read_text("latin-1") for path in workspace.home.glob("warehouse.*")]
    return " ".join([*texts, str(workspace.query("SELECT sql FROM duckdb_views()"))])


def read_system_text(workspace):
    paths = workspace.home.glob("tables/nightgate.*/**/*.parquet")
    return str([pq.read_table(path).to_pylist() for path in paths])


def contains_salary(*values):
    return "424242" in str(values).replace(",", "")


@pytest.mark.parametrize(
    "check",
    [
        "{type: metric, metric: max(salary), max: 100}",
        "{type: metric, metric: max(d.salary), max: 100, name: top, where: id > '0'}",
        "{type: history, metric: sum(salary), min_history: 1}",
        "{type: history, metric: max(salary), min_history: 1, by: amount}",
        "{type: reconcile, metric: max(salary), to: pay, reference: '0'}",
        "{type: reconcile, metric: max(amount), to: pay, reference: 'max(salary::int)'}",
    ],
)
def test_private_measurement_is_hidden_everywhere(workspace, webhook, check):
    workspace.write("pay.csv", "salary\n424242\n")
    top = f"alerts: ['{webhook.url}']\nreferences: {{pay: {{path: pay.csv}}}}"
    workspace.write_suite(PEOPLE % "true" + f"checks: [{check}]", top).load(
        1, "id,salary,amount\n1,5,1\n"
    )
    quarantined = workspace.load(2, "id,salary,amount\n2,424242,1\n")
    assert quarantined.outcome == "quarantined"
    released = workspace.gate.release("d", workspace.get_date(2), "confirmed")
    assert not contains_salary(quarantined, released, webhook.received, read_system_text(workspace))


def test_column_made_private_later_hides_stored_measurements(workspace, webhook):
    checks = """checks:
  - {type: metric, metric: max(salary), min: 0, name: top}
  - {type: metric, metric: count(distinct salary), min: 0, name: grades}
  - {type: metric, metric: sum(amount) FILTER (salary > 0), min: 0, name: paid}"""
    top = f"alerts: ['{webhook.url}']"
    workspace.write_suite(PEOPLE % "false" + checks, top).load(1, "id,salary,amount\n1,424242,7\n")
    assert contains_salary(read_system_text(workspace))
    report = workspace.write_suite(PEOPLE % "true" + checks, top).gate.show(
        "d", workspace.get_date(1)
    )
    assert not contains_salary(report, read_system_text(workspace))
    query = "SELECT name, value FROM nightgate.measurements WHERE high IS NULL AND low = 0"
    assert sorted(workspace.query(query)) == [("grades", 1), ("paid", 7)]
    workspace.gate.retract("d", workspace.get_date(1), "wrong")
    assert "was retracted" in str(webhook.received)
    assert not contains_salary(webhook.received)


@pytest.mark.parametrize(
    ("sql", "email"),
    [
        (f"SELECT d.*, region {JOIN}", "dropped"),
        ("WITH c AS (FROM customers) SELECT region FROM d JOIN c USING (id)", "dropped"),
        (f"SELECT * EXCLUDE (email) {JOIN}", "null"),
        ("SELECT z AS region FROM d JOIN customers c(id, y, z) USING (id)", "null"),
        (f"SELECT region {JOIN} WHERE email LIKE 's%'", "kept"),
        (f"SELECT * {JOIN}", "kept"),
    ],
)
@pytest.mark.parametrize("initially_private", ["true", "false"])
def test_reference_omits_unread_private_columns(workspace, sql, email, initially_private):
    workspace.write("customers.csv", f"id,email,region\n1,{SECRET},north\n")
    workspace.write_suite(top=CUSTOMERS % (initially_private, sql)).load(1, "id\n1\n")
    workspace.write_suite(top=CUSTOMERS % ("true", sql)).gate.status()
    values = {"dropped": (), "null": (None,), "kept": (SECRET,)}[email]
    assert workspace.query("FROM customers") == [("1", *values, "north")]
    assert workspace.query("SELECT region FROM sales") == [("north",)]
    assert (SECRET in read_public_text(workspace)) == (email == "kept")


def test_changed_model_gets_dropped_reference_column_back(workspace):
    workspace.write("customers.csv", f"id,email,region\n1,{SECRET},north\n")
    workspace.write_suite(top=CUSTOMERS % ("true", f"SELECT region {JOIN}")).load(1, "id\n1\n")
    workspace.write_suite(top=CUSTOMERS % ("true", f"SELECT email {JOIN}")).run(1)
    assert workspace.query("FROM sales") == [(SECRET,)]


SALTED_SUITE = """
grain: [id]
checks:
  - {type: expression, sql: "id  <>  '${SALT}'"}
  - {type: sql, query: "FROM d WHERE id = '${SALT}'"}
  - {type: metric, metric: "count(id || '${SALT}')", where: "id <> '${SALT}'", min: 1}
"""
SALTED_VIEWS = """
models:
  hashed: {sql: "SELECT length(id || '${SALT}') AS n, _load_date FROM d", grain: []}
  total: {sql: SELECT sum(n) AS n FROM hashed, grain: []}
metrics:
  size: {table: d, versions: [{sql: "sum(length('${SALT}'))", effective: 2026-01-01}]}
"""


def test_sql_variable_is_not_published(workspace, monkeypatch):
    monkeypatch.setenv("SALT", SECRET)
    report = workspace.write_suite(SALTED_SUITE, SALTED_VIEWS).load(1, "id\n1\n")
    assert SECRET not in str(report)
    assert workspace.query("FROM total") == [(12,)]
    workspace.load(2, "id\n22\n")
    assert workspace.query("FROM total") == [(25,)]
    workspace.gate.retract("d", workspace.get_date(1), "wrong")
    assert workspace.query("FROM total") == [(13,)]
    assert workspace.query("SELECT date, value FROM metrics.size") == [(workspace.get_date(2), 11)]
    assert SECRET not in read_public_text(workspace)
    assert ("id <> '${SALT}'",) in workspace.query("SELECT check_name FROM nightgate.check_results")
    assert workspace.run_command("verify") == 0


def test_sql_variable_is_removed_from_existing_store(workspace, monkeypatch):
    monkeypatch.setenv("SALT", SECRET)
    expanded = (text.replace("${SALT}", SECRET) for text in (SALTED_SUITE, SALTED_VIEWS))
    workspace.write_suite(*expanded).load(1, "id\n1\n")
    assert SECRET in read_public_text(workspace)
    workspace.write_suite(SALTED_SUITE, SALTED_VIEWS).gate.status()
    assert SECRET not in read_public_text(workspace)
    assert workspace.query("FROM total") == [(12,)]


def test_plugin_check_on_private_column_hides_measurement():
    class Highest(Check):
        def measure(self, load):
            return Aggregate("max(salary)")

        def judge(self, measured, night):
            return Finding(1, f"The highest is {measured}.", {"value": measured})

    Highest.type = "highest"
    suite = {"columns": {"salary": {"private": True}}, "checks": [Highest()]}
    report = judge([{"salary": 424242}], suite)
    assert [result.status for result in report.failed] == ["fail"]
    assert not contains_salary(report)


STORED_CHECKS = """checks:
  - {type: history, metric: count(*), min_history: 1}
  - {type: history, metric: sum(amount), min_history: 1, by: id}
  - {type: metric, metric: sum(amount), min: 0, name: total}
  - {type: range, column: amount, max: 5, severity: warn}
  - {type: metric, metric: max(salary), min: 0}
  - {type: range, column: salary, max: 5, severity: warn}
  - {type: metric, metric: min(salary), min: 0, name: changed}
  - {type: range, column: salary, max: 6, severity: warn, name: moved}
  - {type: metric, metric: avg(salary), min: 0, name: renamed}"""


def test_result_without_sources_keeps_public_values(workspace):
    workspace.write_suite(PEOPLE % "false" + STORED_CHECKS).load(1, "id,salary,amount\n1,1,1\n")
    stored = workspace.load(2, "id,salary,amount\n1,424242,70\n").to_dict()
    for result in stored["checks"]:
        for key in SOURCE_KEYS:
            del result[key]
    report = Report.from_dict(stored)
    checks = STORED_CHECKS.replace("min(salary)", "min(amount)").replace("renamed", "other")
    checks = checks.replace("salary, max: 6", "amount, max: 6")
    project = workspace.write_suite(PEOPLE % "true" + checks).gate.load_project()
    redacted = redact_report(project, report)
    expected = [result for result in report.checks if not contains_salary(result)]
    assert len(expected) == len(report.checks) - 5
    actual = {result.name: (result.message, result.details) for result in redacted.checks}
    assert all(actual[result.name] == (result.message, result.details) for result in expected)
    assert not contains_salary(redacted)
    assert redact_report(project, redacted) == redacted


def test_retraction_note_is_redacted_for_any_wording(workspace):
    project = workspace.write_suite(PEOPLE % "true").gate.load_project()
    result = CheckResult("m: x", "range", "error", "fail", 1, "1 row: 424242", table="m")
    notes = ["rows 2 to 1", "tables d, m", f"Any wording: {result.message}", "m has 1 row"]
    unknown = Report("d", workspace.get_date(1), "retracted", notes=notes)
    known = Report.from_dict(replace(unknown, quoted_results=[result]).to_dict())
    for report in (unknown, known):
        redacted = redact_report(project, report)
        assert redacted.notes[:2] == notes[:2]
        assert not contains_salary(redacted)
    assert redact_report(project, known).notes[-1] == notes[-1]


def test_retraction_note_hides_column_made_private_later(workspace):
    checks = "[{type: sql, query: SELECT salary FROM m WHERE (SELECT count(*) FROM m) = 1}]"
    top = f"models: {{m: {{sql: SELECT salary FROM d, grain: [], checks: {checks}}}}}"
    workspace.write_suite(PEOPLE % "false", top).load(1, "id,salary,amount\n1,5,1\n2,6,1\n")
    workspace.load(2, "id,salary,amount\n3,424242,1\n")
    assert contains_salary(workspace.gate.retract("d", workspace.get_date(1), "wrong").notes)
    report = workspace.write_suite(PEOPLE % "true", top).gate.show("d", workspace.get_date(1))
    assert not contains_salary(report)
