import json
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq

from nightgate.tools.backtest.drill import DrillResult, Trial, run_drill
from nightgate.tools.backtest.replay import open_replay
from nightgate.tools.backtest.summary import count_check_statuses, summarize_backtest

VOLUME = "grain: [id]\nchecks: [{type: history, name: volume, metric: count(*)}]"


def open_range(workspace, first, last, *progress):
    bounds = workspace.get_date(first), workspace.get_date(last)
    return open_replay(workspace.gate.load_project(), "d", *bounds, *progress)


def run_backtest(workspace, first, last, *progress):
    with open_range(workspace, first, last, *progress) as replay:
        return replay.reports


def join_outcomes(reports):
    return " ".join(report.outcome for report in reports)


def build_range_options(workspace, first, last):
    return ["--from", str(workspace.get_date(first)), "--to", str(workspace.get_date(last))]


def test_backtest_matches_run_and_ignores_store(workspace):
    workspace.write_suite(VOLUME).write_row_counts(10, 10, 10, 2, 2, 10)
    before = run_backtest(workspace, 1, 7)
    assert not workspace.home.exists()
    assert [r.checks for r in before] == [r.checks for r in workspace.run(1, 7)]
    assert join_outcomes(before).split()[3:] == [
        "quarantined",
        "quarantined",
        "published",
        "missing",
    ]
    assert join_outcomes(run_backtest(workspace, 4, 5)) == "published published"
    assert not any(r.next_commands or "dashboard" in str(r.notes) for r in before)


def test_backtest_disables_settle_restatement_and_report_only(workspace):
    workspace.write_suite(
        f"{VOLUME}\nreport_only: true\nrestate_days: 9000\nsettle: 1h"
    ).write_row_counts(9, 9, 9, 1)
    for export in workspace.directory.glob("*.csv"):
        export.touch()
    reports = run_backtest(workspace, 1, 4)
    assert join_outcomes(reports) == "published published published quarantined"
    assert not any(report.provisional for report in reports)


def test_backtest_replays_dependencies_first(workspace):
    workspace.write(
        "nightgate.yml",
        """datasets:
          d:
            export: d_{date}.csv
            grain: []
            checks: [{type: relationships, column: id, to: e, field: id}]
          e: {export: "e_{date}.csv", grain: []}""",
    )
    for day, key in ((1, "1"), (2, "9")):
        workspace.write_export(day, f"id\n{key}\n")
        workspace.write_export(day, f"id\n{day}\n", "e")
    assert join_outcomes(run_backtest(workspace, 1, 2)) == "published quarantined"


def test_summary_counts_loads(workspace):
    workspace.write_suite(VOLUME).write_row_counts(10, 10, 10, 2, 2, 10)
    reports = run_backtest(workspace, 1, 7)
    name, counts = next(iter(count_check_statuses(reports).items()))
    assert (name, counts) == ("volume", {"skipped": 3, "fail": 2, "alone": 2, "pass": 1})
    summary = summarize_backtest("d", reports)
    assert "6 nights of d data" in summary and "4 nights would have reached" in summary
    assert "Stopped from 4 January 2026 to 5 January 2026" in summary and "1 other night" in summary
    assert "nothing was tested" in summarize_backtest("d", reports[-1:])


def test_backtest_json_prints_reports_without_prefect(workspace):
    workspace.write_suite(VOLUME).write_row_counts(10, 10, 10, 2)
    script = (
        "import sys; from nightgate.cli.main import execute_command;"
        "status = execute_command(sys.argv[1:]);"
        "sys.exit(9 if 'prefect' in sys.modules else status)"
    )
    arguments = [
        sys.executable,
        "-c",
        script,
        "backtest",
        "d",
        *build_range_options(workspace, 1, 4),
        "--json",
    ]
    process = subprocess.run(arguments, cwd=workspace.directory, capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (1, "")
    assert [json.loads(line)["rows"] for line in process.stdout.splitlines()] == [10, 10, 10, 2]


def test_backtest_rejects_undated_export(workspace, capsys):
    workspace.write_suite("export: d.csv\ngrain: []")
    assert workspace.run_command("backtest", "d", *build_range_options(workspace, 1, 2)) == 2
    assert "no {date}" in capsys.readouterr().err


def get_trials(workspace, last):
    with open_range(workspace, 1, last) as replay:
        return {trial.fault: trial for trial in run_drill(replay).trials}


def test_drill_suggestions_detect_faults_without_false_positives(workspace, capsys):
    suite = "export: d_{date}.parquet\ngrain: [id]\nchecks:\n"
    workspace.write_suite(suite)
    for day in range(1, 7):
        rows = [
            {"id": f"{day}-{i}", "order": i + 0.5, "land": ["NO", "a, b"][i % 2]} for i in range(20)
        ]
        pq.write_table(
            pa.Table.from_pylist(rows), workspace.directory / f"d_{workspace.get_date(day)}.parquet"
        )
    assert (
        workspace.run_command("backtest", "d", *build_range_options(workspace, 1, 6), "--drill")
        == 0
    )
    lines = capsys.readouterr().out.splitlines()
    assert any("order is 100 times" in line and "GETS THROUGH" in line for line in lines)
    workspace.write_suite(suite + "\n".join(line for line in lines if line.startswith("      ")))
    assert set(join_outcomes(run_backtest(workspace, 1, 6)).split()) == {"published"}
    assert [fault for fault, trial in get_trials(workspace, 6).items() if not trial.stopped] == []


def test_drill_suggestions_omit_noisy_checks_and_private_values(workspace):
    workspace.write_suite("grain: [id]\ncolumns: {name: {private: true}}")
    for day in range(1, 4):
        rows = [f"{day}-{i},Ada,{'' if day == i == 1 else 'x'}" for i in range(12)]
        header, suffix = ("id,name,note,late", ",y") if day > 1 else ("id,name,note", "")
        lines = [header, *(row + suffix for row in rows)]
        workspace.write_export(day, "\n".join(lines))
    trials = get_trials(workspace, 3)
    blanked = trials["note is blank in half the rows"].remedies
    assert blanked[0] == "{type: null_rate, column: note, max_percent: 10}"
    assert "column: late" not in str(trials) and "Ada" not in str(trials)


def test_drill_result_serializes_documented_keys():
    result = DrillResult(["2026-01-01"], [Trial("fault", False, [], ["check"])], ["volume"])
    trial = {"fault": "fault", "stopped": False, "stopped_by": [], "remedies": ["check"]}
    assert result.to_dict() == {"nights": ["2026-01-01"], "trials": [trial], "skipped": ["volume"]}


def test_drill_requires_published_load(workspace, capsys):
    workspace.write_suite()
    assert (
        workspace.run_command("backtest", "d", *build_range_options(workspace, 1, 2), "--drill")
        == 3
    )
    assert "No faults were planted" in capsys.readouterr().out


def test_drill_skips_warm_up_loads(workspace, capsys):
    workspace.write_suite(VOLUME).write_row_counts(10, 10, 10, 10)
    assert get_trials(workspace, 4)["The export stops after 40% of its rows"].stopped_by == [
        "volume"
    ]
    workspace.run_command("backtest", "d", *build_range_options(workspace, 1, 2), "--drill")
    assert "replay more nights: volume" in capsys.readouterr().out


def test_backtest_out_writes_html(workspace):
    workspace.write_suite(VOLUME).write_row_counts(10, 10)
    assert (
        workspace.run_command(
            "backtest",
            "d",
            *build_range_options(workspace, 1, 2),
            "--out",
            workspace.directory / "out",
        )
        == 0
    )
    assert "We replayed 2 nights" in (workspace.directory / "out/index.html").read_text()


def test_backtest_caches_only_undated_references(workspace):
    checks = [f"{{type: relationships, column: id, to: {to}, field: id}}" for to in ("one", "each")]
    top = "references: {one: {path: one.csv}, each: {path: 'each_{date}.csv'}}"
    workspace.write_suite(f"grain: []\nchecks: [{', '.join(checks)}]", top)
    one = workspace.write("one.csv", "id\n1\n2\n3\n")
    for day, allowed in enumerate([1, 1, 3, 4], 1):
        workspace.write_export(day, f"id\n{day}\n")
        workspace.write_export(day, f"id\n{allowed}\n", dataset="each")

    def delete_reference(phase, completed, total):
        if completed == 1:
            one.unlink()

    reports = run_backtest(workspace, 1, 4, delete_reference)
    failed = [[(result.name, result.status) for result in report.failed] for report in reports]
    assert failed == [[], [("id in each", "fail")], [], [("id in one", "fail")]]
