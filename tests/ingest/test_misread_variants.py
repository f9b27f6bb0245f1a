from datetime import datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nightgate.core.schema import ROW_NUMBER_COLUMN
from nightgate.ingest import limits


def configure_format(workspace, zone_name, timezone):
    column = f"{{type: timestamp, format: '%d/%m/%Y %H:%M {zone_name}'}}"
    workspace.write_suite(f"grain: []\ncolumns: {{created: {column}}}", f"timezone: {timezone}")


@pytest.mark.parametrize(
    ("zone_name", "timezone", "expected_hour"),
    [
        ("EST", "UTC", 17),
        ("(cest)", "UTC", 10),
        ("JST", "Europe/Paris", 4),
        ("CST", "America/Chicago", 12),
        ("CT", "America/Chicago", 12),
        ("Europe/Paris", "Europe/Paris", 12),
    ],
)
def test_format_zone_name_is_applied(workspace, zone_name, timezone, expected_hour):
    configure_format(workspace, zone_name, timezone)
    workspace.load(1, f"created\n09/01/2026 12:00 {zone_name}\n")
    assert workspace.query("SELECT created FROM d") == [(datetime(2026, 1, 9, expected_hour),)]


@pytest.mark.parametrize("zone_name", ["CST", "IST", "ET", "BRT", "Europe/Paris"])
def test_format_unresolved_zone_name_holds_load(workspace, zone_name):
    configure_format(workspace, zone_name, "UTC")
    result = workspace.find_result(
        workspace.check(f"created\n09/01/2026 12:00 {zone_name}\n"), "column_type"
    )
    assert result.status == "fail"
    assert f"time zone {zone_name}" in result.message


@pytest.mark.parametrize(
    ("setting", "total", "expected_outcome", "expected_row_count"),
    [("", 42, "quarantined", None), ("totals: skip", 42, "published", 4), ("", 7, "published", 5)],
)
def test_grand_total_spans_parts(workspace, setting, total, expected_outcome, expected_row_count):
    workspace.write_suite(f"export: d_{{date}}_*.csv\ngrain: []\n{setting}")
    workspace.write("d_2026-01-01_1.csv", "branch,amount\nnorth,20\nsouth,11\n")
    workspace.write("d_2026-01-01_2.csv", "branch,amount\n")
    workspace.write("d_2026-01-01_3.csv", f"branch,amount\neast,5\nwest,6\nTotal,{total}\n")
    [report] = workspace.run(1)
    assert (report.outcome, report.rows or None) == (expected_outcome, expected_row_count)


@pytest.mark.parametrize(
    ("last_row", "setting"),
    [("Genel Toplam,31", "totals"), ("Celkem,31", "totals"), ("COUNT,2", "skip_footer")],
)
def test_last_row_label_holds_load(workspace, last_row, setting):
    report = workspace.write_suite().check(f"id,amount\nA1,20\nA2,11\n{last_row}\n")
    assert f"`{setting}`" in workspace.find_result(report, "readable").message


def test_pandas_default_header_is_header(workspace):
    report = workspace.write_suite("grain: []").check(",0,1\n0,5,6\n1,7,8\n")
    assert (report.outcome, report.rows) == ("published", 2)


def test_decompression_limit_applies_to_export_with_staged_layout(workspace, monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNCOMPRESSED_BYTES", limits.MB)
    path = workspace.write_suite("grain: []").directory / "export.parquet"
    pq.write_table(pa.table({"note": ["a" * 500] * 20_000, ROW_NUMBER_COLUMN: [1] * 20_000}), path)
    assert (
        "unpacks to more than"
        in workspace.find_result(workspace.gate.check("d", path), "readable").message
    )


def test_decompression_limit_exempts_retracted_rows(workspace, monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNCOMPRESSED_BYTES", limits.MB)
    workspace.write_suite("grain: []").load(1, "note\n" + f"{'a' * 5000}\n" * 2000)
    for command in ("retract", "release"):
        assert workspace.run_command(command, "d", workspace.get_date(1), "--reason", "test") == 0
    assert workspace.query("SELECT count(*) FROM d") == [(2000,)]
