"""Counts stay exact above the row counts at which the query plans change."""

import math

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from nightgate.checks.measures import LARGE_LOAD_ROWS, MAX_SPARSE_ROWS
from nightgate.warehouse.session import MAX_COPIED_CELLS

ROWS = LARGE_LOAD_ROWS + 50_000
SUITE = """
grain: [id]
columns: {id: integer, n: integer}
checks:
  - {name: many, type: range, column: n, min: 10}
  - {name: last, type: range, column: n, max: 249998}
  - {name: orphans, type: relationships, column: n, to: r, field: k}
  - {name: pairs, type: unique, columns: [id, n]}
  - {name: even, type: unique, column: id, where: n % 2 = 1}
"""


@pytest.mark.parametrize("write", [pyarrow.csv.write_csv, pq.write_table])
@pytest.mark.parametrize("repeats", [0, 3, MAX_SPARSE_ROWS, ROWS // 2])
def test_failure_counts_are_exact_in_large_load(workspace, write, repeats):
    workspace.write("r.csv", "k\n0\n")
    workspace.write_suite(SUITE, "references: {r: {path: r.csv, columns: {k: integer}}}")
    ids = [*range(ROWS - repeats), *range(repeats)]
    write(
        pa.table({"id": ids, "n": [0] * MAX_SPARSE_ROWS + [*range(MAX_SPARSE_ROWS, ROWS)]}),
        workspace.directory / "big",
    )
    report = workspace.gate.check("d", workspace.directory / "big")
    odd_row_ids = [id_ for row, id_ in enumerate(ids) if row >= MAX_SPARSE_ROWS and row % 2]
    assert {result.name: result.failures for result in report.failed} == {
        name: failures
        for name, failures in {
            "id unique": repeats,
            "many": MAX_SPARSE_ROWS,
            "last": 1,
            "orphans": ROWS - MAX_SPARSE_ROWS,
            "even": len(odd_row_ids) - len(set(odd_row_ids)),
        }.items()
        if failures
    }
    assert workspace.find_result(report, "last").details["examples"] == ["249999"]
    assert workspace.find_result(report, "orphans").details["examples"][:2] == ["500", "501"]


def write_row_groups(table, path):
    pq.write_table(table, path, row_group_size=30_000)


@pytest.mark.parametrize("write", [pyarrow.csv.write_csv, write_row_groups])
@pytest.mark.parametrize("other", ["note", "File_Row_Number"])
def test_unique_finds_sparse_duplicates_at_any_index(workspace, write, other):
    workspace.write_suite("grain: [id]")
    ids = [f"k{row}" for row in range(ROWS)]
    ids[5] = ids[70_000] = None
    ids[-1], ids[30_000], ids[200_001] = "k0", "k29999", "k29999"
    write(pa.table({"id": ids, other: ["x"] * ROWS}), export := workspace.directory / "big")
    checked = workspace.gate.check("d", export)
    [run] = workspace.run(1, files=[export])
    for report in (checked, run):
        assert workspace.get_verdict(report, "unique") == "fail 2"
        assert workspace.find_result(report, "unique").details == {
            "examples": ["k0", "k29999"],
            "rows": 5,
        }
        assert workspace.get_verdict(report, "not_null") == "fail 2"


@pytest.mark.parametrize("write", [pyarrow.csv.write_csv, pq.write_table])
@pytest.mark.parametrize("rows", [3, MAX_COPIED_CELLS])
@pytest.mark.parametrize(
    "check",
    [
        "{type: range, column: x, min: 0, max: 5}",
        "{type: range, column: x, min: 0}",
        "{type: expression, sql: x <= 5}",
        "{type: sql, query: FROM d WHERE x > 5}",
    ],
)
def test_range_finds_nan_missing_from_statistics(workspace, write, rows, check):
    workspace.write_suite(f"grain: []\ncolumns: {{x: double}}\nchecks: [{check}]")
    write(
        pa.table({"x": [2.0, math.nan] + [1.0] * (rows - 2)}), export := workspace.directory / "big"
    )
    for report in (workspace.gate.check("d", export), *workspace.run(1, files=[export])):
        assert [result.failures for result in report.failed] == [1]


def test_published_range_query_excludes_nan(workspace):
    workspace.write_suite("grain: []\ncolumns: {x: double}").load(1, "x\n1\nNaN\n1\n")
    assert workspace.query("SELECT count(*) FROM d WHERE x <= 5") == [(2,)]
    assert workspace.query("SELECT count(*) FROM d WHERE x <> 1") == [(1,)]
