import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nightgate.cli.main import execute_command
from nightgate.tools.learning.learner import learn_dataset
from support.synthetic_orders import generate_orders, map_column, scale_amounts, to_csv

TWO_WEEKS = range(1, 15)


def learn_from_rows(workspace, make_rows, day_numbers=TWO_WEEKS, text=to_csv):
    for day_number in day_numbers:
        workspace.write_export(day_number, text(make_rows(day_number)))
    result = learn_dataset(
        workspace.directory / "nightgate.yml", "d", str(workspace.directory / "d_{date}.csv")
    )
    return result, workspace.gate.load_project().get_dataset("d")


def get_types(dataset):
    return {name: column.type for name, column in dataset.columns.items()}


def test_init_creates_project_and_prints_run_command(workspace, monkeypatch, capsys):
    for day_number in range(1, 22):
        workspace.write_export(day_number, to_csv(generate_orders(day_number, 100)))
    monkeypatch.chdir(workspace.directory)
    assert (
        execute_command(["init", "d", "d_{date}.csv", "--from", "2026-01-01", "--to", "2026-01-14"])
        == 0
    )
    assert capsys.readouterr().out.endswith("nightgate run d --from 2026-01-01 --to 2026-01-14\n")
    assert not workspace.home.exists()
    dataset = workspace.gate.load_project().get_dataset("d")
    assert (dataset.export, dataset.grain, dataset.mode) == (
        "d_{date}.csv",
        ("order_id",),
        "append",
    )
    assert get_types(dataset) == {
        **dict.fromkeys(["order_id", "region", "postcode", "item"], "text"),
        "placed_at": "timestamp",
        "quantity": "integer",
        "amount": "decimal(18,4)",
        "tax": "double",
    }
    enumerated_columns = [
        check.column for check in dataset.checks if check.type == "accepted_values"
    ]
    assert enumerated_columns == ["region"]
    lines = (workspace.directory / "nightgate.yml").read_text().splitlines()
    assert all(" # " in line for line in lines if "- {type" in line)
    assert all(report.passed for report in workspace.run(1, 21))


@pytest.mark.parametrize("day_number", [2, 11])
@pytest.mark.parametrize(
    "inject_fault",
    [
        lambda rows: rows * 2,
        lambda rows: scale_amounts(rows, 100),
        lambda rows: map_column(rows, "region", lambda _: ""),
        lambda rows: map_column(rows, "quantity", lambda _: "ERROR", 30),
        lambda rows: [{"message": "Service unavailable"}],
    ],
)
def test_init_excludes_anomalous_load(workspace, day_number, inject_fault):
    result, dataset = learn_from_rows(
        workspace, lambda n: (inject_fault if n == day_number else list)(generate_orders(n, 80))
    )
    assert list(result.excluded) == [workspace.get_date(day_number)]
    assert (dataset.grain, get_types(dataset)["quantity"]) == (("order_id",), "integer")
    assert any(check.type == "not_null" and check.column == "region" for check in dataset.checks)


def test_init_after_permanent_change_uses_later_loads(workspace):
    result, _ = learn_from_rows(
        workspace,
        lambda n: scale_amounts(generate_orders(n, 60), 100 if n > 9 else 1),
        range(1, 21),
    )
    assert result.dates == [workspace.get_date(day_number) for day_number in range(10, 21)]


EXISTING_PROJECT = """\
# Ours.
timezone: Europe/London   # the shop's
alerts: ["${NOT_SET}"]
datasets:
  other:
    export: 'other.csv'
    grain: []
    columns: &shared
      quantity: double  # on purpose
    checks:
    - {type: accepted_values, column: c, values: [NO, on, 007, 1.50, True, ~]}
  d:
    export: d_{date}.csv
    grain: []
    columns: *shared
    checks:
    - {type: not_null, column: region, severity: warn}  # mine
"""


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_init_preserves_file_and_is_idempotent(workspace, newline):
    file = workspace.write("nightgate.yml", EXISTING_PROJECT.replace("\n", newline))
    file.chmod(0o600)
    _, dataset = learn_from_rows(
        workspace, lambda day_number: generate_orders(day_number, 40), range(1, 4)
    )
    first_content = file.read_bytes()
    assert set(EXISTING_PROJECT.splitlines()) - set(first_content.decode().split(newline)) == {
        "    columns: *shared"
    }
    assert list(workspace.gate.load_project().get_dataset("other").columns) == ["quantity"]
    assert (dataset.grain, get_types(dataset)["quantity"]) == ((), "double")
    assert [c.severity for c in dataset.checks if c.get_column_names() == ("region",)] == ["warn"]
    learn_from_rows(workspace, lambda day_number: generate_orders(day_number, 40), range(1, 4))
    assert (file.read_bytes(), file.stat().st_mode & 0o777) == (first_content, 0o600)


@pytest.mark.parametrize(
    "initial_text", ["", "# To do\n", "datasets:\n", "datasets: {d: {due: '02:00'}}"]
)
def test_init_extends_minimal_file(workspace, initial_text):
    file = workspace.write("nightgate.yml", initial_text)
    assert learn_from_rows(workspace, lambda day_number: generate_orders(day_number, 20), [1])[
        1
    ].grain == ("order_id",)
    assert ("# To do" in file.read_text()) == ("# To do" in initial_text)


def test_init_from_one_file_chooses_wide_types(workspace, capsys):
    file = workspace.write(
        "prices.csv", "id,price\n" + "".join(f"P{n},{n * 7}\n" for n in range(9))
    )
    assert workspace.run_command("init", "d", file, "--json") == 0
    assert json.loads(capsys.readouterr().out)["grain"] == ["id"]
    assert workspace.check("id,price\nP77,12345678901234.25\nP78,\n").passed


@pytest.mark.parametrize(
    ("value", "column_type", "formats"),
    [
        (lambda load_date, n: f"{n:04}", "text", ()),
        (lambda load_date, n: 10**17 + n, "text", ()),
        (lambda load_date, n: "C17" if (load_date.day, n) == (3, 3) else n, "text", ()),
        (lambda load_date, n: 2.5 if (load_date.day, n) == (3, 3) else n, "double", ()),
        (lambda load_date, n: "NA" if n == 3 else n, "integer", ()),
        (lambda load_date, n: ["true", "FALSE"][n % 2], "boolean", ()),
        (lambda load_date, n: f"{load_date:%Y%m%d}", "date", ()),
        (lambda load_date, n: f"{load_date:%d/%m/%Y}", "date", ("%d/%m/%Y",)),
        (
            lambda load_date, n: f"{load_date:%m/%d/%y} 9:{n:02} AM",
            "timestamp",
            ("%m/%d/%y %I:%M %p",),
        ),
        (lambda load_date, n: f"0{n % 9 + 1}/03/1990", "text", ()),
        (lambda load_date, n: f"{load_date}T10:{n:02}:00+01:00", "timestamptz", ()),
        (lambda load_date, n: f"{load_date} 00:00:00", "timestamp", ()),
        (lambda load_date, n: "", "text", ()),
    ],
)
def test_init_infers_column_type(workspace, value, column_type, formats):
    def make_rows(day_number):
        return [
            {"id": f"{day_number}-{n}", "v": value(workspace.get_date(day_number), n)}
            for n in range(20)
        ]

    result, dataset = learn_from_rows(workspace, make_rows, range(1, 8))
    assert (dataset.columns["v"].type, dataset.columns["v"].format) == (column_type, formats)
    assert not result.excluded


def test_init_keeps_country_code_na(workspace):
    rows = [{"country": c, "n": n} for c, n in (("NA", 1), ("DE", "NA"), ("FR", 3))]
    _, dataset = learn_from_rows(workspace, lambda _: rows, [1])
    assert (dataset.null_values, get_types(dataset)["n"]) == ((), "text")


def test_init_with_semicolons_and_decimal_commas(workspace):
    text = "nr;betrag\n" + "".join(f"B{n};1.{n:03},50\n" for n in range(40))
    _, dataset = learn_from_rows(workspace, lambda _: text, [1], text=str)
    assert get_types(dataset)["betrag"] == "decimal(18,4)"


def test_init_keeps_parquet_types(workspace):
    pq.write_table(
        pa.table({"code": ["1", "2", "3"], "n": [1.0, 2, 3]}), workspace.directory / "x.parquet"
    )
    assert workspace.run_command("init", "d", workspace.directory / "x.parquet") == 0
    assert get_types(workspace.gate.load_project().get_dataset("d")) == {
        "code": "text",
        "n": "double",
    }


def test_init_quotes_special_yaml_text(workspace):
    names = ["null", 'a "b": c', "#x, y", "${HOME}", "{0}", "key", "load_index"]
    values = ["NO", "- x", "a: b", "it's {x}", "null"]

    def make_rows(day_number):
        return [
            {"id": f"{day_number}-{n}"} | dict.fromkeys(names, values[n % 5]) for n in range(20)
        ]

    _, dataset = learn_from_rows(workspace, make_rows, range(1, 9))
    assert list(dataset.columns) == ["id", *names]
    assert not workspace.run(1, 8)[-1].warnings


def generate_events(day_number, keys):
    rng = random.Random(day_number)
    return [key | {"value": round(rng.uniform(10, 99), 3)} for key in keys]


SHAPES = {
    "snapshot": (
        lambda n, load_date: [{"sku": f"S{k}", "units": 9 + (k + n) // 4} for k in range(60 + n)],
        (("sku",), "snapshot"),
    ),
    "upsert": (
        lambda n, load_date: generate_events(
            n, [{"id": f"T{k}"} for k in range(n * 50, n * 50 + 65)]
        ),
        (("id",), "upsert"),
    ),
    "daily readings": (
        lambda n, load_date: generate_events(
            n, [{"day": load_date, "shop": f"S{k}"} for k in range(40)]
        ),
        (("day", "shop"), "append"),
    ),
    "order lines": (
        lambda n, load_date: generate_events(
            n, [{"order": n * 99 + k // 4, "line": k % 4} for k in range(80)]
        ),
        (("order", "line"), "append"),
    ),
    "unique by chance": (
        lambda n, load_date: [
            {"at": r["placed_at"], "tax": r["tax"]} for r in generate_orders(n, 20)
        ],
        ((), "append"),
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_init_infers_grain_and_mode(workspace, shape):
    make_rows, expected = SHAPES[shape]
    _, dataset = learn_from_rows(
        workspace,
        lambda day_number: make_rows(day_number, workspace.get_date(day_number)),
        range(1, 9),
    )
    assert (dataset.grain, dataset.mode) == expected
    assert all(report.passed for report in workspace.run(1, 8))


@pytest.mark.parametrize(("day_count", "weekdays"), [(14, 7), (30, 5)])
def test_init_expected_weekdays_require_four_weeks(workspace, day_count, weekdays):
    working_days = [
        day_number
        for day_number in range(1, day_count)
        if workspace.get_date(day_number).weekday() < 5
    ]
    assert (
        len(
            learn_from_rows(
                workspace, lambda day_number: generate_orders(day_number, 10), working_days
            )[1].expected
        )
        == weekdays
    )


def test_init_omits_private_values(workspace):
    workspace.write("nightgate.yml", "samples: false\n")
    learn_from_rows(workspace, lambda day_number: generate_orders(day_number, 60), range(1, 9))
    assert "North" not in (workspace.directory / "nightgate.yml").read_text()


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["nowhere_{date}.csv"], "There is no export such as"),
        (["d_{date}.csv", "--from", "2020-01-01", "--to", "2020-01-09"], "none in the range"),
        (["d_{day}.csv"], "braces"),
        (["empty.csv"], "No export has rows"),
    ],
)
def test_init_error_writes_no_file(workspace, monkeypatch, capsys, arguments, expected_message):
    monkeypatch.chdir(workspace.directory)
    workspace.write_row_counts(3)
    workspace.write("empty.csv", "a,b\n")
    assert execute_command(["init", "d", *arguments]) == 2
    assert expected_message in capsys.readouterr().err
    assert not (workspace.directory / "nightgate.yml").exists()


def test_init_compound_key_rejects_duplicates(workspace):
    def make_rows(load_date):
        return "".join(
            f"A{load_date}{order},{line}\n" for order in range(100, 200) for line in (1, 2, 3)
        )

    _, dataset = learn_from_rows(
        workspace, make_rows, range(1, 9), lambda rows: f"order_id,line\n{rows}"
    )
    assert dataset.grain == ("order_id", "line")
    report = workspace.check(f"order_id,line\n{make_rows(9)}A9100,1\n", 9)
    assert workspace.get_verdict(report, "unique") == "fail 1"
