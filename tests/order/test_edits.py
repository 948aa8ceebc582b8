"""Editing the future of a run under way. Tokens count up, so a repeated or a lost target is plain to see."""

import collections
import json
import pickle
import random
import time
from pathlib import Path

import pytest
from counting import targets_of

import tokenloom as tl
from tokenloom.adapters import BatchDataset
from tokenloom.inspect.plan import make_plan

pytestmark = pytest.mark.filterwarnings("ignore::tokenloom.TokenloomWarning")


def loader_of(recipe, state=None, **arguments):
    loader = tl.Loader(recipe, tensors="numpy", **arguments)
    if state is not None:
        loader.load_state_dict(json.loads(json.dumps(state, sort_keys=True)))
    return loader


def state_at(recipe, step):
    loader = loader_of(recipe)
    loader.seek(step)
    return loader.state_dict()


def served(batches):
    return [(batch.step, batch["input_ids"].tolist(), batch["targets"].tolist()) for batch in batches]


def take(loader, count):
    return [batch for _, batch in zip(range(count), loader, strict=False)]


@pytest.fixture
def three(corpora):
    """Sources whose tokens are 10 to 309, 400 to 599 and 700 to 799."""
    firsts = {"web": (30, 10), "code": (20, 400), "maths": (10, 700)}
    return {name: corpora.source([10] * count, first=first) for name, (count, first) in firsts.items()}


@pytest.mark.parametrize("seed", range(12))
def test_no_chain_of_edits_and_resumes_repeats_or_loses_a_target(corpora, three, seed):
    rng = random.Random(seed)
    sources = {"web": three["web"], "maths": three["maths"] | {"share": 0.2}}
    keys = {"seq_len": 4, "max_seq_len": 24, "batch_size": 3, "steps": "forever", "phases": [], "seed": seed}
    keys["shuffle"] = rng.choice([True, False, "blocks", "documents", "lanes"])
    keys["assign"] = "interleave"  # so that the ranks' rows can be put back in order
    state = None
    rows = []
    for turn in range(9):
        world_size = rng.choice([1, 2, 3])
        recipe = corpora.recipe(sources, **keys)
        ranks = [loader_of(recipe, state, rank=rank, world_size=world_size) for rank in range(world_size)]
        if rng.random() < 0.4:
            share = rng.choice([0, 0.1, 0.3])
            for loader in ranks:
                loader.set_shares({"maths": share}, from_step=loader.step + 1)
        count = rng.randint(4, 9)
        for batches in zip(*(take(loader, count) for loader in ranks), strict=True):
            places = range(len(batches[0]["targets"]) * world_size)
            rows += [batches[place % world_size]["targets"][place // world_size].tolist() for place in places]
        state = ranks[0].state_dict()
        assert all(loader.state_dict() == state for loader in ranks)
        phase = {"from_step": state["step"], "seq_len": rng.choice([2, 3, 4, 6, 8, 12, 24])}
        phase |= {"batch_size": rng.randint(2, 6), "ramp": rng.choice([0, 5])}
        keys["phases"] = [*keys["phases"], phase | {"shares": {"maths": rng.choice([0.1, 0.4])}}]
        if turn == 0:
            sources = sources | {"code": three["code"] | {"from_step": state["step"]}}

    targets = [target for row in rows for target in row if target != -100]
    pool = [target for target in targets if target < 700]
    maths = [target for target in targets if target >= 700]
    for found, one_pass in ((pool, [*range(10, 310), *range(400, 600)]), (maths, list(range(700, 800)))):
        assert len(found) > len(one_pass)
        for first in range(0, len(found), len(one_pass)):
            own = found[first : first + len(one_pass)]
            assert len(set(own)) == len(own)
            assert set(own) <= set(one_pass)


def test_long_rows_are_unbroken_text_and_short_ones_follow_each_other(corpora, three):
    phases = [{"from_step": 2, "seq_len": 20, "batch_size": 1}]
    loader = corpora.loader({"web": three["web"]}, seq_len=5, batch_size=4, steps=15, phases=phases)
    for batch in loader:
        inputs = batch["input_ids"].reshape(-1)
        assert ((inputs[1:] - inputs[:-1]) % 300 == 1).all()
    assert sorted(targets_of(map(loader.__getitem__, range(15)))) == list(range(10, 310))


def test_total_tokens_and_percentages_become_steps(corpora, three):
    phases = [{"from": "50%", "seq_len": 16, "batch_size": 5}]
    loader = corpora.loader(three, seq_len=8, batch_size=5, total_tokens="8e2", phases=phases)
    assert [batch["targets"].shape for batch in loader] == [(5, 8)] * 10 + [(5, 16)] * 5
    assert len(tl.Loader(corpora.recipe(three, total_tokens=800), steps=3)) == 3


def test_a_ramp_is_linear_and_its_state_does_not_grow():
    sources = {
        "a": {"synthetic": {"tokens": 10**9, "id": 1}},
        "b": {"synthetic": {"tokens": 10**9, "id": 2}, "share": 0},
    }
    phases = [{"from_step": 100, "shares": {"b": 0.8}, "batch_size": 120, "ramp": 1000}]
    recipe = {"seq_len": 4, "batch_size": 20, "steps": 1200, "sources": sources, "phases": phases}
    batches = list(loader_of(recipe))
    for step in (0, 99, 100, 350, 600, 1099, 1100):
        assert abs(len(batches[step].sources) - (20 + 100 * min(1, max(0, step - 100) / 1000))) < 1
    for first in range(100, 1100, 250):
        names = [name for batch in batches[first : first + 250] for name in batch.sources]
        sizes = {step: len(batches[step].sources) for step in range(first, first + 250)}
        asked = sum(size * 0.8 * (step - 99.5) / 1000 for step, size in sizes.items())
        assert names.count("b") == pytest.approx(asked, rel=0.002)
    assert len(json.dumps(state_at(recipe, 1099))) < len(json.dumps(state_at(recipe, 101))) + 60


def test_a_source_joins_a_run_by_epochs_and_ends_with_the_pool(corpora, three):
    recipe = corpora.recipe({"web": three["web"]}, seq_len=5, batch_size=2, epochs=2)
    loader = loader_of(recipe)
    batches = take(loader, 10)
    recipe["sources"] = recipe["sources"] | {"code": three["code"] | {"from_step": 10}}
    loader = loader_of(recipe, loader.state_dict())
    later = list(loader.epoch(0))
    everything = [*range(10, 310), *range(400, 600)]
    assert sorted(targets_of(batches + later)) == sorted(targets_of(loader.epoch(1))) == everything
    assert all(sorted(batch.sources) == ["code", "web"] for batch in later)
    assert make_plan(recipe).epoch_steps == [50, 50]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, [0.5 * 900 / 1000, 0.5 * 100 / 1000]),
        ({"temperature": 2}, [0.375, 0.125]),
        ({"temperature": 2, "max_passes": 1.2}, [0.44, 0.06]),
    ],
)
def test_auto_shares_follow_size_temperature_and_max_passes(keys, expected):
    sizes = {"big": (900_000, "auto"), "small": (100_000, "auto"), "fixed": (1000, 0.5)}
    sources = {name: {"synthetic": tokens, "share": share} for name, (tokens, share) in sizes.items()}
    plan = make_plan({"seq_len": 10, "batch_size": 10, "steps": 20_000, "sources": sources} | keys)
    assert [plan.run.sources[name].share_reached for name in ("big", "small")] == pytest.approx(expected, abs=1e-4)


def test_max_passes_holds_over_phases_and_is_refused_where_it_cannot():
    sources = {name: {"synthetic": size, "share": "auto"} for name, size in (("big", 10**7), ("small", 10**5))}
    sources["fixed"] = {"synthetic": 1000, "share": 0.5}
    phases = [{"from": "30%", "shares": {"fixed": 0}}, {"from": "60%", "batch_size": 30}]
    recipe = {"seq_len": 10, "batch_size": 10, "steps": 20_000, "temperature": 10, "max_passes": 2, "sources": sources}
    assert 1.99 < make_plan(recipe | {"phases": phases}).run.sources["small"].passes <= 2.0001
    with pytest.raises(tl.TokenloomError, match=r"max_passes: 2 passes .* fill only 20.2%"):
        make_plan(recipe, steps=2_000_000)


def test_each_group_may_have_an_auto_share():
    records = [{"text": f"{n:03} " * 5, "lang": "en" if n < 90 else "fi"} for n in range(100)]
    source = {"records": records, "keep": ["lang"], "group_by": "lang", "share": "auto"}
    loader = loader_of(
        {"tokenizer": "bytes", "seq_len": 3, "batch_size": 40, "steps": 9, "temperature": 2, "sources": {"w": source}}
    )
    assert collections.Counter(loader[0].sources) == {"w/en": 30, "w/fi": 10}
    loader.set_shares({"w/fi": 0.5})
    assert collections.Counter(loader[0].sources) == {"w/en": 20, "w/fi": 20}


def mixed(corpora, three, **keys):
    sources = {"web": three["web"], "code": three["code"] | {"share": 0.2, "layout": "pack"}}
    return corpora.recipe(sources | {"maths": three["maths"] | {"share": 0.3}}, **{"steps": 40} | keys)


def test_set_shares_reaches_a_loop_that_prefetches_and_is_replayed_from_the_state(corpora, three):
    recipe = mixed(corpora, three)
    loader = loader_of(recipe)
    before = loader.fingerprint
    batches = []
    for batch in loader:
        batches.append(batch)
        time.sleep(0.002)  # long enough for the next batches to be made ahead
        if batch.step == 11:
            loader.set_shares({"maths": 0.7})
            loader.set_shares({"code": 0}, from_step=20, ramp=5)
            copy = pickle.loads(pickle.dumps(loader))
    phases = [{"from_step": 12, "shares": {"maths": 0.7}}, {"from_step": 20, "shares": {"code": 0}, "ramp": 5}]
    written = loader_of(recipe | {"phases": phases})
    assert before != loader.fingerprint == written.fingerprint
    assert served(batches) == served(written)
    assert served(copy) == served(batches[12:])
    replay = loader_of(recipe, loader.state_dict())
    replay.seek(0)
    assert served(replay) == served(batches)
    loader.load_state_dict(state_at(recipe, 5))
    assert loader.fingerprint == before


@pytest.mark.parametrize(
    ("shares", "keys", "message"),
    [
        ({"maths": 0.1}, {"from_step": 2}, "before 3 have been served"),
        ({"math": 0.1}, {}, 'no source is named "math"'),
        ({"web": 0.1}, {}, "is in the pool"),
        ({"maths": 0.9}, {}, "add up to 1.1"),
        ({"maths": -1}, {}, "shares.maths"),
    ],
)
def test_a_refused_set_shares_changes_nothing(corpora, three, shares, keys, message):
    loader = loader_of(mixed(corpora, three))
    take(loader, 3)
    with pytest.raises(tl.TokenloomError, match=message):
        loader.set_shares(shares, **keys)
    assert served(loader) == served(loader_of(mixed(corpora, three)))[3:]


def test_set_shares_is_refused_where_a_copy_serves_the_batches(corpora, three):
    loader = loader_of(mixed(corpora, three))
    BatchDataset(loader)
    with pytest.raises(tl.TokenloomError, match="BatchDataset"):
        loader.set_shares({"maths": 0})


def without(recipe, name, **keys):
    return recipe | {"sources": {own: source for own, source in recipe["sources"].items() if own != name}} | keys


@pytest.mark.parametrize("bucket", [None, 2])
@pytest.mark.parametrize("ramp", [0, 4])
@pytest.mark.parametrize("keeps_phase", [True, False])
def test_a_source_without_a_share_may_be_removed_with_its_files(corpora, three, bucket, ramp, keeps_phase):
    phases = [
        {"from_step": 4, "seq_len": 4},
        {"from_step": 10, "shares": {"code": 0}, "ramp": ramp},
        {"from_step": 20, "shares": {"maths": 0.5}, "seq_len": 8, "ramp": 6},
        {"from_step": 30, "shares": {"maths": 0}},
    ]
    recipe = mixed(corpora, three, phases=phases, bucket=bucket)
    expected = served(loader_of(recipe))
    state = state_at(recipe, 17)
    Path(three["code"]["files"]).unlink()
    recipe = without(recipe, "code", phases=phases if keeps_phase else [phases[0], *phases[2:]])
    for step, end in ((17, 23), (23, 34)):
        loader = loader_of(recipe, state)
        assert served(take(loader, end - step)) == expected[step:end]
        assert served([pickle.loads(pickle.dumps(loader))[end]]) == [expected[end]]
        state = loader.state_dict()
    with pytest.raises(tl.TokenloomError, match="Step 3 needs a source that has been removed"):
        loader[3]
    assert served(loader_of(without(recipe, "maths"), state)) == expected[34:]


def test_a_source_may_go_at_the_very_step_of_the_state_if_a_phase_says_so(corpora, three):
    recipe = mixed(corpora, three)
    state = state_at(recipe, 17)
    phases = [{"from_step": 17, "shares": {"code": 0}}]
    loader = loader_of(without(recipe, "code", phases=phases), state)
    again = loader.state_dict()
    expected = served(loader_of(recipe | {"phases": phases}))[17:]
    assert served(loader) == served(loader_of(without(recipe, "code", phases=phases), again)) == expected
    with pytest.raises(tl.TokenloomError, match=r'source "code" is gone.* once a phase has set that to 0'):
        loader_of(without(recipe, "code"), state)
    with pytest.raises(tl.TokenloomError, match='source "code" is gone'):
        loader_of(without(recipe, "code", phases=[phases[0] | {"from_step": 18}]), state)


def test_a_misspelt_name_with_a_share_of_0_is_not_taken_for_a_removed_source(corpora, three):
    recipe = mixed(corpora, three, phases=[{"from_step": 17, "shares": {"cod": 0}}])
    state = state_at(mixed(corpora, three), 17)
    for use in (lambda: loader_of(recipe)[0], lambda: loader_of(recipe, state), lambda: make_plan(recipe)):
        with pytest.raises(tl.TokenloomError, match=r'no source is named "cod".*"code"'):
            use()


PHASES = [{"from_step": 5, "seq_len": 4, "shares": {"maths": 0.1}, "ramp": 20}]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"phases": [PHASES[0] | {"ramp": 21}]}, "ramp from step 5 was"),
        ({"phases": [PHASES[0] | {"seq_len": 2}]}, "seq_len from step 5 was 4 and is 2"),
        ({"phases": [PHASES[0] | {"restart": True}]}, "restart from step 5 was unset"),
        ({"phases": [*PHASES, {"from_step": 30, "seq_len": 16}]}, "max_seq_len was unset and is 16.*restart: true"),
        ({"max_seq_len": 16}, "max_seq_len was unset"),
    ],
)
def test_an_edit_of_the_past_is_refused_by_name(corpora, three, keys, message):
    state = state_at(mixed(corpora, three, phases=PHASES), 10)
    with pytest.raises(tl.TokenloomError, match=message):
        loader_of(mixed(corpora, three, **{"phases": PHASES} | keys), state)


def test_a_longer_length_is_accepted_with_a_restart_and_plan_says_what_that_costs(corpora, three):
    state = state_at(mixed(corpora, three, phases=PHASES), 10)
    recipe = mixed(corpora, three, phases=[*PHASES, {"from_step": 30, "seq_len": 16, "restart": True}])
    assert [batch["targets"].shape[1] for batch in loader_of(recipe, state)] == [4] * 20 + [16] * 10
    assert [set(phase.new_passes) for phase in make_plan(recipe).phases] == [set(), {"code"}, {"code", "maths", "web"}]


def test_a_damaged_history_is_refused(corpora, three):
    state = state_at(mixed(corpora, three), 10)
    state["history"]["anchors"][0]["streams"]["code"][3] += 1
    with pytest.raises(tl.TokenloomError, match="history is damaged"):
        loader_of(mixed(corpora, three), state)


@pytest.mark.parametrize("skipped", [["2-4", 7], [[2, 4], 7], [range(2, 5), "7-7"]])
def test_skip_steps_takes_ranges(corpora, three, skipped):
    assert [batch.step for batch in corpora.loader(three, steps=9, skip_steps=skipped)] == [0, 1, 5, 6, 8]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"total_tokens": 100}, "steps and total_tokens both"),
        ({"phases": [{"from": 0.8, "batch_size": 2}]}, "phases.0.from: needs a part of the run, such as 80%"),
        ({"phases": [{"from": "120%"}]}, "from 0% to 100%"),
        ({"phases": [{"batch_size": 2}]}, "exactly one of from_step, from and from_tokens"),
        ({"phases": [{"from": "80%"}, {"from": "70%"}]}, "from must rise"),
        ({"phases": [{"from": "80%"}], "steps": "forever"}, "a percentage needs a run that ends"),
        ({"phases": [{"from_step": 2, "seq_len": 16, "ramp": 3}]}, "seq_len changes at once"),
        ({"phases": [{"from_step": 2, "batch_size": 16, "ramp": 0.1}]}, "such as 10%"),
        ({"phases": [{"from_step": 2, "batch_size": 16, "ramp": -1}]}, "phases.0.ramp"),
        ({"phases": [{"from_step": 2, "seq_len": 12}]}, "8 does not divide 12.*such as 24"),
        ({"temperature": 3}, "share: auto, and there are none"),
        ({"skip_steps": ["9-3"]}, "its first and its last step"),
        ({"skip_steps": ["0-9999999999"]}, "at most 1,048,576"),
    ],
)
def test_a_schedule_that_cannot_be_met_is_refused(corpora, three, keys, message):
    with pytest.raises(tl.TokenloomError, match=message):
        loader_of(mixed(corpora, three, **keys))


def test_a_packed_source_leaves_the_pool_by_the_advice_that_it_is_given(corpora, three):
    keys = {"steps": 9, "phases": [{"from_step": 2, "seq_len": 16}]}
    packed = three["code"] | {"layout": "pack"}
    with pytest.raises(tl.TokenloomError, match=r'"code" starts a new pass.*share: auto'):
        corpora.loader({"web": three["web"], "code": packed}, **keys)
    plan = make_plan(corpora.recipe({"web": three["web"], "code": packed | {"share": "auto"}}, **keys))
    assert plan.run.sources["code"].share_asked == pytest.approx(180 / 480)
