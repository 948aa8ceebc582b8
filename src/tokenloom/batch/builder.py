"""Makes one rank's batch for any step. Rows are planned many steps at a time, so a batch costs one kernel call."""

import copy
import functools
import weakref
from dataclasses import dataclass, field

import numpy as np

from tokenloom.arrays import Ints
from tokenloom.batch.batch import Batch
from tokenloom.batch.block_prefetch import BlockPrefetcher
from tokenloom.batch.forks import fork_safe_lock
from tokenloom.batch.formats import Formatter, PairFormatter, Presentation
from tokenloom.batch.remote import RemoteReader
from tokenloom.batch.tensors import Tensors
from tokenloom.batch.text_bytes import TextBytes
from tokenloom.batch.tokens import Located, TokenReader
from tokenloom.batch.unpacked import Unpacked
from tokenloom.errors import TokenloomError
from tokenloom.kinds.choices.shape import ChoiceFormatter
from tokenloom.order.run import Steps
from tokenloom.order.stream import Rows
from tokenloom.sources.open_run import OpenRun

# A plan starts at one step and grows while steps follow each other, up to this many rows over all ranks and this
# many tokens on this one.
_MOST_ROWS, _MOST_TOKENS = 1 << 16, 1 << 24


@dataclass(frozen=True)
class StepPlan:
    steps: Steps
    own: Rows
    """This rank's rows, `per_step` for each step."""
    per_step: int
    located: Located
    widths: list[int]
    targets: list[int]
    epochs: dict[int, int] = field(default_factory=dict)
    """Of the steps for which it has been worked out."""


class BatchBuilder:
    """Safe to use from several threads."""

    def __init__(
        self, members: OpenRun, rank: int, world_size: int, presentation: Presentation, tensors: Tensors
    ) -> None:
        self.members, self._rank, self._world_size = members, rank, world_size
        self._reader, self._block_prefetcher = TokenReader(members.all), None
        if members.kind != "choices" and any(member.remote for member in members.all):
            self._reader = RemoteReader(members.all)
            plan = weakref.WeakMethod(self._plan)  # so that a loader that is let go ends its scout

            def plan_ahead(step: int, before: StepPlan) -> StepPlan | None:
                return None if (method := plan()) is None else method(step, before)

            self._block_prefetcher = BlockPrefetcher(
                members.run, self._reader, plan_ahead, members.cache.download_bytes
            )
        self.choices = ChoiceFormatter(members) if members.kind == "choices" else None
        self._lock = fork_safe_lock()
        self._chunks: list[StepPlan] = []
        self._present(presentation, tensors)

    def _present(self, presentation: Presentation, tensors: Tensors) -> None:
        if self.choices and presentation.format != "shifted":
            raise TokenloomError(
                f'format="{presentation.format}" is for rows of tokens. Leave it out for kind: choices.'
            )
        formatter = PairFormatter if self.members.kind == "pairs" else Formatter
        isolated = any(member.layout.isolated for member in self.members.all)
        self.presentation, self.tensors = presentation, tensors
        self.formatter = formatter(self._reader, presentation, isolated)

    def presenting(self, presentation: Presentation, tensors: Tensors) -> "BatchBuilder":
        """The same steps in another form. It shares this one's open files and its lock."""
        other = copy.copy(self)
        other._present(presentation, tensors)
        return other

    def make(self, step: int) -> Batch:
        """The batch, not yet on its device."""
        for chunk in self._chunks:
            if 0 <= step - chunk.steps.first < len(chunk.widths):
                break
        else:
            chunk = self._reach(step)
        start = (step - chunk.steps.first) * chunk.per_step
        return self.part(chunk, step, start, start + chunk.per_step)

    def part(self, chunk: StepPlan, step: int, start: int, stop: int) -> Batch:
        at, unpacked = step - chunk.steps.first, None
        if self.choices is None:
            items = (chunk.targets[at] or 1) / self._world_size
            if self.presentation.format == "padded":
                arrays, unpacked = self.formatter.unpacked(chunk.located, start, stop, items)
            else:
                arrays = self.formatter.arrays(chunk.located, start, stop, chunk.widths[at], items)
            batch = Batch(arrays)
        else:
            size = chunk.steps.batch_size
            whole = None if stop - start == size * self._world_size else chunk.steps.rows[at * size : (at + 1) * size]
            batch = Batch(self.choices.arrays(chunk.own[start:stop], whole))
        batch.step, batch._maker, batch._chunk, batch._start, batch._stop = step, self, chunk, start, stop
        batch._unpacked = unpacked
        self.tensors.stage(batch)
        return batch

    def deliver(self, batch: Batch) -> Batch:
        if self.tensors.device is not None:
            self.tensors.send(batch)
        return batch

    def epoch(self, step: int) -> int:
        with self._lock:
            return self.members.run.epoch(step)

    def epoch_in(self, chunk: StepPlan, step: int) -> int:
        """An epoch costs a seek of the mix, so it is asked for only where it changes within the chunk."""
        known, low, high = chunk.epochs, chunk.steps.first, chunk.steps.end - 1
        while True:
            known.update({end: self.epoch(end) for end in (low, high) if end not in known})
            if step in known or known[low] == known[high]:
                return known.get(step, known[low])
            middle = (low + high) // 2
            low, high = (low, middle) if step <= middle else (middle, high)

    def _reach(self, step: int) -> StepPlan:
        before = next((chunk for chunk in self._chunks if 0 <= step - chunk.steps.end < 16), None)
        chunk = (self._block_prefetcher and self._block_prefetcher.planned(step)) or self._plan(step, before)
        # Two are kept, so that a look at another step does not cost a running loop its plan.
        self._chunks = [chunk, *self._chunks[:1]]
        if self._block_prefetcher:
            self._block_prefetcher.reached(chunk, onward=before is not None)
        return chunk

    def close(self) -> None:
        if self._block_prefetcher:
            self._block_prefetcher.close()

    def _plan(self, step: int, before: StepPlan | None) -> StepPlan:
        run, ranks, most = self.members.run, self._world_size, 0
        if before is not None:
            growth = 4 if self._block_prefetcher is None else 2 if self._block_prefetcher.may_grow(before) else 1
            most = min(growth * len(before.steps.rows), _MOST_ROWS, _MOST_TOKENS // run.seq_len * ranks)
        with self._lock:
            steps = run.plan(step, most)
            size, rows = steps.batch_size, steps.rows
            per_step = -(-size // ranks)
            if ranks > 1:
                inside = self._rank + ranks * np.arange(per_step)
                places = np.where(inside < size, inside + size * np.arange(len(steps.widths))[:, None], -1)
                rows = Rows.join([rows, Rows.empty(1)])[places.reshape(-1)]
            targets = steps.rows.targets.reshape(-1, size).sum(axis=1)
            return StepPlan(steps, rows, per_step, self._reader.locate(rows), steps.widths.tolist(), targets.tolist())

    @functools.cached_property
    def text_bytes(self) -> TextBytes:
        if self.choices:
            raise TokenloomError("num_bytes and row_bytes count the text under targets, and choices have none.")
        if self.members.vocabulary is None or not self.members.vocabulary.has_tokenizer:
            raise TokenloomError("num_bytes needs a tokenizer, and this recipe has none. Set tokenizer.")
        return TextBytes(self.members.all, self._reader, self.members.vocabulary.token_bytes())

    def count_bytes(self, chunk: StepPlan, step: int) -> int:
        size = chunk.steps.batch_size
        start = (step - chunk.steps.first) * size
        with self._lock:
            return int(self.text_bytes.of_rows(chunk.steps.rows[start : start + size]).sum())

    def row_bytes(self, rows: Rows, unpacked: Unpacked | None) -> Ints:
        with self._lock:
            return self.text_bytes.of_rows(rows, unpacked)
