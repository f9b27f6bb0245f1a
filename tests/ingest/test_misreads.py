"""Rows that are not data, and dialects that the defaults would misread."""

import csv
import io
import random
import re

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nightgate.core.errors import ExportReadError
from nightgate.core.schema import ReadOptions
from nightgate.ingest import limits


def build_workbook(content):
    book = openpyxl.Workbook()
    for row in csv.reader(content.splitlines()):
        book.active.append([float(c) if re.fullmatch(r"[\d.]+", c) else c or None for c in row])
    book.save(buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.fixture(params=["csv", "csv_small_blocks", "xlsx"])
def read_grid(request, read, block_size):
    if request.param == "xlsx":
        return lambda content, **options: read(build_workbook(content), name="x.xlsx", **options)
    if request.param == "csv_small_blocks":
        block_size(9)
    return read


@pytest.mark.parametrize(
    ("rows", "total_lines"),
    [
        ("a,EUR,20\nb,EUR,10\nTotal,EUR,30", [4]),
        ("TOTAL,,30\na,x,20\nb,x,10", [2]),
        ("a,x,20\nTotal,x,30\nz,x,10", [3]),
        ("a,x,20\nTotal,x,20", [3]),
        ("Total,,0.00", [2]),
        ("a,x,1\nb,x,2\nTotal,x,3", [4]),
        ("a,x,20\nb,x,10\n,,30", [4]),
        ("All,x,30\na,x,20\nb,x,10", [2]),
        ("a,0.5,20\nb,0.7,10\nSumme,0.6,30", [4]),
        ("a,x,33.33\nb,x,33.33\nc,x,33.33\nTotal (3),x,100.00", [5]),
        ('a,x,"$1,200.50"\nb,x,($0.50)\nTotal,x,"$1,200.00"', [4]),
        ("a,x,20\nb,x,10\nGrand Total,x,17", [4]),
        ("n,a,5\nn,b,6\nn Total,,11\ns,a,7\ns Total,,7\nTotal,,18", [4, 6, 7]),
        ("Total,,25\nn,Total,11\nn,a,5\nn,b,6\ns,Total,14\ns,a,6\ns,b,8", [2, 3, 6]),
        ("n,a,5\ns,a,6\nn,b,6\ns,b,8\nn,Total,11\ns,Total,14", [6, 7]),
        ("Total Wine,x,7\na,x,20\nb,x,10\nTotal,x,37", [5]),
    ],
)
def test_totals_held_skipped_or_kept(read_grid, rows, total_lines):
    content = f"name,detail,amount\n{rows}\n"
    lines = list(range(2, content.count("\n") + 1))
    with pytest.raises(ExportReadError, match=f"line {total_lines[0]} .*`totals`"):
        read_grid(content)
    skipped = read_grid(content, totals="skip")
    assert skipped.row_numbers == [line for line in lines if line not in total_lines]
    assert read_grid(content, totals="keep").row_numbers == lines


@pytest.mark.parametrize(
    "content",
    [
        "customer,amount\nAcme,20\nTotal,7\nZenith,10\n",
        "customer,amount\nAcme,20\nZenith,10\nTotal,7\n",
        "customer,amount\nAcme,10\nTotal,10\nZenith,5\n",
        "customer,amount\nTotal,7\n",
        "id,customer,amount\n1,Acme,20\n2,Zenith,10\n3,Total,15\n",
        "customer,amount\nAcme,0\nZenith,0\nTotal,0\nBolt,4\n",
        "customer,amount\nAcme,20\nZenith,10\nTotally,30\n",
        "product,stock\nCar,5\nVan,9\nTrailer,70\n",
        "grade,count\nR,5\nS,9\nT,2\n",
        "name,note\nAnn Lee,x\nBob Ray,\n",
        "id,town\nA1,town\nid,York\n",
        "country,2024,2025\nUK,1999,2010\n",
        "2024,2025\n10,20\n",
        "region,2026-01-01,2026-01-02\nnorth,5,6\n",
        "store,1,2,3\nnorth,5,6,9\n",
        "Q1,Q2\n5,6\n",
    ],
)
@pytest.mark.parametrize("totals", [None, "skip"])
def test_data_without_evidence_kept(read_grid, content, totals):
    assert read_grid(content, totals=totals).staged.row_count == content.count("\n") - 1


def test_totals_frequent_label_kept(read):
    generator = random.Random(0)
    names = generator.choices(["Total", "Shell", "Esso"], k=5000)
    content = "".join(f"{name},{generator.randint(1, 12)}\n" for name in names)
    assert read(f"name,litres\n{content}", totals="skip").staged.row_count == 5000


def test_totals_skip_drops_last_average(read_grid):
    assert read_grid("name,score\na,20\nb,10\nTotal,15\n", totals="skip")["name"] == ["a", "b"]


def test_totals_label_not_converted(read_grid):
    load = read_grid("id,n\n1,20\n2,10\nTotal,30\n", totals="skip", columns={"id": "integer"})
    assert (load["id"], load.advice) == ([1, 2], {})


def test_totals_error_counts_multiline_cells(read):
    with pytest.raises(ExportReadError, match="line 6 .*`totals`"):
        read('sep=;\nname;n\n"a\nb";1.000,5\nc;2\nTotal;1.002,5\n')


@pytest.mark.parametrize(
    "content",
    [
        "1001,2026-01-09,12.50\n1002,2026-01-10,13.50\n",
        "1001,Leeds,x\n",
        "A1,Leeds,x\nA2,York,y\n",
        "2024,Leeds,x\n2025,York,y\n",
        "ann,2026-01-09,x\nbob,2026-01-10,y\n",
        "a@example.org,Ann,x\nb@example.org,Bob,y\n",
    ],
)
def test_header_missing(read_grid, content):
    with pytest.raises(ExportReadError, match="line 1 .*`header: false`"):
        read_grid(content)
    load = read_grid(content, header=False, columns=dict.fromkeys("abc", "text"))
    assert load.row_numbers == list(range(1, content.count("\n") + 1))
    assert load["a"][0] == content.split(",")[0]
    assert read_grid(content, header=True).staged.row_count == content.count("\n") - 1


@pytest.mark.parametrize("content", ["ann,secret,secret\nbob,x,y\n", "secret,email,7\nx,y,8\n"])
def test_header_missing_quotes_no_private_value(read_grid, content):
    with pytest.raises(ExportReadError, match="`header: false`") as error:
        read_grid(content, columns={"email": {"private": True}})
    assert "secret" not in str(error.value)


def test_header_missing_with_known_columns(read_grid):
    with pytest.raises(ExportReadError, match="none of the expected column names"):
        read_grid("ann,Leeds\nbob,York\n", known={"name": "text", "town": "text"})


def test_header_false_detects_delimiter(read):
    options = {"header": False, "columns": {"id": "integer", "n": "double"}}
    assert read("1;2\n2;3,5\n", **options).values == {"id": [1, 2], "n": [2, 3.5]}
    with pytest.raises(ExportReadError, match="`delimiter`"):
        read("1;2,5\n2;3,5\n", **options)


@pytest.mark.parametrize("header", ["id,town", '\ufeff"id","town"', "TOWN,ID"])
@pytest.mark.parametrize("columns", [{}, {"id": "integer"}])
def test_header_repeated(read_grid, header, columns):
    with pytest.raises(ExportReadError, match="line 3 repeats the header"):
        read_grid(f"id,town\n1,Leeds\n{header}\n2,York\n", columns=columns)


@pytest.mark.parametrize(
    ("footer", "row_count"),
    [
        ("TRAILER,2", 1),
        ("TRL,0000004", 1),
        ("TRAILER,999", 1),
        ("T,2", 1),
        ("Record count,2", 1),
        ("(2 rows),", 1),
        ("*** END OF REPORT ***,", 1),
        ("Generated on 2026-01-09,", 1),
        ("\nWon deals,\n\nSales team only,\n", 2),
    ],
)
def test_footer_held_or_skipped(read_grid, footer, row_count):
    content = f"id,amount\nA1,5\nA2,6\n{footer}\n"
    with pytest.raises(ExportReadError, match="`skip_footer`"):
        read_grid(content)
    assert read_grid(content, skip_footer=row_count)["id"] == ["A1", "A2"]
    assert read_grid(content, skip_footer=0).staged.row_count == 2 + row_count


@pytest.mark.parametrize("footer", ["closing line", '"two\nlines"', '"unclosed', "a,b,c"])
def test_skip_footer_malformed_row(read, footer):
    assert read(f"id,n\n1,5\n{footer}\n,\n", skip_footer=1).values == {"id": ["1"], "n": ["5"]}


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        (r'"say \"hi\" twice"', 'say "hi" twice'),
        (r'"5\""', '5"'),
        (r'"a\", b"', 'a", b'),
        (r"a\,b", "a,b"),
        ("a\\\nb", "a\nb"),
    ],
)
def test_escape_held_or_read(read, cell, value):
    content = f"id,note\n1,{cell}\n2,{cell}\n"
    with pytest.raises(ExportReadError, match="`escape"):
        read(content)
    assert read(content, escape="\\")["note"] == [value, value]


def test_escape_unset_keeps_trailing_backslash(read):
    load = read('path,note\n"C:\\a\\","x"\n"C:\\b\\",5" pipe\n')
    assert load["path"] == ["C:\\a\\", "C:\\b\\"]


@pytest.mark.parametrize("delimiter", ["\t", ","])
def test_stray_quote_held_or_read(read, delimiter):
    content = 'id,title\n1,"Open air\n2,plain\n3,pipe 5"\n4,last\n'.replace(",", delimiter)
    with pytest.raises(ExportReadError, match="line 2 .*`quote"):
        read(content)
    assert read(content, quote="")["title"] == ['"Open air', "plain", 'pipe 5"', "last"]
    assert read(content, quote='"')["id"] == ["1", "4"]


@pytest.mark.parametrize("value", ["12 High St\nLeeds, UK", "first\nred,green"])
def test_multiline_cell_with_delimiter_kept(read, value):
    assert read(f'id,note\n1,"{value}"\n')["note"] == [value]


@pytest.mark.parametrize("delimiter", ["~|~", "¦", "§", "::", "^", "\x01"])
def test_delimiter_held_or_read(read, delimiter):
    content = f"id{delimiter}town\n1{delimiter}Leeds\n"
    with pytest.raises(ExportReadError, match="`delimiter`"):
        read(content)
    assert read(content, delimiter=delimiter).values == {"id": ["1"], "town": ["Leeds"]}


@pytest.mark.parametrize("seed", range(16))
def test_substitution_round_trip(read, block_size, seed):
    generator = random.Random(seed)
    delimiter, quote = generator.choice([",", "~|~", "¦"]), generator.choice(['"', "'", "þ", ""])
    tokens = [delimiter, "\\", "\n", "\r\n", '"', "'", "\x1f", "é", "þ", "\ufdd0\ufdd2"]
    rows = [[f"x{''.join(generator.choices(tokens, k=4))}x" for _ in "ab"] for _ in range(20)]
    special = "|".join(map(re.escape, filter(None, ["\\", quote, delimiter, "\r\n", "\n"])))

    def encode_cell(cell):
        return quote + re.sub(special, lambda match: f"\\{match[0]}", cell) + quote

    content = "".join(delimiter.join(map(encode_cell, row)) + "\n" for row in [["a", "b"], *rows])
    block_size(generator.choice([7, 1 << 20]))
    options = {"delimiter": delimiter, "quote": quote, "escape": "\\"}
    assert [*map(list, zip(*read(content, **options).values.values(), strict=True))] == rows
    line_number = content.count("\n") + 1
    with pytest.raises(ExportReadError, match=f"line {line_number} has 1 cell"):
        read(f"{content}{encode_cell('x' + quote + delimiter)}\n", **options)
    with pytest.raises(ExportReadError, match=f"line {line_number} has bytes that are not UTF-8"):
        read(content.encode() + b"\xf6\n", **options)


@pytest.mark.parametrize(
    "options", [{"header": False}, {"quote": "ab"}, {"escape": ";", "delimiter": ";"}]
)
def test_read_options_invalid_combination(options):
    with pytest.raises(ValueError, match="header|quote|escape"):
        ReadOptions(**options)


def test_csv_trailing_nul_bytes(read):
    with pytest.raises(ExportReadError, match="line 3 ends in NUL"):
        read("id,town\n1,Leeds\n2,Yo\0\0\0")


def test_stage_many_small_parts(read):
    parts = ["id\n" + "".join(f"{part}0{row}\n" for row in range(10)) for part in range(1, 6)]
    assert read(*parts, keep=True).staged.row_count == 50


@pytest.mark.parametrize("name", ["x.csv", "x.jsonl", "x.parquet"])
def test_row_limit_exceeded(read, name):
    cell = "x" * (11 * limits.MB)
    if name == "x.parquet":
        pq.write_table(pa.table(dict.fromkeys("abc", (cell,))), buffer := io.BytesIO())
        content = buffer.getvalue()
    elif name == "x.csv":
        content = f"a,b,c\n{cell},{cell},{cell}\n"
    else:
        content = f'{{"a": "{cell}", "b": "{cell}", "c": "{cell}"}}\n'
    with pytest.raises(ExportReadError, match="longer than 32 MB"):
        read(content, name=name, keep=True)


def test_header_missing_with_value_equal_to_name(read_grid):
    with pytest.raises(ExportReadError, match="only one of the expected") as error:
        read_grid("secret,phone\nbob,post\n", columns={"name": {"private": True}, "phone": "text"})
    assert "secret" not in str(error.value)


def test_decimal_mark_evidence_shared_by_parts(read):
    parts, columns = ("id|n\n1|12,5\n", "id|n\n2|1.234\n"), {"n": "double"}
    whole = read("id|n\n1|12,5\n2|1.234\n", columns=columns)
    assert read(*parts, columns=columns)["n"] == whole["n"] == [12.5, None]
