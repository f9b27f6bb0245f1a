"""A check that numbers or dates form a sequence without gaps."""

from dataclasses import dataclass

from pydantic import Field

from nightgate.checks.base import CountingCheck
from nightgate.checks.measures import Counted, Measure, build_from_clause, count_evaluated_rows
from nightgate.checks.subject import Subject
from nightgate.core.formatting import MAX_EXAMPLES, format_count, format_list
from nightgate.core.settings import Names
from nightgate.warehouse.query_errors import ColumnTypeError


@dataclass(frozen=True)
class Gaps(Measure[Counted]):
    column: str
    step: int
    by: tuple[str, ...]
    where: str | None

    def take(self, subject: Subject) -> Counted:
        column_type = subject.type(self.column)
        if column_type not in ("integer", "date") and not column_type.startswith("decimal"):
            raise ColumnTypeError(f"Declare {self.column} as an integer or a date under `columns`.")
        value = subject.value(self.column)
        # The distance between two integers may not fit in one.
        value = f"CAST({value} AS HUGEINT)" if column_type == "integer" else value
        keys = ", ".join(map(subject.get_raw_value, self.by))
        partition = f"PARTITION BY {keys}" if keys else ""
        missing = f"greatest(ceil((later - earlier) / {self.step}) - 1, 1)"
        gaps = subject.session.fetch_rows(f"""
            SELECT count(*) OVER (), earlier, later, sum({missing}) OVER () FROM (
                SELECT {value} AS later, lag({value}) OVER ({partition} ORDER BY {value}) AS earlier
                FROM {build_from_clause(subject, self.where)})
            WHERE later - earlier NOT IN (0, {self.step}) ORDER BY 2, 3 LIMIT {MAX_EXAMPLES + 1}""")
        is_public = subject.can_show_values(self.column)
        examples = [f"{start} to {end}" for _, start, end, _ in gaps if is_public]
        gap_count, missing_row_count = (gaps[0][0], int(gaps[0][3])) if gaps else (0, 0)
        row_count = count_evaluated_rows(subject, self.where)
        return Counted(gap_count, row_count, examples, rows=missing_row_count)


class Sequence(CountingCheck):
    """In order, each distinct value of the load is one step after the last. Counts gaps."""

    type = "sequence"
    column: str = Field(description="A column of integers, decimals or dates.")
    step: int = Field(1, ge=1, description="The distance between neighbours; for dates, in days.")
    by: Names = Field((), description="Columns whose groups each have their own sequence.")

    def get_column_names(self) -> tuple[str, ...]:
        return (self.column, *self.by)

    def measure(self, load: Subject) -> Gaps:
        return Gaps(self.column, self.step, self.by, self.where)

    def get_default_name(self) -> str:
        return f"{self.column} has no gaps"

    def describe(self, counted: Counted) -> str:
        examples = f": {format_list(counted.examples)}" if counted.examples else ""
        return f"{format_count(counted.failures, 'gap')} in {self.column}{examples}"
