"""The ledger's record of each table's current data files, from which manifests are derived."""

from typing import NamedTuple

from nightgate.warehouse.ledger.database import Ledger


class DataFile(NamedTuple):
    """The file that holds partition `key` of `table`. `path` is relative to `home`."""

    table: str
    key: str
    path: str
    size_bytes: int
    row_count: int
    checksum: str


def list_data_files(ledger: Ledger, table: str | None = None) -> list[DataFile]:
    """Return the current files of `table`, or of all tables if None, in key order."""
    clause, values = ("WHERE table_name = ?", [table]) if table else ("", [])
    rows = ledger.execute(f"SELECT * FROM data_files {clause} ORDER BY table_name, key", *values)
    return list(map(DataFile._make, rows))


def count_data_files(ledger: Ledger) -> dict[str, int]:
    """Return the number of current files of each table that has any."""
    return dict(ledger.execute("SELECT table_name, count(*) FROM data_files GROUP BY table_name"))


def get_data_file(ledger: Ledger, table: str, key: str) -> DataFile | None:
    rows = ledger.execute("SELECT * FROM data_files WHERE table_name = ? AND key = ?", table, key)
    return next(map(DataFile._make, rows), None)


def put_data_file(ledger: Ledger, file: DataFile, commit_number: int) -> None:
    ledger.execute("INSERT OR REPLACE INTO data_files VALUES (?, ?, ?, ?, ?, ?)", *file)
    _record_change(ledger, file.table, file.key, commit_number)


def delete_data_file(ledger: Ledger, table: str, key: str, commit_number: int) -> None:
    ledger.execute("DELETE FROM data_files WHERE table_name = ? AND key = ?", table, key)
    _record_change(ledger, table, key, commit_number)


def get_commit_number(ledger: Ledger, table: str, key: str) -> int | None:
    """Return the last commit that wrote or removed partition `key` of `table`."""
    query = "SELECT commit_number FROM partition_commits WHERE table_name = ? AND key = ?"
    return next((number for (number,) in ledger.execute(query, table, key)), None)


def _record_change(ledger: Ledger, table: str, key: str, commit_number: int) -> None:
    query = "INSERT OR REPLACE INTO partition_commits VALUES (?, ?, ?)"
    ledger.execute(query, table, key, commit_number)
