"""Runs read tasks on a thread pool, in order and in bounded memory."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterator
from functools import partial
from itertools import chain, islice
from typing import NoReturn

MAX_THREADS = 8


def run_in_order[T](tasks: Iterator[Callable[[], T]]) -> Generator[T]:
    """Yield the result of each task. If several fail, raise the error of the earliest."""
    first_tasks = list(islice(tasks := _defer_iterator_error(tasks), 2))
    if len(first_tasks) <= 1:
        yield from (task() for task in first_tasks)
        return
    from concurrent.futures import ThreadPoolExecutor

    thread_count = min(MAX_THREADS, os.process_cpu_count() or 1)
    pool = ThreadPoolExecutor(thread_count)
    try:
        futures = map(pool.submit, chain(first_tasks, tasks))
        pending = deque(islice(futures, 2 * thread_count))
        while pending:
            yield pending.popleft().result()
            pending.extend(islice(futures, 1))
    finally:
        pool.shutdown(cancel_futures=True)


def _defer_iterator_error[T](tasks: Iterator[Callable[[], T]]) -> Iterator[Callable[[], T]]:
    """Turn an error of the iterator into a last task, so that earlier tasks fail first."""
    try:
        yield from tasks
    except Exception as error:
        yield partial(_raise_error, error)


def _raise_error(error: Exception) -> NoReturn:
    raise error
