"""An executor on daemon threads, for network jobs that must block neither an exit nor the child of a fork."""

import atexit
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any, TypeVar

from tokenloom.errors import TokenloomError

T = TypeVar("T")
# At exit, jobs that are under way get this long to end.
_GRACE_SECONDS = 1.0


class Queue(Executor):
    """Runs jobs on daemon threads, which end when there are none. A job that fails empties the queue."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self.reset()
        _queues.add(self)

    def reset(self) -> None:
        """Forgets all jobs and threads, as the child of a fork must."""
        self._jobs: deque[Callable[[], None]] = deque()
        self._lock = threading.Lock()
        self._running = 0

    def add(self, jobs: list[Callable[[], None]], urgent: bool = False) -> None:
        """Queues jobs, at the front if `urgent`, and starts threads for them up to the limit."""
        with self._lock:
            if urgent:
                self._jobs.extendleft(reversed(jobs))
            else:
                self._jobs.extend(jobs)
            for _ in range(min(len(self._jobs), self._threads - self._running)):
                threading.Thread(target=self._work, name="tokenloom-ahead", daemon=True).start()
                self._running += 1

    def submit(self, function: Callable[..., T], /, *arguments: Any, **keys: Any) -> Future[T]:
        future = Future[T]()

        def job() -> None:
            if not future.set_running_or_notify_cancel():
                return
            try:
                future.set_result(function(*arguments, **keys))
            except BaseException as error:
                future.set_exception(error)

        self.add([job])
        return future

    def clear(self) -> None:
        self._jobs.clear()

    def stop(self) -> None:
        """Drops the waiting jobs and starts no more threads."""
        self._threads = 0
        self.clear()

    @property
    def is_busy(self) -> bool:
        return self._running > 0

    def shutdown(self, wait: bool = False, *, cancel_futures: bool = True) -> None:
        """Never waits, and the futures of jobs that have not begun stay pending."""
        self.clear()

    def _work(self) -> None:
        try:
            while True:
                with self._lock:
                    try:
                        job = self._jobs.popleft()
                    except IndexError:
                        self._running -= 1
                        return
                try:
                    job()
                except TokenloomError:
                    self.clear()
        except BaseException:
            with self._lock:
                self._running -= 1
            raise


_queues: weakref.WeakSet[Queue] = weakref.WeakSet()


@atexit.register
def _stop_all() -> None:
    queues = list(_queues)
    for queue in queues:
        queue.stop()
    deadline = time.monotonic() + _GRACE_SECONDS
    while any(queue.is_busy for queue in queues) and time.monotonic() < deadline:
        time.sleep(0.005)


def _reset_after_fork() -> None:
    for queue in _queues:
        queue.reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)
