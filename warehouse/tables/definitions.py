"""Definitions of tables and views, and the SQL that reads a table from its files."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import date
from typing import Any, Literal, Self

from nightgate.core.schema import LOAD_DATE, normalize_name, to_sql_type
from nightgate.core.sql import build_parquet_scan, escape_glob, quote_identifier

Mode = Literal["append", "snapshot", "upsert"]
HISTORY_SUFFIX = "_history"
SYSTEM_PREFIX = "nightgate."
DERIVED_PREFIX = "derived."
"""Table `derived.NAME` holds the rows that dashboards read as NAME."""


@dataclass(frozen=True)
class Table:
    """A stored table. `columns` maps each name to its column type."""

    name: str
    columns: dict[str, str]
    mode: Mode = "append"
    grain: tuple[str, ...] = ()
    error: str = ""
    """If set, every dashboard query of the table fails with this message."""

    @property
    def view_names(self) -> list[str]:
        """The names of the table's views in the catalog."""
        return [self.name, self.name + HISTORY_SUFFIX] if self.mode == "snapshot" else [self.name]

    @property
    def data_columns(self) -> dict[str, str]:
        return {name: type_ for name, type_ in self.columns.items() if name != LOAD_DATE}

    def to_dict(self) -> dict[str, Any]:
        stored = {
            "name": self.name,
            "columns": self.columns,
            "mode": self.mode,
            "grain": self.grain,
        }
        return stored | {"error": self.error} if self.error else stored

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        grain, error = tuple(stored["grain"]), stored.get("error", "")
        return cls(stored["name"], stored["columns"], stored["mode"], grain, error)


@dataclass(frozen=True)
class View:
    """A SELECT over tables and other views. `needs` are the views among them."""

    name: str
    sql: str
    needs: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        return {"name": self.name, "sql": self.sql, "needs": list(self.needs)}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        return cls(stored["name"], stored["sql"], tuple(stored["needs"]))


@dataclass(frozen=True)
class ViewSource:
    """The table that catalog view `name` reads. With `newest_only`, it reads the highest key."""

    name: str
    table: Table
    newest_only: bool = False

    def compute_signature(self) -> str:
        """Return a digest of everything that the view's SQL depends on."""
        parts = self.table.name, self.table.columns, self.newest_only
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def list_view_sources(tables: Iterable[Table]) -> list[ViewSource]:
    """Return the source of each catalog view over `tables`."""
    sources = {}
    for table in sorted(tables, key=lambda table: table.name.startswith(DERIVED_PREFIX)):
        for view_name in table.view_names:
            name = view_name.removeprefix(DERIVED_PREFIX)
            is_snapshot = table.mode == "snapshot" and view_name == table.name
            source = ViewSource(name, table, newest_only=is_snapshot)
            if table.mode == "upsert":
                # Its own files repeat keys. The derived table, if any, replaces this entry.
                error = f"{name} is not materialized yet. Run `nightgate run`."
                source = ViewSource(name, replace(table, error=error))
            sources[normalize_name(name)] = source
    return list(sources.values())


def build_files_select(
    table: Table, files: Mapping[str, str], name: str, candidate: tuple[date, str] | None = None
) -> str:
    """Return a SELECT of view `name` over `files`. `candidate` replaces one date with a SELECT."""
    dates = set(files)
    if candidate:
        dates.add(str(candidate[0]))
    if table.mode == "snapshot" and name == table.name:
        dates = set(sorted(dates)[-1:])
    null_columns = ", ".join(
        f"CAST(NULL AS {to_sql_type(column_type)}) AS {quote_identifier(column)}"
        for column, column_type in table.columns.items()
    )
    parts = [f"SELECT {null_columns} WHERE false"]
    if candidate and str(candidate[0]) in dates:
        dates.remove(str(candidate[0]))
        parts.append(candidate[1])
    if patterns := [escape_glob(files[key]) for key in sorted(dates)]:
        parts.append(f"SELECT * FROM {build_parquet_scan(patterns)}")
    rows = " UNION ALL BY NAME ".join(parts)
    columns = ", ".join(map(quote_identifier, table.columns))
    return _apply_upsert(table, f"SELECT {columns} FROM ({rows})")


def _apply_upsert(table: Table, select: str) -> str:
    if table.mode != "upsert":
        return select
    key = ", ".join(map(quote_identifier, table.grain))
    newest = f"row_number() OVER (PARTITION BY {key} ORDER BY {LOAD_DATE} DESC) = 1"
    return f"SELECT * FROM ({select}) QUALIFY {newest}"
