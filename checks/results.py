"""The results of evaluating a load, and their JSON form in the ledger and in `--json`."""

from copy import deepcopy
from dataclasses import dataclass, field
from datetime import date as Date
from typing import Any, Literal, Self

from nightgate.core.errors import NightgateError
from nightgate.core.formatting import format_count

Severity = Literal["error", "warn"]
Status = Literal["pass", "warn", "fail", "skipped", "broken"]
Outcome = Literal["published", "quarantined", "missing", "released", "discarded", "retracted"]
EXIT_STATUS = {"quarantined": 1, "missing": 3}
# The JSON keys of a result. Results stored by earlier releases lack `SOURCE_KEYS`.
RESULT_KEYS = ("name", "type", "severity", "status", "failures", "message", "details", "tags")
SOURCE_KEYS = ("table", "quoted_columns", "metric_sql", "reference_sql")
REPORT_KEYS = ("dataset", "outcome", "rows", "notes", "rows_set_aside", "provisional")
CAUSE_KEYS = ("kind", "column", "message")
DECISION_KEYS = ("action", "who", "at", "reason")


def _get_fields(record: object, *keys: str) -> dict[str, Any]:
    return {key: deepcopy(getattr(record, key)) for key in keys}


@dataclass(frozen=True)
class CheckResult:
    """The result of one check. The last four fields tell redaction what it may reveal."""

    name: str
    type: str
    severity: Severity
    status: Status
    failures: int
    message: str
    details: dict[str, Any] = field(default_factory=dict)
    tags: list[str] = field(default_factory=list)
    table: str | None = None
    """The dataset or model that was checked, or None if unknown."""
    quoted_columns: list[str] | None = None
    """The columns whose values `message` and `details` may quote. None means any column."""
    metric_sql: str | None = None
    """The SQL aggregate that was measured on `table`, or None if absent or unknown."""
    reference_sql: dict[str, list[str]] = field(default_factory=dict)
    """The SQL expressions whose values were read from other tables, by table name."""

    @property
    def is_blocking(self) -> bool:
        """Whether this result alone quarantines the load."""
        return self.severity == "error" and self.status in ("fail", "broken")

    @property
    def is_warning(self) -> bool:
        return self.status in ("warn", "broken") and not self.is_blocking

    def to_dict(self) -> dict[str, Any]:
        return _get_fields(self, *RESULT_KEYS, *SOURCE_KEYS)

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        return cls(**{key: data[key] for key in RESULT_KEYS + SOURCE_KEYS if key in data})


@dataclass(frozen=True)
class Cause:
    """A diagnosed reason why checks failed."""

    kind: str
    column: str | None
    message: str


@dataclass(frozen=True)
class Decision:
    """A manual release, discard or retraction of a load."""

    action: str
    who: str
    at: str
    reason: str


@dataclass(frozen=True)
class Report:
    """One load's outcome. `rows` is None, and there may be no checks, where nothing was read."""

    dataset: str
    date: Date
    outcome: Outcome
    rows: int | None = None
    checks: list[CheckResult] = field(default_factory=list)
    causes: list[Cause] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """Additional messages, such as which load is currently published."""
    rows_set_aside: int = 0
    provisional: bool = False
    decisions: list[Decision] = field(default_factory=list)
    next_commands: list[str] = field(default_factory=list)
    quoted_results: list[CheckResult] | None = None
    """For a retraction, the model results whose messages `notes` may quote. None if unknown."""

    @property
    def failed(self) -> list[CheckResult]:
        return [result for result in self.checks if result.is_blocking]

    @property
    def warnings(self) -> list[CheckResult]:
        return [result for result in self.checks if result.is_warning]

    @property
    def passed(self) -> bool:
        """Whether the checks ran, and none is blocking."""
        return bool(self.checks) and not self.failed

    @property
    def total_checks(self) -> int:
        return len(self.checks)

    @property
    def failed_count(self) -> int:
        return len(self.failed)

    @property
    def warning_count(self) -> int:
        return len(self.warnings)

    @property
    def exit_status(self) -> int:
        return EXIT_STATUS.get(self.outcome, 0)

    def summarize_result(self, result: CheckResult) -> str:
        """Return the message of `result` without the text that `causes` already contains."""
        message = result.message
        for cause in self.causes:
            message = message.replace(cause.message, "")
        return message.strip() or "See the causes above."

    def summarize_counts(self) -> str:
        """Return the row count and the check counts as one line."""
        parts = [] if self.rows is None else [format_count(self.rows, "row")]
        if self.rows_set_aside:
            parts.append(f"{self.rows_set_aside:,} set aside")
        if self.failed:
            parts.append(f"{self.failed_count} of {self.total_checks} checks failed")
        elif self.checks:
            skipped_count = sum(result.status == "skipped" for result in self.checks)
            passed_count = self.total_checks - self.warning_count - skipped_count
            parts.append(f"{format_count(passed_count, 'check')} passed")
            if skipped_count:
                parts.append(f"{skipped_count} skipped")
        if self.warnings:
            parts.append(format_count(self.warning_count, "warning"))
        if self.provisional:
            parts.append("provisional")
        return ", ".join(parts)

    def raise_if_rejected(self) -> Self:
        """Return the report, or raise `Rejected` if the load is quarantined or missing."""
        if self.exit_status:
            raise Rejected(self)
        return self

    def to_dict(self) -> dict[str, Any]:
        """Return the report as `--json` prints it and the ledger stores it."""
        data = _get_fields(self, "dataset") | {"date": self.date.isoformat()}
        data |= _get_fields(self, "outcome", "rows", "passed")
        data |= _get_fields(self, "total_checks", "failed_count", "warning_count")
        data["checks"] = [result.to_dict() for result in self.checks]
        data["causes"] = [_get_fields(cause, *CAUSE_KEYS) for cause in self.causes]
        data |= _get_fields(self, "notes", "rows_set_aside", "provisional")
        data["decisions"] = [_get_fields(decision, *DECISION_KEYS) for decision in self.decisions]
        data["next_commands"] = list(self.next_commands)
        if self.quoted_results is not None:
            data["quoted_results"] = [result.to_dict() for result in self.quoted_results]
        return data

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        """Reverse `to_dict`."""
        quoted = data.get("quoted_results")
        return cls(
            **{key: data[key] for key in REPORT_KEYS},
            date=Date.fromisoformat(data["date"]),
            checks=[CheckResult.from_dict(result) for result in data["checks"]],
            causes=[Cause(*map(row.get, CAUSE_KEYS)) for row in data["causes"]],
            decisions=[Decision(*map(row.get, DECISION_KEYS)) for row in data["decisions"]],
            next_commands=data["next_commands"],
            quoted_results=quoted and [CheckResult.from_dict(result) for result in quoted],
        )


class Rejected(NightgateError):  # noqa: N818
    """A load is quarantined or missing. `report` has every result."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report
        self.exit_status = report.exit_status

    def __str__(self) -> str:
        report = self.report
        lines = [f"{result.name}: {result.message}" for result in report.failed] or report.notes
        return "\n  ".join([f"{report.dataset} {report.date} is {report.outcome}.", *lines])
