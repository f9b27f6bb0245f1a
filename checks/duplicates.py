"""Duplicate key detection."""

from dataclasses import dataclass

from nightgate.checks.measures import (
    LARGE_LOAD_ROWS,
    MAX_SPARSE_ROWS,
    Counted,
    Measure,
    build_row_expression,
    count_evaluated_rows,
    format_example,
    restrict_condition,
)
from nightgate.checks.subject import Subject
from nightgate.core.formatting import MAX_EXAMPLES


@dataclass(frozen=True)
class Repeats(Measure[Counted]):
    """The distinct values of `columns` that occur in more than one row. Blanks are skipped."""

    columns: tuple[str, ...]
    where: str | None = None

    def take(self, subject: Subject) -> Counted:
        [(key_count, row_count, keys)] = subject.session.fetch_rows(f"""
            SELECT count(*), coalesce(sum(copies), 0), min(value, {MAX_EXAMPLES + 1})
            FROM ({self._build_duplicates_query(*self._find_candidates(subject))})""")
        keys = keys if keys and subject.can_show_values(*self.columns) else []
        total = count_evaluated_rows(subject, self.where)
        return Counted(key_count, total, list(map(format_example, keys)), rows=row_count)

    def build_failure_condition(self, subject: Subject) -> str:
        keys = f"SELECT value FROM ({self._build_duplicates_query(subject)})"
        return f"({self._build_filter(subject)} AND {self._build_key(subject)} IN ({keys}))"

    def _find_candidates(self, subject: Subject) -> tuple[Subject, str]:
        """Return a subject and a condition that select at least the rows with a duplicate hash.

        Sorting hashes takes far less time and memory than grouping all the values.
        """
        if subject.rows < LARGE_LOAD_ROWS:
            return subject, "true"
        from nightgate.checks.hashes import find_duplicate_hashes

        key_hash = f"hash({self._build_key(subject)})"
        select = f"CASE WHEN {self._build_filter(subject)} THEN {key_hash} END"
        table = subject.session.fetch_arrow(f"SELECT {select} FROM {subject.table}")
        duplicates = find_duplicate_hashes(table[0])
        if duplicates is None:
            return subject, "true"
        if not len(duplicates.row_indices):
            return subject, "false"
        # A `where` may contain a join, whose row order is undefined.
        if len(duplicates.row_indices) <= MAX_SPARSE_ROWS and not self.where:
            subject = subject.select_rows(duplicates.row_indices.tolist())
        hashes = subject.session.scan_arrow(duplicates.hashes)
        # Without coalesce DuckDB may build its hash table from the load, estimating it at one row.
        return subject, f"coalesce({key_hash} IN (FROM {hashes}), false)"

    def _build_key(self, subject: Subject) -> str:
        return build_row_expression([subject.get_raw_value(column) for column in self.columns])

    def _build_filter(self, subject: Subject) -> str:
        return restrict_condition(self.where, subject.build_non_blank_condition(*self.columns))

    def _build_duplicates_query(self, subject: Subject, candidate_filter: str = "true") -> str:
        return f"""
            SELECT {self._build_key(subject)} AS value, count(*) AS copies FROM {subject.table}
            WHERE {self._build_filter(subject)} AND {candidate_filter}
            GROUP BY 1 HAVING count(*) > 1"""
