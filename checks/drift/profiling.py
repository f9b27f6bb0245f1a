"""Computing the profile of a load."""

import logging
from dataclasses import dataclass, replace
from typing import Any, Self

import duckdb
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from nightgate.checks.drift import column_profiling
from nightgate.checks.drift.profiles import (
    PROFILE_FORMAT,
    ColumnProfile,
    DuplicateProfile,
    LoadProfile,
)
from nightgate.checks.drift.sketches import encode_sketch
from nightgate.checks.measures import Measure, build_from_clause, count_evaluated_rows
from nightgate.checks.subject import Subject
from nightgate.core.schema import is_numeric_type, is_temporal_type, normalize_name
from nightgate.core.sql import quote_identifier
from nightgate.ingest.conversion import arrays

logger = logging.getLogger(__name__)

MAX_SAMPLE_ROWS, MAX_SAMPLE_CELLS, MAX_HASH_SAMPLE_ROWS = 20_000, 1_000_000, 80_000
MAX_ASSOCIATION_ROWS, MAX_ASSOCIATION_COLUMNS = 1000, 40
MAX_TEXT_LENGTH = 200
MIN_DISTANT_SHARE = 0.25  # Of the load's rows, between the first and the last copy of a row.
HASH_RANGE = 2**64

type Hashes = NDArray[np.uint64]


@dataclass(frozen=True)
class ProfileMeasure(Measure[dict[str, Any]]):
    """The profile of the rows that match `where`. Its value is `LoadProfile.to_dict()`."""

    where: str | None
    private_columns: tuple[str, ...]
    is_persisted = True

    @classmethod
    def from_subject(cls, subject: Subject, where: str | None = None) -> Self:
        return cls(where, tuple(sorted(subject.private)))

    @property
    def storage_key(self) -> str:
        # Another release of DuckDB may hash rows differently.
        definition = f"Profile(where={self.where!r}, private={self.private_columns!r})"
        return f"{definition} {PROFILE_FORMAT} {duckdb.__version__}"

    def take(self, subject: Subject) -> dict[str, Any]:
        return profile_load(subject, self.where).to_dict()


def profile_load(subject: Subject, where: str | None = None) -> LoadProfile:
    """Profile the rows that match `where`, from a deterministic sample if there are many."""
    row_count = count_evaluated_rows(subject, where)
    if not (row_count and subject.columns):
        return LoadProfile(subject.day, row_count)
    sample_rate = min(MAX_SAMPLE_ROWS, MAX_SAMPLE_CELLS // len(subject.columns)) / row_count
    max_hash = int(min(sample_rate, 1) * HASH_RANGE) - 1
    source = sample_source = build_from_clause(subject, where)
    if sample_rate < 1:
        sampled = f"SELECT * FROM {source} QUALIFY hash(row_number() OVER ()) <= {max_hash}"
        sample_source = f"({sampled}) AS {quote_identifier(subject.name)}"
    hash_sql = _build_hash_sql(subject)
    values = ", ".join(_build_value_sql(subject, name) for name in subject.columns)
    sample = subject.session.fetch_arrow(f"SELECT {hash_sql}, {values} FROM {sample_source}")
    logger.debug("Profiling %d of %d rows of %s", len(sample), row_count, subject.name)
    hashes, undated = (_to_hashes(column) for column in sample.columns[:2])
    if sample_rate < 1:
        # Sampling by row hash selects all or none of a row's copies, in every load.
        groups = subject.session.fetch_arrow(f"""
            SELECT whole, undated, count(*)
            FROM (SELECT {hash_sql} FROM {source}) AS hashes(whole, undated)
            WHERE least(whole, undated) <= {max_hash}
            GROUP BY ALL ORDER BY whole LIMIT {MAX_HASH_SAMPLE_ROWS}""")
        distinct, undated, counts = map(_to_hashes, groups.columns)
        mask = distinct <= max_hash
        duplicates = _profile_duplicates(distinct[mask], counts[mask], undated[undated <= max_hash])
    else:
        duplicates = _profile_duplicates(*np.unique(hashes, return_counts=True), undated)
        duplicates = replace(duplicates, distant_count=_count_distant_duplicates(hashes))
    columns = _profile_columns(subject, sample.columns[2:], hashes, row_count / len(sample))
    return LoadProfile(subject.day, row_count, len(sample), duplicates, columns)


def _is_typed(subject: Subject, name: str) -> bool:
    is_supported = is_numeric_type(subject.type(name)) or is_temporal_type(subject.type(name))
    return is_supported and name not in subject.unconverted


def _build_value_sql(subject: Subject, name: str) -> str:
    """Return SQL for a column as text or as a double. A timestamp becomes wall-clock seconds."""
    value = subject.get_raw_value(name)
    if not _is_typed(subject, name):
        return f"left(CAST({value} AS VARCHAR), {MAX_TEXT_LENGTH})"
    if is_temporal_type(subject.type(name)):
        return f"epoch(CAST({value} AS TIMESTAMP))"
    return f"CAST({value} AS DOUBLE)"


def _build_hash_sql(subject: Subject) -> str:
    """Return two SQL expressions: a row's hash with and without its temporal columns."""
    temporal: list[str] = []
    others: list[str] = []
    for name in sorted(subject.columns, key=normalize_name):
        group = temporal if is_temporal_type(subject.type(name)) else others
        group.append(subject.get_raw_value(name))
    undated = f"hash({', '.join(others or temporal)})"
    return f"hash({', '.join([undated, *temporal])}), {undated}"


def _to_hashes(column: pa.ChunkedArray) -> Hashes:
    return arrays.to_numpy(column.combine_chunks(), np.uint64)


def _profile_duplicates(hashes: Hashes, counts: NDArray[Any], undated: Hashes) -> DuplicateProfile:
    """Summarize the distinct, sorted `hashes`, each of which occurs `counts` times."""
    counts = counts.astype(np.float64)
    return DuplicateProfile(
        distinct_count=len(hashes),
        repeated_count=int((counts > 1).sum()),
        uneven_count=int((counts % 2).sum()),
        pair_count=int(np.equal(counts, 2).sum()),
        row_count=int(counts.sum()),
        cluster_size=round(float(counts @ counts / max(counts.sum(), 1)), 3) or 1,
        sketch=encode_sketch(hashes),
        undated_sketch=encode_sketch(np.unique(undated)),
    )


def _count_distant_duplicates(hashes: Hashes) -> int:
    """Count the rows with a distant copy. Legitimately identical rows tend to be adjacent."""
    first = np.unique(hashes, return_index=True)[1]
    last = len(hashes) - 1 - np.unique(hashes[::-1], return_index=True)[1]
    return int((last - first > len(hashes) * MIN_DISTANT_SHARE).sum())


def _profile_columns(
    subject: Subject, columns: list[pa.ChunkedArray], hashes: Hashes, scale: float
) -> dict[str, ColumnProfile]:
    profiles = dict.fromkeys(subject.columns, ColumnProfile())
    sort_keys: dict[str, NDArray[np.float64]] = {}
    # Distinct rows in hash order, which is effectively random.
    row_indices = np.unique(hashes, return_index=True)[1][:MAX_ASSOCIATION_ROWS]
    for name, chunks in zip(subject.columns, columns, strict=True):
        column = chunks.combine_chunks()
        if not (filled := arrays.get_validity_mask(column)).any():
            continue
        profiler = column_profiling.Profiler(subject.day, not subject.can_show_values(name), scale)
        if not _is_typed(subject, name):
            profiles[name], keys = profiler.profile_text(column)
        else:
            keys = np.where(filled, arrays.to_numpy(column, np.float64), np.nan)
            is_temporal = is_temporal_type(subject.type(name))
            profile_values = profiler.profile_times if is_temporal else profiler.profile_numbers
            profiles[name] = profile_values(keys[filled])
        if len(sort_keys) < MAX_ASSOCIATION_COLUMNS:
            sort_keys[name] = keys[row_indices]
    for name, association in column_profiling.find_associations(sort_keys).items():
        profiles[name] = replace(profiles[name], association=association)
    return profiles
