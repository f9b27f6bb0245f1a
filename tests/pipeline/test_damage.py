import gzip
import shutil

import pytest

from nightgate.warehouse.store import Store

SUITE = "grain: [id]\ncolumns: {amount: integer}"
VIEWS = """
references: {shops: {path: shops.csv}}
models:
  by_town: {sql: "select town, sum(amount) as amount from d, shops group by town", grain: [town]}
metrics:
  revenue: {table: d, versions: [{sql: sum(amount), effective: 2026-01-01}]}
"""
TOTALS = """SELECT (SELECT sum(amount) FROM d), (SELECT amount FROM by_town),
    (SELECT sum(value) FROM metrics.revenue), (SELECT count(*) FROM nightgate.loads)"""


def flip_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 8] ^= 1
    path.chmod(0o644)
    path.write_bytes(content)


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-1])


def delete_file(path):
    path.unlink()


def find_data_file(workspace, table="d", key="2026-01-01"):
    files = Store.open(workspace.home).list_data_files(table)
    return workspace.home / next(file.path for file in files if file.key.startswith(key))


def get_damaged_tables(workspace):
    query = "SELECT table_name FROM nightgate.status WHERE why LIKE '%verify%' AND state != 'fresh'"
    return sorted(name for (name,) in workspace.query(query))


def publish_loads(workspace, top=""):
    workspace.write("shops.csv", "town\nAyr\n")
    workspace.write_suite(SUITE, top + VIEWS).write_row_counts(2, 3)
    assert workspace.run_for_outcomes(1, 2) == "published published"


@pytest.mark.parametrize("damage_file", [delete_file, truncate_file])
def test_run_alerts_once_about_damaged_file(workspace, webhook, damage_file):
    publish_loads(workspace, f"alerts: ['{webhook.url}']")
    damage_file(find_data_file(workspace))
    workspace.run(2)
    workspace.run(2)
    assert [message["title"].count("damaged files") for message in webhook.received] == [1]
    assert get_damaged_tables(workspace) == ["by_town", "d"]
    assert workspace.run_command("verify", "--repair") == 0
    assert get_damaged_tables(workspace) == []
    assert workspace.query(TOTALS) == [(50, 50, 50, 2)]


@pytest.mark.parametrize(
    ("table", "damaged_tables"),
    [
        ("d", ["by_town", "d"]),
        ("shops", ["by_town"]),
        ("derived.by_town", ["by_town"]),
        ("derived.metrics.revenue", []),
        ("nightgate._loads", []),
    ],
)
def test_repair_rebuilds_file_with_flipped_bit(workspace, capsys, table, damaged_tables):
    publish_loads(workspace)
    flip_bit(find_data_file(workspace, table, key=""))
    assert workspace.run_command("verify") == 1
    assert "its checksum differs" in capsys.readouterr().out
    workspace.gate.status()
    assert get_damaged_tables(workspace) == damaged_tables
    assert workspace.run_command("verify", "--repair") == 0
    assert get_damaged_tables(workspace) == []
    assert workspace.query(TOTALS) == [(50, 50, 50, 2)]


@pytest.mark.parametrize("pattern", ["tables/**/*.parquet", "manifests/0*", "warehouse.duckdb"])
def test_repair_rebuilds_all_overwritten_files(workspace, pattern):
    publish_loads(workspace)
    for path in list(workspace.home.glob(pattern)):
        path.unlink()
        path.write_text("junk")
    assert workspace.run_command("verify") == 1
    assert workspace.run_command("verify", "--repair") == 0
    assert workspace.query(TOTALS) == [(50, 50, 50, 2)]


def test_repair_uses_kept_copy_without_export(workspace):
    workspace.write_suite().load(1, "id\n1\n2\n")
    workspace.gate.retract("d", workspace.get_date(1), "a test")
    workspace.gate.release("d", workspace.get_date(1), "a test")
    workspace.write_export(1, "").unlink()
    shutil.rmtree(workspace.home / "tables/d")
    assert workspace.run_command("verify", "--repair") == 0
    assert workspace.query("SELECT count(*) FROM d") == [(2,)]


def test_repair_accepts_recompressed_export(workspace):
    workspace.write_suite("export: d_{date}.csv*\ngrain: [id]").load(1, "id\n1\n2\n")
    workspace.write_export(1, "").unlink()
    workspace.write("d_2026-01-01.csv.gz", gzip.compress(b"id\r\n1\r\n2\r\n"))
    find_data_file(workspace).unlink()
    assert workspace.run_command("verify", "--repair") == 0


def test_repair_omits_rows_that_were_set_aside(workspace):
    checks = "checks: [{type: range, column: amount, min: 0, set_aside: 1}]"
    workspace.write_suite(f"{SUITE}\n{checks}").load(1, "id,amount\na,1\nb,-1\n")
    find_data_file(workspace).unlink()
    assert workspace.run_command("verify", "--repair") == 0
    assert workspace.query("SELECT id FROM d") == [("a",)]


@pytest.mark.parametrize(
    ("export", "expected_message"),
    [("id\n1\n3\n", "no longer has the published rows"), (None, "There is no export at")],
)
def test_unrepairable_load_is_reported_and_can_be_restated(
    workspace, capsys, export, expected_message
):
    workspace.write_suite().load(1, "id\n1\n2\n")
    path = workspace.write_export(1, export or "")
    if export is None:
        path.unlink()
    find_data_file(workspace).unlink()
    assert workspace.run_command("verify", "--repair") == 1
    assert expected_message in capsys.readouterr().out
    assert workspace.load(1, "id\n1\n3\n").outcome == "published"
    assert get_damaged_tables(workspace) == []
    assert workspace.run_command("verify") == 0


def test_repair_rejects_export_read_with_other_settings(workspace, capsys):
    suite = "grain: [id]\ncolumns: {{day: {{type: date, format: '{}'}}}}"
    workspace.write_suite(suite.format("%d/%m/%Y")).load(1, "id,day\n1,02/01/2026\n")
    workspace.write_suite(suite.format("%m/%d/%Y"))
    find_data_file(workspace).unlink()
    assert workspace.run_command("verify", "--repair") == 1
    assert "current settings give other rows" in capsys.readouterr().out


def test_file_copied_from_backup_clears_damage(workspace):
    publish_loads(workspace)
    path = find_data_file(workspace)
    content = path.read_bytes()
    flip_bit(path)
    assert workspace.run_command("verify") == 1
    path.write_bytes(content)
    workspace.gate.status()
    assert get_damaged_tables(workspace) == []


def test_changed_held_export_is_not_released_until_repaired(workspace):
    workspace.write_suite().load(1, "id\n1\n1\n")
    next(workspace.home.glob("quarantine/d/*/*/export/*")).write_text("id\n9\n9\n")
    release = "release", "d", workspace.get_date(1), "--reason", "a test"
    assert workspace.run_command(*release) == 2
    assert workspace.run_command("verify", "--repair") == 0
    assert workspace.run_command(*release) == 0
    assert workspace.query("SELECT id FROM d") == [("1",), ("1",)]


def test_repair_reruns_only_loads_held_by_damage(workspace):
    workspace.write_suite().load(1, "id\n1\n")
    workspace.load(2, "id\n2\n2\n")
    find_data_file(workspace).unlink()
    shutil.rmtree(workspace.home / "keys", ignore_errors=True)
    assert workspace.load(3, "id\n0\n3\n").outcome == "quarantined"
    workspace.write_suite("grain: []")
    assert workspace.run_command("verify", "--repair") == 0
    assert workspace.query("SELECT id FROM d ORDER BY id") == [("0",), ("1",), ("3",)]


def test_run_that_reloads_reference_clears_damage(workspace):
    publish_loads(workspace)
    find_data_file(workspace, "shops", key="").unlink()
    workspace.write_row_counts(3, first=3)
    assert workspace.run_for_outcomes(3) == "published"
    assert get_damaged_tables(workspace) == []
