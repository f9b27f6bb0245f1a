import subprocess
import sys
import uuid
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nightgate.core.errors import ExportReadError, Fault
from nightgate.core.schema import FILE_INDEX_COLUMN, LOAD_DATE, ReadOptions
from nightgate.ingest import sink
from nightgate.ingest.staging import stage_files, stage_table

DAY = date(2026, 1, 10)


def build_parquet(columns, **options):
    pq.write_table(pa.table(columns), buffer := pa.BufferOutputStream(), **options)
    return buffer.getvalue().to_pybytes()


def test_column_names_resolved_to_project_names(read):
    columns = {"Region": {"aliases": ["Province/State"]}, "absent": "text"}
    load = read("province/state ,ID, New \na,b,c\n", columns=columns, known={"id": "integer"})
    assert load.columns == {"Region": "text", "id": "text", "New": "text"}


def test_column_name_and_alias_conflict(read):
    with pytest.raises(ExportReadError, match="two columns of one name"):
        read("a,b\n1,2\n", columns={"a": {"aliases": ["b"]}})


def test_files_joined_by_column_name(read):
    load = read("id,x\n1,a\n", "X;id;y\nb;2;c\n", keep=True)
    assert load.values == {"id": ["1", "2"], "x": ["a", "b"], "y": [None, "c"]}
    assert (load[FILE_INDEX_COLUMN], load.row_numbers, load[LOAD_DATE]) == (
        [0, 1],
        [2, 2],
        [DAY, DAY],
    )


def test_files_get_common_column_type(read):
    load = read(
        build_parquet({"x": [1], "y": [1]}), build_parquet({"x": [Decimal("0.5")], "y": ["a"]})
    )
    assert load.values == {"x": [1, Decimal("0.5")], "y": ["1", "a"]}


def test_file_missing_declared_column_rejected(read):
    with pytest.raises(ExportReadError, match=r"2-x\.csv: it lacks `x`"):
        read("id,x\n1,a\n", "id\n2\n", columns={"x": "text"})


@pytest.mark.parametrize("options", [{"keep": True}, {"keep": False, "memory": 100}])
def test_sink_keeps_raw_text_of_late_failure(read, block_size, monkeypatch, options):
    block_size(64)
    monkeypatch.setattr(sink, "ROW_GROUP_ROWS", 50)
    load = read(
        "n\n" + "".join(f"{n}\n" for n in range(999)) + "x\n", columns={"n": "integer"}, **options
    )
    assert (load["n"], load.raw("n")) == ([*range(999), None], [None] * 999 + ["x"])
    assert load.row_numbers == list(range(2, 1002))


def test_failed_read_leaves_no_file(read, block_size, monkeypatch, tmp_path):
    block_size(64)
    monkeypatch.setattr(sink, "ROW_GROUP_ROWS", 50)
    with pytest.raises(ExportReadError, match="line 1001"):
        read("n\n" + "1\n" * 999 + "1,2\n", keep=True)
    assert not list(tmp_path.rglob("*.parquet"))


def test_io_error_raises_fault(read, tmp_path):
    with pytest.raises(Fault, match="Could not read"):
        read(tmp_path / "gone.csv")
    (file := tmp_path / "a.csv").write_text("id\n1\n")
    with pytest.raises(Fault, match="Could not write"):
        stage_files([file], ReadOptions(), timezone="UTC", day=DAY, into=file / "staged.parquet")


def test_staged_file_has_declared_duckdb_types(read):
    column_types = [
        "integer",
        "decimal(18,2)",
        "decimal(38,0)",
        "double",
        "boolean",
        "timestamp",
        "timestamptz",
    ]
    content = ";".join(column_types) + "\n1;1;1;1;1;2026-01-09;2026-01-09\n"
    staged = read(
        content, columns={column_type: column_type for column_type in column_types}, keep=True
    ).staged
    types = [
        str(column_type)
        for column_type in duckdb.read_parquet(str(staged.data)).types[: len(column_types)]
    ]
    assert types == [
        *("BIGINT", "DECIMAL(18,2)", "DECIMAL(38,0)", "DOUBLE", "BOOLEAN"),
        *("TIMESTAMP", "TIMESTAMP WITH TIME ZONE"),
    ]


def test_staged_file_restaged_with_new_schema(read):
    first = read("Title\n\nn,x\n1,1.5\n\n2,2\n", columns={"x": "double"}, keep=True)
    columns = {"id": {"type": "integer", "aliases": ["n"]}, "x": "integer"}
    restaged = read(first.staged.data, columns=columns, keep=True)
    assert restaged.values == {"id": [1, 2], "x": [None, 2]}
    assert (restaged.row_numbers, restaged.raw("x")) == ([4, 6], ["1.5", None])


@pytest.mark.parametrize(
    ("values", "column_type", "expected"),
    [
        (pa.array([1], pa.uint8()), "integer", 1),
        (pa.array([2**64 - 1], pa.uint64()), "decimal(38,0)", 2**64 - 1),
        (pa.array([0.1], pa.float32()), "double", 0.1),
        (pa.array([Decimal(10**40)]), "text", str(10**40)),
        (pa.array([DAY], pa.date64()), "date", DAY),
        (pa.array(["a"]).dictionary_encode(), "text", "a"),
        (pa.array(["\u2003"], pa.large_string()), "text", None),
        (pa.array(["a"], pa.string_view()), "text", "a"),
        (pa.array([b"\xff"]), "text", "\\xff"),
        (pa.array([uuid.UUID(int=1).bytes], pa.uuid()), "text", str(uuid.UUID(int=1))),
        (pa.array([time(9, 30)], pa.time32("s")), "text", "09:30:00"),
        (pa.array([timedelta(hours=1)]), "text", "1:00:00"),
        (pa.array([{"a": [Decimal("1.10")], "b": DAY}]), "text", '{"a":[1.10],"b":"2026-01-10"}'),
        (pa.array([[(1, "a")]], pa.map_(pa.int8(), pa.string())), "text", '{"1":"a"}'),
        (pa.nulls(1), "text", None),
    ],
    ids=lambda value: str(getattr(value, "type", "")),
)
def test_arrow_type_maps_to_column_type(values, column_type, expected):
    staged = stage_table(pa.table({"x": values}), ReadOptions(), timezone="UTC")
    assert (staged.columns, staged.data["x"].to_pylist()) == ({"x": column_type}, [expected])


@pytest.mark.parametrize(
    ("content", "options", "in_place"),
    [
        (build_parquet({"id": ["a", None, None], "day": [DAY] * 3}), {}, True),
        (build_parquet({"id": ["a", None]}), {"keep": True}, False),
        (build_parquet({"id": ["a", " "]}), {}, False),
        (build_parquet({"id": ["a", "\u00a0"]}), {}, False),
        (build_parquet({"id": ["A", "NA", "Z"]}), {"null_values": ["NA"]}, False),
        (build_parquet({"id": [1, -999]}), {"null_values": ["-999"]}, False),
        (build_parquet({"id": ["a"]}, write_statistics=False), {}, False),
        (build_parquet({"ID": ["a"]}), {"known": {"id": "text"}}, False),
        (build_parquet({"id": ["1"]}), {"columns": {"id": "integer"}}, False),
        (build_parquet({"id": ["a"]}), {"name": "o[1].parquet"}, False),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else str(value),
)
def test_parquet_in_place_only_without_conversion(read, content, options, in_place):
    assert read(content, **options).staged.in_place == in_place


def test_parquet_int96_reaches_year_9999(read):
    timestamps = [datetime(9999, 12, 31)]
    assert (
        read(build_parquet({"x": timestamps}, use_deprecated_int96_timestamps=True))["x"]
        == timestamps
    )


def test_parquet_corrupt_file_rejected(read):
    content = build_parquet({"id": ["abcdef"]}, compression="none")
    for corrupt in (content[:-9], content.replace(b"abcdef", b"abc\xff\xff\xff")):
        with pytest.raises(ExportReadError, match="cut short or damaged"):
            read(corrupt, keep=True)


@pytest.mark.parametrize("keep", [True, False])
@pytest.mark.parametrize("count", [b"\x04", b"\x00", b"\x01"])  # 2, 0 and -1, in place of 6
def test_parquet_wrong_footer_row_count_rejected(read, count, keep):
    content = build_parquet({"n": range(12)}, row_group_size=6)
    index = content.rindex(b"\x16\x0c\x26") + 1
    with pytest.raises(ExportReadError, match="counts of rows do not add up"):
        read(content[:index] + count + content[index + 1 :], keep=keep)


def test_parquet_corrupt_footer_never_aborts_process(read):
    content = build_parquet({"n": [[1], None], "id": ["a", None]}, store_schema=False)
    start = len(content) - 8 - int.from_bytes(content[-8:-4], "little")
    rejected_count = 0
    for index in range(start, len(content)):
        try:
            read(content[:index] + bytes([content[index] ^ 0x10]) + content[index + 1 :])
        except ExportReadError:
            rejected_count += 1
    assert rejected_count > 0


def test_small_csv_imports_no_heavy_modules(tmp_path):
    Path(tmp_path, "a.csv").write_text("n,day,yes,note\n1.0,9 Jan 2026,y, \nx,,,NA\n")
    script = """
import sys
from datetime import date
from pathlib import Path
import nightgate.ingest.sources.locations
from nightgate.core.schema import ReadOptions
from nightgate.ingest.staging import stage_files
columns = {"n": "integer", "day": "date", "yes": "boolean"}
files, options = [Path("a.csv")], ReadOptions(columns=columns, null_values="NA")
staged = stage_files(files, options, timezone="UTC", day=date.min, into=Path("x"), keep=False)
assert staged.row_count == 2
print({"pandas", "fsspec", "pyarrow.parquet", "pyarrow.dataset"} & sys.modules.keys())"""
    process = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert (process.stdout, process.stderr) == ("set()\n", "")
