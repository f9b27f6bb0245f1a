"""The stored rows of upsert tables, models and metrics, with fingerprints of their inputs."""

import hashlib
import json
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from nightgate.core.schema import LOAD_DATE, to_sql_type
from nightgate.core.sql import build_parquet_scan, escape_glob, literal, quote_identifier
from nightgate.warehouse.store import Commit, Store
from nightgate.warehouse.tables.data_files import UNPARTITIONED_KEY, compute_checksum
from nightgate.warehouse.tables.definitions import DERIVED_PREFIX, Table, build_files_select

FINGERPRINTS_PREFIX = "fingerprints:"
FINGERPRINT_LENGTH = 24


def compute_fingerprint(*values: object) -> str:
    """Return a digest of JSON-serializable `values`."""
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:FINGERPRINT_LENGTH]


@dataclass(frozen=True)
class TableVersion:
    """The files of a table. Equal `fingerprint` and `date_fingerprints` imply equal rows."""

    table: Table
    files: Mapping[str, str]
    fingerprint: str
    """Covers the definition, and every input that `date_fingerprints` does not."""
    date_fingerprints: Mapping[str, str] = field(default_factory=dict)
    date_column: str | None = None
    """If set, the rows with a date in this column depend on no other date's fingerprint."""
    written_keys: frozenset[str] = frozenset()
    """The keys of the `files` that are not in the store yet."""

    @classmethod
    def from_loads(
        cls, table: Table, files: Mapping[str, str], checksums: Mapping[str, str]
    ) -> Self:
        """Return the version of a dataset that consists of `files`, by date."""
        dates = {key: checksums[key][:FINGERPRINT_LENGTH] for key in sorted(files)}
        return cls(table, files, compute_fingerprint(table.to_dict()), dates, LOAD_DATE)

    def matches(self, fingerprint: str, date_fingerprints: Mapping[str, str]) -> bool:
        return (self.fingerprint, self.date_fingerprints) == (fingerprint, date_fingerprints)

    def filter_dates(self, dates: Collection[str]) -> Self:
        """Return this version with only the files that contain one of `dates`."""
        keys = {*dates, *map(get_month, dates)}
        return replace(self, files={key: file for key, file in self.files.items() if key in keys})

    def build_select(self) -> str:
        """Return a SELECT of every row in `files`."""
        if not self.table.name.startswith(DERIVED_PREFIX):
            return build_files_select(replace(self.table, mode="append"), self.files, "")
        columns = ", ".join(
            f"CAST({quote_identifier(name) if self.files else 'NULL'} AS {to_sql_type(type_)}) "
            f"AS {quote_identifier(name)}"
            for name, type_ in self.table.columns.items()
        )
        if not self.files:
            return f"SELECT {columns} WHERE false"
        patterns = [escape_glob(file) for _, file in sorted(self.files.items())]
        return f"SELECT {columns} FROM {build_parquet_scan(patterns)}"

    def build_dates_select(self, dates: Collection[str]) -> str:
        """Return a SELECT of the rows that have one of `dates` in `date_column`."""
        assert self.date_column
        select = self.filter_dates(dates).build_select()
        # A dataset has a file per date, so it needs no row filter.
        if not self.table.name.startswith(DERIVED_PREFIX):
            return select
        return f"FROM ({select}) WHERE {build_date_condition(self.date_column, dates)}"


def get_month(date_key: str) -> str:
    return date_key.rpartition("-")[0]


def build_date_condition(column: str, dates: Iterable[str]) -> str:
    values = ", ".join(f"DATE {literal(date_key)}" for date_key in sorted(dates))
    return f"{quote_identifier(column)} IN ({values})" if values else "false"


def read_derived_version(store: Store, name: str) -> TableVersion | None:
    """Return the stored rows of the upsert table, model or metric `name`, if they are complete."""
    table = store.get_table(DERIVED_PREFIX + name)
    record = store.ledger.get_setting(FINGERPRINTS_PREFIX + name)
    if not (table and record) or table.error or table.name != DERIVED_PREFIX + name:
        return None
    files = store.get_data_files(table.name)
    # The checksums tie the record to these files, whatever commit ran between the reads.
    if store.get_checksums(table.name) != record["checksums"] or not all(
        Path(file).exists() for file in files.values()
    ):
        return None
    return TableVersion(table, files, record["fingerprint"], record["dates"], record["date_column"])


def is_intact(store: Store, table_name: str, files: Mapping[str, str]) -> bool:
    """Return whether `files`, by key, have the checksums that the ledger records for the table."""
    checksums = store.get_checksums(table_name)
    return all(
        Path(file).exists() and compute_checksum(Path(file)) == checksums.get(key)
        for key, file in files.items()
    )


def save_derived_version(commit: Commit, name: str, version: TableVersion) -> None:
    """Add `version` to `commit`, unless the stored files that it reuses have been replaced."""
    store, table = commit.store, version.table
    stored, stored_files = read_derived_version(store, name), store.get_data_files(table.name)
    if (stored and stored.matches(version.fingerprint, version.date_fingerprints)) or any(
        stored_files.get(key) != version.files[key]
        for key in version.files.keys() - version.written_keys
    ):
        return
    _define_table(commit, table, version.files.keys())
    for key in sorted(version.written_keys):
        commit.put(table.name, key, Path(version.files[key]))
    record = {
        "fingerprint": version.fingerprint,
        "dates": version.date_fingerprints,
        "date_column": version.date_column,
        "checksums": store.get_checksums(table.name),
    }
    store.ledger.set_setting(FINGERPRINTS_PREFIX + name, record)


def save_reference(commit: Commit, reference: TableVersion) -> None:
    """Add `reference` to `commit`, unless the store has an intact copy with the same checksum."""
    store, table = commit.store, reference.table
    is_unchanged = store.get_checksums(table.name) == {UNPARTITIONED_KEY: reference.fingerprint}
    if not (is_unchanged and is_intact(store, table.name, store.get_data_files(table.name))):
        # The superseded file may have a column that has since become private.
        at_once = store.get_table(table.name) not in (None, table)
        commit.put(table.name, UNPARTITIONED_KEY, Path(reference.files[UNPARTITIONED_KEY]), at_once)
    commit.define_table(table)


def save_build_error(commit: Commit, name: str, error: str) -> None:
    """Replace the rows of the derived table `name` with `error`."""
    previous = commit.store.get_table(DERIVED_PREFIX + name)
    columns = previous.columns if previous else {"broken": "integer"}
    _define_table(commit, Table(DERIVED_PREFIX + name, columns, error=error), ())
    invalidate_derived_table(commit.store, name)


def drop_derived_table(commit: Commit, name: str) -> None:
    commit.drop_table(DERIVED_PREFIX + name)
    invalidate_derived_table(commit.store, name)


def invalidate_derived_table(store: Store, name: str) -> None:
    """Make the open commit recompute every row of the derived table `name`."""
    store.ledger.set_setting(FINGERPRINTS_PREFIX + name, None)


def list_derived_names(store: Store) -> list[str]:
    names = (table.name for table in store.list_tables())
    return [name.removeprefix(DERIVED_PREFIX) for name in names if name.startswith(DERIVED_PREFIX)]


def _define_table(commit: Commit, table: Table, retained_keys: Collection[str]) -> None:
    previous = commit.store.get_table(table.name)
    if previous and previous.name != table.name:
        # The name has changed case, and with it the directory.
        drop_derived_table(commit, previous.name.removeprefix(DERIVED_PREFIX))
    commit.define_table(table)
    for key in commit.store.get_data_files(table.name).keys() - retained_keys:
        commit.put_empty(table.name, key)


def find_unmerged_dates(current: TableVersion, loads: TableVersion) -> list[str] | None:
    """Return the dates of `loads` that the upsert table `current` lacks.

    Return None if merging them cannot give the right rows: the definition has changed, or an older
    date was added, restated or retracted.
    """
    merged = current.date_fingerprints
    dates = sorted(loads.date_fingerprints.keys() - merged.keys())
    is_prefix = merged.items() <= loads.date_fingerprints.items() and (
        not dates or max(merged, default="") < dates[0]
    )
    return dates if is_prefix and current.fingerprint == loads.fingerprint else None


def build_merge_select(table: Table, current_select: str, newer_select: str) -> str:
    """Return the rows of `newer_select`, and those of `current_select` that have another key."""
    same_key = " AND ".join(
        f"older.{column} IS NOT DISTINCT FROM newer.{column}"
        for column in map(quote_identifier, table.grain)
    )
    return (
        f"SELECT older.* FROM ({current_select}) AS older ANTI JOIN ({newer_select}) AS newer "
        f"ON {same_key} UNION ALL BY NAME ({newer_select})"
    )
