"""Makes torchtitan's trainer take one step of a recipe in each optimizer step, and checks its settings."""

import copy
import functools
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields, replace
from typing import Any

from torchtitan.components.tokenizer import HuggingFaceTokenizer
from torchtitan.models.common.attention import FlexAttention, VarlenAttention
from torchtitan.models.common.decoder import Decoder
from torchtitan.trainer import Trainer

from tokenloom.adapters.fixed_rows import (
    StepShape,
    check_arguments,
    check_held_out_length,
    check_vocabulary,
    step_shapes,
)
from tokenloom.adapters.titan_loader import TRAINER, TitanDataLoader
from tokenloom.errors import TokenloomError
from tokenloom.loader import Loader
from tokenloom.models.fit import packs
from tokenloom.models.vocabulary import check_tokenizer


def with_recipe(config: Any, recipe: str | os.PathLike[str], **arguments: Any) -> Any:
    """Returns a copy of torchtitan's `Trainer.Config` that trains and validates on the recipe at this path.

    `arguments` go to the Loader. The settings are checked when the trainer is built, after the command line's changes.
    """
    if not isinstance(config, Trainer.Config):
        raise TokenloomError(f"with_recipe takes torchtitan's Trainer.Config (got {type(config).__qualname__}).")
    if not isinstance(recipe, str | os.PathLike):
        raise TokenloomError(f"with_recipe takes the path of a recipe (got {type(recipe).__name__}). Save it as YAML.")
    check_arguments(arguments, TRAINER)
    values = {one.name: copy.copy(getattr(config, one.name)) for one in fields(config) if one.init}
    values["dataloader"] = TitanDataLoader.Config(recipe=os.fspath(recipe), arguments=arguments)
    values["validator"].dataloader = TitanDataLoader.Config(split="validation")
    return _config_class(config.__class__)(**values)


@functools.cache
def _config_class(base: Any) -> Any:
    """A subclass of a trainer's Config that builds that trainer with `_FollowsRecipe` mixed in."""
    if issubclass(base._owner, _FollowsRecipe):
        return base

    class RecipeTrainer(_FollowsRecipe, base._owner):  # type: ignore[misc]
        @dataclass(kw_only=True, slots=True)
        class Config(base):  # type: ignore[misc]
            """Trains on a tokenloom recipe."""

    return RecipeTrainer.Config


class _FollowsRecipe(Trainer):  # type: ignore[misc]
    """Accumulates as many passes as each step of the recipe has."""

    def __init__(self, config: Any) -> None:
        super().__init__(_completed(config))
        loader = self.dataloader.loader
        self._check_model(loader)
        validator = self.config.validator
        if validator.enable and isinstance(validator.dataloader, TitanDataLoader.Config):
            # The validator makes its loader anew each time, and first after a step of training.
            length = self.config.training.seq_len
            place = {"dp_world_size": loader.world_size, "dp_rank": loader.rank}
            with validator.dataloader.build(seq_len=length, local_batch_size=1, **place).loader as held_out:
                self._check_model(held_out)
                check_held_out_length(held_out, length, "training.seq_len")

    def batch_generator(self, data_iterable: Iterable[Any]) -> Iterator[Any]:
        """Checks the steps that are left, which are known once the checkpoint has been loaded."""
        shapes = step_shapes(self.dataloader.loader, self.step)
        steps = self.config.training.steps
        if steps > (end := shapes[-1].end if shapes else self.step):
            raise TokenloomError(
                f"training.steps is {steps:,}, and the recipe's data ends at step {end:,}, before the learning rate "
                f"has decayed. Set training.steps to {end}, or raise steps or epochs in the recipe."
            )
        if ahead := [shape for shape in shapes if shape.first < steps]:
            self._check_batch_sizes(ahead)
            self._check_lengths(ahead)
        return super().batch_generator(data_iterable)

    def train_step(self, data_iterator: Iterator[Any]) -> None:
        # At the end of the data, one pass lets the batch generator raise torchtitan's own error.
        passes = self.dataloader.rows.left_in_step() // self.num_pipeline_parallel_microbatches
        self.gradient_accumulation_steps = max(1, passes)
        super().train_step(data_iterator)

    def forward_backward_step(self, *, global_valid_tokens: Any, **named: Any) -> Any:
        """A step may have no target, as when `exclude` blanks all of it. torchtitan would divide its loss by 0."""
        return super().forward_backward_step(global_valid_tokens=global_valid_tokens.clamp(min=1), **named)

    def _check_batch_sizes(self, shapes: list[StepShape]) -> None:
        training = self.config.training
        for shape in shapes:
            if training.global_batch_size not in (-1, shape.batch_size):
                raise TokenloomError(
                    f"training.global_batch_size is {training.global_batch_size:,}, and the recipe's batch_size is "
                    f"{shape.batch_size:,} at step {shape.first + 1:,}. Set it to -1, which follows the recipe."
                )
        largest = max(shape.batch_size for shape in shapes)
        ranks = self.dataloader.loader.world_size
        rows = -(-largest // ranks)
        if rows % training.local_batch_size:
            raise TokenloomError(
                f"training.local_batch_size is {training.local_batch_size:,}, and the recipe's batch_size of "
                f"{largest:,} gives each of {ranks:,} data-parallel ranks {rows:,} rows. Set it to a divisor of {rows}."
            )

    def _check_lengths(self, shapes: list[StepShape]) -> None:
        """`training.seq_len` sizes the rotary embedding. Rows may be shorter unless the trainer fixes their shape."""
        training = self.config.training
        lengths = {shape.seq_len for shape in shapes}
        longest = max(lengths)
        if longest != training.seq_len:
            raise TokenloomError(
                f"training.seq_len is {training.seq_len:,}, and the recipe's longest seq_len up to training.steps is "
                f"{longest:,}. Set it to {longest}."
            )
        dims = self.parallel_dims
        divisor = dims.tp if self.config.parallelism.enable_sequence_parallel else 1
        divisor *= 2 * dims.cp if dims.cp_enabled else 1
        for length in sorted(lengths - {training.seq_len}):
            differs = f"The recipe has rows with a seq_len of {length:,}, and training.seq_len is {training.seq_len:,}"
            if dims.pp_enabled:
                raise TokenloomError(
                    f"{differs}. With parallelism.pipeline_parallel_degree over 1, all rows need one length. End "
                    "training.steps with this phase, and resume with the next one's training.seq_len."
                )
            if not training.disable_cuda_graphs:
                raise TokenloomError(f"{differs}. A CUDA graph has one shape, so set training.disable_cuda_graphs.")
            if length % divisor:
                raise TokenloomError(
                    f"{differs}. Sequence and context parallelism cut a row into {divisor} parts, so make each "
                    "seq_len a multiple of that."
                )

    def _check_model(self, loader: Loader) -> None:
        model = self.model_config
        if isinstance(model, Decoder.Config):
            check_vocabulary(loader, model.vocab_size, "The model's vocab_size")
        if isinstance(self.tokenizer, HuggingFaceTokenizer):
            check_tokenizer(_AsInTransformers(self.tokenizer), loader.cursor.run.vocabulary, "hf_assets_path")
        attention = getattr(getattr(model, "first_attention", None), "inner_attention", None)
        if packs(loader.cursor.run) and not isinstance(attention, FlexAttention.Config | VarlenAttention.Config):
            raise TokenloomError(
                "torchtitan keeps packed documents apart only with flex or varlen attention, and this model has "
                "neither. Change its attn_backend, or use layout: windows, or concat without isolate."
            )


def _completed(config: Any) -> Any:
    """A copy of the config in which the data loaders know the rows of a pass, and the validator's has a recipe."""
    if not isinstance(config.dataloader, TitanDataLoader.Config):
        raise TokenloomError("The config's dataloader was replaced after with_recipe. Call with_recipe last.")
    config = copy.copy(config)
    rows = config.training.local_batch_size
    training = config.dataloader = _for_passes(config.dataloader, rows, "dataloader")
    if training.split != "train":
        raise TokenloomError(f'Training needs dataloader.split "train" (got "{training.split}").')
    if isinstance(held_out := config.validator.dataloader, TitanDataLoader.Config):
        if held_out.split == "train":
            raise TokenloomError('Validation needs a validator.dataloader.split other than "train".')
        if not held_out.recipe:
            held_out = replace(held_out, recipe=training.recipe, arguments=training.arguments)
        config.validator = replace(config.validator, dataloader=_for_passes(held_out, rows, "validator.dataloader"))
    return config


def _for_passes(config: TitanDataLoader.Config, rows: int, section: str) -> TitanDataLoader.Config:
    for name in ("dataset", "dataset_path"):
        if getattr(config, name):
            raise TokenloomError(f"{section}.{name} has no effect, since the recipe names the data. Remove it.")
    return replace(config, rows_per_pass=rows)


class _AsInTransformers:
    """Gives torchtitan's tokenizer the methods by which `check_tokenizer` compares one of transformers."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer.tokenizer
        self.name_or_path = tokenizer.tokenizer_path
        added = self._tokenizer.get_added_tokens_decoder()
        self.all_special_ids = [number for number, token in added.items() if token.special]

    def __len__(self) -> int:
        return self._tokenizer.get_vocab_size()

    def get_vocab(self) -> dict[str, int]:
        return self._tokenizer.get_vocab()

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids

    def decode(self, ids: list[int], **unused: Any) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=False)
