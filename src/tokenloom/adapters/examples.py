"""What the trainers of pairs and of classes share: their loss is a mean over examples, and not a sum over tokens.

A micro-batch loses its empty rows, and its mean is weighed by the examples that are left. So a step's loss is the mean
over its examples, however they fall to ranks and micro-batches.
"""

import functools
from typing import Any

import torch

from tokenloom.adapters import trainer_checks as checks
from tokenloom.adapters.feeds import EvaluationFeed, TrainingFeed
from tokenloom.adapters.trainer import WithLoader
from tokenloom.batch.batch import Batch
from tokenloom.batch.builder import BatchBuilder
from tokenloom.errors import TokenloomError
from tokenloom.loader import Loader


class Examples(dict[str, Any]):
    """A micro-batch as its trainer takes it. If it has no row, it holds a made-up one, since all ranks must run."""

    rows: int = 0
    """The examples in it."""
    scored: float = 0
    """Those of them that have a loss, or the sum of their weights."""


class WithExamples(WithLoader):
    """The Trainer overrides for loaders whose rows are examples."""

    _current: Examples | None = None
    """The micro-batch that is being run. The trainer's copies of it lack its counts."""
    _weight = 1.0
    _evaluated: Any = None
    """During an evaluation: the summed loss, and the number of examples that have one."""

    def _takes(self, loader: Loader) -> bool:
        """Whether this loader's rows are served as examples. Any other is left to WithLoader."""
        return True

    def _check_examples(self, loader: Loader) -> None:
        """Raises if the trainer or its model cannot take this loader's rows."""
        raise NotImplementedError

    def _examples(self, micro: Batch) -> Examples:
        raise NotImplementedError

    def _check_loader(self, loader: Loader) -> None:
        if not self._takes(loader):
            super()._check_loader(loader)
            return
        if self._by_source:
            raise TokenloomError("by_source logs a loss for each token, which only text and chat have. Remove it.")
        if self.get_cp_size() > 1:
            raise TokenloomError("Context parallelism divides a row, and this loss needs all of it. Turn it off.")
        self._check_examples(loader)

    def _builder_for(self, loader: Loader) -> BatchBuilder:
        return loader.cursor.builder if self._takes(loader) else super()._builder_for(loader)

    def _feed(self, loader: Loader, done: int) -> TrainingFeed:
        feed = super()._feed(loader, done)
        if self._takes(loader):
            feed.convert = self._examples
        return feed

    def _evaluation(self, loader: Loader) -> EvaluationFeed:
        if not self._takes(loader):
            return super()._evaluation(loader)
        checks.fits_evaluation(self, loader)
        self._check_loader(loader)
        if "inputs" in self.args.include_for_metrics or "loss" in self.args.include_for_metrics:
            raise TokenloomError("include_for_metrics would not line up with a loader's predictions. Remove it.")
        feed = EvaluationFeed(loader, self.args.per_device_eval_batch_size)
        feed.builder = self._builder_for(loader)
        feed.convert = self._examples
        return feed

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: Any) -> Any:
        """For a step of examples: how many have a loss, as a mean over the ranks."""
        if batch_samples and isinstance(batch_samples[0], Examples) and self._current is None:
            scored = torch.tensor([float(sum(micro.scored for micro in batch_samples))], device=device)
            counts = self.accelerator.gather(scored)
            return (float(counts.sum()) or 1) / len(counts)
        return None if self._current is not None else super()._get_num_items_in_batch(batch_samples, device)

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        if not isinstance(inputs, Examples):
            return super().training_step(model, inputs, num_items_in_batch)
        was_scaled = self.loss_is_scaled_for_ga  # type: ignore[has-type]
        self.loss_is_scaled_for_ga = False  # so the trainer divides by the number of micro-batches
        self._weight = inputs.scored * self.current_gradient_accumulation_steps / num_items_in_batch
        self._current = inputs
        try:
            return super().training_step(model, dict(inputs), None)
        finally:
            self.loss_is_scaled_for_ga = was_scaled
            self._weight = 1.0
            self._current = None

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        if self._current is None:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        result = self._mean_loss(model, inputs, return_outputs, self._current)
        return (result[0] * self._weight, result[1]) if return_outputs else result * self._weight

    def _mean_loss(self, model: Any, inputs: Any, return_outputs: bool, examples: Examples) -> Any:
        """The trainer's own `compute_loss`. It must be finite even where no example has a loss."""
        return super().compute_loss(model, inputs, return_outputs)

    def prediction_step(self, model: Any, inputs: Any, *positional: Any, **named: Any) -> Any:
        if not isinstance(inputs, Examples):
            return super().prediction_step(model, inputs, *positional, **named)
        self._current = inputs
        try:
            loss, *outputs = super().prediction_step(model, dict(inputs), *positional, **named)
        finally:
            self._current = None
        if loss is not None and self._evaluated is not None:
            self._evaluated += torch.tensor([float(loss) * inputs.scored, inputs.scored], dtype=torch.float64)
        if any(output is not None for output in outputs):
            counts = self.accelerator.gather(torch.tensor([inputs.rows], device=self.args.device))
            self.gather_function = functools.partial(self._gather_examples, counts.tolist())
        return (None, *outputs)

    def _gather_examples(self, counts: list[int], values: Any) -> Any:
        """Gathers outputs in the order of the step's rows, given each rank's number of examples.

        A value may have several blocks of rows, as the chosen and the rejected sides are. They stay blocks.
        """
        if isinstance(values, tuple | list):
            return type(values)(self._gather_examples(counts, value) for value in values)
        own = max(1, counts[self.args.process_index])
        blocks = values.unflatten(0, (-1, own))
        padded = blocks.new_zeros((1, len(blocks), max(1, *counts), *values.shape[1:]))
        padded[0, :, :own] = blocks
        by_row = self.accelerator.gather(padded).movedim(0, 2)  # block, row, rank
        is_real = torch.arange(by_row.shape[1])[:, None] < torch.tensor(counts)
        return by_row[:, is_real.to(by_row.device)].flatten(0, 1)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        arguments = dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
        if not (isinstance(dataloader, EvaluationFeed) and self._takes(dataloader.loader)):
            return super().evaluation_loop(*arguments)
        self._evaluated = torch.zeros(2, dtype=torch.float64)
        try:
            output = super().evaluation_loop(*arguments)
            sums = self._evaluated.float().to(self.args.device)
        finally:
            self._evaluated = None
            self.gather_function = self.accelerator.gather_for_metrics
        loss, scored = self.accelerator.gather(sums[None]).sum(0).tolist()
        if scored:
            output.metrics[f"{metric_key_prefix}_loss"] = loss / scored
        return output
