"""Prefiltered results must equal those of a full scan."""

import math
import random

import duckdb
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from nightgate import judge
from nightgate.checks.measures import LARGE_LOAD_ROWS, MAX_SPARSE_ROWS
from nightgate.checks.types import rows as row_checks

ROWS = LARGE_LOAD_ROWS + 10_000
GROUP = 8192
SUITE = """
grain: []
columns: {a: double, a.b: double, code: text}
checks:
  - {name: blank a, type: not_null, column: a}
  - {name: blank code, type: not_null, column: code}
  - {name: both, type: range, column: a.b, min: 0, max: 5}
  - {name: low, type: range, column: a.b, min: 0}
  - {name: some, type: range, column: a.b, max: 5, where: a > 1}
  - {name: listed, type: accepted_values, column: code, values: [x, y]}
  - {name: total, type: metric, metric: count(a), min: 1}
"""
RULES = {
    "blank a": lambda a, b, code: a is None,
    "blank code": lambda a, b, code: code is None,
    "both": lambda a, b, code: b is not None and not 0 <= b <= 5,
    "low": lambda a, b, code: b is not None and not 0 <= b < math.inf,
    "some": lambda a, b, code: a == 2 and b is not None and not -math.inf < b <= 5,
    "listed": lambda a, b, code: code == "z",
}
EDGE_VALUES = [None, -0.0, 5.0, -5e-324, math.nextafter(5, 6), math.inf, -math.inf]


def write_with_arrow(table, path):
    pq.write_table(table, path, row_group_size=GROUP)


def write_fragmented(table, path):
    pq.write_table(table, path, row_group_size=1000)


def write_without_statistics(table, path):
    pq.write_table(table, path, row_group_size=GROUP, write_statistics=False)


def write_with_duckdb(table, path):
    duckdb.from_arrow(table).write_parquet(str(path), row_group_size=GROUP)


def build_columns(row_indices, edge_values):
    pick = random.Random(7).choice
    a, b, code = [1.0, 2.0] * (ROWS // 2), [3.0] * ROWS, ["x"] * ROWS
    for index in row_indices:
        a[index], b[index], code[index] = (
            pick([None, 2.0]),
            pick(edge_values),
            pick([None, "y", "z"]),
        )
    return {"a": a, "a.b": b, "code": code}


@pytest.mark.parametrize(
    "write",
    [
        pyarrow.csv.write_csv,
        write_with_arrow,
        write_fragmented,
        write_without_statistics,
        write_with_duckdb,
    ],
)
@pytest.mark.parametrize(
    ("row_indices", "edge_values"),
    [
        ([], EDGE_VALUES),
        ([*range(9), *range(GROUP - 9, GROUP + 9), *range(ROWS - 9, ROWS)], EDGE_VALUES),
        (range(100_000, 100_040), [math.nan, 1.0]),
        (range(50_000, 50_000 + MAX_SPARSE_ROWS + 100), EDGE_VALUES),
        (range(50_000, 50_000 + 4 * MAX_SPARSE_ROWS), EDGE_VALUES),
        (range(0, ROWS, GROUP), EDGE_VALUES),
    ],
    ids=["none", "at edges", "only nan", "many in all", "many in each", "in every group"],
)
def test_prefilter_results_match_full_scan(workspace, monkeypatch, write, row_indices, edge_values):
    monkeypatch.setattr(row_checks, "MIN_ISOLATED_QUERY_ROWS", LARGE_LOAD_ROWS)
    columns = build_columns(row_indices, edge_values)
    write(pa.table(columns | {"n": range(ROWS)}), export := workspace.directory / "big")
    report = workspace.write_suite(SUITE).gate.check("d", export)
    first_row = 2 if write is pyarrow.csv.write_csv else 1
    for name, fails in RULES.items():
        rows = [
            first_row + index
            for index in row_indices
            if fails(*(c[index] for c in columns.values()))
        ]
        result = workspace.find_result(report, name)
        assert (result.status, result.failures) == ("fail" if rows else "pass", len(rows)), name
        assert ", ".join(map(str, rows[:3])) in result.message


def test_prefilter_reruns_after_set_aside(workspace):
    workspace.write_suite("""
        grain: []
        columns: {a: double}
        checks:
          - {type: range, column: a, max: 5, set_aside: 2}
          - {type: not_null, column: a, severity: warn}
    """)
    values = [1.0] * ROWS
    values[3], values[-2], values[-1] = 6.0, None, math.nan
    write_with_arrow(
        pa.table({"a": values, "n": range(ROWS)}), export := workspace.directory / "big"
    )
    [report] = workspace.run(1, files=[export])
    assert (report.outcome, report.rows_set_aside) == ("published", 2)
    assert f"(row {ROWS - 1})" in workspace.find_result(report, "not_null").message
    assert workspace.query("SELECT count(*), max(a) FROM d") == [(ROWS - 2, 1.0)]


def test_corrupt_page_breaks_only_checks_that_read_it(workspace):
    # The reader itself searches the first and last row groups for total rows.
    columns = build_columns(range(GROUP, GROUP + 20), EDGE_VALUES)
    write_with_arrow(pa.table(columns), export := workspace.directory / "big")
    page = pq.read_metadata(export).row_group(1).column(0).data_page_offset
    with export.open("r+b") as file:
        file.seek(page)
        file.write(b"\xff" * 12)
    report = workspace.write_suite(SUITE.replace(", where: a > 1", "")).gate.check("d", export)
    assert workspace.get_verdict(report, "blank a") == "broken"
    assert workspace.get_verdict(report, "blank code") == f"fail {columns['code'].count(None)}"


def test_prefilter_is_disabled_for_overridden_condition():
    class Above(row_checks.Range):
        def failing(self, load):
            return f"{load.value(self.column)} <= {self.min}"

    report = judge(pa.table({"x": [0.0, 1.0]}), [Above(column="x", min="0")])
    assert [result.failures for result in report.failed] == [1]
