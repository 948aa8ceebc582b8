"""Runs the work on blocks on all cores."""

import multiprocessing
import os
import threading
import time
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor

from tokenloom.errors import TokenloomError
from tokenloom.preparing.heap import Heap
from tokenloom.preparing.work import Result, Work
from tokenloom.read import Block
from tokenloom.tokenizer import load

# Starting processes takes about a second, which only this much input repays.
_WORTH_PROCESSES = 24 << 20
# Parsing holds the GIL, and keeps about this many threads of a native tokenizer busy.
_MOST_THREADS = 4
_WORTH_WARMING = 1 << 20

_KILLED = (
    "A worker process was killed, perhaps for lack of memory. Run again, with a lower TOKENLOOM_WORKERS if it recurs. "
    "Finished shards are kept."
)

_work: Work | None = None


def count_cores() -> int:
    if chosen := os.environ.get("TOKENLOOM_WORKERS"):
        if not chosen.isdecimal() or not int(chosen):
            raise TokenloomError(f"TOKENLOOM_WORKERS should be a whole number from 1 up (got {chosen!r}).")
        return int(chosen)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Workers:
    """Threads where the tokenizer does the work outside the GIL; processes where Python would be the limit."""

    def __init__(self, work: Work, size: int, cores: int | None = None) -> None:
        self.count, self._work = cores or count_cores(), work
        held_back = work.encoder.python_bound or not load(work.definition).releases_gil or self.count > _MOST_THREADS
        possible = work.encoder.portable and not multiprocessing.current_process().daemon
        self._processes = held_back and possible and self.count > 1 and size >= _WORTH_PROCESSES
        self._pool: Executor
        self._heap = Heap(size)
        self._engine: Future[object] | None = None
        if self._processes:
            import loky  # unlike multiprocessing, neither forks a threaded process nor runs the user's script again

            self.count = min(self.count, size * 4 // _WORTH_PROCESSES)
            alone = {"RAYON_NUM_THREADS": "1", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
            self._pool = loky.ProcessPoolExecutor(self.count, initializer=_adopt, initargs=(work,), env=alone)
        else:
            self.count = min(self.count, _MOST_THREADS)
            self._pool = ThreadPoolExecutor(self.count, "tokenloom-encode")
            if size >= _WORTH_WARMING:
                self._engine = load(work.definition).warm_up()

    @property
    def held_up(self) -> bool:
        """Whether they wait for the tokenizer's engine to be built."""
        return self._engine is not None and not self._engine.done()

    def submit(self, block: Block, take: int | None, opening: bool) -> Future[Result]:
        self._heap.passed(block.size)
        if self.held_up:  # parsing need not wait for the engine
            return self._pool.submit(self._work, block.parse(), take, opening)
        if not self._processes:
            return self._pool.submit(lambda: self._work(block.parse(), take, opening))
        try:
            return self._pool.submit(_run, block, take, opening)
        except BrokenExecutor:
            raise TokenloomError(_KILLED) from None

    @staticmethod
    def result(future: Future[Result]) -> Result:
        try:
            return future.result()
        except BrokenExecutor:
            raise TokenloomError(_KILLED) from None

    def close(self) -> None:
        self._pool.shutdown()


def _adopt(work: Work) -> None:
    import signal

    global _work
    _work = work
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
    threading.Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def _run(block: Block, take: int | None, opening: bool) -> Result:
    assert _work is not None
    return _work(block.parse(), take, opening)
