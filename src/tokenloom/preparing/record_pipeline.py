"""Fills shards with tokenized records.

The thread of each task reads chunks, hands them to the workers and writes the results in order, so that reading,
tokenizing and writing overlap.
"""

import contextlib
import itertools
from collections import Counter, deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace

import numpy as np

from tokenloom import read
from tokenloom.errors import TokenloomError
from tokenloom.kinds.encoder import stored_type
from tokenloom.kinds.token_checks import missing_key_message
from tokenloom.preparing.bundles import Bundle, bundled
from tokenloom.preparing.chunk_encoder import ChunkEncoder, EncodedChunk
from tokenloom.preparing.job import Job
from tokenloom.preparing.keep_tokenizer import keep_tokenizer
from tokenloom.preparing.map_check import Fault, MapCheck
from tokenloom.preparing.pipeline import BuildContext, Piece, Pipeline
from tokenloom.preparing.tasks import Task
from tokenloom.preparing.workers import Workers
from tokenloom.read.chunk import CHUNK_BYTES
from tokenloom.store.shard import Encoded, Shard, ShardWriter
from tokenloom.store.vocabulary import NO_TOKENIZER

ADDED_BY_MAP = "records_added_by_map"
"""Counts the results beyond the first that a map gives for a record."""
# This much may be read and parsed while the tokenizer's engine is built. A record's objects add to its bytes.
_EARLY_BYTES = 96 << 20
_RECORD_BYTES = 256
_SPARE_CHUNKS = 3
# Bad records are few, and leaving them out is a remedy, up to one in this many.
_FEW_IN = 10
# This many records at the start of a source are enough to tell that most of its tokens would be lost.
_TELLING_RECORDS = 100


@dataclass(frozen=True)
class _Submitted:
    """What is kept of a chunk once the workers have it."""

    input: int
    """Which of its task's inputs it is from."""
    opening: bool
    """Whether it starts its file."""
    size: int
    progress: int
    lines: int
    future: Future[EncodedChunk]
    bundle: Bundle | None = None


class RecordPipeline(Pipeline[_Submitted]):
    """Reads, filters and encodes records. Each piece is one chunk of input."""

    def __init__(self, job: Job, encoder: ChunkEncoder, tasks: int, context: BuildContext, checks_map: bool) -> None:
        """With `checks_map`, another process maps a sample of the records again."""
        self._job = job
        self._encoder = encoder
        self._context = context
        self._check = MapCheck(encoder.map) if encoder.map and checks_map else None
        self._workers = Workers(encoder, context.size, context.cores, self._check)
        super().__init__(job.recipe.shard_bytes, threads=min(tasks, max(2, self._workers.count // 2)))
        self._chunks_ahead = max(3, (self._workers.count + 2) // self.threads)
        # Building the engine leaves a core idle now. `assemble` meets any failure of this again.
        self._aside = ThreadPoolExecutor(1)
        if job.definition != NO_TOKENIZER:
            self._aside.submit(keep_tokenizer, job.definition, job.cache)

    def close(self) -> None:
        if self._check:
            self._check.close()
        self._aside.shutdown()
        with self._encoder.map.stopping() if self._encoder.map else contextlib.nullcontext():
            self._workers.close()

    def pieces(self, task: Task, finished: list[Shard]) -> Generator[Piece[_Submitted]]:
        skipped = finished[-1].info.blocks if finished else 0
        pending: deque[_Submitted] = deque()
        try:
            chunks = chunks_of(self._job, task, self._encoder.wanted)
            for _, _, chunk, _ in itertools.islice(chunks, skipped):
                self._context.check_stop()
                self._context.meter.advance(chunk.progress)
            if self._encoder.takes_columns:
                chunks = bundled(chunks, self.shard_size)
            for place, opening, chunk, take in chunks:
                self._context.check_stop()
                future = self._workers.submit(chunk, take, opening)
                bundle = chunk if isinstance(chunk, Bundle) else None
                pending.append(_Submitted(place, opening, chunk.size, chunk.progress, chunk.lines, future, bundle))
                if self._workers.waiting_for_engine and _parsed_bytes(pending) < _EARLY_BYTES // self.threads:
                    continue
                # A few more keep the workers busy while this thread writes. Not so for huge records.
                spare = _SPARE_CHUNKS if chunk.size <= 2 * CHUNK_BYTES else 0
                while len(pending) >= self._chunks_ahead + spare:
                    yield _piece(pending.popleft())
            while pending:
                yield _piece(pending.popleft())
        finally:
            for submitted in pending:
                submitted.future.cancel()

    def write(self, task: Task, contents: Iterator[_Submitted], writer: ShardWriter) -> None:
        # Even a shard without documents has all the arrays of its kind.
        none = np.zeros(0, np.int64)
        tokens = np.zeros(0, stored_type(self._job.definition))
        runs = np.zeros((0, 2), np.int64) if self._encoder.encoder.masked else None
        writer.add(Encoded(tokens, none, none, np.zeros((0, 3), np.uint64), none, runs), 0, none)
        checks = []
        for submitted in contents:
            while self._encoder.map and wait([submitted.future], timeout=0.1).not_done:  # it may never return
                self._context.check_stop()
            result = self._workers.result(submitted.future)
            if self._check and result.samples:
                checks.append((submitted.input, self._check.submit(result.samples)))
            if submitted.bundle and not result.is_complete:  # its files are encoded again, each with its own notes
                for place, file in enumerate(submitted.bundle.files, submitted.input):
                    alone = replace(submitted, input=place, bundle=None)
                    self._write_chunk(task, alone, self._encoder(file.parse(), None, True), writer)
            else:
                self._write_chunk(task, submitted, result, writer)
        self._finish_checks(task, checks)
        writer.counts = +writer.counts  # leaves out those that are 0

    def _finish_checks(self, task: Task, checks: list[tuple[int, Future[Fault | None]]]) -> None:
        """No shard is published before the samples of its map have passed. Each check has the place of its input."""
        if self._check is None:
            return
        while wait([self._check.opening, *(check for _, check in checks)], timeout=0.1).not_done:
            self._context.check_stop()
        self._check.finish_opening()
        for place, check in checks:
            if fault := check.result():
                raise TokenloomError(f"{self._where(task, place, fault[0].line)}: {fault[1]}")

    def _write_chunk(self, task: Task, submitted: _Submitted, result: EncodedChunk, writer: ShardWriter) -> None:
        place = submitted.input
        if result.refusal:
            line, why = result.refusal
            raise TokenloomError(f"{self._where(task, place, line)}: {why}")

        # 1. Write the documents, and collect (line, why) of the records that are left out or changed.
        bad = list(result.problems)
        dropped = list(result.dropped)
        changed: list[tuple[int, str]] = []
        counts = Counter(records=result.records + result.added - len(dropped), filtered=result.filtered)
        tokens = 0
        for encoded in self._encoder.documents(result):
            self._context.check_stop()
            bad += [(int(result.lines[record]), why) for record, why in encoded.problems]
            dropped += [(int(result.lines[record]), why) for record, why in encoded.dropped]
            changed += [(int(result.lines[record]), why) for record, why in encoded.changed]
            marks = None if result.marks is None else result.marks[encoded.records]
            lines = result.lines[encoded.records]
            if submitted.bundle:
                writer.add(encoded, place + lines, np.ones_like(lines), marks)
            else:
                writer.add(encoded, place, lines, marks)
            counts.update(encoded.counts)
            tokens += len(encoded.tokens)

        # 2. Stop at a bad record, and at a source whose start shows that it would lose most of its tokens.
        if bad and self._job.source.on_error == "stop":
            seen = result.records - result.filtered + writer.counts["records"]
            raise self._bad_record(task, place, bad, seen, result.advice.get(min(bad), ""))
        is_first = submitted.opening and task.first_input == place == 0
        if is_first and not submitted.bundle and result.records >= _TELLING_RECORDS:
            self._check_losses(task, counts, tokens)

        # 3. Record what became of the records.
        writer.unused |= dict.fromkeys(result.unused)
        writer.leave_out(place, bad + dropped)
        writer.leave_out(place, changed, "changed")
        writer.counts.update(records=result.records, filtered=result.filtered, mended=result.mended)
        writer.counts.update(skipped=len(bad), dropped=len(dropped), changed=len(changed))
        writer.counts[ADDED_BY_MAP] += result.added
        self.engines.add(result.engine or self._encoder.engine)

    def _check_losses(self, task: Task, counts: Counter[str], tokens: int) -> None:
        """The whole source is checked when it is opened. A check of its first chunk spares the wait."""
        if self._job.kind.all_tokens_in_shards and (asked := missing_key_message(self._job.source, counts, tokens)):
            raise TokenloomError(f'Source "{self._job.name}", at the start of {task.inputs[0].name}: {asked}')

    def _bad_record(self, task: Task, place: int, bad: list[tuple[int, str]], seen: int, advice: str) -> TokenloomError:
        """The error for the first bad record. It suggests skipping only where they are few among those `seen`."""
        line, why = min(bad)
        is_lone = len(bad) == 1 and (seen > 1 or self._is_one_of_several_documents(task))
        are_few = is_lone or len(bad) * _FEW_IN <= seen
        remedy = " To leave such records out, set on_error: skip." if are_few else ""
        return TokenloomError(f"{self._where(task, place, line)}: {why}{remedy}{advice}")

    def _is_one_of_several_documents(self, task: Task) -> bool:
        """Whether each file is one record, and the source has others."""
        file = task.inputs[0].file
        options = self._job.reader.options
        is_text = file is not None and read.format_of(file, options).startswith("text")
        return is_text and options.document == "file" and len(self._job.all_inputs) != 1

    def _where(self, task: Task, place: int, line: int) -> str:
        """FILE:LINE for a line of the task's portion."""
        item = task.inputs[place]
        if item.file and task.portion:
            line += read.lines_before(item.file, self._job.reader.options, task.portion)
        return f"{item.name}:{line}" if item.file else f'Source "{self._job.name}": {item.name}:{line}'


def chunks_of(
    job: Job, task: Task, wanted: frozenset[str] | None
) -> Iterator[tuple[int, bool, read.Chunk, int | None]]:
    """For each chunk: its input, whether it starts its file, itself, and after how many records `limit` ends it."""
    for place, item in enumerate(task.inputs):
        for number, chunk in enumerate(job.reader.chunks(item, task.portion, wanted), 1):
            opening = number == 1 and not task.continues
            if item.cut and number == item.cut.chunks:
                yield place, opening, chunk, item.cut.records
                break
            yield place, opening, chunk, None


def _piece(submitted: _Submitted) -> Piece[_Submitted]:
    chunks = len(submitted.bundle.files) if submitted.bundle else 1
    return Piece(
        content=submitted, size=submitted.size, progress=submitted.progress, chunks=chunks, lines=submitted.lines
    )


def _parsed_bytes(pending: deque[_Submitted]) -> int:
    return sum(2 * each.size if each.bundle else each.size + _RECORD_BYTES * each.lines for each in pending)
