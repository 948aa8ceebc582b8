"""A recipe with weights, and the slow, obvious loop that trainers must agree with on it."""

import random

import torch
from plain_runs import Run

import tokenloom as tl


def conversations(count, seed):
    """Each as its record, and as the characters of its text with the weight of each."""
    rng = random.Random(seed)
    for _ in range(count):
        weight = rng.choice([0.01, 0.03, 0.1])  # so that a step's sum is below 1
        messages = []
        characters = []
        for _ in range(rng.randint(1, 2)):
            question, answer = ("".join(rng.choices("abcdefgh", k=rng.randint(2, 7))) for _ in range(2))
            turn = rng.choice([0.2, 1, 2.5])
            messages += [
                {"role": "user", "content": question},
                {"role": "assistant", "content": answer, "weight": turn},
            ]
            characters += [(one, 0) for one in question] + [(one, weight * turn) for one in answer]
        yield {"messages": messages, "weight": weight}, characters


SPLITS = {"train": list(conversations(34, 0)), "validation": list(conversations(18, 1))}


def recipe(folder):
    records = {split: [record for record, _ in found] for split, found in SPLITS.items()}
    source = {"records": records, "template": "none", "bos": False, "eos": False, "weigh": "documents"}
    found = {"tokenizer": "bytes", "seq_len": 32, "batch_size": 8, "cache_dir": folder / "cache"}
    return found | {"sources": {"chat": source}}


def weighted_mean(model, split, documents):
    """One document and one target at a time. The loader says only which documents."""
    summed = 0
    total = 0
    for document in documents:
        characters = SPLITS[split][document][1]
        ids = torch.tensor([ord(one) for one, _ in characters])
        scores = model(ids[None]).logits[0].log_softmax(-1)
        targets = [(at, weight) for at, (_, weight) in enumerate(characters) if weight]
        for at, weight in targets:
            summed -= scores[at - 1, ids[at]] * weight / len(targets)
            total += weight / len(targets)
    return summed / total


def obvious(model, data):
    run = Run()
    optimizer = run.watch(model)
    for batch in tl.Loader(data, world_size=1):
        weighted_mean(model, "train", [segment.document for segment in batch.segments]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return run.end(model, weighted_mean(model, "validation", range(len(SPLITS["validation"]))).item())


def assert_same(run, expected):
    torch.testing.assert_close(run.weights, expected.weights, rtol=1e-3, atol=2e-5)
    assert abs(run.validation - expected.validation) < 1e-4
