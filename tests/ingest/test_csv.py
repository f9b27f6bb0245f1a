import bz2
import gzip
import io
import lzma
import random
import zipfile

import pyarrow as pa
import pytest

from nightgate.core.errors import ExportReadError
from nightgate.ingest.readers import delimited

PLAIN_CSV = "id,town\n1,Köln\n2,New York\n"
EXPECTED_VALUES = {"id": ["1", "2"], "town": ["Köln", "New York"]}


def build_zip(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


COMPRESSORS = {
    "gz": gzip.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zip": lambda data: build_zip({"a/x.csv": data, "__MACOSX/a/._x.csv": "\0"}),
}


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        (PLAIN_CSV.rstrip(), [2, 3]),
        ("\ufeff" + PLAIN_CSV, [2, 3]),
        (PLAIN_CSV.encode("utf-16"), [2, 3]),
        (("\ufeff" + PLAIN_CSV).encode("utf-16-be"), [2, 3]),
        (PLAIN_CSV.replace("\n", "\r"), [2, 3]),
        (PLAIN_CSV.replace("\n", "\r\r\n"), [3, 5]),
        *((PLAIN_CSV.replace(",", delimiter), [2, 3]) for delimiter in (";", "\t", "|", ", ")),
        ('id, "town"\n"1", "Köln"\n2,"New York"\n', [2, 3]),
        ("sep=^\r\n" + PLAIN_CSV.replace(",", "^"), [2, 3]),
        (PLAIN_CSV.replace("\n", ",\n"), [2, 3]),
        (",,\n,id,town\n,1,Köln\n,2,New York\n", [3, 4]),
        ('"id","town"\n"1","Köln"\n"",""\n"2","New York"\n', [2, 4]),
        (" id ,town \n\n1,Köln\n  \n,\n,,,,\n2,New York\n\n\x1a", [3, 7]),
        ("Orders\n" + PLAIN_CSV, [3, 4]),
        ("Orders; January\n\n" + PLAIN_CSV, [4, 5]),
        ('"Orders,\nJanuary",\n,\n' + PLAIN_CSV, [4, 5]),
    ],
)
@pytest.mark.parametrize("known", [{}, {"id": "text"}, {"id": "text", "town": "text"}])
def test_csv_dialect_variants_read_equal(read, content, rows, known):
    load = read(content, known=known)
    assert load.values == EXPECTED_VALUES
    assert load.row_numbers == rows


def test_header_detected_below_key_value_rows(read):
    load = read("Exported:,2026-01-09\nRows:,1\n\na,b,c\n1,2,3\n")
    assert load.values == {"a": ["1"], "b": ["2"], "c": ["3"]}


def test_header_found_by_declared_names(read):
    load = read(
        "Day,2026-01-09\nOrders,North\n\nDAY,Town\nx,y\n", columns={"day": "text", "town": "text"}
    )
    assert load.values == {"day": ["x"], "town": ["y"]}


def test_header_of_single_column_below_title(read):
    assert read("Orders\nid\n1\n", known={"id": "text"}).values == {"id": ["1"]}


def test_header_of_years_found_by_known_name(read):
    load = read("Sales\n\nland,2025,2026\nUK,1,2\n", known={"land": "text"})
    assert load.values == {"land": ["UK"], "2025": ["1"], "2026": ["2"]}


def test_header_ignores_value_equal_to_name(read):
    load = read("a,b\n1,2\n3,town\n4,5\n", known={"town": "text"})
    assert load["a"] == ["1", "3", "4"]


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        ('5" pipe', '5" pipe'),
        ('"Big" box', '"Big" box'),
        ('"say ""hi"", twice"', 'say "hi", twice'),
        ('"two\r\nlines"', "two\r\nlines"),
        ("'tis", "'tis"),
        ("#1", "#1"),
        (" paid ", " paid "),
        ("NA", "NA"),
        ("00501", "00501"),
        ("\u00a0\u3000\t", None),
        ('""', None),
    ],
)
@pytest.mark.parametrize("size", [7, 1 << 20])
def test_cell_text_preserved(read, block_size, size, cell, value):
    block_size(size)
    assert read(f"a,b,c\n{cell},x,{cell}\n{cell},y,{cell}\n").values == {
        "a": [value] * 2,
        "b": ["x", "y"],
        "c": [value] * 2,
    }


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("id,x\n1,a\n2,b,c\n3,d,e\n", "line 3 has 3 cells, and the header has 2"),
        ("id,x\n1,a,b\n2,c,d\n", "line 2 has 3 cells"),
        ("id,x\n1,a\n\n2,b,c\n3,d,e\n", "line 4 has 3 cells"),
        ("id,x\nann,a\n\nbob,b,c\ncat,d,e\n", "line 4 has 3 cells"),
        ("id\n1\nann,x\nbob,y\n", "line 3 has 2 cells"),
        ("id\n1\n2,x\n3,y\n", "line 3 has 2 cells"),
        ('Title\r\n\r\nid,x\r\n1,"a\r\nb"\r\n2\r\n', "line 6 has 1 cell"),
        ("id,x,\n1,a,\n2,b,c\n", "line 3 has a value in column 3"),
        ('id,x\n1,a\n2,"b\n3,c\n', "line 3 has a quote"),
        ('id,x\n1,a\n2,"b\n3,"c"\n4,d\n', "line 3 has a quote"),
        ("1,a\n2,b\nid,x\n", "line 1 looks like data"),
        ("Title\nann,a\nid,x\nbob,b\n", "line 2 looks like data"),
        ('id,"x\n1,a\n', "line 1 has a quote"),
        ("id, ID\n1,2\n", "line 1 has two columns of one name"),
        ("id,_load_date\n1,2\n", "cannot be named"),
        ("id,x\n1,a\nTotal,1\n", "line 3 looks like a row of totals"),
        (b"id,x\n1,a\n2,K\xf6ln\n", "line 3 has bytes that are not UTF-8. Set `encoding`"),
        (PLAIN_CSV.encode("utf-16")[:-1], "line 3 has bytes that are not"),
        (PLAIN_CSV.encode("utf-16-le"), "set `encoding`"),
        ("\n<!DOCTYPE html>\n<title>502</title>\n", "error page"),
        ('{"error": "expired"}', "is JSON"),
        (gzip.compress(gzip.compress(b"id\n")), "packed twice"),
    ],
)
@pytest.mark.parametrize("size", [5, 1 << 20])
def test_csv_malformed_reports_line_and_cause(read, block_size, size, content, expected_message):
    block_size(size)
    with pytest.raises(ExportReadError, match=rf"^x\.csv: .*{expected_message}"):
        read(content, known={"id": "text", "x": "text"} if "like data" in expected_message else {})


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_compressed_file_truncation_rejected(read, suffix):
    compressed = COMPRESSORS[suffix](PLAIN_CSV.encode())
    assert read(compressed, name=f"x.csv.{suffix}").values == EXPECTED_VALUES
    for length in range(1, len(compressed), 3):
        with pytest.raises(ExportReadError):
            read(compressed[:length], name=f"x.csv.{suffix}")


def test_encoding_overridden_by_byte_order_mark(read):
    assert read("x\n5 €\n".encode("cp1252"), encoding="windows-1252")["x"] == ["5 €"]
    assert read("x\nKöln\n".encode("cp850"), encoding="cp850")["x"] == ["Köln"]
    assert read("x\n5 €\n".encode("utf-8-sig"), encoding="windows-1252")["x"] == ["5 €"]


def test_totals_skip_and_keep(read):
    content = "region,n\nNorth,1\nTotal,1\n\n"
    assert read(content, totals="skip")["region"] == ["North"]
    assert read(content, totals="keep")["region"] == ["North", "Total"]


def test_row_of_null_values_kept(read):
    assert read("a,b\nNA,NA\n1,na\n", null_values=["NA"]).values == {
        "a": [None, "1"],
        "b": [None, "na"],
    }


def test_unnamed_index_column_kept(read):
    assert read(",id\n0,a\n").values == {"column_1": ["0"], "id": ["a"]}


@pytest.mark.parametrize("content", ["", "\ufeff", "\n \n", ",,\n"])
@pytest.mark.parametrize("keep", [True, False])
def test_csv_blank_file_has_no_columns(read, content, keep):
    load = read(content, keep=keep, columns={"id": "text"})
    assert (load.columns, load.staged.row_count) == ({}, 0)


def test_zip_members_form_one_load(read):
    load = read(build_zip({"b.csv": "id\n2\n", "a.csv": "id\n1\n"}), name="x.zip")
    assert (load["id"], load.staged.file_names) == (["1", "2"], ("x.zip/a.csv", "x.zip/b.csv"))


@pytest.mark.parametrize("seed", range(40))
def test_wide_csv_independent_of_parse_block_size(read, monkeypatch, seed):
    generator, width = random.Random(seed), delimited.WIDE_COLUMN_COUNT
    monkeypatch.setattr(delimited, "PARSE_BLOCK_BYTES", generator.randrange(40, 120))
    cells = [
        [generator.choice(["", "a", "\ufeff", "bb"]) for _ in range(width)] for _ in range(150)
    ]
    cells = [
        generator.choice([["r", *row[1:]], ["\ufeff", *row[1:]], [""], [" "]]) for row in cells
    ]
    cells[0] = ["r" * generator.choice([1, 1, 1, 300])] * width
    line_break = generator.choice(["\n", "\r\n", "\r\n", "\r"])
    text = (
        line_break.join(",".join(row) for row in [[f"c{index}" for index in range(width)], *cells])
        + line_break
    )
    expected_rows = {number: row for number, row in enumerate(cells, 2) if len(row) > 1}
    load = read(text, delimiter=",")
    assert load.row_numbers == list(expected_rows)
    assert list(zip(*load.values.values(), strict=True)) == [
        tuple(cell or None for cell in row) for row in expected_rows.values()
    ]
    with pytest.raises(ExportReadError, match="line 152 has 2 cells"):
        read(f"{text}x,y{line_break}{text}", delimiter=",")
