"""Runs a ChunkEncoder on all cores."""

import multiprocessing
import os
import threading
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor

from tokenloom.cores import count_cores
from tokenloom.errors import TokenloomError
from tokenloom.kinds.encoder import tokenizer_of
from tokenloom.preparing.chunk_encoder import ChunkEncoder, EncodedChunk
from tokenloom.preparing.heap import HeapTrimmer
from tokenloom.preparing.map_check import MapCheck
from tokenloom.preparing.own_share import OwnShare
from tokenloom.read.chunk import CHUNK_BYTES, Chunk
from tokenloom.threads import aside
from tokenloom.user_code.map_process import end_with

# Starting processes takes about a second, which only this much input repays.
_WORTH_PROCESSES = 24 << 20
# Parsing holds the GIL, and keeps about this many threads of a native tokenizer busy.
_MOST_THREADS = 4
_WORTH_WARMING = 1 << 20
# A map runs on one core, so one that would take this long gets workers, which each run a copy of it.
_SLOW_MAP_SECONDS = 2

_KILLED = (
    "A worker process was killed, perhaps for lack of memory. Run again, with a lower TOKENLOOM_WORKERS if it recurs. "
    "Finished shards are kept."
)

_encoder: ChunkEncoder | None = None


class Workers:
    """A pool of threads where the tokenizer works outside the GIL, and of processes where Python is the limit."""

    def __init__(self, chunk_encoder: ChunkEncoder, size: int, cores: int | None, check: MapCheck | None) -> None:
        """`check` tells whether the source's map can run in other processes."""
        self.count = cores or count_cores()
        self._encoder = chunk_encoder
        tokenizer = tokenizer_of(chunk_encoder.definition)
        python_bound = chunk_encoder.encoder.python_bound
        if not (tokenizer and tokenizer.releases_gil) or self.count > _MOST_THREADS:
            python_bound = 1
        possible = chunk_encoder.encoder.portable and not multiprocessing.current_process().daemon
        map_seconds = size * chunk_encoder.map.seconds_per_byte if chunk_encoder.map else 0
        is_slow = map_seconds >= _SLOW_MAP_SECONDS
        pays = self.count > 1 and (is_slow or size * python_bound >= _WORTH_PROCESSES)
        self._processes = pays and possible and (check is None or check.can_be_sent)
        self._pool: Executor
        self._heap = HeapTrimmer(size)
        self._engine: Future[object] | None = None
        self._own: OwnShare | None = None
        if self._processes:
            import loky  # unlike multiprocessing, neither forks a threaded process nor runs the user's script again

            busy = min(int(map_seconds), size // CHUNK_BYTES + 2)
            self.count = min(self.count, max(busy, size * 4 // _WORTH_PROCESSES))
            one_thread = {"RAYON_NUM_THREADS": "1", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
            # Where work is quick, starting is much of it. So this process, which has started, is one of the workers.
            takes_part = 0 < python_bound < 1 and not chunk_encoder.map
            others = self.count - 1 if takes_part else self.count
            self._pool = loky.ProcessPoolExecutor(
                others, initializer=_start_process, initargs=(chunk_encoder,), env=one_thread
            )
            if takes_part:
                # The first `submit` waits until the processes have imported enough to read the encoder.
                pool = self._pool
                self._own = OwnShare([aside("start", lambda: pool.submit(_warm_up).result()) for _ in range(others)])
        else:
            self.count = min(self.count, _MOST_THREADS)
            self._pool = ThreadPoolExecutor(self.count, "tokenloom-encode")
            if size >= _WORTH_WARMING and tokenizer:
                self._engine = tokenizer.warm_up()

    @property
    def waiting_for_engine(self) -> bool:
        """Whether the tokenizer's engine is still being built."""
        return self._engine is not None and not self._engine.done()

    def submit(self, chunk: Chunk, take: int | None, opening: bool) -> Future[EncodedChunk]:
        self._heap.passed(chunk.size)
        if self.waiting_for_engine:  # parsing need not wait for the engine
            return self._pool.submit(self._encoder, chunk.parse(), take, opening)
        if not self._processes:
            return self._pool.submit(lambda: self._encoder(chunk.parse(), take, opening))
        if self._own and self._own.is_next():
            return self._own.submit(lambda: self._encoder(chunk.parse(), take, opening))
        try:
            future = self._pool.submit(_run, chunk, take, opening)
        except BrokenExecutor:
            raise TokenloomError(_KILLED) from None
        if self._own:
            self._own.sent(future)
        return future

    def result(self, future: Future[EncodedChunk]) -> EncodedChunk:
        try:
            return future.result()
        except BrokenExecutor:
            raise TokenloomError(_KILLED) from None

    def close(self) -> None:
        if self._own:
            self._own.close()
        self._pool.shutdown()


def _start_process(chunk_encoder: ChunkEncoder) -> None:
    import signal

    global _encoder
    _encoder = chunk_encoder
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
    threading.Thread(target=end_with, args=(os.getppid(),), daemon=True).start()


def _warm_up() -> None:
    assert _encoder is not None
    if (tokenizer := tokenizer_of(_encoder.definition)) and (engine := tokenizer.warm_up()):
        tokenizer.encode("", True)  # builds the reference
        engine.exception()


def _run(chunk: Chunk, take: int | None, opening: bool) -> EncodedChunk:
    assert _encoder is not None
    return _encoder(chunk.parse(), take, opening)
