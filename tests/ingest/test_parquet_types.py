from datetime import UTC, datetime

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nightgate.core.errors import ExportReadError
from nightgate.ingest import limits

UUID = "550e8400-e29b-41d4-a716-446655440000"


@pytest.fixture
def read_expression(read, tmp_path):
    def read_expression(expression):
        path = tmp_path / "x.parquet"
        rows = f"SELECT [1] AS other, unnest([{expression}, NULL]) AS x"
        duckdb.connect().execute(f"COPY ({rows}) TO '{path}'")
        value, null = read(path)["x"]
        assert null is None
        return value

    return read_expression


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        (f"'{UUID}'::UUID", UUID),
        ("'41414141-4141-4141-4141-414141414141'::UUID", "41414141-4141-4141-4141-414141414141"),
        (f"['{UUID}'::UUID, NULL]", f'["{UUID}",null]'),
        (f"{{n: 1, id: '{UUID}'::UUID}}", f'{{"n":1,"id":"{UUID}"}}'),
        (f"MAP {{'{UUID}'::UUID: INTERVAL 1 DAY}}", f'{{"{UUID}":"1 day"}}'),
        ("'paid'::ENUM('paid', 'void')", "paid"),
        ("'{\"a\": 1}'::JSON", '{"a": 1}'),
        ("TIME '10:30:00.5'", "10:30:00.500000"),
    ],
)
def test_logical_type_is_decoded(read_expression, expression, expected):
    assert read_expression(expression) == expected


@pytest.mark.parametrize(
    "text", ["1 year 2 months 3 days 04:05:06.789", "00:00:00", "1 month", "100:00:00"]
)
def test_interval_round_trips_as_text(read_expression, text):
    assert read_expression(f"INTERVAL '{text}'") == text


def test_spark_int96_timestamp_is_utc(read, tmp_path):
    instant = datetime(2026, 1, 9, 3, tzinfo=UTC)
    table = pa.table({"x": [instant]})
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    with pq.ParquetWriter(path := tmp_path / "x.parquet", table.schema, **options) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({"org.apache.spark.version": "3.5.1"})
    timezone = "America/New_York"
    assert read(path, timezone=timezone)["x"] == [instant]
    local = read(path, timezone=timezone, columns={"x": "timestamp"})
    assert local["x"] == [datetime(2026, 1, 8, 22)]


def test_decompression_limit_exempts_only_staged_files(read, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNCOMPRESSED_BYTES", limits.MB)
    notes = ["a" * 500] * 20_000
    staged = read("note\n" + "\n".join(notes), keep=True).staged
    assert read(staged.data)["note"] == notes
    pq.write_table(pa.table({"note": notes}), path := tmp_path / "export.parquet")
    with pytest.raises(ExportReadError, match="unpacks to more than"):
        read(path, keep=True)
