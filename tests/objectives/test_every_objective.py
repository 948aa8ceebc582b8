"""What holds for any objective, tried on those that are shipped and on a toy that is one class and one line."""

import itertools
import json
import pickle
from collections import Counter

import numpy as np
import pytest
from corpora import jsonl
from counting import plain, served
from objective_cases import MASK, count_targets, counting_texts, make_recipe, open_loader, pieces_of

import tokenloom as tl
from tokenloom.batch.objective import AT, COUNT, SEED
from tokenloom.batch.tokens import TokenReader
from tokenloom.inspect.find import Finder
from tokenloom.inspect.plan import make_plan
from tokenloom.inspect.show import show_step
from tokenloom.objectives.base import SourceObjective
from tokenloom.objectives.table import OBJECTIVES
from tokenloom.order.layout import Cut
from tokenloom.recipe.key_groups import Keys

pytestmark = pytest.mark.filterwarnings("ignore:.* is repeated about")


class BackwardsKeys(Keys):
    marker: str = "<mask>"


class Backwards(SourceObjective):
    """Starts each piece with a marker, and reverses half of them."""

    name = "backwards"
    keys = BackwardsKeys

    def __init__(self, keys, tokens):
        self.cut = Cut(room=1)
        self.settings = {"marker": tokens.id_of(keys.marker)}

    def measure(self, pieces):
        return pieces.count + 1, pieces.count + 1

    def rewrite(self, inputs, targets, frames):
        for at, count, seed in frames[:, [AT, COUNT, SEED]].tolist():
            text = [inputs[at], *targets[at : at + count]][:: -1 if seed % 2 else 1]
            inputs[at : at + count + 1] = [self.settings["marker"], *text[:-1]]
            targets[at : at + count + 1] = text


@pytest.fixture(params=["fim", "mlm", "backwards"])
def objective(request, monkeypatch):
    monkeypatch.setitem(OBJECTIVES, "backwards", Backwards)
    return request.param


def mixed(folder, objective, **keys):
    """Two sources: a packed one with a share, and one of windows."""
    recipe = make_recipe(folder, objective, layout="pack", share=0.6, bos=True, **{"steps": 40} | keys)
    other = jsonl(folder / "other.jsonl", counting_texts([5, 40, 9, 22]))
    recipe["sources"]["other"] = {"files": str(other), "objective": objective, "layout": "windows"}
    return recipe


def test_a_new_objective_takes_its_settings_and_rewrites_its_pieces(tmp_path, monkeypatch):
    monkeypatch.setitem(OBJECTIVES, "backwards", Backwards)
    recipe = make_recipe(tmp_path, {"name": "backwards", "marker": "<mask>"}, ["11 12 13"], eos=False, epochs=9)
    found = {(*inputs, *targets) for batch in open_loader(recipe) for _, inputs, targets in pieces_of(batch)}
    assert found == {(MASK, 11, 12, 11, 12, 13), (MASK, 13, 12, 13, 12, 11)}


def test_steps_are_the_same_on_any_number_of_ranks_and_in_any_order(tmp_path, objective):
    recipe = mixed(tmp_path, objective)
    ranks = [open_loader(recipe, rank=rank, world_size=3) for rank in range(3)]
    for batch in reversed(list(open_loader(recipe))):
        for rank, loader in enumerate(ranks):
            assert plain(loader[batch.step]) == {name: rows[rank::3].tolist() for name, rows in batch.items()}
            assert loader[batch.step].num_targets == count_targets(batch)


def test_the_plan_counts_what_is_served_and_fills_no_batch(tmp_path, objective, monkeypatch):
    recipe = mixed(tmp_path, objective, steps=200)
    inputs, targets = Counter(), Counter()
    for batch in open_loader(recipe):
        for segment, own_inputs, own_targets in pieces_of(batch):
            inputs[segment.source] += len(own_inputs)
            targets[segment.source] += sum(target != -100 for target in own_targets)
    monkeypatch.delattr(TokenReader, "fill")
    plan = make_plan(recipe)
    assert {name: (part.served.inputs, part.served.targets) for name, part in plan.run.sources.items()} == {
        name: (inputs[name], targets[name]) for name in inputs
    }
    assert abs(targets["s"] - 0.6 * targets.total()) <= 16
    assert plan.sources["s"].objective["name"] == objective


@pytest.mark.parametrize("format", ["hf", "flat", "padded"])
def test_formats_and_micro_batches_hold_the_same_pieces(tmp_path, objective, format):
    records = [{"text": text, "n": n} for n, text in enumerate(counting_texts([3, 30, 8, 1, 14, 2] * 5), 1)]
    recipe = make_recipe(tmp_path, objective, records, layout="pack", keep=["n"], shard_bytes=200)
    for shifted, whole in zip(open_loader(recipe), open_loader(recipe, format), strict=True):
        expected = sorted((segment.line, inputs, targets) for segment, inputs, targets in pieces_of(shifted))
        for batches in ([whole], whole.split(3)):
            assert sorted(piece for batch in batches for piece in by_spread(batch, format, objective)) == expected
            assert {batch["num_items_in_batch"] for batch in batches} == {count_targets(shifted)}


def by_spread(batch, format, objective):
    """Takes a batch apart by `spread`, and checks its labels, lengths and bounds on the way."""
    targets = batch["shift_labels"]
    shifted = np.pad(targets, [(0, 0), (1, 0)], constant_values=-100)[:, :-1]
    assert batch["labels"].tolist() == (shifted if OBJECTIVES[objective].predicts_next else targets).tolist()
    owners = batch.spread(np.arange(1, len(batch.segments) + 1))
    assert np.count_nonzero(owners) == batch.lengths.sum()
    for number, line in enumerate(batch.columns["n"].tolist(), 1):
        own = owners == number
        if format != "padded":
            places = np.flatnonzero(own)
            assert (places[0], places[-1] + 1) in itertools.pairwise(batch["cu_seq_lens_q"].tolist())
        yield line, batch["input_ids"][own].tolist(), targets[own].tolist()


def test_validation_is_drawn_the_same_every_time(tmp_path, objective):
    recipe = make_recipe(tmp_path, objective, holdout=0.4)
    loader = open_loader(recipe, split="validation")
    first = served(loader)
    assert first == served(loader) == served(open_loader(recipe, split="validation", augment=False, epochs=3))
    assert any(segment.added for segment in loader[0].segments)


def test_it_resumes_and_is_pickled_and_other_settings_are_refused(tmp_path, objective):
    recipe = mixed(tmp_path, objective)
    loader = open_loader(recipe)
    expected = served(open_loader(recipe))[7:]
    loader.seek(7)
    state = json.loads(json.dumps(loader.state_dict()))
    assert served(pickle.loads(pickle.dumps(loader))) == expected
    assert plain(pickle.loads(pickle.dumps(loader[7]))) == expected[0][1]
    resumed = open_loader(recipe)
    resumed.load_state_dict(state)
    assert served(resumed) == expected
    edits = {
        "fim": [{"rate": 0.6}, {"spm": 0}, {"tokens": [5, 7, 6]}],
        "mlm": [{"rate": 0.2}, {"tokens": {"mask": 5}}],
        "backwards": [{"marker": "<pad>"}],
    }
    for edit in edits[objective]:
        recipe["sources"]["s"]["objective"] = {"name": objective} | edit
        with pytest.raises(tl.TokenloomError, match='objective of source "s" was'):
            open_loader(recipe).load_state_dict(state)


def test_its_cached_plan_is_not_that_of_the_plain_layout(tmp_path, objective, monkeypatch):
    recipe = make_recipe(tmp_path, objective, layout="pack")
    expected = served(open_loader(recipe))
    monkeypatch.setattr("tokenloom.sources.lay_out._WORTH_KEEPING", 0)
    open_loader(make_recipe(tmp_path, None, layout="pack"))
    assert served(open_loader(recipe)) == expected


@pytest.mark.parametrize("place", ["tmp_path", "s3"])
def test_a_copied_store_serves_the_same_batches(tmp_path, objective, run, request, place):
    texts = [" ".join(counting_texts([n % 1500 + 1])) for n in range(0, 20_000, 101)]  # more than one block
    recipe = make_recipe(tmp_path, objective, texts, bos=True, seq_len=512, shuffle="blocks")
    out = f"{request.getfixturevalue(place)}/store"
    assert run("prepare", recipe, "--out", out).status == 0
    copied = recipe | {"sources": {"s": {"store": out, "objective": objective}}}
    assert served(open_loader(copied)) == served(open_loader(recipe))


@pytest.mark.parametrize("keys", [{"layout": "pack"}, {"layout": "pack", "shuffle": False}, {"layout": "windows"}])
@pytest.mark.parametrize("lengths", [[9, 40, 3, 14], [40]])
def test_find_names_the_rows_that_have_a_record(tmp_path, objective, keys, lengths):
    recipe = make_recipe(tmp_path, objective, counting_texts(lengths), bos=True, epochs=2, batch_size=2, **keys)
    line = lengths.index(40) + 1
    expected = Counter()
    for batch in open_loader(recipe):
        for segment, _, targets in pieces_of(batch):
            if segment.line == line:
                is_stored = OBJECTIVES[objective].keeps_targets
                expected[batch.step, segment.row] += segment.count if is_stored else sum(t != -100 for t in targets)
    (match,) = Finder(recipe).record("s.jsonl", line).matches
    assert {(row.step, row.row): row.targets for row in match.rows} == expected
    assert f"objective: {objective}" in match.notes[-1]


def test_find_does_not_guess_whether_a_word_is_masked(tmp_path):
    recipe = make_recipe(tmp_path, "mlm", counting_texts([40]), bos=True, shuffle=False)
    (match,) = Finder(recipe).text("24").matches
    assert [(row.row, row.inputs, row.targets) for row in match.rows] == [(1, 1, None)]


def test_show_plan_and_report_speak_of_it(tmp_path, objective, run):
    recipe = mixed(tmp_path, objective)
    loader = open_loader(recipe)
    shown = [segment for row in show_step(loader, 3).rows for segment in row.segments]
    for segment, (_, inputs, targets) in zip(shown, pieces_of(loader[3]), strict=True):
        ids = [token for passage in segment.passages for token in passage.ids]
        if OBJECTIVES[objective].predicts_next:
            assert (ids, segment.answers) == ([*inputs, targets[-1]], [])
        else:
            assert (ids, segment.answers) == (inputs, [str(target) for target in targets if target != -100])
    token = "fim_middle" if objective == "fim" else "mask"
    assert token in run("show", recipe).out
    assert f"s has objective {objective}" in run("plan", recipe).out
    assert run("find", recipe, "--text", "24").status == 0
    assert run("report", recipe, "--step", 0, "-o", "page.html").status == 0
    page = (tmp_path / "page.html").read_text()
    assert f"objective {objective}" in page
    assert token in page


TEMPLATE = "{% for m in messages %}<s> {{ m.content }} </s> {% endfor %}{{ '<s>' if add_generation_prompt }}"
PAIR = {"prompt": "11", "chosen": "12", "rejected": "13"}
CHAT = {"messages": [{"role": "user", "content": "11"}, {"role": "assistant", "content": "12"}]}


@pytest.mark.parametrize("name", ["fim", "mlm"])
@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"layout": "concat"}, "Remove layout: concat"),
        ({"isolate": False}, "Remove isolate: false"),
        ({"layout": "windows", "crop": {"probability": 0.5}}, "Remove crop"),
        ({"seq_len": 2}, "Set seq_len to [35] or more"),
        ({"overflow": "error"}, r"s.jsonl:1[45]: a document of"),
        ({"texts": [CHAT], "template": TEMPLATE}, "loss mask"),
        ({"texts": [{"text": "11 12", "t": [1, 2, 3]}], "keep": {"t": {"field": "t", "per": "token"}}}, 'column "t"'),
        ({"texts": [PAIR], "template": TEMPLATE}, "means nothing to kind: pairs"),
        ({"texts": [{"question": "11", "choices": ["12", "13"], "answer": 0}]}, "means nothing to kind: choices"),
    ],
)
def test_what_it_cannot_go_with_is_refused(tmp_path, name, keys, message):
    with pytest.raises(tl.TokenloomError, match=message):
        open_loader(make_recipe(tmp_path, name, **keys))


def test_synthetic_tokens_are_refused():
    with pytest.raises(tl.TokenloomError, match="synthetic tokens have none"):
        tl.Loader({"seq_len": 8, "batch_size": 1, "sources": {"s": {"synthetic": 99, "objective": "mlm"}}})


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("fin", 'sources.s.objective: there is no objective "fin".*fim'),
        ({"rate": 0.5}, "needs a name"),
        (True, "needs a name"),
        ({"name": "fim", "rate": 2}, "sources.s.objective.rate: should be less than or equal to 1"),
        ({"name": "mlm", "rate": 0}, "sources.s.objective.rate: should be greater than 0"),
        ({"name": "mlm", "spm": 0}, 'unknown key "spm"'),
        ({"name": "fim", "tokens": [1, 2]}, "needs three tokens"),
        ({"name": "fim", "tokens": [1, 2, 2]}, "three different"),
        ({"name": "fim", "tokens": [1, 2, 2000]}, "end at 1,999"),
        ({"name": "fim", "tokens": [1, 2, "<no>"]}, '"<no>" is no token'),
    ],
)
def test_wrong_settings_are_explained(tmp_path, given, message):
    with pytest.raises(tl.TokenloomError, match=message):
        open_loader(make_recipe(tmp_path, given))


def test_a_list_of_stores_serves_the_text_of_all(tmp_path, objective, run):
    texts = counting_texts([20, 3, 9, 31])
    for name, own in (("a", texts[:2]), ("b", texts[2:])):
        assert run("prepare", make_recipe(tmp_path, None, own, bos=True), "--out", name).status == 0
    recipe = make_recipe(tmp_path, objective, texts, bos=True)
    joined = recipe | {"sources": {"s": {"store": ["a", "b"], "objective": objective}}}
    assert served(open_loader(joined)) == served(open_loader(recipe))


class Numbers:
    """A tokenizer of the user's own, which has nothing but what it must."""

    vocab_size = 2000

    def encode(self, text):
        return list(map(int, text.split()))


@pytest.mark.parametrize("given", [{"name": "fim", "tokens": [4, 5, 6]}, {"name": "mlm", "tokens": {"mask": 4}}])
def test_a_tokenizer_of_the_users_own_needs_only_the_ids(tmp_path, given):
    batches = list(open_loader(make_recipe(tmp_path, given, counting_texts([40] * 9), tokenizer=Numbers())))
    assert all(batch.num_targets == count_targets(batch) for batch in batches)
    assert any(MASK in batch["input_ids"] for batch in batches)
