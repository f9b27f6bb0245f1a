"""Comparison of a metric with the same metric in another table."""

from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from nightgate.checks.base import Check, Finding, Night
from nightgate.checks.measures import Measure, build_from_clause, restrict_condition
from nightgate.checks.subject import Subject
from nightgate.checks.thresholds import (
    SIGNIFICANT_DIGITS,
    AmountOrShare,
    Threshold,
    to_decimal,
    to_json_number,
)
from nightgate.checks.types.history import MAX_DETAIL_GROUPS
from nightgate.checks.types.keys import build_comparable_pair
from nightgate.core.formatting import format_count, format_list, format_number, format_value
from nightgate.core.schema import INTERNAL_COLUMN_PREFIX, LOAD_DATE
from nightgate.core.sql import parenthesize_sql, quote_identifier


@dataclass(frozen=True)
class QueryRows(Measure[list[tuple[Any, ...]]]):
    query: str

    def take(self, subject: Subject) -> list[tuple[Any, ...]]:
        return subject.session.fetch_rows(self.query)


def _parse_by(value: object) -> object:
    names = [value] if isinstance(value, str) else value
    return {str(name): name for name in names} if isinstance(names, list) else value


class Reconcile(Check):
    """A metric agrees with the same figure in another table. Counts groups that disagree."""

    type = "reconcile"
    metric: str = Field(description="A SQL aggregate over the load.")
    to: str = Field(description="A reference, a dataset or a model.")
    reference: str | None = Field(None, description="The aggregate over `to`; else `metric`.")
    by: Annotated[
        dict[str, str],
        BeforeValidator(_parse_by, json_schema_input_type=dict[str, str] | list[str] | str),
    ] = Field({}, description="Groups, as {own column: their column}, or names that both have.")
    to_where: str | None = Field(None, description="SQL that picks the rows of `to`.")
    tolerance: AmountOrShare = Field(Threshold(), description="An amount, or a share such as 1%.")
    residual: str | None = Field(None, description="SQL; the default is metric - reference.")
    fail_if: str | None = Field(None, description="SQL over metric, reference and residual.")

    @model_validator(mode="after")
    def _validate_rule(self) -> Self:
        if self.fail_if and "tolerance" in self.model_fields_set:
            raise ValueError("`fail_if` replaces `tolerance`, so give only one of them")
        return self

    def get_column_names(self) -> tuple[str, ...]:
        return tuple(self.by)

    def get_quoted_columns(self, load: Subject) -> list[str]:
        return list(self.by) if load.can_show_values(*self.by) else []

    def get_reference_sql(self, quoted_columns: list[str]) -> dict[str, list[str]]:
        labels = [quote_identifier(self.by[column]) for column in quoted_columns]
        return {self.to: [self.reference or self.metric, *labels]}

    def get_table_names(self) -> tuple[str, ...]:
        return (self.to,)

    def get_default_name(self) -> str:
        return f"{self.metric} agrees with {self.to}"

    def measure(self, load: Subject) -> QueryRows:
        other = load.resolve_table(self.to, True)
        pairs = [build_comparable_pair(load, left, other, right) for left, right in self.by.items()]
        keys = [f"{INTERNAL_COLUMN_PREFIX}key_{index}" for index in range(len(pairs))]

        def build_select(side_index: int, sql: str, name: str, rows: str) -> str:
            groups = [pair[side_index] for pair in pairs]
            named = "".join(f", {group} AS {key}" for group, key in zip(groups, keys, strict=True))
            return (
                f"SELECT {parenthesize_sql(sql)} AS {name}, true AS has_{name}{named} "
                f"FROM {rows} GROUP BY ({', '.join(keys)})"
            )

        # Add this load's date to the reference table, unless it has a `_load_date` column.
        date_column = "" if LOAD_DATE in other.columns else f", DATE '{load.day}' AS {LOAD_DATE}"
        reference_rows = f"(SELECT *{date_column} FROM {other.sql}) AS {quote_identifier(self.to)}"
        reference_rows += f" WHERE {restrict_condition(self.to_where)}"
        left = build_select(0, self.metric, "metric", build_from_clause(load, self.where))
        right = build_select(1, self.reference or self.metric, "reference", reference_rows)
        join_condition = " AND ".join(f"lhs.{key} IS NOT DISTINCT FROM rhs.{key}" for key in keys)
        group = ", ".join(f"CAST(coalesce(lhs.{key}, rhs.{key}) AS VARCHAR)" for key in keys)
        return QueryRows(f"""
            SELECT count(*) OVER (), "group", metric, reference, residual FROM (
                SELECT [{group}] AS "group", metric, reference, has_metric, has_reference,
                    {parenthesize_sql(self.residual or "metric - reference")} AS residual
                FROM ({left}) AS lhs FULL JOIN ({right}) AS rhs ON {join_condition or "true"})
            WHERE has_metric IS NULL OR has_reference IS NULL
                OR coalesce({self._build_mismatch_condition()}, metric IS DISTINCT FROM reference)
            ORDER BY abs(coalesce(residual, metric, reference)) DESC, "group"
            LIMIT {MAX_DETAIL_GROUPS}""")

    def _build_mismatch_condition(self) -> str:
        finite = "isfinite(CAST(metric AS DOUBLE) + CAST(reference AS DOUBLE))"
        if self.fail_if:
            return f"NOT {finite} OR {parenthesize_sql(self.fail_if)}"
        # Integers and decimals compare exactly. Doubles get a tolerance for rounding error.
        excess = f"abs(residual) - {self.tolerance.amount:f}"
        rounding = f"1e-{SIGNIFICANT_DIGITS - 1} * abs(reference)"
        if self.tolerance.is_share:
            excess = f"abs(residual) * 100 - abs(reference) * {self.tolerance.amount:f}"
            rounding += " * 100"
        return (
            f"NOT {finite} OR CASE WHEN typeof(residual) IN ('DOUBLE', 'FLOAT') "
            f"THEN {excess} > {rounding} ELSE {excess} > 0 END"
        )

    def judge(self, measured: list[tuple[Any, ...]], night: Night) -> Finding:
        note = night.load.resolve_table(self.to, True).note
        if not measured:
            return Finding(0, f"{self.metric} agrees with {self.to}. {note}".strip())
        total, is_public = measured[0][0], night.load.can_show_values(*self.by)
        groups, messages = [], []
        for _, group, *values in measured:
            label = ", ".join(map(format_value, group)) if is_public else "(private)"
            left, right, residual = map(to_decimal, values)
            numbers = {"metric": left, "reference": right, "residual": residual}
            groups.append({"group": label} | {key: to_json_number(numbers[key]) for key in numbers})
            left_text = "nothing" if left is None else format_number(left)
            right_text = "nothing" if right is None else format_number(right)
            term = "residual" if self.residual else "difference"
            messages.append(
                f"{f'{label}: ' if label else ''}{left_text} here and {right_text} in {self.to}"
                + (f", a {term} of {format_number(residual)}" if residual is not None else "")
            )
        summary = format_count(total, "group disagrees", "groups disagree")
        prefix = f"{summary}. " if self.by else ""
        message = f"{prefix}{format_list(messages, total, '; ')}. {note}".strip()
        return Finding(total, message, {"groups": groups})
