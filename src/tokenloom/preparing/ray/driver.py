"""Hands a job's tasks to Ray. Workers write to the cache themselves, and only counts come back."""

import contextlib
import itertools
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from tokenloom.errors import TokenloomError, TokenloomWarning
from tokenloom.preparing.build import Built, build_shards
from tokenloom.preparing.job import Job
from tokenloom.preparing.progress import Progress
from tokenloom.preparing.ray.session import session
from tokenloom.preparing.ray.worker import (
    Outcome,
    SharedJob,
    Tracker,
    not_shared,
    run_step,
    run_task,
    unfinished_keys,
    version,
)
from tokenloom.preparing.spread import in_this_process
from tokenloom.preparing.tasks import Task, measure
from tokenloom.storage.urls import patience

T = TypeVar("T")
R = TypeVar("R")
_RETRIES = 5
_FEW_ITEMS = 4
_KEYS_AT_ONCE = 256
# Tasks handed over at a time, at least. Those that wait tell an autoscaler to add nodes.
_QUEUED = 1024
_IDLE_SECONDS = 30
_STOP_SECONDS = 10


class OnRay(contextlib.ExitStack):
    """Takes the place of `build_shards`. It connects when there is first something to build, until it is closed."""

    def __init__(self, address: str) -> None:
        super().__init__()
        self._address = address
        self._ray: Any = None
        self._sent: WeakKeyDictionary[Job, Job | None] = WeakKeyDictionary()

    def __call__(self, job: Job, tasks: list[Task]) -> Built:
        if not (missing := self._unfinished(job, tasks)):
            return Built(0, set(), self.spread)
        if (sent := self._for_cluster(job)) is None:
            return build_shards(job, missing)
        size, records = measure(missing)
        with (
            self._sharing(job, sent) as shared,
            contextlib.closing(Progress(job.name, size or records, bool(size))) as progress,
        ):
            return replace(_Run(self._ray, shared, progress).finish(missing), spread=self.spread)

    def spread(
        self, job: Job, function: Callable[[Job, T, Any], R], items: Sequence[T], common: Any = None
    ) -> Iterator[R]:
        """A Spread on the cluster. A few items are done here, which is quicker than reaching a worker."""
        if len(items) <= _FEW_ITEMS or (sent := self._for_cluster(job)) is None:
            yield from in_this_process(job, function, items, common)
            return
        with self._sharing(job, sent) as shared:
            ray = self._ray
            remote = ray.remote(num_cpus=1, max_retries=_RETRIES)(run_step)
            shared_ref = ray.put(shared)
            common_ref = ray.put(common)
            submitted = (remote.remote(shared_ref, function, item, common_ref) for item in items)
            ahead = max(_QUEUED, 2 * int(ray.cluster_resources().get("CPU", 0)))
            pending = deque(itertools.islice(submitted, ahead))
            while pending:
                result, error = ray.get(pending.popleft())
                if error:
                    raise TokenloomError(error)
                pending.extend(itertools.islice(submitted, 1))
                yield result

    def _unfinished(self, job: Job, tasks: list[Task]) -> list[Task]:
        """As `unfinished`. That takes a request for each task, so workers make them where there are many."""
        distinct: dict[str, Task] = {}
        for task in tasks:
            distinct.setdefault(task.key, task)
        keys = list(distinct)
        runs = [keys[first : first + _KEYS_AT_ONCE] for first in range(0, len(keys), _KEYS_AT_ONCE)]
        return [distinct[key] for found in self.spread(job, unfinished_keys, runs) for key in found]

    def _for_cluster(self, job: Job) -> Job | None:
        """Asks each job once, since it may check its map in a new process, or warn."""
        if job not in self._sent:
            self._sent[job] = job.for_cluster()
        return self._sent[job]

    @contextlib.contextmanager
    def _sharing(self, job: Job, sent: Job) -> Iterator[SharedJob]:
        """Connects if need be, and turns Ray's errors into messages."""
        if self._ray is None:
            self._ray = self.enter_context(session(self._address))
        with job.cache.scratch(job.key) if job.cache.is_one_folder else contextlib.nullcontext() as marker:
            try:
                yield SharedJob(sent, marker, version(), patience())
            except self._ray.exceptions.RayError as error:
                raise TokenloomError(_explained(self._ray, error)) from None


class _Run:
    """Submits one job's tasks, and follows them until all are done or one fails."""

    def __init__(self, ray: Any, shared: SharedJob, progress: Progress) -> None:
        self._ray = ray
        self._shared = shared
        self._progress = progress
        self._tracker = ray.remote(num_cpus=0, max_restarts=-1)(Tracker).remote()
        self._running: dict[Any, Task] = {}
        self._shown: dict[str, int] = {}
        """How much of each running task the progress has."""
        self._hosts: set[str] = set()
        """The hosts that have been seen to share the cache."""

    def finish(self, tasks: list[Task]) -> Built:
        ray = self._ray
        built = 0
        engines = set[str]()
        function = ray.remote(num_cpus=1, max_retries=_RETRIES)(run_task)
        shared = ray.put(self._shared)
        waiting = deque(sorted(tasks, key=lambda task: -task.size))  # the longest first, so that none is left alone
        asked = self._tracker.take.remote()
        began = time.monotonic()
        try:
            while waiting or self._running:
                cores = int(ray.cluster_resources().get("CPU", 0))
                if not cores and time.monotonic() - began > _IDLE_SECONDS:
                    warnings.warn("Waiting for Ray to get a node with CPUs.", TokenloomWarning, stacklevel=2)
                # 1. Fill Ray's queue.
                while waiting and len(self._running) < max(_QUEUED, 4 * cores):
                    task = waiting.popleft()
                    self._running[function.remote(shared, task, self._tracker)] = task
                    self._shown[task.key] = 0
                # 2. Collect the tasks that end within a moment.
                for ready in ray.wait(list(self._running), num_returns=len(self._running), timeout=0.25)[0]:
                    outcome = self._settle(self._running.pop(ready), ray.get(ready))
                    built += outcome.built
                    engines |= outcome.engines
                # 3. Show the progress of the others, if the tracker has answered.
                if ray.wait([asked], timeout=0)[0]:
                    with contextlib.suppress(ray.exceptions.RayError):  # it only feeds the progress
                        for key, done in ray.get(asked).items():
                            self._show(key, done)
                    asked = self._tracker.take.remote()
        finally:
            self._stop()
        return Built(built, engines)

    def _settle(self, task: Task, outcome: Outcome) -> Outcome:
        """Raises a task's error, checks once for each host that its shards are visible here, and ends its progress."""
        if outcome.error is not None:
            raise TokenloomError(outcome.error)
        cache = self._shared.job.cache
        if self._shared.marker is None and outcome.host not in self._hosts and not task.is_done(cache):
            raise not_shared(cache, outcome.host)
        self._hosts.add(outcome.host)
        self._show(task.key, sum(measure([task])))
        del self._shown[task.key]
        return outcome

    def _show(self, key: str, done: int) -> None:
        if done > self._shown.get(key, done):  # a task that is tried again starts from nothing
            self._progress.advance(done - self._shown[key])
            self._shown[key] = done

    def _stop(self) -> None:
        """Asks the tasks that are left to end, and gives them a moment to remove their unfinished shards.

        Any that begin later find the tracker gone, and end at once.
        Not by ray.cancel: Ray aborts this process if a task finishes just as it is cancelled.
        """
        with contextlib.suppress(self._ray.exceptions.RayError):
            if self._running:
                self._tracker.stop.remote()
                if self._ray.cluster_resources().get("CPU"):
                    self._ray.wait(list(self._running), num_returns=len(self._running), timeout=_STOP_SECONDS)
            self._ray.kill(self._tracker)


def _explained(ray: Any, error: Exception) -> str:
    kinds = ray.exceptions
    if isinstance(error, kinds.WorkerCrashedError | kinds.OutOfMemoryError | kinds.NodeDiedError):
        return (
            "A Ray worker was killed each time that it tried a task, perhaps for lack of memory. "
            "Run again, with fewer CPUs on each node if it recurs. Finished shards are kept."
        )
    cause = (str(error).strip().splitlines() or [type(error).__name__])[-1].rstrip(".")
    return (
        f"A task failed on Ray ({cause}). Check that every node has the same tokenloom, with the extras that the "
        "recipe needs. Finished shards are kept."
    )
