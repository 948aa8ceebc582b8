import itertools
import json
import pickle
import random

import pytest
from counting import plain, served, targets_of

import tokenloom as tl

pytestmark = pytest.mark.filterwarnings("ignore::tokenloom.TokenloomWarning")


def state_after(loader, steps):
    list(itertools.islice(loader, steps))
    return json.loads(json.dumps(loader.state_dict()))


@pytest.fixture
def sources(corpora):
    crop = {"probability": 0.5, "min_remaining": 2}
    return {
        "web": corpora.source([5, 19, 2, 9, 8, 30, 3, 12, 7] * 2, layout="windows", crop=crop),
        "chat": corpora.source([6, 4, 5], first=1000, layout="pack", share=0.25),
    }


@pytest.mark.parametrize("seed", range(2000, 2030))
@pytest.mark.slow_except(6)
def test_a_resume_on_other_ranks_equals_the_uninterrupted_run(corpora, seed):
    recipe, rng = corpora.random_recipe(seed) | {"seq_len": 64, "drop_last": False}, random.Random(seed)
    loader = tl.Loader(recipe, tensors="numpy", rank=1, world_size=2)
    states = [json.dumps(loader.state_dict()), *(json.dumps(loader.state_dict()) for _ in loader)]
    whole = served(tl.Loader(recipe, tensors="numpy", rank=2, world_size=3))
    for step in {len(whole), rng.randrange(len(whole)), rng.randrange(len(whole))}:
        resumed = tl.Loader(recipe, tensors="numpy", rank=2, world_size=3)
        resumed.load_state_dict(json.loads(states[step]))
        assert json.dumps(resumed.state_dict()) == states[step]
        assert served(resumed) == whole[step:]


@pytest.mark.parametrize("bucket", [None, 3])
def test_a_loop_over_epochs_resumes_at_every_step(corpora, sources, bucket):
    def loop(loader):
        return (batch for epoch in range(3) for batch in loader.epoch(epoch))

    loader = corpora.loader(sources, epochs=3, bucket=bucket, batch_size=8)
    batches, states = zip(*((batch, loader.state_dict()) for batch in loop(loader)), strict=True)
    for step, state in enumerate(states, 1):
        resumed = corpora.loader(sources, epochs=3, bucket=bucket, batch_size=8)
        resumed.load_state_dict(state)
        assert served(loop(resumed)) == served(batches[step:])


def test_epochs_after_a_resume_are_whole_and_each_has_a_new_order(corpora):
    sources = {"a": corpora.source([200])}
    loader = corpora.loader(sources, epochs=3)
    loader.load_state_dict(state_after(corpora.loader(sources, epochs=3), 3))
    rest, second, third = (targets_of(loader.epoch(epoch)) for epoch in range(3))
    assert len(rest) < 200
    assert sorted(second) == sorted(third) == list(range(10, 210))
    assert second != third


def test_batches_in_flight_are_not_part_of_the_state(corpora, sources, monkeypatch):
    monkeypatch.setattr("tokenloom.batch.prefetch.AWAY_SECONDS", -1)
    loader = corpora.loader(sources, steps=20)
    batches = iter(loader)
    early = served(itertools.islice(batches, 5))
    state = loader.state_dict()
    assert state["step"] == 5
    later = served(itertools.islice(batches, 4))
    loader.load_state_dict(state)
    assert early + served(batches) == [(step, plain(loader[step])) for step in range(20)]
    assert later == [(step, plain(loader[step])) for step in range(5, 9)]


def test_a_pickled_loader_is_small_and_goes_on(corpora, sources):
    loader = corpora.loader(sources, steps=20, rank=1, world_size=2, format="hf", augment=False)
    state_after(loader, 7)
    data = pickle.dumps(loader)
    assert len(data) < 4000
    assert served(pickle.loads(data)) == served(loader)


@pytest.mark.parametrize("bucket", [None, 4])
def test_the_future_may_be_edited(corpora, sources, bucket):
    old = corpora.loader(sources, steps=8, bucket=bucket, phases=[{"from_step": 12, "batch_size": 9}])
    state = state_after(old, 8)
    sources["a new one"] = corpora.source([30], first=1500, share=0)
    phases = [{"from_step": 8, "shares": {"a new one": 0.5}, "batch_size": 6}]
    new = corpora.loader(sources, steps=30, bucket=bucket, phases=phases, skip_steps=[2, 9], shard_bytes=64)
    new.load_state_dict(state)
    assert [plain(new[step]) for step in range(8)] == [plain(old[step]) for step in range(8)]
    assert [batch.step for batch in new] == [8, *range(10, 30)]
    assert new.fingerprint != old.fingerprint


@pytest.mark.parametrize("bucket", [None, 4])
def test_a_finished_run_may_get_more_epochs(corpora, sources, bucket):
    old, new = (corpora.loader(sources, epochs=epochs, bucket=bucket) for epochs in (1, 2))
    new.load_state_dict(state_after(old, len(old)))
    assert {batch.epoch for batch in new} == {1}


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"seed": 1}, "seed was 0 and is 1"),
        ({"seq_len": 9}, "seq_len was 8 and is 9"),
        ({"batch_size": 5}, "batch_size was 4 and is 5"),
        ({"shuffle": "blocks"}, "shuffle was true"),
        ({"bucket": 2}, "bucket was unset and is 2"),
        ({"share_of": "rows"}, "share_of was"),
        ({"phases": [{"from_step": 14, "shares": {"chat": 0.5}}]}, "shares from step 14"),
        ({"steps": 14}, "at step 15, and the run has 14"),
        ({"steps": None, "epochs": 3}, "epochs, steps or drop_last"),
        ({"augment": False}, 'crop of source "web"'),
        ({"chat": {"share": 0.3}}, 'shares was {"chat": 0.25} and is {"chat": 0.3}'),
        ({"chat": {"layout": "windows"}}, 'layout of source "chat"'),
        ({"web": {"overflow": "drop"}}, 'overflow of source "web"'),
        ({"web": {"limit": 9}}, 'data of source "web" changed'),
        ({"more": {"synthetic": 50}}, 'data of source "more" is new'),
    ],
)
def test_an_edited_past_is_refused_by_name(corpora, sources, edit, message):
    state, keys = state_after(corpora.loader(sources, steps=30), 15), {"steps": 30}
    for name, value in edit.items():
        if isinstance(value, dict):
            sources[name] = sources.get(name, {}) | value
        else:
            keys[name] = value
    loader = corpora.loader(sources, **keys)
    with pytest.raises(tl.TokenloomError, match=message):
        loader.load_state_dict(state)
    assert loader.step == 0


def test_an_edit_inside_a_bucket_group_names_the_first_step_at_which_it_can_go(corpora, sources):
    state = state_after(corpora.loader(sources, steps=7, bucket=4), 6)

    def with_phase(step):
        return corpora.loader(sources, steps=30, bucket=4, phases=[{"from_step": step, "batch_size": 2}])

    for step in (6, 7):
        with pytest.raises(tl.TokenloomError, match=r"group that began at step 4.* can take effect is 8"):
            with_phase(step).load_state_dict(state)
    with_phase(8).load_state_dict(state)


def test_a_state_that_is_accepted_has_the_same_past(corpora, sources):
    lengths = [{"steps": 40}, {"epochs": 3}, {"epochs": 3, "drop_last": True}]
    lengths += [{"steps": 40, "phases": [{"from_step": step}]} for step in (6, 9)]
    for bucket, batch_size in itertools.product((None, 3), (4, 5, 11)):
        loaders = [corpora.loader(sources, bucket=bucket, batch_size=batch_size, **keys) for keys in lengths]
        for (one, past), (other, its_past) in itertools.permutations([(one, served(one)) for one in loaders], 2):
            for step in range(len(past) + 1):
                one.seek(step)
                try:
                    other.load_state_dict(one.state_dict())
                except tl.TokenloomError:
                    continue
                assert past[:step] == its_past[:step]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda state: None, "not a loader's state"),
        (lambda state: {"model": state}, "not a loader's state"),
        (lambda state: state | {"version": 99}, "Upgrade"),
        (lambda state: state | {"step": 4}, "damaged"),
        (lambda state: state | {"past": None}, "damaged"),
    ],
)
def test_a_damaged_state_is_refused(corpora, sources, spoil, message):
    loader = corpora.loader(sources)
    with pytest.raises(tl.TokenloomError, match=message):
        loader.load_state_dict(spoil(state_after(loader, 2)))


def test_the_state_of_another_split_is_refused(corpora):
    sources = {"a": corpora.stock[3]}
    with pytest.raises(tl.TokenloomError, match="split 'validation'"):
        corpora.loader(sources).load_state_dict(corpora.loader(sources, split="validation").state_dict())
