"""Repeat a query until a file exists, and print each result or error as a line of JSON."""

import json
import sys
from pathlib import Path

import duckdb

catalog_path, query, stop_path = sys.argv[1:]
connection = duckdb.connect(catalog_path, read_only=True, config={"threads": 1})
while not Path(stop_path).exists():
    try:
        print(json.dumps({"row": connection.sql(query).fetchone()}), flush=True)
    except duckdb.Error as error:
        print(json.dumps({"error": str(error)}), flush=True)
        connection.close()
        connection = duckdb.connect(catalog_path, read_only=True, config={"threads": 1})
