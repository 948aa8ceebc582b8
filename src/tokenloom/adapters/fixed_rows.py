"""Serves a loader's steps as micro-batches of a fixed number of rows, as torchtitan and Megatron take them."""

import bisect
import collections
import weakref
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, cast

import torch

from tokenloom.adapters.feeds import holds_tokens
from tokenloom.adapters.served import Served
from tokenloom.batch.batch import Batch
from tokenloom.batch.fill import IGNORE
from tokenloom.batch.weights import LOSS_WEIGHTS
from tokenloom.errors import TokenloomError, printable
from tokenloom.loader import Loader
from tokenloom.recipe import RecipeLike, load_recipe

_SET_BY_TRAINER = ("split", "only", "rank", "world_size", "model", "format", "tensors", "device")
_FOR_LOADER = ("prepare", "augment", "transform", "recount")


@dataclass(frozen=True)
class MicroBatch:
    """Tensors of shape (rows, width) on the CPU."""

    inputs: torch.Tensor
    targets: torch.Tensor
    positions: torch.Tensor

    @classmethod
    def empty(cls, rows: int, width: int) -> "MicroBatch":
        """Rows without a target."""
        inputs = torch.zeros((rows, width), dtype=torch.int64)
        return cls(inputs, torch.full_like(inputs, IGNORE), torch.arange(width).repeat(rows, 1))

    def joined(self, other: "MicroBatch", dim: int) -> "MicroBatch":
        """These rows followed by the other's, or with a `dim` of 1 continued by them."""
        return MicroBatch(
            torch.cat([self.inputs, other.inputs], dim),
            torch.cat([self.targets, other.targets], dim),
            torch.cat([self.positions, other.positions], dim),
        )

    def split(self, rows: int) -> Iterator["MicroBatch"]:
        return map(MicroBatch, self.inputs.split(rows), self.targets.split(rows), self.positions.split(rows))


@dataclass(frozen=True)
class StepShape:
    """Consecutive steps of one shape. They are numbered as a trainer counts them, without `skip_steps`."""

    first: int
    end: int
    batch_size: int
    seq_len: int


def check_arguments(arguments: Mapping[str, Any], trainer: str) -> None:
    """Refuses those of a Loader's arguments that the trainer decides."""
    for name in _SET_BY_TRAINER:
        if name in arguments:
            raise TokenloomError(f"{trainer} decides the loader's {name}. Remove the argument.")


def open_loader(
    recipe: RecipeLike, arguments: Mapping[str, Any], split: str, rank: int, world_size: int, trainer: str
) -> Loader:
    """A loader of one data-parallel rank. Raises unless its rows are tokens, each with a next token of equal weight."""
    # The recipe takes its own keys first, so that `steps` is the length of training and no attempt at a cap.
    keys = {name: value for name, value in arguments.items() if name not in _FOR_LOADER}
    own = {name: value for name, value in arguments.items() if name in _FOR_LOADER}
    loader = Loader(load_recipe(recipe, **keys), split=split, rank=rank, world_size=world_size, tensors="torch", **own)
    run = loader.cursor.run
    if not holds_tokens(loader):
        raise TokenloomError(f"{trainer} takes rows of tokens (got kind: {run.kind.name}). Use text, ids or chat.")
    if run.recipe.bucket is not None:
        raise TokenloomError(f"bucket narrows batches, and {trainer} takes rows of full width. Remove it.")
    for source in run.sources:
        if source.has_weights:
            raise TokenloomError(printable(f'Source "{source.name}" has loss weights, {_unweighted(trainer)}'))
        if source.objective is not None and not source.objective.predicts_next:
            raise TokenloomError(
                f"objective: {source.objective.name} needs an encoder, and {trainer} predicts the next token. "
                "Remove it."
            )
    return loader


def _unweighted(trainer: str) -> str:
    return f"and {trainer} weighs all targets alike. Remove them. To train more on a source, raise its share."


def check_vocabulary(loader: Loader, size: int, setting: str) -> None:
    """Raises if the recipe has ids beyond a model's embedding of `size` ids, which `setting` decides."""
    run = loader.cursor.run
    if run.vocabulary is not None and run.vocabulary.size > size:
        raise TokenloomError(
            printable(
                f"{setting} is {size:,}, and the recipe's tokenizer ({run.vocabulary.name}) has "
                f"{run.vocabulary.size:,} ids. Raise it, or set the recipe's tokenizer to the model's own."
            )
        )
    run.check_synthetic_ids(size, "the model")


def check_held_out_length(loader: Loader, length: int, setting: str) -> None:
    """Held-out rows may be shorter than the trainer's, as they are once a phase has lengthened those of training."""
    run = loader.cursor.run
    if run.order.seq_len > length:
        raise TokenloomError(
            f'{setting} is {length:,}, and the rows of "{run.split}" have a seq_len of {run.order.seq_len:,}. Raise it.'
        )


def step_shapes(loader: Loader, done: int = 0) -> list[StepShape]:
    """The shapes of the steps that are left to serve, for a trainer that has taken `done` steps before them."""
    order = loader.cursor.run.order
    served = Served.of(loader)
    numbers = range(loader.cursor.end if served.count is None else served.count)
    shapes = []
    for stretch in order.stretches:
        first, end = (bisect.bisect_left(numbers, step, key=served.step) for step in (stretch.first, stretch.end))
        if first < end:
            shapes.append(StepShape(done + first, done + end, stretch.batch_size, stretch.seq_len))
    return shapes


class FixedRows:
    """Iterates over a loader's steps in micro-batches of `rows` rows.

    Empty rows top up each step to a multiple of `group` rows, so all ranks have as many micro-batches. Rows that
    are shorter than `width` are padded.
    """

    def __init__(self, loader: Loader, rows: int, group: int, width: int, trainer: str) -> None:
        self.loader = loader
        self._rows = rows
        self._group = group
        self._width = width
        self._trainer = trainer
        self._batches: Iterator[Batch] | None = None
        self._waiting: collections.deque[MicroBatch] = collections.deque()
        self._step = 0
        """The step of the waiting micro-batches."""

    def left_in_step(self) -> int:
        """The micro-batches left of the step under way, or else those of the next step. 0 at the end of the data."""
        if not self._waiting:
            if self._batches is None:
                self._batches = self._loop()
            if (batch := next(self._batches, None)) is not None:
                self._step = batch.step
                self._waiting.extend(self._divide(batch))
        return len(self._waiting)

    def _loop(self) -> Iterator[Batch]:
        batches = cast(Generator[Batch, None, None], iter(self.loader))
        # Trainers never ask past their last step, and a loop cannot end its thread once Python has begun to shut down.
        weakref.finalize(self, batches.close)
        return batches

    @property
    def is_between_steps(self) -> bool:
        return not self._waiting

    def _divide(self, batch: Batch) -> Iterator[MicroBatch]:
        if LOSS_WEIGHTS in batch:
            raise TokenloomError(f"The transform adds {LOSS_WEIGHTS}, {_unweighted(self._trainer)}")
        whole = MicroBatch(*(torch.as_tensor(batch[key]) for key in ("input_ids", "targets", "position_ids")))
        rows, width = whole.inputs.shape
        if missing := -rows % self._group:
            whole = whole.joined(MicroBatch.empty(missing, width), 0)
        if width < self._width:
            whole = whole.joined(MicroBatch.empty(rows + missing, self._width - width), 1)
        return whole.split(self._rows)

    def __iter__(self) -> "FixedRows":
        return self

    def __next__(self) -> MicroBatch:
        if not self.left_in_step():
            raise StopIteration
        return self._waiting.popleft()

    def state_dict(self) -> dict[str, Any]:
        """The loader's state. A step that is under way starts again, since a checkpoint holds no gradients."""
        return self.loader.cursor.run.state_at(self._step if self._waiting else self.loader.step)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.loader.load_state_dict(state)
        self._batches = None
        self._waiting.clear()
