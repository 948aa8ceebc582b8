import pickle
from collections import Counter

import pytest
from scored_pages import TOPICS, loader, page, recipe, served, write_pages

import tokenloom as tl
from tokenloom.inspect.find import Finder
from tokenloom.inspect.plan import make_plan
from tokenloom.read import Where

KEEP = {"id": "id", "quality": "meta.score", "topic": "topic", "author": "author"}


@pytest.fixture
def web(tmp_path):
    files = write_pages(tmp_path)
    return lambda top=None, **keys: recipe(top, **({"files": files, "keep": KEEP, "layout": "pack"} | keys))


@pytest.mark.parametrize(
    "select",
    [
        {"quality": {">=": 2, "<": 5}},
        {"quality": [1, "5"], "topic": {"!=": "news"}},
        {"topic": {"not in": ["code"]}, "length": {">": 20}},
        {"topic": {">": "m"}, "author": 3.0},
    ],
)
def test_select_keeps_what_where_would_and_tokenizes_nothing(web, select, encoded):
    tl.prepare(web())
    encoded.clear()
    pages = [one | {"quality": one["meta"]["score"], "length": len(one["text"]) + 1} for one in map(page, range(200))]
    expected = [one["id"] for one in pages if Where(select).keeps(one)]
    store = tl.prepare(web(select=select))["web"]["train"]
    assert (store.column("id"), store.counts["not_selected"]) == (expected, 200 - len(expected))
    assert sorted(served(web(select=select), world_size=2)) == sorted(expected)
    assert not encoded


@pytest.mark.parametrize("other", [2, "b"])
def test_null_has_no_order_and_the_advice_works(other):
    source = {"records": [{"text": f"t{n}", "v": value} for n, value in enumerate([other, None, other])], "keep": "v"}
    with pytest.raises(tl.TokenloomError, match=r'records:2: select: "v" is null.*"!=": null'):
        tl.prepare(recipe(**source, select={"v": {">=": other}}))
    assert len(tl.prepare(recipe(**source, select={"v": {"!=": None, ">=": other}}))["web"]["train"]) == 2


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"select": {"qualty": 1}}, 'select: no column "qualty".*Did you mean "quality"'),
        ({"select": {"quality": {"=>": 1}}}, 'select: "quality" has the unknown comparison'),
        ({"select": {"quality": 9}}, "nothing left to train on.*Loosen it"),
        ({"repeat": 0}, "repeat serves none"),
        ({"repeat": 1e9}, "repeat: should be less than or equal to 1000"),
        ({"repeat": {"by": "topic"}}, r"web.jsonl:1: repeat: \"topic\" is 'maths', which gives no number"),
        ({"group_by": "topic", "share": {"math": 0.1}}, 'no group is "math". Did you mean "maths"'),
        ({"share": {"maths": 0.1}}, "Set group_by"),
        ({"keep": ["length"]}, "another name"),
        ({"holdout": 200}, "would leave none of its 200"),
        ({"holdout": {"by": "author"}}, "needs either a fraction or a count"),
        ({"holdout": 2.5}, "holdout: should be less than 1"),
    ],
)
def test_refusals(web, keys, message):
    with pytest.raises(tl.TokenloomError, match=message):
        loader(web(**keys))


@pytest.mark.parametrize("shuffle", [True, False, "blocks"])
@pytest.mark.parametrize(
    ("repeat", "times"),
    [
        (3, [3] * 5),
        ({"by": "quality"}, [1, 2, 3, 4, 5]),
        ({"by": "quality", "times": {5: 3, ">= 4": 2, 1: 0}}, [0, 1, 1, 2, 3]),
    ],
)
def test_repeat_serves_each_document_so_often_in_each_pass(web, repeat, times, shuffle):
    keys = web({"shuffle": shuffle}, repeat=repeat, select={"author": {"!=": 7}})
    expected = +Counter({f"p{n}": times[n % 5] for n in range(200) if n % 20 != 7})
    assert Counter(served(keys, world_size=2)) == expected
    assert make_plan(keys).sources["web"].preparing["repeats"] == expected.total() - len(expected)


@pytest.mark.parametrize("layout", ["pack", "concat"])
def test_segments_and_find_name_the_stored_document_of_every_copy(web, layout):
    keys = web(repeat={"by": "quality", "times": {5: 3, 2: 0}}, select={"author": {">": 1}}, layout=layout)
    store, seats = tl.prepare(keys)["web"]["train"], set()
    for batch in loader(keys):
        ids = batch["input_ids"][batch["targets"] >= 0].tolist()
        assert ids == [token for s in batch.segments for token in store[s.document][s.start : s.start + s.count]]
        seats |= {(batch.step, segment.row) for segment in batch.segments if segment.line == 5}
    finder = Finder(keys)
    assert {(row.step, row.row) for row in finder.record("web.jsonl", 5).matches[0].rows} == seats
    assert len(seats) > 1
    assert finder.record("web.jsonl", 7).matches[0].left_out.cause == "not_repeated"
    assert finder.record("web.jsonl", 2).matches[0].left_out.why.startswith("Its author is 1, which does not pass")


def test_a_fraction_is_a_draw_that_follows_the_seed_and_not_the_shards(web):
    def twice(**top):
        return {name for name, count in Counter(served(web(top, repeat=1.5))).items() if count == 2}

    assert twice() == twice(shard_bytes=1 << 20) != twice(seed=1)
    assert 75 < len(twice()) < 125


def test_repeat_leaves_validation_alone_and_is_part_of_the_past(web):
    held_out = served(web(repeat=2, holdout=0.2), split="validation")
    assert len(held_out) == len(set(held_out)) > 0
    first = loader(web(repeat=2))
    first.seek(3)
    loader(web({"shard_bytes": 1 << 20}, repeat=2)).load_state_dict(first.state_dict())
    with pytest.raises(tl.TokenloomError, match="data of"):
        loader(web(repeat=3)).load_state_dict(first.state_dict())
    with pytest.warns(tl.TokenloomWarning, match='repeat lists "6"'):
        loader(web(repeat={"by": "quality", "times": {6: 2}}))


@pytest.mark.filterwarnings("ignore:.*is repeated")
def test_groups_are_sources_with_shares_and_phases(web, run, tmp_path):
    top = {"steps": 200, "phases": [{"from_step": 100, "shares": {"web/maths": 0.5}}]}
    keys = web(top, group_by="topic", share={"maths": 0.1}, holdout=0.1)
    assert {name: set(one["train"].column("topic")) for name, one in tl.prepare(keys).items()} == {
        f"web/{topic}": {topic} for topic in TOPICS
    }
    shares = [phase.sources["web/maths"].share_reached for phase in make_plan(keys).phases]
    assert shares == pytest.approx([0.1, 0.5], abs=0.005)
    batch = pickle.loads(pickle.dumps(loader(keys)))[150]
    assert [segment.source for segment in batch.segments] == [f"web/{topic}" for topic in batch.columns["topic"]]
    assert [match.source for match in Finder(keys).record("web.jsonl", 2).matches] == ["web/news"]
    assert run("report", keys, "-o", "report.html").status == 0
    assert "Removed by" not in (tmp_path / "report.html").read_text()
    with pytest.raises(tl.TokenloomError, match='no source is named "web/math"'):
        loader(keys, phases=[{"from_step": 1, "shares": {"web/math": 0.5}}])


@pytest.mark.filterwarnings("ignore:.*is repeated")
def test_one_share_is_divided_among_the_groups(web):
    keys = web({"steps": 300}, group_by="quality", share=0.4)
    keys["sources"]["other"] = {"synthetic": 100_000}
    reached = {name: part.share_reached for name, part in make_plan(keys).run.sources.items()}
    assert reached == pytest.approx({"other": 0.6} | {f"web/{n}": 0.08 for n in range(1, 6)}, abs=0.005)


def test_a_new_select_is_an_edited_past_that_is_not_blamed_on_held_out_copies(web):
    first = loader(web())
    first.seek(3)
    with pytest.raises(tl.TokenloomError, match="data of") as caught:
        loader(web(select={"quality": 5})).load_state_dict(first.state_dict())
    assert "held-out" not in str(caught.value)


def test_choices_are_selected_repeated_and_frozen_with_their_columns(run):
    records = [{"question": f"{n}?", "choices": ["a", f"b{n}"], "answer": 1, "level": n % 3} for n in range(30)]
    keys = recipe(records=records, keep="level", select={"level": {">": 0}})
    assert run("prepare", keys, "--out", "frozen").status == 0
    frozen = recipe(store="frozen", repeat={"by": "level"})
    assert Counter(served(frozen, "level", world_size=2)) == {1: 10, 2: 20}
    assert "level: " in run("show", frozen).out


def test_an_export_says_that_it_loses_the_columns(web, run):
    assert "cannot keep its columns" in run("export", web(), "--to", "megatron", "-o", "out").err


def test_too_many_groups_are_refused():
    records = [{"text": f"t{n}", "v": n} for n in range(257)]
    with pytest.raises(tl.TokenloomError, match="over 256 values"):
        tl.prepare(recipe(records=records, keep="v", group_by="v"))


def test_holdout_takes_a_count_or_whole_authors(web, encoded, run, tmp_path):
    def splits(holdout, name, **top):
        return [list(store.column(name)) for store in tl.prepare(web(top, holdout=holdout))["web"].values()]

    assert splits(50, "id") == splits({"count": 50}, "id", shard_bytes=1 << 20)
    assert list(map(len, splits(50, "id"))) == [150, 50]
    train, held_out = splits({"fraction": 0.3, "by": "author"}, "author")
    assert held_out and not set(train) & set(held_out)
    encoded.clear()
    assert [len(splits({"count": count, "by": "author"}, "author")[1]) for count in (35, 1)] == [30, 10]
    assert not encoded
    found = run("prepare", "web.jsonl", "--tokenizer", "bytes", "--holdout", "20", "--json").json
    assert next(iter(found["sources"].values()))["splits"]["validation"]["documents"] == 20


def test_the_advice_on_a_null_weight_keeps_the_other_weights():
    keys = {"records": [{"text": "a", "w": 3}, {"text": "b", "w": None}], "keep": ["w"], "repeat": {"by": "w"}}
    with pytest.raises(tl.TokenloomError, match=r'select: \{w: \{"!=": null\}\}'):
        loader(recipe(**keys))
    assert served(recipe(**keys, select={"w": {"!=": None}}, layout="windows"), "w") == [3, 3, 3]


def test_a_split_that_select_empties_is_named():
    records = [{"text": "long enough"}, {"text": "no", "split": "validation"}]
    keys = recipe(records=records, select={"length": {">": 5}})
    with (
        pytest.warns(match="select leaves none of its 1 validation"),
        pytest.raises(tl.TokenloomError, match="select leaves none of its documents"),
    ):
        loader(keys, split="validation")


def test_what_a_grouped_source_leaves_out_is_counted_under_its_own_name(web, run):
    keys = web(select={"quality": {">=": 2}}, group_by="topic")
    assert run("plan", keys).out.split("Cut or left out")[1].count("when preparing") == 1
    assert "web, when preparing: 200 records, 40 not selected" in run("plan", keys).out


def test_copies_of_one_text_are_named_as_the_cause_of_an_empty_split():
    with pytest.raises(tl.TokenloomError, match="all are copies of one text"):
        tl.prepare(recipe(records=["a line\n" * 99] * 2, dedupe=True, holdout=0.1))
