"""Runs of TRL's GRPOTrainer that record what the reward function is given."""

import zlib
from types import SimpleNamespace

import torch
import trl
from byte_tokenizer import byte_tokenizer
from tiny_llama import tiny_llama
from trainer_runs import SETTINGS

import tokenloom as tl
from tokenloom.adapters import with_loader

GROUP = 2
SUMS = [{"question": f"What is {n} + {n}?", "answer": str(2 * n)} for n in range(16)]


def recipe(folder, records=SUMS, **keys):
    """11 prompts to train on, in steps of 3, and 5 held out. With 2 ranks, a group lies on both."""
    marked = [record | {"split": "train" if n < 11 else "validation"} for n, record in enumerate(records[:16])]
    source = {"records": marked, "kind": "prompts", "keep": ["answer"]}
    return {"tokenizer": "bytes", "batch_size": 3, "cache_dir": folder / "cache", "sources": {"s": source}} | keys


def score(answer):
    return zlib.crc32(answer.encode()) % 100


def make_trainer(folder, data, ranks=1, **settings):
    """Also returns, for each call of the reward function, its (question, answer) pairs."""
    calls = []

    def reward(prompts, completion_ids, answer, **others):
        calls.append([(prompt[-1]["content"], own) for prompt, own in zip(prompts, answer, strict=True)])
        # Within a group, rewards differ only in training.
        return [score(own) + trainer.model.training * ids[0] / 257 for ids, own in zip(completion_ids, answer)]  # noqa: B905

    sizes = {"per_device_train_batch_size": 2 if ranks == 1 else 1, "gradient_accumulation_steps": 3}
    sizes |= {"per_device_eval_batch_size": 4 // ranks, "num_generations": GROUP, "max_completion_length": 2}
    args = trl.GRPOConfig(str(folder), **SETTINGS | sizes | {"activation_checkpointing": False} | settings)
    loaders = {"train_dataset": tl.Loader(data), "eval_dataset": tl.Loader(data, split="validation")}
    trainer = with_loader(trl.GRPOTrainer)(tiny_llama(257), reward, args, processing_class=byte_tokenizer(), **loaders)
    return trainer, calls


def run(folder, data, resume=None, **settings):
    trainer, calls = make_trainer(folder, data, **settings)
    trainer.train(resume and str(resume))
    trained = calls[:]
    trainer.evaluate()
    return SimpleNamespace(
        trained=trained,
        evaluated=calls[len(trained) :],
        metrics=trainer.state.log_history[-1],
        steps=trainer.state.global_step,
        weights=trainer.model.state_dict(),
    )


def on_two_ranks(folder, barrier, records=SUMS):
    data = recipe(folder, records)
    whole = run(folder / "grpo", data, ranks=2, ddp_backend="gloo")
    barrier()
    return whole, run(folder / "grpo again", data, folder / "grpo" / "checkpoint-2", ranks=2, ddp_backend="gloo")


def expected_calls(data):
    """For each step, its prompts as groups. A short step starts over with its first."""
    steps = []
    for batch in tl.Loader(data, repeats=1, rank=0, world_size=1):
        rows = zip(batch["prompt"], batch["answer"], strict=True)
        pairs = [(prompt[-1]["content"], answer) for prompt, answer in rows if prompt]
        steps.append([pair for pair in (pairs * 3)[:3] for _ in range(GROUP)])
    return steps


def assert_evaluated(calls, metrics, records=SUMS):
    """Each held-out prompt was one group, and the logged reward is the mean over the prompts."""
    held_out = [(record["question"], record["answer"]) for record in records[11:16]]
    rows = [pair for call in calls for pair in call]
    assert rows[::GROUP] == rows[1::GROUP]
    assert sorted(rows[::GROUP]) == sorted(held_out)
    assert abs(metrics["eval_reward"] - sum(score(answer) for _, answer in held_out) / 5) < 1e-4


def assert_two_ranks(ranks, folder, records=SUMS):
    """`ranks` has each one's result of `on_two_ranks`. The trainer joins their rows in this order."""
    (first, first_again), (second, second_again) = ranks

    def joined(one, other):
        return [left + right for left, right in zip(one, other, strict=True)]

    expected = expected_calls(recipe(folder, records))
    assert joined(first.trained, second.trained) == expected
    assert joined(first_again.trained, second_again.trained) == expected[2:]
    assert_evaluated(joined(first.evaluated, second.evaluated), first.metrics, records)
    torch.testing.assert_close(first.weights, second.weights, rtol=0, atol=0)
