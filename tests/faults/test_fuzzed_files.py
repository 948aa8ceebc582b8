"""Whatever is in a store or a state, the result is a TokenloomError or sound batches."""

import json
import random
import sys

import pytest
from faults import fuzzing, mutations
from faults.children import in_new_python
from promises import observed

import tokenloom as tl
from tokenloom.hashing import digest


@pytest.mark.skipif(sys.platform != "linux", reason="caps its memory as Linux does")
def test_a_spoiled_store_is_refused_or_served_and_never_crashes(tmp_path):
    found = in_new_python(fuzzing.stores, tmp_path)
    assert not found["failures"], "\n".join(found["failures"])
    assert min(found["served"], found["refused"]) > fuzzing.CASES // 10


@pytest.mark.parametrize("name", ["concat", "mix", "choices"])
def test_a_spoiled_state_is_refused_and_leaves_the_loader_where_it_was(name, monkeypatch):
    monkeypatch.chdir(fuzzing.FIXTURE)
    rng, saved, refused = random.Random(fuzzing.SEED), fuzzing.RUNS[name]["states"][-1], 0
    with observed.loader(fuzzing.RUNS[name]) as loader:
        for _ in range(fuzzing.CASES):
            state, how = mutations.of_json(rng, saved)
            if resealed := rng.random() < 0.5:
                head = {key: state.get(key) for key in ("version", "order_version", "split", "step")}
                state["checksum"] = digest(head)[:16]
            loader.seek(1)
            try:
                loader.load_state_dict(state)
            except tl.TokenloomError:
                refused += 1
                assert loader.step == 1, how
            else:
                assert loader.step == (state["step"] if resealed else saved["step"]), how
    assert refused > fuzzing.CASES // 2


@pytest.mark.parametrize("step", [-1, -(1 << 70), 1 << 70, True, "3"])
def test_a_state_with_an_impossible_step_is_refused_whatever_its_checksum(step, monkeypatch):
    monkeypatch.chdir(fuzzing.FIXTURE)
    head = {"version": 1, "order_version": 1, "split": "train", "step": step}
    with observed.loader(fuzzing.RUNS["mix"]) as loader, pytest.raises(tl.TokenloomError):
        loader.load_state_dict(fuzzing.RUNS["mix"]["states"][0] | head | {"checksum": digest(head)[:16]})


def test_what_is_no_state_is_named_as_such(monkeypatch):
    monkeypatch.chdir(fuzzing.FIXTURE)
    with observed.loader(fuzzing.RUNS["concat"]) as loader:
        for state in (None, 3, [], {}, json.dumps(loader.state_dict()), {"loader": loader.state_dict()}):
            with pytest.raises(tl.TokenloomError, match="not a loader's state"):
                loader.load_state_dict(state)
