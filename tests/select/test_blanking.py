"""exclude in a phase, against the twin run that has none."""

import json
import pickle
import random

import numpy as np
import pytest
from corpora import jsonl
from counting import BOS, corpora, plain  # noqa: F401
from objective_cases import counting_texts, make_recipe

import tokenloom as tl
from tokenloom.inspect.find import Finder
from tokenloom.inspect.plan import make_plan
from tokenloom.inspect.show import show_step

pytestmark = pytest.mark.filterwarnings("ignore::tokenloom.TokenloomWarning")
FORMATS = ["shifted", "hf", "flat", "padded"]


def loader(recipe, **arguments):
    return tl.Loader(recipe, tensors="numpy", **arguments)


def excluding(recipe, by_step):
    """The recipe with these entries blanked from each step on."""
    phases = {phase["from_step"]: phase for phase in recipe.get("phases", [])}
    for step, entries in by_step.items():
        phases[step] = phases.get(step, {"from_step": step}) | {"exclude": entries}
    return recipe | {"phases": [phases[step] for step in sorted(phases)]}


def at_lines(file, *lines):
    return [{"file": str(file), "line": line} for line in lines]


def expected_of(twin, format, is_blank, following=lambda segment: None, pad_id=0, sides=("",), aligned=False):
    """The twin's batch with documents blanked, one segment at a time. `following` is the document of a last target."""
    wanted = {key: np.array(value) for key, value in twin.items() if key != "num_items_in_batch"}
    for number, side in enumerate(sides):
        ids = wanted[side + "input_ids"]
        targets = wanted[side + ("targets" if format == "shifted" else "shift_labels")]
        ends = {}
        for segment in twin.segments[number :: len(sides)]:
            row = 0 if format == "flat" else segment.row
            start = ends.get(row, 0)
            stop = start + segment.count + segment.added
            ends[row] = stop + segment.padding
            if is_blank(segment.source, segment.document):
                ids[row, start:stop] = pad_id
                targets[row, start:stop] = -100
            elif is_blank(segment.source, following(segment)):
                targets[row, stop - 1] = -100
        if side + "labels" in wanted:
            wanted[side + "labels"] = (
                targets if aligned else np.pad(targets[:, :-1], ((0, 0), (1, 0)), constant_values=-100)
            )
        if "loss_weights" in wanted:
            wanted["loss_weights"][targets == -100] = 0
    return plain(wanted)


def arrays(batch):
    return plain({key: value for key, value in batch.items() if key != "num_items_in_batch"})


def count_targets(batch):
    return sum(int((value != -100).sum()) for key, value in batch.items() if key.endswith(("targets", "shift_labels")))


@pytest.mark.slow_except(6)
@pytest.mark.parametrize("seed", range(16))
def test_a_run_equals_its_twin_but_for_the_blanked_documents(corpora, seed):  # noqa: F811
    rng = random.Random(seed)
    recipe = corpora.random_recipe(seed) | {"order_version": rng.choice([1, 2])}
    for source in recipe["sources"].values():
        source |= rng.choice([{}, {}, {"repeat": 2}, {"weigh": "documents"}])
    if all(source["layout"] != "random" for source in recipe["sources"].values()):
        recipe["align"] = rng.choice([n for n in (1, 2, 3, 4) if recipe["seq_len"] % n == 0])
    recipe["skip_steps"] = [rng.randrange(8)]
    try:
        steps = min(12, len(loader(recipe)))
    except tl.TokenloomError as error:
        assert "no rows" in str(error) or "leaves no step" in str(error)
        return
    stores = {name: splits["train"] for name, splits in tl.prepare(recipe).items()}
    since = {}
    by_step = {}
    for step in sorted({rng.choice([0, 1]), rng.randrange(steps)}):
        by_step[step] = []
        for name, store in stores.items():
            for document in rng.sample(range(len(store)), -(-len(store) // 4)):
                since.setdefault((name, document), step)
                by_step[step].append(dict(zip(("file", "line"), store.origin(document), strict=True), source=name))
    blanking = excluding(recipe, by_step)

    def following(segment):
        source = recipe["sources"][segment.source]
        store = stores[segment.source]
        is_last = segment.start + segment.count == len(store[segment.document])
        return (segment.document + 1) % len(store) if is_last and not source.get("isolate", True) else None

    format = FORMATS[seed % 4]
    size = rng.randint(1, 3)
    ranks = [[loader(one, format=format, rank=r, world_size=size) for r in range(size)] for one in (recipe, blanking)]
    assert len(ranks[0][0]) == len(ranks[1][0])
    for step in range(steps):
        twins, batches = ([one[step] for one in own] for own in ranks)
        for twin, batch in zip(twins, batches, strict=True):

            def is_blank(source, document, step=step):
                return since.get((source, document), steps) <= step

            pad_id = batch.place.builder.presentation.pad_id
            assert arrays(batch) == expected_of(twin, format, is_blank, following, pad_id)
            assert batch.segments == twin.segments
            assert batch.blanked.tolist() == [is_blank(one.source, one.document) for one in batch.segments]
        targets = sum(map(count_targets, batches))
        assert {batch.num_targets for batch in batches} == {targets}
        if format != "shifted" or "loss_weights" in batches[0]:
            total = (
                sum(float(one["loss_weights"].sum()) for one in batches) if "loss_weights" in batches[0] else targets
            )
            assert len({batch["num_items_in_batch"] for batch in batches}) == 1
            assert batches[0]["num_items_in_batch"] == pytest.approx((total or 1) / size, rel=1e-5)
    if len(ranks[1][0]) <= 60:
        served = list(loader(blanking))
        inputs = sum(
            one.count for batch in served for one, gone in zip(batch.segments, batch.blanked, strict=True) if not gone
        )
        plan = make_plan(blanking, periods=3).run.served
        assert (plan.targets, plan.inputs) == (sum(map(count_targets, served)), inputs)


@pytest.mark.parametrize("layout", ["concat", "random", "pack"])
@pytest.mark.parametrize("shuffle", [True, "documents"])
def test_no_token_of_a_blanked_document_is_left_and_no_other_is_lost(corpora, layout, shuffle):  # noqa: F811
    source = corpora.source([5, 9, 1, 7, 20, 3], layout=layout, **({"bos": BOS} if layout == "random" else {}))
    recipe = corpora.recipe({"a": source}, epochs=3, shuffle=shuffle if layout == "concat" else True)
    gone = {*range(10, 15), 24, *range(32, 52)}
    twins, batches = (list(loader(one)) for one in (recipe, excluding(recipe, {0: at_lines(source["files"], 1, 3, 5)})))
    for key in ("input_ids", "targets"):
        before, after = (np.concatenate([batch[key].reshape(-1) for batch in own]) for own in (twins, batches))
        assert gone & set(before.tolist())
        assert not gone & set(after.tolist())
        # Only a first token may go, as the target of a blanked document's last position.
        assert set(before[before != after].tolist()) - gone <= {BOS} | ({15, 25, 52} if key == "targets" else set())


@pytest.mark.parametrize("objective", ["fim", "mlm"])
@pytest.mark.parametrize("format", FORMATS)
def test_objectives_draw_as_in_the_twin(tmp_path, objective, format):
    recipe = make_recipe(tmp_path, objective, repeat=2)
    blanking = excluding(recipe, {0: at_lines(tmp_path / "s.jsonl", *range(1, 60, 3))})
    total = 0
    for twin, batch in zip(loader(recipe, format=format), loader(blanking, format=format), strict=True):
        pad_id = batch.place.builder.presentation.pad_id
        wanted = expected_of(
            twin, format, lambda _, n: n is not None and n % 3 == 0, pad_id=pad_id, aligned=objective == "mlm"
        )
        assert arrays(batch) == wanted
        assert batch.num_targets == count_targets(batch)
        total += batch.num_targets
    assert make_plan(blanking).run.served.targets == total < make_plan(recipe).run.served.targets


def of_records(tmp_path, records, source=(), **keys):
    file = jsonl(tmp_path / "a.jsonl", records)
    sources = {"a": {"files": str(file), **dict(source)}}
    return {"tokenizer": "bytes", "seq_len": 96, "batch_size": 4, "sources": sources} | keys


def is_odd_line(source, document):
    return document is not None and document % 2 == 0


KINDS = {
    "chat": (lambda n: {"prompt": f"Why {n}?", "completion": "So" * n, "weight": n / 2}, ("",)),
    "ids": (lambda n: {"input_ids": [3] + [n] * n, "labels": [3] + [n] * n}, ("",)),
    "pairs": (lambda n: {"prompt": f"Why {n}?", "chosen": "a" * n, "rejected": "no"}, ("chosen_", "rejected_")),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("format", FORMATS)
def test_kinds_of_sequences_also_in_micro_batches(tmp_path, kind, format):
    make, sides = KINDS[kind]
    recipe = of_records(tmp_path, map(make, range(1, 11)), {"kind": kind})
    blanking = excluding(recipe, {0: at_lines("a.jsonl", 1, 3, 5, 7, 9)})
    for twin, batch in zip(loader(recipe, format=format), loader(blanking, format=format), strict=True):
        pad_id = batch.place.builder.presentation.pad_id
        parts = [(twin, batch), *zip(twin.split(2), batch.split(2), strict=True)]
        parts += zip(twin.split(max_tokens=192), batch.split(max_tokens=192), strict=True)
        for before, after in parts:
            assert arrays(after) == expected_of(before, format, is_odd_line, pad_id=pad_id, sides=sides)
        assert batch.num_targets == count_targets(batch)
        if kind == "chat":
            assert batch["num_items_in_batch"] == pytest.approx(float(batch["loss_weights"].sum()) or 1)


@pytest.mark.parametrize("kind", ["choices", "prompts"])
def test_a_blanked_row_that_is_no_sequence_is_an_empty_one(tmp_path, kind):
    answer = {"choices": ["x", "yy"], "answer": 1} if kind == "choices" else {}
    records = [{"question" if answer else "prompt": "Why?" * n} | answer for n in range(1, 11)]
    recipe = of_records(tmp_path, records, {"kind": kind})
    del recipe["seq_len"]
    blanking = excluding(recipe, {0: at_lines("a.jsonl", 1, 3, 5, 7, 9)})
    for step in range(3):
        kept = 0
        for rank in range(2):
            twin, batch = (loader(one, rank=rank, world_size=2)[step] for one in (recipe, blanking))
            rows = [segment.row for segment in twin.segments if segment.line % 2 == 0]
            assert np.flatnonzero(batch["row_present"]).tolist() == rows
            for key, values in plain(batch).items():
                assert [values[row] for row in rows] == [plain(twin)[key][row] for row in rows]
            for row in {0, 1} - set(rows):
                assert batch["prompt"][row] is None if kind == "prompts" else not batch["question_ids"][row].any()
            kept += len(rows)
        assert batch.num_targets == kept
    assert make_plan(blanking).run.served.targets == 5


@pytest.mark.parametrize("keys", [{}, {"layout": "pack"}, {"bos": False, "eos": False}])
@pytest.mark.parametrize("format", ["shifted", "padded"])
def test_bytes_are_those_of_the_targets_that_are_left(tmp_path, keys, format):
    recipe = of_records(tmp_path, [letter * (3 + 4 * n) for n, letter in enumerate("abcdefg")], keys, seq_len=8)
    blanking = excluding(recipe, {1: at_lines("a.jsonl", 1, 4, 5)})
    for batch in loader(blanking, format=format):
        targets = batch["targets" if format == "shifted" else "shift_labels"]
        letters = ((targets >= 97) & (targets < 123)).sum(axis=1)
        assert batch.row_bytes.tolist() == letters.tolist()
        assert batch.num_bytes == letters.sum()


@pytest.mark.parametrize("keys", [{}, {"objective": "mlm"}])
@pytest.mark.parametrize("shuffle", [True, "documents"])
def test_record_weights_add_up_to_what_is_left(tmp_path, keys, shuffle):
    texts = [{"text": text, "weight": 1 + n / 4} for n, text in enumerate(counting_texts(range(3, 20)))]
    recipe = make_recipe(tmp_path, keys.get("objective"), texts, fields={"weight": "weight"}, align=1 if keys else 4)
    recipe["shuffle"] = True if keys else shuffle
    for batch in loader(excluding(recipe, {0: at_lines("s.jsonl", 2, 5, 6, 11)}), format="hf"):
        assert batch["num_items_in_batch"] == pytest.approx(float(batch["loss_weights"].sum()) or 1)
        assert batch.num_targets == count_targets(batch)


def test_a_step_in_which_everything_is_blanked_divides_by_no_zero(tmp_path):
    recipe = of_records(tmp_path, ["one", "three", "fifteen"], {"weigh": "documents"}, seq_len=4, steps=4)
    blanking = excluding(recipe, {2: at_lines("a.jsonl", 1, 2, 3)})
    for rank in range(2):
        batch = loader(blanking, format="hf", rank=rank, world_size=2)[2]
        assert (batch.num_targets, batch.num_bytes, batch["num_items_in_batch"]) == (0, 0, 0.5)
        assert not batch["loss_weights"].any()


def test_a_column_for_each_token_and_a_transform_see_the_blanks(tmp_path):
    records = [{"input_ids": [n] * 5, "teacher": [float(n)] * 5} for n in range(1, 5)]
    recipe = of_records(tmp_path, records, {"kind": "ids", "keep": {"t": {"field": "teacher", "per": "token"}}})
    seen = []
    batch = loader(excluding(recipe, {0: at_lines("a.jsonl", 2)}), transform=lambda b: seen.append(plain(b)) or b)[0]
    assert set(batch.columns["t"].reshape(-1).tolist()) == set(batch["input_ids"].reshape(-1).tolist()) == {0, 1, 3, 4}
    assert seen == [plain(batch)]


def test_groups_are_blanked_by_what_find_says_of_them(tmp_path):
    records = [{"text": f"page {n}", "topic": "xy"[n % 2]} for n in range(8)]
    recipe = of_records(tmp_path, records, {"keep": "topic", "group_by": "topic", "layout": "pack"})
    (match,) = Finder(recipe).text("page 5").matches
    batch = loader(excluding(recipe, {0: [vars(match)]}))[0]
    assert [(one.source, one.line) for one, gone in zip(batch.segments, batch.blanked, strict=True) if gone] == [
        ("a/y", 6)
    ]


@pytest.fixture
def pages(tmp_path):
    recipe = of_records(tmp_path, [f"page {n}" for n in range(1, 9)], {"layout": "windows"}, steps=8)
    return excluding(recipe, {4: str(jsonl(tmp_path / "bad.jsonl", at_lines("a.jsonl", 3)))})


def test_find_show_plan_and_report_say_what_is_blanked(pages, run, tmp_path):
    (match,) = Finder(pages).record("a.jsonl", 3).matches
    assert (match.blanked_from, [row.fate for row in match.rows]) == (4, ["served", "served", "blanked", "blanked"])
    assert [row.targets for row in match.rows] == [6, 6, 0, 0]
    assert "it is not trained from step 4 on" in run("find", pages, "--record", "a.jsonl:3").out
    last = match.rows[-1]
    row = show_step(loader(pages), last.step).rows[last.row]
    assert (row.inputs, row.targets, row.segments[0].blanked, row.segments[0].passages) == (0, 0, True, [])
    assert "blanked by exclude" in run("show", pages, "--step", last.step).out
    assert "a, blanked by exclude: 12 inputs and 12 targets" in run("plan", pages).out
    assert run("report", pages, "-o", "report.html").status == 0
    assert "Blanked by exclude" in (tmp_path / "report.html").read_text()
    assert "The phase from step 4 never starts" in make_plan(pages, steps=3).warnings[0]


def test_a_begun_exclusion_is_part_of_the_past_and_a_later_one_is_not(pages, tmp_path):
    states = {}
    first = loader(pages)
    for step in (4, 5):
        first.seek(step)
        states[step] = json.loads(json.dumps(first.state_dict()))
    pickled = pickle.dumps(first)
    assert plain(pickle.loads(pickled)[6]) == plain(first[6])
    later = loader(excluding(pages, {5: at_lines("a.jsonl", 1)}))
    later.load_state_dict(states[5])
    assert later.fingerprint != first.fingerprint
    assert sum(int(later[step].blanked.sum()) for step in (6, 7)) == 2  # exclusions add up
    loader(excluding(pages, {4: at_lines(tmp_path / "a.jsonl", 3, 3)})).load_state_dict(states[5])
    jsonl(tmp_path / "bad.jsonl", at_lines("a.jsonl", 2))
    loader(pages).load_state_dict(states[4])
    for edited in (pages, pages | {"phases": []}):
        with pytest.raises(tl.TokenloomError, match='exclude from step 4 of source "a" was "1 documents'):
            loader(edited).load_state_dict(states[5])
    with pytest.raises(tl.TokenloomError, match="has changed since this loader was pickled"):
        pickle.loads(pickled)


def test_held_out_documents_are_not_blanked_and_that_is_said(tmp_path):
    recipe = of_records(tmp_path, [f"page {n}" for n in range(20)], {"holdout": 5})
    blanking = excluding(recipe, {0: at_lines("a.jsonl", *range(1, 21))})
    with pytest.warns(tl.TokenloomWarning, match="5 of its 20 documents are held out"):
        assert loader(blanking)[0].num_targets == 0
    assert plain(loader(blanking, split="validation")[0]) == plain(loader(recipe, split="validation")[0])


def test_a_phase_that_also_changes_the_order_still_needs_steps(tmp_path):
    phases = [{"from_step": 1, "batch_size": 2, "exclude": at_lines("a.jsonl", 1)}]
    with pytest.raises(tl.TokenloomError, match="phases need steps"):
        loader(of_records(tmp_path, ["a", "b"], phases=phases))


@pytest.mark.slow
def test_trainers_of_pairs_get_none_that_is_blanked(tmp_path):
    from tokenloom.adapters.blanked import without_blanked_rows

    recipe = of_records(tmp_path, map(KINDS["pairs"][0], range(1, 5)), steps=2)
    batches = loader(excluding(recipe, {0: at_lines("a.jsonl", 1, 3), 1: at_lines("a.jsonl", 2, 4)}), format="padded")
    rest, nothing = map(without_blanked_rows, batches)
    assert sorted(one.line for one in rest.segments) == [2, 2, 4, 4]
    assert (len(rest["chosen_input_ids"]), count_targets(rest)) == (2, rest.num_targets)
    assert not nothing.lengths.any()


@pytest.mark.parametrize("record", [{"text": "one"}, {"question": "Why?", "choices": ["x", "y"], "answer": 0}])
def test_the_commands_take_a_run_that_is_all_blanked(tmp_path, run, record):
    recipe = excluding(of_records(tmp_path, [record]), {0: at_lines("a.jsonl", 1)})
    assert run("plan", recipe, "--json").json["run"]["served"]["targets"] == 0
    for command in (["plan"], ["show"], ["report", "-o", "report.html"]):
        assert run(*command, recipe).status == 0
