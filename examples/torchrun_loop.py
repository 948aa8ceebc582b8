"""A plain PyTorch loop with accumulation, checkpoints and validation in bits per byte.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/torchrun_loop.py runs/plain

Kill it and run it again, on any number of ranks or with plain `python`: it goes on from its last checkpoint.
"""

import argparse
import contextlib
import math
import os
from pathlib import Path

import torch
import torch.distributed as dist
from offline_recipe import SEQ_LEN, recipe
from tiny_gpt import TinyGPT, summed_loss
from torch.nn.parallel import DistributedDataParallel

import tokenloom as tl
from tokenloom.adapters import check_isolation


def over_ranks(value: torch.Tensor) -> float:
    if dist.is_initialized():
        dist.all_reduce(value)
    return value.item()


def backward(model: torch.nn.Module, batch: tl.Batch, parts: int, world_size: int) -> float:
    """Leaves the gradient of the loss per target over all ranks, and returns that loss."""
    total = batch["num_items_in_batch"] * world_size if "loss_weights" in batch else max(1, batch.num_targets)
    losses = []
    for number, micro in enumerate(batch.split(parts), 1):
        wait = isinstance(model, DistributedDataParallel) and number < parts
        with model.no_sync() if wait else contextlib.nullcontext():
            loss = summed_loss(model(**micro.inputs), micro["targets"], micro.get("loss_weights")) / total
            (loss * world_size).backward()  # DDP takes the mean of the ranks' gradients
        losses.append(loss.detach())
    return over_ranks(torch.stack(losses).sum())


@torch.no_grad()
def bits_per_byte(model: torch.nn.Module, validation: tl.Loader) -> float:
    losses, text_bytes = [], 0
    for batch in validation:
        losses.append(summed_loss(model(**batch.inputs), batch["targets"]))
        text_bytes += batch.num_bytes  # counts all ranks already
    return over_ranks(torch.stack(losses).sum()) / math.log(2) / text_bytes


def train(folder: Path, steps: int, every: int, parts: int, device: str = "cpu") -> None:
    data = recipe(folder, steps)
    loader, validation = tl.Loader(data, device=device), tl.Loader(data, split="validation", device=device)
    torch.manual_seed(0)
    model = TinyGPT(loader.vocab_size, SEQ_LEN).to(device)
    check_isolation(model, loader)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    saved, path = {"model": model, "optimizer": optimizer, "loader": loader}, folder / "checkpoint.pt"
    if path.exists():
        for name, state in torch.load(path, map_location="cpu").items():
            saved[name].load_state_dict(state)
    parallel = DistributedDataParallel(model) if dist.is_initialized() else model

    for batch in loader:
        report = f"step {batch.step}  loss {backward(parallel, batch, parts, loader.world_size):.6f}"
        optimizer.step()
        optimizer.zero_grad()
        if loader.step % every == 0 or loader.step == len(loader):
            report += f"  validation {bits_per_byte(model, validation):.6f} bits per byte"
            if loader.rank == 0:
                torch.save({name: part.state_dict() for name, part in saved.items()}, path.with_suffix(".partial"))
                path.with_suffix(".partial").replace(path)
        if loader.rank == 0:
            print(report, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--every", type=int, default=50, help="steps between checkpoints")
    parser.add_argument("--micro-batches", type=int, default=2)
    options = parser.parse_args()
    device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu"
    if "RANK" in os.environ:
        dist.init_process_group("gloo" if device == "cpu" else "nccl")
    train(options.folder, options.steps, options.every, options.micro_batches, device)
    if dist.is_initialized():
        dist.destroy_process_group()
