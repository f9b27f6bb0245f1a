import os
import shutil
import sqlite3
from contextlib import closing

import pytest

from nightgate.api.gate import Gate
from nightgate.pipeline.maintenance import read_store
from nightgate.quarantine.alerts.messages import Alert
from nightgate.warehouse.ledger.database import to_json
from support.released_stores import count_format_1_rows, extract_store, move_to_pending

COUNT = "SELECT count(*) FROM d"


@pytest.fixture
def old_workspace(workspace):
    extract_store(workspace, 1)
    return workspace


def connect_ledger(workspace):
    return closing(sqlite3.connect(workspace.home / "ledger.sqlite", autocommit=True))


def get_table_path(workspace, name):
    return workspace.home / "tables/d" / name


def test_format_1_view_fails_after_migration_and_later_commits(old_workspace):
    assert count_format_1_rows(old_workspace) == 14
    old_workspace.gate.status()
    assert "close-all-connections-and-reconnect" in count_format_1_rows(old_workspace)
    old_workspace.gate.retract("d", old_workspace.get_date(3), "a test")
    assert "close-all-connections-and-reconnect" in count_format_1_rows(old_workspace)
    assert old_workspace.query(COUNT) == [(5,)]


def test_migration_locks_out_connected_format_1_process(old_workspace):
    with connect_ledger(old_workspace) as ledger:
        assert ledger.execute("SELECT value FROM settings WHERE key = 'last_commit'").fetchall()
        old_workspace.gate.status()
        assert ledger.execute("PRAGMA user_version").fetchall() == [(2,)]
        with pytest.raises(sqlite3.OperationalError, match="no such table"):
            ledger.execute("SELECT value FROM settings WHERE key = 'last_commit'")


def test_migration_completes_only_recorded_pending_commit(old_workspace):
    unrecorded = get_table_path(old_workspace, "2026-01-01_000000000026.parquet")
    shutil.copy(get_table_path(old_workspace, "2026-01-03_000000000012.parquet"), unrecorded)
    move_to_pending(old_workspace, "tables/d/*26.parquet", 26)
    move_to_pending(old_workspace, "tables/d/*12.parquet", 12)
    move_to_pending(old_workspace, "quarantine/d/2026-01-03/**/*", 12)
    assert old_workspace.run_command("verify") == 0
    assert old_workspace.query(COUNT) == [(14,)]
    assert not (old_workspace.home / "orphaned").exists()


def test_migration_keeps_outbox_and_adds_metric_sql(old_workspace):
    alert = Alert("d", "d 2026-01-06 is held", ["A line."]).to_dict()
    with connect_ledger(old_workspace) as ledger:
        ledger.execute("INSERT INTO outbox (notice) VALUES (?)", [to_json(alert)])
    store = read_store(old_workspace.gate.load_project())
    assert [fields for _, fields, _ in store.ledger.list_outbox()] == [alert]
    report = old_workspace.gate.show("d", old_workspace.get_date(3))
    assert old_workspace.find_result(report, "rows").metric_sql == "count(*)"


def test_migration_by_second_project_keeps_first_project_views(old_workspace):
    path = old_workspace.write("hr.yml", "datasets: {staff: {export: 's_{date}.csv', grain: []}}")
    Gate(path).note("staff", old_workspace.get_date(1), "a test")
    names = old_workspace.query("SELECT table_name FROM nightgate.status ORDER BY 1")
    assert names == [("by_town",), ("d",), ("latest",), ("staff",), ("stock",)]
    old_workspace.gate.status()
    assert old_workspace.query("SELECT amount FROM by_town") == [(140,)]


def test_migration_reports_damaged_file_and_keeps_it(old_workspace, capsys):
    get_table_path(old_workspace, "2026-01-03_000000000012.parquet").write_text("junk")
    assert old_workspace.run_command("verify") == 1
    assert "d 2026-01-03: its data file is missing" in capsys.readouterr().out
    assert [path.read_text() for path in old_workspace.home.glob("orphaned/*/d/*")] == ["junk"]
    assert old_workspace.run_command("verify", "--repair") == 0
    assert old_workspace.query(COUNT) == [(14,)]


def test_migration_rejects_ledger_older_than_only_copy(old_workspace, capsys):
    path = get_table_path(old_workspace, "2026-01-01_000000000002.parquet")
    path.rename(path.with_name("2026-01-01_000000000099.parquet"))
    assert old_workspace.run_command("status") == 3
    assert "Nothing was changed" in capsys.readouterr().err
    with connect_ledger(old_workspace) as ledger:
        assert ledger.execute("PRAGMA user_version").fetchall() == [(1,)]


def test_read_only_format_1_store_is_rejected(old_workspace, capsys, monkeypatch):
    # Root can write a directory of any mode.
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK)
    assert old_workspace.run_command("status") == 3
    assert "as a user who can write it" in capsys.readouterr().err


def test_check_migrates_store_with_its_models(old_workspace):
    assert old_workspace.check("id,amount\n3-0,10\n").outcome == "quarantined"
    assert old_workspace.query("SELECT amount FROM by_town") == [(140,)]


def test_migration_rejects_format_1_ledger_over_migrated_tables(old_workspace, capsys):
    backup = shutil.copy(old_workspace.home / "ledger.sqlite", old_workspace.directory)
    old_workspace.gate.status()
    for path in old_workspace.home.glob("ledger.sqlite*"):
        path.unlink()
    shutil.copy(backup, old_workspace.home)
    assert old_workspace.run_command("status") == 3
    assert "Restore tables/ from the same backup" in capsys.readouterr().err
    assert old_workspace.query(COUNT) == [(14,)]
