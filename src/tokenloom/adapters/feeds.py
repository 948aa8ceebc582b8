"""Iterables that give trainers a loader's steps as a fixed number of micro-batches each, with a length.

Neither feed is a DataLoader, so no framework divides it among the ranks again.
"""

from collections.abc import Callable, Iterator
from typing import Any

from tokenloom.adapters.served import Served
from tokenloom.batch.batch import Batch
from tokenloom.errors import TokenloomError
from tokenloom.kinds.kind import SEQUENCES
from tokenloom.loader import Loader


def rows_per_rank(loader: Loader) -> list[int]:
    """The rows of a step on each rank, for each of its batch sizes."""
    return list(map(loader.cursor.builder.assignment.rows_per_rank, loader.cursor.run.order.batch_sizes))


def holds_tokens(loader: Loader) -> bool:
    """Whether each row is one token sequence."""
    return loader.cursor.run.kind.batches == SEQUENCES


def _unchanged(micro: Batch) -> Batch:
    return micro


def _micro_batches(batch: Batch, parts: int) -> list[Batch]:
    return [batch] if parts == 1 else batch.split(parts)


def _total_weight(batch: Batch, world_size: int) -> float:
    """What the targets of a step weigh, on all ranks."""
    assert batch.place is not None
    if batch.place.builder.shape.weights is None or not batch.num_targets:
        return batch.num_targets
    return float(batch["num_items_in_batch"]) * world_size


class TrainingFeed:
    """The rest of a run as one epoch of a trainer, which has taken `done` optimizer steps before it.

    The place in the run follows from the trainer's count of steps, never from what it has fetched. With `averaged`,
    for a trainer that takes the mean of the micro-batches' losses, `num_items_in_batch` makes up for that.
    """

    def __init__(self, loader: Loader, parts: int, setting: str, done: int, averaged: bool = False) -> None:
        if not loader.cursor.training:
            raise TokenloomError(f'Training needs split="train" (got a loader of "{loader.cursor.run.split}").')
        if parts > (rows := min(rows_per_rank(loader))):
            raise TokenloomError(
                f"{setting} is {parts}, and a step has only {rows} rows on each of {loader.world_size} ranks. The "
                f"recipe's batch_size counts all the rows of an optimizer step: raise it, or lower {setting}."
            )
        self.loader = loader
        self.parts = parts
        self._done = done
        self._averaged = averaged
        self.builder = loader.cursor.builder
        """An adapter may replace it with one that presents the same steps in another format."""
        self.convert: Callable[[Batch], Any] = _unchanged
        """Turns each micro-batch into what the trainer takes."""
        self._served = Served.of(loader)
        self.steps = None if self._served.count is None else done + self._served.count
        """The trainer's step count at the end of the run, or None for an endless run."""

    def stop_at(self, max_steps: int) -> None:
        """Gives an endless run the trainer's `max_steps` as its length. Raises if a finite run is shorter."""
        if self.steps is None:
            self.steps = max_steps
        elif max_steps > self.steps:
            raise TokenloomError(
                f"max_steps is {max_steps:,}, and the recipe gives {self.steps:,} steps, so the trainer would serve "
                "them again. Raise steps or epochs in the recipe, or lower max_steps."
            )

    def __len__(self) -> int:
        if self.steps is None:
            raise TypeError("A run with steps: forever has no length.")
        return self.steps * self.parts

    def __iter__(self) -> Iterator[Batch]:
        self.loader.seek(self._served.first)
        for batch in self.loader.cursor.loop(self.builder):
            for micro in _micro_batches(batch, self.parts):
                if self._averaged and holds_tokens(self.loader):
                    items = batch.get("num_items_in_batch", max(1, batch.num_targets) / self.loader.world_size)
                    micro["num_items_in_batch"] = items / self.parts
                yield self.convert(micro)

    def state(self, steps: int) -> dict[str, Any]:
        """The loader's state when the trainer has taken this many steps."""
        return self.loader.cursor.run.state_at(self._served.after(steps - self._done))

    def ends_epoch(self, steps: int) -> bool:
        """Whether the recipe starts another epoch when the trainer has taken this many steps."""
        if self.steps is not None and steps >= self.steps:
            return False
        epoch_of = self.loader.cursor.builder.epoch
        served = steps - self._done
        return epoch_of(self._served.step(served - 1)) != epoch_of(self._served.step(served))


class EvaluationFeed:
    """A whole split in micro-batches of at most `rows` rows.

    Trainers report the plain mean of the losses of all batches and ranks. So every micro-batch has the same
    `num_items_in_batch`, the mean of their targets, which makes that figure the loss per target of the split.
    """

    def __init__(self, loader: Loader, rows: int) -> None:
        if loader.cursor.training:
            raise TokenloomError('Evaluation needs a loader with a split other than "train". Pass split="validation".')
        self.loader = loader
        self.parts = -(-rows_per_rank(loader)[0] // rows)
        self.builder = loader.cursor.builder
        self.convert: Callable[[Batch], Any] = _unchanged

    def __len__(self) -> int:
        return len(self.loader) * self.parts

    @property
    def rows(self) -> int:
        """The rows that it serves on all ranks, without the empty ones that top up a step."""
        return self.loader.cursor.run.order.stretches[0].row_at(len(self.loader))

    def __iter__(self) -> Iterator[Batch]:
        loader = self.loader
        loader.cursor.sought = False  # the whole split, wherever the loader stands
        weight = sum(_total_weight(batch, loader.world_size) for batch in loader) if holds_tokens(loader) else 0
        items = (weight or 1) / len(self) / loader.world_size
        for batch in loader.cursor.loop(self.builder):
            for micro in _micro_batches(batch, self.parts):
                if holds_tokens(loader):
                    micro["num_items_in_batch"] = items
                yield self.convert(micro)
