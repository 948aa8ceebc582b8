import itertools
import json
import random
from collections import Counter
from pathlib import Path

import pytest
from objective_cases import counting_texts, save_tokenizer

import tokenloom as tl
from tokenloom.inspect import blanked, plan_ledger, plan_values
from tokenloom.inspect.plan import make_plan
from tokenloom.store.files import StoreFiles

pytestmark = pytest.mark.filterwarnings("ignore::tokenloom.errors.TokenloomWarning")

# A document is written in the letter of its licence, and every token of it says so.
LETTERS = {"a": "a", "b": "b", "c": "c", None: "z"}
BY_TOKEN = {ord(letter): licence for licence, letter in LETTERS.items()}
BOS = 255


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def record(kind, rng, number):
    licence = rng.choice(list(LETTERS))

    def text(longest):
        return LETTERS[licence] * rng.randint(2, longest)

    kept = {"licence": licence, "quality": number % 3, "half": "xy"[number % 2]}
    if number < 3:  # so that overflow: drop keeps some
        return kept | _fields(kind, rng, lambda longest: LETTERS[licence] * 3)
    return kept | _fields(kind, rng, text)


def _fields(kind, rng, text):
    if kind == "ids":
        ids = list(text(30).encode())
        return {"input_ids": ids, "labels": [-100 if rng.random() < 0.4 else one for one in ids[:-1]] + ids[-1:]}
    if kind == "pairs":
        return {"prompt": text(9), "chosen": text(12), "rejected": text(12) + "!"}
    if kind == "choices":
        return {"question": text(9), "choices": ["yes", "no"], "answer": 0}
    if kind == "chat":
        return {"messages": [{"role": "user", "content": text(5)}, {"role": "assistant", "content": text(20)}]}
    return {"text": text(40)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ledger")
    for kind in ("text", "ids", "chat", "pairs", "choices"):
        for number in range(3):
            rng = random.Random(number)
            write(folder / f"{kind}{number}.jsonl", (record(kind, rng, n) for n in range(14 + 9 * number)))
    return folder


def source_of(folder, kind, number=0, **keys):
    keep = {name: name for name in ("licence", "quality", "half")}
    return {"files": str(folder / f"{kind}{number}.jsonl"), "kind": kind, "keep": keep} | keys


def recipe_of(folder, sources, **keys):
    common = {"tokenizer": "bytes", "seq_len": 16, "batch_size": 4, "shard_bytes": 600}
    return common | {"cache_dir": str(folder / "cache"), "sources": sources} | keys


def random_source(folder, rng, number, family, align):
    source = source_of(folder, rng.choice(["text", "text", "ids", "chat"]) if family == "any" else family, number)
    if family == "any":
        layouts = ["concat", "concat", "pack", "windows"] + ["random"] * (source["kind"] == "text")
        source["layout"] = layout = rng.choice(layouts)
        if source["kind"] == "text":
            source["bos"] = layout == "random"
        if layout in ("pack", "windows"):
            source["overflow"] = rng.choice(["split", "truncate", "drop"] if source["kind"] != "chat" else ["split"])
        else:
            source["isolate"] = rng.random() < 0.4 and (layout == "concat" or align == 1)
        if layout == "windows" and rng.random() < 0.5:
            source["crop"] = {"probability": 0.5, "min_remaining": 2}
    keeps_order = source.get("layout") == "random" and not source["isolate"]  # see `count_batch`
    if rng.random() < 0.3 and not keeps_order:
        source["repeat"] = rng.choice([2, 1.5, {"by": "quality", "times": {0: 0, 1: 3}}])
    if rng.random() < 0.25 and not keeps_order and source.get("overflow") != "drop":
        source["group_by"] = rng.choice(["half", "licence"])
    if number and rng.random() < 0.5:
        source["share"] = rng.choice([0.1, 0.3])
    return source


def random_recipe(folder, seed):
    rng = random.Random(seed)
    family = rng.choice(["any"] * 8 + ["pairs", "choices"])
    align = rng.choice([1, 1, 4]) if family == "any" else 1
    sources = {f"s{n}": random_source(folder, rng, n, family, align) for n in range(rng.randint(1, 3))}
    keys = {
        "seed": seed,
        "align": align,
        "batch_size": rng.randint(1, 6),
        "shuffle": rng.choice([True, "documents", "documents", False, "blocks", "lanes"]),
        "skip_steps": rng.sample(range(14), rng.choice([0, 5])),
    }
    if family == "pairs":
        keys["seq_len"] = 128
    if family != "choices" and rng.random() < 0.25:
        keys["bucket"] = 3
    phases = []
    for step in sorted(rng.sample(range(20), rng.choice([0, 1, 2]))) if family != "choices" else ():
        named = [{"file": rng.choice(list(sources.values()))["files"], "line": rng.randint(1, 14)} for _ in range(4)]
        phases.append({"from_step": step, "exclude": named})
    if rng.random() < 0.3:
        return recipe_of(folder, sources, **keys, epochs=rng.randint(1, 2), phases=phases)
    phases.append({"from_step": rng.randint(20, 24), "batch_size": rng.randint(1, 9), "ramp": rng.choice([1, 6])})
    if shared := [name for name, source in sources.items() if "share" in source]:
        phases[-1]["shares"] = {shared[0]: 0.4}
    if family == "any" and rng.random() < 0.6:
        keys["seq_len"], later = rng.sample([8, 16, 32], 2)
        pooled = {source["layout"] == "concat" for source in sources.values() if "share" not in source}
        phases.append({"from_step": rng.randint(25, 29), "seq_len": later, "restart": len(pooled) > 1})
    return recipe_of(folder, sources, **keys, steps=rng.randint(30, 70), phases=phases)


def licences_of(recipe):
    files = {source["files"] for source in recipe["sources"].values()}
    lines = {file: Path(file).read_text().splitlines() for file in files}
    return {file: [json.loads(line)["licence"] for line in own] for file, own in lines.items()}


def count_batch(batch, licences, recipe):
    """The targets of a batch, by source and licence."""
    found = Counter()
    if "targets" not in batch or batch["targets"].ndim == 1:  # a row of pairs or choices comes from one record
        sides = [batch[key] for key in ("chosen_targets", "rejected_targets") if key in batch]
        for segment in {segment.row: segment for segment in batch.segments}.values():
            targets = sum(int((side[segment.row] != -100).sum()) for side in sides) if sides else 1
            found[segment.source, licences[segment.file][segment.line - 1]] += targets
        return found
    filled = Counter()
    for segment in batch.segments:
        start = filled[segment.row]
        size = segment.count + segment.added
        filled[segment.row] += size + segment.padding
        source = recipe["sources"][segment.source.split("/")[0]]
        own = licences[segment.file]
        for target in batch["targets"][segment.row, start : start + size].tolist():
            if target == -100:
                continue
            if source["kind"] != "text" or "objective" in source:
                licence = own[segment.line - 1]
            else:  # BOS has no letter, and only sources in stored order have one
                licence = own[segment.line % len(own)] if target == BOS else BY_TOKEN[target]
            found[segment.source, licence] += 1
    return found


def as_counter(ledger):
    assert all(line.targets == sum(line.sources.values()) for line in ledger.values)
    return Counter({(name, line.value): count for line in ledger.values for name, count in line.sources.items()})


def check(recipe, rng, **arguments):
    """Compares the ledger with the batches, for the whole run and for its first steps."""
    licences = licences_of(recipe)
    loader = tl.Loader(recipe, tensors="numpy", **arguments)
    by_step = {batch.step: count_batch(batch, licences, recipe) for batch in loader}
    for until in (None, rng.randint(1, len(loader))):
        plan = make_plan(recipe, until=until, by="licence")
        expected = sum((found for step, found in by_step.items() if step < plan.steps), Counter())
        assert as_counter(plan.ledger) == expected
        assert plan.run.served.targets == expected.total()
        assert (plan.steps, plan.run_steps) == (until or len(loader), len(loader))


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.slow_except(6)
def test_the_ledger_equals_a_count_over_the_batches(folder, seed, monkeypatch):
    for module in (plan_ledger, blanked):
        monkeypatch.setattr(module, "CHUNK", 23)
    monkeypatch.setattr(blanked, "TRACE_COST", [0, 10**9][seed % 2])
    check(random_recipe(folder, seed), random.Random(seed))


@pytest.mark.parametrize("seed", range(6))
def test_the_targets_of_an_objective_belong_to_their_piece(folder, seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(blanked, "TRACE_COST", [0, 10**9][seed % 3 == 0])
    texts = counting_texts([rng.randint(2, 40) for _ in range(20)])
    files = write(folder / f"words{seed}.jsonl", ({"text": text, "licence": rng.choice("abc")} for text in texts))
    source = {"files": files, "kind": "text", "keep": {"licence": "licence"}, "objective": ["fim", "mlm"][seed % 2]}
    phases = [{"from_step": 9, "exclude": [{"file": files, "line": line} for line in (2, 7, 8)]}]
    tokenizer = save_tokenizer(folder / "tokenizer.json")
    sources = {"s": source | {"layout": rng.choice(["pack", "windows"])}}
    check(recipe_of(folder, sources, tokenizer=tokenizer, steps=30, phases=phases), rng, format="shifted")


def test_the_ledger_reads_no_token(folder, monkeypatch):
    excluded = [{"file": str(folder / "text0.jsonl"), "line": 3}]
    sources = {"a": source_of(folder, "text", dedupe=True), "b": source_of(folder, "chat", 1, select={"quality": 1})}
    recipe = recipe_of(folder, sources, seq_len=128, steps=9, phases=[{"from_step": 2, "exclude": excluded}])
    before = make_plan(recipe, by="licence")
    opened = []
    array = StoreFiles.array
    monkeypatch.setattr(StoreFiles, "check_sizes", lambda files: None)  # it maps the tokens for their size alone
    monkeypatch.setattr(StoreFiles, "array", lambda *given: opened.append(given[2]) or array(*given))
    assert make_plan(recipe, by="licence") == before
    assert set(opened) == {"offsets", "mask"}


@pytest.mark.parametrize("keys", [{}, {"layout": "pack"}, {"layout": "windows", "overflow": "truncate"}])
def test_whole_passes_are_not_visited(folder, keys):
    visited = []
    recipe = recipe_of(folder, {"s": source_of(folder, "text", **keys)})
    once = make_plan(recipe, by="licence")
    rows = once.sources["s"].rows_per_pass
    many = make_plan(recipe, steps="forever", until=rows * 10**9, by="licence", progress=visited.append)
    assert as_counter(many.ledger) == {key: 4 * 10**9 * count for key, count in as_counter(once.ledger).items()}
    assert sum(visited) <= 2 * rows
    assert many.run_steps is None


def test_a_few_blanked_documents_are_traced_and_not_searched_for(tmp_path):
    files = write(tmp_path / "a.jsonl", ({"text": f"{number:04}" * 10} for number in range(2000)))
    phases = [{"from_step": 0, "exclude": [{"file": files, "line": 77}]}]
    sources = {"a": {"files": files, "share": 0.5}, "b": {"synthetic": 10**9}}
    visited = []
    recipe = {"tokenizer": "bytes", "seq_len": 8, "batch_size": 100, "steps": 1025, "sources": sources}
    plan = make_plan(recipe, phases=phases, share_of="rows", progress=visited.append)
    assert plan.run.sources["a"].passes == 5
    assert (plan.sources["a"].blanked_inputs, plan.sources["a"].blanked_targets) == (5 * 41, 5 * 42)
    assert sum(visited) < 50


def test_until_moves_no_phase_and_steps_does(folder):
    sources = {"a": source_of(folder, "text"), "b": source_of(folder, "text", 1, share=0)}
    recipe = recipe_of(folder, sources, steps=100, phases=[{"from": "50%", "shares": {"b": 0.5}}])
    assert [phase.first_step for phase in make_plan(recipe, until=60).phases] == [0, 50]
    assert [phase.first_step for phase in make_plan(recipe, steps=60).phases] == [0, 30]
    assert not make_plan(recipe, until=3).warnings
    for until, message in ((0, "at least 1"), (101, "has 100 steps")):
        with pytest.raises(tl.TokenloomError, match=message):
            make_plan(recipe, until=until)


def test_drop_last_counts_only_the_epochs_that_have_ended(folder):
    recipe = recipe_of(folder, {"s": source_of(folder, "text")}, batch_size=7, epochs=2, drop_last=True)
    whole = make_plan(recipe)
    steps = whole.epoch_steps[0]
    dropped = [make_plan(recipe, until=until).sources["s"].drop_last.rows for until in (steps - 1, steps, 2 * steps)]
    assert dropped == [0, dropped[1], 2 * dropped[1]]
    assert whole.sources["s"].drop_last.rows == dropped[2] > 0


@pytest.fixture
def odd(tmp_path):
    values = [["MIT", "BSD"], "null", None, 2.0, True, "\x1b[2J", *(f"v{number}" for number in range(40))]
    records = [{"text": "x" * 4, "licence": value, "vector": [1, 2], "score": 0.5} for value in values]
    files = write(tmp_path / "odd.jsonl", [*records, {"text": "x" * 4, "licence": None, "vector": [1, 2], "score": 1}])
    keep = {name: name for name in ("licence", "vector", "score")}
    sources = {"a": {"files": files, "keep": keep}, "b": {"files": files}, "c": {"synthetic": 16}}
    (tmp_path / "odd.yaml").write_text(
        json.dumps({"tokenizer": "bytes", "seq_len": 8, "batch_size": 4, "sources": sources})
    )
    return tmp_path / "odd.yaml"


def test_odd_values_and_sources_without_the_column_are_all_counted(odd):
    ledger = make_plan(odd, by="licence").ledger
    found = {line.value: line.targets for line in ledger.values}
    assert dict(itertools.islice(found.items(), 4)) == {None: 10, "\x1b[2J": 5, "2": 5, '["MIT", "BSD"]': 5}
    assert found["null"] == found["true"] == 5
    assert ledger.without_column == {"b": 235, "c": 16}
    assert [(line.value, line.targets) for line in make_plan(odd, by="score").ledger.values] == [("0.5", 230), ("1", 5)]


@pytest.mark.parametrize(
    ("column", "message"),
    [("license", 'no source keeps a column "license".*licence'), ("vector", "an array"), ("licence", "over 9 values")],
)
def test_a_column_that_gives_no_ledger_is_refused(odd, column, message, monkeypatch):
    monkeypatch.setattr(plan_values, "MOST_VALUES", 9)
    with pytest.raises(tl.TokenloomError, match=message):
        make_plan(odd, by=column)


def test_the_command_prints_a_ledger_that_adds_up(odd, run):
    out = run("plan", str(odd), "--until", "9", "--by", "licence").out
    assert out.startswith("The first 9 steps of ")
    assert "\x1b" not in out
    assert all(label in out for label in ("(15 other values)", "(null)", "(no such column)"))
    table = out[out.index("Targets before step 9") :].splitlines()[2:-1]
    *lines, total = (int(line.split()[-2]) for line in table if not line.startswith("   "))
    plan = json.loads(run("plan", str(odd), "--until", "9", "--by", "licence", "--json").out)
    assert sum(lines) == total == plan["run"]["served"]["targets"]
    assert len(plan["ledger"]["values"]) == 46
