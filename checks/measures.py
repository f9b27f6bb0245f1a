"""The measures that checks request. Equal measures are computed once."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from nightgate.checks.subject import Subject
from nightgate.core.errors import CannotRun
from nightgate.core.formatting import MAX_EXAMPLES, format_value
from nightgate.core.sql import parenthesize_sql, quote_identifier

MAX_SPARSE_ROWS = 500
LARGE_LOAD_ROWS = 200_000
MAX_EXAMPLE_COLUMNS = 8


class InvalidMetricError(CannotRun):
    """A metric does not return exactly one value of the expected type."""


class Measure[T](ABC):
    """Subclasses are frozen dataclasses, whose fields fully define the measure."""

    is_persisted: ClassVar[bool] = False
    """Whether the value is stored with the load. It is then round-tripped through JSON."""

    @abstractmethod
    def take(self, subject: Subject) -> T: ...

    def list_dependencies(self, subject: Subject) -> Sequence[Measure[Any]]:
        """Return the measures to compute first, into `subject.dependency_values`."""
        return ()

    def get_query_group(self) -> Hashable:
        """Return the batch key. Measures of one class and key share a `take_batch` call."""
        return self

    @classmethod
    def take_batch(cls, measures: Sequence[Self], subject: Subject) -> Sequence[T]:
        return [measure.take(subject) for measure in measures]

    def build_failure_condition(self, subject: Subject) -> str | None:
        """Return a SQL condition for the rows that were counted, or None if not applicable."""
        return None

    @property
    def storage_key(self) -> str:
        """The ledger key of the measure's values. A changed definition must give a new key."""
        return repr(self)


def restrict_condition(where: str | None, condition: str = "true") -> str:
    # CASE prevents evaluating `condition`, which may raise, on rows that `where` excludes.
    condition = parenthesize_sql(condition)
    if where is None:
        return condition
    return f"(CASE WHEN {parenthesize_sql(where)} THEN {condition} ELSE false END)"


def build_from_clause(subject: Subject, where: str | None) -> str:
    return subject.table + (f" WHERE {parenthesize_sql(where)}" if where else "")


@dataclass(frozen=True)
class Counted:
    failures: int
    of: int
    """The number of rows that were evaluated."""
    examples: list[str] = field(default_factory=list)
    first_rows: list[str] = field(default_factory=list)
    rows: int = 0
    """The number of failing rows, if `failures` is not a row count."""


def format_example(value: object) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(format_value, value))})"
    return format_value(value)


def build_row_expression(expressions: Sequence[str]) -> str:
    return expressions[0] if len(expressions) == 1 else f"row({', '.join(expressions)})"


def count_evaluated_rows(subject: Subject, where: str | None) -> int:
    return int(Aggregate("count(*)", where).take(subject)) if where else subject.rows


@dataclass(frozen=True)
class Aggregate(Measure[Any]):
    """The value of one SQL aggregate."""

    sql: str
    where: str | None = None
    is_persisted = True

    @property
    def storage_key(self) -> str:
        if type(self) is not Aggregate:
            return super().storage_key  # A user's subclass has its own name and fields.
        return f"Aggregate(sql={self.sql!r}, where={self.where!r})"

    def take(self, subject: Subject) -> Any:
        return self.take_batch([self], subject)[0]

    def get_query_group(self) -> Hashable:
        return self.where

    @classmethod
    def take_batch(cls, measures: Sequence[Self], subject: Subject) -> tuple[Any, ...]:
        selected = ", ".join(parenthesize_sql(measure.sql) for measure in measures)
        rows = build_from_clause(subject, measures[0].where)
        # `GROUP BY ()` makes DuckDB reject a metric that is not an aggregate.
        [values] = subject.session.fetch_rows(f"SELECT {selected} FROM {rows} GROUP BY ()")
        if len(values) != len(measures):
            raise InvalidMetricError("A metric must give one value.")
        return values


@dataclass(frozen=True)
class Grouped(Measure[dict[str, Any]]):
    """An aggregate for each value of a column (blank is ""), and `empty`, its value on no rows."""

    sql: str
    by: str
    where: str | None = None
    is_persisted = True

    @property
    def storage_key(self) -> str:
        if type(self) is not Grouped:
            return super().storage_key
        return f"Grouped(sql={self.sql!r}, by={self.by!r}, where={self.where!r})"

    def take(self, subject: Subject) -> dict[str, Any]:
        label = f"coalesce(CAST({subject.get_raw_value(self.by)} AS VARCHAR), '')"
        metric, rows = parenthesize_sql(self.sql), build_from_clause(subject, self.where)
        groups = subject.session.fetch_rows(f"SELECT {label}, {metric} FROM {rows} GROUP BY 1")
        return {"groups": dict(groups), "empty": Aggregate(self.sql, "false").take(subject)}


@dataclass(frozen=True)
class Returned(Measure[Counted]):
    """The count and examples of the rows that `query` returns."""

    query: str
    where: str | None = None

    def take(self, subject: Subject) -> Counted:
        subject.session.prepare(self.query)
        rows, name = parenthesize_sql(self.query), quote_identifier(subject.name)
        if self.where:
            filtered_rows = f"FROM main.{name} WHERE {parenthesize_sql(self.where)}"
            rows = f"(WITH {name} AS ({filtered_rows}) FROM {rows})"
        [(row_count,)] = subject.session.fetch_rows(f"SELECT count(*) FROM {rows}")
        examples = []
        if row_count and subject.session.can_show_values:
            sample = subject.session.fetch_rows(f"SELECT * FROM {rows} LIMIT {MAX_EXAMPLES}")
            examples = [format_example(row[:MAX_EXAMPLE_COLUMNS]) for row in sample]
        return Counted(row_count, count_evaluated_rows(subject, self.where), examples)
