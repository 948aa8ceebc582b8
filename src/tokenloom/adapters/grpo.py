"""Makes TRL's GRPOTrainer take loaders of prompts. One step of the loader is one of the trainer's generation batches.

The trainer gathers the rewards of all ranks in rank order, and takes each `num_generations` in a row for one group.
So the ranks exchange a step's prompts, and each takes a consecutive part of their repeats.
"""

import copy
import itertools
import math
import warnings
from collections.abc import Iterator
from typing import Any

import datasets
from accelerate.utils import gather_object

from tokenloom.adapters.feeds import TrainingFeed
from tokenloom.adapters.served import Served
from tokenloom.adapters.trainer import WithLoader
from tokenloom.batch.batch import Batch
from tokenloom.errors import TokenloomError, TokenloomWarning
from tokenloom.loader import Loader

Example = dict[str, Any]
"""A prompt and its columns, as a row of a Dataset would have them."""
# The trainer hides columns of these names from reward functions, overwrites them, or reads them as pictures.
_RESERVED = (
    *("prompts", "completion", "completions", "completion_ids"),
    *("trainer_state", "log_extra", "log_metric", "image", "images"),
)


def _step_examples(loader: Loader, batch: Batch) -> list[Example]:
    """The distinct prompts of the batch's step, over all ranks and in the step's order. Every rank has to call it."""
    present = batch["row_present"].tolist()
    lists = {key: values for key, values in batch.items() if key != "row_present"}
    assert batch.place is not None
    assignment = loader.cursor.builder.assignment
    places = assignment.places(batch.place.plan.steps, batch.step)[loader.rank].tolist()
    rows = range(0, len(present), assignment.repeats)
    own = [(places[row], {key: values[row] for key, values in lists.items()}) for row in rows if present[row]]
    by_place = dict(gather_object(own) if loader.world_size > 1 else own)
    return [by_place[place] for place in sorted(by_place)]


def _filled(examples: list[Example], size: int) -> list[Example]:
    """The trainer needs a full batch, so an epoch's last step has some of its prompts as two groups or more."""
    if len(examples) < size:
        warnings.warn(
            f"An epoch's last step has {len(examples):,} of {size:,} prompts, so {size - len(examples):,} of its "
            "groups repeat a prompt. To avoid that, set drop_last: true, or steps. Prompts that a phase excludes are "
            "made up for in the same way.",
            TokenloomWarning,
            stacklevel=2,
        )
    return list(itertools.islice(itertools.cycle(examples), size))


def _rank_rows(loader: Loader, examples: list[Example], generations: int) -> list[Example]:
    """This rank's part of the repeated examples. Each is a copy, since the trainer writes into them."""
    size = len(examples) * generations // loader.world_size
    start = loader.rank * size
    return [copy.deepcopy(examples[row // generations]) for row in range(start, start + size)]


class GenerationFeed(TrainingFeed):
    """Gives the trainer each step `uses` times: it generates from the first, and trains on a slice at each.

    A checkpoint within those has the place before the step, so a resume generates again for the same prompts.
    """

    def __init__(self, loader: Loader, generations: int, uses: int, accumulation: int, done: int) -> None:
        super().__init__(loader, 1, "gradient_accumulation_steps", done)
        self.parts = accumulation
        self._generations = generations
        self._uses = uses
        self._rest = Served.of(loader)
        self._before = done * accumulation // uses
        """The steps of the loader that the trainer has finished with."""
        self._used = done * accumulation % uses
        """How often it has had the next one."""
        self._length = None if self._rest.count is None else (self._before + self._rest.count) * uses
        if self._length is not None:
            self.steps = -(-self._length // accumulation)

    def __len__(self) -> int:
        return super().__len__() if self._length is None else self._length

    def __iter__(self) -> Iterator[Any]:
        loader = self.loader
        size = loader.cursor.run.order.stages[0].batch_size
        used = self._used
        loader.seek(self._rest.first)
        for batch in loader:
            if not batch.num_targets:
                raise TokenloomError(f"exclude blanks every prompt of step {batch.step:,}. Add it to skip_steps.")
            examples = _filled(_step_examples(loader, batch), size)
            yield from itertools.repeat(_rank_rows(loader, examples, self._generations), self._uses - used)
            used = 0

    def _finished(self, steps: int) -> int:
        """How many steps of this feed the trainer has finished with after so many optimizer steps."""
        finished = steps * self.parts // self._uses - self._before
        return finished if self._rest.count is None else min(finished, self._rest.count)

    def state(self, steps: int) -> dict[str, Any]:
        return self.loader.cursor.run.state_at(self._rest.after(self._finished(steps)))

    def ends_epoch(self, steps: int) -> bool:
        if self.steps is not None and steps >= self.steps:
            return False
        epoch_of = self.loader.cursor.builder.epoch
        return epoch_of(self._rest.step(self._finished(steps - 1))) != epoch_of(self._rest.step(self._finished(steps)))


class _EvaluationRows(list[Example]):
    """A rank's rows of one evaluation batch."""

    distinct: int
    """The prompts of that batch, over all ranks."""


class PromptEvaluationFeed:
    """A whole split, in batches of as many whole groups as fit in `rows` rows on each rank."""

    def __init__(self, loader: Loader, generations: int, rows: int) -> None:
        if loader.cursor.training:
            raise TokenloomError('Evaluation needs a loader with a split other than "train". Pass split="validation".')
        if rows * loader.world_size % generations:
            raise TokenloomError(
                f"per_device_eval_batch_size is {rows} on {loader.world_size} ranks, which gives no whole groups of "
                f"{generations} generations. Make it a multiple of {generations}."
            )
        self.loader = loader
        self._generations = generations
        self._size = rows * loader.world_size // generations
        order = loader.cursor.run.order
        self.count = min(order.stretches[0].stop, order.steps * order.stages[0].batch_size)
        """The distinct prompts of the split."""

    def __len__(self) -> int:
        return -(-self.count // self._size)

    def __iter__(self) -> Iterator[_EvaluationRows]:
        loader = self.loader
        loader.cursor.sought = False  # the whole split, wherever the loader stands
        examples = (example for batch in loader for example in _step_examples(loader, batch))
        while taken := list(itertools.islice(examples, self._size)):
            # Ranks need equally many rows. Where the last batch does not divide, all its prompts get more groups.
            times = loader.world_size // math.gcd(loader.world_size, len(taken) * self._generations)
            rows = _EvaluationRows(_rank_rows(loader, taken * times, self._generations))
            rows.distinct = len(taken)
            yield rows


class WithGRPO(WithLoader):
    """The overrides of GRPOTrainer for loaders."""

    def _placeholder(self, loader: Loader) -> Any:
        """The constructor stops generation at the template's end of turn only if it sees a prompt of messages."""
        _require_prompts(loader)
        shape: Any = loader.cursor.builder.shape
        return datasets.Dataset.from_dict({"prompt": ["" if shape.as_text else [{"role": "user", "content": ""}]]})

    def _check_loader(self, loader: Loader) -> None:
        """Raises if the trainer can neither train nor evaluate on this loader."""
        _require_prompts(loader)
        args = self.args
        if (loader.rank, loader.world_size) != (args.process_index, args.world_size):
            raise TokenloomError(
                f"The loader is rank {loader.rank} of {loader.world_size}, and this is process {args.process_index} of "
                f"{args.world_size}, so prompts would be doubled or lost. Make the loader after the GRPOConfig."
            )
        if self._by_source:
            raise TokenloomError("by_source logs the loss on stored targets, and prompts have none. Remove it.")
        if args.remove_unused_columns:
            raise TokenloomError("remove_unused_columns has no effect on a loader. Remove it; the recipe has keep.")
        for name in (*_RESERVED, *(["environments"] if getattr(self, "environments", None) else [])):
            if name in loader.cursor.builder.shape.columns.types:
                raise TokenloomError(
                    f'GRPOTrainer has its own use for "{name}", so no reward function would get that column. Write '
                    f"keep: {{NEW_NAME: {name}}}."
                )

    def _check_training(self, loader: Loader) -> None:
        self._check_loader(loader)
        args = self.args
        generations = args.num_generations
        run = loader.cursor.run
        if (repeats := loader.cursor.builder.assignment.repeats) not in (1, generations):
            raise TokenloomError(
                f"The recipe has repeats: {repeats}, and num_generations is {generations}. Make them equal, or remove "
                "repeats."
            )
        for size in run.order.batch_sizes:
            if size * generations != args.generation_batch_size:
                raise TokenloomError(
                    f"The recipe's batch_size gives {size} prompts a step, and the trainer generates for "
                    f"{args.generation_batch_size // generations} at a time: per_device_train_batch_size "
                    f"({args.per_device_train_batch_size}) x ranks ({args.world_size}) x steps_per_generation "
                    f"({args.steps_per_generation}) / num_generations ({generations}). Set batch_size: "
                    f"{args.generation_batch_size // generations} in all phases, or change those."
                )
        if not args.shuffle_dataset and run.recipe.shuffle:
            raise TokenloomError("shuffle_dataset=False has no effect on a loader. Set shuffle: false in the recipe.")

    def _feed(self, loader: Loader, done: int) -> TrainingFeed:
        args = self.args
        uses = args.steps_per_generation * args.num_iterations
        feed = GenerationFeed(loader, args.num_generations, uses, args.gradient_accumulation_steps, done)
        self._set_length(feed)
        return feed

    def train(self, *positional: Any, **named: Any) -> Any:
        if isinstance(self.train_dataset, Loader):
            self._buffered_inputs = None  # or a second call would start on the completions of the first
        return super().train(*positional, **named)

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        if self._buffered_inputs is None and isinstance(self.train_dataset, Loader):
            # The feed counts from the trainer's steps. TRL does so too, except under ignore_data_skip.
            self._step = self.state.global_step * self.args.gradient_accumulation_steps
        return super().training_step(model, inputs, num_items_in_batch)

    def _evaluation(self, loader: Loader) -> Any:
        self._check_loader(loader)
        return PromptEvaluationFeed(loader, self.num_generations_eval, self.args.per_device_eval_batch_size)

    def prediction_step(self, model: Any, inputs: Any, *positional: Any, **named: Any) -> Any:
        if not isinstance(inputs, _EvaluationRows):
            return super().prediction_step(model, inputs, *positional, **named)
        # TRL logs the plain mean of its batches' metrics. With an entry for each prompt, a short batch counts less.
        metrics = self._metrics["eval"]
        before = {name: len(values) for name, values in metrics.items()}
        result = super().prediction_step(model, list(inputs), *positional, **named)
        for name, values in metrics.items():
            values.extend(values[before.get(name, 0) :] * (inputs.distinct - 1))
        return result

    def num_examples(self, dataloader: Any) -> int:
        if isinstance(dataloader, PromptEvaluationFeed):
            return dataloader.count
        if isinstance(dataloader, GenerationFeed):
            uses = self.args.steps_per_generation * self.args.num_iterations
            return int(len(dataloader) // uses * dataloader.loader.cursor.run.order.stages[0].batch_size)
        return super().num_examples(dataloader)

    def get_total_train_batch_size(self, args: Any) -> int:
        """The trainer's own figure, since its settings are checked against the recipe."""
        return int(self._base.get_total_train_batch_size(self, args))


def _require_prompts(loader: Loader) -> None:
    if loader.cursor.builder.shape.rows_key != "prompt":
        kind = loader.cursor.run.kind.name
        raise TokenloomError(f"GRPOTrainer takes prompts, and this loader serves {kind}. Set kind: prompts.")
