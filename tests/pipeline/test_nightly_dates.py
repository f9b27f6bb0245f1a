import os
from datetime import UTC, date, datetime, timedelta

import pytest

from nightgate.core.errors import UsageError
from nightgate.pipeline import maintenance, planning
from nightgate.pipeline.context import RunContext
from nightgate.pipeline.export_changes import SIGNATURES_PREFIX


def get_day_number(offset):
    """Return the day number of today plus `offset` days."""
    return (datetime.now(UTC).date() - date(2026, 1, 1)).days + 1 + offset


def test_future_date_is_rejected_except_by_check(workspace):
    workspace.write_suite()
    assert workspace.load(get_day_number(1), "id\n1\n").outcome == "published"
    day_number = get_day_number(3)
    for action in (
        lambda: workspace.run(day_number),
        lambda: workspace.run(get_day_number(0), day_number),
        lambda: workspace.rerun(day_number),
        lambda: workspace.gate.run("d", date=workspace.get_date(day_number)),
        lambda: workspace.gate.release("d", workspace.get_date(day_number), "typo"),
    ):
        with pytest.raises(UsageError, match="more than one day after today"):
            action()
    assert workspace.check("id\n2\n", day_number).passed


def test_stored_future_snapshot_is_not_fresh(workspace):
    today, future = get_day_number(0), get_day_number(365)
    workspace.write_suite("grain: [id]\nmode: snapshot").load(future, "id\n1\n", current_day=future)
    assert f"retract d {workspace.get_date(future)}" in workspace.load(today, "id\n2\n").notes[-1]
    assert workspace.gate.status()[0].state == "stale"
    workspace.gate.retract("d", workspace.get_date(future), "typo")
    assert workspace.query("SELECT id FROM d") == [("2",)]
    assert workspace.gate.status()[0].state == "fresh"


def test_plan_run_with_expired_dates_writes_nothing(workspace):
    workspace.write_suite("grain: [id]\ncatch_up_days: 1").write_row_counts(1, 1, 1, 1, 1)
    workspace.run(1)
    project = workspace.gate.load_project()
    store = maintenance.open_store(project)
    last_event = store.ledger.get_last_event_id()
    planning.plan_run(RunContext(project, store, datetime(2026, 1, 5, 12, tzinfo=UTC)))
    assert store.ledger.get_last_event_id() == last_event
    assert workspace.run_for_outcomes(current_day=5) == "missing missing published published"
    assert workspace.run_for_outcomes(current_day=5) == "published"


def test_clock_one_year_ahead_leaves_no_missing_dates(workspace):
    today = get_day_number(0)
    workspace.write_suite("grain: [id]\ncatch_up_days: 1").load(today, "id\n1\n")
    reports = workspace.run(current_day=today + 365)
    assert [report.outcome for report in reports] == ["missing"] * 3
    assert "Check the system clock" in reports[0].notes[0]
    assert len(workspace.run(current_day=today + 365)) == 2
    assert workspace.gate.status()[0].state == "fresh"
    assert workspace.run_for_outcomes() == "published"
    assert [report.outcome for report in workspace.gate.loads()] == ["published"]
    assert workspace.query("SELECT outcome FROM nightgate.loads") == [("published",)]
    ledger = maintenance.read_store(workspace.gate.load_project()).ledger
    assert list(ledger.iter_loads_before("d", date.max, "missing")) == []


def test_nightly_run_restates_export_changed_after_publish(workspace):
    workspace.write_suite("grain: [id]\ncolumns: {amount: integer}").write_export(
        1, "id,amount\n1,12"
    )
    workspace.run(current_day=1)
    workspace.write_export(1, "id,amount\n1,1250\n")
    workspace.write_row_counts(1, first=2)
    assert workspace.run_for_outcomes(current_day=2) == "published published"
    assert workspace.query("SELECT amount FROM d WHERE id = '1'") == [(1250,)]
    assert workspace.run_for_outcomes(current_day=2) == "published"


def test_nightly_run_without_signatures_compares_mtime(workspace):
    workspace.write_suite().write_row_counts(1, 1, 1)
    workspace.run(1, 2)
    maintenance.open_store(workspace.gate.load_project()).ledger.set_setting(
        SIGNATURES_PREFIX + "d", None
    )
    path = workspace.write_export(1, "id,amount\nx,1\n")
    os.utime(path, ((datetime.now(UTC) + timedelta(seconds=5)).timestamp(),) * 2)
    assert [report.date.day for report in workspace.run(current_day=3)] == [1, 3]


def test_nightly_run_ignores_deleted_part(workspace):
    workspace.write_suite("export: d_{date}*.csv\ngrain: [id]").write_row_counts(1, 1)
    part = workspace.write("d_2026-01-01_2.csv", "id,amount\nx,1\n")
    workspace.run(current_day=1)
    part.unlink()
    assert [report.date.day for report in workspace.run(current_day=2)] == [2]


def test_unexpected_subdirectory_holds_load_until_refetch(workspace):
    workspace.write_suite("export: dt={date}\ngrain: [id]").write("dt=2026-01-01/a.csv", "id\n1\n")
    late = workspace.write("dt=2026-01-01/late/b.csv", "id\n2\n")
    assert "`late`" in workspace.find_result(workspace.run(1)[0], "readable").message
    assert workspace.rerun(1)[0].outcome == "quarantined"
    with pytest.raises(UsageError, match="cannot be released"):
        workspace.gate.release("d", workspace.get_date(1), "try")
    late.rename(late.parent.with_name("b.csv"))
    assert workspace.rerun(1, refetch=True)[0].rows == 2
