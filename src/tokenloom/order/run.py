"""Plans a whole run: which rows make up each step, through epochs, phases and buckets."""

import bisect
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tokenloom.arrays import Ints
from tokenloom.errors import TokenloomError
from tokenloom.forks import fork_safe_rlock
from tokenloom.hashing import key
from tokenloom.order.layout import Layout
from tokenloom.order.mix import Mix
from tokenloom.order.permutations import permute
from tokenloom.order.schedule import ONE, POOL, Level, Schedule, Stage
from tokenloom.order.stream import Rows
from tokenloom.order.streams import Anchor, Streams
from tokenloom.order.timetable import FOREVER as FOREVER
from tokenloom.order.timetable import Length
from tokenloom.recipe import Recipe
from tokenloom.recipe.keys import MOST_ROWS


@dataclass(frozen=True)
class Stretch(Level):
    """Steps of one level and one epoch. They take rows start:stop of one mix, `batch_size` at a time.

    `end` is the step after its last, whatever `steps` says.
    """

    mix: Mix
    start: int
    stop: int
    epoch: int = 0
    """Only in a run by epochs."""

    @property
    def seq_len(self) -> int:
        return self.stage.length.seq_len

    def row_at(self, step: int) -> int:
        """The rows of its mix that come before a step."""
        return min(self.start + (step - self.first) * self.batch_size, self.stop)


class Steps:
    """Some consecutive steps, with their rows over all ranks."""

    def __init__(self, first: int, batch_size: int, rows: Rows | Callable[[int, int], Rows], widths: Ints) -> None:
        """`rows` may be a function that gives those from one number to another, which is called if they are needed."""
        self.first = first
        self.batch_size = batch_size
        self.widths = widths
        self._rows = rows

    @property
    def end(self) -> int:
        """The step after the last of these."""
        return self.first + len(self.widths)

    @property
    def size(self) -> int:
        """The number of their rows."""
        return len(self.widths) * self.batch_size

    @property
    def rows(self) -> Rows:
        if not isinstance(self._rows, Rows):
            self._rows = self._rows(0, self.size)
        return self._rows

    def part(self, first: int, count: int) -> "Steps":
        """At most `count` steps from step `first`."""
        at = first - self.first
        widths = self.widths[at : at + count]
        start = at * self.batch_size
        stop = start + len(widths) * self.batch_size
        rows = self._rows
        return Steps(first, self.batch_size, rows[start:stop] if isinstance(rows, Rows) else rows(start, stop), widths)


class Run:
    """Maps each step to its rows over all ranks. Threads that share one hold its `lock`."""

    def __init__(
        self,
        recipe: Recipe,
        layouts: dict[str, Layout],
        training: bool,
        streams: Streams,
        anchor: Anchor | None = None,
        first: int = 0,
    ) -> None:
        """`recipe` is in steps. Outside training all sources are in the pool, and the run is one epoch.

        A run from which sources were removed begins at step `first`, where its `anchor` is.
        """
        assert recipe.seq_len and recipe.batch_size
        self.lock = fork_safe_rlock()
        self.edition = 0
        """Rises with each edit of its future. What was planned under an earlier one is void."""
        self.refusal: str | None = None
        """Why it can serve no step as yet."""
        self.recipe = recipe
        self.training = training
        self.anchor = anchor
        self.first = first
        self.names = list(layouts)
        self.layouts = list(layouts.values())
        self.seed = recipe.seed if training else 0
        self.bucket = recipe.bucket or 1
        self.all_streams = streams
        if training:
            schedule = Schedule(recipe, layouts, streams.size_of, first)
            self.stages = schedule.stages
            levels = schedule.levels
        else:
            size = recipe.batch_size
            length = Length(recipe.seq_len, recipe.seq_len)
            stage = Stage(from_step=0, batch_size=size, shares={POOL: ONE}, length=length, pool=(*layouts,), ramps={})
            self.stages = [stage]
            levels = [Level(0, FOREVER, size, stage.shares, stage)]
        for before, stage in itertools.pairwise([self.stages[0], *self.stages]):
            streams.check_pool(before, stage)
        self.streams = [streams.open(name, self.stages[0].length, own)[0] for name, own in streams.members.items()]
        """Each with all the sources that it will have, at the first length."""
        self._carries_over = recipe.order_version >= 2
        self.by_epochs = not training or recipe.steps is None
        self.stretches = self._stretches(levels)
        self._firsts = [stretch.first for stretch in self.stretches]
        self.steps = self.stretches[-1].end
        """FOREVER for a run without an end."""
        if not self.by_epochs and isinstance(recipe.steps, int):
            self.steps = recipe.steps
        self.seq_len = max(stretch.seq_len for stretch in self.stretches)
        """That of its longest rows."""
        self.batch_sizes = list(dict.fromkeys(stretch.batch_size for stretch in self.stretches))
        self.end = min(self.steps, (1 << 56) // (max(self.batch_sizes) * self.seq_len))
        """Even an endless run ends where its tokens could no longer be counted in 64 bits."""
        self._last_group: Steps | None = None
        if recipe.bucket is not None:
            self._check_groups()

    def become(self, other: "Run") -> None:
        """Takes the schedule of another run over the same streams, so that all who hold this one follow the edit."""
        with self.lock:
            vars(self).update(vars(other), lock=self.lock, edition=self.edition + 1)

    def _check_groups(self) -> None:
        """Refuses a `bucket` that would sort too many rows together."""
        for stretch in self.stretches:
            rows = min(self.bucket, stretch.end - stretch.first) * stretch.batch_size
            if rows > MOST_ROWS and stretch.first < self.steps:
                most = MOST_ROWS // max(self.batch_sizes)
                raise TokenloomError(
                    f"bucket: at most {MOST_ROWS:,} rows are sorted together, and {self.bucket:,} batches would be "
                    f"{rows:,}. Set bucket: {most} or less."
                )

    def _stretches(self, levels: list[Level]) -> list[Stretch]:
        """One for each level. In a run by epochs, a level also ends a stretch with each epoch."""
        stretches: list[Stretch] = []
        epochs = (self.recipe.epochs or 1) if self.training else 1
        drops_last = self.recipe.drop_last and self.training
        epoch = 0
        for level in levels:
            if epoch == epochs:
                break
            mix, start = self._mix(level, stretches[-1] if stretches else None)
            size = level.batch_size
            step = level.first
            while step < level.end and epoch < epochs:
                end = level.end
                stop = start + (end - step) * size
                ends_epoch = False
                if self.by_epochs:
                    rows = mix.rows_before_pass(0, epoch + 1) - start
                    steps = rows // size if drops_last else -(-rows // size)
                    if ends_epoch := step + steps <= end:
                        end = step + steps
                        stop = start + rows
                stretches.append(Stretch(step, end, size, level.shares, level.stage, mix, start, stop, epoch))
                epoch += ends_epoch
                step = end
                start = stop
        return stretches

    def _mix(self, level: Level, previous: Stretch | None) -> tuple[Mix, int]:
        """A level's mix, and its first row there. From order 2 on, a phase that changes no stream keeps the mix."""
        if previous is None:
            return self.all_streams.first_mix(level), 0
        before = previous.stage
        carries_over = self._carries_over or not level.starts_stage
        if self.anchor is not None and level.first == self.anchor.step:
            return self.all_streams.anchored_mix(level, before, self.anchor, carries_over), 0
        is_alike = (level.shares, level.stage.length, level.stage.pool) == (previous.shares, before.length, before.pool)
        if carries_over and is_alike and not level.restarts:
            return previous.mix, previous.stop
        return self.all_streams.next_mix(level, before, previous.mix, previous.stop, carries_over), 0

    @property
    def skipped(self) -> frozenset[int]:
        """The steps that loops leave out."""
        return self.recipe.skip_steps if self.training else frozenset()

    @property
    def differs_from_order_1(self) -> bool:
        """Whether `order_version: 1` might give other steps."""
        return self._carries_over and len(self.streams) > 1 and len(self.stages) > 1

    def served_from(self, step: int) -> int:
        """The first step from this one on that is not skipped."""
        skipped = self.skipped
        while step in skipped:
            step += 1
        return step

    def stretch_number(self, step: int) -> int:
        """The index in `stretches` of the one that has this step."""
        return bisect.bisect_right(self._firsts, step) - 1

    def stretch(self, step: int) -> Stretch:
        return self.stretches[self.stretch_number(step)]

    def stretches_of(self, first: int, end: int) -> list[Stretch]:
        """Those that have any of steps first:end."""
        return self.stretches[self.stretch_number(first) : self.stretch_number(end - 1) + 1] if first < end else []

    def group(self, step: int) -> range:
        """The steps whose rows are sorted together with this one's."""
        stretch = self.stretch(step)
        first = step - (step - stretch.first) % self.bucket
        return range(first, min(first + self.bucket, stretch.end))

    def epoch(self, step: int) -> int:
        """The epoch of a step. With `steps`, that is the number of passes that the pool finished before it."""
        step = max(step, self.first)
        stretch = self.stretch(step)
        if self.by_epochs:
            return stretch.epoch
        if not stretch.stage.pool:
            return 0
        mix = stretch.mix
        return mix.origin.courses[0].pass_at(mix.places(stretch.row_at(step) if POOL in stretch.shares else 0)[0])

    def steps_of_epochs(self) -> list[range]:
        """The steps of each epoch, in a run by epochs."""
        epochs = (list(own) for _, own in itertools.groupby(self.stretches, lambda stretch: stretch.epoch))
        return [range(own[0].first, own[-1].end) for own in epochs]

    def streams_served(self, step: int) -> set[str]:
        """The names of the streams that have had a share before a step."""
        anchor = self.anchor or Anchor(0, {})
        return {
            *anchor.standings,
            *(name for stretch in self.stretches_of(anchor.step, step) for name in stretch.shares),
        }

    def sources_served(self, step: int) -> list[str]:
        """The sources that those streams have had by then."""
        served = self.streams_served(step)
        pool = self.stretch(step - 1).stage.pool if POOL in served else ()
        return [*pool, *(name for name in self.all_streams.members if name in served and name != POOL)]

    def last_rest(self, step: int) -> int:
        """The last step before this one at which a stream lost its share. Without any, the run's `first`."""
        pairs = itertools.pairwise(self.stretches_of(self.first, step))
        return max((one.first for before, one in pairs if before.shares.keys() - one.shares.keys()), default=self.first)

    def anchor_at(self, step: int) -> Anchor:
        """Where the streams stand before a step."""
        if self.anchor is not None and step == self.anchor.step:
            return self.anchor
        stretch = self.stretch(step - 1)
        with self.lock:
            return self.all_streams.anchor(step, stretch.mix, stretch.row_at(step), self.streams_served(step))

    def check_step(self, step: int) -> None:
        """Raises for a step that cannot be served without a source that is gone."""
        if self.refusal is not None:
            raise TokenloomError(self.refusal)
        if step < self.first:
            raise TokenloomError(
                f"Step {step:,} needs a source that has been removed. The run goes on from step {self.first:,}."
            )

    def plan(self, step: int, most_rows: int) -> Steps:
        """Steps that include this one, with about `most_rows` rows: whole groups, or a part of one that is larger."""
        self.check_step(step)
        size = self.stretch(step).batch_size
        if self.bucket > 1 and len(self.group(step)) * size > most_rows:
            return self.whole_group(step).part(step, max(1, most_rows // size))
        return self._plan_groups(step, most_rows)

    def plan_places(self, step: int, count: int, places: Ints, most_rows: int) -> tuple[Steps, Rows, Ints] | None:
        """At most `count` steps from this one, only the rows at these rising places of each, and each step's targets.

        It looks at about `most_rows` other rows at most. None where that would save nothing over `plan`.
        """
        self.check_step(step)
        stretch = self.stretch(step)
        mix = stretch.mix
        size = stretch.batch_size
        start = stretch.row_at(step)
        count = min(count, min(stretch.end, self.steps) - step, (stretch.stop - start) // size)
        if self.recipe.bucket is not None or count < 2:
            return None
        measured = mix.rows_to_measure(start, start + count * size)
        if measured is None or 2 * measured > count * size:
            return None
        count = max(1, min(count, count * most_rows // max(1, measured)))

        def rows(low: int, high: int) -> Rows:
            with self.lock:
                return mix.rows(start + low, start + high)

        edges = size * np.arange(count + 1)
        own, targets = mix.some_rows(start, start + count * size, (edges[:-1, None] + places).reshape(-1), edges)
        return Steps(step, size, rows, np.full(count, stretch.seq_len)), own, targets

    def whole_group(self, step: int) -> Steps:
        """The steps of the bucket group that holds `step`. The last result is kept for the next call."""
        if self._last_group is None or self._last_group.first != self.group(step).start:
            self._last_group = self._plan_groups(step, 0)
        return self._last_group

    def _plan_groups(self, step: int, most_rows: int) -> Steps:
        """Whole bucket groups from that of `step` on: as many as fit in `most_rows`, and at least one."""
        # 1. Take the groups' rows from the mix, and top up an epoch's last batch with empty rows.
        stretch = self.stretch(step)
        first = self.group(step).start
        size = stretch.batch_size
        end = first + max(1, most_rows // (size * self.bucket)) * self.bucket
        end = min(end, stretch.end, self.group(self.steps - 1).stop)
        start, stop = (stretch.start + (edge - stretch.first) * size for edge in (first, end))
        rows = stretch.mix.rows(start, min(stop, stretch.stop))
        if stop > stretch.stop:
            rows = Rows.join([rows, Rows.empty(stop - stretch.stop)])
        if self.recipe.bucket is None:
            return Steps(first, size, rows, np.full(end - first, stretch.seq_len))

        # 2. Sort the rows of each group by length, which makes batches of like lengths.
        group, inside = np.divmod(np.arange(end - first), self.bucket)
        by_length = np.argsort(np.repeat(group, size) * (self.seq_len + 1) + rows.length, kind="stable")
        # 3. Permute the batches of each group.
        group *= self.bucket
        sizes = np.minimum(self.bucket, end - first - group)
        served = group + permute(inside, sizes, key(self.seed, "bucket"), first + group)
        rows = rows[by_length.reshape(-1, size)[served].reshape(-1)]
        # 4. A batch is as wide as its longest row, rounded up to a multiple of 8 and of `align`.
        unit = math.lcm(8, self.recipe.align)
        longest = rows.length.reshape(-1, size)[:, -1]
        return Steps(first, size, rows, np.minimum(np.maximum(unit, -(-longest // unit) * unit), stretch.seq_len))
