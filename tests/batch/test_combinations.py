"""Weights, columns, `align`, shuffles, `assign`, length phases and micro-batches together. Every token is unique."""

import collections
import itertools
import json
import random
from typing import NamedTuple

import numpy as np
import pytest
from corpora import jsonl

import tokenloom as tl
from tokenloom.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::tokenloom.TokenloomWarning")
KEEP = {"first": "first", "own": {"field": "input_ids", "per": "token"}}


class Token(NamedTuple):
    source: str
    document: range
    trained: range
    weight: float


@pytest.fixture
def tokens(tmp_path):
    """What each id is. Writes text.jsonl, and masked.jsonl, which has labels."""
    rng = random.Random(0)
    found = {}
    for source in ("text", "masked"):
        records = []
        for _ in range(25):
            ids = range(len(found) + 1, len(found) + 1 + rng.randint(2, 40))
            untrained = rng.randrange(1, min(4, len(ids))) if source == "masked" else 0
            token = Token(source, ids, ids[untrained:], rng.choice([0.5, 1, 3]))
            found |= dict.fromkeys(ids, token)
            labels = {"labels": [-100] * untrained + list(token.trained)} if untrained else {}
            records.append({"input_ids": list(ids), "first": ids[0], "loss_weight": token.weight} | labels)
        jsonl(tmp_path / f"{source}.jsonl", records)
    return found


def draw_recipe(rng, places):
    sources = {
        name: place
        | {"layout": "concat", "isolate": rng.random() < 0.6}
        | ({"weigh": "documents"} if rng.random() < 0.4 else {})
        for name, place in places.items()
    }
    sources["masked"] |= {"from_step": rng.randint(1, 6)} | rng.choice([{}, {"share": 0.3}])
    return {
        "seq_len": rng.choice([8, 32]),
        "max_seq_len": 64,
        "batch_size": 6,
        "steps": 16,
        "shuffle": rng.choice(["documents", "lanes"]),
        "assign": rng.choice(["balanced", "nearby"]),
        "align": rng.choice([1, 4]),
        "phases": [{"from_step": 3, "batch_size": 9, "ramp": 4}, {"from_step": rng.randint(4, 9), "seq_len": 16}],
        "sources": sources,
    }


def checked_targets(batch, recipe, tokens):
    """Each target with its weight, once its input, its context and its columns are seen to be right."""
    inputs = batch["input_ids"]
    targets = batch["targets" if "targets" in batch else "shift_labels"]
    is_target = targets != -100
    assert inputs.shape[1] % recipe["align"] == 0
    assert not batch["loss_weights"][~is_target].any()
    assert np.array_equal(batch.columns["own"][is_target], targets[is_target])
    firsts = batch.spread(batch.columns["first"])
    found = []
    for row, column in np.argwhere(is_target).tolist():
        before, target = int(inputs[row, column]), int(targets[row, column])
        token = tokens[target]
        keys = recipe["sources"][token.source]
        assert target in token.trained
        assert firsts[row, column] == tokens[before].document[0]
        if target == token.document[0]:
            assert not keys["isolate"]
            assert before == tokens[before].document[-1]
        else:
            assert before == target - 1
        if keys["isolate"]:
            position = batch["position_ids"][row, column] if "position_ids" in batch else column
            assert inputs[row, column - position] == before - position >= token.document[0]
        count = len(token.trained) - (keys["isolate"] and token.source == "text")
        weight = token.weight / count if "weigh" in keys else token.weight
        assert abs(batch["loss_weights"][row, column] - weight) < 1e-6
        found.append((target, weight))
    return found


def check_run(rng, recipe, tokens):
    ranks = rng.choice([2, 3])
    format = rng.choice(["shifted", "hf", "flat", "padded"])
    loaders = [tl.Loader(recipe, rank=rank, world_size=ranks, format=format, tensors="numpy") for rank in range(ranks)]
    counts = collections.Counter()
    for whole, *batches in zip(tl.Loader(recipe, tensors="numpy"), *loaders, strict=True):
        expected = sorted(checked_targets(whole, recipe, tokens))
        parts = [batch.split(2) if whole.step % 2 else batch.split(max_tokens=48) for batch in batches]
        assert len(set(map(len, parts))) == 1
        micros = list(itertools.chain(*parts))
        assert sorted(one for micro in micros for one in checked_targets(micro, recipe, tokens)) == expected
        total = sum(weight for _, weight in expected)
        assert [micro["num_items_in_batch"] * ranks for micro in micros] == pytest.approx([total] * len(micros))
        counts.update(target for target, _ in expected)
    for name, keys in recipe["sources"].items():
        served = [
            counts[number]
            for number, token in tokens.items()
            if token.source == name
            and number in token.trained
            and not (keys["isolate"] and number == token.document[0])
        ]
        assert 0 < max(served) <= min(served) + 1


@pytest.mark.slow_except(2)
@pytest.mark.parametrize("seed", range(6))
def test_each_target_comes_once_in_a_pass_with_its_weight_context_and_columns(tmp_path, tokens, seed):
    rng = random.Random(seed)
    places = {
        name: {"files": str(tmp_path / f"{name}.jsonl"), "kind": "ids", "keep": KEEP} for name in ("text", "masked")
    }
    check_run(rng, draw_recipe(rng, places) | {"shard_bytes": 2000}, tokens)


@pytest.mark.slow
def test_remote_stores_serve_the_same_combinations(tmp_path, tokens, s3):
    for name in ("text", "masked"):
        source = {"files": f"{name}.jsonl", "kind": "ids", "keep": KEEP}
        (tmp_path / "r.yaml").write_text(json.dumps({"sources": {name: source}}))
        assert not main(["prepare", str(tmp_path / "r.yaml"), "--out", f"{s3}/{name}"])
    for shuffle in ("documents", "lanes"):
        rng = random.Random(shuffle)
        recipe = draw_recipe(rng, {name: {"store": f"{s3}/{name}"} for name in ("text", "masked")})
        check_run(rng, recipe | {"shuffle": shuffle}, tokens)
