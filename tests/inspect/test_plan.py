import dataclasses
import json
import random
from collections import Counter, defaultdict

import pytest

import tokenloom as tl
from tokenloom.inspect import overlap, plan_tally
from tokenloom.inspect.plan import make_plan
from tokenloom.store.document_index import DocumentIndex

pytestmark = pytest.mark.filterwarnings("ignore::tokenloom.errors.TokenloomWarning")


def records(seed, count, longest=40):
    rng = random.Random(seed)
    return [{"text": "".join(rng.choices("abcdefgh", k=rng.randint(4, longest)))} for _ in range(count)]


def texts(*words):
    return {"records": [{"text": word} for word in words]}


def recipe_of(sources, **keys):
    return {"tokenizer": "bytes", "seq_len": 16, "batch_size": 4, "sources": sources} | keys


@pytest.fixture(scope="module")
def shared_cache(tmp_path_factory):
    return str(tmp_path_factory.mktemp("cache"))


def random_recipe(rng):
    sources = {}
    for number in range(rng.randint(1, 4)):
        source = {"layout": rng.choice(["concat", "concat", "random", "pack", "windows", "windows"])}
        if rng.random() < 0.2:
            source["synthetic"] = rng.randint(5, 400)
        else:
            source |= {"records": records(number, 10 + 9 * number), "bos": True}
            if source["layout"] in ("pack", "windows"):
                source["overflow"] = rng.choice(["split", "truncate", "drop"])
        if source["layout"] in ("concat", "random"):
            source["isolate"] = rng.random() < 0.5
        if source["layout"] == "windows" and rng.random() < 0.7:
            source["crop"] = {"probability": 0.5, "min_remaining": 2}
        if number and rng.random() < 0.5:
            source["share"] = rng.choice([0.05, 0.2, 0.3])
        sources[f"s{number}"] = source
    keys = {
        "seq_len": rng.choice([16, 27]),
        "batch_size": rng.randint(1, 5),
        "seed": rng.randrange(100),
        "shuffle": rng.choice([True, True, False, "blocks"]),
        "share_of": rng.choice(["targets", "rows"]),
        "bucket": rng.choice([None, None, 3]),
        "skip_steps": rng.sample(range(14), rng.choice([0, 5])),
    }
    if rng.random() < 0.5:
        keys |= {"epochs": rng.randint(1, 3), "drop_last": "records" in sources["s0"] and rng.random() < 0.5}
        keys["batch_size"] = min(keys["batch_size"], 3)
    else:
        shared = [name for name, source in sources.items() if "share" in source]
        keys["steps"] = rng.randint(1, 70)
        keys["phases"] = [
            {"from_step": step, "batch_size": rng.randint(1, 6), "shares": {n: rng.choice([0, 0.25]) for n in shared}}
            for step in sorted(rng.sample(range(1, 50), rng.randint(0, 2)))
        ]
    return recipe_of(sources, **keys)


def count(batches, recipe):
    """By source, with None for empty rows. A cropped window is one that starts where no window would."""
    found = defaultdict(Counter)
    for batch in batches:
        for name, length, targets in zip(batch.sources, batch.lengths.tolist(), batch["targets"], strict=True):
            found[name].update(rows=1, positions=len(targets), inputs=length, padding=len(targets) - length)
            found[name]["targets"] += int((targets != -100).sum())
        for segment in batch.segments:
            if "crop" in recipe["sources"][segment.source] and segment.start % recipe["seq_len"]:
                found[segment.source].update(cropped_rows=1, cropped_tokens=segment.start)
    return found


def as_counter(counts):
    return Counter(dataclasses.asdict(counts))


@pytest.mark.parametrize("seed", range(80))
@pytest.mark.slow_except(8)
def test_figures_equal_those_counted_from_the_batches(seed, shared_cache, monkeypatch):
    monkeypatch.setattr(plan_tally, "CHUNK", 23)
    recipe = random_recipe(random.Random(seed)) | {"cache_dir": shared_cache}
    plan, loader = make_plan(recipe, periods=seed % 2 * 4), tl.Loader(recipe, tensors="numpy")
    batches = list(loader)
    assert (plan.steps, plan.skipped_steps) == (len(loader), len(loader) - len(batches))
    for period in [plan.run, *plan.phases, *plan.timeline]:
        found = count([batch for batch in batches if period.first_step <= batch.step < period.end_step], recipe)
        assert as_counter(period.served) == sum(found.values(), Counter())
        assert period.empty_rows == found[None]["rows"]
        whole = max(1, sum(found[name][plan.share_of] for name in recipe["sources"]))
        for name, part in period.sources.items():
            assert as_counter(part.served) == found[name]
            assert part.share_reached == found[name][plan.share_of] / whole
    for periods in filter(None, [plan.phases, plan.timeline]):
        assert [period.first_step for period in periods] + [plan.steps] == [0] + [period.end_step for period in periods]

    skipped = count([loader[step] for step in recipe["skip_steps"] if step < len(loader)], recipe)
    assert all(as_counter(source.skip_steps) == skipped[name] for name, source in plan.sources.items())
    if "epochs" in recipe:
        epochs = Counter(loader[step].epoch for step in range(len(loader)))
        assert plan.epoch_steps == [epochs[epoch] for epoch in range(recipe["epochs"])]
        everything = count(tl.Loader(recipe, tensors="numpy", drop_last=False, skip_steps=[]), recipe)
        for name, source in plan.sources.items():
            for figure in ("rows", "targets", "cropped_tokens"):
                parts = source.drop_last, source.skip_steps, plan.run.sources[name].served
                assert sum(getattr(part, figure) for part in parts) == everything[name][figure]


def test_a_huge_run_is_counted_without_a_replay():
    sources = {f"s{number:03}": {"synthetic": 10**11, "share": 0.01} for number in range(100)}
    replayed = []
    plan = make_plan({"sources": sources}, seq_len=4096, batch_size=1024, steps=10**6, progress=replayed.append)
    assert not replayed
    assert plan.run.served.rows == 1024 * 10**6
    assert all(part.share_reached == pytest.approx(0.01) for part in plan.run.sources.values())


def test_passes_that_are_alike_are_counted_once():
    replayed = []
    plan = make_plan(
        recipe_of({"a": {"records": records(0, 30), "layout": "pack"}}), steps=10**9, progress=replayed.append
    )
    assert sum(replayed) < 2 * plan.sources["a"].rows_per_pass


def test_no_token_is_read(monkeypatch):
    recipe = recipe_of({"a": {"records": records(0, 50), "layout": "pack", "holdout": 0.2}}, bucket=2)
    monkeypatch.delattr(DocumentIndex, "tokens_of")
    assert make_plan(recipe).run.served.targets


def test_phases_report_what_they_ask_for_and_the_length_of_an_epoch():
    sources = {"pool": {"synthetic": 16 * 120}, "late": {"synthetic": 16_000, "share": 0}}
    phases = [{"from_step": 10, "shares": {"late": 0.5}}, {"from_step": 99, "batch_size": 1}]
    plan = make_plan(recipe_of(sources, steps=40, phases=phases))
    assert [(p.pool_asked, p.pool_reached, p.sources["late"].share_asked) for p in plan.phases] == [
        (1, 1, 0),
        (0.5, 0.5, 0.5),
    ]
    assert [phase.steps_per_epoch for phase in plan.phases] == [30, 60]
    assert plan.run.sources["late"].share_asked is None
    assert plan.warnings == ["The phase from step 99 never starts: the run has 40 steps."]


def test_heavy_repeats_and_unused_sources_get_a_warning():
    sources = {
        "big": {"synthetic": 10**6},
        "idle": {"synthetic": 99, "share": 0},
        "small": texts("x" * 32) | {"share": 0.5, "bos": False},
    }
    plan = make_plan(recipe_of(sources, steps=10))
    assert plan.run.sources["small"].passes == 10
    assert '"idle" gives no row' in plan.warnings[0]
    assert '"small" is repeated: 10.00 passes' in plan.warnings[1]


def test_what_preparing_and_the_layout_leave_out_is_listed():
    source = texts("abc", "abc", "é" * 20) | {"dedupe": True, "layout": "pack", "overflow": "drop", "bos": True}
    plan = make_plan(recipe_of({"a": source}))
    assert plan.sources["a"].preparing["duplicates"] == 1
    assert plan.sources["a"].cut_per_pass == {"documents_dropped": 1, "tokens_lost": 41}
    assert plan.sources["a"].splits["train"].bytes_per_token == 43 / 45
    assert "are dropped" in plan.warnings[0]


@pytest.mark.parametrize("at_once", [2, 1000])
def test_validation_documents_that_any_source_trains_on_are_found(tmp_path, monkeypatch, at_once):
    monkeypatch.setattr(overlap, "AT_ONCE", at_once)
    monkeypatch.setattr(overlap, "CHUNK", 2)
    path = tmp_path / "held.jsonl"
    path.write_text(
        "".join(json.dumps({"text": text}) + "\n" for text in ["new", "one", "two", "idle", "two", "fresh"])
    )
    sources = {
        "a": texts("one", "two", "three"),
        "b": texts("four", "five", "two", "two"),
        "idle": texts("idle") | {"share": 0},
        "held": {"files": {"validation": str(path)}},
    }
    plan = make_plan(recipe_of({name: source | {"held_out_copies": "keep"} for name, source in sources.items()}))
    [found] = plan.overlaps
    assert (found.source, found.split, found.documents, found.trained_on) == ("held", "validation", 6, 3)
    assert (found.by_source, found.line) == ({"a": 3, "b": 2}, 2)
    assert "3 of 6 validation documents" in plan.warnings[-1]


def test_a_holdout_overlaps_only_with_another_source_that_keeps_its_copies():
    source = {"records": records(0, 60), "holdout": 0.3}
    assert not make_plan(recipe_of({"a": source})).overlaps
    assert not make_plan(recipe_of({"a": source, "b": {"records": records(0, 60)}})).overlaps
    [found] = make_plan(recipe_of({"a": source, "b": {"records": records(0, 60), "held_out_copies": "keep"}})).overlaps
    assert found.by_source == {"b": found.documents}


@pytest.mark.parametrize("steps", ["forever", 1 << 61])
def test_a_run_too_long_to_count_asks_for_steps(steps):
    with pytest.raises(tl.TokenloomError, match="--until N"):
        make_plan(recipe_of({"a": {"synthetic": 99}}, steps=steps))


@pytest.mark.parametrize("kind", ["chat", "pairs", "choices"])
@pytest.mark.parametrize("seed", range(8))
@pytest.mark.slow_except(6)
def test_figures_of_every_kind_equal_those_counted_from_the_batches(kind, seed, recipe_of_kind):
    recipe = recipe_of_kind(kind, seed)
    plan, batches = make_plan(recipe, periods=3), list(tl.Loader(recipe, tensors="numpy"))
    assert plan.share_of == ("targets" if kind == "chat" else "rows")
    for period in [plan.run, *plan.phases, *plan.timeline]:
        found = defaultdict(Counter)
        for batch in batches[period.first_step : period.end_step]:
            for row, name in enumerate(batch.sources):
                found[name]["rows"] += 1
                if kind == "choices":
                    present = int(batch["row_present"][row])
                    found[name].update(positions=1, inputs=present, targets=present)
                for side in {"chat": [""], "pairs": ["chosen_", "rejected_"], "choices": []}[kind]:
                    ids, targets = (
                        batch[f"{side}segment_ids" if kind == "pairs" else "input_ids"],
                        batch[f"{side}targets"],
                    )
                    found[name].update(positions=len(ids[row]), inputs=int((ids[row] != 0).sum()))
                    found[name]["targets"] += int((targets[row] != -100).sum())
        parts = [(part.served, found[name]) for name, part in period.sources.items()]
        for served, counted in [*parts, (period.served, sum(found.values(), Counter()))]:
            assert all(getattr(served, what) == counted[what] for what in ("rows", "positions", "inputs", "targets"))
