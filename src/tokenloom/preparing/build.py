"""The shard builder. It runs in this process or on a Ray worker, and shares tasks with other processes by locks."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from tokenloom.errors import TokenloomError
from tokenloom.preparing.job import Job
from tokenloom.preparing.pipeline import BuildContext, Meter, Piece, Pipeline, Stopped
from tokenloom.preparing.progress import Progress
from tokenloom.preparing.spread import Spread, in_this_process
from tokenloom.preparing.tasks import Task, measure, unfinished
from tokenloom.store.shard import Shard, ShardWriter

_RECORD_BYTES = 1024
"""A guess at the size of a record in memory."""


@dataclass(frozen=True)
class Built:
    """What one run of the builder did."""

    shards: int
    """The number that it wrote."""
    engines: set[str]
    spread: Spread = in_this_process
    """Where the store is to be assembled."""


def build_shards(
    job: Job,
    tasks: list[Task],
    cores: int | None = None,
    meter: Meter | None = None,
    meanwhile: Callable[[], None] | None = None,
) -> Built:
    """Builds the shards that the tasks lack. Returns once every task is done, by this process or by another.

    If any are lacking, `meanwhile` is called while the tokenizer's engine is being built on another thread.
    """
    missing = unfinished(tasks, job.cache)
    if not missing:
        return Built(0, set())
    size, records = measure(missing)
    with contextlib.closing(meter or Progress(job.name, size or records, in_bytes=bool(size))) as meter:
        context = BuildContext(size=size + _RECORD_BYTES * records, cores=cores, meter=meter)
        with contextlib.closing(job.pipeline(missing, context)) as pipeline:
            if meanwhile:  # before the tasks start, since their parsing would keep the GIL from it
                meanwhile()
            return Builder(job, pipeline, context).run(missing)


class Builder:
    """Runs tasks on a few threads. Each takes a task's lock, cuts its pieces into shards and publishes them."""

    def __init__(self, job: Job, pipeline: Pipeline[Any], context: BuildContext) -> None:
        self._job = job
        self._pipeline = pipeline
        self._context = context
        self._built = 0

    def run(self, tasks: list[Task]) -> Built:
        with ThreadPoolExecutor(self._pipeline.threads, "tokenloom-task") as pool:
            try:
                # First the tasks that no other process has taken, then a wait for each of the rest.
                for wait in (False, True):
                    futures = [pool.submit(self._attempt, task, wait) for task in tasks]
                    tasks = [task for task, future in zip(tasks, futures, strict=True) if not future.result()]
            finally:
                self._context.stop.set()
        return Built(self._built, self._pipeline.engines)

    def _attempt(self, task: Task, wait: bool) -> bool:
        """Builds the task if its lock is free, or with `wait` once it is. Returns whether the task is done."""
        stop = self._context.stop
        try:
            while not stop.is_set():
                with self._job.cache.lock(task.key, wait=False) as held:
                    if held:
                        self._build(task)
                        task.release_inputs()
                if held or not wait:
                    return held
                stop.wait(0.1)
        except Stopped:
            pass
        except BaseException as error:
            stop.set()
            if isinstance(error, TokenloomError):  # half a record is no fault of a file that is being written
                self._job.check_unchanged(task)
            raise
        return False

    def _build(self, task: Task) -> None:
        """Writes the task's shards, from the first one that the cache lacks."""
        cache = self._job.cache
        finished = task.finished_shards(cache)
        if finished and finished[-1].info.last:
            self._context.meter.advance(task.size)
            return
        with contextlib.closing(self._pipeline.pieces(task, finished)) as pieces:
            cutter = _ShardCutter(pieces, finished, self._context)
            for number in itertools.count(len(finished)):
                with cache.scratch(task.key) as folder, contextlib.ExitStack() as stack:
                    writer = ShardWriter(folder)
                    stack.callback(writer.abandon)
                    self._pipeline.write(task, cutter.take(self._pipeline.shard_size), writer)
                    writer.finish(cutter.chunks, cutter.lines, last=cutter.at_end)
                    self._job.check_unchanged(task)
                    cache.shard(task.shard_name(number)).publish(folder)
                self._built += 1
                # After a repair, the shards beyond the one that was withdrawn are still there.
                if cutter.at_end or (cache.shard(task.shard_name(number + 1)).is_published() and task.is_done(cache)):
                    return


class _ShardCutter:
    """Deals a task's pieces out to shards. It reads one piece ahead, since a shard says whether it is the last."""

    def __init__(self, pieces: Iterator[Piece[Any]], finished: list[Shard], context: BuildContext) -> None:
        self.chunks = finished[-1].info.blocks if finished else 0
        self.lines = finished[-1].info.lines if finished else 0
        self._pieces = pieces
        self._context = context
        self._upcoming = next(pieces, None)

    @property
    def at_end(self) -> bool:
        return self._upcoming is None

    def take(self, shard_size: int) -> Iterator[Any]:
        """The contents of the next shard's pieces."""
        size = 0
        while self._upcoming is not None and size < shard_size:
            self._context.check_stop()
            yield self._upcoming.content
            self._context.meter.advance(self._upcoming.progress)
            size += self._upcoming.size
            self.chunks += self._upcoming.chunks
            self.lines += self._upcoming.lines
            self._upcoming = next(self._pieces, None)
