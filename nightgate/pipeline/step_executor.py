"""The steps of a load, and the interface that executes them."""

import logging
from collections.abc import Callable
from typing import NamedTuple, Protocol

logger = logging.getLogger(__name__)


class Step(NamedTuple):
    """The execution policy of one step. `name` is its Prefect task name."""

    name: str
    retries: int = 0
    is_remote: bool = False
    """Run on a Dask worker if the project sets `dask`."""
    is_memory_intensive: bool = False


# Retries are safe only for steps that write to nothing but the temporary directory.
EXTRACT = Step("extract", retries=1)
STAGE = Step("write staging", retries=1, is_remote=True, is_memory_intensive=True)
EVALUATE = Step("run suite", is_remote=True, is_memory_intensive=True)
EVALUATE_MODELS = Step("judge models", is_remote=True)
PUBLISH = Step("publish")
QUARANTINE = Step("quarantine")
RECORD_MISSING = Step("record missing")
FINALIZE = Step("alert")


class StepExecutor(Protocol):
    """Calls `function` under the policy of `step`, and returns its result."""

    def __call__[**P, T](
        self, step: Step, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...


def execute_locally[**P, T](
    step: Step, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
) -> T:
    """Call `function` once in this thread, without Prefect."""
    logger.debug("Executing step %r", step.name)
    return function(*args, **kwargs)
