"""The stores of released formats, and a dashboard that still has a view of format 1."""

import tarfile
from pathlib import Path

import duckdb

STORES = Path(__file__).parents[1] / "warehouse" / "stores"
FORMAT_1_VIEW = r"""
    SELECT data.* FROM (
        SELECT max(file) AS path FROM glob('{files}')
        GROUP BY regexp_replace(file, '_\d{{12}}(\.empty)?\.parquet$', '')
    ) JOIN read_parquet('{files}', union_by_name = true, filename = 'path') AS data USING (path)"""


def extract_store(workspace, store_format):
    with tarfile.open(STORES / f"format-{store_format}.tar.xz") as store:
        store.extractall(workspace.directory, filter="data")


def count_format_1_rows(workspace):
    """Return the row count of `d` through its format 1 view, or the message of its error."""
    view = FORMAT_1_VIEW.format(files=workspace.home / "tables/d/*.parquet")
    try:
        return duckdb.sql(f"SELECT count(*) FROM ({view})").fetchall()[0][0]
    except duckdb.Error as error:
        return str(error)


def move_to_pending(workspace, pattern, commit_number):
    """Move the files that match `pattern` to where an interrupted format 1 commit leaves them."""
    for path in [path for path in workspace.home.glob(pattern) if path.is_file()]:
        target = workspace.home / "pending" / str(commit_number) / path.relative_to(workspace.home)
        target.parent.mkdir(parents=True, exist_ok=True)
        path.replace(target)
