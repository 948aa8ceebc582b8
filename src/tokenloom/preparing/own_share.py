"""Lets the process that hands out chunks encode a share of them, beside its worker processes."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


class OwnShare:
    """A thread that takes every chunk until a worker has started, and then as many as keep it level with them."""

    def __init__(self, starts: list[Future[None]]) -> None:
        """`starts` has one future for each worker process, which ends once that can encode."""
        self._starts = starts
        self._thread = ThreadPoolExecutor(1, "tokenloom-encode")
        self._here: set[Future[Any]] = set()
        self._there: set[Future[Any]] = set()

    def is_next(self) -> bool:
        """Whether this process has fewer chunks waiting than each worker that has started."""
        started = sum(start.done() for start in self._starts)
        return not started or len(self._here) * started < len(self._there)

    def submit(self, work: Callable[[], T]) -> Future[T]:
        future = self._thread.submit(work)
        _hold_until_done(self._here, future)
        return future

    def sent(self, future: Future[Any]) -> None:
        """Notes a chunk that went to the workers."""
        _hold_until_done(self._there, future)

    def close(self) -> None:
        self._thread.shutdown()


def _hold_until_done(waiting: set[Future[Any]], future: Future[Any]) -> None:
    waiting.add(future)
    future.add_done_callback(waiting.discard)
