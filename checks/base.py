"""The base classes of check types: settings, a measure, and the evaluation of its value."""

from __future__ import annotations

import builtins
from dataclasses import dataclass, field
from datetime import date, datetime
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import Field

from nightgate.checks.failing_rows import Rows
from nightgate.checks.measures import Counted, Measure
from nightgate.checks.results import Severity, Status
from nightgate.checks.subject import Subject
from nightgate.checks.thresholds import AmountOrShare, Threshold
from nightgate.core.formatting import format_count, format_list
from nightgate.core.settings import Names, Settings
from nightgate.core.sql import parenthesize_sql

if TYPE_CHECKING:
    from nightgate.checks.baseline import Baseline

CHECK_REGISTRY: dict[str, type[Check]] = {}


@dataclass(frozen=True)
class Night:
    """The evaluation context of a check: the load, its due time and its baseline."""

    load: Subject
    due: datetime
    baseline: Baseline

    @property
    def day(self) -> date:
        return self.load.day


@dataclass(frozen=True)
class Finding:
    """The output of `Check.judge`, before severity and thresholds determine the status."""

    failures: int
    message: str
    details: dict[str, Any] = field(default_factory=dict)
    of: int = 1
    """The denominator for percentage thresholds."""
    at_most: Status = "fail"
    """The maximum status: `warn` never quarantines; `skipped` means it could not be evaluated."""
    restarts: tuple[str, ...] = ()
    """The baseline keys that a release with `new_normal` resets."""
    failing_rows: str | None = None
    """A SQL condition for the failing rows, if the measure does not provide one."""
    failing_row_count: int | None = None
    """The numerator for percentage thresholds, if `failures` is not a row count."""

    def exceeds_threshold(self, threshold: Threshold) -> bool:
        row_count = self.failing_row_count if threshold.is_share else None
        return (row_count or self.failures) > threshold.resolve(self.of)


class Check(Settings):
    """Subclass this, or `RowCheck`, and set `type`: the project file can then use the class."""

    type: ClassVar[str]
    built_in: ClassVar[bool] = False

    name: str | None = Field(None, description="What results and alerts call the check.")
    description: str | None = Field(None, description="Why the check is there.")
    severity: Severity = Field("error", description="`error` holds the load; `warn` does not.")
    where: str | None = Field(None, description="SQL that picks the rows to look at.")
    tags: Names = Field((), description="For `--select`, and for routing alerts.")

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "type" not in vars(cls) or cls.built_in:
            return
        # Bundled types are imported lazily, and must not replace a plugin type of the same name.
        if not (cls.__module__.startswith("nightgate.") and cls.type in CHECK_REGISTRY):
            CHECK_REGISTRY[cls.type] = cls

    def measure(self, load: Subject) -> Measure[Any] | None:
        """Return the measure to take. Its value is passed to `judge`."""
        return None

    def judge(self, measured: Any, night: Night) -> Finding:
        raise NotImplementedError(f"{builtins.type(self).__name__} must define judge()")

    def get_column_names(self) -> tuple[str, ...]:
        """Return the columns that the export must have."""
        column = getattr(self, "column", None)
        return (column,) if column else tuple(getattr(self, "columns", ()))

    def get_quoted_columns(self, load: Subject) -> list[str] | None:
        """Return the columns whose values the result may quote, or None for any column."""
        return list(self.get_column_names()) or None

    def get_reference_sql(self, quoted_columns: list[str]) -> dict[str, list[str]]:
        """Return the SQL expressions of other tables whose values the result shows, by table."""
        return {}

    @property
    def is_plugin(self) -> bool:
        return not builtins.type(self).__module__.startswith("nightgate.")

    def get_table_names(self) -> tuple[str, ...]:
        """Return the references, datasets and models that its settings name outside SQL."""
        return ()

    def list_sql_queries(self) -> list[str]:
        """Return each SQL setting that reads the load, as a SELECT statement."""
        parts = (getattr(self, key, None) for key in ("where", "sql", "metric", "query"))
        return [f"SELECT {parenthesize_sql(part)}" for part in parts if isinstance(part, str)]

    def get_default_name(self) -> str:
        return f"{', '.join(self.get_column_names())} {self.type.replace('_', ' ')}".strip()

    @property
    def title(self) -> str:
        return self.name or self.get_default_name() + (f" where {self.where}" if self.where else "")

    def get_thresholds(self) -> tuple[Threshold, Threshold]:
        """Return the failure counts above which the status is `warn` and `fail`."""
        return Threshold(), Threshold()

    def get_status(self, finding: Finding) -> Status:
        if finding.at_most == "skipped":
            return "skipped"
        warn_above, fail_above = self.get_thresholds()
        may_fail = self.severity == "error" and finding.at_most == "fail"
        if may_fail and finding.exceeds_threshold(fail_above):
            return "fail"
        return "warn" if finding.exceeds_threshold(warn_above) else "pass"


class CountingCheck(Check):
    """A check whose measure returns a `Counted`."""

    warn_above: AmountOrShare = Field(Threshold(), description="Warn above this count or share.")
    fail_above: AmountOrShare = Field(Threshold(), description="Fail above this count or share.")

    def get_thresholds(self) -> tuple[Threshold, Threshold]:
        return self.warn_above, self.fail_above

    def describe_violation(self) -> str:
        """Describe what is wrong with the rows, to follow "3 rows"."""
        return f"failing {self.title}"

    def describe(self, counted: Counted) -> str:
        text = f"{format_count(counted.failures, 'row')} {self.describe_violation()}"
        if counted.examples:
            text += f": {format_list(counted.examples)}"
        if counted.first_rows:
            rows = "row" if counted.failures == 1 else "rows"
            text += f" ({rows} {format_list(counted.first_rows, counted.failures)})"
        return text

    def judge(self, measured: Counted, night: Night) -> Finding:
        total = measured.of
        if not measured.failures:
            return Finding(0, f"Nothing wrong in {format_count(total, 'row')}.", of=total)
        row_count = measured.rows or measured.failures
        details = {"examples": measured.examples, "rows": row_count}
        message = self.describe(measured)
        return Finding(measured.failures, message, details, total, failing_row_count=row_count)


class RowCheck(CountingCheck):
    """A check on each row. A subclass defines `failing`, which is not applied to blank values."""

    set_aside: AmountOrShare | None = Field(
        None, description="Hold back up to this count or share of failing rows; publish the rest."
    )

    def failing(self, load: Subject) -> str:
        """Return a SQL condition that is true for a row that fails."""
        raise NotImplementedError(f"{builtins.type(self).__name__} must define failing()")

    def measure(self, load: Subject) -> Measure[Counted]:
        return self._build_rows_measure(load)

    def _build_rows_measure(self, load: Subject) -> Rows:
        columns = self.get_column_names()
        non_blank = f" AND {load.build_non_blank_condition(*columns)}" if columns else ""
        return Rows(f"({self.failing(load)}){non_blank}", self.where, columns)
