"""Runs of DPOTrainer, RewardTrainer and a classifier's Trainer, on data whose last steps are mostly empty rows."""

import random

import torch
import transformers
import trl
from plain_runs import Run
from tiny_llama import tiny_classifier, tiny_llama
from trainer_runs import SETTINGS
from trl_sft import stand_in_tokenizer

import tokenloom as tl
from tokenloom.adapters import with_loader

TRAINERS = {
    "dpo": (trl.DPOTrainer, trl.DPOConfig),
    "reward": (trl.RewardTrainer, trl.RewardConfig),
    "classifier": (transformers.Trainer, transformers.TrainingArguments),
}


def records(task):
    rng = random.Random(0)

    def word():
        return "".join(rng.choices("abcdefgh", k=rng.randint(3, 12)))

    if task == "classifier":
        return [{"text": word(), "label": None if n in (3, 20) else "xyz"[n % 3]} for n in range(26)]
    return [{"prompt": word(), "chosen": "y" + word(), "rejected": "n" + word(), "margin": n / 9} for n in range(26)]


def recipe(task, folder, rows=None, **keys):
    """17 rows to train on and 9 to evaluate, in steps of 8."""
    rows = rows or records(task)
    source = {"records": {"train": rows[:17], "validation": rows[17:]}}
    source |= {"kind": "choices"} if task == "classifier" else {"kind": "pairs", "template": "none"}
    source |= {"keep": ["margin"]} if task == "reward" else {}
    found = {"tokenizer": "bytes", "seq_len": 32, "batch_size": 8, "cache_dir": folder / "cache"}
    return found | {"sources": {"data": source | keys}}


def make(task, folder, data=None, given=None, model=None, adapted=True, **settings):
    """`given` has arguments of the trainer, and `settings` of its config."""
    base, config = TRAINERS[task]
    keys = {}
    if task != "classifier":
        keys["processing_class"] = stand_in_tokenizer()
        settings = {"gradient_checkpointing": False, "pad_to_multiple_of": None} | settings
    args = config(str(folder), **SETTINGS | settings)
    model = model or (tiny_llama(256) if task == "dpo" else tiny_classifier(256, 1 if task == "reward" else 3))
    if task == "dpo":
        keys["ref_model"] = tiny_llama(256)
    if adapted:
        data = data or recipe(task, folder)
        keys |= {"train_dataset": tl.Loader(data), "eval_dataset": tl.Loader(data, split="validation")}
        base = with_loader(base)
    keys["optimizers"] = (torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5), None)
    return base(model, args=args, **keys | (given or {}))


def outcome(task, folder, resume=None, **settings):
    """The weights after training, the metrics of an evaluation, and the predictions of all but DPO."""
    trainer = make(task, folder, **settings)
    trainer.train(resume and str(resume))
    metrics = trainer.evaluate()
    found = {"weights": Run().end(trainer.model).weights}
    names = ("loss", "accuracy", "rewards/accuracies", "rewards/margins", "margin", "min_reward")
    found["metrics"] = {name: metrics[f"eval_{name}"] for name in names if f"eval_{name}" in metrics}
    if task == "classifier":
        found["predictions"] = trainer.predict(trainer.eval_dataset)[:2]
    return found
