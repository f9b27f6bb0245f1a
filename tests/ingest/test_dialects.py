"""Seeded property tests: tables in random dialects read back equal, and noise never crashes."""

import csv
import gzip
import io
import json
import random
from contextlib import suppress
from datetime import date, datetime, timedelta
from decimal import Decimal

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nightgate.core.errors import ExportReadError
from nightgate.core.schema import ReadOptions
from nightgate.ingest.readers import json_lines
from nightgate.ingest.staging import stage_table

SEEDS, ROUNDS = range(4), 50
TOKENS = [*"ab é東,;\t|\"'#\\\n\r", "\r\n", '""', "NA", "007"]
GENERATORS = {
    "text": lambda rng: "".join(rng.choices(TOKENS, k=rng.randrange(6))),
    "integer": lambda rng: rng.randrange(-(10 ** rng.randrange(19)), 10**18),
    "decimal(18,2)": lambda rng: Decimal(rng.randrange(-(10**9), 10**9)) / 100,
    "double": lambda rng: rng.uniform(-1, 1) * 10.0 ** rng.randrange(-20, 20),
    "boolean": lambda rng: rng.random() < 0.5,
    "date": lambda rng: date(1900, 1, 1) + timedelta(rng.randrange(70_000)),
    "timestamp": lambda rng: datetime(2000, 1, 1) + timedelta(microseconds=rng.randrange(10**15)),
}


def format_value(value, rng, mark):
    if isinstance(value, datetime):
        return value.strftime(rng.choice(["%FT%T.%f", "%F %T.%f", "%b %d, %Y %I:%M:%S.%f %p"]))
    if isinstance(value, date):
        return value.strftime(rng.choice(["%F", "%Y/%m/%d", "%d %B %Y", "%F 00:00:00"]))
    if isinstance(value, Decimal | float):
        text = f"{value:,.2f}" if isinstance(value, Decimal) and rng.random() < 0.3 else str(value)
        return text.translate(str.maketrans(".,", ",.")) if mark == "," else text
    return "" if value is None else str(value)


@pytest.mark.parametrize("seed", SEEDS)
def test_csv_random_dialect_round_trips(read, block_size, seed):
    rng = random.Random(seed)
    for _ in range(ROUNDS):
        columns = {"id": "integer"} | {
            f"c{n}": rng.choice([*GENERATORS]) for n in range(rng.randint(1, 5))
        }
        table = {
            name: [
                GENERATORS[column_type](rng) if name == "id" or rng.random() < 0.8 else None
                for _ in range(20)
            ]
            for name, column_type in columns.items()
        }
        delimiter, mark, line_break = (
            rng.choice(",;\t|"),
            rng.choice(".,"),
            rng.choice(["\n", "\r\n", "\r"]),
        )
        order = rng.sample([*columns], len(columns))
        file = io.StringIO(newline="")
        file.write(rng.choice(["", f"sep={delimiter}{line_break}"]))
        quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        writer = csv.writer(file, delimiter=delimiter, lineterminator=line_break, quoting=quoting)
        writer.writerows(
            title_rows := rng.choice([[], [["Orders, all; today"], []], [[""] * len(order)]])
        )
        writer.writerow(rng.choice([name, name.upper(), f"{name} "]) for name in order)
        numbers = []
        for index in range(20):
            writer.writerows(gap := [[]] * (rng.random() < 0.1))
            writer.writerow(format_value(table[name][index], rng, mark) for name in order)
            numbers.append((numbers[-1] if numbers else len(title_rows) + 1) + len(gap) + 1)
        data = file.getvalue().encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"]))
        block_size(rng.choice([200, 1 << 20]))
        load = read(
            rng.choice([bytes, gzip.compress])(data), columns=columns, keep=rng.random() < 0.3
        )
        expected = {k: [v if str(v).strip() else None for v in vs] for k, vs in table.items()}
        assert (load.values, load.row_numbers, load.advice) == (expected, numbers, {}), data


def get_read_result(read, content, **options):
    try:
        load = read(content, **options)
    except ExportReadError:
        return None
    return repr((load.columns, load.values, load.row_numbers, load.advice))


@pytest.mark.parametrize("seed", SEEDS)
def test_csv_noise_independent_of_block_size(read, block_size, seed):
    rng = random.Random(seed)
    tokens = [*'a1,,"\n\n\r é\0\ufeff', ", ", '"a"', '""']
    for _ in range(4 * ROUNDS):
        content = rng.choice(["x\n", "x,y\n", "x, y\n", ""]) + "".join(
            rng.choices(tokens, k=rng.randrange(16))
        )
        block_size(1 << 20)
        expected = get_read_result(read, content)
        block_size(rng.randint(4, 9))
        assert get_read_result(read, content) == expected, content


@pytest.mark.parametrize("seed", SEEDS)
def test_json_parsers_agree(read, monkeypatch, seed):
    rng = random.Random(seed)
    values = [
        "1",
        "2.50",
        "1e2",
        "1e400",
        "NaN",
        "-Inf",
        "9" * 19,
        "0." + "3" * 20,
        "null",
        "true",
    ]
    values += ['"x"', '" "', '"1.5"', '"\\udc00"', '"\t"', "[1]", "01", "1.", '1}{"a":1', "1,"]
    for _ in range(2 * ROUNDS):
        content = "".join(f'{{"a": {value}}}\n' * 3 for value in rng.choices(values, k=2))
        columns = rng.choice([{}, *({"a": column_type} for column_type in GENERATORS)])
        monkeypatch.setattr(json_lines, "ARROW_MIN_BYTES", 1 << 20)
        expected = get_read_result(read, content, name="x.jsonl", columns=columns)
        monkeypatch.setattr(json_lines, "ARROW_MIN_BYTES", 30)
        assert get_read_result(read, content, name="x.jsonl", columns=columns) == expected, (
            content,
            columns,
        )


@pytest.mark.parametrize("seed", SEEDS)
def test_conversion_independent_of_invalid_neighbor(seed):
    rng = random.Random(seed)
    starts = ["", "1", "-12.5", "9" * 18, "2026-01-19", "2026-01-19 10:30", "9999-12-31T23:59:59.5"]
    options = ReadOptions(
        columns={
            column_type: column_type for column_type in [*GENERATORS, "timestamptz", "decimal(3,3)"]
        }
    )
    for _ in range(ROUNDS):
        text = rng.choice(starts) + "".join(rng.choices("00159.,-+:eZ ", k=rng.randrange(4)))
        tables = [pa.table(dict.fromkeys(options.columns, rows)) for rows in ([text], [text, "?"])]
        single, with_invalid = (stage_table(t, options, timezone="Asia/Tokyo").data for t in tables)
        assert all(
            single[column_type] == with_invalid[column_type][:1] for column_type in options.columns
        ), text


def build_samples():
    rows = [{"id": n, "note": f'é, "{n}"', "day": "2026-01-19"} for n in range(5)]
    csv.writer(text := io.StringIO()).writerows([rows[0], *(row.values() for row in rows)])
    pq.write_table(pa.Table.from_pylist(rows), parquet := io.BytesIO(), compression="none")
    book = openpyxl.Workbook()
    for row in [[*rows[0]], *([*row.values()] for row in rows)]:
        book.active.append(row)
    book.save(xlsx := io.BytesIO())
    return {
        "x.csv": text.getvalue().encode(),
        "x.csv.gz": gzip.compress(text.getvalue().encode(), mtime=0),
        "x.jsonl": "\n".join(map(json.dumps, rows)).encode(),
        "x.parquet": parquet.getvalue(),
        "x.xlsx": xlsx.getvalue(),
    }


@pytest.mark.parametrize("name", build_samples())
@pytest.mark.parametrize("seed", SEEDS)
def test_corrupt_file_raises_only_read_error(read, name, seed):
    rng, sample, rejected_count = random.Random(seed), build_samples()[name], ROUNDS
    for _ in range(ROUNDS):
        data = bytearray(sample)
        for _ in range(rng.randint(1, 3)):
            index = rng.randrange(len(data))
            data[index : index + rng.choice([1, 1, 1, 9])] = rng.choice(
                [rng.randbytes(1), b'"', b"\n", b"\0"]
            )
        with suppress(ExportReadError):
            read(bytes(data), name=name, columns={"id": "integer", "day": "date"}, keep=True)
            rejected_count -= 1
    assert rejected_count > 0
