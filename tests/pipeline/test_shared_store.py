"""Stores that are restored from a backup, attached to another database, or shared by projects."""

import os
import shutil
from pathlib import Path

import duckdb
import pytest

from nightgate.api.gate import Gate
from nightgate.core.errors import Fault, UsageError
from nightgate.core.sql import literal
from nightgate.pipeline import maintenance, planning, system_tables
from nightgate.pipeline.context import RunContext
from nightgate.pipeline.local_run import execute_plan_locally
from nightgate.pipeline.status import get_recorded_status
from nightgate.warehouse.tables import data_files

SUITE = "grain: [id]\ncolumns: {amount: integer}"
METRIC = "versions: [{sql: sum(amount), effective: 2026-01-01}]"
VIEWS = f"""
models:
  sales: {{sql: 'WITH d AS (FROM main.d) SELECT d.* FROM d', grain: [id]}}
metrics:
  d: {{table: d, {METRIC}}}
  revenue: {{table: sales, {METRIC}}}
"""
STAFF = "datasets: {staff: {export: 'd_{date}.csv', grain: [id]}}\n"


@pytest.mark.parametrize("mode", ["append", "snapshot", "upsert"])
def test_view_filter_on_virtual_column_name_reads_data(workspace, mode):
    names = ["FileName", "file_row_number", "file_index", "rowid", "file"]
    rows = "".join(f"{id_}{f',{value}' * len(names)}\n" for id_, value in enumerate("aab"))
    workspace.write_suite(f"grain: [id]\nmode: {mode}").load(1, f"id,{','.join(names)}\n{rows}")
    workspace.load(1, f"id,{','.join(names)}\n{rows.replace('b', 'c')}")
    workspace.load(
        2, f"id,{','.join(names).lower()}\n{rows}".replace("\n0", "\n00"), report_only=True
    )
    expected = sum(row[1] == "a" for row in workspace.query("FROM d"))
    assert expected >= 2
    for name in names:
        assert workspace.query(f"SELECT count(*) FROM d WHERE {name} = 'a'") == [(expected,)]


def test_view_filter_on_lowercase_filename_reads_data(workspace):
    workspace.write_suite().load(1, "id,filename\n1,a\n2,a\n3,b\n")
    assert workspace.query("SELECT count(*) FROM d WHERE filename = 'a'") == [(2,)]


@pytest.mark.parametrize("persistence", ["", "TEMP"])
def test_attached_warehouse_ignores_reader_tables(workspace, persistence):
    workspace.write_suite(SUITE, VIEWS).load(1, "id,amount\n1,10\n")
    with duckdb.connect() as reader:
        reader.execute(f"ATTACH {literal(workspace.home / 'warehouse.duckdb')} AS gate (READ_ONLY)")
        for name in ("d", "sales"):
            reader.execute(
                f"CREATE {persistence} TABLE {name} AS SELECT 999 amount, current_date _load_date"
            )
        for query in ("amount FROM gate.sales", "value FROM gate.metrics.d"):
            assert reader.sql(f"SELECT {query}").fetchall() == [(10,)]
        assert reader.sql("SELECT value FROM gate.metrics.revenue").fetchall() == [(10,)]


def restore_ledger(workspace, backup):
    for path in workspace.home.glob("ledger.sqlite*"):
        path.unlink()
    for path in backup.glob("ledger.sqlite*"):
        shutil.copy(path, workspace.home)


@pytest.mark.parametrize("grace_seconds", [3600, -1])
def test_restore_rolls_tables_back_and_keeps_newer_files(workspace, monkeypatch, grace_seconds):
    monkeypatch.setattr(data_files, "GRACE_SECONDS", grace_seconds)
    workspace.write_suite(SUITE, VIEWS).load(1, "id,amount\n1,10\n")
    backup = shutil.copytree(workspace.home, workspace.directory / "backup")
    workspace.load(1, "id,amount,extra\n1,11,x\n")
    workspace.load(2, "id,amount\n2,20\n")
    newer_files = {path.read_bytes() for path in workspace.home.glob("tables/d/data/2026*")}
    restore_ledger(workspace, backup)

    assert workspace.run_command("verify") == 0
    assert workspace.query("SELECT amount FROM sales") == [(10,)]
    assert workspace.query("SELECT date FROM nightgate.loads") == [(workspace.get_date(1),)]
    assert workspace.query("SELECT DISTINCT as_of FROM nightgate.status") == [
        (workspace.get_date(1),)
    ]
    assert newer_files <= {path.read_bytes() for path in workspace.home.rglob("*.parquet")}
    workspace.load(2, "id,amount\n2,77\n")
    assert workspace.query("SELECT amount FROM d ORDER BY id") == [(10,), (77,)]


def test_restore_without_matching_table_file_is_refused(workspace):
    workspace.write_suite().load(1, "id,amount\n1,10\n")
    backup = shutil.copytree(workspace.home, workspace.directory / "backup")
    workspace.write_suite(SUITE).load(2, "id,amount\n2,20\n")
    restore_ledger(workspace, backup)
    with pytest.raises(Fault, match="Restore tables/ from the same backup"):
        workspace.gate.status()
    assert workspace.query("SELECT sum(amount) FROM d") == [(30,)]


def run_project(workspace, file_name, text):
    project = Gate(workspace.write(file_name, text)).load_project()
    context = RunContext(project, maintenance.open_store(project))
    execute_plan_locally(
        context, planning.plan_run(context, first=workspace.get_date(1), last=workspace.get_date(1))
    )


def test_second_project_keeps_first_project_tables(workspace):
    workspace.write_suite(SUITE, VIEWS).load(1, "id,amount\n1,10\n")
    run_project(workspace, "hr.yml", STAFF)
    assert workspace.query("SELECT value FROM metrics.revenue") == [(10,)]
    names = "SELECT table_name FROM nightgate.status ORDER BY 1"
    assert workspace.query(names) == [("d",), ("sales",), ("staff",)]
    assert workspace.query("SELECT count(*) FROM nightgate.annotations") == [(2,)]

    workspace.write_suite(SUITE).run(1)
    assert workspace.query(names) == [("d",), ("staff",)]
    assert workspace.query("FROM duckdb_views() WHERE view_name IN ('sales', 'revenue')") == []


def test_second_project_with_shared_dataset_updates_first_project_views(workspace):
    workspace.write_suite(SUITE, VIEWS).write_row_counts(1, 2)
    workspace.run(1, 2)
    text = "datasets: {d: {export: 'd_{date}.csv', grain: [id], columns: {amount: integer}}}"
    Gate(workspace.write("other.yml", text)).retract("d", workspace.get_date(1), "wrong")
    for query in ("sum(amount) FROM sales", "sum(value) FROM metrics.revenue"):
        assert workspace.query(f"SELECT {query}") == [(20,)]


def test_second_project_with_conflicting_name_is_refused(workspace):
    workspace.write_suite(SUITE, VIEWS).load(1, "id,amount\n1,10\n")
    with pytest.raises(UsageError, match="defines `Sales` differently"):
        run_project(workspace, "hr.yml", STAFF + "models: {Sales: {sql: FROM staff, grain: []}}")


def test_renamed_project_file_drops_removed_models(workspace):
    workspace.write_suite(SUITE, VIEWS).load(1, "id,amount\n1,10\n")
    (workspace.directory / "nightgate.yml").unlink()
    run_project(workspace, "shop.yml", STAFF.replace("staff", "d"))
    assert workspace.query("SELECT table_name FROM nightgate.status") == [("d",)]


@pytest.mark.parametrize(("mode", "is_named"), [("append", True), ("snapshot", False)])
def test_status_names_retracted_date(workspace, mode, is_named):
    workspace.write_suite(f"{SUITE}\nmode: {mode}", VIEWS).write_row_counts(1, 2, 3)
    workspace.run(1, 3)
    workspace.gate.retract("d", workspace.get_date(2), "wrong")
    query = "SELECT contains(why, '2026-01-02 is retracted') FROM nightgate.status"
    assert workspace.query(query) == [(is_named,)] * 2
    workspace.gate.release("d", workspace.get_date(2), "right")
    assert workspace.query(query) == [(False,)] * 2


def test_commit_fsyncs_every_new_directory(workspace, monkeypatch):
    synced, fsync = set(), os.fsync

    def record_fsync(descriptor):
        synced.add(os.fstat(descriptor).st_ino)
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", record_fsync)
    workspace.write_suite(top="home: deep/store").load(1, "id\n1\n1\n")
    [export] = workspace.directory.glob("deep/store/quarantine/d/*/*/export/*")
    directories = [
        path for path in export.parents if Path(path).is_relative_to(workspace.directory)
    ]
    assert {path.stat().st_ino for path in directories} <= synced


def test_status_with_lost_table_file_is_stale(workspace):
    workspace.write_suite().write_row_counts(1, 2)
    workspace.run(1, 2)
    next(workspace.home.glob("tables/d/data/2026-01-01*")).unlink()
    [status] = get_recorded_status(
        workspace.gate.load_project(), maintenance.read_store(workspace.gate.load_project())
    )
    assert status.state == "stale"
    assert "2026-01-01 is published, but absent" in status.why


def test_read_store_leaves_outdated_system_tables_to_recover_store(workspace):
    workspace.write_suite().load(1, "id\n1\n")
    project = workspace.write_suite(top="samples: false").gate.load_project()
    assert system_tables.are_outdated(project, maintenance.read_store(project))
    assert not system_tables.are_outdated(project, maintenance.recover_store(project))
