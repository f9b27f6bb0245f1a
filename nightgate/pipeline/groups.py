"""The members of a group, their locks and their dates. An ungrouped dataset is a group of one."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import date, datetime

from nightgate.config.project import Project
from nightgate.core.records import NO_EXPORT, Load, LoadState
from nightgate.core.schedule import DAY
from nightgate.pipeline.context import LoadRequest, RunContext

PUBLISHED_STATES = (LoadState.LIVE, LoadState.REPLACED, LoadState.RETRACTED)


def list_members(project: Project, name: str) -> tuple[str, ...]:
    """Return the members of the group `name`, or of the group of the dataset `name`."""
    return project.list_members(project.expand_names([name])[0])


def get_group_name(project: Project, dataset: str) -> str:
    return project.get_group(dataset) or dataset


def batch_requests(project: Project, requests: Iterable[LoadRequest]) -> list[list[LoadRequest]]:
    """Return `requests` as one batch per group and date, in order of first appearance."""
    batches: dict[tuple[str, date], list[LoadRequest]] = {}
    for request in requests:
        key = get_group_name(project, request.dataset_name), request.load_date
        batches.setdefault(key, []).append(request)
    return list(batches.values())


def list_live_loads(context: RunContext, request: LoadRequest) -> list[Load]:
    """Return the published loads of the request's group and date."""
    return [
        load
        for name in list_members(context.project, request.dataset_name)
        if (load := context.get_history(name).find_load(request.load_date, LoadState.LIVE))
    ]


@contextmanager
def lock_members(context: RunContext, name: str) -> Iterator[None]:
    """Lock every member of the group of `name`, in sorted order to prevent deadlocks."""
    with ExitStack() as stack:
        for member in sorted(list_members(context.project, name)):
            stack.enter_context(context.store.lock_dataset(member))
        yield


def get_latest_due_date(project: Project, name: str, now: datetime) -> date:
    """Return the newest date of dataset `name` that is due for every member that expects it."""
    dataset, zone = project.get_dataset(name), project.zone
    members = [project.datasets[member] for member in project.list_members(name)]
    load_date = dataset.get_latest_due_date(now, zone)
    while not dataset.is_expected(load_date) or any(
        member.is_expected(load_date) and member.get_latest_due_date(now, zone) < load_date
        for member in members
    ):
        load_date -= DAY
    return load_date


def is_export_optional(context: RunContext, name: str, load_date: date) -> bool:
    """Return whether the group of dataset `name` is complete without its export of `load_date`.

    It is if the export is not expected, or if the date was published before `name` joined.
    """
    if any(load.digest != NO_EXPORT for load in context.get_history(name).list_versions(load_date)):
        return False
    if not context.get_dataset(name).is_expected(load_date):
        return True
    return any(
        context.get_history(member).find_load(load_date, *PUBLISHED_STATES)
        for member in context.project.list_members(name)
    ) and load_date < min(context.store.ledger.list_dates(name), default=date.max)
