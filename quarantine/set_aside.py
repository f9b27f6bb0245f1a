"""Row quarantine: removing the failing rows of checks that have `set_aside` from a load."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from nightgate.checks.base import Check, Night, RowCheck
from nightgate.checks.results import CheckResult
from nightgate.checks.suite import run_suite
from nightgate.core.schema import INTERNAL_COLUMN_PREFIX
from nightgate.core.sql import build_parquet_scan, escape_glob
from nightgate.ingest.staged import StagedLoad
from nightgate.quarantine.evidence import build_failing_rows_select, collect_failure_conditions

SET_ASIDE_VIEW = f"{INTERNAL_COLUMN_PREFIX}set_aside"


@dataclass(frozen=True)
class RowSplit:
    remaining_load: StagedLoad
    select: str
    """A SELECT of the removed rows, with the columns of a failing rows file."""
    results: dict[str, CheckResult]

    def merge_results(self, results: list[CheckResult]) -> list[CheckResult]:
        """Return `results`, with a warning for each check that passes because rows were removed."""
        return [
            self.results.get(result.name, result) if result.status == "pass" else result
            for result in results
        ]


def split_rows(checks: Sequence[Check], context: Night, staged: StagedLoad) -> RowSplit | None:
    """Split `staged`. Return None if no row fails, or if a check exceeds its `set_aside` limit."""
    load, session = context.load, context.load.session
    limits = {
        check.title: check.set_aside
        for check in checks
        if isinstance(check, RowCheck) and check.set_aside
    }
    evaluations = run_suite([check for check in checks if check.title in limits], context)
    evaluations = [item for item in evaluations if item.result.failures]
    conditions = collect_failure_conditions(evaluations, load)
    if not conditions or any(
        item.result.details["rows"] > limits[item.result.name].resolve(item.value.of)
        for item in evaluations
    ):
        return None
    failing_rows_path, _ = session.write_parquet(build_failing_rows_select(conditions, load))
    session.register_table(
        SET_ASIDE_VIEW, lambda: f"FROM {build_parquet_scan([escape_glob(failing_rows_path)])}"
    )
    is_failing = " OR ".join(f"coalesce({condition}, false)" for condition in conditions.values())
    rest, row_count = session.write_parquet(f"SELECT * FROM {load.table} WHERE NOT ({is_failing})")
    results = {
        item.result.name: replace(
            item.result, status="warn", message=f"Set aside: {item.result.message}"
        )
        for item in evaluations
    }
    rewritten = replace(staged, data=rest, row_count=row_count, in_place=False, is_fragmented=False)
    return RowSplit(rewritten, f"SELECT * FROM {SET_ASIDE_VIEW}", results)
