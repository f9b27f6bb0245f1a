import json
import shlex
import subprocess
import sys
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest

from nightgate.core.errors import UsageError
from nightgate.core.schedule import Schedule

PAID = """
grain: [id]
columns: {n: integer}
checks: [{type: accepted_values, column: s, values: [paid]}]"""


def test_held_load_stores_export_results_and_failing_rows(workspace, capsys):
    text = "Title\n\nid,s,n\n1,paid,1\n2,=1+1,two\n2,paid,3\n"
    report = workspace.write_suite(PAID).load(1, text)
    [evidence_directory] = workspace.home.glob("quarantine/d/2026-01-01/*")
    assert (evidence_directory / "export/d_2026-01-01.csv").read_text() == text
    assert json.loads((evidence_directory / "results.json").read_text())["failed_count"] == 3
    assert workspace.query("SELECT count(*) FROM d") == [(0,)]

    assert (
        workspace.run_command(*shlex.split(report.next_commands[0], comments=True)[1:], "--json")
        == 0
    )
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert sorted((row["_row"], row["n"], row["_reasons"]) for row in rows) == [
        (5, "two", "n is integer; id unique; s accepted values"),
        (6, "3", "id unique"),
    ]
    workspace.run_command(
        "show", "d", "2026-01-01", "--failing-rows", workspace.directory / "rows.csv"
    )
    assert '"\'=1+1"' in (workspace.directory / "rows.csv").read_text()


def test_rerun_reads_held_copy_file_or_export(workspace):
    workspace.write_suite(PAID).load(1, "id,s,n\n1,new,1\n")
    workspace.write_export(1, "id,s,n\n2,newer,1\n")
    [report] = workspace.rerun(1)
    assert "export has changed since it was held" in report.notes[-1]
    assert "new " in workspace.find_result(report, "accepted_values").message
    assert (
        "newer"
        in workspace.find_result(workspace.rerun(1, refetch=True)[0], "accepted_values").message
    )
    assert workspace.rerun(1, files=[workspace.write("fix.csv", "id,s,n\n3,paid,1\n")])[0].passed
    assert "already replaced" in workspace.run(1)[0].notes[0]
    assert workspace.query("SELECT id FROM d") == [("3",)]
    with pytest.raises(UsageError, match="is published"):
        workspace.rerun(1)


def test_rerun_without_date_evaluates_all_held_loads(workspace):
    workspace.write_suite(PAID)
    for day_number in (2, 1):
        workspace.load(day_number, f"id,s,n\n{day_number},new,1\n")
    workspace.write_suite()
    assert [(report.date.day, report.outcome) for report in workspace.rerun()] == [
        (1, "published"),
        (2, "published"),
    ]


def test_restatement_replaces_load_only_if_passing(workspace):
    workspace.write_suite().load(1, "id\n1\n")
    assert workspace.load(1, "id\n2\n2\n", report_only=True).outcome == "quarantined"
    assert workspace.query("SELECT id FROM d") == [("1",)]
    workspace.write_export(1, "id\n1\n")
    assert workspace.rerun(1, refetch=True)[0].outcome == "published"
    assert workspace.load(1, "id\n2\n3\n").notes[0] == "Change: rows from 1 to 2 (+100.0%)."
    assert workspace.query("SELECT id FROM d ORDER BY id") == [("2",), ("3",)]


@pytest.mark.parametrize("text", ["id,n\n1,x\n", "id,n\n1,2,3\n"])
def test_report_only_holds_unreadable_export(workspace, text):
    workspace.write_suite("grain: [id]\nreport_only: true\ncolumns: {n: integer}")
    assert workspace.load(1, text).outcome == "quarantined"


def test_run_with_deleted_export_changes_nothing(workspace):
    workspace.write_suite().load(1, "id\n1\n")
    (workspace.directory / "d_2026-01-01.csv").unlink()
    assert workspace.run_for_outcomes(1, 2) == "published missing"


def test_undated_export_is_read_for_latest_date_only(workspace):
    workspace.write_suite("export: now.csv\ngrain: [id]").write("now.csv", "id\n1\n")
    assert workspace.run_for_outcomes(1, 2, current_day=2) == "missing published"


def test_nightly_run_catches_up_and_records_expired_dates(workspace):
    workspace.write_suite("grain: [id]\ncatch_up_days: 2").write_row_counts(1, 1, 1)
    assert workspace.run_for_outcomes(current_day=1) == "published"
    assert [(report.date.day, report.outcome) for report in workspace.run(current_day=5)] == [
        (2, "missing"),
        (3, "published"),
        (4, "missing"),
        (5, "missing"),
    ]
    workspace.write_row_counts(1, 1, first=5)
    assert workspace.run_for_outcomes(current_day=6) == "missing published published"
    assert workspace.gate.show("d", workspace.get_date(2)).outcome == "missing"


def test_run_with_mistyped_year_leaves_no_gap(workspace):
    workspace.write_suite().write_row_counts(1)
    assert workspace.run_for_outcomes(-9000, current_day=1) == "missing"
    workspace.run(current_day=1)
    assert workspace.gate.status()[0].missing_dates == [workspace.get_date(-9000)]


def test_run_skips_unexpected_dates_without_export(workspace):
    workspace.write_suite("grain: [id]\nexpected: [weekdays]").write_row_counts(1, 1, 1)
    workspace.write_row_counts(1, first=5)
    assert [report.date.day for report in workspace.run(1, 5)] == [1, 2, 3, 5]
    assert workspace.gate.status()[0].missing_dates == []


@pytest.mark.parametrize(
    ("settings", "now", "day"),
    [
        ({"due": "02:00"}, "2026-01-10 06:59", 9),
        ({"due": "02:00"}, "2026-01-10 07:00", 10),
        ({"due": "02:00", "lag_days": 1}, "2026-01-10 07:00", 9),
        ({"expected": ["Mon"]}, "2026-01-10 07:00", 5),
    ],
)
def test_latest_due_date_follows_schedule(settings, now, day):
    timestamp = datetime.fromisoformat(now).replace(tzinfo=UTC)
    assert (
        Schedule(**settings).get_latest_due_date(timestamp, ZoneInfo("America/New_York")).day == day
    )


def test_set_aside_rows_are_counted_and_stored(workspace):
    workspace.write_suite("""
        grain: [id]
        columns: {n: integer}
        checks:
          - {type: range, column: n, min: 0, set_aside: 50%}
          - {type: metric, metric: sum(n), min: 3}""")
    report = workspace.load(1, "id,n\n1,1\n2,-9\n3,2\n4,x\n")
    assert (report.outcome, report.rows, report.rows_set_aside) == ("published", 4, 2)
    assert workspace.get_verdict(report, "range") == "warn 2"
    assert workspace.query("SELECT id FROM d ORDER BY id") == [("1",), ("3",)]
    set_aside_query = (
        f"SELECT id, n FROM '{workspace.home}/quarantine/d/*/*/failing_rows.parquet' ORDER BY id"
    )
    assert workspace.query(set_aside_query) == [("2", "-9"), ("4", "x")]
    report = workspace.load(2, "id,n\n5,-1\n6,-1\n7,9\n")
    assert (report.outcome, report.rows_set_aside) == ("quarantined", 0)


def test_check_stores_nothing_and_never_imports_prefect(workspace):
    workspace.write_suite().write("a.csv", "id\n1\n1\n")
    code = (
        "import sys; from nightgate.cli.main import execute_command;"
        "status = execute_command(['check', 'd', 'a.csv', '--json']);"
        "assert 'prefect' not in sys.modules; sys.exit(status)"
    )
    process = subprocess.run(
        [sys.executable, "-c", code], cwd=workspace.directory, capture_output=True
    )
    assert (process.returncode, process.stderr) == (1, b"")
    assert json.loads(process.stdout)["outcome"] == "quarantined"
    assert not workspace.home.exists()


def test_commands_escape_control_characters_and_reject_bad_input(workspace, capsys):
    workspace.write_suite(PAID).load(1, "id,s,n\n1,\x1b[2J,1\n")
    for arguments in (
        ["show", "d", "2026-01-01"],
        ["loads"],
        ["status"],
        ["sql", "SELECT 1 AS one"],
    ):
        assert workspace.run_command(*arguments) == 0
    output = capsys.readouterr().out
    assert "nightgate rerun d 2026-01-01 --refetch" in output
    assert "The load for 2026-01-01 is held." in output
    assert "\x1b" not in output
    for arguments in (
        ["show", "e", "2026-01-01"],
        ["sql", "DROP VIEW d"],
        ["check", "d", "none.csv"],
    ):
        assert workspace.run_command(*arguments) == 2
