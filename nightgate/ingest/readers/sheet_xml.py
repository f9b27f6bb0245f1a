"""Streams cell values from the XML of an xlsx workbook.

The xlsx libraries lose what the gate needs: whether a formula was calculated, error cells, and
the size of the shared strings once every cell has a copy.
"""

import posixpath
from collections.abc import Iterator
from datetime import datetime
from functools import cache
from string import ascii_letters, digits
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element, XMLPullParser, fromstring
from zipfile import ZipFile

from nightgate.ingest import limits
from nightgate.ingest.readers import sheet_values
from nightgate.ingest.readers.base import CorruptFileError
from nightgate.ingest.readers.sheet_values import FormatKind, decode_escapes
from nightgate.ingest.readers.streams import TOO_LONG

CHUNK_BYTES = 16_384
MAX_COLUMN_LETTERS = 3
XML_BOOLEANS = {"1": True, "true": True, "0": False, "false": False}
type Row = tuple[int, list[Any]]
"""A row's index in the sheet, and its cells up to the last value. An empty cell is ""."""


class SheetEntry(NamedTuple):
    name: str
    member: str
    is_visible: bool


class WorkbookXml:
    """The list of worksheets, and the tables and settings that they share."""

    def __init__(self, archive: ZipFile) -> None:
        self.archive = archive
        root = fromstring(archive.read("xl/workbook.xml"))
        self.namespace = root.tag.removesuffix("workbook")
        self._relationships = fromstring(archive.read("xl/_rels/workbook.xml.rels"))
        self.sheets = list(self._list_sheets(root))
        is_1904 = _get_flag(root, "workbookPr", "date1904")
        self.epoch = sheet_values.EPOCH_1904 if is_1904 else sheet_values.EPOCH_1900
        self.needs_calculation = (
            _get_flag(root, "calcPr", "fullCalcOnLoad")
            or not _get_flag(root, "calcPr", "calcOnSave", default=True)
            or not _get_flag(root, "calcPr", "calcCompleted", default=True)
        )
        self.format_kinds = self._read_format_kinds()
        self.shared_strings = [
            self.read_string(item)
            for member in self._find_members("sharedStrings").values()
            for item in self.iter_elements(member, "si")
        ]

    def iter_elements(self, member: str, name: str) -> Iterator[Element]:
        """Yield each `name` element of `member`, and clear it once the caller has used it."""
        parser: XMLPullParser[Element] = XMLPullParser(["end"])
        tag, sheet_data_tag = self.namespace + name, self.namespace + "sheetData"
        pending_bytes, is_complete = 0, False
        with self.archive.open(member) as stream:
            while chunk := stream.read(CHUNK_BYTES):
                if is_complete:  # the remainder is read only to verify the checksum
                    continue
                if (pending_bytes := pending_bytes + len(chunk)) > limits.MAX_ROW_BYTES:
                    raise limits.ExportLimitError(f"a row {TOO_LONG}")
                parser.feed(chunk)
                events: Iterator[Any] = parser.read_events()
                for _, element in events:
                    if element.tag == tag:
                        yield element
                        element.clear()
                        pending_bytes = 0
                    elif element.tag == sheet_data_tag:
                        is_complete = True
        if not is_complete:
            parser.close()

    def read_string(self, item: Element) -> str:
        """Return the plain text and rich-text runs of `item`, without phonetic guides."""
        text_tag, run_tag = self.namespace + "t", self.namespace + "r"
        text = item.findtext(text_tag, "")
        text += "".join([run.findtext(text_tag, "") for run in item.findall(run_tag)])
        return decode_escapes(text)

    def _find_members(self, relationship_type: str) -> dict[str, str]:
        """Return the archive members of one type by relationship ID, matching names in any case."""
        names = {name.lower(): name for name in self.archive.namelist()}
        paths = {
            link.attrib["Id"]: posixpath.normpath(posixpath.join("/xl", link.attrib["Target"]))[1:]
            for link in self._relationships
            if link.attrib["Type"].endswith(f"/{relationship_type}")
        }
        default_path = f"xl/{relationship_type}.xml".lower()
        if not paths and default_path in names:  # some writers omit the relationship
            paths = {"": default_path}
        return {key: names.get(path.lower(), path) for key, path in paths.items()}

    def _list_sheets(self, root: Element) -> Iterator[SheetEntry]:
        members = self._find_members("worksheet")
        relationship_ids = {link.attrib["Id"] for link in self._relationships}
        for sheet in root.iterfind("{*}sheets/{*}sheet"):
            name = decode_escapes(sheet.attrib["name"])
            key = next((value for key, value in sheet.items() if key.endswith("}id")), "")
            is_visible = sheet.get("state", "visible") == "visible"
            if key in members:
                yield SheetEntry(name, members[key], is_visible)
            elif is_visible and key not in relationship_ids:
                raise ValueError(f"sheet `{name}` has no relationship")

    def _read_format_kinds(self) -> dict[str, FormatKind]:
        """Return the format kind by style index, for styles that display a date or a duration."""
        format_kinds = {}
        for member in self._find_members("styles").values():
            styles = fromstring(self.archive.read(member))
            kinds_by_id = dict(sheet_values.BUILTIN_FORMAT_KINDS)
            for custom in styles.iterfind("{*}numFmts/{*}numFmt"):
                code = custom.get("formatCode", "")
                kinds_by_id[int(custom.attrib["numFmtId"])] = sheet_values.classify_format(code)
            for index, style in enumerate(styles.iterfind("{*}cellXfs/{*}xf")):
                if format_kind := kinds_by_id.get(int(style.get("numFmtId", "0"))):
                    format_kinds[str(index)] = format_kind
        return format_kinds


class SheetReader:
    def __init__(self, book: WorkbookXml, member: str) -> None:
        self.book, self.member = book, member
        self._value_tag, self._formula_tag, self._inline_tag, self._cell_tag = (
            book.namespace + name for name in ("v", "f", "is", "c")
        )
        self._first_row_without_result: int | None = None
        self._first_placeholder_rows: dict[int, int] = {}
        self._calculated_columns: set[int] = set()

    def iter_rows(self) -> Iterator[Row]:
        """Yield each row that has a value."""
        row_index, width = -1, 0
        for row in self.book.iter_elements(self.member, "row"):
            cells = row.findall(self._cell_tag)
            label = (cells[0].get("r", "") if cells else "").lstrip(ascii_letters)
            label = label or row.get("r") or str(row_index + 2)
            if int(label) - 1 <= row_index:
                raise CorruptFileError("the workbook is damaged: its rows are out of order")
            row_index = int(label) - 1
            values = self._read_cells(cells, row_index, label)
            width = max(width, len(values))
            if values and (row_index + 1) * width > limits.MAX_SHEET_CELLS:
                cause = f"a sheet spans more than {limits.MAX_SHEET_CELLS:,} cells, the limit"
                raise limits.ExportLimitError(cause)
            if any(map(is_used, values)):
                yield row_index, values

    def find_uncalculated_row(self) -> int | None:
        """Return the index of the first row with an uncalculated formula, after `iter_rows`.

        A writer that cannot calculate saves 0 and asks for calculation on load. It may also have
        been given the results, so 0 is a placeholder only in a column with no other result.
        """
        if self._first_row_without_result is not None:
            return self._first_row_without_result
        placeholder_rows = [
            row_index
            for column_index, row_index in self._first_placeholder_rows.items()
            if column_index not in self._calculated_columns
        ]
        return min(placeholder_rows, default=None)

    def _read_cells(self, cells: list[Element], row_index: int, row_label: str) -> list[Any]:
        values: list[Any] = []
        column_index = -1
        for cell in cells:
            if (address := cell.get("r")) is None:
                column_index += 1
            elif (letters := address.rstrip(digits)) + row_label == address:
                column_index = _parse_column(letters)
            else:
                raise CorruptFileError("the workbook is damaged: its rows are out of order")
            value = self._read_value(cell)
            if cell.find(self._formula_tag) is not None:
                value = self._track_formula(cell, value, row_index, column_index)
            if value == "":
                continue
            if column_index == len(values):
                values.append(value)
                continue
            values += [""] * (column_index + 1 - len(values))
            if values[column_index] != "":
                raise CorruptFileError(f"the workbook is damaged: cell {address} has two values")
            values[column_index] = value
        return values

    def _read_value(self, cell: Element) -> Any:
        cell_type, text = cell.get("t", "n"), cell.findtext(self._value_tag)
        if cell_type in ("inlineStr", "str") or not text or text.isspace():
            if (inline := cell.find(self._inline_tag)) is not None:
                return self.book.read_string(inline)
            return decode_escapes(text or "")
        if cell_type == "s":
            if not 0 <= (index := int(text)) < len(self.book.shared_strings):
                raise ValueError(f"shared string {index} does not exist")
            return self.book.shared_strings[index]
        if cell_type == "b":
            return XML_BOOLEANS[text.strip().lower()]
        if cell_type not in ("n", "d"):  # an error, such as #N/A
            return text
        try:
            if cell_type == "d":
                return _parse_iso_date(text)
            number = sheet_values.parse_number(text)
        except ValueError:
            return text
        if format_kind := self.book.format_kinds.get(cell.get("s", "0")):
            return sheet_values.convert_serial(number, format_kind, self.book.epoch)
        return number

    def _track_formula(self, cell: Element, value: Any, row_index: int, column_index: int) -> Any:
        result = cell.findtext(self._value_tag)
        if value == "" and (result is None or cell.get("t") != "str"):
            if self._first_row_without_result is None:
                self._first_row_without_result = row_index
            return "="  # not blank, so that a sheet of only formulas does not count as empty
        if self.book.needs_calculation and result in ("0", "0.0", ""):
            self._first_placeholder_rows.setdefault(column_index, row_index)
        else:
            self._calculated_columns.add(column_index)
        return value


def is_used(cell: object) -> bool:
    return not isinstance(cell, str) or bool(cell.strip())


def _get_flag(root: Element, tag: str, attribute: str, default: bool = False) -> bool:
    element = root.find(f"{{*}}{tag}[@{attribute}]")
    return default if element is None else XML_BOOLEANS[element.attrib[attribute].strip().lower()]


def _parse_iso_date(text: str) -> object:
    timestamp = datetime.fromisoformat(text)
    return text if timestamp.tzinfo else timestamp if "T" in text else timestamp.date()


@cache
def _parse_column(letters: str) -> int:
    if not (letters.isascii() and letters.isalpha() and len(letters) <= MAX_COLUMN_LETTERS):
        raise CorruptFileError("the workbook is damaged: a cell has no proper address")
    number = 0
    for letter in letters.upper():
        number = 26 * number + ord(letter) - ord("@")
    return number - 1
