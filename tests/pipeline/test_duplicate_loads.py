import gzip
import shutil

import pytest

from nightgate.pipeline.maintenance import read_store

SUITE = "grain: []\ncolumns: {n: integer}\nchecks: [{type: range, column: n, min: 0}]"
ROWS = "id,n\na,1\nb,\nc,3\n"
SAME_ROWS = {
    "gzip": gzip.compress(ROWS.encode()),
    "crlf": ROWS.replace("\n", "\r\n"),
    "row order": "id,n\nc,3\na,1\nb,\n",
    "column order": "n,id\n1,a\n,b\n3,c\n",
}


@pytest.mark.parametrize("export", SAME_ROWS.values(), ids=SAME_ROWS)
def test_run_and_rerun_with_same_rows_keep_retraction(workspace, export):
    workspace.write_suite(SUITE).load(1, ROWS)
    assert "already published" in workspace.load(1, export).notes[0]
    workspace.gate.retract("d", workspace.get_date(1), "wrong")
    assert (
        workspace.run_for_outcomes(1) == workspace.rerun(1, refetch=True)[0].outcome == "retracted"
    )
    workspace.write_export(1, ROWS)
    assert workspace.rerun(1, refetch=True)[0].outcome == "retracted"
    assert workspace.query("SELECT count(*) FROM d") == [(0,)]


def test_run_with_same_rows_keeps_discard_after_suite_change(workspace):
    workspace.write_suite(SUITE).load(1, "id,n\na,-1\nb,x\n")
    workspace.gate.discard("d", workspace.get_date(1), "wrong")
    workspace.write_suite("grain: []")
    assert workspace.load(1, "id,n\nb,x\na,-1\n").outcome == "discarded"
    assert workspace.load(1, "id,n\nb,y\na,-1\n").outcome == "published"


def test_run_with_replaced_rows_keeps_correction(workspace):
    workspace.write_suite(SUITE).load(1, ROWS)
    workspace.load(1, "id,n\na,3\nb,\nc,1\n")
    assert "already replaced" in workspace.load(1, SAME_ROWS["crlf"]).notes[0]
    assert workspace.query("SELECT n FROM d WHERE id = 'a'") == [(3,)]


def test_run_with_same_rows_as_held_load_evaluates_again(workspace):
    workspace.write_suite(SUITE).load(1, "id,n\na,-1\n")
    workspace.load(1, "id,n\r\na,-1\r\n")
    assert workspace.write_suite("grain: []").run_for_outcomes(1) == "published"


def test_run_with_same_rows_keeps_pruned_retraction(workspace):
    workspace.write_suite(SUITE, top="keep_days: 30").load(1, ROWS)
    workspace.gate.retract("d", workspace.get_date(1), "wrong")
    shutil.rmtree(workspace.home / "quarantine/d")
    assert workspace.load(1, SAME_ROWS["row order"]).outcome == "retracted"
    assert workspace.load(1, ROWS.replace("3", "4")).outcome == "published"


@pytest.mark.parametrize("export", SAME_ROWS.values(), ids=SAME_ROWS)
def test_repeat_with_same_rows_fails(workspace, export):
    workspace.write_suite(SUITE).load(1, ROWS)
    assert workspace.get_verdict(workspace.check(export), "repeat") == "fail 1"
    assert workspace.load(2, "id,n\na,3\nb,\nc,1\n").outcome == "published"
    assert workspace.find_result(workspace.load(3, export), "repeat").details == {
        "date": "2026-01-01"
    }


def test_repeat_with_different_multiplicity_passes(workspace):
    workspace.write_suite(SUITE).load(1, "id,n\na,1\na,1\nb,2\n")
    assert workspace.load(2, "id,n\na,1\nb,2\nb,2\n").outcome == "published"


@pytest.mark.parametrize("has_file_counts", [True, False])
@pytest.mark.parametrize(("setting", "expected"), [("latest", ["b"]), ("combine", ["a", "b"])])
def test_second_file_after_single_file_history_holds(workspace, has_file_counts, setting, expected):
    suite = "export: d_{date}*.csv\ngrain: []"
    workspace.write_suite(suite).write_row_counts(1, 1, 1)
    workspace.run(1, 3)
    if not has_file_counts:  # as in a store of the previous release
        ledger = read_store(workspace.gate.load_project()).ledger
        for load in ledger.list_loads("d"):
            ledger.delete_measurements(load)
    workspace.write("d_2026-01-04_2.csv", "id,amount\nb,1\n")
    report = workspace.load(4, "id,amount\na,1\n")
    assert "multiple_files" in workspace.find_result(report, "readable").message
    assert workspace.rerun(4)[0].outcome == "quarantined"
    assert (
        workspace.write_suite(f"{suite}\nmultiple_files: {setting}").rerun(4)[0].outcome
        == "published"
    )
    rows = workspace.query("SELECT id FROM d WHERE day(_load_date) = 4 ORDER BY id")
    assert [id_ for (id_,) in rows] == expected


def test_second_file_after_multipart_history_is_combined(workspace):
    workspace.write_suite("export: d_{date}*.csv\ngrain: []").write_row_counts(1, 1, 1, 1, 1)
    for day_number in (1, 5):
        workspace.write(
            f"d_{workspace.get_date(day_number)}_2.csv", f"id,amount\nextra,{day_number}\n"
        )
    assert [report.rows for report in workspace.run(1, 5) if report.passed] == [2, 1, 1, 1, 2]
