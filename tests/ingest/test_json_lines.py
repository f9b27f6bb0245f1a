import gzip
import json
from decimal import Decimal

import pytest

from nightgate.core.errors import ExportReadError
from nightgate.ingest.readers import json_lines, spool


def format_lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.fixture(params=[40, 1 << 20])
def read(request, read, block_size, monkeypatch):
    """Small blocks also go through Arrow's parser and the spool's file."""
    block_size(request.param)
    if request.param == 40:
        monkeypatch.setattr(json_lines, "ARROW_MIN_BYTES", 20)
        monkeypatch.setattr(spool, "MEMORY_LIMIT_BYTES", 0)
    return lambda content, name="x.jsonl", **options: read(content, name=name, **options)


@pytest.mark.parametrize(
    ("texts", "column_type", "values"),
    [
        (["1", "null", '""'], "integer", [1, None, None]),
        (["1", "2.5"], "double", [1.0, 2.5]),
        (["1", "12345678901234567891"], "decimal(38,0)", [1, 12345678901234567891]),
        (["9" * 40], "text", ["9" * 40]),
        (["1.10", '"x"', "true"], "text", ["1.10", "x", "true"]),
        (["true", "false"], "boolean", [True, False]),
        (['"2026-01-09"', '" "'], "text", ["2026-01-09", None]),
        (['{"a": [1.10, "é"]}', "[]"], "text", ['{"a":[1.10,"é"]}', "[]"]),
    ],
)
def test_column_type_holds_all_values(read, texts, column_type, values):
    load = read("".join(f'{{"x": {text}}}\n' * 9 for text in texts))
    assert (load.columns, load["x"]) == ({"x": column_type}, [v for v in values for _ in range(9)])


def test_declared_decimal_uses_every_digit(read):
    content = '{"x": 1.10}\n' * 9 + '{"x": 1.1000000000000000001}\n' + '{"x": 1.10}\n' * 9
    load = read(content, columns={"x": "decimal(9,2)"}, decimal_mark=",")
    assert load["x"] == [Decimal("1.1")] * 9 + [None] + [Decimal("1.1")] * 9


def test_late_keys_and_empty_lines(read):
    load = read(format_lines(*[{"a": 1}] * 9) + " \r\n{}\r" + '{"late": "x", "a": 2}', keep=True)
    assert load.values == {"a": [1] * 9 + [None, 2], "late": [None] * 10 + ["x"]}
    assert load.row_numbers == [*range(1, 10), 11, 12]


def test_null_column_takes_known_type(read):
    load = read(format_lines({"N": None, "other": None}), known={"n": "integer"})
    assert load.columns == {"n": "integer", "other": "text"}


def test_empty_file_has_no_columns(read):
    assert read("", columns={"id": "integer"}).columns == {}


def test_empty_objects_counted(read):
    assert read("{}\n{}\n").staged.row_count == 2


def test_format_detected_from_content(read):
    assert read(gzip.compress(format_lines({"a": 1}).encode()), name="part-0.gz")["a"] == [1]


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        ('{"a": 1', "is not JSON"),
        ('{"a": 1}{"a": 2}', "is not JSON"),
        ('{"a":\n1}', "is not JSON"),
        ("null", "is not a JSON object"),
        ('{"a": 1, "a": 2}', "has an object with the same key twice"),
        ('{"b": "\\udc00"}', "has a .u escape"),
        ('{"\\ud800": 1}', "has a .u escape"),
        ('{"a": ' + "[" * 70 + "]" * 70 + "}", "nests deeper than 64"),
        ('{"a": ' + "[" * 20_000, "nests deeper than 64"),
        ('{"a": ' + "1" * 5000 + "}", "has a number with too many digits"),
    ],
    ids=lambda value: value[:20],
)
def test_malformed_line_reported(read, line, expected_message):
    with pytest.raises(ExportReadError, match=f"line 10 {expected_message}"):
        read(format_lines(*[{"a": 1}] * 9) + line + "\n" + format_lines({"a": 1}))
