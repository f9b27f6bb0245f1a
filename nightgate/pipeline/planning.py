"""Plan the loads of a command or a nightly run, in order."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date, datetime
from pathlib import Path

from nightgate.config import lineage
from nightgate.config.project import Project
from nightgate.core.errors import Fault, UsageError, translate_io_errors
from nightgate.core.records import LoadState
from nightgate.core.schedule import DAY, WEEKDAYS, get_max_date, iter_dates, reject_future_date
from nightgate.core.settings import suggest_name
from nightgate.ingest.sources.locations import is_dated, list_export_dates
from nightgate.pipeline import groups
from nightgate.pipeline.context import LoadRequest, RunContext, get_current_time
from nightgate.pipeline.export_changes import find_changed_dates
from nightgate.warehouse.store import MigrationRequiredError, Store

MAX_RANGE_DAYS = 36_600
MAX_RECORDED_GAP_DAYS = 31


class InvalidDateRangeError(UsageError):
    """The date range is reversed or too long."""


class ConflictingOptionsError(UsageError):
    """The options cannot be combined."""


class UnknownTagError(UsageError):
    """No check has the selected tag."""


class NotRerunnableError(UsageError):
    """The load is neither held nor missing."""


def plan_run(
    context: RunContext,
    datasets: Sequence[str] = (),
    *,
    first: date | None = None,
    last: date | None = None,
    files: Sequence[Path] = (),
    report_only: bool = False,
) -> list[LoadRequest]:
    """Return requests in date order, and within a date each dataset after its dependencies.

    With no dates it is a nightly run, with a `skip_reason` on the dates too old to try again.
    Each date of a group has a request for every member. Planning writes nothing.
    """
    project, now = context.project, context.now
    names = lineage.sort_datasets(project, datasets or project.datasets)
    if not names:
        raise UsageError(f"{project.file.name} has no datasets. `nightgate init` adds one.")
    if files and (len(names) > 1 or first != last):
        raise ConflictingOptionsError("--file is one load: name one dataset, and at most one date.")
    if not files:
        members = {member for name in names for member in project.list_members(name)}
        names = [name for name in lineage.sort_datasets(project, names, True) if name in members]
    requests = []
    for name in names:
        newest = _get_newest_date(context, name, has_files=bool(files))
        request = LoadRequest(name, newest, tuple(files), report_only=report_only)
        if first and last:
            dates = list_dates_in_range(project, name, first, last, now)
            requests += [replace(request, load_date=load_date) for load_date in dates]
        else:
            requests += [request] if files else _plan_nightly_loads(context, request)
    requests.sort(key=lambda request: request.load_date)
    return complete_groups(project, requests)


def _get_newest_date(context: RunContext, name: str, has_files: bool) -> date:
    """Return the date of dataset `name` that a run with no date takes."""
    project, dataset = context.project, context.get_dataset(name)
    max_lag_days = max(project.datasets[member].lag_days for member in project.list_members(name))
    # An undated export is overwritten before a member with a greater `lag_days` is due.
    if has_files or (dataset.lag_days < max_lag_days and not is_dated(dataset.export)):
        return dataset.get_latest_due_date(context.now, project.zone)
    return groups.get_latest_due_date(project, name, context.now)


def complete_groups(project: Project, requests: Sequence[LoadRequest]) -> list[LoadRequest]:
    """Return `requests` with one for every member of each requested group and date."""
    completed = []
    for batch in groups.batch_requests(project, requests):
        # A date is skipped only if it is too old for every member that requests it.
        batch = [request for request in batch if not request.skip_reason] or batch
        by_name = {request.dataset_name: request for request in batch}
        completed += [
            by_name.get(name) or replace(batch[0], dataset_name=name, files=(), refetch=False)
            for name in project.list_members(batch[0].dataset_name)
        ]
    return completed


def list_dates_in_range(
    project: Project, name: str, first: date, last: date, now: datetime | None = None
) -> list[date]:
    """Return the dates from `first` to `last` whose export is expected or available."""
    if first > last:
        raise InvalidDateRangeError(f"--from {first} is after --to {last}.")
    reject_future_date(last, now or get_current_time(), project.zone)
    if (last - first).days >= MAX_RANGE_DAYS:
        raise InvalidDateRangeError(
            f"A range has at most {MAX_RANGE_DAYS:,} days. Check the years."
        )
    dataset, dates = project.get_dataset(name), list(iter_dates(first, last))
    if first == last or set(dataset.expected) == set(WEEKDAYS):
        return dates
    available = _list_available_dates(project, name)
    return [
        load_date for load_date in dates if dataset.is_expected(load_date) or load_date in available
    ]


def _list_available_dates(project: Project, name: str) -> set[date]:
    dataset = project.datasets[name]
    # An unreachable source is reported when its expected dates are fetched.
    with suppress(Fault):
        return set(list_export_dates(dataset.export, dataset, project.directory))
    return set()


def _plan_nightly_loads(context: RunContext, request: LoadRequest) -> list[LoadRequest]:
    """Plan the newest due date, and recent dates that were missed or may be restated."""
    dataset, history, newest = (
        context.get_dataset(request.dataset_name),
        context.get_history(request.dataset_name),
        request.load_date,
    )
    loads_by_date = history.get_loads_by_date()
    recent = newest - DAY * dataset.catch_up_days
    is_daily = set(dataset.expected) == set(WEEKDAYS)
    available = set() if is_daily else _list_available_dates(context.project, request.dataset_name)
    dates = find_changed_dates(context, request)
    # Each run of consecutive dates that are too old to try.
    gaps: list[list[date]] = [[]]
    # The time before a dataset's first export is no gap, whatever date was once tried.
    start = min(
        [
            newest,
            *context.store.ledger.list_dates(request.dataset_name)[:1],
            *(load_date for load_date in loads_by_date if load_date >= recent),
        ]
    )
    for load_date in iter_dates(start, newest - DAY):
        load = loads_by_date.get(load_date)
        if load is None and not (dataset.is_expected(load_date) or load_date in available):
            continue
        missed = load is None or (load.state == LoadState.MISSING and is_dated(dataset.export))
        restatable = (newest - load_date).days <= dataset.restate_days and is_dated(dataset.export)
        if (missed and load_date >= recent) or restatable:
            dates.add(load_date)
        elif load is None:
            gaps[-1].append(load_date)
        if load and gaps[-1]:
            # The missing load that follows a long gap is the one that has reported it.
            if (
                load.state in (LoadState.MISSING, LoadState.DISCARDED)
                and len(gaps[-1]) >= MAX_RECORDED_GAP_DAYS
            ):
                gaps.pop()
            gaps.append([])
    skipped = [
        gap_request for gap in gaps for gap_request in _plan_gap_loads(context, request, gap)
    ]
    return [
        *skipped,
        *(replace(request, load_date=load_date) for load_date in sorted(dates)),
        request,
    ]


def _plan_gap_loads(
    context: RunContext, request: LoadRequest, gap: list[date]
) -> list[LoadRequest]:
    """Record `gap` as missing. A long gap may be a clock error, so it gets one request."""
    limit = (
        f"older than `catch_up_days` ({context.get_dataset(request.dataset_name).catch_up_days})"
    )
    if len(gap) <= MAX_RECORDED_GAP_DAYS:
        reason = f"No run took this date, and it is now {limit}, so its export was not read."
        return [replace(request, load_date=load_date, skip_reason=reason) for load_date in gap]
    reason = (
        f"No run took the {len(gap)} dates from {gap[0]} to {gap[-1]}, which are {limit}. "
        f"Check the system clock. If it is right, load them with `run --from {gap[0]} "
        f"--to {gap[-1]}`, or close them with `discard`."
    )
    return [replace(request, load_date=gap[-1], skip_reason=reason)]


def plan_check(
    project: Project,
    dataset: str,
    files: Sequence[Path],
    load_date: date | None = None,
    select: Sequence[str] = (),
) -> tuple[RunContext, LoadRequest]:
    """Return the context and request for `check`. Raise UsageError for an unknown tag."""
    settings = project.get_dataset(dataset)
    checks = [check for table in (settings, *project.models.values()) for check in table.checks]
    tags = {tag for check in checks for tag in check.tags}
    for tag in set(select) - tags:
        raise UnknownTagError(
            f"No check of {dataset} has the tag `{tag}`. {suggest_name(tag, tags)}"
        )
    with translate_io_errors():
        try:
            store = Store.open(project.home_path, create=False)
        except MigrationRequiredError:
            # Imported here to keep the start-up of `check` short.
            from nightgate.pipeline.maintenance import read_store

            store = read_store(project, preview_renames=False)
        if any(dataset.previous_names for dataset in project.datasets.values()):
            # Imported here to keep the start-up of `check` short.
            from nightgate.pipeline.renames import preview_renames

            store = preview_renames(project, store)
    load_date = load_date or settings.get_latest_due_date(get_current_time(), project.zone)
    return RunContext(project, store, selected_tags=tuple(select)), LoadRequest(
        dataset, load_date, tuple(files)
    )


def plan_rerun(
    context: RunContext,
    dataset: str,
    load_date: date | None = None,
    *,
    files: Sequence[Path] = (),
    refetch: bool = False,
) -> list[LoadRequest]:
    """Return the requests for `load_date`, or for every held date, oldest first.

    `dataset` may name a group. `files` and `refetch` apply only to the datasets that it names.
    """
    project = context.project
    names = project.expand_names([dataset])
    histories = [context.get_history(name) for name in groups.list_members(project, dataset)]
    if load_date:
        reject_future_date(load_date, context.now, project.zone)
    open_dates = [item for history in histories for item in history.list_open_dates().items()]
    max_date = get_max_date(context.now, project.zone)
    dates = sorted(
        {
            open_date
            for open_date, state in open_dates
            if (state == "held" or refetch) and open_date <= max_date
        }
    )
    if files and refetch:
        raise ConflictingOptionsError("Give --file or --refetch, not both.")
    if files and len(names) > 1:
        raise ConflictingOptionsError(f"--file is one load: name one of {', '.join(names)}.")
    closed = (
        load_date
        and (files or refetch)
        and any(
            history.list_versions(load_date) and not history.find_load(load_date, LoadState.LIVE)
            for history in histories
        )
    )
    if load_date and load_date not in dict(open_dates) and not closed:
        report = context.get_history(names[0]).find_report(load_date)
        raise NotRerunnableError(
            f"{dataset} {load_date} is {report.outcome if report else 'not loaded'}, "
            "and only a held or missing load is rerun. "
            f"To load an export for it: nightgate run {dataset} --date {load_date}"
        )
    dates = [load_date] if load_date else dates
    if files and len(dates) != 1:
        raise ConflictingOptionsError("--file is one load: give its date.")
    requests = [
        LoadRequest(name, open_date, tuple(files), rerun=True, refetch=refetch)
        for open_date in dates
        for name in names
    ]
    return complete_groups(project, requests)
