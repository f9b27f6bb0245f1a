"""Select the stored loads that a release publishes."""

from dataclasses import replace
from datetime import date

from nightgate.core.errors import UsageError
from nightgate.core.records import NO_EXPORT, Load, LoadState
from nightgate.pipeline import groups
from nightgate.pipeline.context import LoadRequest, RunContext
from nightgate.pipeline.publication import REPLACED_DIGESTS_KEY


class LoadStateError(UsageError):
    """The load's state does not allow the decision."""


class UnknownVersionError(UsageError):
    """The date has no unpublished load with that version."""


def select_group_loads(
    context: RunContext, request: LoadRequest, version: str | None, new_normal: bool
) -> dict[str, Load]:
    """Return the load with which each member takes part in a release, unless it is its live one."""
    names = context.project.expand_names([request.dataset_name])
    if version and len(names) > 1:
        raise UsageError(f"--version is one load: name one of {', '.join(names)}.")
    members = groups.list_members(context.project, request.dataset_name)
    selected = {name: _find_pending_load(context, name, request.load_date) for name in members}
    # A load that waits to be published takes precedence over undoing a restatement.
    is_waiting = len(members) > 1 and any(
        load and load.state != LoadState.DISCARDED for load in selected.values()
    )
    if version or not is_waiting:
        for name in _list_release_targets(context, request, new_normal):
            member_request = replace(request, dataset_name=name)
            load = _select_load_to_release(context, member_request, version, new_normal)
            selected |= _find_jointly_replaced_loads(context, member_request, load) | {name: load}
    return {name: load for name, load in selected.items() if load}


def _list_release_targets(context: RunContext, request: LoadRequest, new_normal: bool) -> list[str]:
    """Return the datasets that a release applies to when no load of the group is waiting."""
    if request.dataset_name not in context.project.groups:
        return [request.dataset_name]
    loads = groups.list_live_loads(context, request)
    if new_normal and (unaccepted := [load.dataset for load in loads if not load.accepted]):
        return unaccepted
    newest = max(loads, key=lambda load: load.last_event, default=None)
    return [newest.dataset] if newest else context.project.expand_names([request.dataset_name])[:1]


def _find_jointly_replaced_loads(
    context: RunContext, request: LoadRequest, load: Load
) -> dict[str, Load]:
    """Return the loads that the restatement of `load` replaced, unless restated again since."""
    ledger = context.store.ledger
    digests = {
        live.dataset: ledger.get_metadata(live, REPLACED_DIGESTS_KEY) or {}
        for live in groups.list_live_loads(context, request)
    }
    replaced = digests.get(load.dataset, {})
    if replaced.get(load.dataset) != load.digest:
        return {}
    return {
        name: other
        for name in digests
        for other in context.get_history(name).list_versions(load.load_date)
        if digests[name] == replaced and other.digest == replaced.get(name)
    }


def _find_pending_load(context: RunContext, name: str, load_date: date) -> Load | None:
    """Return the held load of dataset `name` or, if none is live, the last one that was closed."""
    versions = context.get_history(name).list_versions(load_date)[::-1]
    for state in (LoadState.HELD, LoadState.LIVE, LoadState.RETRACTED, LoadState.DISCARDED):
        if load := next((load for load in versions if load.state == state and load.version), None):
            return None if state == LoadState.LIVE else load
    return None


def _select_load_to_release(
    context: RunContext, request: LoadRequest, version: str | None, new_normal: bool
) -> Load:
    history, load_label = (
        context.get_history(request.dataset_name),
        f"{request.dataset_name} {request.load_date}",
    )
    versions = history.list_versions(request.load_date)[::-1]
    unpublished = [
        load for load in versions if load.digest != NO_EXPORT and load.state != LoadState.LIVE
    ]
    choices = ", ".join(f"{load.version} ({load.state})" for load in unpublished)
    if version:
        if match := next((load for load in unpublished if load.digest.startswith(version)), None):
            return match
        raise UnknownVersionError(
            f"{load_label} has no unpublished version {version}. It has: {choices or 'none'}."
        )
    live = history.find_load(request.load_date, LoadState.LIVE)
    if load := history.find_load(request.load_date, LoadState.HELD) or (
        not live and history.find_load(request.load_date, LoadState.RETRACTED)
    ):
        return load
    if live and new_normal and not live.accepted:
        return live
    # A repeated release must not restore the load that the first one replaced.
    live_loads = groups.list_live_loads(context, request)
    if (
        live
        and not any(load.released for load in live_loads)
        and (load := history.find_load(request.load_date, LoadState.REPLACED))
    ):
        return load
    report = history.find_report(request.load_date)
    raise LoadStateError(
        f"{load_label} is {report.outcome if report else 'not loaded'}, "
        "so there is nothing to release."
        + (f" To bring back another version, give --version: {choices}." if unpublished else "")
    )
