"""What a batch says about each row's source and seed, and loaders that serve `only` some sources."""

import pickle

import numpy as np
import pytest
from counting import served, targets_of
from scored_pages import write_pages

import tokenloom as tl

pytestmark = pytest.mark.filterwarnings("ignore::tokenloom.TokenloomWarning")
FORMATS = ["shifted", "hf", "flat", "padded"]


@pytest.fixture
def recipe(corpora):
    """Token t belongs to source t // 500, and the first source has no validation split."""
    lengths = [3, 4, 5, 2, 7] * 12
    sources = {name: corpora.source(lengths, 500 * n + 10, layout="pack") for n, name in enumerate("abc")}
    for name in "bc":
        sources[name]["holdout"] = 0.5
    return corpora.recipe(sources, seq_len=10, batch_size=6)


def load(recipe, **arguments):
    return tl.Loader(recipe, tensors="numpy", **arguments)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("arguments", [{}, {"split": "validation"}, {"split": "validation", "only": "c"}])
def test_source_ids_count_the_same_names_in_every_loader(recipe, format, arguments):
    loader = load(recipe, format=format, rank=3, world_size=4, **arguments)
    assert loader.source_names == ["a", "b", "c"]
    for batch in loader:
        assert batch.source_ids[-1] == -1
        for part in (batch, *batch.split(2), pickle.loads(pickle.dumps(batch))):
            assert [loader.source_names[n] if n >= 0 else None for n in part.source_ids] == part.sources
            ids = part["input_ids"]
            real = (
                np.arange(ids.shape[1])
                < (part.lengths.sum(keepdims=True) if format == "flat" else part.lengths)[:, None]
            )
            assert (ids[real] // 500).tolist() == np.repeat(part.source_ids, part.lengths).tolist()


def seeds_by_row(recipe, format, world_size=1, parts=1, **keys):
    found = {}
    for rank in range(world_size):
        for batch in load(recipe, format=format, rank=rank, world_size=world_size, epochs=2, **keys):
            for micro in batch.split(parts):
                firsts = {segment.row: segment for segment in reversed(micro.segments)}
                seeds = pickle.loads(pickle.dumps(micro)).seeds
                assert (seeds == 0).tolist() == (micro.lengths == 0).tolist()
                found |= {(micro.epoch, s.source, s.document): int(seeds[row]) for row, s in firsts.items()}
    return found


@pytest.mark.parametrize("format", FORMATS)
def test_seeds_differ_by_row_and_pass_but_not_by_rank_or_micro_batch(recipe, format):
    seeds = seeds_by_row(recipe, format)
    assert len(set(seeds.values())) == len(seeds) > 50
    assert min(seeds.values()) > 0
    assert seeds == seeds_by_row(recipe, format, world_size=4, parts=2)
    assert seeds.items() >= seeds_by_row(recipe, "shifted").items()
    assert not set(seeds.values()) & set(seeds_by_row(recipe, format, seed=1).values())


def test_only_serves_what_the_whole_split_has_of_those_sources(recipe):
    whole = targets_of(load(recipe, split="validation"))
    for only, number in (("b", 1), (["c"], 2), (["a", "c"], 2)):
        found = targets_of(load(recipe, split="validation", only=only))
        assert sorted(found) == sorted(token for token in whole if token // 500 == number)
    assert served(load(recipe, split="validation", only=["c", "a", "b"])) == served(load(recipe, split="validation"))


def test_only_takes_a_source_with_groups_or_one_of_them(tmp_path):
    write_pages(tmp_path)
    web = {"files": str(tmp_path / "web.jsonl"), "keep": ["topic"], "group_by": "topic", "holdout": 0.2}
    sources = {"web": web, "web2": {"synthetic": {"tokens": 99, "validation": 99}}}
    recipe = {"tokenizer": "bytes", "seq_len": 512, "batch_size": 16, "sources": sources}
    *groups, last = names = load(recipe).source_names
    assert "web/maths" in groups and last == "web2"
    for only, expected in (("web", groups), ("web/maths", ["web/maths"])):
        loader = load(recipe, split="validation", only=only)
        assert loader.source_names == names
        assert {names[n] for batch in loader for n in batch.source_ids if n >= 0} == set(expected)


def test_copies_are_judged_against_the_sources_that_only_leaves_out():
    sources = {
        "a": {"records": {"train": ["one"], "validation": ["in both", "first"]}},
        "b": {"records": {"train": ["two"], "validation": ["in both", "second"]}},
    }
    recipe = {"tokenizer": "bytes", "seq_len": 32, "batch_size": 2, "sources": sources}
    apart = [target for name in "ab" for target in targets_of(load(recipe, split="validation", only=name))]
    assert sorted(apart) == sorted(targets_of(load(recipe, split="validation")))
    assert apart.count(ord("h")) == 1


@pytest.mark.parametrize("keys", [{}, {"bucket": 4}])
def test_steps_caps_a_loader_with_only(recipe, keys):
    arguments = {"split": "validation", "only": ["b", "c"], "batch_size": 2} | keys
    whole = load(recipe, **arguments)
    capped = load(recipe, steps=3, **arguments)
    assert len(capped) == 3 < len(whole)
    copy = pickle.loads(pickle.dumps(capped))
    assert served(capped) == served(capped) == served(capped.epoch(0)) == served(copy) == served(whole)[:3]
    assert capped[-1].step == 2 and capped.fingerprint != whole.fingerprint
    with pytest.raises(IndexError):
        capped[3]
    for longer in (10**6, "forever"):
        assert served(load(recipe, steps=longer, **arguments)) == served(whole)
    assert served(load(recipe | {"steps": 3}, **arguments)) == served(whole)


def test_steps_without_only_leaves_a_split_whole_and_says_so(recipe):
    with pytest.warns(tl.TokenloomWarning, match="steps=1 is the length of training.*only="):
        loader = load(recipe, split="validation", steps=1)
    assert served(loader) == served(load(recipe, split="validation"))
    assert len(load(recipe, split="validation", steps=1, only=loader.source_names)) == 1


def test_a_state_fits_only_a_loader_of_the_same_sources(recipe):
    loader = load(recipe, split="validation", only="b")
    loader.seek(1)
    again = load(recipe, split="validation", only="b")
    again.load_state_dict(loader.state_dict())
    assert served(again) == served(loader)
    with pytest.raises(tl.TokenloomError, match='source "c" is new'):
        load(recipe, split="validation").load_state_dict(loader.state_dict())


@pytest.mark.parametrize(
    ("split", "only", "message"),
    [
        ("train", "b", "only is for held-out splits"),
        ("validation", "bb", 'no source is named "bb". Did you mean "b"'),
        ("validation", "a", '"a" has no "validation" split.*choose from: b, c'),
        ("validation", [], "only is empty"),
        ("validation", [1], "takes the name of a source"),
    ],
)
def test_a_wrong_only_is_refused(recipe, split, only, message):
    with pytest.raises(tl.TokenloomError, match=message):
        load(recipe, split=split, only=only)
