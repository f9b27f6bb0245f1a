"""A check that is a Python function over Arrow data."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import Annotated, Any

from pydantic import Field, ImportString, WithJsonSchema

from nightgate.checks.base import CountingCheck
from nightgate.checks.measures import Counted, Measure, build_from_clause
from nightgate.checks.subject import Subject
from nightgate.core.errors import CannotRun
from nightgate.core.schema import LOAD_DATE
from nightgate.core.settings import Names


class InvalidReturnValueError(CannotRun):
    """The function of a `python` check returned an unsupported value."""


@dataclass(frozen=True)
class FunctionCall(Measure[Counted]):
    function: Callable[..., Any]
    columns: tuple[str, ...]
    where: str | None

    def take(self, subject: Subject) -> Counted:
        import numpy as np
        import pyarrow as pa
        import pyarrow.compute as pc

        selected = ", ".join(map(subject.value, self.columns or [*subject.columns, LOAD_DATE]))
        rows = build_from_clause(subject, self.where)
        table = subject.session.fetch_arrow(f"SELECT {selected} FROM {rows}")
        returned = self.function(table)
        returned = returned.as_py() if isinstance(returned, pa.Scalar) else returned
        if isinstance(returned, bool | np.bool_):
            return Counted(int(not returned), 1)
        if isinstance(returned, Integral) and int(returned) >= 0:
            return Counted(int(returned), len(table))
        if hasattr(returned, "__len__") and len(returned) == len(table):
            mask = returned if isinstance(returned, pa.ChunkedArray) else pa.array(returned)
            if pa.types.is_boolean(mask.type) or not len(mask):
                failure_count = pc.sum(pc.invert(mask.cast(pa.bool_()))).as_py() or 0
                return Counted(failure_count, len(table))
        raise InvalidReturnValueError(
            "The function must return True or False, a count of failing rows, "
            "or one boolean per row that is true where the row is good."
        )


class Python(CountingCheck):
    """A function of a pyarrow Table returns True, a count of bad rows, or a boolean per row."""

    type = "python"
    function: Annotated[ImportString[Callable[..., Any]], WithJsonSchema({"type": "string"})] = (
        Field(description="`module:function`; the module may lie beside the project file.")
    )
    columns: Names = Field((), description="The columns that it needs; the default is all.")

    def measure(self, load: Subject) -> FunctionCall:
        return FunctionCall(self.function, self.columns, self.where)

    def get_default_name(self) -> str:
        return str(getattr(self.function, "__name__", self.function))

    def describe(self, counted: Counted) -> str:
        return f"{self.title} failed." if counted.of == 1 else super().describe(counted)
