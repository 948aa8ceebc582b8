"""Builds the shards that a job lacks. A few threads each read one task, hand its blocks to the workers and write the
results in order, so that reading, tokenizing and writing overlap."""

import contextlib
import itertools
import threading
from collections import Counter, deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from tokenloom import read
from tokenloom.errors import TokenloomError
from tokenloom.kinds.encoder import id_type
from tokenloom.kinds.table import KINDS
from tokenloom.kinds.token_losses import question
from tokenloom.preparing.assemble import keep_tokenizer
from tokenloom.preparing.job import Job
from tokenloom.preparing.progress import Progress
from tokenloom.preparing.tasks import Task, unfinished
from tokenloom.preparing.work import Result, Work
from tokenloom.preparing.workers import Workers
from tokenloom.read.block import BLOCK_BYTES
from tokenloom.store.shard import Encoded, ShardWriter
from tokenloom.tokenizer import load

# This much may be read and parsed while the tokenizer's engine is built. A record's objects add to its bytes.
_EARLY_BYTES, _RECORD_BYTES = 96 << 20, 256
_SPARE_BLOCKS = 3
# Bad records are few, and leaving them out is a remedy, up to one in this many.
_FEW_IN = 10
_TELLING = 100  # records


@dataclass(frozen=True)
class _Done:
    """What is kept of a block once the workers have it."""

    input: int
    size: int
    progress: int
    lines: int
    opening: bool
    """Whether it starts its file."""

    @property
    def parsed_size(self) -> int:
        return self.size + _RECORD_BYTES * self.lines


class _Stopped(Exception):
    """Another task failed, or the user interrupted."""


@dataclass(frozen=True)
class Built:
    shards: int
    """Those that this run wrote."""
    engines: set[str]


class Meter(Protocol):
    def advance(self, size: int) -> None: ...

    def close(self) -> None: ...


def measure(tasks: list[Task]) -> tuple[int, int]:
    """The bytes in their files, and their records in memory."""
    in_memory = [item for task in tasks for item in task.inputs if not (item.file or item.cut)]
    return sum(task.size for task in tasks), sum(read.count_records(item.records) for item in in_memory)


class Builder:
    def __init__(
        self, job: Job, work: Work | None = None, cores: int | None = None, meter: Meter | None = None
    ) -> None:
        """With `work`, it looks at no inputs but those of its tasks."""
        self._job, self._cores, self._meter, self._stop = job, cores, meter, threading.Event()
        self._work = work or job.work
        self._engines: set[str] = set()
        self._built = 0

    def run(self, tasks: list[Task]) -> Built:
        """Returns once every task is done, by this process or by another."""
        if not (missing := unfinished(tasks, self._job.cache)):
            return Built(0, set())
        size, records = measure(missing)
        with (
            contextlib.closing(Workers(self._work, size + 1024 * records, self._cores)) as self._workers,
            contextlib.closing(self._meter or Progress(self._job.name, size or records, bool(size))) as self._progress,
        ):
            drivers = min(len(missing), max(2, self._workers.count // 2))
            self._ahead = max(3, (self._workers.count + 2) // drivers)
            self._early = _EARLY_BYTES // drivers
            with ThreadPoolExecutor(drivers, "tokenloom-task") as pool, ThreadPoolExecutor(1) as aside:
                # Building the engine leaves a core idle now. `assemble` meets any failure of this again.
                aside.submit(keep_tokenizer, self._job.definition, self._job.cache)
                try:
                    # First the tasks that no other process has taken, then a wait for each of the rest.
                    for wait in (False, True):
                        futures = [pool.submit(self._attempt, task, wait) for task in missing]
                        missing = [task for task, future in zip(missing, futures, strict=True) if not future.result()]
                finally:
                    self._stop.set()
        return Built(self._built, self._engines)

    def _attempt(self, task: Task, wait: bool) -> bool:
        try:
            while not self._stop.is_set():
                with self._job.cache.lock(task.key, wait=False) as held:
                    if held:
                        self._build(task)
                        _release(task)
                if held or not wait:
                    return held
                self._stop.wait(0.1)
        except _Stopped:
            pass
        except BaseException as error:
            self._stop.set()
            if isinstance(error, TokenloomError):  # half a record is no fault of a file that is being written
                _check_unchanged(task)
            raise
        return False

    def _build(self, task: Task) -> None:
        cache = self._job.cache
        finished = task.finished_shards(cache)
        if finished and finished[-1].info.last:
            self._progress.advance(task.size)
            return
        blocks, lines = (finished[-1].info.blocks, finished[-1].info.lines) if finished else (0, 0)
        with contextlib.closing(self._results(task, blocks)) as results:
            upcoming = next(results, None)
            for number in itertools.count(len(finished)):
                with cache.scratch(task.key) as folder, contextlib.ExitStack() as stack:
                    writer, size = ShardWriter(folder), 0
                    stack.callback(writer.abandon)
                    self._start(writer)
                    while upcoming is not None and size < self._job.recipe.shard_bytes:
                        done, result = upcoming
                        self._write(task, done, result, writer)
                        self._progress.advance(done.progress)
                        size, blocks, lines = size + done.size, blocks + 1, lines + done.lines
                        upcoming = next(results, None)
                    writer.finish(blocks, lines, last=upcoming is None)
                    _check_unchanged(task)
                    cache.shard(task.shard_name(number)).publish(folder)
                self._built += 1
                # After a repair, the shards beyond the one that was withdrawn are still there.
                if upcoming is None or (
                    cache.shard(task.shard_name(number + 1)).is_published() and task.is_done(cache)
                ):
                    return

    def _start(self, writer: ShardWriter) -> None:
        """Even a shard without documents has all the arrays of its kind."""
        none, tokens = np.zeros(0, np.int64), np.zeros(0, id_type(load(self._job.definition).vocab_size))
        runs = np.zeros((0, 2), np.int64) if self._work.encoder.masked else None
        writer.add(Encoded(tokens, none, none, np.zeros((0, 3), np.uint64), none, runs), 0, none)

    def _blocks(self, task: Task) -> Iterator[tuple[_Done, read.Block, int | None]]:
        wanted = self._work.wanted
        for place, item in enumerate(task.inputs):
            for number, block in enumerate(self._job.reader.blocks(item, task.portion, wanted), 1):
                done = _Done(place, block.size, block.progress, block.lines, number == 1 and not task.continues)
                if item.cut and number == item.cut[0]:
                    yield done, block, item.cut[1]
                    break
                yield done, block, None

    def _results(self, task: Task, skip: int) -> Generator[tuple[_Done, Result]]:
        pending: deque[tuple[_Done, Future[Result]]] = deque()
        try:
            for number, (done, block, take) in enumerate(self._blocks(task)):
                if self._stop.is_set():
                    raise _Stopped
                if number < skip:
                    self._progress.advance(block.progress)
                    continue
                pending.append((done, self._workers.submit(block, take, done.opening)))
                if self._workers.held_up and sum(done.parsed_size for done, _ in pending) < self._early:
                    continue
                # A few more keep the workers busy while this thread writes. Not so for huge records.
                while len(pending) >= self._ahead + (_SPARE_BLOCKS if block.size <= 2 * BLOCK_BYTES else 0):
                    done, future = pending.popleft()
                    yield done, self._workers.result(future)
            while pending:
                done, future = pending.popleft()
                yield done, self._workers.result(future)
        finally:
            for _, future in pending:
                future.cancel()

    def _write(self, task: Task, done: _Done, result: Result, writer: ShardWriter) -> None:
        place, source = done.input, self._job.source
        if result.refusal:
            raise TokenloomError(f"{self._where(task, place, result.refusal[0])}: {result.refusal[1]}")
        bad, dropped, changed = list(result.problems), [], []
        counts, tokens = Counter(records=result.records, filtered=result.filtered), 0
        for piece in self._work.pieces(result):
            if self._stop.is_set():
                raise _Stopped
            bad += [(int(result.lines[record]), why) for record, why in piece.problems]
            dropped += [(int(result.lines[record]), why) for record, why in piece.dropped]
            changed += [(int(result.lines[record]), why) for record, why in piece.changed]
            marks = None if result.marks is None else result.marks[piece.records]
            writer.add(piece, place, result.lines[piece.records], marks)
            counts.update(piece.counts)
            tokens += len(piece.tokens)
        if bad and source.on_error == "stop":
            line, why = min(bad)
            # A file of one document is one record among those of all the files.
            seen = result.records - result.filtered + writer.counts["records"]
            few = len(bad) * _FEW_IN <= seen or (len(bad) == 1 and (seen > 1 or self._several_documents(task)))
            remedy = " To leave such records out, set on_error: skip." if few else ""
            raise TokenloomError(f"{self._where(task, place, line)}: {why}{remedy}")
        # The whole source is asked about when it is opened. This spares the wait, where its start shows enough.
        is_start = done.opening and not (task.first_input or place) and result.records >= _TELLING
        if (
            is_start
            and KINDS[self._work.encoder.kind].all_tokens_in_shards
            and (asked := question(source, counts, tokens))
        ):
            raise TokenloomError(f'Source "{self._job.name}", at the start of {task.inputs[0].name}: {asked}')
        writer.unused |= dict.fromkeys(result.unused)
        writer.leave_out(place, bad + dropped)
        writer.leave_out(place, changed, "changed")
        writer.counts.update(records=result.records, filtered=result.filtered, mended=result.mended)
        writer.counts.update(skipped=len(bad), dropped=len(dropped), changed=len(changed))
        self._engines.add(result.engine or load(self._job.definition).engine)

    def _several_documents(self, task: Task) -> bool:
        """Whether each file is one record, and there are others."""
        file, options = task.inputs[0].file, self._job.reader.options
        is_text = file is not None and read.format_of(file, options).startswith("text")
        return is_text and options.document == "file" and len(self._job.all_inputs) != 1

    def _where(self, task: Task, place: int, line: int) -> str:
        item = task.inputs[place]
        if item.file and task.portion:
            line += read.lines_before(item.file, self._job.reader.options, task.portion)
        return f"{item.name}:{line}" if item.file else f'Source "{self._job.name}": {item.name}:{line}'


def _release(task: Task) -> None:
    for item in task.inputs:
        if item.file:
            item.file.release()


def _check_unchanged(task: Task) -> None:
    for item in task.inputs:
        if item.file:
            item.file.check_unchanged()
