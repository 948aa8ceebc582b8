import collections
import itertools

import pytest
from counting import BOS, plain, served, targets_of

import tokenloom as tl

pytestmark = pytest.mark.filterwarnings("ignore::tokenloom.TokenloomWarning")
LENGTHS = [5, 1, 19, 2, 9, 8, 30, 3, 3, 12, 7]
STARTS = set(itertools.accumulate(LENGTHS, initial=10))
LAYOUTS = [{}, {"isolate": True}, {"layout": "pack"}, {"layout": "windows"}]


@pytest.mark.parametrize("world_size", [1, 2, 3, 7])
@pytest.mark.parametrize("keys", [{}, {"shuffle": "blocks", "bucket": 2}, {"shuffle": False, "shard_bytes": 64}])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.slow_except(10)
def test_an_epoch_trains_each_target_once_on_any_number_of_ranks(corpora, layout, keys, world_size):
    sources = {"a": corpora.source(LENGTHS, **layout)}
    expected = [token for token in range(10, 10 + sum(LENGTHS)) if not (layout and token in STARTS)]
    keys = keys | {"seq_len": 7, "epochs": 2, "world_size": world_size}
    loaders = [corpora.loader(sources, rank=rank, **keys) for rank in range(world_size)]
    for epoch in range(2):
        ranks = [list(loader.epoch(epoch)) for loader in loaders]
        assert sorted(targets_of(itertools.chain(*ranks))) == expected
        assert len({tuple(batch["input_ids"].shape for batch in batches) for batches in ranks}) == 1
        assert {batch.epoch for batch in ranks[0]} == {epoch}


def test_five_rows_on_two_ranks_and_fewer_rows_than_ranks(corpora):
    sources = {"a": corpora.source([40])}
    with pytest.warns(tl.TokenloomWarning, match="5 is no multiple of 2 ranks"):
        loaders = [corpora.loader(sources, batch_size=5, rank=rank, world_size=2) for rank in range(2)]
    assert [loader[0].lengths.tolist() for loader in loaders] == [[8, 8, 8], [8, 8, 0]]
    (idle,) = corpora.loader(sources, batch_size=8, rank=7, world_size=8)
    assert (idle.sources, idle.num_targets, idle.segments, targets_of([idle])) == ([None], 40, [], [])


@pytest.mark.parametrize("layout", [*LAYOUTS, {"layout": "random"}])
def test_a_corpus_shorter_than_a_row_fills_every_row_of_a_run_by_steps(corpora, layout):
    loader = corpora.loader({"a": corpora.source([3], bos=BOS, **layout)}, steps=3)
    joined = layout in ({}, {"layout": "random"})
    assert [batch.lengths.tolist() for batch in loader] == [[4 if joined else 3] * 4] * 3
    assert [loader[step].epoch for step in range(3)] == [0, 4, 8]


def test_drop_last_says_what_it_leaves_out(corpora):
    with pytest.warns(tl.TokenloomWarning, match="leaves out 2 of the run's 10 rows"):
        loader = corpora.loader({"a": corpora.source([40])}, drop_last=True, epochs=2)
    assert [batch.lengths.tolist() for batch in loader] == [[8] * 4] * 2


def test_each_pass_crops_anew_and_augment_turns_it_off(corpora):
    sources = {"a": corpora.source([9], layout="windows", crop={"probability": 0.5, "min_remaining": 3})}
    lengths = collections.Counter(corpora.loader(sources, batch_size=20_000, steps=1)[0].lengths.tolist())
    assert lengths == pytest.approx({8: 10_000} | dict.fromkeys(range(3, 8), 2000), rel=0.08)
    assert set(corpora.loader(sources, batch_size=50, steps=1, augment=False)[0].lengths) == {8}


def test_epoch_serves_a_pass_of_a_run_by_steps(corpora):
    loader = corpora.loader({"a": corpora.source([80])}, steps=9)
    assert [[batch.step for batch in loader.epoch(e)] for e in range(4)] == [[0, 1, 2], [3, 4], [5, 6, 7], [8]]
    endless = corpora.loader({"a": corpora.source([80])}, steps="forever")
    assert [batch.step for batch in endless.epoch(1000)] == [2500, 2501, 2502]
    for other, epoch in itertools.product((loader, corpora.loader({"a": corpora.source([80])})), (-1, 4)):
        with pytest.raises(tl.TokenloomError, match=f"no epoch {epoch}"):
            other.epoch(epoch)


def test_an_epoch_that_never_comes_is_refused_without_a_search(corpora):
    crop = {"layout": "windows", "crop": {"probability": 1, "min_remaining": 1}, "share": 0}
    sources = {"a": corpora.source([80]), "b": corpora.source([9, 9], **crop), "c": corpora.source([9, 9], **crop)}
    loader = corpora.loader(sources, steps="forever", phases=[{"from_step": 1, "shares": {"b": 0.5, "c": 0.5}}])
    with pytest.raises(tl.TokenloomError, match="no epoch 1"):
        loader.epoch(1)


@pytest.mark.parametrize(
    "layout", [*LAYOUTS, {"layout": "random"}, {"layout": "windows", "crop": {"probability": 1, "min_remaining": 1}}]
)
def test_validation_holds_each_target_once_whatever_training_does(corpora, layout):
    sources = {
        "a": corpora.source([12] * 30, holdout=0.4, bos=BOS, share=0.9, **layout),
        "b": corpora.source([12] * 20, first=1000, holdout=0.4, layout="pack"),
        "c": corpora.source([12], first=1500),
    }
    loader = corpora.loader(sources, split="validation", steps=2, seed=5, drop_last=True, skip_steps=[0])
    stores = [splits["validation"] for splits in tl.prepare(corpora.recipe(sources)).values() if len(splits) > 1]
    expected = [token for store in stores for ids in store for token in ids[1:].tolist()]
    assert sorted(token for token in targets_of(loader) if token != BOS) == sorted(expected)
    assert loader.splits == ["train", "validation"]
    assert served(loader) == served(corpora.loader(sources, split="validation", seed=6))


def test_validation_starts_again_at_each_for(corpora):
    sources = {"a": corpora.source([12] * 30, holdout=0.4)}
    loader, other = (corpora.loader(sources, split="validation") for _ in range(2))
    whole = served(loader)
    other.load_state_dict(loader.state_dict())
    assert served(other) == whole
    assert plain(next(iter(loader))) == whole[0][1]
    other.load_state_dict(loader.state_dict())
    assert served(loader) == whole
    assert (served(other), served(other)) == (whole[1:], whole)


def test_a_missing_split_is_refused(corpora):
    with pytest.raises(tl.TokenloomError, match="Set holdout"):
        corpora.loader({"a": corpora.source([12])}, split="validation")
