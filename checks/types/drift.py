"""The `drift` check. It imports the profiler and the detectors on first use, for fast start-up."""

from datetime import date
from functools import cache
from typing import Any

from pydantic import Field, model_validator

from nightgate.checks.base import Check, Finding, Night
from nightgate.checks.drift.anomaly import MIN_BASELINE_LOADS, Anomaly, AnomalyType
from nightgate.checks.measures import Measure, restrict_condition
from nightgate.checks.subject import Subject
from nightgate.core.formatting import format_count, format_list
from nightgate.core.schema import normalize_name
from nightgate.core.settings import Settings

MAX_REPORTED_ANOMALIES = 100


class Ignored(Settings):
    """A finding to switch off, a column to leave alone, or one finding for one column."""

    finding: AnomalyType | None = Field(None, description="The kind of finding; all if left out.")
    column: str | None = Field(None, description="The column; all if left out.")

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        if not value:
            raise ValueError("give a `finding`, a `column` or both")
        return {"finding": value} if isinstance(value, str) else value

    def matches(self, anomaly: Anomaly) -> bool:
        columns = map(normalize_name, filter(None, (anomaly.column, anomaly.other_column)))
        is_column = self.column is None or normalize_name(self.column) in columns
        return is_column and self.finding in (None, anomaly.type)


class Drift(Check):
    """The load has none of the marks that breakage leaves. Counts findings."""

    type = "drift"
    window: int = Field(28, ge=7, le=366, description="How many accepted loads to compare with.")
    ignore: tuple[Ignored, ...] = Field(
        (), description="Findings to switch off, as in [{finding: unit_change, column: amount}]."
    )

    def measure(self, load: Subject) -> Measure[Any]:
        from nightgate.checks.drift.profiling import ProfileMeasure

        return ProfileMeasure.from_subject(load, self.where)

    def judge(self, measured: Any, night: Night) -> Finding:
        from nightgate.checks.drift.detection import select_root_causes

        history = night.baseline.values(self.measure(night.load), self.window)
        if (count := len(history)) < MIN_BASELINE_LOADS:
            message = f"Needs {MIN_BASELINE_LOADS} accepted loads to compare with, and has {count}."
            return Finding(0, message, at_most="skipped")
        if not night.load.rows:
            return Finding(0, "The load has no rows to compare.", at_most="skipped")
        if not (anomalies := self.find_anomalies(measured, history, night)):
            return Finding(0, f"Nothing looks broken, against {format_count(count, 'load')}.")
        blocking = [anomaly for anomaly in anomalies if anomaly.is_blocking]
        causes = select_root_causes(blocking or anomalies)
        conditions = (_build_row_condition(anomaly, night.load) for anomaly in blocking)
        condition = " OR ".join(filter(None, conditions))
        return Finding(
            len(blocking or anomalies),
            format_list((cause.message for cause in causes), separator=" "),
            {"findings": [anomaly.to_dict() for anomaly in anomalies[:MAX_REPORTED_ANOMALIES]]},
            at_most="fail" if blocking else "warn",
            restarts=self._list_reset_keys(anomalies) if blocking else (),
            failing_rows=condition and restrict_condition(self.where, condition),
        )

    def find_anomalies(
        self, measured: Any, history: list[tuple[date, Any]], night: Night
    ) -> list[Anomaly]:
        """Compare the profile JSON `measured` with that in `history`, and apply `ignore`."""
        from nightgate.checks.drift.comparison import Comparison
        from nightgate.checks.drift.detection import detect_anomalies
        from nightgate.checks.drift.profiles import LoadProfile

        loads = [LoadProfile.from_dict(load_date, data) for load_date, data in history]
        last_reset = night.baseline.get_reset_date(self._build_reset_key()) or date.min

        @cache
        def get_reset_date(anomaly_type: AnomalyType, column: str | None) -> date | None:
            if last_reset <= loads[0].load_date:
                return None
            return night.baseline.get_reset_date(self._build_reset_key(anomaly_type, column))

        comparison = Comparison(LoadProfile.from_dict(night.day, measured), loads, get_reset_date)
        anomalies = detect_anomalies(comparison)
        return [item for item in anomalies if not any(rule.matches(item) for rule in self.ignore)]

    def _list_reset_keys(self, anomalies: list[Anomaly]) -> tuple[str, ...]:
        keys = [self._build_reset_key()]
        for anomaly in anomalies:
            for column in (anomaly.column, anomaly.other_column or anomaly.column):
                keys.append(self._build_reset_key(anomaly.type, column))
        # From now on the new value must be present, and the old one need not be.
        renamed = [item for item in anomalies if item.type in ("renamed_value", "case_change")]
        return (*keys, *(self._build_reset_key("missing_segment", item.column) for item in renamed))

    def _build_reset_key(self, anomaly_type: str = "", column: str | None = None) -> str:
        """Return the ledger key of a baseline reset. The key without a type records any reset."""
        return f"drift {(self.where, anomaly_type, normalize_name(column or ''))}"


def _build_row_condition(anomaly: Anomaly, load: Subject) -> str | None:
    """Return SQL for the rows that have `anomaly`, or None if it applies to the whole load."""
    if anomaly.type == "blanked_column" and anomaly.column:
        return load.blank(anomaly.column)
    if anomaly.type != "repeated_rows":
        return None
    row_hash = f"hash({', '.join(map(load.get_raw_value, load.columns))})"
    return f"{row_hash} IN (SELECT {row_hash} FROM {load.table} GROUP BY 1 HAVING count(*) > 1)"
