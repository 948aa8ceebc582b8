"""Builds one rank's batch for any step."""

import copy
import weakref
from dataclasses import replace
from typing import Any

import numpy as np

from tokenloom.arrays import Array, Ints
from tokenloom.batch.batch import Batch
from tokenloom.batch.blanking import Blanking, Marks, emptied
from tokenloom.batch.edits import Edits
from tokenloom.batch.place import BatchPlace
from tokenloom.batch.sequences import Sequences
from tokenloom.batch.shape import BatchShape, Presentation
from tokenloom.batch.step_plan import StepPlan
from tokenloom.batch.tensors import Tensors
from tokenloom.batch.transform import Transform, Transformed
from tokenloom.batch.unpacked import Unpacked
from tokenloom.order.assignment import Assignment
from tokenloom.order.run import Steps
from tokenloom.order.stream import EMPTY, Rows

# A plan starts at one step and grows while steps follow each other, up to this many rows over all ranks and this
# many tokens on this one.
_MOST_ROWS = 1 << 16
_MOST_TOKENS = 1 << 24
# From this many ranks on, finding one's own rows in the mix is quicker than merging all.
_MANY_RANKS = 32
# A step this soon after a plan's end counts as following it, since some steps may be skipped.
_MAX_SKIPPED_STEPS = 16


class BatchBuilder:
    """Plans steps, keeps the latest plans, and has the shape's formatter write each batch. Safe in several threads."""

    def __init__(
        self,
        shape: BatchShape,
        assignment: Assignment,
        rank: int,
        presentation: Presentation,
        tensors: Tensors,
        download_bytes: int,
        source_names: list[str],
        transform: Transform | None,
        blanking: Blanking | None = None,
    ) -> None:
        """`source_names` are those of the whole recipe, of which the shape's run may have only some."""
        self.shape = shape
        self.assignment = assignment
        self.presentation = presentation
        self.tensors = tensors
        self.formatter = shape.formatter(presentation)
        self._run = shape.run
        self._rank = rank
        self._blanking = blanking
        numbers = {name: number for number, name in enumerate(source_names)}
        self._source_ids = np.array([*(numbers[name] for name in self._run.names), EMPTY], np.int64)
        self._lock = self._run.lock
        self._plans: list[StepPlan] = []
        plan = weakref.WeakMethod(self._plan)  # so that downloads end when a loader is let go

        def plan_ahead(step: int, before: StepPlan) -> StepPlan | None:
            method = plan()
            return None if method is None else method(step, before)

        self._downloads = shape.block_prefetcher(plan_ahead, download_bytes)
        self.transform = transform
        self._host: BatchBuilder | None = None
        """Writes the batches that the transform is given: in the loader's own format and arrays, and on no device."""
        if transform is not None:
            self._host = self.presenting(presentation, tensors.on_host())

    def presenting(self, presentation: Presentation, tensors: Tensors) -> "BatchBuilder":
        """A builder of the same steps in another format. It shares this one's open files and its lock."""
        other = copy.copy(self)
        other.presentation = presentation
        other.tensors = tensors
        other.formatter = self.shape.formatter(presentation)
        if self._host is not None and presentation.format == self._host.presentation.format:
            other._host = self._host.presenting(presentation, self._host.tensors)
        return other

    def build(self, step: int) -> Batch:
        """The batch, not yet on its device."""
        for plan in self._plans:
            if 0 <= step - plan.steps.first < len(plan.widths) and plan.edition == self._run.edition:
                break
        else:
            plan = self._plan_containing(step)
        start = (step - plan.steps.first) * plan.per_step
        if self.transform is not None:
            return self._transformed(self.transform, plan, step, start)
        return self.part(plan, step, start, start + plan.per_step)

    def _transformed(self, transform: Transform, plan: StepPlan, step: int, start: int) -> Batch:
        """The batch as the transform leaves it, with the step's counts brought up to date."""
        assert self._host is not None
        # 1. Call the function, and bring its batch into this builder's format.
        done = transform.apply(self._host.part(plan, step, start, start + plan.per_step))
        batch = done.batch
        if self.presentation.format != self._host.presentation.format:
            arrays, unpacked = self._write(plan, step, start, start + plan.per_step)
            batch = Batch(arrays)
            batch.step = step
            batch.place = BatchPlace(self, plan, start, start + plan.per_step, unpacked)
            transform.carry_over(done, batch)
        assert batch.place is not None
        batch.place = replace(batch.place, builder=self)
        # 2. Count the step's targets again. A `num_items_in_batch` that the function has changed is left to it.
        at = step - plan.steps.first
        gained, gained_weight = self._gained_on_all_ranks(transform, done, plan)
        batch.edits = Edits(
            num_targets=plan.targets[at] + gained,
            has_other_targets=bool(gained or done.gained),
            has_other_bounds=any("cu_seq_lens" in key for key in done.changed),
        )
        items = plan.items[at]
        if (gained or gained_weight) and np.allclose(float(batch.get("num_items_in_batch", 0)), items, 1e-6, 0):
            ranks = self.assignment.world_size
            if self.shape.weights is None:
                batch["num_items_in_batch"] = max(1, batch.num_targets) / ranks
            else:
                left = items + gained_weight / ranks
                batch["num_items_in_batch"] = left if batch.num_targets and left > 0 else 1 / ranks
        self.tensors.stage_any(batch)
        return batch

    def _gained_on_all_ranks(self, transform: Transform, done: Transformed, plan: StepPlan) -> tuple[int, float]:
        """The targets and the weight that the transform adds to a step. Ranks never communicate, so each calls it for
        all."""
        assert self._host is not None
        step = done.batch.step
        ranks = self.assignment.world_size
        if transform.recount is False:
            return 0, 0.0
        if transform.recount is None:
            if (done.gained or done.gained_weight) and ranks > 1:
                what = "number of targets" if done.gained else "sum of loss_weights"
                raise transform.error(
                    step,
                    f"changed the {what}, and each of {ranks} ranks needs the count of all to weigh its "
                    "loss. Pass recount=True to have each rank call it on all ranks' rows, or recount=False to divide "
                    "by the count from before it.",
                )
            return done.gained, done.gained_weight
        gained = 0
        gained_weight = 0.0
        for rank in range(ranks):
            one = done
            if rank != self._rank:
                with self._lock:
                    theirs = self._plan_of(plan.steps.part(step, 1), rank)
                one = transform.apply(self._host.part(theirs, step, 0, theirs.per_step))
            gained += one.gained
            gained_weight += one.gained_weight
        return gained, gained_weight

    def part(self, plan: StepPlan, step: int, start: int, stop: int) -> Batch:
        """A batch of `plan.own[start:stop]`, which lie in this step."""
        arrays, unpacked = self._write(plan, step, start, stop)
        batch = Batch(arrays)
        batch.step = step
        batch.place = BatchPlace(self, plan, start, stop, unpacked)
        self.tensors.stage(batch)
        return batch

    def _write(self, plan: StepPlan, step: int, start: int, stop: int) -> tuple[dict[str, Any], Unpacked | None]:
        arrays, unpacked = self.formatter.write(plan, step, start, stop)
        if self._blanking and step in plan.blanked_steps:
            marks = self._blanking.marks(plan.own[start:stop], step, unpacked)
            self._blanking.write(arrays, marks, self.shape.sides, self.presentation)
        return arrays, unpacked

    def blank_marks(self, rows: Rows, step: int, unpacked: Unpacked | None = None) -> Marks | None:
        """What a phase's `exclude` takes from each segment of these rows. None if no phase has begun to."""
        if self._blanking is None or step < self._blanking.first_step:
            return None
        return self._blanking.marks(rows, step, unpacked)

    def deliver(self, batch: Batch) -> Batch:
        """Moves a batch to the loader's device."""
        if self.tensors.device is not None:
            self.tensors.send(batch)
        return batch

    def epoch(self, step: int) -> int:
        with self._lock:
            return self._run.epoch(step)

    def epoch_in(self, plan: StepPlan, step: int) -> int:
        """The epoch of a step. Each costs a seek of the mix, so this bisects the plan and caches the results."""
        known = plan.epochs
        low = plan.steps.first
        high = plan.steps.end - 1
        while True:
            known.update({end: self.epoch(end) for end in (low, high) if end not in known})
            if step in known or known[low] == known[high]:
                return known.get(step, known[low])
            middle = (low + high) // 2
            if step <= middle:
                high = middle
            else:
                low = middle

    def text_bytes(self, rows: Rows, step: int, unpacked: Unpacked | None = None) -> Ints:
        """The bytes of text under the targets that each of these rows has at this step."""
        with self._lock:
            sizes = self.shape.text_bytes(rows, unpacked)
            if self._blanking and (marks := self.blank_marks(rows, step, unpacked)):
                assert isinstance(self.shape, Sequences)
                for source_id, owners, starts, stops in self._blanking.lost_ranges(marks):
                    np.subtract.at(sizes, owners, self.shape.bytes_between(source_id, starts, stops))
            return sizes

    def close(self) -> None:
        if self._downloads:
            self._downloads.close()

    def _plan_containing(self, step: int) -> StepPlan:
        """Makes and keeps a plan for a step that no kept plan contains."""
        before = next((plan for plan in self._plans if 0 <= step - plan.steps.end < _MAX_SKIPPED_STEPS), None)
        plan = (self._downloads and self._downloads.planned(step)) or self._plan(step, before)
        # Two are kept, so that a look at another step does not cost a running loop its plan.
        self._plans = [plan, *self._plans[:1]]
        if self._downloads:
            self._downloads.reached(plan, onward=before is not None)
        return plan

    def _plan(self, step: int, before: StepPlan | None) -> StepPlan:
        """Plans from `step` on: one step, or a growing number of them if it follows the plan `before`."""
        ranks = self.assignment.world_size
        growth = 0 if before is None else 4 if self._downloads is None else self._downloads.growth(before)
        max_rows = min(growth * (before.steps.size if before else 0), _MOST_TOKENS // self._run.seq_len * ranks)
        with self._lock:
            plan = self._plan_own_rows(step, max_rows) if ranks >= _MANY_RANKS else None
            return plan or self._plan_of(self._run.plan(step, min(max_rows, _MOST_ROWS)), self._rank)

    def _plan_own_rows(self, step: int, max_rows: int) -> StepPlan | None:
        """Plans steps without the other ranks' rows, where this rank needs only the number of their targets."""
        size = self._run.stretch(step).batch_size
        count = min(max_rows, _MOST_ROWS * self.assignment.world_size) // size
        if self._blanking:
            count = min(count, self._blanking.first_step - step)
        if self.shape.weights is not None or (places := self.assignment.fixed_places(size, self._rank)) is None:
            return None
        if (found := self._run.plan_places(step, count, places, _MOST_ROWS)) is None:
            return None
        steps, rows, targets = found
        return self._located(steps, rows, targets, targets, [])

    def _plan_of(self, steps: Steps, rank: int) -> StepPlan:
        """Finds one rank's rows of these steps. The caller holds the lock."""
        rows = self.assignment.rows_of(steps, rank)
        per_step = self.assignment.rows_per_rank(steps.batch_size)
        # 1. Find what is blanked. A row that is no sequence goes whole, and `steps` keeps it for the batch's widths.
        counted = steps
        lost = self._blanking.losses(steps) if self._blanking and steps.end > self._blanking.first_step else None
        if self._blanking and lost and not self.shape.sides:
            own = self._blanking.marks(rows, steps.first + np.arange(len(rows)) // per_step)
            rows = emptied(rows, own.table.row[own.is_blank])
            left = emptied(steps.rows, np.flatnonzero(lost.targets))
            counted = Steps(steps.first, steps.batch_size, left, steps.widths)
            lost = None
        # 2. Count each step's targets and their weights, on all ranks.
        targets = _of_steps(counted.rows.targets, steps)
        totals = targets if self.shape.weights is None else self.shape.weights.of_steps(counted)
        blanked_steps = []
        if lost:
            targets = targets - _of_steps(lost.targets, steps)
            totals = np.where(targets > 0, totals - _of_steps(lost.weights, steps), 0)
            blanked_steps = (steps.first + np.flatnonzero(_of_steps(lost.inputs + lost.targets, steps))).tolist()
        return self._located(steps, rows, targets, totals, blanked_steps)

    def _located(self, steps: Steps, rows: Rows, targets: Ints, totals: Array, blanked_steps: list[int]) -> StepPlan:
        """`targets` and `totals` have each step's number of targets and their weight, on all ranks."""
        return StepPlan(
            steps=steps,
            own=rows,
            per_step=self.assignment.rows_per_rank(steps.batch_size),
            located=self.shape.locate(rows),
            widths=steps.widths.tolist(),
            targets=targets.tolist(),
            items=(np.where(totals > 0, totals, 1) / self.assignment.world_size).tolist(),
            source_ids=self._source_ids,
            edition=self._run.edition,
            blanked_steps=frozenset(blanked_steps),
        )


def _of_steps(values: Array, steps: Steps) -> Array:
    """Each step's sum of a value that each row has."""
    return values.reshape(-1, steps.batch_size).sum(axis=1)
