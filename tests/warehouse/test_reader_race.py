"""Readers of several tables against commits. RACE_QUERIES=10000 runs the full race."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from itertools import count
from pathlib import Path

import pytest

from nightgate.warehouse.store import Store
from nightgate.warehouse.tables.definitions import Table
from nightgate.warehouse.tables.parquet_files import write_rows

QUERY_COUNT = int(os.environ.get("RACE_QUERIES", "50"))
READER_SCRIPT = Path(__file__).parents[1] / "support" / "race_reader.py"
KEY_COUNT, TYPE_CHANGE_INTERVAL = 4, 10
QUERY = """SELECT (SELECT sum(amount) FROM orders), (SELECT sum(amount) FROM lines),
    (SELECT max(amount) FROM totals), (SELECT sum(amount) FROM orders WHERE amount > 0)"""


def commit_version(store, amounts, version, types):
    """Restate one key of two tables and their total. Periodically change a column's type."""
    columns = {"amount": types[version // TYPE_CHANGE_INTERVAL % len(types)]}
    amounts[str(version % KEY_COUNT)] = version + 1
    keys = [str(version % KEY_COUNT)] if version % TYPE_CHANGE_INTERVAL else list(amounts)
    partitions = [(name, key, amounts[key]) for name in ("orders", "lines") for key in keys]
    with store.commit() as commit:
        for name, key, amount in [*partitions, ("totals", "_all", sum(amounts.values()))]:
            write_rows(store.home / "rows", columns, [(amount,)])
            commit.put(name, key, store.home / "rows")
            commit.define_table(Table(name, columns))


@pytest.mark.parametrize("types", [["integer"], ["integer", "double"]], ids=["restate", "retype"])
def test_query_during_commits_reads_one_commit(tmp_path, types):
    store, amounts = Store.open(tmp_path / "home", defer_visibility=True), {}
    commit_version(store, amounts, 0, types)
    outputs = [tmp_path / f"reader{index}.jsonl" for index in range(2)]
    command = [sys.executable, READER_SCRIPT, store.catalog_path, QUERY, tmp_path / "stop"]
    with ExitStack() as stack:
        files = [stack.enter_context(path.open("w")) for path in outputs]
        readers = [stack.enter_context(subprocess.Popen(command, stdout=file)) for file in files]
        stack.callback((tmp_path / "stop").touch)
        for version in count(1):
            commit_version(store, amounts, version, types)
            time.sleep(0.03)
            assert all(reader.poll() is None for reader in readers)
            row_count = sum(path.read_text().count('{"row"') for path in outputs)
            if row_count >= QUERY_COUNT and version > 2 * TYPE_CHANGE_INTERVAL:
                break
    for path in outputs:
        results = list(map(json.loads, path.read_text().splitlines()))
        rows = [result["row"] for result in results if "row" in result]
        assert [row for row in rows if len(set(row)) > 1] == []
        assert rows == sorted(rows)
        assert rows[0] < rows[-1]
        errors = {result["error"] for result in results if "error" in result}
        # A change of type also deletes the old files, which a running query may need.
        expected = ["Close all connections", "is missing", "Cannot open"] if types[1:] else []
        assert {error for error in errors if not any(text in error for text in expected)} == set()
