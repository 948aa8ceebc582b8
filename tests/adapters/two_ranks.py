"""One of two ranks under torchrun. Saves what it saw, and is then killed in the middle of the example's loop."""

import functools
import os
import signal
import sys
from pathlib import Path

import accelerate_loop
import example_runs
import grpo_runs
import source_runs
import torch
import torch.distributed as dist
import torchrun_loop
import weighted_runs
from accelerate import Accelerator
from plain_runs import recipe, refusal
from tiny_gpt import TinyGPT
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from trainer_runs import make_trainer, with_accelerate, with_trainer

import tokenloom as tl
from tokenloom.adapters import BatchDataset

STEPS, EVERY, KILLED_AT = 9, 3, 4


def gradients(data, parts):
    torch.manual_seed(0)
    model, loader = TinyGPT(256, 32), tl.Loader(data)
    parallel = DistributedDataParallel(model) if dist.is_initialized() else model
    found = []
    for step in (0, len(loader) - 1):
        torchrun_loop.backward(parallel, loader[step], parts, loader.world_size)
        found.append([parameter.grad for parameter in model.parameters()])
        model.zero_grad()
    return found


def rows(batches):
    return [batch["input_ids"].tolist() for batch in batches]


def observe(folder):
    data = recipe(folder)
    found = {"gradients": gradients(data, 2)}
    for shape in ((2, 1), (1, 2)):
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp"))["dp"]
        found[shape] = rows(tl.Loader(data, rank=mesh.get_local_rank(), world_size=mesh.size()))

    runs = {kind: functools.partial(with_trainer, kind, ddp_backend="gloo") for kind in ("Trainer", "SFTTrainer")}
    for kind, run in (runs | {"Accelerate": with_accelerate}).items():
        found[kind] = run(folder / kind, data)
        dist.barrier()
        found[kind, "resumed"] = run(folder / "again", data, folder / kind / "checkpoint-2")
    trainer, run = make_trainer("Trainer", folder / "again", data, loader={"format": "padded"}, ddp_backend="gloo")
    trainer.train()
    predicted = trainer.predict(trainer.eval_dataset)
    found["padded"] = run.end(trainer.model, predicted.metrics["test_loss"]), predicted.label_ids
    for kind, format in source_runs.ON_TWO_RANKS:
        found["by source", kind, format] = source_runs.logged(kind, folder / "again", format, ddp_backend="gloo")
    for kind, run in runs.items():
        found["weights", kind] = run(folder / "again", weighted_runs.recipe(folder))
    for task in example_runs.TRAINERS:
        found[task] = example_runs.outcome(task, folder / task, ddp_backend="gloo")
    thinning = {"transform": source_runs.thin_out, "recount": True, "format": "shifted"}
    found["transform"] = runs["Trainer"](folder / "again", data, loader=thinning)
    found["grpo"] = grpo_runs.on_two_ranks(folder, dist.barrier)
    found["accelerate example"] = accelerate_loop.train(folder / "accelerate example", 3)

    dataset = BatchDataset(tl.Loader(data))
    found["sampler"] = rows(DataLoader(dataset, batch_size=None, sampler=DistributedSampler(dataset, shuffle=False)))
    found["prepared"] = rows(Accelerator(cpu=True).prepare(DataLoader(dataset, collate_fn=lambda items: items[0])))
    found["no sampler"] = refusal(rows, DataLoader(dataset, batch_size=None))
    found["whole batches"] = refusal(runs["Trainer"], folder / "again", data, loader={"world_size": 1})
    found["own average"] = refusal(runs["Trainer"], folder / "again", data, average_tokens_across_devices=False)
    return found


def main(folder):
    dist.init_process_group("gloo")
    torch.save(observe(folder), folder / f"rank-{dist.get_rank()}.pt")
    torchrun_loop.train(folder / "whole", STEPS, EVERY, 2)
    dist.barrier()
    backward = torchrun_loop.backward

    def fatal(model, batch, *others):
        loss = backward(model, batch, *others)
        if batch.step == KILLED_AT:
            os.kill(os.getpid(), signal.SIGKILL)
        return loss

    torchrun_loop.backward = fatal
    torchrun_loop.train(folder / "killed", STEPS, EVERY, 2)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
