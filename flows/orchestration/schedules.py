"""When each dataset's nightly run starts, and what such a run takes."""

from collections.abc import Collection, Sequence
from datetime import datetime, time, timedelta
from time import sleep
from typing import Any

from nightgate.config import lineage
from nightgate.config.project import Project
from nightgate.flows.orchestration.plan import Plan
from nightgate.pipeline import groups, maintenance, planning
from nightgate.pipeline.context import RunContext, get_current_time
from nightgate.quarantine.load_history import select_current_load
from nightgate.warehouse.store import Store

SLUG_PREFIX, PAUSED_SUFFIX = "due-", "-apart"
MAX_EARLY_START = timedelta(minutes=1)


def group_by_start_time(project: Project) -> dict[time, list[str]]:
    """List datasets by start time: the latest `due` among each, its group and its dependencies."""
    names_by_start: dict[time, list[str]] = {}
    for name in project.datasets:
        start = max(
            project.datasets[other].due for other in _list_same_day_dependencies(project, name)
        )
        names_by_start.setdefault(start, []).append(name)
    return dict(sorted(names_by_start.items()))


def _list_same_day_dependencies(project: Project, name: str) -> list[str]:
    """Return `name` and its dependencies that have the same `lag_days`."""
    lag = project.datasets[name].lag_days
    dependencies = lineage.sort_datasets(project, [name], with_needs=True)
    return [other for other in dependencies if project.datasets[other].lag_days == lag]


def build_schedules(project: Project, paused: Collection[str] = ()) -> list[dict[str, Any]]:
    """Return the nightly schedules in prefect.yaml's format. `paused` get separate ones."""
    schedules = []
    for start, names in group_by_start_time(project).items():
        partitions = [[n for n in names if n not in paused], [n for n in names if n in paused]]
        schedules += [
            {
                "slug": f"{SLUG_PREFIX}{start:%H%M}{suffix}",
                "cron": f"{start.minute} {start.hour} * * *",
                "timezone": project.timezone,
                "parameters": {"datasets": partition},
            }
            for partition, suffix in zip(
                filter(None, partitions), ("", PAUSED_SUFFIX), strict=False
            )
        ]
    return schedules


def list_slug_datasets(project: Project, slug: str) -> list[str]:
    """Return the datasets that start at the time in `slug`."""
    by_slug = {s["slug"]: s["parameters"]["datasets"] for s in build_schedules(project)}
    return list(by_slug.get(slug.removesuffix(PAUSED_SUFFIX), ()))


def wait_until(scheduled: datetime) -> None:
    """Sleep until `scheduled`. Prefect starts runs early, when the export may be stale."""
    if timedelta() < (early := scheduled - get_current_time()) <= MAX_EARLY_START:
        sleep(early.total_seconds())


def plan_scheduled_run(
    project: Project, datasets: Sequence[str], scheduled: datetime, paused: Collection[str] = ()
) -> Plan:
    """Plan the loads that were due at `scheduled`, however late the run starts."""
    store = maintenance.open_store(project)
    # A dependency may still be waiting for its export in another run, so wait for it here too.
    awaited = [
        other
        for name in datasets
        for other in _list_same_day_dependencies(project, name)
        if other not in paused and is_load_pending(project, store, other, scheduled)
    ]
    requests = planning.plan_run(RunContext(project, store, scheduled), [*datasets, *awaited])
    # With the real time, today's bytes of an undated export are never loaded for a past date.
    now = max(scheduled, get_current_time())
    return Plan(RunContext(project, store, now), requests, alerts_per_dataset=True)


def is_load_pending(project: Project, store: Store, name: str, now: datetime) -> bool:
    """Return whether the latest due date of dataset `name` has no load."""
    load_date = groups.get_latest_due_date(project, name, now)
    return select_current_load(store.ledger.list_loads(name, load_date, load_date)) is None
