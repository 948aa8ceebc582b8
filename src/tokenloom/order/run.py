"""Plans a whole run: which rows make up each step, through epochs, phases and buckets."""

import bisect
import functools
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from tokenloom.arrays import Ints
from tokenloom.errors import TokenloomError
from tokenloom.hashing import key
from tokenloom.order.layout import Cached, Layout
from tokenloom.order.mix import Mix, Origin
from tokenloom.order.permutations import permute
from tokenloom.order.schedule import ONE, POOL, Stage, stages
from tokenloom.order.stream import Rows, Stream
from tokenloom.order.totals import make_totals
from tokenloom.recipe import Recipe
from tokenloom.recipe.keys import MOST_ROWS

FOREVER = 1 << 62


@dataclass(frozen=True)
class Stretch:
    """An epoch, or with `steps` a phase: steps that take rows start:stop of one mix, `batch_size` at a time."""

    first: int
    end: int
    """The step after its last, whatever `steps` says."""
    batch_size: int
    mix: Mix
    start: int
    stop: int


@dataclass(frozen=True)
class Steps:
    """The rows of some consecutive steps, over all ranks."""

    first: int
    batch_size: int
    rows: Rows
    widths: Ints

    @property
    def end(self) -> int:
        """The step after the last of these."""
        return self.first + len(self.widths)

    def part(self, first: int, count: int) -> "Steps":
        """At most `count` steps from step `first`."""
        at = first - self.first
        size = self.batch_size
        return Steps(first, size, self.rows[at * size : (at + count) * size], self.widths[at : at + count])


class Run:
    """Maps each step to its rows over all ranks. Not safe to use from two threads at once."""

    def __init__(
        self, recipe: Recipe, layouts: dict[str, Layout], training: bool, cached: Callable[[Stream], Cached]
    ) -> None:
        """Outside training all sources are in the pool, and the run is one epoch."""
        assert recipe.seq_len and recipe.batch_size
        self.recipe = recipe
        self.training = training
        self.seq_len = recipe.seq_len
        self.names = list(layouts)
        self.layouts = list(layouts.values())
        self.seed = recipe.seed if training else 0
        self.bucket = recipe.bucket or 1
        size = recipe.batch_size
        self.stages = stages(recipe, size, layouts) if training else [Stage(0, size, {POOL: ONE})]
        members: dict[str, dict[int, Layout]] = {}
        for number, (name, layout) in enumerate(layouts.items()):
            own = training and recipe.sources[name].share is not None
            members.setdefault(name if own else POOL, {})[number] = layout
        order = sorted(members, key=lambda name: name != POOL)
        self.streams = [Stream(name, members[name], self.seed, recipe.shuffle) for name in order]
        self.totals = [make_totals(stream, recipe.share_of, cached(stream)) for stream in self.streams]
        self._carries_over = recipe.order_version >= 2
        self.by_epochs = not training or recipe.steps is None
        self.stretches = self._epochs() if self.by_epochs else self._phases()
        self.steps = self.stretches[-1].end
        """FOREVER for a run without an end."""
        if not self.by_epochs and isinstance(recipe.steps, int):
            self.steps = recipe.steps
        self.end = min(self.steps, (1 << 56) // (max(stage.batch_size for stage in self.stages) * self.seq_len))
        """Even an endless run ends where its tokens could no longer be counted in 64 bits."""
        self._last_group: Steps | None = None
        if recipe.bucket is not None:
            self._check_groups()

    def _check_groups(self) -> None:
        """Refuses a `bucket` that would sort too many rows together."""
        for stretch in self.stretches:
            rows = min(self.bucket, stretch.end - stretch.first) * stretch.batch_size
            if rows > MOST_ROWS and stretch.first < self.steps:
                most = MOST_ROWS // max(stage.batch_size for stage in self.stages)
                raise TokenloomError(
                    f"bucket: at most {MOST_ROWS:,} rows are sorted together, and {self.bucket:,} batches would be "
                    f"{rows:,}. Set bucket: {most} or less."
                )

    def _mix(self, stage: Stage, previous: Stretch | None) -> Mix:
        """The mix of a stage's shares, which takes the streams over where the `previous` stretch leaves them."""

        def origin() -> Origin:
            nothing = [Fraction(0)] * len(self.streams)
            if previous is None:
                return Origin([0] * len(self.streams), nothing)
            for earlier in self.stretches[: self.stretches.index(previous)]:
                earlier.mix.places(0)  # in order, so that many phases do not nest many calls
            owed = previous.mix.owed(previous.stop) if self._carries_over else nothing
            return Origin(previous.mix.places(previous.stop), owed)

        shares = [stage.shares.get(stream.name, 0) for stream in self.streams]
        return Mix(self.streams, self.totals, shares, self.recipe.share_of == "rows", origin)

    def _epochs(self) -> list[Stretch]:
        """One stretch for each epoch, all of one mix."""
        mix = self._mix(self.stages[0], None)
        size = self.stages[0].batch_size
        stretches = []
        step = 0
        start = 0
        for epoch in range((self.recipe.epochs or 1) if self.training else 1):
            stop = mix.rows_before_pass(0, epoch + 1)
            steps = (stop - start) // size if self.recipe.drop_last and self.training else -((start - stop) // size)
            stretches.append(Stretch(step, step + steps, size, mix, start, stop))
            step += steps
            start = stop
        return stretches

    def _phases(self) -> list[Stretch]:
        """One stretch for each phase. From order 2 on, a phase that keeps the shares keeps the mix too."""
        stretches: list[Stretch] = []
        ends = [stage.from_step for stage in self.stages[1:]] + [FOREVER]
        for number, (stage, end) in enumerate(zip(self.stages, ends, strict=True)):
            previous = stretches[-1] if stretches else None
            size = stage.batch_size
            if previous and self._carries_over and stage.shares == self.stages[number - 1].shares:
                mix = previous.mix
                start = previous.stop
            else:
                mix = self._mix(stage, previous)
                start = 0
            stretches.append(Stretch(stage.from_step, end, size, mix, start, start + (end - stage.from_step) * size))
        return stretches

    @functools.cached_property
    def _firsts(self) -> list[int]:
        return [stretch.first for stretch in self.stretches]

    @property
    def differs_from_order_1(self) -> bool:
        """Whether `order_version: 1` might give other steps."""
        return self._carries_over and len(self.streams) > 1 and len(self.stages) > 1

    def stretch_number(self, step: int) -> int:
        """The index in `stretches` of the one that has this step."""
        return bisect.bisect_right(self._firsts, step) - 1

    def group(self, step: int) -> range:
        """The steps whose rows are sorted together with this one's."""
        stretch = self.stretches[self.stretch_number(step)]
        first = step - (step - stretch.first) % self.bucket
        return range(first, min(first + self.bucket, stretch.end))

    def epoch(self, step: int) -> int:
        """The epoch of a step. With `steps`, that is the number of passes that the pool finished before it."""
        number = self.stretch_number(step)
        if self.by_epochs:
            return number
        if self.streams[0].name != POOL:
            return 0
        stretch = self.stretches[number]
        rows = (step - stretch.first) * stretch.batch_size if POOL in self.stages[number].shares else 0
        return stretch.mix.places(stretch.start + rows)[0] // self.streams[0].size

    def plan(self, step: int, most_rows: int) -> Steps:
        """Steps that include this one, with about `most_rows` rows: whole groups, or a part of one that is larger."""
        size = self.stretches[self.stretch_number(step)].batch_size
        if self.bucket > 1 and len(self.group(step)) * size > most_rows:
            return self.whole_group(step).part(step, max(1, most_rows // size))
        return self._plan_groups(step, most_rows)

    def whole_group(self, step: int) -> Steps:
        """The steps of the bucket group that holds `step`. The last result is kept for the next call."""
        if self._last_group is None or self._last_group.first != self.group(step).start:
            self._last_group = self._plan_groups(step, 0)
        return self._last_group

    def _plan_groups(self, step: int, most_rows: int) -> Steps:
        """Whole bucket groups from that of `step` on: as many as fit in `most_rows`, and at least one."""
        # 1. Take the groups' rows from the mix, and top up an epoch's last batch with empty rows.
        stretch = self.stretches[self.stretch_number(step)]
        first = self.group(step).start
        size = stretch.batch_size
        end = first + max(1, most_rows // (size * self.bucket)) * self.bucket
        end = min(end, stretch.end, self.group(self.steps - 1).stop)
        start, stop = (stretch.start + (edge - stretch.first) * size for edge in (first, end))
        rows = stretch.mix.rows(start, min(stop, stretch.stop))
        if stop > stretch.stop:
            rows = Rows.join([rows, Rows.empty(stop - stretch.stop)])
        if self.recipe.bucket is None:
            return Steps(first, size, rows, np.full(end - first, self.seq_len))

        # 2. Sort the rows of each group by length, which makes batches of like lengths.
        group, inside = np.divmod(np.arange(end - first), self.bucket)
        by_length = np.argsort(np.repeat(group, size) * (self.seq_len + 1) + rows.length, kind="stable")
        # 3. Permute the batches of each group.
        group *= self.bucket
        sizes = np.minimum(self.bucket, end - first - group)
        served = group + permute(inside, sizes, key(self.seed, "bucket"), first + group)
        rows = rows[by_length.reshape(-1, size)[served].reshape(-1)]
        # 4. A batch is as wide as its longest row, rounded up to a multiple of 8.
        longest = rows.length.reshape(-1, size)[:, -1]
        return Steps(first, size, rows, np.minimum(np.maximum(8, -(-longest // 8) * 8), self.seq_len))
