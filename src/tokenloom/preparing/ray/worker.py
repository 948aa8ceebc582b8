"""What runs on Ray's workers: one task at a time, by the same builder as on one machine."""

import functools
import importlib.metadata
import os
import socket
import time
from collections.abc import Callable
from concurrent import futures
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tokenloom.cache.cache import Cache
from tokenloom.errors import TokenloomError
from tokenloom.preparing.build import build_shards
from tokenloom.preparing.inputs import Input
from tokenloom.preparing.job import Job
from tokenloom.preparing.tasks import Task, unfinished
from tokenloom.storage.disk import appears

# A task begins without the tracker's answer after this long, since the tracker may be starting on a new node.
_ANSWER_SECONDS = 1.0
_STOPPED = "The driver stopped this task."


@dataclass(frozen=True)
class SharedJob:
    """What all tasks of a job share."""

    job: Job
    """As `Job.for_cluster` gives it."""
    marker: Path | None
    """A folder that the driver has just made in the cache, for workers to look for. None on object storage."""
    version: str | None
    patience: float


@dataclass(frozen=True)
class Outcome:
    """What a worker sends back for one task."""

    host: str
    built: int = 0
    engines: frozenset[str] = frozenset()
    error: str | None = None


class Tracker:
    """An actor that holds how far running tasks have come, and whether they should go on."""

    def __init__(self) -> None:
        self._done: dict[str, int] = {}
        self._stopped = False

    def note(self, key: str, done: int) -> bool:
        """Records a task's progress, and returns whether it should stop."""
        self._done[key] = done
        return self._stopped

    def take(self) -> dict[str, int]:
        """The progress that has been noted since the last call."""
        done = self._done
        self._done = {}
        return done

    def stop(self) -> None:
        self._stopped = True


class _Reporter:
    """Tells the tracker of a task's progress, and ends the task if that is the answer."""

    def __init__(self, tracker: Any, key: str) -> None:
        self._tracker = tracker
        self._key = key
        self._done = 0
        # The driver removes the tracker when it leaves. One that dies by accident starts again, and fails one call so.
        if self._finds_it_dead() and self._finds_it_dead():
            raise TokenloomError(_STOPPED)
        self.advance(0)

    def _finds_it_dead(self) -> bool:
        from ray.exceptions import ActorDiedError

        self._send()
        # Not ray.get, which lends this task's CPU to another while it waits.
        futures.wait([self._answer], _ANSWER_SECONDS)
        return self._answer.done() and isinstance(self._answer.exception(), ActorDiedError)

    def advance(self, size: int) -> None:
        self._done += size
        if not self._answer.done():
            return
        if not self._answer.exception() and self._answer.result():  # a tracker that died with its node starts again
            raise TokenloomError(_STOPPED)
        if time.monotonic() - self._sent >= 1:
            self._send()

    def _send(self) -> None:
        self._sent = time.monotonic()
        self._answer: futures.Future[bool] = self._tracker.note.remote(self._key, self._done).future()

    def close(self) -> None:
        pass


def run_task(shared: SharedJob, task: Task, tracker: Any) -> Outcome:
    """Builds one task's shards. A TokenloomError comes back in the outcome, not as a failure of Ray's task."""
    host = socket.gethostname()
    os.environ.setdefault("RAYON_NUM_THREADS", "1")  # Ray has granted one core
    os.environ["TOKENLOOM_PATIENCE"] = str(shared.patience)
    try:
        reporter = _Reporter(tracker, task.key)
        job = _job_here(shared, host)
        task = replace(task, inputs=[_as_seen_here(item, host) for item in task.inputs])
        with job.cache.writing():
            built = build_shards(job, [task], cores=1, meter=reporter)
    except TokenloomError as error:
        return Outcome(host, error=str(error))
    return Outcome(host, built.shards, frozenset(built.engines))


def run_step(shared: SharedJob, function: Callable[[Job, Any, Any], Any], item: Any, common: Any) -> tuple[Any, str]:
    """One item of a step of assembling. Returns its result, or else the message of a TokenloomError."""
    os.environ["TOKENLOOM_PATIENCE"] = str(shared.patience)
    try:
        job = _job_here(shared, socket.gethostname())
        with job.cache.writing():
            return function(job, item, common), ""
    except TokenloomError as error:
        return None, str(error)


def unfinished_keys(job: Job, keys: list[str], _: None) -> list[str]:
    """Those of these tasks that are not done."""
    return [task.key for task in unfinished([Task(key, "", [], 0) for key in keys], job.cache)]


def _job_here(shared: SharedJob, host: str) -> Job:
    if len({shared.version, version()} - {None}) > 1:
        raise TokenloomError(
            f"The Ray worker on {host} has tokenloom {version()}, and this machine {shared.version}. "
            "Install the same version on every node."
        )
    return replace(shared.job, cache=_cache(shared, host))


@functools.cache
def version() -> str | None:
    """The version of tokenloom here, or None where it was sent as source and not installed."""
    try:
        return importlib.metadata.version("tokenloom")
    except importlib.metadata.PackageNotFoundError:
        return None


def not_shared(cache: Cache, host: str) -> TokenloomError:
    remedy = (
        "Set cache_dir to a folder that every node mounts at the same path, or to an s3:// URL"
        if cache.is_one_folder
        else "Give every node the same endpoint and credentials"
    )
    return TokenloomError(f"{cache.shared}: the Ray worker on {host} does not share this cache. {remedy}.")


def _cache(shared: SharedJob, host: str) -> Cache:
    """The job's cache as this worker reaches it."""
    cache = shared.job.cache
    if shared.marker is None:  # the working folder is this node's own
        return Cache.at(cache.shared_dir, Path.cwd(), cache.download_bytes)
    if not appears(shared.marker):
        raise not_shared(cache, host)
    return cache


def _as_seen_here(item: Input, host: str) -> Input:
    return replace(item, file=item.file and item.file.as_seen_by(f"the Ray worker on {host}"))
