"""Counts this machine's cores, and runs work that releases the GIL on them."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from tokenloom.errors import TokenloomError

T = TypeVar("T")
R = TypeVar("R")


def count_cores() -> int:
    """TOKENLOOM_WORKERS, or else the cores that affinity and a container's quota leave to this process."""
    if chosen := os.environ.get("TOKENLOOM_WORKERS"):
        if not chosen.isdecimal() or not int(chosen):
            raise TokenloomError(f"TOKENLOOM_WORKERS should be a whole number from 1 up (got {chosen!r}).")
        return int(chosen)
    import loky

    return int(loky.cpu_count())


def in_order(function: Callable[[T], R], items: Iterable[T], threads: int) -> Iterator[R]:
    """As `map`, on threads. Only about one result for each thread is held at a time."""
    pending: deque[Future[R]] = deque()
    pool = ThreadPoolExecutor(threads, "tokenloom-cores")
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
