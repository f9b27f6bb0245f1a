import io
from datetime import date, datetime, time
from decimal import Decimal
from zipfile import ZipFile

import openpyxl
import pytest

from nightgate.core.errors import ExportReadError


def build_workbook(origin=(1, 1), **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row, cells in enumerate(rows, origin[0]):
            for column, value in enumerate(cells, origin[1]):
                sheet.cell(row, column, value)
    book.save(buffer := io.BytesIO())
    return buffer.getvalue()


def replace_in_members(content, old, new):
    with ZipFile(io.BytesIO(content)) as source, ZipFile(buffer := io.BytesIO(), "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(old, new))
    return buffer.getvalue()


@pytest.fixture
def read(read):
    return lambda content, **options: read(content, name="x.xlsx", **options)


def test_cell_types_preserved(read):
    rows = [
        ["n", "x", "day", "at", "yes", "clock", "mixed"],
        [1, 1 / 3, date(2026, 1, 9), datetime(2026, 1, 9), True, time(9, 30), 1],
        [None, 2, date(2026, 1, 10), datetime(2026, 1, 9, 10, 30, 1), False, None, "late"],
    ]
    assert read(build_workbook(a=rows)).values == {
        "n": [1, None],
        "x": [1 / 3, 2],
        "day": [date(2026, 1, 9), date(2026, 1, 10)],
        "at": [datetime(2026, 1, 9), datetime(2026, 1, 9, 10, 30, 1)],
        "yes": [True, False],
        "clock": ["09:30:00", None],
        "mixed": ["1", "late"],
    }


def test_typed_cells_ignore_text_formats(read):
    rows = [["day", "x"], [date(2026, 4, 3), 1.234000000000001], ["03/04/2026", "1,5"]]
    columns = {"day": {"type": "date", "format": "%d/%m/%Y"}, "x": "decimal(9,3)"}
    assert read(build_workbook(a=rows), columns=columns, decimal_mark=",").values == {
        "day": [date(2026, 4, 3)] * 2,
        "x": [Decimal("1.234"), Decimal("1.5")],
    }


@pytest.mark.parametrize("origin", [(1, 1), (3, 2)])
def test_error_cell_fails_conversion_with_row_number(read, origin):
    rows = [["Orders"], [], ["id", "x"], [1, 5], [], [2, "#DIV/0!"]]
    load = read(build_workbook(origin, a=rows), columns={"x": "integer"})
    assert (load["x"], load.raw("x")) == ([5, None], [None, "#DIV/0!"])
    assert load.row_numbers == [origin[0] + 3, origin[0] + 5]


def test_sheet_selected_by_name_or_columns(read):
    content = build_workbook(notes=[["note"], ["hello"]], empty=[], orders=[["id"], [1]])
    assert read(content, sheet="Orders")["id"] == read(content, known={"id": "text"})["id"] == [1]
    for settings in ({}, {"sheet": "order"}):
        with pytest.raises(
            ExportReadError, match="Set `sheet` to one of `notes`, `empty`, `orders`"
        ):
            read(content, **settings)


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (build_workbook(a=[["id", "x"], [1, 2], [3, 4, 5]]), "line 3 has a value in column 3"),
        (
            build_workbook(a=[["id", "x"], [1, "=A2*2"]]),
            "line 2 has a formula with no saved result",
        ),
        (
            build_workbook(a=[["id", "x"], [1, 2], ["Total", 2]]),
            "line 3 looks like a row of totals",
        ),
        (build_workbook(a=[["id"], [1]])[:2000], "cut short"),
        (replace_in_members(build_workbook(a=[["id"], [1]]), b'r="A1"', b'r="A9"'), "out of order"),
        (b"id\n1\n", "named .xlsx"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", "password"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_workbook_rejected(read, content, expected_message):
    with pytest.raises(ExportReadError, match=expected_message):
        read(content)
