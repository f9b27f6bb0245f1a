"""A run's plan, its outcomes and its listener."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from threading import Event

from nightgate.checks.results import Report
from nightgate.core.errors import NightgateError
from nightgate.pipeline import groups
from nightgate.pipeline.context import LoadRequest, RunContext


@dataclass(frozen=True, repr=False)
class Plan:
    context: RunContext
    requests: list[LoadRequest]
    alerts_per_dataset: bool = False
    """Alert about each dataset or group as soon as it is done, not in one summary at the end."""

    @cached_property
    def batches(self) -> list[list[LoadRequest]]:
        """The requests of each flow run: one date of a dataset, or of a group."""
        return groups.batch_requests(self.context.project, self.requests)


@dataclass(frozen=True, repr=False)
class LoadOutcome:
    request: LoadRequest
    result: Report | NightgateError


@dataclass(frozen=True)
class RunListener:
    """A run's callbacks, and the event that cancels it."""

    on_problem: Callable[[str], None]
    on_load: Callable[[LoadOutcome], None] = lambda outcome: None
    stop: Event = field(default_factory=Event)
