"""The result of a detector."""

from dataclasses import dataclass
from typing import Any, Literal, Self

AnomalyType = Literal[
    "replayed_load",
    "repeated_rows",
    "swapped_columns",
    "time_shift",
    "unit_change",
    "sign_flip",
    "rounded_values",
    "blanked_column",
    "case_change",
    "mangled_text",
    "renamed_value",
    "missing_segment",
    "partial_load",
    "missing_hours",
    "default_value",
    "shuffled_column",
    "extra_rows",
    "outlier",
]
"""In descending order of priority as a root cause."""
MIN_BASELINE_LOADS = 3


@dataclass(frozen=True)
class Anomaly:
    """A significant difference between a load and its baseline."""

    type: AnomalyType
    column: str | None
    message: str
    is_blocking: bool = True
    """Whether it quarantines the load. False if valid data could explain it."""
    affected_share: float = 1.0
    """The share of rows that it affects."""
    other_column: str | None = None
    is_indirect: bool = False
    """Whether it could be a side effect of lost rows, which change the mix of the rest."""

    def to_dict(self) -> dict[str, Any]:
        """Return the entry of `details["findings"]`, as stored and as `--json` prints it."""
        data = {"kind": self.type, "column": self.column, "message": self.message}
        severity = {"holds": self.is_blocking, "size": self.affected_share}
        return {**data, **severity, "other": self.other_column, "of_mix": self.is_indirect}

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        """Reverse `to_dict`."""
        optional = data["holds"], data["size"], data["other"], data["of_mix"]
        return cls(data["kind"], data["column"], data["message"], *optional)
