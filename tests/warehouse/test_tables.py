import shutil
import sqlite3
from contextlib import closing

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nightgate.api.gate import Gate
from nightgate.core.errors import UsageError
from nightgate.warehouse.ledger.database import StoreFormatError
from nightgate.warehouse.tables import data_files


@pytest.mark.parametrize("mode", ["append", "snapshot"])
def test_concurrent_readers_see_only_complete_loads(workspace, dashboard, mode):
    def publish_version(date_index, version):
        rows = "".join(f"{date_index}-{row},{version}\n" for row in range(500))
        assert workspace.load(date_index, f"id,v\n{rows}").passed

    workspace.write_suite(f"grain: [id]\nmode: {mode}\ncolumns: {{v: integer}}")
    publish_version(1, 0)
    query = "SELECT count(*), count(DISTINCT v), max(v) FROM d GROUP BY _load_date"
    with dashboard(workspace, query) as first_reads, dashboard(workspace, query) as second_reads:
        for version in range(1, 25):
            publish_version(1 + version // 4, version)
    for reads in (first_reads, second_reads):
        assert all(reads)
        assert {(rows, versions) for read in reads for rows, versions, _ in read} == {(500, 1)}
        assert max(version for *_, version in reads[-1]) == 24


def test_type_change_requires_exact_conversion(workspace):
    workspace.write_suite().load(1, "id,n\n1,1.5\n")
    workspace.load(2, "id,n\n2,2\n")
    report = workspace.write_suite("grain: [id]\ncolumns: {n: integer}").load(3, "id,n\n3,3\n")
    assert "the load of 2026-01-01" in workspace.find_result(report, "schema").message
    with pytest.raises(UsageError, match="cannot become integer"):
        workspace.gate.release("d", workspace.get_date(3), "force")
    workspace.gate.retract("d", workspace.get_date(1), "a fraction")
    assert workspace.rerun(3)[0].passed
    assert workspace.query("SELECT n FROM d ORDER BY n") == [(2,), (3,)]
    with pytest.raises(UsageError, match="would become NULL"):
        workspace.gate.release("d", workspace.get_date(1), "back")


def test_column_aliases_merge_published_columns(workspace):
    workspace.write_suite().load(1, "id,town\n1,Ayr\n")
    workspace.load(2, "id,city\n2,Bath\n")
    report = workspace.write_suite("grain: [id]\ncolumns: {place: {aliases: [town, city]}}").load(
        3, "id,city\n3,Cork\n"
    )
    assert not report.warnings
    assert workspace.query("SELECT * EXCLUDE _load_date FROM d ORDER BY id") == [
        ("1", "Ayr"),
        ("2", "Bath"),
        ("3", "Cork"),
    ]


def test_undeclared_types_of_typed_files_only_widen(workspace):
    workspace.write_suite("export: d_{date}.parquet\ngrain: [id]")
    for date_index, value in enumerate([1, None, 1.5, 2], 1):
        sink = pa.BufferOutputStream()
        pq.write_table(pa.table({"id": [date_index], "x": [value]}), sink)
        workspace.write(f"d_{workspace.get_date(date_index)}.parquet", sink.getvalue().to_pybytes())
    assert workspace.run_for_outcomes(1, 4).split() == ["published"] * 4
    assert workspace.query("SELECT x FROM d ORDER BY id") == [(1.0,), (None,), (1.5,), (2.0,)]


def test_retracted_empty_snapshot_restores_previous(workspace):
    workspace.write_suite("grain: [id]\nmode: snapshot\nallow_empty: true").load(1, "id\n1\n")
    workspace.load(2, "id\n")
    assert workspace.query("SELECT id FROM d") == []
    workspace.gate.retract("d", workspace.get_date(2), "a bad export")
    assert workspace.query("SELECT id FROM d") == [("1",)]


@pytest.mark.parametrize("name", ["moved", "it's [a] *copy", "id=99"])
def test_store_opens_after_home_moves(workspace, tmp_path_factory, name):
    workspace.write_suite().load(1, "id\n1\n")
    moved = type(workspace)(
        shutil.move(workspace.directory, tmp_path_factory.mktemp("elsewhere") / name)
    )
    assert moved.run_command("verify") == 0
    assert workspace.get_verdict(moved.load(2, "id\n1\n2\n"), "new_keys") == "fail 1"
    assert moved.query("SELECT id FROM d") == [("1",)]


def test_store_rejects_newer_format(workspace):
    workspace.write_suite().load(1, "id\n1\n")
    with closing(sqlite3.connect(workspace.home / "ledger.sqlite")) as ledger:
        ledger.execute("PRAGMA user_version = 99")
    with pytest.raises(StoreFormatError, match="upgrade Nightgate"):
        Gate(workspace.directory).loads()


def test_store_permissions_expose_only_tables(workspace):
    workspace.write_suite().load(1, "id\n1\n1\n")
    modes = {path.name: path.stat().st_mode & 0o077 for path in workspace.home.iterdir()}
    assert (modes["quarantine"], modes["ledger.sqlite"], modes["staging"]) == (0, 0, 0)
    assert modes["warehouse.duckdb"] == 0o044


def test_superseded_files_expire_after_grace_period(workspace, monkeypatch):
    workspace.write_suite().load(1, "id\n1\n")
    workspace.load(1, "id\n2\n")
    assert len(list(workspace.home.glob("tables/d/data/2026*"))) == 2
    monkeypatch.setattr(data_files, "GRACE_SECONDS", -1)
    workspace.run(1)
    assert len(list(workspace.home.glob("tables/d/data/2026*"))) == 1
    workspace.gate.release("d", workspace.get_date(1), "the first was right")
    assert workspace.query("SELECT id FROM d") == [("1",)]


@pytest.mark.parametrize(("setting", "expected_dates"), [("", [1, 2]), ("keep_days: 30", [2])])
def test_retention_is_opt_in_and_skips_open_loads(workspace, setting, expected_dates):
    workspace.write_suite(top=setting).load(1, "id\n1\n1\n")
    workspace.gate.discard("d", workspace.get_date(1), "junk")
    workspace.load(2, "id\n2\n2\n")
    with closing(sqlite3.connect(workspace.home / "ledger.sqlite", autocommit=True)) as ledger:
        ledger.execute("UPDATE loads SET changed_at = '2020-01-01T00:00:00+00:00'")
    workspace.run(2)
    assert (
        sorted(int(path.parent.name[-1]) for path in workspace.home.glob("quarantine/d/*/*"))
        == expected_dates
    )
    assert workspace.run_command("verify") == 0


@pytest.mark.parametrize(
    ("files", "expected_message"),
    [("tables/d/data/2026*", "is damaged"), ("quarantine/d/*/*/export/*", "has been changed")],
)
def test_verify_finds_damage(workspace, capsys, files, expected_message):
    workspace.write_suite().load(1, "id\n1\n")
    workspace.load(2, "id\n2\n2\n")
    next(workspace.home.glob(files)).write_text("junk")
    assert workspace.run_command("verify") == 1
    assert expected_message in capsys.readouterr().out


def test_invalid_value_preserves_inferred_type(workspace):
    workspace.write_suite("export: d_{date}.jsonl\ngrain: []")
    for date_index, value in enumerate(["null", "1", '"N/A"'], 1):
        workspace.write(
            f"d_{workspace.get_date(date_index)}.jsonl", f'{{"id": {date_index}, "x": {value}}}\n'
        )
    assert workspace.run_for_outcomes(1, 3) == "published published quarantined"
    assert workspace.query("SELECT x FROM d ORDER BY id") == [(None,), (1,)]


@pytest.mark.parametrize(
    ("first", "before", "after", "expected_message"),
    [
        ("id,n\n1,007\n", "grain: [id]", "grain: [id]\ncolumns: {n: integer}", "leading zero"),
        ("id;n\n1;1.234\n", "grain: [id]", "grain: [id]\ncolumns: {n: double}", "two ways"),
        (
            "id,n\nNA,1\n",
            "grain: []",
            "grain: []\nnull_values: NA\ncolumns: {n: integer}",
            "a blank",
        ),
        ("id,n\n1,1\n1,2\n", "grain: [id, n]\nmode: upsert", "grain: [id]\nmode: upsert", "repeat"),
        ("id\n1\n", "grain: [id]\nmode: upsert", "grain: [n]\nmode: upsert", "blank"),
        ("id,n\n1,1\n1,2\n", "grain: []", "grain: [id]", "repeat"),
    ],
)
def test_lossy_schema_change_is_held(workspace, first, before, after, expected_message):
    workspace.write_suite(before).load(1, first)
    published = workspace.query("FROM d ORDER BY ALL")
    assert (
        expected_message
        in workspace.find_result(
            workspace.write_suite(after).load(2, "id,n\n9,9\n"), "schema"
        ).message
    )
    assert workspace.query("FROM d ORDER BY ALL") == published


def test_store_rejects_conflicting_dataset_name(workspace):
    workspace.write_suite().load(1, "id\n1\n")
    workspace.write("nightgate.yml", "datasets: {D: {export: 'd_{date}.csv', grain: [id]}}")
    with pytest.raises(UsageError, match="already has a dataset named `d`"):
        workspace.run(2)
