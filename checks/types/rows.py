"""Checks on the values of each row."""

import sys
from dataclasses import replace
from datetime import datetime
from decimal import Decimal
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from nightgate.checks.base import Check, CountingCheck, RowCheck
from nightgate.checks.failing_rows import Rows
from nightgate.checks.measures import Returned
from nightgate.checks.subject import Subject
from nightgate.checks.thresholds import NUMBER_OR_TEXT, Bound, parse_bound
from nightgate.core.errors import CannotRun
from nightgate.core.schema import is_numeric_type, is_temporal_type, to_sql_type
from nightgate.core.sql import literal, parenthesize_sql
from nightgate.ingest.staged import Prefilter

MIN_ISOLATED_QUERY_ROWS = 2_000_000
MAX_EXPRESSION_COLUMNS = 4


class IncompatibleTypeError(CannotRun):
    """A check or one of its settings does not apply to the type of its column."""


class NotNull(RowCheck):
    """No row is blank in the column. Counts blank rows."""

    type = "not_null"
    column: str = Field(description="The column to check.")

    def measure(self, load: Subject) -> Rows:
        prefilter = Prefilter(load.resolve_column(self.column))
        return Rows(load.blank(self.column), self.where, prefilter=prefilter)

    def describe_violation(self) -> str:
        return f"with no {self.column}"


class AcceptedValues(RowCheck):
    """Every value is one of a list, exactly as written. Counts rows."""

    type = "accepted_values"
    column: str = Field(description="The column to check.")
    values: tuple[Annotated[str, BeforeValidator(str), NUMBER_OR_TEXT], ...] = Field(
        min_length=1, description="The values that are allowed."
    )

    def failing(self, load: Subject) -> str:
        allowed = ", ".join(_build_literal(value, load.type(self.column)) for value in self.values)
        return load.negate_condition(f"{load.value(self.column)} IN ({allowed})", self.column)

    def measure(self, load: Subject) -> Rows:
        # In a separate query, DuckDB tests a Parquet column's dictionary and not each row.
        is_isolated = load.is_large_parquet_file(MIN_ISOLATED_QUERY_ROWS)
        return replace(self._build_rows_measure(load), is_isolated=is_isolated)

    def describe_violation(self) -> str:
        return "with another value"


class Bounded(Check):
    """A check with `min`, `max` or both. Bounds are inclusive."""

    min: Bound | None = Field(None, description="The lowest value allowed.")
    max: Bound | None = Field(None, description="The highest value allowed.")

    @model_validator(mode="after")
    def _validate_bounds(self) -> Self:
        bounds = [parse_bound(text) for text in (self.min, self.max) if text is not None]
        numbers = [bound for bound in bounds if isinstance(bound, Decimal)]
        if not bounds:
            raise ValueError("give `min`, `max` or both")
        if numbers and len(numbers) != len(bounds):
            raise ValueError("`min` and `max` must both be numbers, or both be dates")
        if numbers != sorted(numbers):
            raise ValueError("`min` is above `max`, so nothing could pass")
        return self

    def format_bounds(self) -> str:
        if self.min is not None and self.max is not None:
            return f"between {self.min} and {self.max}"
        return f"at least {self.min}" if self.max is None else f"at most {self.max}"


class Range(Bounded, RowCheck):
    """Every value is a finite number or date within the bounds. Counts rows."""

    type = "range"
    column: str = Field(description="The column to check.")

    def failing(self, load: Subject) -> str:
        limits = {op: text for op, text in ((">=", self.min), ("<=", self.max)) if text is not None}
        column_type = load.type(self.column)
        if is_text := column_type == "text":
            is_numeric = isinstance(parse_bound(max(limits.values())), Decimal)
            column_type = "double" if is_numeric else "timestamp"
        value = load.cast_value(self.column, column_type)
        terms = (self._build_comparison(value, column_type, *item) for item in limits.items())
        condition = " AND ".join(terms)
        if is_text:
            return f"NOT coalesce({condition}, false)"
        return load.negate_condition(condition, self.column)

    def measure(self, load: Subject) -> Rows:
        rows = self._build_rows_measure(load)
        if load.type(self.column) != "double" or type(self).failing is not Range.failing:
            return rows
        # DuckDB compares doubles about ten times as slowly as NumPy finds their extremes.
        finite = sys.float_info.max
        bounds = max(float(self.min or -finite), -finite), min(float(self.max or finite), finite)
        return replace(rows, prefilter=Prefilter(load.resolve_column(self.column), bounds))

    def _build_comparison(self, value: str, column_type: str, operator: str, text: str) -> str:
        bound = parse_bound(text)
        if is_numeric_type(column_type):
            # NaN sorts above every number, so two bounds already exclude non-finite values.
            one_sided = column_type == "double" and None in (self.min, self.max)
            finite = f" AND isfinite({value})" if one_sided else ""
            return f"{value} {operator} {_build_literal(text, column_type)}{finite}"
        if not is_temporal_type(column_type) or isinstance(bound, Decimal):
            message = f"`{text}` cannot bound {self.column}, which is of type {column_type}."
            raise IncompatibleTypeError(message)
        if isinstance(bound, datetime):
            timestamp = _build_literal(str(bound), "timestamptz")
            return f"CAST({value} AS TIMESTAMPTZ) {operator} {timestamp}"
        return f"CAST({value} AS DATE) {operator} DATE '{bound}'"

    def get_default_name(self) -> str:
        return f"{self.column} {self.format_bounds()}"

    def describe_violation(self) -> str:
        return f"not {self.format_bounds()}"


class Pattern(RowCheck):
    """Every value, as a whole, matches a regular expression. Counts rows."""

    type = "pattern"
    column: str = Field(description="The column to check.")
    regex: str = Field(description="A regular expression in RE2 syntax.")

    def failing(self, load: Subject) -> str:
        text = f"CAST({load.get_raw_value(self.column)} AS VARCHAR)"
        return f"NOT regexp_full_match({text}, {literal(self.regex)})"

    def describe_violation(self) -> str:
        return f"not matching {self.regex}"


class Expression(RowCheck):
    """A SQL condition holds in every row. Counts rows where it is false, not NULL."""

    type = "expression"
    sql: str = Field(description="A condition on one row.")

    def measure(self, load: Subject) -> Rows:
        columns = [name for name in load.columns if name.lower() in self.sql.lower()]
        shown_columns = tuple(columns[:MAX_EXPRESSION_COLUMNS])
        return Rows(f"NOT {parenthesize_sql(self.sql)}", self.where, shown_columns)

    def get_default_name(self) -> str:
        return " ".join(self.sql.split())

    def describe_violation(self) -> str:
        return "where it is false"


class Sql(CountingCheck):
    """One SELECT returns no rows. The load is the table named after its dataset."""

    type = "sql"
    query: str = Field(description="One SELECT that reads no file.")

    def measure(self, load: Subject) -> Returned:
        return Returned(self.query, self.where)

    def get_default_name(self) -> str:
        return " ".join(self.query.split())[:80]

    def describe_violation(self) -> str:
        return "returned"


def _build_literal(text: str, column_type: str) -> str:
    """Return a configured value as SQL that compares exactly with a column of this type."""
    if column_type == "text":
        return literal(text)
    if not is_numeric_type(column_type):
        return f"CAST({literal(text)} AS {to_sql_type(column_type)})"
    try:
        exact = Decimal(text)
    except ArithmeticError as error:
        message = f"`{text}` is not a number, and the column is of type {column_type}."
        raise IncompatibleTypeError(message) from error
    return f"CAST('{exact}' AS DOUBLE)" if column_type == "double" else f"({exact:f})"
