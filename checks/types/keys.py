"""Key checks: uniqueness and referential integrity."""

from dataclasses import replace
from typing import Self

from pydantic import Field, model_validator

from nightgate.checks.base import Finding, Night, RowCheck
from nightgate.checks.duplicates import Repeats
from nightgate.checks.failing_rows import Rows
from nightgate.checks.measures import Counted
from nightgate.checks.subject import ReferenceTable, Subject
from nightgate.checks.text_conversion import build_text_conversion
from nightgate.core.errors import CannotRun
from nightgate.core.formatting import format_count, format_list
from nightgate.core.schema import is_numeric_type, is_temporal_type, normalize_name
from nightgate.core.settings import Names, suggest_name
from nightgate.core.sql import quote_identifier


class UnknownFieldError(CannotRun):
    """The table in `to` lacks a column that the check compares with."""


class KeyCheck(RowCheck):
    column: str | None = Field(None, description="The column to check.")
    columns: Names = Field((), description="Several columns that form one key.")

    @model_validator(mode="after")
    def _validate_key(self) -> Self:
        if bool(self.column) == bool(self.columns):
            raise ValueError("give either `column` or `columns`")
        return self


class Unique(KeyCheck):
    """No value is in two rows. Counts the distinct values that repeat."""

    type = "unique"

    def measure(self, load: Subject) -> Repeats:
        return Repeats(self.get_column_names(), self.where)

    def describe(self, counted: Counted) -> str:
        repeat = format_count(counted.failures, "value repeats", "values repeat")
        examples = f": {format_list(counted.examples)}" if counted.examples else ""
        return f"{repeat}, in {format_count(counted.rows, 'row')}{examples}"


class Relationships(KeyCheck):
    """Every key is in another table. Counts rows with no match."""

    type = "relationships"
    to: str = Field(description="A reference, or a dataset's table as of the load's date.")
    field: str | None = Field(None, description="The column of `to`.")
    fields: Names = Field((), description="The columns of `to`, in the order of `columns`.")

    @model_validator(mode="after")
    def _validate_fields(self) -> Self:
        if (self.field and self.fields) or len(self._get_fields()) != len(self.get_column_names()):
            raise ValueError("give a `field` for `column`, or as many `fields` as `columns`")
        return self

    def _get_fields(self) -> tuple[str, ...]:
        return (self.field,) if self.field else self.fields

    def get_table_names(self) -> tuple[str, ...]:
        return (self.to,)

    def measure(self, load: Subject) -> Rows:
        columns = self.get_column_names()
        reference = load.resolve_table(self.to, False)
        has_match = build_membership_condition(load, columns, reference, self._get_fields())
        condition = f"{load.build_non_blank_condition(*columns)} AND NOT {has_match}"
        return Rows(condition, self.where, columns, joins=True)

    def judge(self, measured: Counted, night: Night) -> Finding:
        finding = super().judge(measured, night)
        note = night.load.resolve_table(self.to, False).note
        return replace(finding, message=f"{finding.message} {note}".strip())

    def get_default_name(self) -> str:
        return f"{', '.join(self.get_column_names())} in {self.to}"

    def describe_violation(self) -> str:
        return f"with no match in {self.to}"


def build_comparable_pair(
    load: Subject, column: str, reference: ReferenceTable, field: str
) -> tuple[str, str]:
    """Return SQL for two columns, with text cast to the other's type where possible."""
    matches = [name for name in reference.columns if normalize_name(name) == normalize_name(field)]
    if not matches:
        hint = f"{suggest_name(field, reference.columns)} {reference.note}"
        raise UnknownFieldError(f"The other table has no column `{field}`. {hint}".strip())
    left, right = load.get_raw_value(column), quote_identifier(matches[0])
    left_type, right_type = types = load.type(column), reference.columns[matches[0]]
    is_same_family = all(map(is_numeric_type, types)) or all(map(is_temporal_type, types))
    is_converted = load.resolve_column(column) not in load.unconverted
    if is_converted and (left_type == right_type or is_same_family):
        return load.value(column), right
    if left_type == "text":
        left = _build_canonical_text(load.cast_value(column, right_type), left)
    elif right_type == "text":
        mark = reference.decimal_mark
        converted = build_text_conversion(load.session, reference.sql, right, left_type, mark)
        right = _build_canonical_text(converted, right)
    return f"CAST({left} AS VARCHAR)", f"CAST({right} AS VARCHAR)"


def _build_canonical_text(typed: str, text: str) -> str:
    return f"coalesce(CAST({typed} AS VARCHAR), {text})"


def build_membership_condition(
    load: Subject, columns: tuple[str, ...], reference: ReferenceTable, fields: tuple[str, ...]
) -> str:
    """Return a condition for rows whose key, which must have no blank, is in `reference`."""
    names = zip(columns, fields, strict=True)
    pairs = [build_comparable_pair(load, column, reference, field) for column, field in names]
    left, right = (", ".join(side) for side in zip(*pairs, strict=True))
    # One NULL key in `reference` would make IN return NULL instead of false.
    non_null = " AND ".join(f"{field} IS NOT NULL" for _, field in pairs)
    return f"(({left}) IN (SELECT {right} FROM {reference.sql} WHERE {non_null}))"
