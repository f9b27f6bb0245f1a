"""Evaluate a check that reads other tables on loads that are already published."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date

from nightgate.checks.base import Check, Finding, Night
from nightgate.checks.baseline import Baseline
from nightgate.checks.measures import restrict_condition
from nightgate.checks.results import CheckResult
from nightgate.checks.subject import ReferenceTable, Subject
from nightgate.checks.suite import build_result, run_suite
from nightgate.core.errors import CannotRun
from nightgate.core.records import Load
from nightgate.core.schema import INTERNAL_COLUMN_PREFIX, LOAD_DATE
from nightgate.pipeline.context import RunContext
from nightgate.pipeline.table_resolver import TableResolver
from nightgate.warehouse.session import Session
from nightgate.warehouse.tables.definitions import Table, build_files_select
from nightgate.warehouse.tables.derived import TableVersion

LOADS_VIEW = f"{INTERNAL_COLUMN_PREFIX}published_loads"
PARENT_VIEW = f"{INTERNAL_COLUMN_PREFIX}parent_loads"


def iter_failures(
    context: RunContext, session: Session, check: Check, loads: Sequence[Load]
) -> Iterator[tuple[Load, CheckResult]]:
    """Yield each of `loads`, which are live loads of one dataset, that `check` blocks."""
    if check.type == "relationships" and len(loads) > 1:
        # If this query cannot run, the check itself reports why.
        with suppress(CannotRun):
            loads = _filter_loads_with_orphans(context, session, check, loads)
    for load in loads:
        result = _run_check(context, session, check, load, last_date=date.max)
        if result.is_blocking:
            # SQL that compares with a whole table may expect it as of the load's date.
            result = _run_check(context, session, check, load, last_date=load.load_date)
        if result.is_blocking:
            yield load, result


def _run_check(
    context: RunContext, session: Session, check: Check, load: Load, last_date: date
) -> CheckResult:
    resolver = _PublishedLoadResolver(context, load, session, last_date)
    dataset, key = resolver.dataset, str(load.load_date)
    files = context.store.get_data_files(load.dataset)
    # An upsert's overwritten rows are not on the dashboard, so they need no parent row.
    last_key = str(date.max) if (check.type, dataset.mode) == ("relationships", "upsert") else key
    files = {other: file for other, file in files.items() if key <= other <= last_key}
    rows = build_files_select(resolver.get_table(load.dataset)[0], files, load.dataset)
    try:
        select = f"FROM ({rows}) WHERE {LOAD_DATE} = DATE '{key}'"
        subject = _register_rows(resolver, select, load.row_count or 0)
    except CannotRun:
        # A damaged file of this dataset must not prevent the commit of another.
        return build_result(check, "broken", Finding(0, "The published rows cannot be read."))
    due = dataset.get_due_time(load.load_date, context.project.zone)
    baseline = Baseline(load.dataset, load.load_date, context.store.ledger)
    return run_suite([check], Night(subject, due, baseline))[0].result


def _filter_loads_with_orphans(
    context: RunContext, session: Session, check: Check, loads: Sequence[Load]
) -> Sequence[Load]:
    """Return the `loads` that have a key which the parent lacked on their date.

    One query replaces a scan of the parent for each load.
    """
    from nightgate.checks.types.keys import Relationships, build_comparable_pair

    parent = context.project.datasets.get(check.get_table_names()[0])
    if not isinstance(check, Relationships) or parent is None or parent.mode == "snapshot":
        return loads
    resolver = TableResolver(context, loads[0].dataset, loads[0].load_date, session, 0)
    table, files = resolver.get_table(resolver.dataset_name)
    keys = {str(load.load_date) for load in loads}
    subject = _register_rows(
        resolver, _select_all_rows(table, {key: files[key] for key in keys & files.keys()}), 0
    )
    parent_table, parent_files = resolver.get_table(check.to)
    session.register_table(PARENT_VIEW, lambda: _select_all_rows(parent_table, parent_files))
    reference, columns = ReferenceTable(PARENT_VIEW, parent_table.columns), check.get_column_names()
    pairs = [
        build_comparable_pair(subject, column, reference, field)
        for column, field in zip(columns, check.fields or (check.field or "",), strict=True)
    ]
    child_key, parent_key = (", ".join(side) for side in zip(*pairs, strict=True))
    rows = session.fetch_rows(f"""
        SELECT DISTINCT child.day FROM (
            SELECT row({child_key}) AS key, {LOAD_DATE} AS day FROM {subject.table}
            WHERE {restrict_condition(check.where, subject.build_non_blank_condition(*columns))}
        ) AS child LEFT JOIN (
            SELECT row({parent_key}) AS key, min({LOAD_DATE}) AS day FROM {PARENT_VIEW} GROUP BY 1
        ) AS parent ON child.key = parent.key
        WHERE parent.day IS NULL OR parent.day > child.day""")
    dates = {load_date for (load_date,) in rows}
    return [load for load in loads if load.load_date in dates]


def _select_all_rows(table: Table, files: Mapping[str, str]) -> str:
    return build_files_select(replace(table, mode="append"), files, table.name)


def _register_rows(resolver: TableResolver, select: str, row_count: int) -> Subject:
    """Make the rows of `select` the load that `resolver` evaluates."""
    name, dataset = resolver.dataset_name, resolver.dataset
    resolver.session.register_table(LOADS_VIEW, lambda: select)
    resolver.register_query(name, f"FROM {LOADS_VIEW}")
    subject = resolver.create_query_subject(name, f"FROM {LOADS_VIEW}", row_count)
    return replace(subject, lag_days=dataset.lag_days, aliases=dataset.alias_map)


class _PublishedLoadResolver(TableResolver):
    """Resolves each dataset to its loads up to `last_date`, without the published `load`."""

    def __init__(self, context: RunContext, load: Load, session: Session, last_date: date) -> None:
        super().__init__(context, load.dataset, load.load_date, session, load.row_count or 0)
        self._last_key = str(last_date)

    def _find_stored_model(self, name: str) -> TableVersion | None:
        return super()._find_stored_model(name) if self._last_key == str(date.max) else None

    def _get_stored_table(self, name: str) -> tuple[Table, Mapping[str, str]]:
        table, files = super()._get_stored_table(name)
        # In a group, `published.NAME` had this load when it was first evaluated.
        is_own_table = name == self.dataset_name and self.project.get_group(name) is None
        excluded = str(self.load_date) if is_own_table else None
        return table, {
            key: file for key, file in files.items() if excluded != key <= self._last_key
        }
