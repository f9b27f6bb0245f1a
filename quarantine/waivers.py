"""The failures that a release waives, which are stored while the load's group stays held."""

from dataclasses import asdict, dataclass
from typing import Any, Self

from nightgate.checks.results import CheckResult, Report
from nightgate.core.records import Action

WAIVER_KEY = "release:waiver"


@dataclass(frozen=True)
class Waiver:
    """A release of one load. It does not cover checks that start to fail later."""

    action: Action
    who: str
    reason: str
    failures: tuple[str, ...]
    """The `get_failure_key` of each waived result."""

    def to_metadata(self) -> dict[str, Any]:
        return {WAIVER_KEY: asdict(self)}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        return cls(
            Action(stored["action"]), stored["who"], stored["reason"], (*stored["failures"],)
        )


def get_failure_key(report: Report, result: CheckResult) -> str:
    """Return a key that is equal in every report that has `result`, such as a model's."""
    return f"{result.table or report.dataset}/{result.name}"


def list_failure_keys(report: Report) -> tuple[str, ...]:
    return tuple(get_failure_key(report, result) for result in report.failed)
