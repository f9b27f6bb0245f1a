"""Files that exceed a limit are rejected by a process with a memory limit."""

import gzip
import io
import re
import subprocess
import sys
import zipfile

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

MB = 1 << 20
MEMORY_CAPPED_SCRIPT = """
import resource, sys
from datetime import date
from pathlib import Path
from nightgate.core.errors import ExportReadError
from nightgate.core.schema import ReadOptions
from nightgate.ingest.staging import stage_files
resource.setrlimit(resource.RLIMIT_DATA, (1500 << 20,) * 2)
try:
    stage_files([Path(sys.argv[1])], ReadOptions(), timezone="UTC", day=date.min, into=Path("x"))
except ExportReadError as error:
    print(error)
"""


def build_gzip_bomb(start, unit):
    """Return a gzip file that decompresses to 20 GB."""
    return gzip.compress(start) + gzip.compress(unit * (10 * MB // len(unit))) * 2000


def build_zip_bomb():
    with zipfile.ZipFile(
        buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=4
    ) as archive:
        archive.writestr("a.csv", b"1\n" * 70 * MB)
    return buffer.getvalue()


def build_sparse_workbook():
    book = openpyxl.Workbook()
    book.active["A1"], book.active["XFD1048576"] = "id", 1
    book.save(buffer := io.BytesIO())
    return buffer.getvalue()


def build_parquet(column):
    table = pa.table({"x": column})
    pq.write_table(table, buffer := pa.BufferOutputStream(), compression="zstd", store_schema=False)
    return buffer.getvalue().to_pybytes()


def build_repeated_column(text, count):
    return pa.DictionaryArray.from_arrays(pa.array([0] * count), pa.array([text]))


FILES = {
    "rows.csv.gz": (lambda: build_gzip_bomb(b"id\n", b"a" * 99 + b"\n"), "unpacks to more than"),
    "rows.zip": (build_zip_bomb, "unpacks to more than"),
    "line.csv.gz": (lambda: build_gzip_bomb(b"id\n1\n", b"a"), "line 3 .*longer than 32 MB"),
    "quote.csv.gz": (
        lambda: build_gzip_bomb(b'id\n1\n"', b"a\n"),
        "line 3 has a quote that never closes",
    ),
    "header.csv.gz": (lambda: build_gzip_bomb(b"", b"a"), "no header"),
    "line.jsonl.gz": (lambda: build_gzip_bomb(b"{}\n", b"["), "line 2 is longer than 32 MB"),
    "cell.csv": (lambda: b"id\n" + b"a" * 17 * MB, "larger than 16 MB"),
    "wide.csv": (lambda: b"a," * 3 * MB, "more than 2,000 columns"),
    "margin.csv": (lambda: b"a" + b"," * 300_000 + b"\n", "more than .* columns"),
    "keys.jsonl": (lambda: b"".join(b'{"%d": 1}\n' % n for n in range(99_999)), "2,000 columns"),
    "far.xlsx": (build_sparse_workbook, "spans more than"),
    "repeats.parquet": (
        lambda: build_parquet(build_repeated_column("a" * MB, 20_000)),
        "unpacks to more than",
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_limit_exceeded_rejected_in_bounded_memory(tmp_path, name):
    build_content, expected_message = FILES[name]
    (tmp_path / name).write_bytes(build_content())
    command = [sys.executable, "-c", MEMORY_CAPPED_SCRIPT, name]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.stderr == ""
    assert re.search(expected_message, process.stdout), process.stdout
