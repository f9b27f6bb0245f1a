"""Profiles: a few kilobytes of statistics per load, and their JSON form in the ledger."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from typing import Any, Self

# Part of the storage key. Increment it when the JSON or the meaning of a field changes.
PROFILE_FORMAT = 3
QUANTILES = (0.03, 0.1, 0.25, 0.5, 0.75, 0.9, 0.97)
P03, P10, P25, P50, P75, P90, P97, MAXIMUM = range(8)
"""Indices into `ColumnProfile.log_quantiles`."""


@dataclass(frozen=True)
class ColumnProfile:
    """Statistics of one column in a load's sample. Fields that do not apply keep their defaults.

    The flags describe the values and not the declared type: text of numbers has both `is_text`
    and `is_numeric`.
    """

    filled_count: int = 0
    distinct_count: int = 0
    top_counts: Mapping[str, int] = field(default_factory=dict)
    """Row counts of the most frequent labels, descending. A date's label is its day offset."""
    is_text: bool = False
    shape_counts: Mapping[str, int] = field(default_factory=dict)
    """Row counts by text shape, such as `upper` or `padded`. Zero counts are omitted."""
    mean_length: float = 0
    max_length: int = 0
    max_length_count: int = 0
    is_numeric: bool = False
    nonzero_count: int = 0
    non_finite_count: int = 0
    log_quantiles: Sequence[float] = ()
    """log10 of the nonzero absolute values at `QUANTILES`, followed by that of their maximum."""
    negative_count: int = 0
    fractional_count: int = 0
    total: float | None = None
    """The estimated sum over the whole load. None for a private column."""
    is_date: bool = False
    median_day_offset: float = 0
    """In days after the load date."""
    hour_counts: Sequence[int] = ()
    """Row counts by hour of the day. Empty if every timestamp is at midnight."""
    distinct_time_count: int = 0
    association: tuple[float, str] | None = None
    """The rank correlation with the column that predicts this one best, and that column's name."""

    def to_dict(self) -> dict[str, Any]:
        data: dict[str, Any] = {"filled": self.filled_count, "distinct": self.distinct_count}
        data["top"] = self.top_counts
        if self.is_text:
            data |= {"shapes": self.shape_counts, "length": self.mean_length}
            data["longest"] = [self.max_length, self.max_length_count]
        if self.is_numeric:
            data |= {"nonzero": self.nonzero_count, "not_finite": self.non_finite_count}
        if self.log_quantiles:
            data |= {"sizes": self.log_quantiles, "negative": self.negative_count}
            data |= {"fractional": self.fractional_count, "total": self.total}
        if self.is_date:
            data["days"] = self.median_day_offset
        if self.hour_counts:
            data |= {"hours": self.hour_counts, "moments": self.distinct_time_count}
        if self.association:
            data["tie"] = list(self.association)
        return data

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        max_length, max_length_count = data.get("longest", (0, 0))
        return cls(
            filled_count=data["filled"],
            distinct_count=data["distinct"],
            top_counts=data["top"],
            is_text="shapes" in data,
            shape_counts=data.get("shapes", {}),
            mean_length=data.get("length", 0),
            max_length=max_length,
            max_length_count=max_length_count,
            is_numeric="nonzero" in data,
            nonzero_count=data.get("nonzero", 0),
            non_finite_count=data.get("not_finite", 0),
            log_quantiles=data.get("sizes", ()),
            negative_count=data.get("negative", 0),
            fractional_count=data.get("fractional", 0),
            total=data.get("total"),
            is_date="days" in data,
            median_day_offset=data.get("days", 0),
            hour_counts=data.get("hours", ()),
            distinct_time_count=data.get("moments", 0),
            association=tuple(data["tie"]) if "tie" in data else None,
        )


@dataclass(frozen=True)
class DuplicateProfile:
    """Statistics of identical rows, in a sample that has all or none of each row's copies."""

    distinct_count: int = 0
    repeated_count: int = 0
    """Distinct rows with more than one copy."""
    uneven_count: int = 0
    """Distinct rows whose number of copies is not divisible by 2."""
    pair_count: int = 0
    """Distinct rows with exactly two copies."""
    row_count: int = 0
    cluster_size: float = 1
    """The mean over all rows of the row's number of copies."""
    sketch: str = ""
    """The lowest row hashes. See `sketches`."""
    undated_sketch: str = ""
    """The same, for rows without their date and timestamp columns."""
    distant_count: int | None = None
    """Distinct rows with a copy in another part of the load. None if the load was sampled."""

    @property
    def copies_per_row(self) -> float:
        return self.row_count / max(self.distinct_count, 1)

    def get_sketch(self, is_undated: bool) -> str:
        return self.undated_sketch if is_undated else self.sketch


# The stored key of each field of `DuplicateProfile`.
DUPLICATE_KEYS = {
    "distinct_count": "distinct",
    "repeated_count": "repeated",
    "uneven_count": "odd",
    "pair_count": "pairs",
    "row_count": "copies",
    "cluster_size": "clumping",
    "sketch": "sketch",
    "undated_sketch": "undated_sketch",
    "distant_count": "far_apart",
}


@dataclass(frozen=True)
class LoadProfile:
    """Statistics of a load. Counts in `columns` are of `sample_size` rows, which may be all."""

    load_date: date
    """Not in the JSON, since the ledger stores it with the load."""
    row_count: int
    sample_size: int = 0
    duplicates: DuplicateProfile = field(default_factory=DuplicateProfile)
    columns: Mapping[str, ColumnProfile] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON that the ledger stores."""
        data: dict[str, Any] = {"rows": self.row_count, "seen": self.sample_size}
        for name, key in DUPLICATE_KEYS.items():
            if self.sample_size and (value := getattr(self.duplicates, name)) is not None:
                data[key] = value
        return data | {"columns": {name: column.to_dict() for name, column in self.columns.items()}}

    @classmethod
    def from_dict(cls, load_date: date, data: Mapping[str, Any]) -> Self:
        """Reverse `to_dict`."""
        values = {name: data[key] for name, key in DUPLICATE_KEYS.items() if key in data}
        columns = {name: ColumnProfile.from_dict(item) for name, item in data["columns"].items()}
        return cls(load_date, data["rows"], data["seen"], DuplicateProfile(**values), columns)
