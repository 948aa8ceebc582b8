"""Makes batches ahead on a thread, for a loop that is away long enough to gain by it."""

import os
import time
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor

from tokenloom.batch.background import Queue
from tokenloom.batch.batch import Batch
from tokenloom.batch.forks import fork_safe_lock

AHEAD = 2
# Handing a batch from one thread to another costs about as much as filling one, so a loop that comes straight back
# is served directly.
AWAY_SECONDS = 0.001


class Prefetcher:
    """Holds only copies of what `make` gives for a step, so it can never change which batch a step is."""

    def __init__(
        self, make: Callable[[int], Batch], following: Callable[[int], int | None], remote: bool = False
    ) -> None:
        """With `remote`, `make` may be waiting for a server when the process wants to exit."""
        self._make, self._following, self._remote = make, following, remote
        self._pool: Executor | None = None
        self._ready: dict[int, Future[Batch]] = {}
        self._left = time.perf_counter()
        self._process, self._making = os.getpid(), fork_safe_lock()

    def get(self, step: int) -> Batch:
        away = time.perf_counter() - self._left > AWAY_SECONDS
        if self._pool is not None:
            self._forget_parent()
        batch = self._ready.pop(step).result() if step in self._ready else self._make(step)
        if away:
            self._pool = self._pool or (Queue(1) if self._remote else ThreadPoolExecutor(1, "tokenloom-prefetch"))
            self._process = os.getpid()
            ready, self._ready = self._ready, {}
            while len(self._ready) < AHEAD and (after := self._following(step)) is not None:
                step = after
                self._ready[step] = ready.get(step) or self._pool.submit(self._make_ahead, step)
        self._left = time.perf_counter()
        return batch

    def _make_ahead(self, step: int) -> Batch:
        """A fork waits for the batch, unless that could mean waiting for a server."""
        if self._remote:
            return self._make(step)
        with self._making:
            return self._make(step)

    def _forget_parent(self) -> None:
        """The child of a fork has no thread that would finish what its parent had asked for."""
        if self._process != os.getpid():
            self._process, self._pool, self._ready = os.getpid(), None, {}

    def close(self) -> None:
        self._forget_parent()
        if self._pool is not None:
            # Not through `cancel_futures`, which fails when a loop is left open until the interpreter ends.
            for future in self._ready.values():
                future.cancel()
            self._pool.shutdown(wait=False)
        self._pool, self._ready = None, {}
