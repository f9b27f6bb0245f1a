import ast
import pickle
import subprocess
import sys
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import nightgate
from nightgate import Rejected, UsageError, judge
from nightgate.api.frames import to_arrow
from nightgate.checks.types.rows import NotNull, Range

ROWS = [
    {"id": 1, "status": "paid", "amount": 5.5},
    {"id": 1, "status": "PAID", "amount": None},
    {"id": 3, "status": None, "amount": -1.0},
]
SUITE = """
grain: [id]
columns: {id: integer, amount: "decimal(9,2)"}
checks:
  - {type: not_null, column: amount}
  - {type: range, column: amount, min: 0}
  - {type: accepted_values, column: status, values: [paid]}
"""


@pytest.fixture(autouse=True)
def use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def get_failure_counts(report):
    return {result.name: result.failures for result in report.failed}


def write_csv(rows):
    pd.DataFrame(rows).to_csv("rows[1].csv", index=False)
    return "rows[1].csv"


@pytest.mark.parametrize(
    "convert",
    [
        list,
        iter,
        write_csv,
        pa.Table.from_pylist,
        pa.RecordBatch.from_pylist,
        pd.DataFrame,
        lambda rows: pd.DataFrame(rows).convert_dtypes(),
        lambda rows: pd.DataFrame(rows).convert_dtypes(dtype_backend="pyarrow"),
        lambda rows: pd.DataFrame(rows).astype({"status": "category", "amount": object}),
        lambda rows: pd.DataFrame(rows).set_index("id"),
        lambda rows: pd.DataFrame(rows).set_index("id", drop=False),
        lambda rows: pd.DataFrame(rows).to_dict("records"),
        pl.DataFrame,
        pl.LazyFrame,
        lambda rows: pl.DataFrame(rows).cast({"status": pl.Categorical}),
    ],
)
def test_judge_result_is_independent_of_input_type(convert):
    assert get_failure_counts(judge(convert(ROWS), SUITE)) == {
        "id unique": 1,
        "amount not null": 1,
        "amount at least 0": 1,
        "status accepted values": 1,
    }
    assert not Path("nightgate-data").exists()


def test_judge_reads_key_first_seen_in_late_record():
    report = judge([{"a": 1}] * 5000 + [{"a": 1, "b": -1}], [Range(column="b", min=0)])
    assert get_failure_counts(report) == {"b at least 0": 1}


@pytest.mark.parametrize(
    ("column_type", "values", "expected_failures"),
    [
        ("integer", [1, "2", 3.0, np.int8(4), Decimal(5)], 0),
        ("integer", [1, "two", 2.5, True, 2**70], 4),
        ("decimal(30,1)", [2**70, 0.5], 0),
        ("date", [date(2026, 1, 1), datetime(2026, 1, 1, 9), "2026-01-02", pd.NaT], 1),
        ("boolean", [True, "no", 1, 7, pd.NA], 1),
    ],
)
def test_judge_converts_mixed_values_strictly(column_type, values, expected_failures):
    for data in ([{"x": value} for value in values], pd.DataFrame({"x": values}, dtype=object)):
        assert (
            sum(get_failure_counts(judge(data, {"columns": {"x": column_type}})).values())
            == expected_failures
        )


def test_to_arrow_encodes_nested_values_and_drops_unnamed_index():
    table = to_arrow(pd.DataFrame({0: [{"a": 1}, {"b": [2]}]}, index=[7, 9]))
    assert table.to_pydict() == {"0": ['{"a":1}', '{"b":[2]}']}


def test_judge_uses_given_timezone():
    rows = [{"at": datetime(2026, 6, 1, 23, tzinfo=UTC)}, {"at": datetime(2026, 6, 2, 8)}]
    suite = (
        "{columns: {at: timestamp}, checks: [{type: expression, sql: '\"at\"::date = _load_date'}]}"
    )
    assert judge(rows, suite, timezone="Asia/Tokyo", date=date(2026, 6, 2)).passed
    assert not judge(rows, suite, date=date(2026, 6, 2)).passed


def test_judge_accepts_functions_and_check_objects():
    def is_positive(table):
        return pc.greater(table["amount"], 0)

    report = judge(ROWS, (is_positive, lambda table: len(table) == 3, NotNull(column="status")))
    assert get_failure_counts(report) == {"is_positive": 1, "status not null": 1}


def test_judge_resolves_references_from_data_paths_and_suite_file():
    check = {"type": "relationships", "column": "id", "to": "known", "field": "id"}
    Path("rules").mkdir()
    Path("rules/known.csv").write_text("id\n3\n")
    Path("rules/suite.yml").write_text(
        f"references: {{known: {{path: known.csv}}}}\nchecks: [{check}]"
    )
    assert get_failure_counts(judge(ROWS, "rules/suite.yml")) == {"id in known": 2}
    assert get_failure_counts(judge(ROWS, [check], references={"known": "rules/known.csv"}))
    references = {"known": pl.DataFrame({"id": [1]})}
    assert get_failure_counts(judge(ROWS, Path("rules/suite.yml"), references=references)) == {
        "id in known": 1
    }


def test_judge_rejects_empty_data_and_duplicate_columns():
    assert list(get_failure_counts(judge([], SUITE))) == ["not empty"]
    assert judge([], f"{SUITE}allow_empty: true").passed
    assert "readable" in get_failure_counts(judge(pd.DataFrame([[1, 2]], columns=["a", "a"])))


@pytest.mark.parametrize(
    ("suite", "expected_message"),
    [
        ([{"type": "not_nul"}], r"suite\[0\]\['type'\]: .*Did you mean `not_null`"),
        ({"checks": [{"type": "range", "colum": "a"}]}, r"suite\['checks'\]\[0\].*`column`"),
        ("grain: [id]\nchecks:\n  - {type: pattern, column: a}", "line 3: `regex` is required"),
        ("- {type: not_null, column: a}\n- 7", "line 2: a check needs a `type`"),
        ({"type": "not_null"}, "a list of checks"),
        ("not_null", "a list of checks"),
        ("datasets: {}", "whole project"),
        ("absent.yml", "cannot be read"),
        ([{"type": "relationships", "column": "a", "to": "b", "field": "a"}], "no table `b`"),
    ],
)
def test_judge_with_invalid_suite_reports_location(suite, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        judge(ROWS, suite)


@pytest.mark.parametrize(
    "data", [7, None, {"a": [1]}, [[1]], pd.Series([1]), "absent.csv", [{"a": "\ud800"}]]
)
def test_judge_with_invalid_data_raises_usage_error(data):
    with pytest.raises(UsageError):
        judge(data)


def test_rejected_error_pickles_with_report():
    assert judge(ROWS).raise_if_rejected().passed
    with pytest.raises(Rejected, match="amount not null") as raised:
        judge(ROWS, SUITE).raise_if_rejected()
    assert pickle.loads(pickle.dumps(raised.value)).report.failed_count == 4


def test_lazy_exports_match_typed_exports():
    tree = ast.parse(Path(nightgate.__file__).read_text())
    typed = {node.asname for node in ast.walk(tree) if isinstance(node, ast.alias)} - {None}
    assert typed == set(nightgate.__all__)
    assert all(getattr(nightgate, name).__name__ == name for name in typed)


def test_package_import_defers_heavy_libraries():
    script = """if True:
        import sys, nightgate
        assert not {"pydantic", "duckdb", "pyarrow"} & sys.modules.keys()
        assert nightgate.judge([{"a": 1}]).passed and "prefect" not in sys.modules"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    "load_date", ["2026-01-01", "2026-01-01T23:00", pd.Timestamp("2026-01-01")]
)
def test_judge_accepts_iso_date(load_date):
    assert judge(ROWS, date=load_date).date == date(2026, 1, 1)


@pytest.mark.parametrize("load_date", ["01/02/2026", "2026-02-30", "", 20260101, pd.NaT])
def test_judge_with_invalid_date_raises_usage_error(load_date):
    with pytest.raises(UsageError, match="2026-01-31"):
        judge(ROWS, date=load_date)
