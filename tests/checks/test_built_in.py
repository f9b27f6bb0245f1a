import pytest


def test_readable_failure_reports_line_number(workspace):
    report = workspace.write_suite().load(1, "id,x\n1,a\n2,b,c\n")
    assert (report.outcome, report.rows) == ("quarantined", None)
    assert "line 3" in workspace.find_result(report, "readable").message


@pytest.mark.parametrize(("allow", "outcome"), [("false", "quarantined"), ("true", "published")])
@pytest.mark.parametrize(("suffix", "text"), [("csv", "id\n"), ("csv", ""), ("jsonl", "")])
def test_not_empty_respects_allow_empty(workspace, allow, outcome, suffix, text):
    workspace.write_suite(f"export: d_{{date}}.{suffix}\ngrain: [id]\nallow_empty: {allow}")
    workspace.write(f"d_2026-01-01.{suffix}", text)
    assert workspace.run_for_outcomes(1) == outcome
    assert workspace.query("SELECT id FROM d") == []


def test_schema_fails_for_missing_column(workspace):
    workspace.write_suite("grain: []\nchecks: [{name: c, type: not_null, column: staus}]")
    report = workspace.check("id,status\n1,a\n2,b\n")
    assert (workspace.get_verdict(report, "c"), workspace.get_verdict(report, "schema")) == (
        "fail 2",
        "fail 1",
    )
    assert "Did you mean `status`?" in workspace.find_result(report, "schema").message


def test_schema_warns_once_for_changed_columns(workspace):
    workspace.write_suite().load(1, "id,old\n1,a\n")
    assert (
        workspace.find_result(workspace.load(2, "id,new\n2,b\n"), "schema").message
        == "New: new. Gone: old."
    )
    assert workspace.get_verdict(workspace.load(3, "ID, New \n3,c\n"), "schema") == "pass"
    assert workspace.query("SELECT id, old, new FROM d ORDER BY id") == [
        ("1", "a", None),
        ("2", None, "b"),
        ("3", None, "c"),
    ]


@pytest.mark.parametrize(
    ("mode", "extra", "outcome"),
    [
        ("append", "", "published"),
        ("append", ", where: id > '0'", "quarantined"),
        ("upsert", "", "quarantined"),
    ],
)
def test_user_grain_check_replaces_built_in(workspace, mode, extra, outcome):
    check = f"{{type: unique, column: ID, severity: warn{extra}}}"
    workspace.write_suite(f"grain: [id]\nmode: {mode}\nchecks: [{check}]")
    assert workspace.load(1, "id\n1\n1\n").outcome == outcome


def test_new_keys_compares_with_all_other_dates(workspace):
    workspace.write_suite("grain: [a, b]")
    workspace.load(5, "a,b\na,bc\n1,1\n")
    assert workspace.load(6, "a,b\nab,c\n").passed
    assert workspace.get_verdict(workspace.load(4, "a,b\n1,1\n2,2\n"), "new_keys") == "fail 1"
    assert workspace.load(5, "a,b\n1,1\n").passed


@pytest.mark.parametrize(("mode", "verdict"), [("append", "fail 1"), ("snapshot", "warn 1")])
def test_repeat_detects_identical_export(workspace, mode, verdict):
    workspace.write_suite(f"grain: []\nmode: {mode}").load(1, "v\n1\n")
    assert workspace.get_verdict(workspace.load(2, "v\n1\n"), "repeat") == verdict
    assert workspace.get_verdict(workspace.load(3, "v\n2\n"), "repeat") == "pass"


def test_new_keys_is_exact_over_long_history(workspace):
    def count_published_keys(*ids):
        return workspace.find_result(
            workspace.check("id\n" + "\n".join(ids), day_number=99), "new_keys"
        ).failures

    workspace.write_suite().write_row_counts(*[3] * 20)
    workspace.run(1, 20)
    assert list(workspace.home.glob("keys/d/*/*.arrow"))
    assert count_published_keys(*(f"{index}-1" for index in range(1, 25))) == 20
    workspace.gate.retract("d", workspace.get_date(2), "wrong")
    assert workspace.load(3, "id\n3-0\n2-0\nnew\n").passed
    assert workspace.load(21, "id\n3-1\n").passed
    assert [count_published_keys(key) for key in ("2-0", "2-1", "3-1", "3-2", "new")] == [
        1,
        0,
        1,
        0,
        1,
    ]
    for run in workspace.home.glob("keys/d/*/*.arrow"):
        run.write_text("damaged")
    assert workspace.get_verdict(workspace.load(22, "id\n1-0\n"), "new_keys") == "fail 1"


def test_schema_requires_columns_used_in_check_sql(workspace):
    workspace.write_suite(
        "grain: [id]\nchecks: [{type: not_null, column: id, where: cur = 'note'}]"
    )
    workspace.load(1, "id,cur,note\n1,EUR,a\n")
    assert workspace.get_verdict(workspace.load(2, "id,cur\n2,EUR\n"), "schema") == "warn 1"
    assert workspace.find_result(workspace.load(3, "id,currency\n3,EUR\n"), "schema").details[
        "missing"
    ] == ["cur"]


def test_schema_accepts_load_date_grain_and_aliases(workspace):
    workspace.write_suite(
        "grain: [id, _load_date]\ncolumns: {a: {aliases: b}}\nchecks: [{type: unique, column: b}]"
    )
    assert [workspace.load(index, f"id,b\n1,{index}\n").passed for index in (1, 2)] == [True, True]


@pytest.mark.parametrize(("other", "rows"), [("y,2\nz,3\n", None), ("", 1), ("b,a\n2,y\n", 2)])
def test_schema_requires_same_header_in_all_parts(workspace, other, rows):
    workspace.write_suite("grain: []\ncolumns: {a: text}")
    files = workspace.write("1.csv", "a,b\nx,1\n"), workspace.write("2.csv", other)
    assert workspace.gate.check("d", *files).rows == rows


def test_title_row_with_comma_is_accepted(workspace):
    assert workspace.write_suite().check("Orders, 9 January 2026\nid,amount\n1,2\n").passed
