"""Runs of transformers' Trainer, TRL's SFTTrainer and Accelerate that can be compared with a plain one."""

import contextlib

import transformers
import trl
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from plain_runs import Run
from tiny_llama import tiny_llama
from trl_sft import stand_in_tokenizer

import tokenloom as tl
from tokenloom.adapters import with_loader

SETTINGS = {
    "num_train_epochs": 1,
    "gradient_accumulation_steps": 2,
    "per_device_eval_batch_size": 3,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0,
    "save_steps": 2,
    "logging_strategy": "no",
    "disable_tqdm": True,
    "report_to": "none",
    "use_cpu": True,
    "bf16": False,
}


def make_trainer(kind, folder, data, loader=None, given=None, model=None, by_source=False, **settings):
    """`loader` has arguments of the loaders, and `given` of the trainer."""
    base, config = {
        "Trainer": (transformers.Trainer, transformers.TrainingArguments),
        "SFTTrainer": (trl.SFTTrainer, trl.SFTConfig),
    }[kind]
    args, arguments = config(str(folder), **SETTINGS | settings), {"format": "hf"} | (loader or {})
    run, model = Run(), model or tiny_llama(256)
    keys = {
        "train_dataset": tl.Loader(data, **arguments),
        "eval_dataset": tl.Loader(data, **arguments | {"split": "validation"}),
        "optimizers": (run.watch(model), None),
        "processing_class": stand_in_tokenizer() if kind == "SFTTrainer" else None,
    }
    return with_loader(base, by_source=by_source)(model, args, **keys | (given or {})), run


def with_trainer(kind, folder, data, resume=None, **keys):
    trainer, run = make_trainer(kind, folder, data, **keys)
    trainer.train(resume and str(resume))
    return run.end(trainer.model, trainer.evaluate()["eval_loss"])


def with_accelerate(folder, data, resume=None):
    AcceleratorState._reset_state()
    accelerator, run, model = Accelerator(cpu=True), Run(), tiny_llama(256)
    prepared, optimizer, loader = accelerator.prepare(model, run.watch(model), tl.Loader(data, format="hf"))
    accelerator.register_for_checkpointing(loader)
    if resume:
        accelerator.load_state(str(resume))
    for batch in loader:
        for number, micro in enumerate(batch.split(2), 1):
            accelerator.sync_gradients = number == 2
            with contextlib.nullcontext() if accelerator.sync_gradients else accelerator.no_sync(prepared):
                accelerator.backward(prepared(**micro).loss)
        optimizer.step()
        optimizer.zero_grad()
        if len(run.steps) == 2 and not resume:
            accelerator.save_state(str(folder / "checkpoint-2"))
    accelerator.wait_for_everyone()
    return run.end(model)
