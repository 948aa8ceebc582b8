"""A place in a run, and the loops that move it. The loader and the adapters both serve batches through it."""

import bisect
import contextlib
import math
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import replace

from pydantic import ValidationError

from tokenloom.batch.batch import Batch
from tokenloom.batch.builder import BatchBuilder
from tokenloom.batch.prefetch import Prefetcher
from tokenloom.batch.ranks import Ranks, among_workers
from tokenloom.batch.shape import Presentation
from tokenloom.batch.tensors import Tensors
from tokenloom.batch.transform import Transform
from tokenloom.errors import TokenloomError, nearest
from tokenloom.order.assignment import Assignment
from tokenloom.recipe import Phase
from tokenloom.recipe.explain import explain
from tokenloom.sources.groups import for_groups
from tokenloom.sources.open_run import OpenRun


class Cursor:
    """The loops over a training run share its place. Each loop over another split has its own, until a seek."""

    def __init__(
        self, run: OpenRun, ranks: Ranks, presentation: Presentation, tensors: Tensors, transform: Transform | None
    ) -> None:
        self.ranks = ranks
        self.transform = transform
        self.step = 0
        """The step that a loop serves next."""
        self.sought = False
        """Whether a seek or a state has set the place since the last loop began."""
        self.may_serve_in_workers = False
        """Whether this process was given a rank of its own, although it is one of a DataLoader's workers."""
        self.is_copied = False
        """Whether a copy of the loader serves its batches."""
        self._finished = False
        self._seeks = 0
        self._prefetchers: weakref.WeakSet[Prefetcher] = weakref.WeakSet()
        self._open: tuple[OpenRun, BatchBuilder] | None = None
        self.adopt(run, presentation, tensors)

    def adopt(self, run: OpenRun, presentation: Presentation, tensors: Tensors) -> None:
        """Serves this run from now on."""
        self.close()
        shape = run.kind.shape()(run.order, run.sources, run.vocabulary)
        assignment = Assignment(run.order, self.ranks.world_size, run.kind.repeats(run.recipe))
        builder = BatchBuilder(
            shape,
            assignment,
            self.ranks.rank,
            presentation,
            tensors,
            run.cache.download_bytes,
            run.names,
            self.transform,
            run.blanking,
        )
        self._open = run, builder
        # These outlast `close`.
        self.training = run.training
        self.steps = run.order.steps
        self.end = run.order.end
        self.skipped = run.skipped

    def _opened(self) -> tuple[OpenRun, BatchBuilder]:
        if self._open is None:
            raise TokenloomError("This loader is closed. Make a new one.")
        return self._open

    @property
    def run(self) -> OpenRun:
        return self._opened()[0]

    @property
    def builder(self) -> BatchBuilder:
        return self._opened()[1]

    def seek(self, step: int) -> None:
        if self._open is not None and self.run.order.anchor is not None:
            self.run.order.check_step(step)
        self.step = step
        self.sought = True
        self._finished = False
        self._seeks += 1

    def set_shares(self, shares: Mapping[str, float | str], from_step: int | None, ramp: int) -> None:
        """Adds a phase to the run's history, unless that would change a step before the next."""
        run = self.run
        order = run.order
        if order.by_epochs:
            raise TokenloomError('set_shares adds a phase, so it needs split="train", and steps or total_tokens.')
        if self.is_copied:
            raise TokenloomError(
                "set_shares would not reach the BatchDataset of this loader, which has a copy of it. Loop over the "
                "loader itself, or put the phase in the recipe."
            )
        first = self.step and order.group(self.step - 1).stop
        given = {"from_step": first if from_step is None else from_step, "shares": dict(shares), "ramp": ramp}
        try:
            edit = Phase.model_validate(given)
        except ValidationError as error:
            raise TokenloomError(f"set_shares: {explain(error, given)}") from None
        edit = edit.model_copy(update={"shares": _normalised(edit.shares)})
        if edit.step < first and edit in run.history.edits:  # a program that has resumed makes its calls again
            return
        if edit.step < first:
            why = "have been served" if first == self.step else "have been served, or are in their bucket group"
            raise TokenloomError(f"set_shares: the steps before {first:,} {why}. Give from_step={first} or later.")
        if isinstance(edit.ramp, str) or not edit.shares:
            raise TokenloomError("set_shares takes the share of at least one source, and a ramp in steps.")
        for name in for_groups(edit, run.opened).shares.keys() - run.recipe.sources.keys():
            raise TokenloomError(f'set_shares: no source is named "{name}". {nearest(name, run.recipe.sources):.300}')
        # Nor is a repeated call for a later step recorded twice.
        history = replace(run.history, edits=(*(one for one in run.history.edits if one != edit), edit))
        with order.lock:
            run.follow(history, run.order_with(history))

    def loop(self, builder: BatchBuilder) -> Iterator[Batch]:
        """The rest of the run. `builder` is its own, or one that presents the same steps in another form."""
        if not self.training and (not self.sought or self.step == self.steps):
            self.step = 0
        elif self._finished:
            raise TokenloomError(
                f"This run has served its {self.steps:,} steps. For more passes set epochs in the recipe, and loop "
                "once or over loader.epoch(e). To serve the same batches again, call loader.seek(0)."
            )
        self.sought = False
        return self._serve(builder, self.steps)

    def epoch(self, epoch: int) -> Iterator[Batch]:
        """One epoch, or what a seek has left of it."""
        first, end = self._steps_of_epoch(epoch)
        if not (self.sought and self.step >= first):
            self.step = first
            self._finished = False
        self.sought = self.sought and self.step >= end
        return self._serve(self.builder, end)

    def _steps_of_epoch(self, epoch: int) -> tuple[int, int]:
        order = self.run.order
        if order.by_epochs:
            epochs = order.steps_of_epochs()
            if not 0 <= epoch < len(epochs):
                raise TokenloomError(f"There is no epoch {epoch}: the run has {len(epochs)}. Raise epochs.")
            return epochs[epoch].start, min(epochs[epoch].stop, self.steps)
        epoch_of = self.builder.epoch
        bound = 1
        while bound < self.end and epoch_of(bound) <= epoch:
            bound *= 2
        steps = range(min(bound, self.end))
        first, end = (bisect.bisect_left(steps, number, key=epoch_of) for number in (epoch, epoch + 1))
        if epoch < 0 or first == self.end:
            raise TokenloomError(f"There is no epoch {epoch} within the run's steps. Raise steps.")
        return min(max(first, order.first), end), end

    def _serve(self, builder: BatchBuilder, end: int) -> Iterator[Batch]:
        """Checks at once, and not when the first batch is asked for."""
        self.ranks.check()
        if among_workers() and not self.may_serve_in_workers:
            raise TokenloomError(
                "Each of a DataLoader's workers would serve all of this loader's batches. Give the DataLoader a "
                "tokenloom.adapters.BatchDataset, which divides them."
            )
        return self._batches(builder, self.step, self._seeks, end)

    def _batches(self, builder: BatchBuilder, place: int, seeks: int, end: int) -> Iterator[Batch]:
        order = builder.shape.run

        def served_from(step: int) -> int | None:
            step = order.served_from(step)
            return step if step < end else None

        last = self.steps - 1
        while last in self.skipped:
            last -= 1
        downloads = any(source.fetches_blocks for source in builder.shape.sources)
        prefetcher = Prefetcher(
            builder.build, lambda step: served_from(step + 1), downloads, always=self.transform is not None
        )
        edition = order.edition
        with contextlib.closing(prefetcher):
            self._prefetchers.add(prefetcher)
            while (step := served_from(self.step if self.training or seeks != self._seeks else place)) is not None:
                if self._opened()[1].shape is not builder.shape:
                    raise TokenloomError("A state was loaded that this loop does not follow. Load it before the loop.")
                if edition != order.edition:
                    prefetcher.close()  # which drops what it has made ahead
                    edition = order.edition
                batch = builder.deliver(prefetcher.get(step))
                self.step = place = step + 1
                seeks = self._seeks
                if step == last and end == self.steps:  # the caller may never ask for another
                    self._finished = self.training
                yield batch
        self.step = max(self.step, end)
        self._finished = self.training and self.step == self.steps

    def close(self) -> None:
        for prefetcher in list(self._prefetchers):
            prefetcher.close()
        if self._open is not None:
            self._open[1].close()
        self._open = None


def _normalised(shares: Mapping[str, float | str]) -> dict[str, float | str]:
    """Shares from a softmax in float32 miss a sum of 1 by more than those of a recipe may."""
    total = math.fsum(share for share in shares.values() if not isinstance(share, str))
    if not 1e-12 < abs(total - 1) < 1e-6:
        return dict(shares)
    return {name: share if isinstance(share, str) else share / total for name, share in shares.items()}
