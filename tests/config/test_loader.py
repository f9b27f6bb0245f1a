import pytest

from nightgate.config.loader import load_project
from nightgate.core.errors import UsageError

DATASET_HEADER = "datasets:\n  d:\n    export: d_{date}.csv\n"
VALID = DATASET_HEADER + "    grain: [id]\n"


@pytest.mark.parametrize(
    ("text", "line", "expected_message"),
    [
        (VALID + "    mdoe: append\n", 5, "Did you mean `mode`?"),
        (VALID + "    checks:\n      - type: not_null\n        severty: warn\n", 7, "`severity`"),
        (VALID + "    checks: [{type: notnull, column: a}]\n", 5, "Did you mean `not_null`?"),
        (VALID + "    checks: [{type: range, column: a}]\n", 5, "give `min`, `max` or both"),
        (VALID + "    checks: [{type: range, column: a, min: 5, max: 1}]\n", 5, "above `max`"),
        (VALID + "    checks: [not_null]\n", 5, "needs a `type`"),
        (
            VALID + "    checks: [{type: relationships, column: a, to: e, field: a}]\n",
            5,
            "no table",
        ),
        (VALID + "    grain: [x]\n", 5, "`grain` is repeated from line 4"),
        (VALID + "    checks: [{type: metric, metric: f(a, b)}]\n", 5, "a value that has a comma"),
        (VALID + "    chekcs:\n", 5, "Did you mean `checks`?"),
        (VALID + "    checks: [{typ: not_null}]\n", 5, "Did you mean `type`"),
        (VALID + "    columns:\n      a: intger\n", 6, "Did you mean `integer`?"),
        (VALID + "    due: 25:00\n", 5, "24-hour clock"),
        (VALID + "    wait: 10\n", 5, "a number and a unit"),
        (VALID + "\tmode: append\n", 5, "spaces, not tabs"),
        (VALID + "timezone: Europe/Londn\n", 5, "Europe/London"),
        (VALID + "alerts: ['${NIGHTGATE_UNSET}']\n", 5, "NIGHTGATE_UNSET is not set"),
        (VALID + "references: {D: {path: r.csv}}\n", 2, "two tables"),
        (VALID + "models: {m: {grain: [], sql: from m}}\n", 5, "read each other"),
        (VALID + "models: {m: {grain: [], sql: drop table d}}\n", 5, "exactly one SELECT"),
        (VALID + "plugins: [no_such_module]\n", 5, "cannot be imported"),
        (DATASET_HEADER, 2, "`grain` is required"),
        (DATASET_HEADER + "    grain: []\n    mode: upsert\n", 4, "needs a grain"),
        ("datasets:\n  ../d: {export: x, grain: []}\n", 2, "letters, digits"),
        ("dataset: {}\n", 1, "Did you mean `datasets`?"),
        ("", 1, "needs `datasets:`"),
        (VALID.encode() + b"# caf\xe9\n", 5, "Save it as UTF-8"),
    ],
)
def test_load_project_error_includes_line_and_fix(workspace, text, line, expected_message):
    with pytest.raises(UsageError) as raised:
        load_project(workspace.write("nightgate.yml", text))
    assert f"nightgate.yml, line {line}: " in str(raised.value)
    assert expected_message in str(raised.value)


@pytest.mark.parametrize("text", ["a: &a [*a]", "a: " + "[" * 100_000])
def test_load_project_rejects_unbounded_nesting(workspace, text):
    with pytest.raises(UsageError, match=r"recursive anchor|nests deeper"):
        load_project(workspace.write("nightgate.yml", text))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_load_project_accepts_bom_and_crlf(workspace, encoding):
    text = (VALID + "    null_values: [Köln]\n    checks:\n").replace("\n", "\r\n")
    project = load_project(workspace.write("nightgate.yml", text.encode(encoding)))
    assert project.datasets["d"].null_values == ("Köln",)


def test_load_project_variables_anchors_and_relative_paths(workspace, monkeypatch):
    monkeypatch.setenv("WHERE", "store: #1")
    text = "home: ${WHERE}\n" + VALID.replace("d:\n", "d: &d\n") + "  e: {<<: *d, grain: key}\n"
    project = load_project(workspace.write("nightgate.yml", text))
    assert project.home_path == workspace.directory / "store: #1"
    assert (project.datasets["e"].export, project.datasets["e"].grain) == ("d_{date}.csv", ("key",))


def test_check_allows_unset_alert_variable(workspace):
    assert workspace.write_suite(top="alerts: ['${NIGHTGATE_UNSET}']").check("id\n1\n").passed


def test_load_project_accepts_shorthand_values(workspace):
    workspace.write_suite(
        "grain: [code]\nnull_values: NULL\ncolumns: {n: {type: decimal(9, 2), aliases: code}}"
    )
    dataset = workspace.gate.load_project().datasets["d"]
    assert (dataset.columns["n"].type, dataset.null_values) == ("decimal(9,2)", ("NULL",))
    assert dataset.grain == ("n",)


def test_run_redacts_variable_in_export_path(workspace, monkeypatch):
    monkeypatch.setenv("TOKEN", "s3cr3t-token")
    [report] = workspace.write_suite("export: drop/${TOKEN}/{date}.csv\ngrain: []").run(1)
    assert report.notes[0] == "There is no export at drop/${TOKEN}/2026-01-01.csv."
