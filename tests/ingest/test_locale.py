import os
import subprocess
import sys

SCRIPT = """
from pathlib import Path
from nightgate.warehouse.tables.catalog import open_warehouse
from nightgate.warehouse.session import Session

query = "SELECT year(to_timestamp(1767964680)), epoch(TIMESTAMP '2026-01-09 13:18'::TIMESTAMPTZ)"
print(Session(Path.cwd(), "UTC").fetch_rows(query))
connection = open_warehouse(Path("warehouse.duckdb"), read_only=False)
print(connection.execute(f"SET TimeZone = 'UTC'; {query}").fetchall())
"""


def test_connections_use_gregorian_calendar_in_thai_locale(tmp_path):
    environment = os.environ | {"LC_ALL": "th_TH.UTF-8"}
    command = [sys.executable, "-c", SCRIPT]
    output = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert output.splitlines() == ["[(2026, 1767964680.0)]"] * 2
