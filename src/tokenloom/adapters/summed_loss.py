"""Replaces the loss of a transformers model that takes a mean of its own, as BART and its kin do."""

from typing import Any

import torch


def with_summed_loss(model: Any, positional: Any, named: dict[str, Any], output: Any) -> Any:
    """A forward hook. The loss becomes the sum over `shift_labels`, divided by `num_items_in_batch`."""
    targets, items = named.get("shift_labels"), named.get("num_items_in_batch")
    if targets is None or items is None or output.get("logits") is None:
        return output  # the caller takes a loss of its own
    logits = output["logits"].float().flatten(0, 1)
    summed = torch.nn.functional.cross_entropy(logits, targets.flatten().to(logits.device), reduction="sum")
    # Under DataParallel there is a count for each device, and their losses must add up to the whole.
    output["loss"] = summed / items.to(logits.device) / items.numel()
    return output
