"""The figures of each source as a trainer logs them, and as a slow loop over single documents finds them."""

import math
import random
from collections import Counter

import numpy as np
import pytest
import torch
from plain_runs import Run
from tiny_llama import tiny_llama
from trainer_runs import make_trainer

import tokenloom as tl

ON_TWO_RANKS = [("Trainer", "padded"), ("Trainer", "flat"), ("SFTTrainer", "hf")]
STEPS, EVERY = 4, 2


def recipe(folder):
    """ "books" has no validation split, and "late" is never trained. EOS is a target without a byte."""
    rng = random.Random(0)

    def texts(count, letters):
        return ["".join(rng.choices(letters, k=rng.randint(4, 12))) for _ in range(count)]

    sources = {
        "books": {"records": texts(30, "xyz")},
        "late": {"records": {"train": texts(9, "0123"), "validation": texts(9, "4567")}, "share": 0},
        "web": {"records": {"train": texts(60, "abcdé"), "validation": texts(25, "abcdeé")}},
    }
    sources = {name: keys | {"layout": "pack", "eos": 0} for name, keys in sources.items()}
    keys = {"tokenizer": "bytes", "seq_len": 32, "batch_size": 8, "steps": STEPS, "cache_dir": folder / "cache"}
    return keys | {"sources": sources}


def of_sources(logs):
    return [found for log in logs if (found := {key: value for key, value in log.items() if "/" in key})]


def logged(kind, folder, format, **settings):
    settings |= {"logging_strategy": "steps", "logging_steps": EVERY, "eval_strategy": "steps", "eval_steps": EVERY}
    trainer, _ = make_trainer(kind, folder, recipe(folder), {"format": format}, by_source=True, **settings)
    trainer.train()
    return of_sources(trainer.state.log_history)


def slow_logs(folder):
    data = recipe(folder)
    model = tiny_llama(256)
    optimizer = Run().watch(model)
    stores = tl.prepare(data)

    def losses(batches, split, sums):
        for segment in (segment for batch in batches for segment in batch.segments):
            ids = torch.tensor(stores[segment.source][split][segment.document])
            loss = torch.nn.functional.cross_entropy(model(ids[None, :-1]).logits[0], ids[1:], reduction="sum")
            name = segment.source
            sums.update({(name, "loss"): loss.item(), (name, "targets"): len(ids) - 1, (name, "bytes"): len(ids) - 2})
            yield loss

    def metrics(sums, prefix):
        names = {name for name, _ in sums}
        found = {f"{prefix}loss/{n}": sums[n, "loss"] / sums[n, "targets"] for n in names}
        return found | {f"{prefix}bits_per_byte/{n}": sums[n, "loss"] / sums[n, "bytes"] / math.log(2) for n in names}

    logs, sums = [], Counter()
    for batch in tl.Loader(data, world_size=1):
        (sum(losses([batch], "train", sums)) / batch.num_targets).backward()
        optimizer.step()
        optimizer.zero_grad()
        if (batch.step + 1) % EVERY == 0:
            held_out = Counter()
            list(losses(tl.Loader(data, split="validation", world_size=1), "validation", held_out))
            logs += [metrics(sums, ""), metrics(held_out, "eval_")]
            sums.clear()
    return logs


def assert_same_logs(found, expected):
    assert found == [pytest.approx(log, rel=1e-4) for log in expected]


def thin_out(batch):
    """Takes the loss off about half of each row, by its seed."""
    targets = batch["targets" if "targets" in batch else "shift_labels"]
    for row, seed in enumerate(batch.seeds):
        targets[row, np.random.default_rng(seed).random(targets.shape[1]) < 0.5] = -100
    return batch
