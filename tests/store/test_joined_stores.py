import json
import pickle
import shutil

import numpy as np
import pytest
from corpora import jsonl
from scored_pages import loader, page, recipe, served

import tokenloom as tl
from tokenloom.inspect.find import Finder
from tokenloom.store.shard import Shard

pytestmark = pytest.mark.filterwarnings("ignore::tokenloom.TokenloomWarning")
KEEP = {"id": "id", "quality": "meta.score", "topic": "topic"}


@pytest.fixture
def freeze(run, tmp_path):
    """Writes records to NAME.jsonl, and from that the store NAME."""

    def freeze(name, records, top=None, out=None, **keys):
        jsonl(tmp_path / f"{name}.jsonl", list(records))
        outcome = run("prepare", recipe(top, files=f"{name}.jsonl", **keys), "--out", out or name)
        assert outcome.status == 0, outcome.err
        return out or name

    return freeze


@pytest.fixture
def two(freeze):
    ranges = {"a": range(120), "b": range(120, 200)}
    return [freeze(name, map(page, numbers), keep=KEEP, holdout=0.2) for name, numbers in ranges.items()]


def joined(stores, top=None, **keys):
    return recipe({"tokenizer": None} | (top or {}), store=stores, **keys)


def everything(keys, **arguments):
    return [
        (
            {key: value.tolist() for key, value in batch.items() if isinstance(value, np.ndarray)},
            batch.segments,
            {name: repr(list(values)) for name, values in batch.columns.items()},
            batch.num_bytes,
        )
        for batch in loader(keys, **arguments)
    ]


@pytest.mark.parametrize(
    "keys",
    [{}, {"layout": "pack", "select": {"quality": {">": 2}}, "repeat": 1.5}, {"layout": "pack", "group_by": "topic"}],
)
def test_joined_stores_equal_one_store_of_their_files_and_so_does_their_copy(two, run, keys):
    together = recipe(files=["a.jsonl", "b.jsonl"], keep=KEEP, holdout=0.2, **keys)
    assert run("prepare", joined(two), "--out", "both").status == 0
    assert run("verify", "both").status == 0
    for split in ("train", "validation"):
        expected = everything(together, split=split)
        assert everything(joined(two, **keys), split=split) == expected
        assert everything(joined("both", **keys), split=split) == expected
    assert loader(joined(two, **keys)).state_dict() == loader(together).state_dict()
    ours, theirs = (next(iter(tl.prepare(one).values()))["train"] for one in (joined(two, **keys), together))
    assert (ours.fingerprint, ours.counts) == (theirs.fingerprint, theirs.counts)


def test_a_list_of_one_is_that_store(two):
    assert loader(joined(["a"])).fingerprint == loader(joined("a")).fingerprint


def test_masks_and_splits_that_only_one_has_are_carried_over(freeze, run):
    chats = [{"prompt": f"q{n}", "completion": f"a{n}" * (n % 5 + 1)} for n in range(60)]
    stores = [freeze("a", chats[:30]), freeze("b", chats[30:], holdout=0.3)]
    assert run("prepare", joined(stores), "--out", "both").status == 0

    def samples(keys, split):
        batches = loader(keys | {"shuffle": False, "batch_size": 1}, split=split)
        return [batch["targets"].tolist() for batch in batches]

    for split, parts in (("train", stores), ("validation", ["b"])):
        expected = [row for part in parts for row in samples(joined(part, layout="windows"), split)]
        assert samples(joined(stores, layout="windows"), split) == expected
        assert samples(joined("both", layout="windows"), split) == expected


def test_what_one_store_holds_out_is_not_trained_from_another(freeze, run):
    stores = [freeze("a", map(page, range(100)), keep="id", holdout=0.3), freeze("b", map(page, range(50)), keep="id")]
    splits = tl.prepare(joined(stores))["web"]
    held_out = set(splits["validation"].column("id"))
    assert not held_out & set(splits["train"].column("id"))
    assert splits["train"].counts["held_out_copies"] == len(held_out & {f"p{n}" for n in range(50)}) > 0
    assert run("prepare", joined(stores), "--out", "both").status == 0
    assert tl.prepare(joined("both"))["web"]["train"].column("id") == splits["train"].column("id")


def test_columns_get_a_common_type_and_nulls_where_a_store_lacks_them(freeze, run):
    first = [{"text": "ab", "n": 1, "id": 7, "score": 0.5, "each": [1, 2, 3]}]
    keep = {"n": "n", "id": "id", "score": "score", "each": {"field": "each", "per": "token"}}
    stores = [freeze("a", first, keep=keep), freeze("b", [{"text": "cde", "n": 2.5}], keep="n"), freeze("c", ["fg"])]
    assert run("prepare", joined(stores), "--out", "all").status == 0
    for store in (stores, "all"):
        train = tl.prepare(joined(store))["web"]["train"]
        np.testing.assert_equal(train.column("n"), [1, 2.5, np.nan])
        np.testing.assert_equal(train.column("score"), [0.5, np.nan, np.nan])
        assert train.column("id") == [7, None, None]
        assert [own.tolist() for own in train.column("each")] == [[1, 2, 3], [0] * 4, [0] * 3]
        assert loader(joined(store, layout="pack"))[0].columns["each"].sum() == 5
        assert served(joined(store, layout="pack", select={"n": {"!=": None, ">": 2}}), "n") == [2.5]
        assert set(tl.prepare(joined(store, group_by="id"))) == {"web/7", "web/null"}


def test_bytes_are_right_where_only_one_store_parsed_control_strings(freeze, run):
    stores = [freeze("a", ["abc", "de"]), freeze("b", ["x<|bos|>y"], special_tokens="parse")]
    for order in (stores, stores[::-1]):
        assert run("prepare", joined(order), "--out", "".join(order)).status == 0
        for store in (order, "".join(order)):
            assert sum(batch.num_bytes for batch in loader(joined(store))) == 7


def of_ids(run, name, ids):
    np.array(ids, "<u4").tofile(f"{name}.bin")
    keys = {"sources": {"web": {"tokens": {"files": f"{name}.bin", "dtype": "uint32"}}}}
    assert run("prepare", keys, "--out", name).status == 0
    return name.rpartition("/")[2]


@pytest.mark.parametrize("remote", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_stores_of_other_widths_are_joined_also_from_a_bucket(run, request, remote):
    ids = [np.arange(300_000) % 200, np.arange(70_000, 170_000), np.arange(200_000) % 60_000]
    stores = [of_ids(run, f"s{number}", own) for number, own in enumerate(ids)]
    for number in (0, 2) if remote else ():
        url = f"{request.getfixturevalue('s3')}/{number}"
        assert run("prepare", stores[number], "--out", url).status == 0
        stores[number] = url
    assert run("prepare", joined(stores), "--out", "all").status == 0
    assert run("export", joined(stores), "--to", "bin", "-o", "flat").status == 0
    assert run("verify", joined(stores)).status == 0
    assert np.array_equal(np.fromfile("flat/train.bin", "<u4"), np.concatenate(ids))
    for store in (stores, "all"):
        batches = loader(joined(store, {"seq_len": 1000, "batch_size": 60, "shuffle": False}))
        assert batches.vocab_size == 170_000
        targets = np.concatenate([batch["targets"].ravel() for batch in batches])
        assert np.array_equal(targets, np.roll(np.concatenate(ids), -1))


def test_an_objective_reads_local_and_remote_stores(two, run, s3):
    assert run("prepare", "b", "--out", s3).status == 0
    keys = {"objective": {"name": "fim", "tokens": [250, 251, 252]}}
    ours, theirs = (loader(joined(stores, **keys))[0]["input_ids"] for stores in (["a", s3], two))
    assert np.array_equal(ours, theirs)


def test_one_token_is_read_from_any_store(run, s3):
    stores = [of_ids(run, "narrow", np.arange(300_000) % 200), of_ids(run, "wide", range(70_000, 170_000))]
    assert run("prepare", "narrow", "--out", s3).status == 0
    index = loader(joined([s3, stores[1]])).cursor.run.sources[0].index
    assert [index.token_at(0, 299_999), index.token_at(1, 99_999)] == [199, 169_999]


def test_local_and_remote_stores_serve_their_columns_together(two, run, s3):
    assert run("prepare", "b", "--out", s3).status == 0
    keys = {"layout": "pack", "select": {"quality": {">": 1}}}
    assert everything(joined(["a", s3], **keys)) == everything(joined(two, **keys))


def test_choices_are_joined_unless_their_states_differ(freeze):
    rows = [{"text": f"card {n}", "label": f"kind {n // 4}"} for n in range(12)]
    stores = [freeze("a", rows[:6], kind="choices"), freeze("b", rows[6:], kind="choices")]
    ours = loader(joined(stores))
    theirs = loader(recipe(files=["a.jsonl", "b.jsonl"], kind="choices"))
    np.testing.assert_equal([dict(batch) for batch in ours], [dict(batch) for batch in theirs])
    numbers = freeze("c", [{"state": [1.0, 2.0], "choices": ["x", "y"], "answer": 0}], kind="choices")
    with pytest.raises(tl.TokenloomError, match="differ in what they hold of each record"):
        tl.prepare(joined(["a", numbers]))


def test_what_cannot_be_one_source_is_refused(two, freeze, run, tmp_path):
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, unk_token="a"))
    words.save("words.json")
    shutil.copytree("a", "copy")
    for stores, message in [
        (["a", "b", "./a"], "a is listed twice"),
        (["a", "copy"], "listed twice, since .*copy has the same documents"),
        (["a", freeze("chat", [{"prompt": "q", "completion": "a"}])], "a is text and .*chat is chat"),
        (["a", freeze("other", ["b"], {"tokenizer": "words.json"})], 'Source "web": The tokenizer of .*other'),
        (["a", of_ids(run, "ids", [1, 2, 3])], "ids has no tokenizer"),
        (["a", "nowhere"], "nowhere is not a store"),
        ([], "store: the list is empty"),
    ]:
        with pytest.raises(tl.TokenloomError, match=message):
            tl.prepare(joined(stores))


def test_a_warm_start_reads_no_array_and_no_token_is_copied(two, monkeypatch, cache):
    shutil.rmtree(cache)
    keys = joined(two, select={"quality": {">": 2}})
    tl.prepare(keys)
    assert not list(cache.rglob("tokens.npy"))
    monkeypatch.setattr(Shard, "array", None)
    assert len(tl.prepare(keys)["web"]["train"])


def test_loaders_and_stores_can_be_pickled(two):
    for keys in (joined(two), joined(two, select={"topic": "news"})):
        one = loader(keys)
        assert np.array_equal(pickle.loads(pickle.dumps(one))[1]["input_ids"], one[1]["input_ids"])
        store = tl.prepare(keys)["web"]["train"]
        again = pickle.loads(pickle.dumps(store))
        assert (again.column("id"), again.origin(-1)) == (store.column("id"), store.origin(-1))


def test_commands_see_every_store(two, run, tmp_path):
    keys = joined(two)
    assert [(match.file, match.line) for match in Finder(keys).text("page 150 ").matches] == [("b.jsonl", 31)]
    assert Finder(keys).record("b.jsonl", 31).matches[0].document is not None
    assert "b.jsonl" in run("show", keys | {"batch_size": 32}).out
    assert run("plan", keys).status == run("report", keys).status == run("prepare", keys, "--check").status == 0
    assert run("prepare", keys, "--json").json["sources"]["web"]["store"] == [str(tmp_path / name) for name in two]
    assert run("verify", keys).status == 0
    damaged = next(tmp_path.glob("b/shards/*/tokens.npy"))
    damaged.write_bytes(damaged.read_bytes()[:-1] + b"\0")
    outcome = run("verify", keys, "--json")
    assert outcome.status == 1
    assert str(damaged.parent) in json.dumps(outcome.json["sources"]["web"]["faults"])
