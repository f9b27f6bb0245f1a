"""Execute a plan without Prefect."""

from collections.abc import Iterable

from nightgate.checks.results import Report
from nightgate.pipeline import groups, maintenance, steps
from nightgate.pipeline.context import LoadRequest, RunContext


def execute_plan_locally(
    context: RunContext, requests: Iterable[LoadRequest]
) -> tuple[list[Report], list[str]]:
    """Run `requests` in order, then finalize the run. Return the reports and the problems."""
    batches = groups.batch_requests(context.project, requests)
    reports = [report for batch in batches for report in steps.run_loads(context, batch)]
    return reports, maintenance.finalize_run(context.project, context.store)
