"""Plans the coming steps of a run over remote stores, and has their blocks fetched before they are needed."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from tokenloom.arrays import Ints
from tokenloom.batch.background import Queue
from tokenloom.batch.remote import InUnits, RemoteReader
from tokenloom.order.run import Run
from tokenloom.order.stream import BLOCK_TOKENS, BLOCKS_AT_ONCE
from tokenloom.store import npy

if TYPE_CHECKING:
    from tokenloom.batch.builder import StepPlan

# Far enough to see all of the next window of `shuffle: blocks` while this one is served.
_HORIZON = BLOCK_TOKENS * BLOCKS_AT_ONCE * 5 // 4


def _blocks(chunk: "StepPlan") -> Ints:
    assert isinstance(chunk.located, InUnits)
    return chunk.located.remote


class BlockPrefetcher:
    """Keeps what it has planned, so nothing is planned twice. It never asks for more than half of `room` bytes."""

    def __init__(
        self, run: Run, reader: RemoteReader, plan: Callable[[int, "StepPlan"], "StepPlan | None"], room: int
    ) -> None:
        self._run, self._reader, self._plan, self._most = run, reader, plan, room // 2 // npy.BLOCK
        self._chunks: list[StepPlan] = []
        """The one that is being served, then those after it."""
        self._queue = Queue(1)

    def may_grow(self, chunk: "StepPlan") -> bool:
        """A plan keeps all its blocks mapped, so it must need far fewer than there is room for."""
        return len(_blocks(chunk)) < min(self._most, 4096) // 2

    def planned(self, step: int) -> "StepPlan | None":
        return next((chunk for chunk in self._chunks if chunk.steps.first <= step < chunk.steps.end), None)

    def reached(self, chunk: "StepPlan", onward: bool) -> None:
        """`onward` says that steps are being taken in order."""
        known = self._chunks
        # Also for one that was seen ahead: its blocks may have been over the limit, or be the next to be removed.
        self._reader.request(_blocks(chunk), urgent=not any(other is chunk for other in known))
        if self._run.recipe.shuffle == "blocks":
            self._reader.keep_boundaries(_blocks(chunk), chunk.own, 2 * self._most)
        if onward:
            later = [other for other in known if other.steps.end > chunk.steps.end]
            joined = bool(later) and later[0].steps.first <= chunk.steps.end
            self._chunks = [chunk, *(later if joined else [])]
            self._queue.add([self._look_ahead])

    def _look_ahead(self) -> None:
        while chunks := self._chunks:
            last, asked = chunks[-1], np.unique(np.concatenate([_blocks(chunk) for chunk in chunks]))
            rows = sum(len(chunk.steps.rows) for chunk in chunks[1:])
            enough = rows * self._run.seq_len >= _HORIZON or len(asked) >= self._most or len(chunks) > 256
            if enough or last.steps.end >= self._run.steps:
                return
            if (chunk := self._plan(last.steps.end, last)) is None:
                return
            if (now := self._chunks) and now[-1] is last:
                now.append(chunk)
                new = _blocks(chunk)[~np.isin(_blocks(chunk), asked)]
                self._reader.request(new[: self._most - len(asked)])

    def close(self) -> None:
        self._chunks = []
        self._queue.clear()
        self._reader.close()
