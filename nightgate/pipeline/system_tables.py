"""Maintain the system tables in the schema `nightgate`."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from datetime import date, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nightgate.config.project import Project
from nightgate.core.records import LoadState
from nightgate.core.schedule import DAY
from nightgate.pipeline import ownership
from nightgate.pipeline.context import get_load_history
from nightgate.pipeline.measurement_redaction import redact_figures
from nightgate.pipeline.redaction import redact_report
from nightgate.pipeline.status import get_recorded_status
from nightgate.quarantine.load_history import LoadHistory, get_outcome
from nightgate.warehouse.ledger.database import METRICS_KEY
from nightgate.warehouse.store import Commit, Store
from nightgate.warehouse.tables.data_files import UNPARTITIONED_KEY, compute_checksum
from nightgate.warehouse.tables.definitions import Table, View
from nightgate.warehouse.tables.parquet_files import (
    build_arrow_table,
    read_arrow_table,
    write_arrow_table,
)
from nightgate.warehouse.tables.restore import RESTORED_KEY

if TYPE_CHECKING:
    import pyarrow as pa

Row = tuple[Any, ...]


def _define_table(name: str, columns: str) -> Table:
    pairs = (f"{column}:text".split(":")[:2] for column in columns.split())
    return Table(f"nightgate.{name}", dict(pairs))


STATUS = _define_table(
    "_status",
    "table_name kind state why as_of:date published_at:timestamptz stale_at:timestamptz why_stale "
    "held_dates missing_dates skipped_checks",
)
LOADS = _define_table(
    "_loads",
    "dataset date:date outcome published_rows:integer rows_set_aside:integer "
    "changed_at:timestamptz final_at:timestamptz published_at:timestamptz "
    "removed_at:timestamptz commit_number:integer",
)
RESULTS = _define_table(
    "check_results", "dataset date:date outcome check_name type severity status failures:integer"
)
MEASUREMENTS = _define_table(
    "measurements", "dataset date:date outcome name value:double low:double high:double"
)
ANNOTATIONS = _define_table(
    "annotations", "table_name date:date kind text who recorded_at:timestamptz"
)
DATED_TABLES = LOADS, RESULTS, MEASUREMENTS
"""The tables that have one partition per dataset and year."""

# The clock is read by these views, so they stay true while no Nightgate process runs.
IS_STALE_SQL = "state = 'fresh' AND now() > stale_at"
VIEWS = (
    View(
        "nightgate.status",
        f"""SELECT * EXCLUDE (why_stale) REPLACE (
            CASE WHEN {IS_STALE_SQL} THEN 'stale' ELSE state END AS state,
            CASE WHEN {IS_STALE_SQL} THEN why_stale ELSE why END AS why)
        FROM {STATUS.name}""",
    ),
    View(
        "nightgate.loads",
        f"""SELECT dataset, date, outcome, published_rows, rows_set_aside, changed_at,
            coalesce(now() < final_at, false) AS provisional,
            published_at, removed_at, commit_number
        FROM {LOADS.name}""",
    ),
)


def are_outdated(project: Project, store: Store) -> bool:
    shown_event = ownership.get_own_record(project, store).get("shown_event", 0)
    return store.ledger.get_last_event_id() > shown_event or needs_rewrite(project, store)


def _get_privacy_settings(project: Project) -> list[object]:
    return [project.samples, sorted(project.private_names), project.list_sql_templates()]


def needs_rewrite(project: Project, store: Store) -> bool:
    """Return whether the tables predate a restore or the project's current privacy settings."""
    applied = ownership.get_own_record(project, store).get("privacy")
    is_restored = store.ledger.get_setting(RESTORED_KEY, False)
    return store.exists and (is_restored or applied != _get_privacy_settings(project))


def request_rewrite(store: Store) -> None:
    """Make the next commit of every project write its rows of the system tables again."""
    store.ledger.set_setting(RESTORED_KEY, True)


def refresh_system_tables(project: Project, commit: Commit) -> None:
    """Write what `commit` has changed: the status, the annotations, and the touched dates."""
    store, ledger = commit.store, commit.store.ledger
    tables = (STATUS, *DATED_TABLES, ANNOTATIONS)
    is_redefined = any(store.get_table(table.name) != table for table in tables)
    rewrite = is_redefined or needs_rewrite(project, store)
    for table in tables:
        commit.define_table(table)
    for view in VIEWS:
        commit.define_view(view)
    foreign = ownership.list_foreign_names(project, store)
    statuses = [row for row in _read_rows(store, STATUS, foreign) if row[0] in foreign]
    definitions = [
        row
        for row in _read_rows(store, ANNOTATIONS, foreign)
        if row[2] == "definition" and f"metrics.{row[0]}" in foreign
    ]
    for table, rows in (
        (STATUS, [*_iter_status_rows(project, store), *statuses]),
        (ANNOTATIONS, [*iter_annotation_rows(project, store), *definitions]),
    ):
        _put_partition(
            commit, table, UNPARTITIONED_KEY, build_arrow_table(table.columns, rows), rewrite
        )
    if rewrite:
        _redact_stored_metrics(project, store)
        _remove_unknown_datasets(commit)
    shown_event = 0 if rewrite else ownership.get_own_record(project, store)["shown_event"]
    for (name, year), dates in _find_changed_dates(project, commit, shown_event).items():
        _update_year(project, commit, name, year, None if rewrite else dates)
    if ledger.get_setting(RESTORED_KEY):
        ownership.reset_other_records(project, store)
        ledger.set_setting(RESTORED_KEY, None)
    privacy = _get_privacy_settings(project)
    ownership.save_record(project, store, shown_event=ledger.get_last_event_id(), privacy=privacy)


def _find_changed_dates(
    project: Project, commit: Commit, shown_event: int
) -> dict[tuple[str, int], set[date]]:
    """Return the dates with a new file or an event after `shown_event`, by dataset and year."""
    events = commit.store.ledger.list_events_after(shown_event)
    changes = {(event.dataset, event.load_date) for event in events} | {
        (name, date.fromisoformat(key))
        for name in project.datasets
        for key in commit.changed_keys.get(name, ())
    }
    dates = defaultdict(set)
    for name, load_date in changes:
        if name in project.datasets:
            dates[name, load_date.year].add(load_date)
    return dates


def _update_year(
    project: Project, commit: Commit, name: str, year: int, dates: set[date] | None
) -> None:
    """Replace the rows of `dates` in the partitions of `year`. None replaces and purges all."""
    import pyarrow as pa

    key, history = f"_{name}.{year}", get_load_history(project, commit.store, name)
    stored = [_read_partition(commit.store, table, key) for table in DATED_TABLES]
    first, last = date(year, 1, 1), date(year, 12, 31)
    if dates and all(rows is not None for rows in stored):
        first, last = min(dates), max(dates)
    new_rows = _build_dated_rows(project, history, first, last)
    for table, old, rows in zip(DATED_TABLES, stored, new_rows, strict=True):
        parts = [build_arrow_table(table.columns, rows)]
        if dates and old is not None:
            # Rows are in date order.
            start = bisect_left(old["date"], first, key=lambda value: value.as_py())
            end = bisect_right(old["date"], last, key=lambda value: value.as_py())
            parts = [old.slice(0, start), *parts, old.slice(end)]
        _put_partition(commit, table, key, pa.concat_tables(parts), at_once=dates is None)


def _remove_unknown_datasets(commit: Commit) -> None:
    """Remove the partitions of datasets that the ledger no longer has, as after a rename."""
    datasets = set(commit.store.ledger.list_datasets())
    for table in DATED_TABLES:
        for key in commit.store.get_data_files(table.name):
            if key.removeprefix("_").rpartition(".")[0] not in datasets:
                commit.put_empty(table.name, key, at_once=True)


def _read_partition(store: Store, table: Table, key: str) -> "pa.Table | None":
    """Return the rows of partition `key`, or None if its file is absent, damaged or outdated."""
    path = store.get_data_files(table.name).get(key)
    with suppress(FileNotFoundError):
        if path and compute_checksum(path) == store.get_checksums(table.name)[key]:
            rows = read_arrow_table(path)
            return rows if rows.column_names == list(table.columns) else None
    return None


def _put_partition(commit: Commit, table: Table, key: str, rows: "pa.Table", at_once: bool) -> None:
    """Add `rows` to `commit`, unless the partition already has them."""
    path = commit.get_pending_path(commit.store.home / "rows.parquet")
    write_arrow_table(path, rows)
    stored = commit.store.get_data_files(table.name).get(key)
    stored_bytes = Path(stored).read_bytes() if stored and Path(stored).exists() else None
    if stored_bytes == path.read_bytes() and not at_once:
        path.unlink()
    else:
        commit.put(table.name, key, path, at_once)


def _read_rows(store: Store, table: Table, foreign: set[str]) -> list[Row]:
    """Return the published rows of `table`, if another project file may have written some."""
    rows = _read_partition(store, table, UNPARTITIONED_KEY) if foreign else None
    return [tuple(map(row.get, table.columns)) for row in rows.to_pylist()] if rows else []


def _redact_stored_metrics(project: Project, store: Store) -> None:
    """Remove private metrics from the ledger, since change alerts quote previous values."""
    load_ids = [load.id for name in project.datasets for load in store.ledger.list_loads(name)]
    stored = store.ledger.get_measurements(load_ids, METRICS_KEY)
    store.ledger.put_metadata(
        {(id_, METRICS_KEY): redact_figures(project, metrics) for id_, metrics in stored.items()}
    )


def _iter_status_rows(project: Project, store: Store) -> Iterator[Row]:
    fields = ["table" if column == "table_name" else column for column in STATUS.columns]
    for status in get_recorded_status(project, store):
        yield tuple(
            ", ".join(map(str, value)) if isinstance(value, list) else value
            for value in (getattr(status, name) for name in fields)
        )


def iter_annotation_rows(project: Project, store: Store) -> Iterator[Row]:
    """Yield definition changes, decisions and notes, in the columns of `ANNOTATIONS`."""
    for name, metric in project.metrics.items():
        for number, version in enumerate(metric.versions, 1):
            text = f"Version {number}: {version.note or project.mask_sql(version.sql)}"
            yield name, version.effective, "definition", text, None, None
    for event in store.ledger.list_decisions():
        created_at = datetime.fromisoformat(event.created_at)
        yield event.dataset, event.load_date, event.action, event.reason, event.who, created_at
    for note in store.ledger.list_notes():
        yield (
            note.table_name,
            note.note_date,
            note.kind,
            note.text,
            note.who,
            datetime.fromisoformat(note.created_at),
        )


def _build_dated_rows(
    project: Project, history: LoadHistory, first: date, last: date
) -> tuple[list[Row], list[Row], list[Row]]:
    """Return the rows of `DATED_TABLES` in date order. Omit messages: they quote held values."""
    loads: list[Row] = []
    results: list[Row] = []
    measurements: list[Row] = []
    schedule, ledger = history.schedule, history.store.ledger
    versions = ledger.list_loads(history.name, first, last)
    live = {load.load_date: load for load in versions if load.state == LoadState.LIVE}
    published_at, retracted_at = (
        {
            load.load_date: datetime.fromisoformat(load.changed_at)
            for load in versions
            if load.state == state
        }
        for state in (LoadState.LIVE, LoadState.RETRACTED)
    )
    for load_date, load in sorted(history.get_loads_by_date(first, last).items()):
        report = redact_report(project, history.read_stored_report(load))
        key = history.name, load_date, get_outcome(load)
        restatable = schedule.restate_days and load_date in live
        final_at = schedule.get_due_time(load_date + DAY * schedule.restate_days, history.zone)
        loads.append(
            (
                *key,
                live[load_date].row_count if load_date in live else 0,
                report.rows_set_aside,
                datetime.fromisoformat(load.changed_at),
                final_at if restatable else None,
                published_at.get(load_date),
                None if load_date in live else retracted_at.get(load_date),
                history.store.get_commit_number(history.name, str(load_date)),
            )
        )
        public = redact_figures(project, ledger.get_metadata(load, METRICS_KEY) or {})
        metrics = {name: [value, None, None] for name, value in public.items()}
        for result in report.checks:
            results.append(
                (*key, result.name, result.type, result.severity, result.status, result.failures)
            )
            if "value" in result.details:
                metrics[result.name] = [
                    result.details.get(part) for part in ("value", "low", "high")
                ]
        measurements += [(*key, name, *map(_to_double, band)) for name, band in metrics.items()]
    return loads, results, measurements


def _to_double(value: object) -> float | None:
    return float(value) if isinstance(value, int | float) else None
