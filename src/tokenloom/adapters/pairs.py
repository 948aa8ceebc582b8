"""Serves pairs as TRL's trainers take them: whole sequences, padded on the right, the chosen and then the rejected."""

import contextlib
from collections.abc import Iterator
from typing import Any, ClassVar, cast

import numpy as np
import torch

from tokenloom.adapters.blanked import without_blanked_rows
from tokenloom.adapters.examples import Examples, WithExamples
from tokenloom.arrays import Ints, groups
from tokenloom.batch.batch import Batch
from tokenloom.batch.builder import BatchBuilder
from tokenloom.batch.fill import IGNORE
from tokenloom.batch.sequences import Sequences
from tokenloom.batch.shape import Presentation
from tokenloom.batch.tensors import Tensors
from tokenloom.errors import TokenloomError, printable
from tokenloom.loader import Loader
from tokenloom.models.structure import Model
from tokenloom.models.vocabulary import check_size

_SIDES = ("chosen", "rejected")
# A value that was left alone cannot be told from one that was set to the default.
_DEFAULT_MAX_LENGTH = 1024
_EXTREMES = {"min_reward": min, "max_reward": max}


def kept_columns(loader: Loader) -> set[str]:
    return set(loader.cursor.builder.shape.columns.types)


def _last_tokens(micro: Batch) -> Ints:
    """The token after the inputs of each segment. It is in no array of the batch unless it is trained."""
    assert micro.place is not None
    reader = cast(Sequences, micro.place.builder.shape).reader
    table = micro.place.segments()
    tokens = np.zeros(len(table), np.int64)
    for source_id, at in groups(table.source):
        places = table.position[at] + table.count[at]
        tokens[at] = reader.read(source_id, places, np.ones_like(places))
    return tokens


def _whole_sequences(micro: Batch, pad_id: int, multiple: int) -> dict[str, Any]:
    """Undoes the shift of a `padded` batch, and stacks its sides without the empty rows."""
    present = torch.from_numpy(micro.lengths > 0)
    ids, targets, mask = (
        torch.cat([micro[f"{side}_{key}"][present] for side in _SIDES])
        for key in ("input_ids", "shift_labels", "attention_mask")
    )
    lengths = mask.sum(1)
    longest = int(lengths.max())
    width = -(-(longest + 1) // multiple) * multiple
    whole = ids.new_full((len(ids), width), pad_id)
    whole[:, :longest] = ids[:, :longest]
    whole[torch.arange(len(ids)), lengths] = torch.from_numpy(_last_tokens(micro).reshape(-1, 2).T.flatten())
    trained = torch.zeros_like(whole)
    trained[:, 1 : longest + 1] = targets[:, :longest] != IGNORE
    attended = (torch.arange(width) <= lengths[:, None]).long()
    return {"input_ids": whole, "attention_mask": attended, "completion_mask": trained}


def _column(micro: Batch, name: str) -> Any:
    """A kept column as one float for each pair."""
    values = micro.columns[name][::2]  # each side is a segment, and has the pair's value
    values = values.tolist() if hasattr(values, "tolist") else values
    for value, segment in zip(values, range(0, 2 * len(values), 2), strict=True):
        if not isinstance(value, int | float) or not np.isfinite(value):
            where = micro.segments[segment]
            place = f"{where.file}:{where.line}" if where.file else f'Source "{where.source}"'
            raise TokenloomError(
                printable(f"{place}: {name} should be a finite number (got {value!r:.40}). Give every pair one.")
            )
    return torch.tensor(values, dtype=torch.float32)


class WithPairs(WithExamples):
    """The overrides that DPOTrainer and RewardTrainer share."""

    _sequence_keys: ClassVar[tuple[str, ...]]
    _column_keys: ClassVar[tuple[str, ...]]
    """The kept columns that the trainer gets, if the recipe has them."""

    def __init__(self, *positional: Any, **named: Any) -> None:
        super().__init__(*positional, **named)
        self._logged_pairs = {"train": 0, "eval": 0}
        """How many pairs the metrics that wait to be logged are over."""

    def _check_arguments(self, given: dict[str, Any]) -> None:
        super()._check_arguments(given)
        args = given.get("args")
        loader = given["train_dataset"]
        self._check_kind(loader)
        seq_len = loader.cursor.run.order.seq_len
        if (limit := getattr(args, "max_length", None)) not in (None, _DEFAULT_MAX_LENGTH, seq_len, seq_len + 1):
            raise TokenloomError(
                f"max_length is {limit:,}, and has no effect on a loader's batches, whose seq_len is {seq_len:,}. "
                "Remove it; the recipe has seq_len and overflow."
            )
        if getattr(args, "truncation_mode", "keep_start") != "keep_start":
            raise TokenloomError("truncation_mode has no effect on a loader's batches. Remove it; see overflow.")
        if getattr(args, "eos_token", None):
            raise TokenloomError("eos_token has no effect on a loader's batches. Remove it; the recipe has template.")

    def _check_kind(self, loader: Loader) -> None:
        if len(loader.cursor.builder.shape.sides) != 2:
            kind = loader.cursor.run.kind
            raise TokenloomError(
                f"{self._base.__name__} takes a loader of kind: pairs (got {kind.name}). Its records have a chosen and "
                "a rejected answer."
            )

    def _check_examples(self, loader: Loader) -> None:
        self._check_kind(loader)
        check_size(Model.of(self.model), loader.cursor.run.vocabulary)
        types = loader.cursor.builder.shape.columns.types
        for name in self._column_keys:
            if name in types and (types[name].per != "document" or types[name].shape):
                raise TokenloomError(f"The column {name} should have one number for each pair. Keep such a field.")

    def _builder_for(self, loader: Loader) -> BatchBuilder:
        return loader.cursor.builder.presenting(Presentation("padded", self._pad_id), Tensors("torch", None))

    @property
    def _pad_id(self) -> int:
        """TRL has written its own into the model's config, where a reward model looks for it."""
        return Model.of(self.model).pad_id or 0

    def _examples(self, micro: Batch) -> Examples:
        micro = without_blanked_rows(micro)
        names = [name for name in self._column_keys if name in micro.columns]
        rows = int(np.count_nonzero(micro.lengths))
        if rows:
            found = _whole_sequences(micro, self._pad_id, self.args.pad_to_multiple_of or 1)
            found |= {name: _column(micro, name) for name in names}
        else:
            found = {key: torch.ones((2, 2), dtype=torch.int64) for key in self._sequence_keys}
            found |= {name: torch.zeros(1) for name in names}
        examples = Examples({key: found[key] for key in (*self._sequence_keys, *names)})
        examples.rows = rows
        examples.scored = rows
        return examples

    def _mean_loss(self, model: Any, inputs: Any, return_outputs: bool, examples: Examples) -> Any:
        """Has TRL take its metrics on this rank alone, since it can gather only equal numbers of pairs."""
        mode = "train" if self.model.training else "eval"
        before = {name: values[-1] for name, values in self._metrics[mode].items()}
        tokens_before: int = self._total_train_tokens  # type: ignore[has-type]
        with _ungathered(self.accelerator):
            result = super()._mean_loss(model, inputs, return_outputs, examples)
        metrics = self._metrics[mode]
        # 1. Gather each rank's pairs, tokens and metrics.
        names = sorted(name for name in metrics if name != "num_tokens")
        own = [examples.rows, self._total_train_tokens - tokens_before, *(metrics[name][-1] for name in names)]  # type: ignore[has-type]
        ranks = self.accelerator.gather(torch.tensor([own], dtype=torch.float32, device=self.args.device)).tolist()
        ranks = [rank for rank in ranks if rank[0]]
        self._total_train_tokens = tokens_before + int(sum(rank[1] for rank in ranks))
        # 2. Keep one value for each metric, over all pairs since the last log. TRL logs the mean of its list.
        logged = self._logged_pairs[mode] if before.keys() - {"num_tokens"} else 0
        self._logged_pairs[mode] = logged + int(sum(rank[0] for rank in ranks))
        metrics.clear()
        metrics["num_tokens"] = [self._total_train_tokens]
        for column, name in enumerate(names, 2):
            parts = [(rank[0], rank[column]) for rank in ranks]
            if logged and name in before:
                parts.append((logged, before[name]))
            if parts and name in _EXTREMES:
                metrics[name] = [_EXTREMES[name](value for _, value in parts)]
            elif parts:
                metrics[name] = [sum(pairs * value for pairs, value in parts) / sum(pairs for pairs, _ in parts)]
        return result


@contextlib.contextmanager
def _ungathered(accelerator: Any) -> Iterator[None]:
    """Makes the accelerator's gathering return what it is given."""
    names = ("gather", "gather_for_metrics")
    for name in names:
        setattr(accelerator, name, lambda values, **_: values)
    try:
        yield
    finally:
        for name in names:
            delattr(accelerator, name)
