"""Makes TRL's DPOTrainer take loaders of pairs."""

from typing import Any

from tokenloom.adapters.pairs import WithPairs, kept_columns
from tokenloom.errors import TokenloomError
from tokenloom.loader import Loader

_REFERENCE = ("ref_chosen_logps", "ref_rejected_logps")
_KEEP = f"keep: [{', '.join(_REFERENCE)}]"


class WithDPO(WithPairs):
    """Takes the reference's log-probabilities from the recipe's columns, if it has them, and else leaves it to TRL."""

    _sequence_keys = ("input_ids", "attention_mask", "completion_mask")
    _column_keys = _REFERENCE
    _switched: Any = None
    """The user's config, while its `precompute_ref_log_probs` is turned on for the constructor."""

    def __init__(self, *positional: Any, **named: Any) -> None:
        try:
            super().__init__(*positional, **named)
        finally:
            if self._switched is not None:
                self._switched.precompute_ref_log_probs = False
        if isinstance(self.train_dataset, Loader):
            self.precompute_ref_logps = _has_reference(self.train_dataset)

    def _check_arguments(self, given: dict[str, Any]) -> None:
        super()._check_arguments(given)
        args: Any = given.get("args")
        precomputes = getattr(args, "precompute_ref_log_probs", False)
        if not _has_reference(given["train_dataset"]):
            if precomputes:
                raise TokenloomError(
                    "precompute_ref_log_probs cannot add columns to a loader. Remove it, or put the reference's "
                    f"log-probabilities into the records and set {_KEEP}."
                )
        elif given.get("ref_model") is not None or getattr(args, "sync_ref_model", False):
            name = "sync_ref_model" if given.get("ref_model") is None else "ref_model"
            raise TokenloomError(f"{name} has no effect, since the recipe has {_KEEP}. Remove one of the two.")
        elif args is not None and not precomputes:
            args.precompute_ref_log_probs = True  # or TRL loads a reference model
            self._switched = args

    def _check_examples(self, loader: Loader) -> None:
        super()._check_examples(loader)
        if _has_reference(loader) != self.precompute_ref_logps:
            raise TokenloomError(
                f"Training and evaluation must have the same reference: either a model, or in every recipe {_KEEP}."
            )

    def _precompute_ref_logps(self, dataset: Any, *positional: Any, **named: Any) -> Any:
        if isinstance(dataset, Loader) or dataset is getattr(self, "_placeholder_dataset", None):
            return dataset
        if set(getattr(dataset, "column_names", None) or ()).issuperset(_REFERENCE):  # TRL would fail to add them again
            return dataset
        return super()._precompute_ref_logps(dataset, *positional, **named)

    def evaluate(self, eval_dataset: Any = None, *positional: Any, **named: Any) -> Any:
        given = eval_dataset.values() if isinstance(eval_dataset, dict) else [eval_dataset]
        if not all(isinstance(one, Loader) for one in given):
            return super().evaluate(eval_dataset, *positional, **named)
        # Passed as an argument, TRL would refuse it for want of a reference model, which columns make needless.
        before: Any = self.eval_dataset  # type: ignore[has-type]
        self.eval_dataset = eval_dataset
        try:
            return super().evaluate(None, *positional, **named)
        finally:
            self.eval_dataset = before


def _has_reference(loader: Loader) -> bool:
    kept = kept_columns(loader).intersection(_REFERENCE)
    if len(kept) == 1:
        raise TokenloomError(f"The recipe keeps only {kept.pop()}, and DPO needs both sides. Set {_KEEP}.")
    return bool(kept)
