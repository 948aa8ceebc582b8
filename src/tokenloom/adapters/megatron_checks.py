"""Refuses the arguments of Megatron-LM that disagree with a recipe, or that it makes void."""

from typing import Any

from megatron.core.num_microbatches_calculator import RampupBatchsizeNumMicroBatchesCalculator

from tokenloom.adapters.fixed_rows import check_vocabulary, step_shapes
from tokenloom.errors import TokenloomError
from tokenloom.loader import Loader
from tokenloom.models.fit import packs

# Each argument, and what takes its place in a recipe.
_VOID = {
    "data_path": "sources",
    "data_args_path": "sources",
    "train_data_path": "sources",
    "valid_data_path": "holdout",
    "test_data_path": "holdout",
    "per_split_data_args_path": "sources",
    "split": "holdout",
    "multiple_validation_sets": "holdout",
    "mock_data": "synthetic sources",
    "sft": "kind: chat",
    "fim_data": "objective: fim",
    "reset_position_ids": "isolate: true",
    "reset_attention_mask": "isolate: true",
    "eod_mask_loss": "isolate: true",
    "iterations_to_skip": "skip_steps",
    "phase_transition_iterations": "phases",
    "step_batch_size_schedule": "phases",
    "decrease_batch_size_if_needed": "batch_size",
    "hybrid_context_parallel": "layout: pack",
}


def check_settings(args: Any) -> None:
    """The checks that need no recipe."""
    if args.dataloader_type != "external":
        raise TokenloomError("Megatron would divide the batches among the ranks again. Set --dataloader-type external.")
    for name, instead in _VOID.items():
        if getattr(args, name, None):
            flag = "--" + name.replace("_", "-")
            raise TokenloomError(f"{flag} does not apply to a recipe's batches. Remove it; a recipe has {instead}.")
    if args.create_attention_mask_in_dataloader:
        raise TokenloomError(
            "A recipe's batches have no attention mask, and tensor-parallel ranks would wait for one. Set "
            "--no-create-attention-mask-in-dataloader."
        )
    if not args.calculate_per_token_loss:
        raise TokenloomError(
            "Megatron would take the mean of each micro-batch, so a target's weight would depend on how a step is "
            "divided. Set --calculate-per-token-loss."
        )


def check_rows(args: Any, loader: Loader) -> None:
    """Raises if Megatron cannot embed the loader's ids, or cannot keep its documents apart."""
    run = loader.cursor.run
    check_vocabulary(loader, args.padded_vocab_size, "Megatron's padded_vocab_size")
    if not packs(run):
        return
    if args.micro_batch_size != 1:
        raise TokenloomError(
            f"--micro-batch-size is {args.micro_batch_size}, and Megatron keeps packed documents apart only in "
            "micro-batches of one row. Set it to 1, or use layout: windows, or concat without isolate."
        )
    parts = 2 * args.context_parallel_size
    if args.context_parallel_size > 1 and run.recipe.align % parts:
        raise TokenloomError(
            f"--context-parallel-size {args.context_parallel_size} cuts each packed document into {parts} equal parts. "
            f"Set align: {parts} in the recipe, or a multiple of that."
        )


def check_steps(args: Any, loader: Loader) -> None:
    """Raises unless each iteration that this launch will train has the shape of its step.

    The loader stands at `args.iteration`.
    """
    shapes = step_shapes(loader, args.iteration)
    if args.train_iters > (end := shapes[-1].end if shapes else args.iteration):
        raise TokenloomError(
            f"--train-iters is {args.train_iters:,}, and the recipe's data ends after {end:,} iterations. Lower it or "
            "--train-samples, or raise steps or epochs in the recipe."
        )
    stop = args.train_iters
    if args.exit_interval:
        stop = min(stop, (args.iteration // args.exit_interval + 1) * args.exit_interval)
    samples = args.consumed_train_samples
    for shape in shapes:
        if shape.first >= stop:
            break
        remedy = "Set" if shape is shapes[0] else f"Stop there with --exit-interval {shape.first}, and resume with"
        if shape.seq_len != args.seq_length:
            raise TokenloomError(
                f"--seq-length is {args.seq_length:,}, and the recipe's seq_len is {shape.seq_len:,} after "
                f"{shape.first:,} iterations. {remedy} --seq-length {shape.seq_len}."
            )
        # Megatron's batch size never falls, so it is enough to compare the first and the last of these steps.
        for done in (shape.first, min(shape.end, stop) - 1):
            size = _batch_size(args, samples + (done - shape.first) * shape.batch_size)
            if size != shape.batch_size:
                flag = "--rampup-batch-size gives" if args.rampup_batch_size else "--global-batch-size is"
                raise TokenloomError(
                    f"{flag} {size:,}, and the recipe's batch_size is {shape.batch_size:,} after {done:,} iterations. "
                    f"{remedy} --global-batch-size {shape.batch_size}, or give the recipe phases that match."
                )
        samples += (shape.end - shape.first) * shape.batch_size


def _batch_size(args: Any, samples: int) -> int:
    """The rows that Megatron takes in the iteration that follows this many."""
    if not args.rampup_batch_size:
        return args.global_batch_size
    start, increment, length = map(int, args.rampup_batch_size)
    ramp = RampupBatchsizeNumMicroBatchesCalculator(
        global_batch_size=args.global_batch_size,
        micro_batch_size=args.micro_batch_size,
        data_parallel_size=args.data_parallel_size,
        decrease_batch_size_if_needed=False,
        rank=1,  # rank 0 logs
        start_global_batch_size=start,
        batch_size_increment=increment,
        ramup_samples=length,
    )
    ramp.update(samples, consistency_check=False)
    return ramp.get_current_global_batch_size()
