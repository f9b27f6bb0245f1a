"""The table under evaluation, and SQL expressions over its columns."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from nightgate.checks.text_conversion import build_text_conversion
from nightgate.core.schema import (
    FILE_INDEX_COLUMN,
    INTERNAL_COLUMN_PREFIX,
    LOAD_DATE,
    ROW_NUMBER_COLUMN,
    get_raw_column_name,
    normalize_name,
    to_sql_type,
)
from nightgate.core.sql import quote_identifier
from nightgate.ingest.staged import DecimalMark, StagedLoad, has_row_index_column

if TYPE_CHECKING:
    from nightgate.checks.results import CheckResult
    from nightgate.warehouse.session import Session


@dataclass(frozen=True)
class ReferenceTable:
    """A table that a check compares with, and a note on its state for messages."""

    sql: str
    columns: Mapping[str, str]
    note: str = ""
    decimal_mark: DecimalMark = field(default_factory=DecimalMark)


@dataclass(frozen=True)
class Subject:
    session: Session
    name: str
    day: date
    view: str
    """The name of the session's view of the rows, including the internal columns."""
    columns: Mapping[str, str]
    """The type of each column that checks can use. A missing column is all NULL."""
    rows: int
    unconverted: frozenset[str] = frozenset()
    private: frozenset[str] = frozenset()
    file_names: tuple[str, ...] = ()
    lag_days: int = 0
    aliases: Mapping[str, str] = field(default_factory=dict)
    decimal_mark: DecimalMark = field(default_factory=DecimalMark)
    staged: StagedLoad | None = None
    """The staged load, if `view` selects exactly its rows."""
    dependency_values: Mapping[Hashable, object] = field(default_factory=dict)
    """The value or exception of each measure in `Measure.list_dependencies`."""
    redact_result: Callable[..., CheckResult] = lambda _check, _measure, result: result
    """Maps (check, measure, result) to the result without private values and SQL variables."""
    resolve_table: Callable[[str, bool], ReferenceTable] = field(kw_only=True)
    """Resolves a check's `to` setting. If the flag is True, only this date's load is selected."""

    @property
    def table(self) -> str:
        """The aliased view, for a FROM clause."""
        return f"{quote_identifier(self.view)} AS {quote_identifier(self.name)}"

    def is_large_parquet_file(self, min_rows: int) -> bool:
        """Return whether the data is one unfragmented Parquet file of at least `min_rows`."""
        if not self.staged or self.staged.is_fragmented:
            return False
        return isinstance(self.staged.data, Path) and self.rows >= min_rows

    @cached_property
    def _columns_by_alias(self) -> dict[str, str]:
        return {**self.aliases} | {normalize_name(name): name for name in self.columns}

    def resolve_column(self, column: str) -> str:
        return self._columns_by_alias.get(normalize_name(column), column)

    def type(self, column: str) -> str:
        name = self.resolve_column(column)
        return "date" if name == LOAD_DATE else self.columns.get(name, "text")

    def value(self, column: str) -> str:
        """Return the typed value, which is NULL where it is blank or did not convert."""
        return quote_identifier(self.resolve_column(column))

    def cast_value(self, column: str, column_type: str) -> str:
        """Return SQL for `column`, converted to `column_type` if it is a text column."""
        if self.type(column) != "text":
            return self.value(column)
        value, mark = self.value(column), self.decimal_mark
        return build_text_conversion(self.session, self.table, value, column_type, mark)

    def get_raw_value(self, column: str) -> str:
        """Return SQL for `column`, as text if any value did not convert. Only blanks are NULL."""
        name = self.resolve_column(column)
        if name not in self.unconverted:
            return quote_identifier(name)
        raw_column = quote_identifier(get_raw_column_name(name))
        return f"coalesce({raw_column}, CAST({quote_identifier(name)} AS VARCHAR))"

    def blank(self, column: str) -> str:
        name = self.resolve_column(column)
        names = [name, get_raw_column_name(name)] if name in self.unconverted else [name]
        return "(" + " AND ".join(f"{quote_identifier(part)} IS NULL" for part in names) + ")"

    def build_non_blank_condition(self, *columns: str) -> str:
        return " AND ".join(f"NOT {self.blank(column)}" for column in columns)

    def negate_condition(self, condition: str, column: str) -> str:
        """Return SQL that is true where `condition` is false or the value did not convert."""
        if self.resolve_column(column) in self.unconverted:
            return f"NOT coalesce({condition}, false)"
        return f"NOT ({condition})"

    def can_show_values(self, *columns: str) -> bool:
        """Return whether messages may quote the values of `columns`."""
        return not any(self.resolve_column(column) in self.private for column in columns)

    def select_rows(self, row_indices: Sequence[int]) -> Subject:
        """Return a subject of the 0-based `row_indices`, or `self` if rows cannot be skipped."""
        if not self.staged or has_row_index_column(self.staged.columns):
            return self
        view = f"{self.view}_at_{os.urandom(8).hex()}"
        register_staged_load(self.session, view, self.staged, self.day, self.columns, row_indices)
        return replace(self, view=view, rows=len(row_indices), staged=None)


def register_staged_load(
    session: Session,
    view: str,
    staged: StagedLoad,
    load_date: date,
    expected: Mapping[str, str],
    row_indices: Sequence[int] = (),
) -> dict[str, str]:
    """Register `staged` as `view` and return its columns. Missing `expected` columns are NULL."""
    present = set(map(normalize_name, [*staged.columns, LOAD_DATE]))
    absent = {name: expected[name] for name in expected if normalize_name(name) not in present}
    selected = [
        *map(quote_identifier, staged.columns),
        *(f"CAST(NULL AS {to_sql_type(absent[n])}) AS {quote_identifier(n)}" for n in absent),
        f"DATE '{load_date}' AS {LOAD_DATE}",
        *(quote_identifier(get_raw_column_name(name)) for name in staged.unconverted),
        ROW_NUMBER_COLUMN,
        FILE_INDEX_COLUMN,
    ]
    select = f"SELECT {', '.join(selected)}"
    session.register_table(view, lambda: f"{select} FROM {session.scan(staged, row_indices)}")
    return staged.columns | absent


def select_visible_columns(view: str) -> str:
    """Return a SELECT of `view` without its internal columns."""
    columns = f"COLUMNS(c -> NOT starts_with(c, '{INTERNAL_COLUMN_PREFIX}'))"
    return f"SELECT {columns} FROM {quote_identifier(view)}"
