import json
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest

READER = """
import duckdb, json, os, sys
warehouse, query, stop = sys.argv[1:]
connection = duckdb.connect(warehouse, read_only=True, config={"threads": 1})
is_last = False
while not is_last:
    is_last = os.path.exists(stop)
    print(json.dumps(connection.sql(query).fetchall(), default=str), flush=True)
"""


@pytest.fixture
def dashboard(tmp_path_factory):
    """Repeat a query on one connection in a subprocess. The yielded list is filled at exit."""

    @contextmanager
    def start_reader(workspace, query):
        directory, reads = tmp_path_factory.mktemp("dashboard"), []
        catalog_path = workspace.home / "warehouse.duckdb"
        command = [sys.executable, "-c", READER, catalog_path, query, directory / "stop"]
        with (
            (directory / "reads").open("w") as output,
            subprocess.Popen(command, stdout=output) as reader,
        ):
            try:
                while not (directory / "reads").stat().st_size and reader.poll() is None:
                    time.sleep(0.01)
                yield reads
            finally:
                (directory / "stop").touch()
        assert reader.returncode == 0
        reads += map(json.loads, (directory / "reads").read_text().splitlines())

    return start_reader
