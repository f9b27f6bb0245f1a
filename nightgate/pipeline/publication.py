"""Record the outcome of a group's date in one commit."""

from collections.abc import Mapping
from dataclasses import replace

from nightgate.core.records import LoadState
from nightgate.pipeline.context import RunContext
from nightgate.pipeline.step_executor import PUBLISH, QUARANTINE, StepExecutor, execute_locally
from nightgate.quarantine import transitions
from nightgate.quarantine.evaluated_load import EvaluatedLoad
from nightgate.quarantine.transitions import AuditInfo

REPLACED_DIGESTS_KEY = "group:replaced_digests"
"""The metadata key of the digests, by dataset, that one commit of a group replaced."""


def is_quarantined(loads: Mapping[str, EvaluatedLoad]) -> bool:
    return any(load.report.outcome == "quarantined" for load in loads.values())


def commit_loads(
    context: RunContext,
    loads: Mapping[str, EvaluatedLoad],
    audits: Mapping[str, AuditInfo],
    execute: StepExecutor = execute_locally,
) -> None:
    """Publish or quarantine `loads`, by their outcome. The caller holds the store lock."""
    if is_quarantined(loads):
        execute(QUARANTINE, _quarantine_loads, context, loads, audits)
    else:
        execute(PUBLISH, _publish_loads, context, loads, audits)


def _publish_loads(
    context: RunContext, loads: Mapping[str, EvaluatedLoad], audits: Mapping[str, AuditInfo]
) -> None:
    replaced = {
        name: live.digest
        for name, load in loads.items()
        if (live := context.get_history(name).find_load(load.report.date, LoadState.LIVE))
        and live.digest != load.export.digest
    }
    metadata = {REPLACED_DIGESTS_KEY: replaced} if len(replaced) > 1 else {}
    with context.store.commit():
        for name, load in loads.items():
            candidate = replace(load, measurements=load.measurements | metadata)
            transitions.record_publication(context.get_history(name), candidate, audits[name])


def _quarantine_loads(
    context: RunContext, loads: Mapping[str, EvaluatedLoad], audits: Mapping[str, AuditInfo]
) -> None:
    with context.store.commit():
        for name, load in loads.items():
            transitions.record_quarantine(context.get_history(name), load, audits[name])
