"""Describe how a restatement, release or retraction changes the metrics on models."""

from collections.abc import Collection
from contextlib import suppress
from datetime import date
from decimal import Decimal

from nightgate.checks.thresholds import to_decimal
from nightgate.core.errors import CannotRun
from nightgate.core.formatting import format_list, format_number
from nightgate.core.schema import INTERNAL_COLUMN_PREFIX
from nightgate.core.sql import parenthesize_sql, quote_identifier
from nightgate.pipeline.measurement_redaction import reveals_private_value
from nightgate.pipeline.metrics import build_metric_view
from nightgate.pipeline.table_resolver import TableResolver
from nightgate.warehouse.tables.derived import read_derived_version

Series = dict[date | None, Decimal | None]


def describe_metric_changes(resolver: TableResolver, models: Collection[str]) -> tuple[str, ...]:
    """Return a sentence for each metric on one of `models` that the proposed change alters."""
    project, sentences = resolver.project, []
    for name, metric in project.metrics.items():
        sql = metric.versions[-1].sql
        if metric.table not in models or reveals_private_value(project, sql, metric.table):
            continue
        select = f"SELECT date, value FROM {parenthesize_sql(build_metric_view(project, name).sql)}"
        table = quote_identifier(metric.table)
        published = f"WITH {table} AS (FROM {register_stored_model(resolver, metric.table)})"
        # A metric that cannot be computed must not prevent the change.
        with suppress(CannotRun):
            before, after = (
                _get_series(resolver, f"{published} {select}"),
                _get_series(resolver, select),
            )
            dates = sorted(
                before.keys() | after.keys(), key=lambda load_date: load_date or date.min
            )
            changes = [
                f"on {load_date or 'no date'} from {_format_value(old)} to {_format_value(new)}"
                for load_date in reversed(dates)
                if (old := before.get(load_date)) != (new := after.get(load_date))
            ]
            if changes:
                sentences.append(
                    f"The metric {name} changes {format_list(changes, separator='; ')}."
                )
    return tuple(sentences)


def register_stored_model(resolver: TableResolver, name: str) -> str:
    """Return a view of the rows that dashboards see. Reading it fails if the model has none."""
    view = f"{INTERNAL_COLUMN_PREFIX}stored_{name}"
    if stored := read_derived_version(resolver.store, name):
        resolver.session.register_table(view, stored.build_select)
    return quote_identifier(view)


def _get_series(resolver: TableResolver, query: str) -> Series:
    return {load_date: to_decimal(value) for load_date, value in resolver.session.fetch_rows(query)}


def _format_value(value: Decimal | None) -> str:
    return "none" if value is None else format_number(value)
