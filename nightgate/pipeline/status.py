"""Compute whether each dataset and model is fresh, stale or held, and why."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import UTC, date, datetime
from typing import Any, Literal

from nightgate.config import lineage
from nightgate.config.project import Project
from nightgate.core.formatting import format_list
from nightgate.core.records import LoadState
from nightgate.pipeline import ownership
from nightgate.pipeline.context import get_current_time, get_load_history
from nightgate.pipeline.decisions import list_investigations
from nightgate.pipeline.materialization import describe_volatility
from nightgate.quarantine.load_history import LoadHistory, select_current_load
from nightgate.quarantine.stale_reasons import list_stale_reasons
from nightgate.quarantine.transitions import FAILING_MODEL_PREFIX
from nightgate.warehouse.store import Store

TableState = Literal["fresh", "stale", "held", "investigating"]
NOT_BUILT = "Its present SQL has not passed its checks yet."
JSON_FIELDS = (
    "table",
    "kind",
    "state",
    "why",
    "as_of",
    "published_at",
    "stale_at",
    "held_dates",
    "missing_dates",
    "skipped_checks",
)
WORST_FIRST: tuple[TableState, ...] = ("investigating", "held", "stale", "fresh")


@dataclass(frozen=True)
class TableStatus:
    table: str
    kind: Literal["dataset", "model"]
    state: TableState
    why: str
    as_of: date | None = None
    """The newest date that is published."""
    published_at: datetime | None = None
    stale_at: datetime | None = None
    """When a fresh table turns stale, unless its next load comes."""
    why_stale: str = ""
    held_dates: list[date] = field(default_factory=list)
    missing_dates: list[date] = field(default_factory=list)
    skipped_checks: list[str] = field(default_factory=list)

    def evaluate_at(self, now: datetime) -> "TableStatus":
        if self.state == "fresh" and self.stale_at and now > self.stale_at:
            return replace(self, state="stale", why=self.why_stale)
        return self

    def to_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in JSON_FIELDS}


def get_status(project: Project, store: Store, now: datetime | None = None) -> list[TableStatus]:
    """Return the status of each dataset and model at `now` (default: the current time)."""
    return [
        table_status.evaluate_at(now or get_current_time())
        for table_status in get_recorded_status(project, store)
    ]


def get_recorded_status(project: Project, store: Store) -> list[TableStatus]:
    """Return each status from the ledger, without applying `stale_at`."""
    investigations, stored = list_investigations(store), store.get_views()
    statuses: dict[str, TableStatus] = {}
    gaps = {
        name: _describe_gaps(get_load_history(project, store, name)) for name in project.datasets
    }
    for name in [*project.datasets, *lineage.sort_models(project)]:
        if name in project.datasets:
            status = _get_dataset_status(get_load_history(project, store, name))
        else:
            inputs = [
                statuses[table]
                for table in sorted(lineage.get_model_inputs(project, name) & statuses.keys())
            ]
            built = name in stored and stored[name].sql == project.models[name].sql
            failing = store.ledger.get_setting(FAILING_MODEL_PREFIX + name)
            failure = [f"It fails its checks: {failing}."] if failing else []
            # The stored rows of a removed table are still readable, but no longer change.
            if undefined := sorted(set(project.models[name].reads) - project.owners.keys()):
                failure.append(f"It reads {format_list(undefined)}, which the project file lacks.")
            problem = " ".join([*failure, *list_stale_reasons(store, name)])
            status = _get_model_status(name, inputs, problem if built else NOT_BUILT)
        if note := investigations.get(name):
            explanation = f"Under investigation since {note.note_date}: {note.text}"
            status = replace(status, state="investigating", why=explanation)
        statuses[name] = status
    return [
        *(_append_caveats(project, table_status, gaps) for table_status in statuses.values()),
        *_iter_removed_statuses(project, store),
    ]


def _iter_removed_statuses(project: Project, store: Store) -> Iterator[TableStatus]:
    """Yield a status for each published dataset that no project file of this home defines."""
    names = set(store.ledger.list_datasets()) - project.datasets.keys() - project.models.keys()
    for name in sorted(names and names - ownership.list_foreign_names(project, store)):
        if newest := next(store.ledger.iter_loads_before(name, date.max, LoadState.LIVE), None):
            why = (
                "It is no longer in the project file, so no more loads will come. The data runs "
                f"to {newest.load_date}. If it was renamed, list it under `previous_names`."
            )
            published_at = datetime.fromisoformat(newest.changed_at)
            yield TableStatus(name, "dataset", "stale", why, newest.load_date, published_at)


def _describe_gaps(history: LoadHistory) -> str:
    """Name the dates that a person retracted or discarded, and that the table therefore lacks."""
    newest, ledger = history.get_latest_live_load(), history.store.ledger
    first = newest.load_date if newest and history.mode == "snapshot" else date.min
    closed = {
        load.load_date
        for load in ledger.iter_loads_before(
            history.name, date.max, LoadState.RETRACTED, LoadState.DISCARDED
        )
    }
    loads = [
        select_current_load(history.list_versions(load_date))
        for load_date in sorted(closed)
        if load_date >= first
    ]
    sentences = (
        _describe_dates([load.load_date for load in loads if load and load.state == state], state)
        for state in ("retracted", "discarded")
    )
    return " ".join(filter(None, sentences))


def _append_caveats(
    project: Project, table_status: TableStatus, gaps: dict[str, str]
) -> TableStatus:
    name = table_status.table
    inputs = sorted(lineage.get_upstream_tables(project, name)) if name in project.models else []
    sentences = [
        gaps.get(name),
        *(f"In {table}: {gaps[table]}" for table in inputs if gaps.get(table)),
        describe_volatility(project, name) if name in project.models else "",
    ]
    suffix = "".join(f" {sentence}" for sentence in sentences if sentence)
    why_stale = table_status.why_stale and table_status.why_stale + suffix
    return replace(table_status, why=table_status.why + suffix, why_stale=why_stale)


def _get_dataset_status(history: LoadHistory) -> TableStatus:
    blocking_dates, newest, schedule = (
        history.list_blocking_dates(),
        history.get_latest_live_load(),
        history.schedule,
    )
    held, missing = (
        [load_date for load_date in blocking_dates if blocking_dates[load_date] == load_state]
        for load_state in ("held", "missing")
    )
    messages = [_describe_dates(held, "held"), _describe_dates(missing, "missing")]
    lost_dates = history.store.list_dates_without_file(history.name)
    lost = _describe_dates(
        lost_dates, "published, but absent from tables/ (see `nightgate verify`)"
    )
    future = history.describe_future_loads()
    reasons = list_stale_reasons(history.store, history.name)
    problem = " ".join(filter(None, [future, lost, *reasons, *messages]))
    state: TableState = "held" if held else "stale" if problem or not newest else "fresh"
    status = TableStatus(
        history.name, "dataset", state, problem, held_dates=held, missing_dates=missing
    )
    if newest is None:
        return replace(status, why=f"{problem} Nothing is published yet.".strip())
    report = history.read_stored_report(newest)
    if newest.released:
        quality = "a person released the newest load"
    elif not report.passed:
        quality = "the newest load failed its checks, and was published report-only"
    else:
        quality = "the newest load passed its checks"
    provisional = ", and may still be restated" if schedule.restate_days else ""
    next_date = schedule.get_next_expected_date(newest.load_date)
    due = schedule.get_due_time(next_date, history.zone)
    return replace(
        status,
        why=f"{problem} The data runs to {newest.load_date}."
        if problem
        else f"Up to date: {quality}{provisional}.",
        as_of=newest.load_date,
        published_at=datetime.fromisoformat(newest.changed_at),
        stale_at=schedule.get_wait_deadline(next_date, history.zone).astimezone(UTC)
        + schedule.stale_after,
        why_stale=f"The load for {next_date}, due at {due:%Y-%m-%d %H:%M %Z}, is not published.",
        skipped_checks=[result.name for result in report.checks if result.status == "skipped"],
    )


def _get_model_status(name: str, inputs: list[TableStatus], problem: str) -> TableStatus:
    status = TableStatus(name, "model", "fresh", "Up to date, like the tables that it reads.")
    if inputs:
        worst = min(inputs, key=lambda table_status: WORST_FIRST.index(table_status.state))
        never = datetime.max.replace(tzinfo=UTC)
        first = min(inputs, key=lambda table_status: table_status.stale_at or never)
        status = replace(
            status,
            state=worst.state,
            why=status.why if worst.state == "fresh" else f"It reads {worst.table}. {worst.why}",
            as_of=min(
                (table_status.as_of for table_status in inputs if table_status.as_of), default=None
            ),
            published_at=max(
                (table_status.published_at for table_status in inputs if table_status.published_at),
                default=None,
            ),
            stale_at=first.stale_at,
            why_stale=f"It reads {first.table}. {first.why_stale}",
            held_dates=sorted(
                {load_date for table_status in inputs for load_date in table_status.held_dates}
            ),
            missing_dates=sorted(
                {load_date for table_status in inputs for load_date in table_status.missing_dates}
            ),
        )
    if status.state == "fresh" and problem:
        return replace(status, state="stale", why=problem)
    return status


def _describe_dates(dates: list[date], state: str) -> str:
    if not dates:
        return ""
    if len(dates) == 1:
        return f"The load for {dates[0]} is {state}."
    return f"{len(dates)} loads are {state}: {format_list(dates[::-1])}."
