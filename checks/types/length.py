"""A check on how long a column's values are."""

from typing import Self

from pydantic import Field, model_validator

from nightgate.checks.base import RowCheck
from nightgate.checks.subject import Subject
from nightgate.checks.types.rows import Bounded


class Length(Bounded, RowCheck):
    """Every value has a number of characters within the bounds. Counts rows."""

    type = "length"
    column: str = Field(description="A column of any type, taken as text.")

    @model_validator(mode="after")
    def _validate_lengths(self) -> Self:
        if not all(b.isascii() and b.isdecimal() for b in (self.min, self.max) if b is not None):
            raise ValueError("`min` and `max` are counts of characters")
        return self

    def failing(self, load: Subject) -> str:
        length = f"length(CAST({load.get_raw_value(self.column)} AS VARCHAR))"
        return f"{length} NOT BETWEEN {self.min or 0} AND {self.max or length}"

    def get_default_name(self) -> str:
        return f"{self.column} length {self.format_bounds()}"

    def describe_violation(self) -> str:
        return f"whose length is not {self.format_bounds()}"
