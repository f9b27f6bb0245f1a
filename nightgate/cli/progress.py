"""Following a run in the terminal: its reports, a progress bar and a closing line."""

import gc
import logging
import signal
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from nightgate.checks.results import Report
from nightgate.cli import startup, terminal
from nightgate.flows.orchestration.plan import LoadOutcome, Plan, RunListener
from nightgate.flows.orchestration.running import execute_plan


def execute_with_progress(plan: Plan, as_json: bool) -> int:
    """Execute `plan`, print its reports, and return the highest exit status."""
    counts: Counter[str] = Counter()

    def print_outcome(outcome: LoadOutcome) -> None:
        request, result = outcome.request, outcome.result
        with suspend_bar(1):
            if isinstance(result, Report):
                terminal.print_report(result, as_json)
            else:
                terminal.print_error(
                    f"{request.dataset_name} {request.load_date} could not be run. {result}"
                )
        counts[result.outcome if isinstance(result, Report) else "not run"] += 1

    def print_problem(problem: str) -> None:
        with suspend_bar(0):
            terminal.print_error(problem)

    with _configure_process(), _show_progress(len(plan.requests)) as suspend_bar:
        outcomes = execute_plan(plan, RunListener(print_problem, print_outcome))
    if len(outcomes) > 1:
        summary = ", ".join(f"{count:,} {outcome}" for outcome, count in counts.most_common())
        print(f"{len(outcomes):,} loads: {summary}.", file=sys.stderr)
    return max((outcome.result.exit_status for outcome in outcomes), default=0)


@contextmanager
def _configure_process() -> Iterator[None]:
    """Handle SIGTERM as SIGINT, so that alerts are sent, and tune GC and logging."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handler, thresholds = (
        signal.signal(signal.SIGTERM, signal.default_int_handler),
        gc.get_threshold(),
    )
    # Collecting among Prefect's many objects, while importing and at exit, costs half a second.
    gc.set_threshold(startup.ALLOCATIONS_PER_COLLECTION)
    # Else Prefect prints a line for each batch of logs that a dead server did not take.
    logging.raiseExceptions, raise_exceptions = False, logging.raiseExceptions
    try:
        yield
    finally:
        logging.raiseExceptions = raise_exceptions
        gc.freeze()
        gc.set_threshold(*thresholds)
        signal.signal(signal.SIGTERM, handler)


@contextmanager
def _show_progress(total: int) -> Iterator[Callable[[int], AbstractContextManager[None]]]:
    """Yield a context manager that hides the bar for output, then advances it."""
    if not total or not sys.stderr.isatty():
        yield lambda load_count: nullcontext()
        return
    from rich.console import Console
    from rich.progress import (
        BarColumn,
        MofNCompleteColumn,
        Progress,
        TimeElapsedColumn,
        TimeRemainingColumn,
    )

    bar = Progress(
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task, lock = bar.add_task("", total=total), threading.Lock()

    @contextmanager
    def suspend_bar(load_count: int) -> Iterator[None]:
        with lock:
            bar.stop()
            yield
            bar.advance(task, load_count)
            bar.start()

    with bar:
        yield suspend_bar
