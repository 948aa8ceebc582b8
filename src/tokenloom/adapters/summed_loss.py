"""Makes the loss of a transformers model add up over micro-batches and ranks.

BART and its kin take a mean of their own, and a mixture of experts adds its whole router loss to each micro-batch.
"""

from dataclasses import dataclass
from typing import Any

import torch

from tokenloom.batch.fill import IGNORE


@dataclass(frozen=True)
class SummedLoss:
    """A forward hook. The loss becomes the sum over `shift_labels`, divided by `num_items_in_batch`."""

    always: bool
    """Whether the model's own loss is wrong even without a router loss."""
    router_weight: float | None
    weights: torch.Tensor | None = None
    """A factor for the loss of each target of the batch."""

    def __call__(self, model: Any, positional: Any, named: dict[str, Any], output: Any) -> Any:
        targets = named.get("shift_labels")
        items = named.get("num_items_in_batch")
        if targets is None or items is None or not isinstance(output, dict) or output.get("logits") is None:
            return output  # the caller takes a loss of its own
        router_loss: Any = None if self.router_weight is None else output.get("aux_loss")
        if not (self.always or torch.is_tensor(router_loss)):
            return output
        logits = output["logits"].float().flatten(0, 1)
        targets = targets.flatten().to(logits.device)
        if self.weights is None:
            counts = targets != IGNORE
            summed = torch.nn.functional.cross_entropy(logits, targets, reduction="sum")
        else:
            counts = self.weights.flatten().to(logits.device)
            summed = (torch.nn.functional.cross_entropy(logits, targets, reduction="none") * counts).sum()
        if torch.is_tensor(router_loss):  # a mean, so it counts once for each target
            summed = summed + self.router_weight * router_loss.mean().to(logits.device) * counts.sum()
        # Under DataParallel there is a count for each device, and their losses must add up to the whole.
        output["loss"] = summed / items.to(logits.device) / items.numel()
        return output
