"""Counting the rows that match conditions, with shared and prefiltered scans."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, Self

from nightgate.checks.measures import (
    LARGE_LOAD_ROWS,
    MAX_SPARSE_ROWS,
    Aggregate,
    Counted,
    Measure,
    build_row_expression,
    count_evaluated_rows,
    format_example,
    restrict_condition,
)
from nightgate.checks.subject import Subject
from nightgate.core.formatting import MAX_EXAMPLES
from nightgate.core.schema import FILE_INDEX_COLUMN, ROW_NUMBER_COLUMN
from nightgate.core.sql import quote_identifier
from nightgate.ingest.staged import Prefilter

MAX_SAMPLE_ROWS = 100
FILE_STRIDE = 1 << 40
POSITION = f"(CAST({FILE_INDEX_COLUMN} AS BIGINT) * {FILE_STRIDE} + {ROW_NUMBER_COLUMN})"
type Scans[M] = list[tuple[list[M], Subject]]


@dataclass(frozen=True)
class Rows(Measure[Counted]):
    """The rows that meet a condition, with the first values of the `show` columns."""

    condition: str
    where: str | None = None
    show: tuple[str, ...] = ()
    joins: bool = False
    """The condition has a subquery, for which DuckDB plans best in a separate query."""
    is_isolated: bool = field(default=False, kw_only=True, repr=False)
    """Whether the condition is faster in a separate query."""
    prefilter: Prefilter | None = field(default=None, kw_only=True, repr=False)
    """Selects a superset of the rows that match `condition`."""

    def build_failure_condition(self, subject: Subject) -> str:
        return restrict_condition(self.where, self.condition)

    def take(self, subject: Subject) -> Counted:
        return self.take_batch([self], subject)[0]

    def list_dependencies(self, subject: Subject) -> Sequence[Measure[Any]]:
        """Return a NaN test of the column, because Parquet statistics omit NaN."""
        prefilter = self.prefilter
        if prefilter and prefilter.bounds and subject.is_large_parquet_file(LARGE_LOAD_ROWS):
            return [Aggregate(f"bool_or(isnan({quote_identifier(prefilter.column)}))")]
        return ()

    def _can_contain_nan(self, subject: Subject) -> bool:
        """Return True if the NaN test found one, failed or did not run."""
        values = subject.dependency_values
        return any(values.get(measure, True) for measure in self.list_dependencies(subject))

    @property
    def _has_own_query(self) -> bool:
        return self.joins or self.is_isolated

    def get_query_group(self) -> Hashable:
        return self if self._has_own_query else None

    @classmethod
    def take_batch(cls, measures: Sequence[Self], subject: Subject) -> list[Counted]:
        filters = {measure.where for measure in measures}
        row_counts = {where: count_evaluated_rows(subject, where) for where in filters}
        counted = {measure: Counted(0, row_counts[measure.where]) for measure in measures}
        is_large_file = subject.is_large_parquet_file(LARGE_LOAD_ROWS)
        for batch, rows in cls._plan_scans(measures, subject):
            # `select_rows` is a join, whose row order is undefined. Without ORDER BY, DuckDB
            # evaluates a single condition over a Parquet file on one thread only.
            is_single = len(batch) == 1 and not batch[0]._has_own_query
            sort = rows is not subject or (is_single and is_large_file)
            counted |= zip(batch, cls._count_failures(batch, rows, row_counts, sort), strict=True)
        return [counted[measure] for measure in measures]

    @classmethod
    def _plan_scans(cls, measures: Sequence[Self], subject: Subject) -> Scans[Self]:
        """Return the batches of measures that can match a row, each with the rows to scan."""
        row_indices = cls._run_prefilters(measures, subject)
        unfiltered = [measure for measure in measures if measure not in row_indices]
        filtered = [measure for measure in measures if row_indices.get(measure)]
        candidates = sorted(set(chain(*row_indices.values())))
        if not 0 < len(candidates) <= MAX_SPARSE_ROWS:
            scans = [(unfiltered + filtered, subject)]
        else:
            scans = [(unfiltered, subject), (filtered, subject.select_rows(candidates))]
        return [(batch, rows) for batch, rows in scans if batch]

    @classmethod
    def _run_prefilters(cls, measures: Sequence[Self], subject: Subject) -> dict[Self, list[int]]:
        usable = (m for m in measures if not m._can_contain_nan(subject))
        prefilters = {measure: measure.prefilter for measure in usable if measure.prefilter}
        if not (prefilters and subject.staged):
            return {}
        is_file = isinstance(subject.staged.data, Path)
        if is_file and not subject.is_large_parquet_file(LARGE_LOAD_ROWS):
            return {}
        from nightgate.checks.prefilters import apply_prefilters

        # In a small load a second query costs more than it saves.
        max_matches = MAX_SPARSE_ROWS if subject.rows >= LARGE_LOAD_ROWS else 0
        matches = apply_prefilters(subject.staged, [*prefilters.values()], max_matches)
        return {measure: matches[key] for measure, key in prefilters.items() if key in matches}

    @classmethod
    def _count_failures(
        cls,
        measures: Sequence[Self],
        subject: Subject,
        row_counts: Mapping[str | None, int],
        sort: bool,
    ) -> list[Counted]:
        """Count in one scan below `MAX_SPARSE_ROWS` failures, or else with a second query."""
        samples = cls._fetch_first_failures(measures, subject, MAX_SPARSE_ROWS, sort)
        counts = [len(sample) for sample in samples]
        if sum(counts) >= MAX_SPARSE_ROWS:
            conditions = [measure.build_failure_condition(subject) for measure in measures]
            aggregates = ", ".join(f"count_if({condition})" for condition in conditions)
            query = f"SELECT {aggregates} FROM {subject.table}"
            if measures[0]._has_own_query:
                query = f"SELECT count(*) FROM {subject.table} WHERE {conditions[0]}"
            counts = list(subject.session.fetch_rows(query)[0])
        counted = []
        for measure, count, sample in zip(measures, counts, samples, strict=True):
            if len(sample) < min(count or 0, MAX_SAMPLE_ROWS):
                [sample] = cls._fetch_first_failures([measure], subject, MAX_SAMPLE_ROWS)
            sample = sample[:MAX_SAMPLE_ROWS]
            values = dict.fromkeys(format_example(cell) for _, cell in sample if cell is not None)
            positions = [position for position, _ in sample[:MAX_EXAMPLES] if position is not None]
            numbers = [_format_row_number(position, subject) for position in positions]
            examples = list(values)[: MAX_EXAMPLES + 1]
            counted.append(Counted(count or 0, row_counts[measure.where], examples, numbers))
        return counted

    @classmethod
    def _fetch_first_failures(
        cls, measures: Sequence[Self], subject: Subject, limit: int, sort: bool = False
    ) -> list[list[tuple[int | None, Any]]]:
        """Return each measure's (position, value) pairs among the first `limit` failing rows."""
        conditions = [measure.build_failure_condition(subject) for measure in measures]
        values = [
            build_row_expression([subject.get_raw_value(column) for column in measure.show])
            if measure.show and subject.can_show_values(*measure.show)
            else "NULL"
            for measure in measures
        ]
        flags = conditions if len(measures) > 1 else ["true"]
        # The row order of a join is undefined.
        is_sorted = sort or measures[0].joins
        order = f"ORDER BY {FILE_INDEX_COLUMN}, {ROW_NUMBER_COLUMN}" if is_sorted else ""
        matches = subject.session.fetch_rows(f"""
            SELECT {POSITION}, [{", ".join(flags)}], {", ".join(values)} FROM {subject.table}
            WHERE {" OR ".join(conditions)} {order} LIMIT {limit}""")
        indices = range(len(measures))
        return [[(row[0], row[2 + index]) for row in matches if row[1][index]] for index in indices]


def _format_row_number(position: int, subject: Subject) -> str:
    file_index, row = divmod(position, FILE_STRIDE)
    names = subject.file_names
    return f"{row} of {names[file_index]}" if len(names) > 1 else str(row)
