"""Sums the loss, the targets and the bytes of each source over a trainer's micro-batches and ranks."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object  # type: ignore[import-untyped, unused-ignore]

from tokenloom.arrays import Array
from tokenloom.batch.batch import Batch
from tokenloom.batch.fill import IGNORE
from tokenloom.errors import TokenloomError
from tokenloom.loader import Loader

_LOSS, _TARGETS, _BYTES = range(3)
# Logits are turned to float32 in parts of this many, so that a large vocabulary needs little more memory.
_LOGITS_AT_ONCE = 1 << 24


class SourceLosses:
    """The sums of this rank since they were last taken. Bytes that are not known count as NaN."""

    def __init__(self, loader: Loader) -> None:
        self._names = loader.source_names
        self._sums = np.zeros((3, len(self._names)))
        run = loader.cursor.run
        in_order = all(source.objective is None or source.objective.keeps_targets for source in run.sources)
        self._has_bytes = in_order and run.vocabulary is not None and run.vocabulary.has_tokenizer

    @contextlib.contextmanager
    def watching(self, model: torch.nn.Module, batch: Batch) -> Iterator[None]:
        """Adds the losses of the first call of the model inside the block, which is taken to be on this batch."""
        targets = batch["shift_labels"]
        found: list[Array] = []

        def hook(module: Any, positional: Any, output: Any) -> None:
            if not found and (losses := _position_losses(output, targets)) is not None:
                found.append(losses.flatten().cpu().numpy())

        with model.register_forward_hook(hook):
            yield
        if not found:
            raise TokenloomError(
                "by_source needs a model that returns logits for each position, and this one gave none. Turn off "
                "use_liger_kernel or any other fused loss, or remove by_source."
            )
        self._add(batch, found[0], (targets != IGNORE).flatten().cpu().numpy())

    def _add(self, batch: Batch, losses: Array, is_target: Array) -> None:
        """`losses` and `is_target` have an entry for each position of the flattened batch."""
        ids = batch.source_ids
        assert batch.place is not None
        if batch.place.builder.presentation.format == "flat":
            owners = np.repeat(ids, batch.lengths) if batch.lengths.any() else ids[:1].repeat(len(losses))
        else:
            owners = np.repeat(ids, batch["shift_labels"].shape[1])
        if len(owners) != len(losses):
            raise TokenloomError(
                f"Step {batch.step:,}: by_source follows the batch's rows, and the transform has changed them. Keep "
                "their shape, or remove by_source."
            )
        knows_bytes = self._has_bytes and not (batch.edits and batch.edits.has_other_targets)
        sizes = batch.row_bytes if knows_bytes else np.full(len(ids), np.nan)
        for line, own, values in ((_LOSS, owners, losses), (_TARGETS, owners, is_target), (_BYTES, ids, sizes)):
            # The first bin takes the empty rows.
            self._sums[line] += np.bincount(own + 1, values, len(self._names) + 1)[1:]

    def take(self, prefix: str = "") -> dict[str, float]:
        """The metrics of each source that had a target. Every rank must call it. The sums then start again."""
        sums = np.sum(gather_object([self._sums]), axis=0)
        self._sums = np.zeros_like(self._sums)
        metrics = {}
        for name, (loss, targets, size) in zip(self._names, sums.T.tolist(), strict=True):
            if targets:
                metrics[f"{prefix}loss/{name}"] = loss / targets
            if targets and size > 0:
                metrics[f"{prefix}bits_per_byte/{name}"] = loss / size / math.log(2)
        return metrics


def _position_losses(output: Any, targets: torch.Tensor) -> torch.Tensor | None:
    """The cross-entropy at each position, 0 where there is no target, or None if the model's output does not tell."""
    if isinstance(output, Mapping):
        log_probs: Any = output.get("log_probs")  # TRL's fused head gives these in place of logits
        if torch.is_tensor(log_probs) and log_probs.shape == targets.shape:
            return -log_probs.detach().float()
        output = output.get("logits")
    candidates = output if isinstance(output, tuple | list) else [output]
    logits = next((one for one in candidates if torch.is_tensor(one) and one.shape[:-1] == targets.shape), None)
    if logits is None:
        return None
    size = max(1, _LOGITS_AT_ONCE // logits.shape[-1])
    parts = zip(logits.detach().flatten(0, 1).split(size), targets.flatten().to(logits.device).split(size), strict=True)
    return torch.cat([torch.nn.functional.cross_entropy(one.float(), own, reduction="none") for one, own in parts])
