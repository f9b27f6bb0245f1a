import os
import shutil
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import duckdb
import pytest

from nightgate.pipeline import maintenance, planning, steps
from nightgate.pipeline.context import RunContext
from nightgate.warehouse.store import ReadOnlyStoreError, Store
from nightgate.warehouse.tables import data_files, manifests, view_sql
from nightgate.warehouse.tables.definitions import Table
from nightgate.warehouse.tables.parquet_files import write_rows

TABLE = Table("t", {"n": "integer"})


def put_value(store, value, key="a", table=TABLE):
    with store.commit() as commit:
        write_rows(store.home / "rows", table.columns, [(value,) * len(table.columns)])
        commit.put(table.name, key, store.home / "rows")
        commit.define_table(table)


def read_values(connection):
    return [value for (value,) in connection.sql("SELECT n FROM t ORDER BY n").fetchall()]


def offset_writer_clock(monkeypatch, seconds):
    clock = SimpleNamespace(time=lambda: time.time() + seconds, sleep=time.sleep)
    monkeypatch.setattr(manifests, "time", clock)


@pytest.fixture
def store(tmp_path):
    store = Store.open(tmp_path / "home")
    put_value(store, 1)
    return store


@pytest.fixture
def reader(store):
    with duckdb.connect(store.catalog_path, read_only=True) as connection:
        yield connection


def test_commit_nested_is_invisible_until_outer_ends(store, reader):
    with store.commit() as commit:
        put_value(store, 2)
        put_value(store, 3, "b")
        assert commit.changed_keys == {"t": {"a", "b"}}
        assert list(store.get_data_files("t")) == ["a", "b"]
        assert read_values(reader) == [1]
    assert read_values(reader) == [2, 3]


def test_commit_with_failing_hook_leaves_no_file(store, reader):
    def raise_error(commit):
        raise ValueError("hook")

    files = set(store.home.rglob("*.parquet"))
    with pytest.raises(ValueError, match="hook"):
        put_value(Store.open(store.home, hooks=[raise_error]), 2)
    assert read_values(reader) == [1]
    assert set(store.home.rglob("*.parquet")) == files


def test_view_ignores_file_outside_manifest(store, reader):
    path = Path(store.get_data_files("t")["a"])
    shutil.copy(path, path.with_name(data_files.build_file_name("b", 1, "0")))
    assert read_values(reader) == [1]


def test_view_with_missing_file_raises(store, reader):
    put_value(store, 2, "b")
    Path(store.get_data_files("t")["a"]).unlink()
    with pytest.raises(duckdb.Error, match="verify --repair"):
        reader.sql("SELECT count(*) FROM t").fetchall()


def test_view_in_prepared_statement_reads_new_commit(store, reader):
    reader.execute("PREPARE total AS SELECT sum(n) FROM t")
    assert reader.execute("EXECUTE total").fetchall() == [(1,)]
    put_value(store, 2)
    assert reader.execute("EXECUTE total").fetchall() == [(2,)]


def test_view_pushes_filter_and_projection_into_scan(store):
    put_value(store, 2, table=Table("t", {"n": "integer", "unread": "integer"}))
    with store.open_warehouse() as connection:
        [(_, plan)] = connection.sql("EXPLAIN (FORMAT json) SELECT n FROM t WHERE n = 7").fetchall()
    assert '"Filters": "column0=7"' in plan
    assert "column1" not in plan


def test_view_of_few_files_skips_superseded_file(store, reader):
    put_value(store, 2, "b")
    superseded = Path(store.get_data_files("t")["b"])
    put_value(store, 3, "b")
    superseded.write_text("not Parquet")
    assert read_values(reader) == [1, 3]


def test_view_of_many_files_excludes_superseded_rows(store, reader, monkeypatch):
    monkeypatch.setattr(view_sql, "MAX_PRUNED_FILE_COUNT", 1)
    put_value(store, 2, "b")
    put_value(store, 3)
    with store.open_warehouse() as connection:
        assert read_values(connection) == read_values(reader) == [2, 3]


def test_view_in_transaction_ignores_later_commit(store, reader):
    reader.begin()
    assert read_values(reader) == [1]
    put_value(store, 2)
    assert read_values(reader) == [1]
    reader.commit()
    assert read_values(reader) == [2]


@pytest.mark.parametrize("offsets", [(3600, 0), (0, -3600), (30, -30), (-86400, 86400)])
def test_commit_with_wrong_clock_is_visible(store, reader, monkeypatch, offsets):
    for value, seconds in enumerate(offsets, 2):
        offset_writer_clock(monkeypatch, seconds)
        put_value(store, value)
        store.delete_unused_files()
        assert read_values(reader) == [value]


def test_commit_after_late_rename_uses_longer_delay(store, reader, monkeypatch, caplog):
    rename = Path.replace

    def rename_late(path, target):
        time.sleep(2 * manifests.VISIBILITY_DELAY_SECONDS if path.name == "incomplete" else 0)
        return rename(path, target)

    monkeypatch.setattr(Path, "replace", rename_late)
    put_value(store, 2)
    assert "manifest of commit 2 was renamed" in caplog.text
    start_time = time.time()
    put_value(store, 3)
    visible_from = int(max(store.home.glob("manifests/0*")).stem.partition("_")[2]) / 1e6
    assert visible_from - start_time > 3 * manifests.VISIBILITY_DELAY_SECONDS
    assert read_values(reader) == [3]


@pytest.mark.parametrize("columns", [{"n": "double"}, {"n": "integer", "m": "integer"}, None])
def test_view_in_old_catalog_raises_until_all_connections_close(store, reader, columns):
    if columns:
        put_value(store, 2, table=Table("t", columns))
    else:
        with store.commit() as commit:
            commit.drop_table("t")
    with duckdb.connect(store.catalog_path, read_only=True) as pooled:
        for query in ("FROM t", "SELECT count(*) FROM t", "FROM t WHERE n > 100 LIMIT 1"):
            with pytest.raises(duckdb.Error, match="Close all connections"):
                pooled.sql(query).fetchall()
    reader.close()
    with duckdb.connect(store.catalog_path, read_only=True) as connection:
        assert connection.sql("SHOW TABLES").fetchall() == ([("t",)] if columns else [])
        assert not columns or read_values(connection) == [2]


def test_view_with_table_error_raises_until_cleared(store, reader):
    put_value(store, 2, table=replace(TABLE, error="t is broken"))
    with pytest.raises(duckdb.Error, match="t is broken"):
        read_values(reader)
    put_value(store, 3)
    assert read_values(reader) == [3]


def test_view_reads_nested_and_wide_types(store):
    query = """SELECT {'a': 1, 'b': ['x']} AS record, [1, 2] AS items, MAP {'k': 1} AS pairs,
        [{'c': 1.5}] AS records, 1::HUGEINT AS total, INTERVAL 1 DAY AS span, 'nan'::DOUBLE AS x"""
    relation = duckdb.sql(query)
    relation.write_parquet(str(store.home / "rows"))
    with store.commit() as commit:
        commit.put("derived.m", "_all", store.home / "rows")
        columns = dict(zip(relation.columns, map(str, relation.types), strict=True))
        commit.define_table(Table("derived.m", columns))
    with store.open_warehouse() as connection:
        assert str(connection.sql("FROM m WHERE x > 0").fetchall()) == str(relation.fetchall())


def test_sweep_after_many_commits_keeps_few_files(store, monkeypatch):
    store = Store.open(store.home, defer_visibility=True)
    for value in range(10):
        put_value(store, value)
    monkeypatch.setattr(manifests, "RETAINED_SECONDS", -1)
    monkeypatch.setattr(data_files, "SHORT_GRACE_SECONDS", -1)
    store.delete_unused_files()
    assert len(list(store.home.glob("manifests/0*"))) == manifests.MIN_RETAINED_COUNT
    assert len(list(store.home.glob("tables/t/data/a*"))) == data_files.MAX_SUPERSEDED_VERSIONS + 1
    with store.open_warehouse() as connection:
        assert read_values(connection) == [9]


def test_open_without_manifests_publishes_ledger_state(store, reader):
    shutil.rmtree(store.home / "manifests")
    Store.open(store.home)
    assert read_values(reader) == [1]


def test_status_changes_in_commit_of_load(workspace):
    workspace.write_suite().write_row_counts(1, 2)
    workspace.run(1)
    project, load_date = workspace.gate.load_project(), workspace.get_date(2)
    context = RunContext(project, maintenance.open_store(project))
    steps.run_loads(context, list(planning.plan_run(context, first=load_date, last=load_date)))
    context.store.wait_until_visible()
    query = "SELECT as_of, (SELECT max(_load_date) FROM d) FROM nightgate.status"
    assert workspace.query(query) == [(load_date, load_date)]


def test_loads_table_orders_restatement_and_retraction(workspace):
    workspace.write_suite().write_row_counts(1, 1, 1)
    workspace.run(1, 3)
    [(watermark,)] = workspace.query("SELECT max(commit_number) FROM nightgate.loads")
    workspace.load(2, "id,amount\nx,1\ny,1\n")
    workspace.gate.retract("d", workspace.get_date(1), "wrong")
    workspace.load(3, "id,amount\nz,1\nz,1\n")
    assert workspace.query(
        "SELECT day(date), published_rows, published_at IS NOT NULL, removed_at IS NOT NULL, "
        f"commit_number > {watermark} FROM nightgate.loads ORDER BY date"
    ) == [(1, 0, False, True, True), (2, 2, True, False, True), (3, 1, True, False, False)]


def test_read_only_home_is_readable_after_move(workspace, create_workspace, monkeypatch, capsys):
    workspace.write_suite().load(1, "id\n1\n")
    copy = create_workspace()
    shutil.copytree(workspace.directory, copy.directory, dirs_exist_ok=True)
    workspace.load(1, "id\n2\n")
    # Permission bits do not restrict root, which CI may run as.
    has_access = os.access
    monkeypatch.setattr(
        os, "access", lambda path, mode: path != copy.home and has_access(path, mode)
    )

    def list_files():
        paths = (path for path in copy.home.rglob("*") if not path.name.endswith("-shm"))
        return {path: path.stat().st_mtime_ns for path in paths}

    files = list_files()
    assert copy.run_command("sql", "SELECT id FROM d", "--json") == 0
    assert '"1"' in capsys.readouterr().out
    assert copy.run_command("loads") == copy.run_command("show", "d", "2026-01-01") == 0
    assert copy.gate.status()[0].as_of == copy.get_date(1)
    with pytest.raises(ReadOnlyStoreError):
        copy.gate.retract("d", copy.get_date(1), "wrong")
    assert list_files() == files
