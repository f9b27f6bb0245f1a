import math
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import pyarrow as pa
import pytest
from pydantic import ValidationError

from nightgate.core.schema import Column, ReadOptions, get_raw_column_name
from nightgate.ingest.conversion.converter import get_convertible_mask
from nightgate.ingest.staging import stage_table

DECIMAL_TYPE = "decimal(6,2)"
SAMPLE_DATE = date(2026, 1, 19)


def convert_values(values, column, timezone="Europe/London", **options):
    staged = stage_table(
        pa.table({"x": values}), ReadOptions(columns={"x": column}, **options), timezone=timezone
    )
    return staged.data["x"].to_pylist(), staged.unconverted.get("x", "")


@pytest.mark.parametrize(
    ("column", "value", "texts"),
    [
        ("integer", 1200, ["1200", "+01200", " 1200 ", "1200.0", "1.2e3", "1 200", "1,200.00"]),
        ("integer", -(2**63), ["-9223372036854775808", "−9,223,372,036,854,775,808"]),
        ("integer", 0, ["0", "-0", ".0", "0.", "0e0"]),
        (
            DECIMAL_TYPE,
            Decimal("1234.5"),
            ["1234.5", "1,234.50", "1.234,5", "1'234.5", "1234.5" + "0" * 40],
        ),
        ("decimal(2,2)", Decimal("0.05"), ["0.05", ".05", "5e-2", "00.050"]),
        (
            "double",
            1234567.5,
            ["1234567.5", "1.2345675E+6", "12,34,567.5", "1\u202f234\u202f567,5"],
        ),
        ("double", -math.inf, ["-inf", "-Infinity"]),
        ("boolean", True, ["true", "TRUE", "t", "Yes", "y", "1"]),
        ("boolean", False, ["False", "f", "NO", "0"]),
        ("date", SAMPLE_DATE, ["2026-01-19", "2026/1/19", "20260119", "19.01.2026", "1/19/2026"]),
        (
            "date",
            SAMPLE_DATE,
            ["19 Jan 2026", "19-JAN-2026", "Monday, January 19th, 2026", "2026年1月19日"],
        ),
        (
            "date",
            SAMPLE_DATE,
            ["2026-01-19 00:00:00.000", "2026-01-19T00:00:00+02:00", "1/19/2026 12:00 AM"],
        ),
        ("date", date(2026, 4, 4), ["04/04/2026"]),
        (
            {"type": "date", "format": "%d/%m/%y"},
            date(2026, 4, 3),
            ["03/04/26", "3/4/26", "2026-04-03"],
        ),
        ({"type": "date", "format": "%Y-%d-%m"}, date(2026, 4, 3), ["2026-03-04"]),
        ({"type": "date", "format": ["%d%m%Y", "%Y.%j"]}, SAMPLE_DATE, ["19012026", "2026.019"]),
        (
            "timestamp",
            datetime(2026, 7, 19, 13, 5),
            [
                "2026-07-19T13:05",
                "2026-07-19 12:05:00Z",
                "2026-07-19 07:35-04:30",
                "7/19/2026 1:05 pm",
            ],
        ),
        ("timestamp", datetime(2050, 7, 1, 1, 0, 0, 120000), ["2050-07-01T00:00:00.1200000Z"]),
        (
            "timestamptz",
            datetime(2026, 7, 19, 12, tzinfo=UTC),
            ["2026-07-19 13:00", "Sun, 19 Jul 2026 12:00:00 GMT"],
        ),
        ({"type": "timestamptz", "format": "%s"}, datetime(1970, 1, 2, tzinfo=UTC), ["86400"]),
    ],
)
def test_convert_supported_formats_in_small_and_large_batches(column, value, texts):
    for text in texts:
        assert convert_values([text], column) == ([value], ""), text
    actual, _ = convert_values([*texts, None, *["junk"] * 10_000], column)
    assert actual == [value] * len(texts) + [None] * 10_001


@pytest.mark.parametrize(
    ("column", "expected_message", "texts"),
    [
        (
            "integer",
            "rounded",
            ["1.5", "9223372036854775808", "1.23457E+15", "1e999999999999999999999"],
        ),
        ("integer", "null_values", ["0x10", "1_000", "NaN", "-", "1 2", "(3)", "١"]),
        ("integer", "decimal_mark", ["1,234", "1.000"]),
        (DECIMAL_TYPE, "rounded", ["1.005", "10000", str(2**128 + 1), "1e4"]),
        ("double", "decimal_mark", ["1,234"]),
        ("double", "null_values", ["nan(1)", "1e", "1.2.3", "1,23,4", "5 €"]),
        ("boolean", "true", ["2", "maybe"]),
        ("date", "either way round", ["03/04/2026", "3.4.2026"]),
        (
            "date",
            "format",
            ["epoch", "2026-01-19 junk", "2026-02-30", "0000-01-01", "19/01/26", "46041"],
        ),
        ("date", "timestamp", ["2026-01-19 10:00"]),
        ({"type": "date", "format": "%d/%m/%Y"}, "format", ["01/19/2026", "31/02/2026"]),
        ({"type": "date", "format": ["%d/%m/%Y", "%m/%d/%Y"]}, "keep one", ["03/04/2026"]),
        (
            "timestamp",
            "format",
            ["2026-01-19 24:00", "2026-01-19 13:00 pm", "2026-01-19 10:00 EST"],
        ),
        ("timestamp", "microsecond", ["2026-01-19 10:00:00.1234567"]),
        ("timestamptz", "clock change", ["2026-03-29 01:30", "2026-10-25 01:30"]),
    ],
)
def test_convert_invalid_value_keeps_raw_text_and_adds_hint(column, expected_message, texts):
    for text in texts:
        staged = stage_table(
            pa.table({"x": [text, " "]}),
            ReadOptions(columns={"x": column}),
            timezone="Europe/London",
        )
        assert staged.data["x"].null_count == 2, text
        assert staged.data[get_raw_column_name("x")].to_pylist() == [text, None]
        assert expected_message in staged.unconverted["x"], text


@pytest.mark.parametrize(
    ("delimiter", "mark", "texts", "values"),
    [
        (";", None, ["1,234", "12,5", "1.234,5"], [1.234, 12.5, 1234.5]),
        (";", None, ["1.234", "7"], [None, 7]),
        (";", None, ["1.234", "12.5"], [1.234, 12.5]),
        (";", ",", ["1.234", "12.5"], [1234, None]),
        ("\t", None, ["1.234", "7"], [1.234, 7]),
        ("\t", None, ["1,234", "12,5"], [1.234, 12.5]),
        ("\t", None, ["1.234", "12,5"], [None, 12.5]),
        ("\t", ".", ["1,234", "12,5"], [1234, None]),
    ],
)
@pytest.mark.parametrize("size", [4, 1 << 20])
def test_convert_ambiguous_decimal_mark_is_inferred_or_rejected(
    read, block_size, size, delimiter, mark, texts, values
):
    block_size(size)
    content = f"x{delimiter}y\n" + "".join(f"{text}{delimiter}\n" for text in texts)
    load = read(content, columns={"x": "double"}, decimal_mark=mark, keep=True)
    assert load["x"] == values
    assert ("decimal_mark" in load.advice.get("x", "")) == (None in values)


@pytest.mark.parametrize(
    ("source", "column", "values"),
    [
        ([1.0, 1.5, 1e15, 2.0**60, math.nan], "integer", [1, None, 10**15, None, None]),
        ([0.1, 0.1 + 0.2], DECIMAL_TYPE, [Decimal("0.10"), None]),
        ([1e12, 0.5], "decimal(18,2)", [Decimal(10**12), Decimal("0.5")]),
        ([1, 2**53 + 1, 2**60], "double", [1.0, None, 2.0**60]),
        ([1, 10_000], DECIMAL_TYPE, [Decimal(1), None]),
        ([Decimal("1.000"), Decimal("1.005")], DECIMAL_TYPE, [Decimal(1), None]),
        ([Decimal("1.0"), Decimal("1.5")], "integer", [1, None]),
        ([Decimal("0.1"), Decimal("0.1000000000000000000001")], "double", [0.1, None]),
        (pa.array([2**64 - 1, 1], pa.uint64()), "integer", [None, 1]),
        ([12345678901.0, 0.5], "text", ["12345678901", "0.5"]),
        ([0, 1, 2], "boolean", [False, True, None]),
        ([20260119], "date", [SAMPLE_DATE]),
        ([SAMPLE_DATE], "timestamp", [datetime(2026, 1, 19)]),
        ([datetime(2026, 1, 19), datetime(2026, 1, 19, 1)], "date", [SAMPLE_DATE, None]),
        ([datetime(2026, 7, 1, tzinfo=UTC)], "timestamp", [datetime(2026, 7, 1, 1)]),
        (
            pa.array([1000, 1], pa.timestamp("ns")),
            "timestamp",
            [datetime(1970, 1, 1, 0, 0, 0, 1), None],
        ),
        (pa.array([2**31 - 1], pa.date32()), "date", [None]),
    ],
)
def test_convert_typed_value_is_lossless_or_null(source, column, values):
    actual, hint = convert_values(source, column)
    assert (actual, bool(hint)) == (values, None in values)


def test_convert_applies_null_values_to_typed_data():
    assert convert_values([-999, 5], "integer", null_values=["-999"]) == ([None, 5], "")
    actual, _ = convert_values([math.nan, -999.0, 1.5], "double", null_values=["NaN", "-999"])
    assert actual == [None, None, 1.5]


def test_get_convertible_mask_is_null_for_blanks():
    actual = get_convertible_mask(
        pa.chunked_array([["1", "x"], [" ", None]]), Column(type="integer")
    )
    assert actual.to_pylist() == [True, False, None, None]


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"encoding": "klingon"}, "not an encoding"),
        ({"encoding": "base64"}, "not an encoding"),
        ({"delimiter": "comma"}, "expected a delimiter"),
        ({"decimal_mark": "'"}, 'expected "." or ","'),
        ({"columns": {"d": {"type": "date", "format": "DD/MM/YYYY"}}}, "needs a year"),
        ({"columns": {"d": {"type": "date", "format": "%Y-%m-%q"}}}, "%q"),
        ({"columns": {"d": {"type": "timestamp", "format": "%Y-%m-%d %H:%m"}}}, "twice"),
        ({"columns": {"d": {"format": "%Y-%m-%d"}}}, "set `type`"),
        ({"columns": {"a": "text", "b": {"aliases": ["A"]}}}, "would match both"),
        ({"columns": {"_load_date": "date"}}, "cannot be named"),
    ],
)
def test_read_options_reject_invalid_setting(settings, expected_message):
    with pytest.raises(ValidationError, match=expected_message):
        ReadOptions(**settings)


@pytest.mark.parametrize(
    ("time_format", "text"),
    [
        ("%Y%m%dT%H%M%SZ", "20260109T131800Z"),
        ("%Y-%m-%dT%H:%M:%S.000Z", "2026-01-09T13:18:00.000Z"),
        ("%d/%m/%Y %H:%M UTC", "09/01/2026 13:18 UTC"),
        ("%d/%m/%Y %H:%M (utc)", "09/01/2026 13:18 (UTC)"),
        ("%a %b %d %T GMT %Y", "Fri Jan 09 13:18:00 GMT 2026"),
        ("%d/%m/%Y %H:%M GMT%z", "09/01/2026 15:18 GMT+0200"),
        ("%d/%m/%Y %H:%M GMT+2", "09/01/2026 15:18 GMT+2"),
        ("%d/%m/%Y %H:%M+00:00", "09/01/2026 13:18+00:00"),
        ("%d/%m/%Y %H:%M -0330", "09/01/2026 09:48 -0330"),
        ("%d/%m/%Y Zeit %H:%M", "09/01/2026 Zeit 08:18"),
    ],
)
def test_format_literal_sets_utc_offset(time_format, text):
    for column_type, expected in [
        ("timestamptz", datetime(2026, 1, 9, 13, 18, tzinfo=UTC)),
        ("timestamp", datetime(2026, 1, 9, 8, 18)),
    ]:
        column = {"type": column_type, "format": time_format}
        assert convert_values([text], column, "America/New_York") == ([expected], "")


@pytest.mark.parametrize(
    ("timezone", "transition"),
    [
        ("Europe/Paris", datetime(1911, 3, 10, 23, 50, 39, tzinfo=UTC)),
        ("America/St_Johns", datetime(2010, 3, 14, 3, 31, tzinfo=UTC)),
        ("Europe/London", datetime(2026, 10, 25, 1, tzinfo=UTC)),
    ],
)
def test_timestamp_conversion_near_zone_transition(timezone, transition):
    instants = [transition + timedelta(seconds=seconds) for seconds in range(-1000, 1000)]
    expected = [instant.astimezone(ZoneInfo(timezone)).replace(tzinfo=None) for instant in instants]
    assert convert_values(instants, "timestamp", timezone) == (expected, "")
