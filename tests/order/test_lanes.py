"""`shuffle: lanes` and `assign`: against the reference over random recipes, and for what they promise."""

import collections
import itertools
import json
import random
from types import SimpleNamespace

import lanes_reference
import numpy as np
import order_reference as reference
import pytest
from counting import BOS, plain, served

import tokenloom as tl
from tokenloom.inspect.find import Finder
from tokenloom.inspect.show import show_step
from tokenloom.order import balance, pack, shuffles

pytestmark = pytest.mark.filterwarnings("ignore::tokenloom.TokenloomWarning")
ASSIGNS = ["interleave", "balanced", "nearby"]


@pytest.fixture
def few_lanes(corpora, monkeypatch):
    """Small corpora then have several rows in a lane, and many windows and groups."""
    small = {"ADDRESS_BITS": 3, "LANE_WINDOW_TOKENS": 24, "LANE_GROUP_WINDOWS": 3, "LANE_GROUP_PACKS": 2}
    for module, (name, value) in itertools.product((shuffles, lanes_reference), small.items()):
        monkeypatch.setattr(module, name, value)
    monkeypatch.setattr(pack, "BLOCK", 16)
    monkeypatch.setattr(reference, "PACK_BLOCK", 16)
    monkeypatch.setitem(corpora.common, "cache_dir", str(corpora.folder / "few lanes"))  # its indexes differ


def lanes(rows, seq_len=2048):
    layout = SimpleNamespace(rows=rows, packed_together=0, documents=SimpleNamespace(tokens=rows * seq_len, count=1))
    return shuffles.LaneShuffle("", rows, seq_len, 0, [layout])


@pytest.mark.parametrize("rows", [1, 2, 63, 1024, 1025, 4095, 4096, 4097, 3 * 4096, 50_001])
def test_a_pass_has_each_row_once_and_its_place_can_be_found(rows):
    shuffle, places = lanes(rows), np.arange(rows)
    orders = [shuffle.order(np.full(rows, number), places) for number in (0, 7)]
    for number, order in zip((0, 7), orders, strict=True):
        assert np.array_equal(np.sort(order), places)
        assert np.array_equal(shuffle.order(np.full(rows, number), order, inverse=True), places)
    assert rows < 63 or np.mean(orders[0] == orders[1]) < 0.1


def test_the_inverse_holds_for_trillions_of_tokens():
    shuffle = lanes(rows := 7_324_218_751)
    places = np.array([0, 1, 4095, 4096, rows // 2, rows - 2, rows - 1])
    passes = np.arange(len(places))
    assert np.array_equal(shuffle.order(passes, shuffle.order(passes, places), inverse=True), places)


def test_a_lane_needs_a_block_for_no_longer_than_the_reuse_distance():
    shuffle = lanes(4096 * 200 + 77)
    blocks = shuffle.order(np.zeros(200, np.int64), 5 + 4096 * np.arange(200)) // 64
    assert len(set(blocks.tolist())) <= 200 // 64 + 4
    for block in set(blocks.tolist()):
        assert 2048 * 4096 * np.diff(np.flatnonzero(blocks == block)).max(initial=0) <= shuffle.reuse_distance


def test_each_step_draws_evenly_from_a_sorted_stream():
    rows = 300_000
    tenths = lanes(rows).order(np.zeros(256 * 100, np.int64), np.arange(256 * 100)).reshape(100, 256) * 10 // rows
    spread = np.mean([np.abs(np.bincount(step, minlength=10) - 25.6).mean() for step in tenths])
    assert spread < 3  # independent draws give 3.8


def compare(corpora, seed):
    rng = random.Random(seed)
    recipe = corpora.random_recipe(seed)
    recipe |= {"shuffle": "lanes"} if seed % 3 else {}
    segmented = any(source.get("isolate", True) for source in recipe["sources"].values())
    if assign := rng.choice([None, "interleave", "nearby", "balanced", "balanced"]):
        recipe["assign"] = assign
    if not (steps := reference.run(recipe, corpora.data(recipe), True, BOS)):
        with pytest.raises(tl.TokenloomError, match=r"gives no rows|leaves no step"):
            tl.Loader(recipe)
        return
    world_size = rng.choice([1, 2, 3, 8])
    rank = rng.randrange(world_size)
    loader = tl.Loader(recipe, rank=rank, world_size=world_size, tensors="numpy")
    assert len(loader) == len(steps)
    for batch in [loader[rng.randrange(len(steps))], *itertools.islice(loader, 60)]:
        step = steps[batch.step]
        places = lanes_reference.places(recipe, step.rows, world_size)[rank]
        own = step._replace(rows=[reference.EMPTY if place is None else step.rows[place] for place in places])
        assert plain(batch) == reference.batch(own, 0, 1, "shifted", segmented)
        assert batch.num_targets == sum(row.targets for row in step.rows)


@pytest.mark.slow_except(10)
@pytest.mark.parametrize("seed", range(2010, 2045))
def test_batches_equal_the_reference_with_few_lanes(corpora, few_lanes, seed):
    compare(corpora, seed)


@pytest.mark.parametrize("seed", range(2100, 2106))
def test_batches_equal_the_reference(corpora, monkeypatch, seed):
    monkeypatch.setitem(corpora.common, "cache_dir", str(corpora.folder / "lanes"))
    compare(corpora, seed)


def test_the_reference_has_the_real_constants():
    stream = SimpleNamespace(name="", size=9001, sources=[SimpleNamespace(seed=0, layout="concat")])
    stream.sources[0].documents = [range(9001 * 2048)]
    places = np.arange(0, 9001, 37)
    keyed = reference.key, reference.draw, reference.permute, reference.PACK_BLOCK
    expected = [lanes_reference.row_at(stream, 3, place, *keyed) for place in places.tolist()]
    assert lanes(9001).order(np.full(len(places), 3), places).tolist() == expected


@pytest.mark.parametrize("seed", range(5))
def test_dealing_equals_the_reference_also_with_ties_and_empty_rows(seed):
    rng = random.Random(seed)
    for _ in range(20):
        ranks, size, most = rng.randint(1, 9), rng.randint(1, 40), rng.choice([3, 1000])
        costs = [[rng.randint(least, most) for _ in range(size)] for least in (0, 1, most)]
        for own, seats in zip(costs, balance.deal(np.array(costs), ranks).tolist(), strict=True):
            assert seats == [rank + [-1] * (len(seats[0]) - len(rank)) for rank in lanes_reference.balanced(own, ranks)]


def test_balanced_evens_out_ranks_and_micro_batches():
    costs = np.random.default_rng(0).integers(1, 1000, (50, 64))
    seated = np.take_along_axis(costs[:, None, :], balance.deal(costs, 8), axis=2)
    interleaved = costs.reshape(50, 8, 8)
    for parts in (1, 2, 4):
        ours, theirs = (each.reshape(50, 8 * parts, -1).sum(axis=2) for each in (seated, interleaved))
        assert (ours.max(axis=1) / ours.mean(axis=1) - 1).mean() < (
            theirs.max(axis=1) / theirs.mean(axis=1) - 1
        ).mean() / 3


def mixed(corpora, **keys):
    lengths = random.Random(0).choices(range(2, 20), k=40)
    sources = {
        "a": corpora.source(lengths, first=10, layout="pack"),
        "b": corpora.source(lengths[:15], first=1000, layout="windows", share=0.3),
    }
    return corpora.recipe(sources, **{"seq_len": 24, "batch_size": 7, "epochs": 2, "shuffle": "lanes"} | keys)


def ranks_of(recipe, world_size, **arguments):
    return [
        tl.Loader(recipe, rank=rank, world_size=world_size, tensors="numpy", **arguments) for rank in range(world_size)
    ]


def held(batches):
    """The rows of a step that are not empty, each with its seed."""
    rows = (row for batch in batches for row in zip(batch["targets"].tolist(), batch.seeds.tolist(), strict=True))
    return collections.Counter((tuple(targets), seed) for targets, seed in rows if seed)


def test_assign_and_the_number_of_ranks_may_change_on_resume(corpora, few_lanes):
    recipe = mixed(corpora)
    expected = [held([batch]) for batch in tl.Loader(recipe | {"assign": "interleave"}, tensors="numpy")]
    state = tl.Loader(recipe).state_dict()
    for step, assign, world_size in zip(expected, itertools.cycle(ASSIGNS), itertools.cycle([3, 2, 8, 1])):
        loaders = ranks_of(recipe | {"assign": assign}, world_size)
        for loader in loaders:
            loader.load_state_dict(json.loads(json.dumps(state)))
        assert held([next(iter(loader)) for loader in loaders]) == step
        state = loaders[-1].state_dict()
    assert state["step"] == len(expected) > 6
    with pytest.raises(tl.TokenloomError, match='shuffle was "lanes" and is "blocks"'):
        tl.Loader(recipe | {"shuffle": "blocks"}).load_state_dict(state)


@pytest.mark.parametrize("assign", ["balanced", "nearby"])
@pytest.mark.parametrize("keys", [{}, {"bucket": 2}])
def test_find_and_show_name_the_rank_and_the_row(corpora, few_lanes, assign, keys):
    recipe = mixed(corpora, assign=assign, **keys)
    loaders, finder = ranks_of(recipe, 3), Finder(recipe, world_size=3)
    whole = tl.Loader(recipe | {"assign": "interleave"}, tensors="numpy")
    for name, line in itertools.product("ab", range(1, 16, 2)):
        (match,) = finder.record(recipe["sources"][name]["files"], line).matches
        assert match.rows
        for found in match.rows:
            batch = loaders[found.rank][found.step]
            assert (found.row, name, line) in [(each.row, each.source, each.line) for each in batch.segments]
            assert batch["targets"][found.row].tolist() == whole[found.step]["targets"][found.global_row].tolist()
        assert show_step(loaders[found.rank], found.step, [found.row]).rows[0].global_row == found.global_row


@pytest.mark.parametrize("assign", ["balanced", "nearby"])
@pytest.mark.parametrize("format", ["flat", "padded"])
def test_a_token_budget_gives_every_rank_as_many_micro_batches(corpora, few_lanes, assign, format):
    for batches in zip(*ranks_of(mixed(corpora, assign=assign, batch_size=11), 3, format=format), strict=True):
        micros = [batch.split(max_tokens=40) for batch in batches]
        assert len(set(map(len, micros))) == 1
        assert all(micro["input_ids"].size <= 40 for micro in itertools.chain(*micros))
        assert (
            sum((micro["shift_labels"] != -100).sum() for micro in itertools.chain(*micros)) == batches[0].num_targets
        )


def test_pairs_are_balanced_by_both_sides(tmp_path):
    sides = [(40, 40), (41, 1), (39, 39), (38, 1)]
    records = [{"prompt": "q", "chosen": "a" * chosen, "rejected": "b" * rejected} for chosen, rejected in sides]
    (tmp_path / "pairs.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    source = {"files": str(tmp_path / "pairs.jsonl"), "kind": "pairs"}
    keys = {"tokenizer": "bytes", "seq_len": 128, "batch_size": 4, "shuffle": False, "assign": "balanced"}
    loaders = ranks_of(keys | {"sources": {"a": source}}, 2)
    assert [[each.line for each in loader[0].segments[::2]] for loader in loaders] == [[1, 4], [3, 2]]


@pytest.mark.slow
def test_grpo_gets_the_prompts_in_the_order_of_the_step(monkeypatch):
    grpo = pytest.importorskip("tokenloom.adapters.grpo")
    source = {"kind": "prompts", "records": [{"prompt": f"Say {number}"} for number in range(23)]}
    recipe = {"tokenizer": "bytes", "batch_size": 9, "repeats": 2, "shuffle": "lanes", "sources": {"a": source}}
    loaders = ranks_of(recipe, 3)
    for whole in tl.Loader(recipe, tensors="numpy"):
        gathered = []
        monkeypatch.setattr(grpo, "gather_object", lambda own, gathered=gathered: gathered.extend(own) or gathered)
        *_, examples = (grpo._step_examples(loader, loader[whole.step]) for loader in loaders)
        expected = list(itertools.compress(whole["prompt"], whole["row_present"]))[::2]
        assert [example["prompt"] for example in examples] == expected
        own = [loader[whole.step]["prompt"] for loader in loaders]
        assert all(prompts[::2] == prompts[1::2] for prompts in own)
        assert own[0][::2] != expected[::3]


def test_other_splits_are_interleaved(corpora):
    recipe = corpora.recipe({"a": corpora.source(range(2, 60), layout="windows", holdout=0.3)}, shuffle="lanes")
    first, *others = (served(ranks_of(recipe | {"assign": assign}, 2, split="validation")[1]) for assign in ASSIGNS)
    assert first
    assert others == [first, first]


def test_balanced_is_accepted_where_all_rows_cost_the_same(corpora):
    """A base recipe may set it for variants with and without `isolate`."""
    recipe = corpora.recipe({"a": corpora.source(range(2, 60))}, assign="balanced", batch_size=4)
    whole = tl.Loader(recipe, tensors="numpy")[0]["input_ids"].tolist()
    parts = [loader[0]["input_ids"].tolist() for loader in ranks_of(recipe, 2)]
    assert len(parts[0]) == len(parts[1]) == 2
    assert sorted(parts[0] + parts[1]) == sorted(whole)


def test_balanced_is_refused_where_the_order_knows_no_lengths():
    source = {"kind": "choices", "records": [{"text": "a" * (1 + n), "label": "xy"[n % 2]} for n in range(4)]}
    recipe = {"tokenizer": "bytes", "batch_size": 2, "sources": {"a": source}}
    with pytest.raises(tl.TokenloomError, match=r"assign: balanced .* no effect on rows of this kind.*interleave"):
        tl.Loader(recipe | {"assign": "balanced"})
    assert len(tl.Loader(recipe | {"assign": "interleave"})) == 2
