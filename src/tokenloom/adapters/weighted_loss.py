"""Applies a batch's `loss_weights` in Trainer and SFTTrainer, and refuses a loss that would ignore them."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from tokenloom.adapters.summed_loss import SummedLoss
from tokenloom.batch.weights import LOSS_WEIGHTS
from tokenloom.errors import TokenloomError
from tokenloom.models.structure import Model

_OWN_LOSS = (
    f'In a compute_loss of your own, multiply each target\'s loss by inputs["{LOSS_WEIGHTS}"], and set '
    "trainer.applies_loss_weights = True."
)
# The trainers whose loss is known to be the model's, or the sum of a fused head's `log_probs`.
_KNOWN_LOSSES = ("transformers.trainer", "trl.trainer.sft_trainer")


def has_own_compute_loss(trainer: Any, base: Any) -> bool:
    """Whether it is the user's, above or below `with_loader`. `base` is the class that `with_loader` was given."""
    outermost = next(owner for owner in type(trainer).__mro__ if "compute_loss" in vars(owner))
    return not outermost.__module__.startswith("tokenloom.") or base.compute_loss.__module__ not in _KNOWN_LOSSES


class WeightedLoss:
    """Weighs the loss that a model of transformers returns, or the `log_probs` that SFTTrainer sums."""

    def __init__(self, router_weight: float | None) -> None:
        self._router_weight = router_weight

    @classmethod
    def of(cls, trainer: Any, base: Any, model: Model) -> "WeightedLoss | None":
        """None if the user's own loss applies the weights. `base` is the class that `with_loader` was given."""
        problem = None
        if trainer.get_cp_size() > 1:
            raise TokenloomError("The recipe has weights, which context parallelism would not divide. Turn it off.")
        if getattr(trainer, "applies_loss_weights", False):
            return None
        if has_own_compute_loss(trainer, base):
            problem = f"{type(trainer).__name__}'s own compute_loss may ignore them"
        elif not model.has_stock_loss:
            problem = f"the loss of {model.name} may ignore them"
        elif getattr(trainer.args, "loss_type", "nll") != "nll":
            problem = f'loss_type="{trainer.args.loss_type}" cannot apply them'
        if problem:
            raise TokenloomError(f"The recipe has weights, and {problem}. {_OWN_LOSS}")
        return cls(model.router_weight)

    @contextlib.contextmanager
    def applied(self, model: torch.nn.Module, inputs: dict[str, Any], items: torch.Tensor) -> Iterator[torch.Tensor]:
        """Takes the weights out of `inputs`, weighs the model's calls inside the block, and gives the count to use.

        That count is 1, and the weights are divided by their sum in its place, since SFTTrainer takes no count below 1.
        """
        weights = inputs.pop(LOSS_WEIGHTS).to(items.device) / items.flatten()[0]
        summed = SummedLoss(always=True, router_weight=self._router_weight, weights=weights)
        is_applied = False

        def hook(module: Any, positional: Any, named: dict[str, Any], output: Any) -> Any:
            nonlocal is_applied
            if not isinstance(output, dict):
                return output
            if (log_probs := output.get("log_probs")) is not None:
                output["log_probs"] = log_probs * weights.to(log_probs.device)
                is_applied = True
            elif output.get("logits") is not None and "num_items_in_batch" in named:
                output = summed(module, positional, named, output)
                is_applied = True
            return output

        with model.register_forward_hook(hook, with_kwargs=True):
            yield torch.ones_like(items)
        if not is_applied:
            raise TokenloomError(
                "The recipe has weights, and the model returned no logits to apply them to. Turn off use_liger_kernel "
                "or any other fused loss, and leave return_dict on."
            )
