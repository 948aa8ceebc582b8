"""Edits of a run in which several of its features meet, and the advice that a refused one gets."""

import json

import numpy as np
import pytest

import tokenloom as tl
from tokenloom.inspect.plan import make_plan

pytestmark = pytest.mark.filterwarnings("ignore::tokenloom.TokenloomWarning")


def state_at(recipe, step):
    loader = tl.Loader(recipe, tensors="numpy")
    loader.seek(step)
    return json.loads(json.dumps(loader.state_dict()))


def served(recipe, state=None):
    loader = tl.Loader(recipe, tensors="numpy")
    if state is not None:
        loader.load_state_dict(state)
    return [batch["targets"].tolist() for batch in loader]


@pytest.fixture
def recipe_of(corpora):
    """Makes a recipe of 60 steps with a pool, and a source for each of the `shares`."""
    counts = {"web": (60, 10), "maths": (10, 700), "old": (20, 900)}
    sources = {name: corpora.source([10] * count, first=first) for name, (count, first) in counts.items()}

    def make(shares, *phases, **keys):
        own = {"web": sources["web"]} | {name: sources[name] | {"share": share} for name, share in shares.items()}
        return corpora.recipe(own, **{"seq_len": 4, "batch_size": 4, "steps": 60, "phases": list(phases)} | keys)

    return make


LATER = {"from_step": 20, "shares": {"maths": 0.2}}


def test_the_values_at_which_the_first_ramp_starts_are_in_the_past(recipe_of):
    ramp = {"from_step": 0, "shares": {"maths": 0.5}, "batch_size": 16, "ramp": 10}
    state = state_at(recipe_of({"maths": 0.1}, ramp, LATER), 30)
    with pytest.raises(tl.TokenloomError, match="shares on the first stair of the first ramp was"):
        served(recipe_of({"maths": 0.3}, ramp, LATER), state)
    with pytest.raises(tl.TokenloomError, match="batch_size at the start of the first ramp was 4 and is 8"):
        served(recipe_of({"maths": 0.1}, ramp, LATER, batch_size=8), state)


@pytest.mark.parametrize("target", [{"shares": {"maths": 0.5}}, {"batch_size": 16}])
def test_a_ramp_cannot_be_cut_short_in_the_past_but_can_in_the_future(recipe_of, target):
    ramp = {"from_step": 5, "ramp": 40} | target
    state = state_at(recipe_of({"maths": 0.1}, ramp, {"from_step": 10, "seq_len": 2}, LATER), 30)
    with pytest.raises(tl.TokenloomError, match=r"stairs of a ramp .* changed"):
        served(recipe_of({"maths": 0.1}, ramp, {"from_step": 10, "seq_len": 2} | target, LATER), state)
    cut = recipe_of({"maths": 0.1}, ramp, {"from_step": 10} | target)
    assert served(cut, state_at(recipe_of({"maths": 0.1}, ramp), 10)) == served(cut)[10:]


@pytest.mark.parametrize("step", [10, 20, 50])
def test_the_phase_of_a_removed_source_still_ends_a_ramp(recipe_of, step):
    phases = [{"from_step": 5, "shares": {"maths": 0.5}, "ramp": 40}, {"from_step": 10, "shares": {"old": 0}}]
    whole = recipe_of({"maths": 0.1, "old": 0.2}, *phases)
    assert served(recipe_of({"maths": 0.1}, *phases), state_at(whole, step)) == served(whole)[step:]


def test_two_phases_that_fall_on_one_step_both_exclude(recipe_of):
    file = recipe_of({})["sources"]["web"]["files"]
    one, other = ({"file": str(file), "line": line} for line in (1, 2))
    apart = recipe_of({}, {"from_step": 15, "exclude": [one]}, {"from": "25%", "exclude": [other]}, batch_size=8)
    assert served(apart) == served(recipe_of({}, {"from_step": 15, "exclude": [one, other]}, batch_size=8))
    assert served(apart) != served(recipe_of({}, {"from_step": 15, "exclude": [other]}, batch_size=8))


def test_a_program_that_resumes_may_repeat_a_call_of_set_shares_whose_step_has_passed(recipe_of):
    loader = tl.Loader(recipe_of({"maths": 0.1}), tensors="numpy")
    loader.set_shares({"maths": 0.3}, from_step=10)
    loader.seek(20)
    state = loader.state_dict()
    loader.load_state_dict(state)
    loader.set_shares({"maths": 0.3}, from_step=10)
    assert loader.state_dict() == state
    with pytest.raises(tl.TokenloomError, match="have been served"):
        loader.set_shares({"maths": 0.4}, from_step=10)


def test_a_run_with_percentages_changes_its_length_by_the_advice_that_it_is_given(recipe_of):
    anneal = {"shares": {"maths": 0.5}}
    part = anneal | {"from": "50%", "ramp": "10%"}
    recipe = recipe_of({"maths": 0.1}, part, steps=None, total_tokens=960)
    with pytest.raises(tl.TokenloomError, match=r"as they were: \{from_step: 30, ramp: 6\}"):
        served(recipe | {"total_tokens": 1600}, state_at(recipe, 40))
    longer = recipe | {"total_tokens": 1600, "phases": [anneal | {"from_step": 30, "ramp": 6}]}
    assert served(longer, state_at(recipe, 40))[:20] == served(recipe)[40:]
    with pytest.raises(tl.TokenloomError, match="a phase that has not begun with a from_step"):
        served(recipe | {"total_tokens": 480}, state_at(recipe, 20))
    with pytest.raises(tl.TokenloomError, match=r"seed was .*seek\(step\)\.$"):
        served(recipe | {"seed": 9}, state_at(recipe, 40))


def test_a_run_with_max_passes_is_lengthened_by_the_advice_that_it_is_given(recipe_of):
    keys = {"max_passes": 1, "temperature": 9}
    recipe = recipe_of({"maths": "auto"}, **keys)
    state = state_at(recipe, 30)
    with pytest.raises(tl.TokenloomError, match="as the numbers that they were, and set them to auto in a phase"):
        served(recipe | {"steps": 90}, state)
    longer = recipe_of(state["past"]["shares"], {"from_step": 30, "shares": {"maths": "auto"}}, steps=90, **keys)
    assert served(longer)[:30] == served(recipe)[:30]
    assert served(longer, state) == served(longer)[30:]


def test_the_longest_length_after_a_restart_is_kept_by_the_advice_that_is_given(recipe_of):
    restart = {"from_step": 10, "seq_len": 8, "restart": True}
    state = state_at(recipe_of({}, restart, {"from_step": 40, "seq_len": 16}), 20)
    with pytest.raises(tl.TokenloomError, match="Keep a phase with seq_len: 16, which may start after the end"):
        served(recipe_of({}, restart), state)
    assert {len(rows[0]) for rows in served(recipe_of({}, restart, {"from_step": 99, "seq_len": 16}), state)} == {8}


def test_a_source_that_is_gone_from_the_pool_is_named_once_and_not_sent_to_a_phase(recipe_of):
    with pytest.raises(tl.TokenloomError, match=r'changed: the data of source "old" is gone\. .*"old" is in the pool'):
        served(recipe_of({}), state_at(recipe_of({"old": None}), 20))


def test_a_warm_up_of_the_batch_size_is_no_ramp_of_shares(recipe_of):
    plan = make_plan(recipe_of({"maths": 0.1}, {"from_step": 0, "batch_size": 8, "ramp": 10}))
    assert plan.phases[0].ramp == {"batch_size": 10}


def test_a_source_with_groups_may_go_at_the_step_of_the_state(recipe_of):
    records = [{"input_ids": [800 + number] * 4, "kind": "ab"[number % 2] + "/c"} for number in range(20)]
    old = {"records": records, "keep": {"kind": "kind"}, "group_by": "kind", "share": 0.2}
    recipe = recipe_of({}, {"from_step": 20, "shares": {"old": 0}})
    whole = recipe | {"sources": recipe["sources"] | {"old": old}}
    assert served(recipe, state_at(whole, 20)) == served(whole)[20:]


def test_a_source_cannot_go_while_a_share_is_still_to_come(recipe_of):
    phases = [{"from_step": step, "shares": {"old": share}} for step, share in ((10, 0), (30, 0.2), (40, 0))]
    with pytest.raises(tl.TokenloomError, match=r'"old" is no source .* a share at step 30'):
        served(recipe_of({}, *phases), state_at(recipe_of({"old": 0.2}, *phases), 20))
    loader = tl.Loader(recipe_of({"old": 0.2}))
    loader.seek(20)
    loader.set_shares({"old": 0}, ramp=10)
    with pytest.raises(tl.TokenloomError, match='source "old" is gone'):
        served(recipe_of({}), loader.state_dict())


def test_a_state_without_the_places_of_its_sources_is_not_told_to_use_its_own_step(recipe_of):
    state = state_at(recipe_of({"old": 0.2}), 20)
    del state["history"]
    phase = {"from_step": 20, "shares": {"old": 0}}
    with pytest.raises(tl.TokenloomError, match="remove it from a state that is saved later"):
        served(recipe_of({}, phase), state)
    whole = recipe_of({"old": 0.2}, phase)
    assert served(recipe_of({}, phase), state_at(whole, 21)) == served(whole, state)[1:]


def synthetic(shares, **keys):
    sources = {name: {"synthetic": {"tokens": 999, "id": ord(name)}, "share": share} for name, share in shares.items()}
    return {"seq_len": 4, "batch_size": 2, "sources": sources} | keys


def test_ramps_between_shares_that_miss_1_leave_the_state_small():
    rounded = [(0.333333333,) * 3, (0.2, 0.3, 0.5), (0.142857143, 0.285714286, 0.571428572), (0.1, 0.1, 0.8)]
    phases = [
        {
            "from_step": 80 * number + 1,
            "shares": dict(zip("abc", rounded[number % 4], strict=True)),
            "ramp": 70 + number,
        }
        for number in range(8)
    ]
    phases.append({"from_step": 650, "shares": {"a": 0.4, "b": 0.6, "c": 0}})
    whole = synthetic({"a": 0.2, "b": 0.3, "c": 0.5}, steps=700, phases=phases)
    state = state_at(whole, 650)
    assert len(json.dumps(state)) < 4000
    assert served(synthetic({"a": 0.2, "b": 0.3}, steps=700, phases=phases), state) == served(whole, state)


def test_without_a_pool_a_source_goes_once_the_others_have_their_present_shares():
    loader = tl.Loader(synthetic({"a": 0.5, "b": 0.2, "c": 0.3}, steps=40), tensors="numpy")
    loader.set_shares({"a": 0.8, "c": 0}, from_step=10)
    loader.seek(20)
    state = loader.state_dict()
    assert served(synthetic({"a": 0.8, "b": 0.2}, steps=40), state) == [batch["targets"].tolist() for batch in loader]


def test_set_shares_takes_a_softmax_in_float32():
    loader = tl.Loader(synthetic(dict.fromkeys("abc", "auto"), steps=9))
    weights = np.float32([0.1, 0.7, 0.2])
    assert abs(sum(weights.tolist()) - 1) > 1e-9
    loader.set_shares(dict(zip("abc", weights, strict=True)))
    assert loader.state_dict()["history"]["set_shares"][0][1] == pytest.approx({"a": 0.1, "b": 0.7, "c": 0.2})
    with pytest.raises(tl.TokenloomError, match=r"add up to 0\.99"):
        loader.set_shares({"a": 0.099})


def test_a_from_step_that_leaves_a_source_or_the_first_step_unserved_is_reported(recipe_of):
    recipe = recipe_of({"maths": None}, steps=None, epochs=1)
    recipe["sources"]["maths"]["from_step"] = 500
    with pytest.warns(tl.TokenloomWarning, match='"maths" has from_step: 500, .* never served'):
        tl.Loader(recipe)
    with pytest.raises(tl.TokenloomError, match="Every source has a from_step"):
        tl.Loader(recipe | {"sources": {"maths": recipe["sources"]["maths"]}})


def test_the_only_source_that_a_run_began_with_may_be_replaced():
    whole = synthetic({"a": 1, "b": 1}, steps=40, phases=[{"from_step": 20, "shares": {"a": 0}}])
    whole["sources"]["b"]["from_step"] = 20
    for step in (20, 30):
        state = state_at(whole, step)
        assert served(whole | {"sources": {"b": whole["sources"]["b"]}}, state) == served(whole)[step:]


@pytest.mark.parametrize("written", ["10:20", "[3, 10:20]", "[10..20]"])
def test_a_range_of_skipped_steps_in_another_spelling_is_refused(tmp_path, written):
    (tmp_path / "recipe.yaml").write_text(f"sources: data.jsonl\nskip_steps: {written}\n")
    with pytest.raises(tl.TokenloomError, match=r"skip_steps: a range is .* such as 100-199"):
        tl.Loader(tmp_path / "recipe.yaml")
