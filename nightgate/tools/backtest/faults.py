"""The faults that a drill injects, each with the checks that may detect it, most lenient first."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from nightgate.checks.subject import Subject
from nightgate.config.yaml_writer import quote_if_needed
from nightgate.core import schema
from nightgate.core.schema import ROW_NUMBER_COLUMN, normalize_name
from nightgate.core.sql import literal, quote_identifier

Block = dict[str, Any]
MAX_CATEGORIES = 30
MIN_TOP_CATEGORY_ROWS = 5
IDENTIFIER_NAME = re.compile(r"(?i:(^|[\W_])(id|key|code))$|Id$")
TABLE = "night"
"""The table that a fault's SQL reads: one load, numbered from 1 in `ROW_NUMBER_COLUMN`."""


@dataclass(frozen=True)
class FaultSpec:
    name: str
    select: str | None
    """SQL for the corrupted rows, or None to resend the previous export."""
    remedies: Sequence[Block]


def list_faults(history: Subject, grain: Sequence[str]) -> list[FaultSpec]:
    """Return the faults that apply to the columns of `history`, which has the published loads."""
    generator = _FaultGenerator(history, set(map(normalize_name, grain)))
    by_column = map(generator.iter_column_faults, history.columns)
    return [*generator.iter_load_faults(), *(fault for faults in by_column for fault in faults)]


def _build_history_checks(metric: str, **settings: str) -> list[Block]:
    return [
        {"type": "history", "metric": metric, **settings, **tolerance, **season}
        for tolerance in ({}, {"tolerance": "0.25"})
        for season in ({}, {"season": "weekday"})
    ]


def _replace_column(name: str, value: str) -> str:
    return f"SELECT * REPLACE ({value} AS {quote_identifier(name)}) FROM {TABLE}"


@dataclass
class _FaultGenerator:
    history: Subject
    keys: set[str]

    def iter_load_faults(self) -> Iterator[FaultSpec]:
        volume = _build_history_checks("count(*)")
        # `unique` skips rows that have a NULL, so use only the columns that have none.
        columns = self.history.columns
        key = [c for c in columns if self._query_scalar(f"count({quote_identifier(c)}) = count(*)")]
        unique: list[Block] = [{"type": "unique", "columns": key}] if key else []
        doubled = f"FROM {TABLE} UNION ALL FROM {TABLE}"
        yield FaultSpec("Every row is there twice", doubled, unique + volume)
        partly_doubled = f"{doubled} WHERE {ROW_NUMBER_COLUMN} % 20 = 1"
        yield FaultSpec("One row in 20 is there twice", partly_doubled, unique)
        first_rows = (
            f"FROM {TABLE} WHERE {ROW_NUMBER_COLUMN} <= (SELECT count(*) FROM {TABLE}) * 0.4"
        )
        yield FaultSpec("The export stops after 40% of its rows", first_rows, volume)
        non_empty = [{"type": "row_count", "min": 1}]
        yield FaultSpec("The export has no rows", f"FROM {TABLE} LIMIT 0", non_empty)
        times = [name for name in columns if schema.is_temporal_type(columns[name])]
        freshness = [block for name in times for block in self._build_freshness_checks(name)]
        yield FaultSpec("The export of the night before is sent again", None, freshness)

    def iter_column_faults(self, name: str) -> Iterator[FaultSpec]:
        column, column_type = quote_identifier(name), self.history.type(name)
        null_checks = self._build_null_checks(name)
        half = _replace_column(name, f"CASE WHEN {ROW_NUMBER_COLUMN} % 2 = 0 THEN {column} END")
        yield FaultSpec(f"{name} is blank in half the rows", half, null_checks)
        new_column = quote_identifier(f"{name}_new")
        renamed = f"SELECT * EXCLUDE ({column}), {column} AS {new_column} FROM {TABLE}"
        yield FaultSpec(f"{name} has another name in the header", renamed, null_checks)
        if schema.is_temporal_type(column_type):
            earlier = _replace_column(name, f"{column} - INTERVAL 1 DAY")
            yield FaultSpec(f"{name} is a day early", earlier, self._build_freshness_checks(name))
        elif number := self._get_number_sql(name):
            yield from self._iter_numeric_faults(name, number)
        elif column_type == "text":
            yield from self._iter_category_faults(name)

    def _build_null_checks(self, name: str) -> list[Block]:
        rates = [{"type": "null_rate", "column": name, "max_percent": p} for p in (10, 40)]
        ratio = _build_history_checks(f"count({quote_if_needed(name)}) / count(*)")
        return [{"type": "not_null", "column": name}, *rates, *ratio]

    def _build_freshness_checks(self, name: str) -> list[Block]:
        date_sql = f"CAST({quote_if_needed(name)} AS DATE)"
        conditions = [f"{date_sql} = _load_date", f"{date_sql} = _load_date - 1"]
        return [
            *({"type": "expression", "sql": sql} for sql in conditions),
            *({"type": "freshness", "column": name, "max_age": f"{n}d"} for n in (1, 2, 3)),
        ]

    def _get_number_sql(self, name: str) -> str | None:
        """Return SQL for the column as a number, or None if it is an identifier or not numeric."""
        if normalize_name(name) in self.keys or IDENTIFIER_NAME.search(name):
            return None
        if schema.is_numeric_type(self.history.type(name)):
            return quote_if_needed(name)
        number = f"TRY_CAST({quote_if_needed(name)} AS DOUBLE)"
        all_numbers = f"count({number}) = count({quote_identifier(name)}) AND count({number}) > 0"
        is_text = self.history.type(name) == "text"
        return number if is_text and self._query_scalar(all_numbers) else None

    def _iter_numeric_faults(self, name: str, number: str) -> Iterator[FaultSpec]:
        level = _build_history_checks(f"avg({number})") + _build_history_checks(f"median({number})")
        positive = [{"type": "range", "column": name, "min": 0}]
        is_exact = self.history.type(name) not in ("text", "double")
        wide = f"CAST({number} AS DECIMAL(38, 9))" if is_exact else number
        replace = partial(_replace_column, name)
        yield FaultSpec(f"{name} is 100 times as large", replace(f"{wide} * 100"), level)
        yield FaultSpec(f"{name} has the wrong sign", replace(f"-{number}"), positive + level)
        yield FaultSpec(f"{name} is 0 in every row", replace("0"), level)

    def _iter_category_faults(self, name: str) -> Iterator[FaultSpec]:
        column = quote_identifier(name)
        counts = self.history.session.fetch_rows(
            f"SELECT {column}, count(*), min(_load_date) FROM {self.history.table} "
            f"WHERE {column} IS NOT NULL GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT {MAX_CATEGORIES + 1}"
        )
        if not 0 < len(counts) <= MAX_CATEGORIES or counts[0][1] < MIN_TOP_CATEGORY_ROWS:
            return
        # If values first appeared in the later loads, a fixed list would reject valid data.
        median_date = self._query_scalar("quantile_disc(_load_date, 0.5)")
        checks = groups = _build_history_checks("count(*)", by=name)
        if self.history.can_show_values(name) and all(first <= median_date for *_, first in counts):
            values = sorted(value for value, *_ in counts)
            checks = [{"type": "accepted_values", "column": name, "values": values}, *groups]
        upper, top_value = f"upper({column})", literal(counts[0][0])
        recased = f"CASE {column} WHEN {upper} THEN lower({column}) ELSE {upper} END"
        renamed = f"CASE {column} WHEN {top_value} THEN {column} || '_new' ELSE {column} END"
        replace = partial(_replace_column, name)
        yield FaultSpec(f"{name} changes case", replace(recased), checks)
        yield FaultSpec(f"The commonest {name} has a new name", replace(renamed), checks)
        if len(counts) > 1:
            cardinality = _build_history_checks(f"count(DISTINCT {quote_if_needed(name)})")
            second = f"FROM {TABLE} WHERE {column} IS DISTINCT FROM {literal(counts[1][0])}"
            label = f"The rows of the second commonest {name} are missing"
            yield FaultSpec(label, second, groups + cardinality)

    def _query_scalar(self, aggregate: str) -> Any:
        rows = self.history.session.fetch_rows(f"SELECT {aggregate} FROM {self.history.table}")
        return rows[0][0]
