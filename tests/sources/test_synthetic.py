"""Synthetic sources of a chosen id, with a validation split."""

import pickle

import numpy as np
import pytest
import torch
from counting import served

import tokenloom as tl
from tokenloom.hashing import digest


def load(synthetic, source=None, **arguments):
    recipe = {"seq_len": 16, "batch_size": 4, "sources": {"s": {"synthetic": synthetic} | (source or {})}}
    return tl.Loader(recipe, tensors="numpy", **arguments)


@pytest.mark.parametrize("layout", ["concat", "pack", "windows", "random"])
@pytest.mark.parametrize("token", [0, 255, 256, 65_536, 2**32 - 1])
def test_both_splits_hold_the_id_alone(token, layout):
    keys = {"tokens": 200_000, "id": token, "validation": 70_000}
    for split, tokens in (("train", 200_000), ("validation", 70_000)):
        loader = pickle.loads(pickle.dumps(load(keys, {"layout": layout}, split=split, seq_len=100_000)))
        (batch,) = loader
        real = batch["targets"] != -100
        assert tokens - 1 <= real.sum() <= tokens
        assert np.unique([batch["input_ids"][real], batch["targets"][real]]).tolist() == [token]
        assert loader.splits == ["train", "validation"]


def test_the_short_form_keeps_its_batches_and_states():
    short = load(999)
    batches = served(short)
    assert short[0]["input_ids"][0].tolist() == [1] * 16
    assert short.state_dict()["past"]['data of source "s"'] == digest("synthetic", 999)[:16]
    long = load({"tokens": 999, "id": 1, "validation": 50})
    assert served(long) == batches and long.state_dict() == short.state_dict()
    with pytest.raises(tl.TokenloomError, match='data of source "s" changed'):
        load({"tokens": 999, "id": 2}).load_state_dict(short.state_dict())


def test_an_id_outside_the_tokenizer_or_the_model_is_refused():
    model = torch.nn.Sequential(torch.nn.Embedding(300, 4), torch.nn.Linear(4, 300))
    for last, arguments in ((255, {"tokenizer": "bytes"}), (299, {"model": model})):
        assert load({"tokens": 99, "id": last}, **arguments)[0]["input_ids"].max() == last
        with pytest.raises(tl.TokenloomError, match=f'"s": synthetic has id {last + 1}, .* end at {last}'):
            load({"tokens": 99, "id": last + 1}, **arguments)


def test_a_missing_validation_split_names_the_key():
    with pytest.raises(tl.TokenloomError, match=r"synthetic: \{tokens: N, validation: M\}"):
        load(99, split="validation")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"tokens": 9, "id": -1}, "sources.s.synthetic"),
        ({"tokens": 9, "id": 2**32}, "sources.s.synthetic"),
        ({"tokens": 9, "validation": 0.1}, "sources.s.synthetic"),
        ({"tokens": 9, "validaton": 5}, 'Did you mean "validation"'),
        ({"id": 3}, "sources.s.synthetic"),
    ],
)
def test_a_wrong_key_is_named(keys, message):
    with pytest.raises(tl.TokenloomError, match=message):
        load(keys)


def test_the_commands_know_both_splits(run):
    synthetic = {"tokens": 999, "id": 300, "validation": 77}
    recipe = {"seq_len": 4, "batch_size": 2, "sources": {"s": {"synthetic": synthetic}}}
    assert "300 300" in run("show", recipe, "--split", "validation").out
    assert run("plan", recipe, "--json").json["sources"]["s"]["splits"]["validation"]["tokens"] == 77
