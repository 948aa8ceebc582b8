"""The loader against the reference, over random recipes."""

import random

import order_reference as reference
import pytest
from counting import BOS, plain

import tokenloom as tl
from tokenloom.order import document_ring, mix, pack, shuffles, totals

pytestmark = [pytest.mark.slow_except(20), pytest.mark.filterwarnings("ignore::tokenloom.TokenloomWarning")]


@pytest.fixture
def small_blocks(monkeypatch):
    """Small corpora then have many blocks, windows of blocks, laps and strides, and seeks are not short."""
    for module in (shuffles, reference):
        monkeypatch.setattr(module, "GROUP_TOKENS", 32)
        monkeypatch.setattr(module, "GROUPS_AT_ONCE", 3)
    monkeypatch.setattr(pack, "BLOCK", 16)
    monkeypatch.setattr(reference, "PACK_BLOCK", 16)
    monkeypatch.setattr(totals, "_STRIDE", 4)
    monkeypatch.setattr(totals, "_LAP", 64)
    monkeypatch.setattr(mix, "_NEAR", 4)


def compare(corpora, seed, recipe=None):
    """Asserts that the loader serves the reference's batches, both in order and after jumps."""
    recipe = recipe or corpora.random_recipe(seed)
    rng = random.Random(seed)
    has_validation = any("holdout" in source for source in recipe["sources"].values())
    for split in ["train", "validation"][: 1 + has_validation]:
        data = corpora.data(recipe, split)
        steps = reference.run(recipe, data, split == "train", BOS)
        world_size = rng.choice([1, 1, 2, 3, 8])
        rank = rng.randrange(world_size)
        format = rng.choice(["shifted", "hf", "flat"])
        arguments = {"split": split, "rank": rank, "world_size": world_size, "format": format, "tensors": "numpy"}
        if not steps:
            with pytest.raises(tl.TokenloomError, match="gives no rows" if steps is None else "leaves no step"):
                tl.Loader(recipe, **arguments)
            continue
        loader = tl.Loader(recipe, **arguments)
        assert len(loader) == len(steps)
        segmented = any(recipe["sources"][name].get("isolate", True) for name in data)
        jumps = [loader[rng.randrange(len(steps))] for _ in range(4)]
        for batch in [*jumps, *loader]:
            step = steps[batch.step]
            rows = reference.rows_of_rank(step, rank, world_size)
            assert plain(batch) == reference.batch(step, rank, world_size, format, segmented, recipe.get("align", 1))
            assert batch.epoch == step.epoch
            assert batch.num_targets == sum(row.targets for row in step.rows)
            assert batch.sources == [row.source for row in rows]
            assert batch.lengths.tolist() == [len(row.cells) for row in rows]
        for batch in jumps:
            found = [(s.row, s.source, s.document, s.start, s.count) for s in batch.segments]
            assert found == reference.segments(reference.rows_of_rank(steps[batch.step], rank, world_size))


@pytest.mark.parametrize("seed", range(40))
def test_batches_equal_the_reference(corpora, seed):
    compare(corpora, seed)


@pytest.mark.parametrize("seed", range(1000, 1110))
def test_batches_equal_the_reference_across_blocks_and_laps(corpora, small_blocks, seed):
    compare(corpora, seed)


@pytest.mark.parametrize("seed", range(2005, 2025))
def test_permuted_documents_equal_the_reference(corpora, monkeypatch, seed):
    monkeypatch.setattr(document_ring, "_FEW_DOCUMENTS", 1000 if seed % 2 else 0)
    recipe = corpora.random_recipe(seed) | {"shuffle": "documents"}
    for source in list(recipe["sources"].values())[:2]:
        source.pop("crop", None)
        source |= {"layout": "concat", "isolate": seed % 3 == 0, "overflow": "split"}
    compare(corpora, seed, recipe)


@pytest.mark.parametrize("seed", range(3000, 3020))
def test_aligned_batches_equal_the_reference(corpora, small_blocks, seed):
    recipe = corpora.random_recipe(seed)
    align = 2 + seed % 5
    recipe |= {"align": align, "seq_len": -(-recipe["seq_len"] // align) * align}
    if seed % 4 == 0:
        recipe["shuffle"] = "documents"
    for source in recipe["sources"].values():
        if source["layout"] == "random" and source["isolate"]:
            source["layout"] = "concat"
    compare(corpora, seed, recipe)


@pytest.mark.parametrize("order_version", [1, 2])
@pytest.mark.parametrize("seed", range(12))
def test_many_phases_equal_the_reference_in_both_orders(corpora, small_blocks, seed, order_version):
    """Rows of 1 to 40 targets, so that one long row leaves many short ones owed."""
    rng = random.Random(seed)
    sources = {
        name: corpora.source(lengths, first=first, layout="windows", share=0.25)
        for name, lengths, first in (("a", [41] * 3, 10), ("b", [2] * 9, 200), ("c", [2, 9, 30], 300))
    }
    del sources["c"]["share"]
    phases = [
        {"from_step": step, "shares": {name: rng.choice([0, 0.001, 0.25, 0.25, 0.45]) for name in "ab"}}
        for step in sorted(rng.sample(range(1, 60), 12))
    ]
    keys = {"share_of": rng.choice(["targets", "targets", "rows"]), "order_version": order_version, "phases": phases}
    compare(corpora, seed, corpora.recipe(sources, seq_len=40, batch_size=3, steps=60, **keys))
