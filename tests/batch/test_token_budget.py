"""split(max_tokens=): micro-batches within the budget, as many on every rank, that hold all of the batch."""

import itertools
import pickle
import random
import runpy
from pathlib import Path

import numpy as np
import pytest

import tokenloom as tl
from tokenloom.batch.token_budget import least_padded_groups

pytestmark = pytest.mark.filterwarnings("ignore::tokenloom.TokenloomWarning")
FORMATS = ["shifted", "hf", "flat", "padded"]
PAIRS = [{"prompt": "q" * (n % 5 + 1), "chosen": "A" * (n % 7 + 1), "rejected": "b" * (n % 11 + 1)} for n in range(23)]
CHATS = [{"prompt": "q" * (n % 4 + 1), "completion": "A" * (n * n % 13 + 1), "n": n + 1} for n in range(40)]


def loader(records=CHATS, source=None, batch_size=7, **arguments):
    source = {"records": records, "template": "none"} | (source or {})
    recipe = {"tokenizer": "bytes", "seq_len": 20, "batch_size": batch_size, "sources": {"a": source}}
    return tl.Loader(recipe, **{"tensors": "numpy"} | arguments)


def trained(batch, *further):
    """(side, input, target, further values) at each position that carries loss."""
    found = []
    for key, targets in batch.items():
        if key.endswith(("targets", "shift_labels")):
            side = key.removesuffix("targets").removesuffix("shift_labels")
            arrays = (batch[f"{side}input_ids"], targets, *further)
            found += [(side, *row) for row in zip(*(a[targets != -100].tolist() for a in arrays), strict=True)]
    return found


def positions(batch):
    return sum(int(np.prod(value.shape)) for key, value in batch.items() if key.endswith("input_ids"))


def rows(batch):
    described = zip(batch.lengths.tolist(), batch.sources, batch.seeds.tolist(), batch.row_bytes.tolist(), strict=True)
    return [row for row in described if row[0]]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("records", "source", "budget"),
    [(CHATS, {}, 30), (CHATS, {"layout": "windows"}, 24), (CHATS, {"layout": "concat"}, 45), (PAIRS, {}, 50)],
    ids=["pack", "windows", "concat", "pairs"],
)
def test_all_ranks_get_as_many_micro_batches_which_hold_their_rows(format, records, source, budget):
    ranks = [loader(records, source, format=format, rank=rank, world_size=3) for rank in range(3)]
    for batches in zip(*ranks, strict=True):
        split = [batch.split(max_tokens=budget) for batch in batches]
        assert len({len(micros) for micros in split}) == 1
        for batch, micros in zip(batches, split, strict=True):
            assert sorted(one for micro in micros for one in trained(micro)) == sorted(trained(batch))
            assert sorted(row for micro in micros for row in rows(micro)) == sorted(rows(batch))
            assert sum(len(micro.segments) for micro in micros) == len(batch.segments)
            for micro in micros:
                assert positions(micro) <= budget
                assert micro.keys() == batch.keys()
                assert micro.get("num_items_in_batch") == batch.get("num_items_in_batch")
                assert pickle.loads(pickle.dumps(micro)).sources == micro.sources
                if records is CHATS and format != "flat":
                    assert micro["input_ids"].shape == (len(micro.lengths), max(1, micro.lengths.max()))
                for side in ("", "chosen_", "rejected_"):
                    if (edges := micro.get(f"{side}cu_seq_lens_q")) is not None:
                        places = micro[f"{side}position_ids"].reshape(-1)
                        assert edges.tolist() == [*np.flatnonzero(places == 0), len(places)]
                        assert micro[f"{side}max_length_q"] == np.diff(edges).max()


@pytest.mark.parametrize("tensors", ["numpy", pytest.param("torch", marks=pytest.mark.slow)])
@pytest.mark.parametrize("format", FORMATS)
def test_columns_and_changes_follow_their_rows(format, tensors):
    def mark(batch):
        batch["number"] = batch.spread(batch.columns["n"])
        batch["seed"] = batch.seeds.tolist()
        return batch

    for batch in loader(source={"keep": {"n": "n"}}, format=format, tensors=tensors, transform=mark):
        batch["input_ids"] += 1
        micros = batch.split(max_tokens=40)
        found = [one for micro in micros for one in trained(micro, micro["number"])]
        assert sorted(found) == sorted(trained(batch, batch["number"]))
        for micro in micros:
            assert micro["number"].tolist() == micro.spread(micro.columns["n"]).tolist()
            assert micro["seed"] == micro.seeds.tolist()
            assert [segment.line for segment in micro.segments] == micro.columns["n"].tolist()


def test_a_mask_of_each_position_by_each_is_trimmed_both_ways():
    batch = loader(source={"layout": "windows"})[0]
    batch["mask"] = batch["segment_ids"][:, None, :, None] == batch["segment_ids"][:, None, None, :]
    for micro in batch.split(max_tokens=30):
        assert (micro["mask"] == (micro["segment_ids"][:, None, :, None] == micro["segment_ids"][:, None, None])).all()


@pytest.mark.parametrize("tensors", ["numpy", pytest.param("torch", marks=pytest.mark.slow)])
def test_a_rank_with_too_few_rows_gets_empty_ones(tensors):
    records = [{"prompt": "q", "completion": "A" * size, "n": 1} for size in (19, 11, 6)]
    keys = {"source": {"keep": {"n": "n"}}, "batch_size": 2, "format": "padded", "world_size": 2, "tensors": tensors}
    batches = [loader(records, rank=rank, **keys)[0] for rank in range(2)]
    batch = min(batches, key=lambda one: len(one.lengths))
    batch |= {"weight": batch.spread(batch.columns["n"]), "names": ["long"], "scale": 3}
    whole, empty = batch.split(max_tokens=20)
    assert trained(whole) == trained(batch)
    assert (empty.sources, empty.segments, empty.lengths.tolist()) == ([None], [], [0])
    assert [empty[key].tolist() for key in ("shift_labels", "attention_mask", "weight")] == [[[-100]], [[1]], [[0]]]
    assert (empty["names"], empty["scale"], empty.spread(empty.columns["n"]).tolist()) == ([None], 3, [[0]])


def test_rows_that_an_objective_rewrites_are_measured_alike_on_all_ranks():
    records = [{"text": "abcdefghijkl"[: n % 11 + 2]} for n in range(40)]
    source = {"records": records, "objective": {"name": "fim", "tokens": [250, 251, 252]}}
    recipe = {"tokenizer": "bytes", "seq_len": 32, "batch_size": 4, "sources": {"a": source}}
    ranks = [tl.Loader(recipe, format="padded", tensors="numpy", rank=rank, world_size=2) for rank in range(2)]
    for batches in zip(*ranks, strict=True):
        one, other = (batch.split(max_tokens=32) for batch in batches)
        assert len(one) == len(other)
        assert max(map(positions, one + other)) <= 32


def test_the_groups_have_the_least_padding_of_all_that_fit():
    rng = random.Random(0)
    for _ in range(200):
        sizes = np.array([rng.randint(1, 12) for _ in range(rng.randint(1, 8))])
        count = rng.randint(1, len(sizes))
        budget = rng.randint(12, 40)
        falling = np.sort(sizes)[::-1]
        ways = [np.split(falling, cuts) for cuts in itertools.combinations(range(1, len(sizes)), count - 1)]
        costs = [[len(group) * group[0] for group in way] for way in ways]
        if fitting := [sum(cost) for cost in costs if max(cost) <= budget]:
            groups = least_padded_groups(sizes, count, budget)
            found = [len(group) * sizes[group].max() for group in groups]
            assert (len(found), sum(found)) == (count, min(fitting))
            assert max(found) <= budget
            assert sorted(np.concatenate(groups)) == list(range(len(sizes)))


def test_a_row_that_is_too_long_is_refused_on_every_rank():
    records = [{"prompt": "q", "completion": "A" * size} for size in (15, 2)]
    for rank in range(2):
        batch = loader(records, {"layout": "windows"}, 2, rank=rank, world_size=2)[0]
        with pytest.raises(tl.TokenloomError, match="a row takes 16 positions, and max_tokens is 10"):
            batch.split(max_tokens=10)


def test_what_cannot_be_split_by_size_is_refused():
    batch = loader(source={"layout": "windows"}, rank=0, world_size=2)[0]
    assert len(batch.split(max_tokens=10**30)) == 1
    for arguments in ({}, {"parts": 2, "max_tokens": 50}, {"max_tokens": 0}, {"max_tokens": 50.0}):
        with pytest.raises(tl.TokenloomError, match="max_tokens"):
            batch.split(**arguments)
    with pytest.raises(tl.TokenloomError, match="not on a micro-batch"):
        batch.split(2)[0].split(max_tokens=50)
    batch["targets"][:, -1] = 5
    with pytest.raises(tl.TokenloomError, match="has been given targets there"):
        batch.split(max_tokens=50)
    source = {"records": [{"question": "Which?", "choices": ["a", "b"], "answer": 0}], "kind": "choices"}
    choices = tl.Loader({"tokenizer": "bytes", "batch_size": 1, "sources": {"a": source}}, tensors="numpy")
    with pytest.raises(tl.TokenloomError, match="Give a number of parts"):
        choices[0].split(max_tokens=50)


@pytest.mark.slow
def test_gsm8k_has_little_padding_and_the_same_loss(samples):
    import torch
    from tiny_models import tiny

    source = {"files": str(samples / "gsm8k_test.jsonl"), "layout": "windows"}
    recipe = {"tokenizer": "bytes", "seq_len": 2048, "batch_size": 128, "sources": {"gsm8k": source}}
    micros = [micro for batch in tl.Loader(recipe, format="padded") for micro in batch.split(max_tokens=4096)]
    assert sum(len(micro.segments) for micro in micros) == 1319
    assert sum(micro.lengths.sum() for micro in micros) > 0.95 * sum(map(positions, micros))
    model = tiny("llama", num_hidden_layers=1)
    for format in ("padded", "hf"):
        batch = tl.Loader(recipe | {"batch_size": 6, "seq_len": 1700}, format=format)[0]
        with torch.no_grad():
            losses = [model(**micro).loss.item() for micro in batch.split(max_tokens=1700)]
            assert len(losses) > 1
            assert sum(losses) == pytest.approx(model(**batch).loss.item(), rel=1e-5)


@pytest.mark.slow
def test_the_example_learns(tmp_path, monkeypatch):
    examples = Path(__file__).parents[2] / "examples"
    monkeypatch.syspath_prepend(examples)
    losses = runpy.run_path(str(examples / "token_budget.py"))["train"](tmp_path, steps=10)
    assert losses[-1] < losses[0] - 0.5


@pytest.mark.parametrize("format", FORMATS)
def test_loss_weights_follow_their_rows(format):
    records = [record | {"weight": record["n"] / 8} for record in CHATS]
    for batch in loader(records, {"keep": {"n": "n"}}, format=format, rank=1, world_size=3):
        micros = batch.split(max_tokens=24)
        found = [one for micro in micros for one in trained(micro, micro["loss_weights"])]
        assert sorted(found) == sorted(trained(batch, batch.spread(batch.columns["n"] / 8)))
        assert sum(micro["loss_weights"].sum() for micro in micros) == batch["loss_weights"].sum()
        assert {micro["num_items_in_batch"] for micro in micros} == {batch["num_items_in_batch"]}
