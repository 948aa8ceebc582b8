"""Makes transformers' Trainer, or a subclass such as one of TRL's, take loaders as its datasets."""

import contextlib
import functools
import importlib
import inspect
import json
import weakref
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

from tokenloom.adapters import trainer_checks as checks
from tokenloom.adapters.checkpoints import SavesTokenizer
from tokenloom.adapters.feeds import EvaluationFeed, TrainingFeed, rows_per_rank
from tokenloom.adapters.fitting import readable
from tokenloom.adapters.source_losses import SourceLosses
from tokenloom.adapters.summed_loss import SummedLoss
from tokenloom.adapters.weighted_loss import WeightedLoss
from tokenloom.batch.batch import Batch
from tokenloom.batch.builder import BatchBuilder
from tokenloom.batch.tensors import Tensors
from tokenloom.errors import TokenloomError
from tokenloom.loader import Loader
from tokenloom.models.fit import Fit
from tokenloom.models.structure import Model

T = TypeVar("T", bound=type)
# In trainer_state.json, so that the place in the data is written together with the count of steps.
_STATE_KEY = "tokenloom"
# The subclass of WithLoader for each of TRL's trainers that takes other batches than rows of tokens, as module:class.
_TASKS = {
    "GRPOTrainer": "grpo:WithGRPO",
    "DPOTrainer": "dpo:WithDPO",
    "RewardTrainer": "reward:WithReward",
}


def with_loader(trainer_class: T, *, by_source: bool = False) -> T:
    """A subclass whose `train_dataset` is a Loader, and whose `eval_dataset` may be one or a dict of them.

    One step of the loader is one optimizer step, and its whole run is one epoch of the trainer. With `by_source` it
    also logs the loss and the bits per byte of each source, as `loss/web` and `eval_bits_per_byte/web`.
    """
    if not (isinstance(trainer_class, type) and issubclass(trainer_class, Trainer)):
        raise TokenloomError(f"with_loader takes transformers.Trainer or a subclass of it (got {trainer_class!r:.80}).")
    if not hasattr(Trainer, "get_resumed_dataloader"):
        raise TokenloomError(
            "This transformers is too old to resume without replaying batches. Upgrade it to 5.25 or later."
        )
    base: Any = trainer_class
    if issubclass(base, WithLoader) and not by_source:
        return trainer_class
    return cast(T, _subclass(base, bool(by_source)))


@functools.cache
def _subclass(base: type, by_source: bool) -> type:
    if issubclass(base, WithLoader):
        return type(base.__name__, (base,), {"_by_source": by_source})
    return type(base.__name__, (_overrides_for(base), base), {"_base": base, "_by_source": by_source})


def _overrides_for(base: type) -> type:
    of_trl = [parent.__name__ for parent in base.__mro__ if parent.__module__.startswith("trl.")]
    default = "trainer:WithLoader" if of_trl else "classifier:WithClassifier"
    module, name = next((_TASKS[name] for name in of_trl if name in _TASKS), default).split(":")
    return cast(type, getattr(importlib.import_module(f"tokenloom.adapters.{module}"), name))


class _Progress(TrainerCallback):  # type: ignore[misc]
    """Saves the loader's state in the trainer's at each step, and fires "epoch" strategies at the recipe's epochs."""

    feed: TrainingFeed | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if self.feed is not None:
            state.stateful_callbacks[_STATE_KEY] = self.feed.state(state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if self.feed is None:
            return
        state.stateful_callbacks[_STATE_KEY] = self.feed.state(state.global_step)
        strategies = {"log": args.logging_strategy, "evaluate": args.eval_strategy, "save": args.save_strategy}
        if "epoch" in strategies.values() and self.feed.ends_epoch(state.global_step):
            for action, strategy in strategies.items():
                if strategy == "epoch":
                    setattr(control, f"should_{action}", True)


class WithLoader(SavesTokenizer):
    """The Trainer overrides for loaders. It precedes the user's class in the MRO, and leaves it other datasets."""

    _base: Any
    _by_source: bool

    def __init__(self, *positional: Any, **named: Any) -> None:
        parameters = list(inspect.signature(self._base.__init__).parameters.values())[1:]
        names = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        given = dict(zip(names, positional, strict=False)) | named
        loader = given.get("train_dataset")
        if isinstance(loader, Loader):
            self._check_arguments(given)
            if (placeholder := self._placeholder(loader)) is not None:
                self._placeholder_dataset = placeholder
                positional = tuple(self._placeholder_dataset if value is loader else value for value in positional)
                named = {name: self._placeholder_dataset if value is loader else value for name, value in named.items()}
        super().__init__(*positional, **named)
        if isinstance(loader, Loader):
            self.train_dataset = loader
        self._builders: weakref.WeakKeyDictionary[BatchBuilder, BatchBuilder] = weakref.WeakKeyDictionary()
        self._summed_loss: SummedLoss | None = None
        self._weighted_loss: WeightedLoss | None = None
        self._training_losses: SourceLosses | None = None
        self._evaluation_losses: SourceLosses | None = None
        self._source_logs: dict[str, float] = {}
        """The sources' metrics, from when they are due until `log` takes them."""
        self._progress = _Progress()
        self.add_callback(self._progress)

    def _check_arguments(self, given: dict[str, Any]) -> None:
        """Raises if an argument of the constructor would have no effect on a loader."""
        checks.nothing_shapes_data(given)

    def _placeholder(self, loader: Loader) -> Any:
        """What the constructor gets in place of the loader, if anything. TRL takes only a Dataset, and reads a row."""
        if not hasattr(self._base, "_prepare_dataset"):
            return None
        import datasets

        return datasets.Dataset.from_dict({"input_ids": [[0]], "labels": [[0]]})

    def _check_training(self, loader: Loader) -> None:
        """Raises if the trainer cannot train on this loader."""
        self._check_loader(loader)
        checks.fits_training(self, loader)

    def _check_loader(self, loader: Loader) -> None:
        """Raises if the trainer's loss does not fit this loader's rows, in training or in evaluation."""
        checks.fits_tokens(self, loader)

    def _prepare_dataset(self, dataset: Any, *positional: Any, **named: Any) -> Any:
        if isinstance(dataset, Loader) or dataset is getattr(self, "_placeholder_dataset", None):
            return dataset
        return super()._prepare_dataset(dataset, *positional, **named)

    def _reject_skip_prepare_without_labels(self, datasets: dict[str, Any], data_collator: Any) -> None:
        others = {name: dataset for name, dataset in datasets.items() if not isinstance(dataset, Loader)}
        super()._reject_skip_prepare_without_labels(others, data_collator)

    def train(self, resume_from_checkpoint: Any = None, *positional: Any, **named: Any) -> Any:
        loader = self.train_dataset
        self._progress.feed = None
        if not isinstance(loader, Loader):
            return super().train(resume_from_checkpoint, *positional, **named)
        self._check_training(loader)
        # A search over hyperparameters, or a second call, trains from the same place as the first.
        start = loader.step
        sought = loader.cursor.sought
        done = 0
        checkpoint = resume_from_checkpoint
        if checkpoint is True:
            checkpoint = get_last_checkpoint(self.args.output_dir)
        try:
            if checkpoint:
                done = _restore(loader, Path(checkpoint), self.args.ignore_data_skip)
            self._progress.feed = self._feed(loader, done)
            self._training_losses = self._losses_of(loader)
            return super().train(resume_from_checkpoint, *positional, **named)
        finally:
            self._progress.feed = None
            self._training_losses = None
            loader.seek(max(start, loader.cursor.run.order.first))  # earlier steps may need a removed source
            loader.cursor.sought = sought

    def _feed(self, loader: Loader, done: int) -> TrainingFeed:
        args = self.args
        feed = TrainingFeed(loader, args.gradient_accumulation_steps, "gradient_accumulation_steps", done)
        self._set_length(feed)
        feed.builder = self._builder_for(loader)
        return feed

    def _set_length(self, feed: TrainingFeed) -> None:
        args = self.args
        if args.max_steps > 0:
            feed.stop_at(args.max_steps)
        elif args.num_train_epochs != 1:
            raise TokenloomError(
                f"num_train_epochs is {args.num_train_epochs:g}, but the recipe decides how long the run is. Set "
                "num_train_epochs=1, and epochs or steps in the recipe."
            )

    def _builder_for(self, loader: Loader) -> BatchBuilder:
        """A builder that presents the loader's steps as this model must get them. Cached, since it runs the model."""
        own = loader.cursor.builder
        if own in self._builders:
            return self._builders[own]
        wanted = replace(own.presentation, labels="shifted", applies_weights=True)
        scattered = self.args.n_gpu > 1  # DataParallel divides every tensor by its first dimension
        if wanted.format == "shifted" or (wanted.format == "flat" and scattered):
            wanted = replace(wanted, format="hf")
        is_sharded = self.is_fsdp_enabled or self.is_deepspeed_enabled or self.get_cp_size() > 1
        with self.accelerator.autocast():
            fit = Fit(Model.of(self.model), loader.cursor.run, may_run=not is_sharded)
            wanted = readable(loader, fit, replace(wanted, bounds=not scattered))
            if own.shape.weights is not None:
                self._weighted_loss = WeightedLoss.of(self, self._base, fit.model)
            if fit.model.has_stock_loss:
                hook = SummedLoss(always=fit.labels() != "shifted", router_weight=fit.model.router_weight)
                self._summed_loss = hook if hook.always or hook.router_weight else None
            else:
                checks.own_loss_adds_up(self, fit, overridden=self._base.compute_loss is not Trainer.compute_loss)
        tensors = Tensors("torch", None) if own.tensors.kind == "numpy" else own.tensors
        self._builders[own] = own.presenting(wanted, tensors)
        return self._builders[own]

    def get_train_dataloader(self) -> Any:
        if not isinstance(self.train_dataset, Loader):
            return super().get_train_dataloader()
        return self._feed(self.train_dataset, 0) if self._progress.feed is None else self._progress.feed

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, TrainingFeed):
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    def _save_checkpoint(self, *positional: Any, **named: Any) -> None:
        if (feed := self._progress.feed) is not None:  # `set_shares` may have been called since the step ended
            self.state.stateful_callbacks[_STATE_KEY] = feed.state(self.state.global_step)
        super()._save_checkpoint(*positional, **named)

    def _load_callback_state(self) -> None:
        self.state.stateful_callbacks.pop(_STATE_KEY, None)  # or it is reported as a callback that has gone missing
        super()._load_callback_state()

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        chosen = self.eval_dataset if eval_dataset is None else eval_dataset
        chosen = self.eval_dataset[chosen] if isinstance(chosen, str) else chosen
        return self._evaluation(chosen) if isinstance(chosen, Loader) else super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if isinstance(test_dataset, Loader):
            return self._evaluation(test_dataset)
        return super().get_test_dataloader(test_dataset)

    def _evaluation(self, loader: Loader) -> EvaluationFeed:
        self._check_loader(loader)
        checks.fits_evaluation(self, loader)
        feed = EvaluationFeed(loader, self.args.per_device_eval_batch_size)
        feed.builder = self._builder_for(loader)
        if feed.builder.presentation.format == "padded":
            checks.gathers_padded_rows(self)
        return feed

    def _num_items(self, batch: Batch) -> Any:
        """`num_items_in_batch` over all ranks. The trainer divides by it, then multiplies by the number of ranks."""
        items = torch.tensor(batch["num_items_in_batch"] * checks.data_parallel_size(self), device=self.args.device)
        return items.expand(self.args.n_gpu, 1) if self.args.n_gpu > 1 else items

    @contextlib.contextmanager
    def _accepting_loss_kwargs(self) -> Iterator[None]:
        """Tells the trainer that the loss is divided by `num_items_in_batch`, for a loader's batches alone."""
        before: bool = self.model_accepts_loss_kwargs  # type: ignore[has-type]
        self.model_accepts_loss_kwargs = True
        try:
            yield
        finally:
            self.model_accepts_loss_kwargs = before

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        if not isinstance(inputs, Batch):
            return super().training_step(model, inputs, num_items_in_batch)
        with self._accepting_loss_kwargs(), _watching(self._training_losses, model, inputs):
            return super().training_step(model, inputs, self._num_items(inputs))

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        compute = functools.partial(super().compute_loss, model, return_outputs=return_outputs)
        if not isinstance(inputs, Batch):
            return compute(inputs, num_items_in_batch=num_items_in_batch)
        given = {name: value for name, value in inputs.items() if name != "num_items_in_batch"}
        with self._accepting_loss_kwargs(), contextlib.ExitStack() as hooks:
            items = self._num_items(inputs)
            if self._weighted_loss is not None and "loss_weights" in given:
                items = hooks.enter_context(self._weighted_loss.applied(model, given, items))
            elif self._summed_loss is not None:
                hooks.enter_context(model.register_forward_hook(self._summed_loss, with_kwargs=True))
            result = compute(given, num_items_in_batch=items)
        loss = result[0] if return_outputs else result
        if self.args.n_gpu > 1 and loss.ndim:
            # The trainer would take the mean over the devices that got rows, which may be fewer than all.
            loss = loss.sum() / self.args.n_gpu
        return (loss, result[1]) if return_outputs else loss

    def prediction_step(self, model: Any, inputs: Any, *positional: Any, **named: Any) -> Any:
        with _watching(self._evaluation_losses, model, inputs):
            loss, *outputs = super().prediction_step(model, inputs, *positional, **named)
        if isinstance(inputs, Batch) and "attention_mask" in inputs:
            # In `padded`, ranks differ in their rows, and the trainer evens out only the width before it gathers.
            pad = functools.partial(self.accelerator.pad_across_processes, dim=0, pad_index=-100)
            outputs = [None if output is None else pad(output) for output in outputs]
        return (loss, *outputs)

    def _losses_of(self, loader: Loader) -> SourceLosses | None:
        if not self._by_source:
            return None
        checks.sees_whole_rows(self)
        return SourceLosses(loader)

    def _maybe_log_save_evaluate(self, *positional: Any, **named: Any) -> None:
        # Every rank comes here, which is not so of each call of `log`.
        is_due = self.control.should_log and self.state.global_step > self._globalstep_last_logged
        if is_due and self._training_losses is not None:
            self._source_logs = self._training_losses.take()
        super()._maybe_log_save_evaluate(*positional, **named)

    def log(self, logs: dict[str, float], *positional: Any, **named: Any) -> None:
        logs.update(self._source_logs)
        self._source_logs = {}
        super().log(logs, *positional, **named)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        losses = self._losses_of(dataloader.loader) if isinstance(dataloader, EvaluationFeed) else None
        self._evaluation_losses = losses
        try:
            output = super().evaluation_loop(
                dataloader,
                description=description,
                prediction_loss_only=prediction_loss_only,
                ignore_keys=ignore_keys,
                metric_key_prefix=metric_key_prefix,
            )
        finally:
            self._evaluation_losses = None
        if losses is not None:
            output.metrics.update(losses.take(f"{metric_key_prefix}_"))
        return output

    def num_examples(self, dataloader: Any) -> int:
        if isinstance(dataloader, EvaluationFeed):
            return dataloader.rows
        if not isinstance(dataloader, TrainingFeed):
            return super().num_examples(dataloader)
        loader = dataloader.loader
        steps = len(dataloader) // dataloader.parts
        return steps * rows_per_rank(loader)[0] * loader.world_size

    def get_total_train_batch_size(self, args: Any) -> int:
        if not isinstance(loader := self.train_dataset, Loader):
            return super().get_total_train_batch_size(args)
        return rows_per_rank(loader)[0] * loader.world_size


def _watching(losses: SourceLosses | None, model: Any, inputs: Any) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if losses is None else losses.watching(model, inputs)


def _restore(loader: Loader, checkpoint: Path, ignore_data_skip: bool) -> int:
    """Moves the loader to where the checkpoint was taken, and returns the trainer's steps until then."""
    path = checkpoint / "trainer_state.json"
    try:
        saved = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise TokenloomError(f"{path}: cannot be read ({error}). Resume from a whole checkpoint.") from None
    state = (saved.get("stateful_callbacks") or {}).get(_STATE_KEY)
    seek_hint = "To go on from a step of your choice, call loader.seek(step) and set ignore_data_skip=True."
    if ignore_data_skip:
        if not loader.cursor.sought:
            raise TokenloomError(
                "ignore_data_skip would serve the run's first batches again, and resuming without it reads none of "
                f"them. Turn it off. {seek_hint}"
            )
    elif state is None:
        raise TokenloomError(
            f"{path}: this checkpoint was made without a loader, so it has no place in one. {seek_hint}"
        )
    else:
        try:
            loader.load_state_dict(state)
        except TokenloomError as error:
            raise TokenloomError(f"{path}: {error} A trainer also needs ignore_data_skip=True for that.") from None
    return int(saved["global_step"])
