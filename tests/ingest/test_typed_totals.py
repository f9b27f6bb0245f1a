"""Total rows in JSON Lines and Parquet."""

import json
from datetime import date
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nightgate.core.errors import ExportReadError
from nightgate.ingest.readers import arrow, json_lines, parquet


def build_parquet(table, **options):
    pq.write_table(table, buffer := pa.BufferOutputStream(), **options)
    return buffer.getvalue().to_pybytes()


def build_table(rows):
    return pa.Table.from_pylist([{"name": name, "amount": amount} for name, amount in rows])


@pytest.fixture(params=["jsonl", "jsonl_small_blocks", "parquet", "parquet_small_batches"])
def read_rows(request, read, block_size, monkeypatch):
    if "small" in request.param:
        block_size(70)
        monkeypatch.setattr(json_lines, "ARROW_MIN_BYTES", 40)
        monkeypatch.setattr(arrow, "MAX_BATCH_ROWS", 2)

    def read_rows(rows, **options):
        table = build_table(rows)
        if "parquet" in request.param:
            return read(build_parquet(table, row_group_size=3), name="x.parquet", **options)
        content = "".join(json.dumps(row) + "\n" for row in table.to_pylist())
        return read(content, name="x.jsonl", **options)

    return read_rows


@pytest.mark.parametrize(
    ("rows", "total_rows"),
    [
        ([("a", 20), ("b", 10), ("Total", 30)], [3]),
        ([("TOTAL", 3.75), ("a", 1.25), ("b", 2.5)], [1]),
        ([("a", 20), ("Total", 30), ("z", 10)], [2]),
        ([("a", 20), ("b", 10), (None, 30)], [3]),
        ([("a", 20), ("b", 10), ("All", 30)], [3]),
        ([("a", 20), ("b", 10), ("Grand Total", 17)], [3]),
        ([("n", 5), ("n", 6), ("n Total", 11), ("s", 7), ("s Total", 7), ("Total", 18)], [3, 5, 6]),
    ],
)
@pytest.mark.parametrize("keep", [True, False])
def test_totals_held_skipped_or_kept(read_rows, rows, total_rows, keep):
    with pytest.raises(ExportReadError, match=f"(line|row) {total_rows[0]} .*`totals`"):
        read_rows(rows, keep=keep)
    expected = {number: row[1] for number, row in enumerate(rows, 1) if number not in total_rows}
    skipped = read_rows(rows, keep=keep, totals="skip")
    assert dict(zip(skipped.row_numbers, skipped["amount"], strict=True)) == expected
    assert read_rows(rows, keep=keep, totals="keep").staged.row_count == len(rows)


@pytest.mark.parametrize(
    "rows",
    [
        [("Acme", 20), ("Zenith", 10), ("Total", 7)],
        [("Acme", 20), ("Zenith", 10), ("Totally", 30)],
        [("A1", 5), ("A2", 6), ("TRAILER", 2)],
        [({"total": 1}, 20), ({"total": 2}, 10), ({"total": 4}, 30)],
    ],
)
def test_data_without_evidence_kept(read_rows, rows):
    assert read_rows(rows).staged.row_count == len(rows)


def test_totals_typed_numbers_ignore_decimal_mark(read_rows):
    with pytest.raises(ExportReadError, match="`totals`"):
        read_rows([("a", 1.125), ("b", 2.5), ("Total", 3.625)], decimal_mark=",")


def test_totals_skip_restores_json_column_type(read):
    content = '{"id": 1, "n": 20}\r\n\r{"id": 2, "n": 10}\r{"id": "Total", "n": 30, "x": 1}'
    load = read(content, name="x.jsonl", totals="skip")
    assert (load.values, load.row_numbers) == ({"id": [1, 2], "n": [20, 10]}, [1, 3])


@pytest.mark.parametrize(
    "label_type",
    [pa.large_string(), pa.binary(), pa.dictionary(pa.int8(), pa.string())],
    ids=str,
)
def test_totals_found_in_any_parquet_type(read, label_type):
    columns = {
        "name": pa.array(["a", "b", "Total"], label_type),
        "day": [date(2026, 1, 9), date(2026, 1, 9), None],
        "tags": [["x"], [], None],
        "amount": [Decimal("1.25"), Decimal("2.50"), Decimal("3.75")],
    }
    content = build_parquet(pa.table(columns))
    with pytest.raises(ExportReadError, match="row 3 .*`totals`"):
        read(content)
    assert read(content, totals="skip")["name"] == ["a", "b"]


@pytest.mark.parametrize("position", [0, 6])
@pytest.mark.parametrize("label", ["Total", "All", None])
def test_large_parquet_edge_total_held(read, monkeypatch, position, label):
    monkeypatch.setattr(parquet, "MAX_FULL_SEARCH_ROWS", 2)
    rows = [("a", 5)] * 6
    rows.insert(position, (label, 30))
    with pytest.raises(ExportReadError, match=f"row {position + 1} .*`totals`"):
        read(build_parquet(build_table(rows), row_group_size=4))


def test_large_parquet_without_edge_label_stays_in_place(read, monkeypatch):
    monkeypatch.setattr(parquet, "MAX_FULL_SEARCH_ROWS", 2)
    content = build_parquet(build_table([("a", 20), ("Total Wine", 7), ("z", 10)]))
    assert read(content).staged.in_place


def test_totals_exempt_staged_file_and_query_result(read):
    table = build_table([("a", "20"), ("b", "10"), ("Total", "30")])
    staged = read(build_parquet(table), keep=True, totals="keep").staged
    result = table.replace_schema_metadata({parquet.COLUMN_TYPES_KEY: '["text", "integer"]'})
    for content in (staged.data, build_parquet(result)):
        assert read(content, keep=True).staged.row_count == 3
