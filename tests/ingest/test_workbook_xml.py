"""Workbooks whose XML is valid but unlike what openpyxl writes."""

import io
import re
from datetime import date, datetime
from zipfile import ZIP_DEFLATED, ZipFile

import pytest

from nightgate.core.errors import ExportReadError
from nightgate.ingest import limits

MAIN_NAMESPACE = "http://schemas.openxmlformats.org/spreadsheetml/2006/main"
STRICT_NAMESPACE = "http://purl.oclc.org/ooxml/spreadsheetml/main"
RELATIONSHIPS = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
CALCULATE_ON_LOAD = '<calcPr fullCalcOnLoad="1"/>'


def build_workbook(
    cells, strings="", properties="", number_format=14, prefix="", namespace=MAIN_NAMESPACE
):
    """Columns `id` and `x`, with one row for each of `cells`. Style 1 has `number_format`."""
    header = "".join(f'<c t="inlineStr"><is><t>{name}</t></is></c>' for name in ("id", "x"))
    rows = "".join(f"<row><c><v>{index}</v></c>{cell}</row>" for index, cell in enumerate(cells))
    format_id = number_format if isinstance(number_format, int) else 164
    styles = (
        f"<numFmts><numFmt numFmtId='164' formatCode='{number_format}'/></numFmts>"
        f'<cellXfs><xf numFmtId="0"/><xf numFmtId="{format_id}"/></cellXfs>'
    )
    sheets = f'<sheets><sheet name="S" xmlns:r="{RELATIONSHIPS}" r:id="worksheet"/></sheets>'
    members = {
        "workbook": ("workbook", properties + sheets),
        "worksheet": ("worksheet", f"<sheetData><row>{header}</row>{rows}</sheetData>"),
        "sharedStrings": ("sst", strings),
        "styles": ("styleSheet", styles),
    }
    relationships = "".join(
        f'<Relationship Id="{name}" Type="{RELATIONSHIPS}/{name}" Target="{name}.xml"/>'
        for name in members
    )
    with ZipFile(buffer := io.BytesIO(), "w", ZIP_DEFLATED) as archive:
        archive.writestr(
            "xl/_rels/workbook.xml.rels", f"<Relationships>{relationships}</Relationships>"
        )
        for name, (root, body) in members.items():
            xml = f'<{root} xmlns{prefix and ":" + prefix}="{namespace}">{body}</{root}>'
            archive.writestr(
                f"xl/{name}.xml", re.sub("</?", rf"\g<0>{prefix}:", xml) if prefix else xml
            )
    return buffer.getvalue()


@pytest.fixture
def read_column(read):
    return lambda *args, **kwargs: read(build_workbook(*args, **kwargs), name="x.xlsx")["x"]


@pytest.mark.parametrize("empty_item", ["<si/>", "<si></si>", "<si><t/></si>", "<si><r/></si>"])
def test_empty_shared_string_keeps_later_indexes(read_column, empty_item):
    cells = [f'<c t="s"><v>{index}</v></c>' for index in range(3)]
    strings = f"<si><t>paid</t></si>{empty_item}<si><t>void</t></si>"
    assert read_column(cells, strings) == ["paid", None, "void"]


@pytest.mark.parametrize("cell_type", ["s", "n", "b", "d", "e", "str", "inlineStr"])
def test_cell_without_value_is_blank(read_column, cell_type):
    cells = [f'<c t="{cell_type}">{body}</c>' for body in ("", "<v/>", "<v> </v>")]
    assert read_column(cells, "<si><t>first</t></si>") == [None] * 3


@pytest.mark.parametrize("index", ["1", "-1", "x"])
def test_invalid_shared_string_index_is_unreadable(read_column, index):
    with pytest.raises(ExportReadError, match="damaged"):
        read_column([f'<c t="s"><v>{index}</v></c>'], "<si><t>first</t></si>")


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ("a_x000D_\nb", "a\r\nb"),
        ("ref_x005F_x0041_1", "ref_x0041_1"),
        ("_xD83D__xde00_", "\U0001f600"),
        ("_xD83D_ _x12_", "_xD83D_ _x12_"),
        ("<![CDATA[a<b]]> &amp; c", "a<b & c"),
    ],
)
def test_escapes_are_decoded_in_every_string_type(read_column, stored, expected):
    cells = [
        '<c t="s"><v>0</v></c>',
        f'<c t="inlineStr"><is><t>{stored}</t></is></c>',
        f'<c t="str"><f>A1</f><v>{stored}</v></c>',
    ]
    assert read_column(cells, f"<si><t>{stored}</t></si>") == [expected] * 3


def test_rich_text_joins_runs_without_phonetic_guides(read_column):
    strings = "<si><r><t>東</t></r><r><rPr><b/></rPr><t>京</t></r><rPh><t>トウ</t></rPh></si>"
    assert read_column(['<c t="s"><v>0</v></c>'], strings) == ["東京"]


@pytest.mark.parametrize("namespace", [MAIN_NAMESPACE, STRICT_NAMESPACE])
@pytest.mark.parametrize("prefix", ["", "x"])
@pytest.mark.parametrize(("flag", "serial"), [("1", 44565), ("true", 44565), ("false", 46027)])
def test_date_system_in_any_namespace(read_column, namespace, prefix, flag, serial):
    options = {"properties": f'<workbookPr date1904="{flag}"/>', "namespace": namespace}
    cells = [f'<c s="1"><v>{serial}</v></c>']
    assert read_column(cells, prefix=prefix, **options) == [date(2026, 1, 5)]


@pytest.mark.parametrize(
    ("number_format", "serial", "expected"),
    [
        (31, 46027, date(2026, 1, 5)),
        (14, 59, date(1900, 2, 28)),
        (14, 60, 60),
        (14, -1, -1),
        (14, 20260105, 20260105),
        ("[$-409]d\\-mmm\\-yy;@", 46027, date(2026, 1, 5)),
        ("yyyy-mm-dd hh:mm:ss.000", 46027.4375115741, datetime(2026, 1, 5, 10, 30, 1)),
        ("[h]:mm", 1.5, "1 day, 12:00:00"),
        ('0 "days"', 3, 3),
        ("[Red]#,##0_m", 3, 3),
        ("General", 2**53 + 1, 2**53 + 1),
    ],
)
def test_number_format_determines_type(read_column, number_format, serial, expected):
    cells = [f'<c s="1"><v>{serial}</v></c>']
    assert read_column(cells, number_format=number_format) == [expected]


def test_iso_date_cell_is_timestamp(read_column):
    cells = ['<c t="d"><v>2026-01-05T10:30:00</v></c>']
    assert read_column(cells) == [datetime(2026, 1, 5, 10, 30)]


@pytest.mark.parametrize("prefix", ["", "x"])
@pytest.mark.parametrize(
    ("cell", "properties"),
    [
        ("<c><f>A2*10</f><v>0</v></c>", CALCULATE_ON_LOAD),
        ("<c><f>A2*10</f><v>0</v></c>", '<calcPr calcMode="manual" calcOnSave="0"/>'),
        ('<c t="str"><f>A2</f><v></v></c>', CALCULATE_ON_LOAD),
        ('<c><f t="shared" si="0"/></c>', ""),
        ('<c t="str">\n <f>A2</f>\n</c>', ""),
    ],
)
def test_uncalculated_formula_is_unreadable(read_column, prefix, cell, properties):
    with pytest.raises(ExportReadError, match="line 2 has a formula with no saved result"):
        read_column([cell], properties=properties, prefix=prefix)


@pytest.mark.parametrize(("results", "properties"), [([0, 0], ""), ([0, 10], CALCULATE_ON_LOAD)])
def test_calculated_zero_is_data(read_column, results, properties):
    cells = [f"<c><f>A2*10</f><v>{result}</v></c>" for result in results]
    assert read_column(cells, properties=properties) == results


def test_repeated_shared_string_counts_toward_decompression_limit(read_column, monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNCOMPRESSED_BYTES", limits.MB)
    text = "a" * 30_000
    cell, strings = '<c t="s"><v>0</v></c>', f"<si><t>{text}</t></si>"
    assert read_column([cell] * 20, strings) == [text] * 20
    with pytest.raises(ExportReadError, match="unpacks to more than"):
        read_column([cell] * 100, strings)


def test_sheet_filled_to_last_row_is_unreadable(read_column):
    cell = '</row><row r="{}"><c><v>1</v></c><c><v>2</v></c>'
    assert read_column([cell.format(1_048_575)]) == [None, 2]
    with pytest.raises(ExportReadError, match="probably truncated"):
        read_column([cell.format(1_048_576)])
