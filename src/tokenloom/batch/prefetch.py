"""Builds the next batches on a thread while the training loop is busy."""

import os
import time
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor

from tokenloom.batch.background import Queue
from tokenloom.batch.batch import Batch
from tokenloom.forks import fork_safe_rlock

AHEAD = 2
# Handing a batch from one thread to another costs about as much as filling one, so a loop that comes straight back
# is served directly.
AWAY_SECONDS = 0.001


class Prefetcher:
    """Calls `make` ahead for the steps that `following` predicts. It never changes which batch a step is."""

    def __init__(
        self,
        make: Callable[[int], Batch],
        following: Callable[[int], int | None],
        remote: bool = False,
        always: bool = False,
    ) -> None:
        """With `remote`, `make` may be waiting for a server when the process wants to exit.

        With `always`, only the thread calls it, so that a user's code in it never depends on the loop's timing.
        """
        self._always = always
        self._make = make
        self._following = following
        self._remote = remote
        self._pool: Executor | None = None
        self._ready: dict[int, Future[Batch]] = {}
        self._returned_at = time.perf_counter()
        self._pid = os.getpid()
        self._build_lock = fork_safe_rlock()

    def get(self, step: int) -> Batch:
        was_busy = self._always or time.perf_counter() - self._returned_at > AWAY_SECONDS
        if self._pool is not None:
            self._reset_if_forked()
        if self._always and step not in self._ready:
            self._ready[step] = self._submit(step)
        batch = self._ready.pop(step).result() if step in self._ready else self._make(step)
        if was_busy:
            ready = self._ready
            self._ready = {}
            while len(self._ready) < AHEAD and (after := self._following(step)) is not None:
                step = after
                self._ready[step] = ready.get(step) or self._submit(step)
        self._returned_at = time.perf_counter()
        return batch

    def _submit(self, step: int) -> Future[Batch]:
        if self._pool is None:
            self._pool = Queue(1) if self._remote else ThreadPoolExecutor(1, "tokenloom-prefetch")
            self._pid = os.getpid()
        return self._pool.submit(self._make_ahead, step)

    def _make_ahead(self, step: int) -> Batch:
        """Builds a batch on the thread. A fork waits for it, unless that could mean waiting for a server."""
        if self._remote:
            return self._make(step)
        with self._build_lock:
            return self._make(step)

    def _reset_if_forked(self) -> None:
        """Drops the parent's pool and futures in the child of a fork, where no thread would finish them."""
        if self._pid != os.getpid():
            self._pid = os.getpid()
            self._pool = None
            self._ready = {}

    def close(self) -> None:
        self._reset_if_forked()
        if self._pool is not None:
            # Not through `cancel_futures`, which fails when a loop is left open until the interpreter ends.
            for future in self._ready.values():
                future.cancel()
            self._pool.shutdown(wait=False)
        self._pool = None
        self._ready = {}
