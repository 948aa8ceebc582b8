"""A recipe as Megatron-LM's dataset provider and batch function, for --dataloader-type external."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.utils import get_batch_on_this_cp_rank, get_thd_batch_on_this_cp_rank

from tokenloom.adapters import megatron_checks as checks
from tokenloom.adapters.fixed_rows import (
    FixedRows,
    MicroBatch,
    check_arguments,
    check_held_out_length,
    open_loader,
    step_shapes,
)
from tokenloom.adapters.megatron_states import StateWriter, resume
from tokenloom.batch.fill import IGNORE
from tokenloom.errors import TokenloomError
from tokenloom.loader import Loader
from tokenloom.models.fit import packs
from tokenloom.recipe import RecipeLike

TRAINER = "Megatron"


class MegatronData:
    """Serves a recipe to Megatron's `pretrain`, as its dataset provider. `get_args` is `megatron.training.get_args`.

    One step of the loader is one iteration. `arguments` go to the Loader. Documents that are packed and isolated also
    need `get_batch` in place of the training script's own.
    """

    is_distributed = True
    """Has Megatron call the provider on every rank, and not only on the first of each tensor-parallel group."""

    def __init__(self, recipe: RecipeLike, get_args: Callable[[], Any], **arguments: Any) -> None:
        check_arguments(arguments, TRAINER)
        self._recipe = recipe
        self._get_args = get_args
        self._arguments = arguments
        self._in_get_batch = False

    def __call__(self, num_samples: object = None, vp_stage: int | None = None) -> tuple[Any, Any, Any]:
        """Iterators over the micro-batches of training, validation and test. Each virtual stage gets its own."""
        args = self._get_args()
        checks.check_settings(args)
        loader = self._open(args, "train")
        training = None
        if not args.skip_train:
            resume(args, loader)
            checks.check_steps(args, loader)
            rows = self._rows(args, loader)
            is_first = torch.distributed.get_rank() == 0 and not vp_stage
            writer = StateWriter(args, rows.state_dict()) if args.save and is_first else None
            training = _MicroBatches(_training(rows, writer), self._converter(loader), 0)
        if not (args.full_validation or args.eval_iters):
            return training, None, None
        if "validation" not in loader.splits:
            flag = "--full-validation" if args.full_validation else f"--eval-iters {args.eval_iters}"
            raise TokenloomError(
                f"{flag} needs a validation split, and the recipe has none. Give a source a holdout, or set "
                "--eval-iters 0."
            )
        held_out = {split: self._open(args, split) for split in ("validation", "test") if split in loader.splits}
        iterations = _evaluation_length(args, list(held_out.values()))
        count = iterations * args.global_batch_size // (args.micro_batch_size * args.data_parallel_size)
        feeds = {
            split: _MicroBatches(self._evaluations(args, own, count), self._converter(own), iterations)
            for split, own in held_out.items()
        }
        return training, feeds["validation"], feeds.get("test")

    def get_batch(self, data_iterator: Any, vp_stage: int | None = None) -> tuple[Any, ...]:
        """Returns tokens, labels, loss_mask, attention_mask, position_ids and packed_seq_params, as in pretrain_gpt.py.

        Each rank reads its own micro-batch. So all tensor-parallel ranks and pipeline stages have the bounds of packed
        documents, which the script's own function does not pass on.
        """
        self._in_get_batch = True
        try:
            data = next(data_iterator)
        finally:
            self._in_get_batch = False
        device = torch.cuda.current_device() if torch.cuda.is_available() else "cpu"
        batch = {
            key: data[key].to(device, non_blocking=True) for key in ("tokens", "labels", "loss_mask", "position_ids")
        }
        params = None
        if "cu_seqlens" in data:
            bounds = data["cu_seqlens"][0].to(device, non_blocking=True)
            batch, params = get_thd_batch_on_this_cp_rank(batch, bounds, bounds, data["max_seqlen"])
        else:
            batch = get_batch_on_this_cp_rank(batch)
        return batch["tokens"], batch["labels"], batch["loss_mask"], None, batch["position_ids"], params

    def _open(self, args: Any, split: str) -> Loader:
        rank = parallel_state.get_data_parallel_rank()
        world_size = parallel_state.get_data_parallel_world_size()
        loader = open_loader(self._recipe, self._arguments, split, rank, world_size, TRAINER)
        checks.check_rows(args, loader)
        return loader

    def _rows(self, args: Any, loader: Loader) -> FixedRows:
        return FixedRows(loader, args.micro_batch_size, args.micro_batch_size, args.seq_length, TRAINER)

    def _evaluations(self, args: Any, loader: Loader, count: int) -> Iterator[MicroBatch]:
        """The split's first `count` micro-batches, again for each evaluation. Empty ones follow its end."""
        empty = MicroBatch.empty(args.micro_batch_size, args.seq_length)
        while True:
            loader.seek(0)
            yield from itertools.islice(itertools.chain(self._rows(args, loader), itertools.repeat(empty)), count)

    def _converter(self, loader: Loader) -> Callable[[MicroBatch], dict[str, torch.Tensor]]:
        is_packed = packs(loader.cursor.run)

        def convert(micro: MicroBatch) -> dict[str, torch.Tensor]:
            if not is_packed:
                return _tensors(micro)
            if not self._in_get_batch:
                raise TokenloomError(
                    "The recipe packs isolated documents, and Megatron's own get_batch does not give their bounds to "
                    "all ranks. Set pretrain_gpt.get_batch to the get_batch of this MegatronData."
                )
            return _tensors(micro) | _bounds(micro.positions[0])

        return convert


class _MicroBatches:
    """The iterator that Megatron wraps. With --full-validation, its length is the iterations of an evaluation."""

    def __init__(self, micros: Iterator[MicroBatch], convert: Callable[[MicroBatch], Any], iterations: int) -> None:
        self._micros = micros
        self._convert = convert
        self._iterations = iterations

    def __iter__(self) -> "_MicroBatches":
        return self

    def __next__(self) -> dict[str, torch.Tensor]:
        return self._convert(next(self._micros))

    def __len__(self) -> int:
        return self._iterations

    def __bool__(self) -> bool:
        return True


def _training(rows: FixedRows, writer: StateWriter | None) -> Iterator[MicroBatch]:
    for micro in rows:
        if writer is not None and rows.is_between_steps:
            writer.step_ended(rows.state_dict())
        yield micro


def _evaluation_length(args: Any, loaders: list[Loader]) -> int:
    """The iterations of each evaluation. Megatron takes as many for the test as for validation."""
    rows_per_pass = args.micro_batch_size * args.data_parallel_size
    whole = 0
    for loader in loaders:
        check_held_out_length(loader, args.seq_length, "--seq-length")
        passes = sum((shape.end - shape.first) * -(-shape.batch_size // rows_per_pass) for shape in step_shapes(loader))
        whole = max(whole, -(-passes * rows_per_pass // args.global_batch_size))
    if args.full_validation:
        return whole
    if args.eval_iters > whole:
        raise TokenloomError(
            f"--eval-iters is {args.eval_iters:,}, and the recipe's held-out rows fill {whole:,} iterations. Lower it, "
            "or set --full-validation in its place."
        )
    return args.eval_iters


def _tensors(micro: MicroBatch) -> dict[str, torch.Tensor]:
    return {
        "tokens": micro.inputs,
        "labels": micro.targets.clamp(min=0),
        "loss_mask": (micro.targets != IGNORE).float(),
        "position_ids": micro.positions,
    }


def _bounds(positions: torch.Tensor) -> dict[str, torch.Tensor]:
    """The bounds of a row's documents, each with the padding of `align`. The row's own padding is one more."""
    starts = (positions == 0).nonzero().flatten()
    bounds = torch.cat([starts, torch.tensor([len(positions)])]).int()
    return {"cu_seqlens": bounds[None], "max_seqlen": bounds.diff().max()[None]}
