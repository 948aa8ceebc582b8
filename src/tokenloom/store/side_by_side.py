"""Reads of many shards, several at a time."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def side_by_side(function: Callable[[T], R], items: Iterable[T], threads: int) -> Iterator[R]:
    """As `map`, on this many threads. It works at most twice that many items ahead of its reader."""
    items = iter(items)
    if threads <= 1:
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(threads, "tokenloom-read")
    try:
        pending = deque(pool.submit(function, item) for item in itertools.islice(items, 2 * threads))
        while pending:
            result = pending.popleft().result()
            pending.extend(pool.submit(function, item) for item in itertools.islice(items, 1))
            yield result
    finally:
        pool.shutdown(cancel_futures=True)
