"""A recipe as a Lightning data module. Loaders are made once Lightning has started its ranks."""

import inspect
import os
import warnings
from dataclasses import replace
from typing import Any

from lightning.pytorch import Callback, LightningDataModule, strategies

from tokenloom.adapters.feeds import EvaluationFeed, TrainingFeed, rows_per_rank
from tokenloom.adapters.fitting import readable
from tokenloom.adapters.stops import set_stops, trained_tokenizer
from tokenloom.batch.builder import BatchBuilder
from tokenloom.batch.shape import Presentation
from tokenloom.errors import TokenloomError, TokenloomWarning, printable
from tokenloom.loader import Loader
from tokenloom.models.fit import OWN_LOSS, Fit, packs
from tokenloom.models.structure import Model, transformers_models
from tokenloom.models.vocabulary import check_size
from tokenloom.recipe import RecipeLike, load_recipe

_COUNTERS = ("ready", "started", "processed", "completed")


class DataModule(LightningDataModule):  # type: ignore[misc]
    """Serves a recipe to Lightning. It takes a Loader's arguments, except the split, the ranks and the device.

    One step of the loader is one optimizer step, and its whole run is one epoch of the trainer. Rows of tokens have
    `num_items_in_batch` in every format: divide the summed loss by it.
    """

    def __init__(self, recipe: RecipeLike, **arguments: Any) -> None:
        super().__init__()
        for name in ("split", "rank", "world_size", "device"):
            if name in arguments:
                raise TokenloomError(f"A DataModule takes its {name} from Lightning. Remove the argument.")
        if "only" in arguments:
            raise TokenloomError("A DataModule serves training too, where only does not apply. Remove the argument.")
        self._recipe = recipe
        self._arguments = arguments
        self.saved: dict[str, Any] | None = None
        self.feed: TrainingFeed | None = None
        self.tokenizer_files: dict[str, str] = {}

    def save_tokenizer(self, folder: str | os.PathLike[str]) -> list[int]:
        """As `Loader.save_tokenizer`. It needs no trainer."""
        with self._open("train", 0, 1) as loader:
            return loader.save_tokenizer(folder)

    def _loader(self, split: str) -> Loader:
        # These are the data-parallel rank and size, under tensor parallelism too.
        place = getattr(self.trainer.strategy, "distributed_sampler_kwargs", None) or {"rank": 0, "num_replicas": 1}
        return self._open(split, place["rank"], place["num_replicas"])

    def _open(self, split: str, rank: int, world_size: int) -> Loader:
        # The recipe takes its own keys first, so that `steps` is the length of training and no attempt at a cap.
        own = inspect.signature(Loader).parameters
        recipe = load_recipe(self._recipe, **{key: value for key, value in self._arguments.items() if key not in own})
        arguments = {key: value for key, value in self._arguments.items() if key in own}
        return Loader(recipe, split=split, rank=rank, world_size=world_size, **arguments)

    def _builder_for(self, loader: Loader) -> BatchBuilder:
        """Presents the loader's steps as the transformers models inside the LightningModule must get them."""
        own = loader.cursor.builder
        strategy = self.trainer.strategy
        submodels = transformers_models(self.trainer.lightning_module)
        models = [Model.of(module) for module in submodels if module.main_input_name == "input_ids"]
        may_run = type(strategy) in (strategies.SingleDeviceStrategy, strategies.DDPStrategy)
        presentation = own.presentation
        with self.trainer.precision_plugin.forward_context():
            for model in [model for model in models if model.is_causal] or models:
                presentation = _presentation_for(loader, Fit(model, loader.cursor.run, may_run), presentation)
        return own.presenting(presentation, own.tensors)

    def setup(self, stage: str) -> None:
        if stage == "fit":
            self.saved = self.feed = None
            if not any(isinstance(callback, _Resume) for callback in self.trainer.callbacks):
                self.trainer.callbacks.append(_Resume())

    def training_feed(self) -> TrainingFeed:
        """The feed for `fit`, made on first use and resumed from any loaded state."""
        if self.feed is None:
            trainer = self.trainer
            loader = self._loader("train")
            if self.saved is not None:
                loader.load_state_dict(self.saved["loader"])
            done = 0 if self.saved is None else self.saved["steps"]
            feed = TrainingFeed(loader, trainer.accumulate_grad_batches, "accumulate_grad_batches", done, averaged=True)
            if trainer.max_epochs != 1:
                if (
                    trainer.max_steps < 0
                    or trainer.limit_train_batches != 1
                    or type(trainer.limit_train_batches) is int
                ):
                    raise TokenloomError(
                        "The recipe decides how long the run is, and Lightning would serve it again in each epoch. "
                        "Set max_epochs=1, and epochs or steps in the recipe."
                    )
                feed.stop_at(trainer.max_steps)
            feed.builder = self._builder_for(loader)
            self.tokenizer_files = {}
            if trained := trained_tokenizer(loader):
                self.tokenizer_files = trained.files()
                set_stops(trainer.lightning_module, trained)
            self.feed = feed
        return self.feed

    def train_dataloader(self) -> TrainingFeed:
        return self.training_feed()

    def val_dataloader(self) -> Any:
        if self.trainer.state.fn == "fit" and "validation" not in self.training_feed().loader.splits:
            return []
        return self._evaluation("validation")

    def test_dataloader(self) -> EvaluationFeed:
        return self._evaluation("test")

    def _evaluation(self, split: str) -> EvaluationFeed:
        loader = self._loader(split)
        feed = EvaluationFeed(loader, -(-rows_per_rank(loader)[0] // self.trainer.accumulate_grad_batches))
        feed.builder = self._builder_for(loader)
        return feed

    def state_dict(self) -> dict[str, Any]:
        if self.feed is None:
            return self.saved or {}
        steps = self.trainer.fit_loop.epoch_loop.batch_progress.total.processed // self.feed.parts
        return {"steps": steps, "loader": self.feed.state(steps)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.saved = state_dict
        self.feed = None


def _presentation_for(loader: Loader, fit: Fit, wanted: Presentation) -> Presentation:
    """Adjusts a presentation to one model, or raises if the format `shifted` would be misread by it."""
    model = fit.model
    if wanted.format == "shifted":
        if loader.cursor.run.recipe.add_tokens:
            check_size(model, loader.cursor.run.vocabulary)
        loader.cursor.run.check_synthetic_ids(model.vocab_size, model.name)
        # The training step is written for these keys, so no other format can take their place.
        if model.is_causal and packs(loader.cursor.run) and not fit.reads(replace(wanted, format="hf")):
            raise TokenloomError(f'{printable(model.name)} cannot keep packed documents apart. Pass format="padded".')
        if model.pools_at_last_token and model.pad_id:
            raise TokenloomError(
                f'{printable(model.name)} would score the padding, which is not its pad id. Pass format="padded".'
            )
        return wanted
    presentation = readable(loader, fit, wanted)
    if model.is_causal and fit.labels() != "shifted":
        warnings.warn(printable(OWN_LOSS.format(model.name)), TokenloomWarning, stacklevel=2)
        return replace(presentation, labels="none")
    return presentation


class _Resume(Callback):  # type: ignore[misc]
    """Aligns Lightning's batch counters with a step boundary of the loader, and adds the tokenizer to checkpoints."""

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if isinstance(trainer.datamodule, DataModule) and trainer.datamodule.tokenizer_files:
            checkpoint["tokenizer_files"] = trainer.datamodule.tokenizer_files

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        data = trainer.datamodule
        if trainer.state.fn != "fit" or not isinstance(data, DataModule):
            return
        if data.saved is None:
            raise TokenloomError(
                f"This checkpoint was made without a {type(data).__name__}, so it has no place in the data. To start "
                "a new run from its weights, use load_from_checkpoint in place of ckpt_path."
            )
        feed = data.training_feed()
        steps = data.saved["steps"]
        loop = checkpoint["loops"]["fit_loop"]
        batches = loop["epoch_loop.batch_progress"]
        edge = steps * feed.parts
        # A checkpoint has no gradients, so a step that was under way starts again. The count also changes with
        # accumulate_grad_batches.
        if any(batches[scope][name] != edge for scope in ("total", "current") for name in ("ready", "processed")):
            batches["total"], batches["current"] = (dict.fromkeys(_COUNTERS, edge) for _ in range(2))
        if steps != feed.steps:
            # The epoch is not over, even if max_steps or the end of a shorter recipe has ended it.
            batches["is_last_batch"] = False
            for scope in ("total", "current"):
                loop["epoch_progress"][scope] = dict(zip(_COUNTERS, (1, 1, 0, 0), strict=True))

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        feed = getattr(trainer.datamodule, "feed", None)
        if isinstance(feed, TrainingFeed) and trainer.accumulate_grad_batches != feed.parts:
            raise TokenloomError(
                "accumulate_grad_batches has changed during the run, so an optimizer step is no longer a step of the "
                "recipe. To grow the batch, give the recipe phases with a batch_size."
            )
