"""Refuses Trainer settings that would silently lose, double or misweigh a loader's targets."""

from typing import Any

from tokenloom.adapters.feeds import holds_tokens, rows_per_rank
from tokenloom.errors import TokenloomError, printable
from tokenloom.loader import Loader
from tokenloom.models.fit import Fit, packs
from tokenloom.models.vocabulary import check_tokenizer

# What TRL and the Trainer would do to a dataset, and the recipe's key for the same.
_SHAPING = {
    "data_collator": "layout",
    "formatting_func": "fields",
    "packing": "layout: pack",
    "padding_free": 'format="flat"',
    "assistant_only_loss": "loss: assistant",
    "completion_only_loss": "loss: last",
    "chat_template_path": "template",
}
# A value that was left alone cannot be told from one that was set to the default.
_DEFAULT_BATCH_SIZE = 8


def nothing_shapes_data(given: dict[str, Any]) -> None:
    """Refuses collators, packing and the like among `given`, the arguments of the trainer's constructor."""
    for name, instead in _SHAPING.items():
        if given.get(name) or getattr(given.get("args"), name, None):
            raise TokenloomError(f"{name} has no effect on a loader's batches. Remove it; the loader has {instead}.")


def data_parallel_size(trainer: Any) -> int:
    return int(trainer.args.world_size // trainer.get_tp_size() // trainer.get_cp_size())


def fits_training(trainer: Any, loader: Loader) -> None:
    """Raises if the trainer's settings conflict with training on this loader."""
    _check_common_settings(trainer, loader)
    args = trainer.args
    rows = rows_per_rank(loader)[0]
    size = args.per_device_train_batch_size
    parts = args.gradient_accumulation_steps
    if args.auto_find_batch_size:
        raise TokenloomError(
            "auto_find_batch_size cannot change a recipe's batches. Raise gradient_accumulation_steps."
        )
    if size not in (_DEFAULT_BATCH_SIZE, -(-rows // parts)):
        raise TokenloomError(
            f"per_device_train_batch_size is {size}, but the recipe's batch_size gives each rank {rows} rows a step, "
            f"in {parts} micro-batches. Remove it, or set batch_size: {size * parts * loader.world_size}."
        )


def fits_evaluation(trainer: Any, loader: Loader) -> None:
    """Raises if the trainer's settings conflict with evaluating on this loader."""
    _check_common_settings(trainer, loader)
    if trainer.args.batch_eval_metrics:
        raise TokenloomError("batch_eval_metrics finds the last batch only in a DataLoader. Turn it off.")


def sees_whole_rows(trainer: Any) -> None:
    """Raises if a process gets only a part of each row, whose loss `by_source` could not assign."""
    if trainer.get_cp_size() > 1:
        raise TokenloomError("by_source needs the logits of whole rows, which context parallelism divides. Remove it.")


def gathers_padded_rows(trainer: Any) -> None:
    """Raises if the trainer would gather inputs from ranks that differ in their number of rows."""
    if "inputs" in trainer.args.include_for_metrics and trainer.args.world_size > 1:
        raise TokenloomError(
            'The trainer cannot gather the inputs of format="padded", in which ranks differ in their rows. Remove '
            '"inputs" from include_for_metrics.'
        )


def fits_tokens(trainer: Any, loader: Loader) -> None:
    """Raises unless the loader has rows of tokens, whose targets the trainer would weigh alike."""
    args = trainer.args
    size = data_parallel_size(trainer)
    if not holds_tokens(loader):
        raise TokenloomError(
            f"{type(trainer).__name__} takes rows of tokens (got kind: {loader.cursor.run.kind.name}). Pairs go to "
            "TRL's DPOTrainer or RewardTrainer, and choices to the Trainer of a sequence classifier."
        )
    if trainer.get_cp_size() > 1 and packs(loader.cursor.run):
        raise TokenloomError(
            "Context parallelism attends to all of a row, so packed documents would leak into each other. Use "
            "layout: windows, or concat without isolate."
        )
    if (size > 1 or args.n_gpu > 1) and not args.average_tokens_across_devices:
        raise TokenloomError(
            "Without average_tokens_across_devices, a target's weight depends on the rank that it falls to. Turn it on."
        )
    if args.label_smoothing_factor or trainer.compute_loss_func is not None:
        name = "label_smoothing_factor" if args.label_smoothing_factor else "compute_loss_func"
        raise TokenloomError(
            f'{name} is given only "labels", which lack the last target of each full row. Override compute_loss '
            'instead, and take the loss on inputs["shift_labels"].'
        )


def _check_common_settings(trainer: Any, loader: Loader) -> None:
    args = trainer.args
    size = data_parallel_size(trainer)
    if trainer.get_sp_size() > 1:
        raise TokenloomError("DeepSpeed's sequence parallelism divides a DataLoader, and cannot take a loader.")
    if loader.world_size != size or (size == args.world_size and loader.rank != args.process_index):
        raise TokenloomError(
            f"The loader is rank {loader.rank} of {loader.world_size}, and this is process {args.process_index} of a "
            f"trainer with {size} data-parallel ranks, so rows would be doubled or lost. Make the loader after the "
            "TrainingArguments, or pass it the data-parallel rank and world_size."
        )
    check_tokenizer(trainer.processing_class, loader.cursor.run.vocabulary)


def own_loss_adds_up(trainer: Any, fit: Fit, overridden: bool) -> None:
    """Raises unless the model's own loss, which cannot be replaced, adds up over micro-batches.

    `overridden` says that the trainer has a compute_loss of its own.
    """
    labels = fit.labels()
    if labels != "shifted" and not (trainer.model_accepts_loss_kwargs and (overridden or labels is None)):
        raise TokenloomError(
            f"{printable(fit.model.name)} does not take num_items_in_batch and shift_labels, so micro-batches would be "
            "misweighed and an empty one would give NaN. Override compute_loss to divide the summed loss on "
            "shift_labels by it, and set trainer.model_accepts_loss_kwargs = True."
        )
