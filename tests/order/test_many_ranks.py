"""On many ranks each finds its own rows without merging all. The batches are those of a merge."""

import random

import numpy as np
import pytest
from counting import plain
from order.long_runs import random_recipe

import tokenloom as tl
from tokenloom.batch import builder
from tokenloom.order import due, mix

pytestmark = pytest.mark.filterwarnings("ignore::tokenloom.TokenloomWarning")


@pytest.mark.parametrize("seed", range(30))
def test_leaps_find_the_rows_of_a_merge(seed):
    """Few distinct costs and shares, so that there are many ties."""
    rng = np.random.default_rng(seed)
    count = rng.integers(1, 6)
    shares = rng.choice([1, 2, 7], count)
    scales = np.array([2 * (shares == share).sum() for share in shares])
    fractions = np.array([2 * (shares[:at] == share).sum() + 1 for at, share in enumerate(shares)])
    weights = (shares * scales).astype(np.uint64)
    targets = np.where(
        rng.random((count, 400)) < rng.choice([0, 0.1, 1], (count, 1)), rng.integers(0, 5, (count, 400)), 4
    )
    spent = rng.integers(-9, 9, count)
    starts = 400 * np.arange(count)
    costs = np.maximum(targets, 1).reshape(-1)
    picks = due.merge(costs, starts.copy(), starts + 400, spent.copy(), scales, fractions, weights, 300)

    owners, places = np.nonzero(targets != 4)
    odd = np.column_stack([places, np.maximum(targets[owners, places], 1), targets[owners, places]])
    edges = np.searchsorted(owners, np.arange(count + 1))
    rows = np.bincount(picks // 400, minlength=count)
    table = np.column_stack([rows, [4] * count, [4] * count, edges[:-1], edges[1:], spent, scales, fractions])
    wanted = np.sort(rng.integers(0, 300, 40))
    before = np.cumsum([0, *targets.reshape(-1)[picks]])
    expected = np.column_stack([*np.divmod(picks[wanted], 400), before[wanted]])
    assert due.leap(wanted, table, odd, weights).tolist() == expected.tolist()
    assert due.leap(np.array([300]), table, odd, weights)[0, [0, 2]].tolist() == [-1, before[-1]]


def facts(loader):
    return [(plain(batch), batch.num_targets, batch.epoch, batch.sources) for batch in loader]


@pytest.fixture
def leaps(monkeypatch):
    """The first rows of the plans that were made by leaps."""
    made = []
    some_rows = mix.Mix.some_rows
    monkeypatch.setattr(mix.Mix, "some_rows", lambda self, *given: made.append(given[0]) or some_rows(self, *given))
    return made


@pytest.mark.slow_except(5)
@pytest.mark.parametrize("seed", range(25))
def test_random_long_runs_give_the_batches_of_a_merge(corpora, monkeypatch, seed):
    recipe = random_recipe(corpora, seed) | {"batch_size": 6}
    arguments = {"rank": random.Random(seed).randrange(3), "world_size": 3, "format": "hf", "tensors": "numpy"}
    expected = facts(tl.Loader(recipe, **arguments))
    monkeypatch.setattr(builder, "_MANY_RANKS", 1)
    measured = mix.Mix.rows_to_measure
    monkeypatch.setattr(mix.Mix, "rows_to_measure", lambda *given: None if measured(*given) is None else 1)
    assert facts(tl.Loader(recipe, **arguments)) == expected


@pytest.mark.parametrize("length", [{"steps": 40}, {"epochs": 30}])
def test_a_rank_of_many_leaps_and_still_knows_the_whole_step(corpora, monkeypatch, leaps, length):
    texts = {"a": ["one two " * 700], "b": ["three " * 333], "c": [f"{n} four" for n in range(50)]}
    sources = {name: {"records": own} for name, own in texts.items()}
    sources["b"]["share"] = 0.3
    sources["c"] |= {"share": 0.05, "layout": "pack"}
    recipe = {"tokenizer": "bytes", "seq_len": 9, "batch_size": 128, "sources": sources} | length

    def served():
        loader = tl.Loader(recipe, rank=17, world_size=64, format="hf", tensors="numpy")
        return [(plain(batch), batch.num_targets, batch.num_bytes) for batch in loader]

    found = served()
    assert len(leaps) >= 2
    monkeypatch.setattr(builder, "_MANY_RANKS", 1000)
    assert found == served()
