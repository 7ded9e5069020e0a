"""Spread work over the cores, in processes that inherit its inputs."""

from __future__ import annotations

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

# In a worker process, this holds the one function that it runs.
_work: list[Callable[[int], Any]] = []


def _start(work: Callable[[int], Any]) -> None:
    # The parent reports an interrupt, so a worker need only end.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    _work.append(work)


def _run(number: int) -> Any:
    return _work[0](number)


@contextmanager
def forked_map(work: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Iterator[Result]]:
    """Start on all items at once, and yield their results in order. Only those are pickled."""
    workers = max(min(len(items), len(os.sched_getaffinity(0))), 1)
    context = multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(workers, context, _start, (lambda number: work(items[number]),))
    try:
        yield pool.map(_run, range(len(items)))
    finally:
        pool.shutdown(cancel_futures=True)
