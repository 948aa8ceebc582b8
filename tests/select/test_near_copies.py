"""dedupe: near and dedupe_against."""

import json
import pickle
import random
import re
import string
from pathlib import Path

import near_reference as reference
import numpy as np
import pytest
from corpora import jsonl, recipe, splits, texts, train

import tokenloom as tl
from tokenloom.recipe import load_recipe
from tokenloom.select.copies import buckets, minhash, read_cache, search, spill, verify
from tokenloom.select.opened import scope_of
from tokenloom.sources.stores import SourceStores
from tokenloom.words import words_of_texts

pytestmark = pytest.mark.filterwarnings("ignore:.*near-copies of held-out ones")

WORDS = ["".join(random.Random(n).choices(string.ascii_lowercase, k=6)) for n in range(5000)]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def page(seed, words=100):
    return " ".join(random.Random(seed).choices(WORDS, k=words))


def edited(text, seed, changes=1):
    rng = random.Random(f"edit {seed}")
    words = text.split()
    for _ in range(changes):
        words[rng.randrange(len(words))] = rng.choice(WORDS)
    return " ".join(words)


def corpus(seed, count=150):
    """Pages, edits of edits, pages with a shared header, and some that are too short for a shingle."""
    rng = random.Random(seed)
    found = [page(seed)]
    while len(found) < count:
        number = rng.random()
        fresh = page(number, rng.choice([5, 7, 30, 80]))
        header = f"{page('header', 60)} {page(number, rng.randrange(2, 14))}"
        edit = edited(rng.choice(found), number, rng.randrange(3))
        found.append(
            rng.choice([fresh, header, header, edit, edit, rng.choice(["?!", "...", "Yes", "yes", "a b c d"])])
        )
    return found


def kept_of(pages):
    gone = reference.matches(pages, 0.8)
    return [text for at, text in enumerate(pages) if at not in gone]


def records(pages):
    return [{"text": text} for text in pages]


def pairs(store):
    """{place of a document that went: place of the one that it matched}."""
    return {line - 1: int(re.search(r":(\d+), which", why)[1]) - 1 for _, line, why in store.left_out()}


def sources(**named):
    return {"tokenizer": "bytes", "seq_len": 64, "batch_size": 2, "sources": named}


def test_the_kernels_give_the_specified_signatures_and_shingles():
    pages = ["", "a b c d", "a b c d e", "la " * 900, "a b c " * 50, *(page(n, n) for n in (6, 40, 300, 2000))]
    words = words_of_texts(pages)
    assert minhash.signatures(words.hashes, words.edges).tolist() == list(map(reference.signature, pages))
    shingles, edges = minhash.shingle_sets(words.hashes, words.edges)
    found = [sorted(own.tolist()) for own in np.split(shingles, edges[1:-1])]
    assert found == [sorted(reference.shingles(text)) for text in pages]


@pytest.mark.parametrize("threshold", [0.3, 0.5, 0.8, 0.9, 1])
def test_it_equals_the_reference(threshold):
    pages = corpus(threshold)
    store = train(records=records(pages), dedupe={"threshold": threshold})
    expected = reference.matches(pages, threshold)
    assert pairs(store) == expected
    assert texts(store) == [text for at, text in enumerate(pages) if at not in expected]
    assert store.counts["near_copies"] == len(expected) > 10
    for gone, kept in expected.items():
        assert kept < gone and kept not in expected
        assert reference.similarity(pages[gone], pages[kept]) >= threshold - 1e-9


def test_shards_workers_and_spilling_change_nothing(tmp_path, monkeypatch):
    pages = corpus(0.8)
    jsonl(tmp_path / "a.jsonl", pages)
    monkeypatch.setenv("TOKENLOOM_WORKERS", "3")
    for module, name, value in [
        (buckets, "PARTITION", 60),
        (buckets, "_CHUNK", 7),
        (spill, "IN_MEMORY", 512),
        (search, "_TO_SIGN", 2000),
        (search, "_TO_SHINGLE", 2000),
        (search, "_BLOCK", 9),
        (verify, "_BETWEEN_RELEASES", 2),
        (verify, "_RECENT", 100),
        (read_cache, "BLOCKS", 8),
    ]:
        monkeypatch.setattr(module, name, value)
    assert pairs(train(files="a.jsonl", dedupe="near", shard_bytes=8000)) == reference.matches(pages, 0.8)


def test_links_survive_a_table_that_grows(tmp_path, monkeypatch):
    monkeypatch.setattr(buckets, "PARTITION", 50)
    monkeypatch.setattr(buckets, "_CHUNK", 16)
    keys = np.tile(np.arange(300, dtype=np.uint64), 2)[None]  # all in one partition
    assert buckets.Links([keys], 1, 600, 600, tmp_path).earlier.tolist() == [[0] * 301 + list(range(1, 301))]


def test_no_document_goes_through_a_chain():
    words = page(1, 140).split()
    chain = [" ".join(words[at : at + 100]) for at in (0, 8, 16, 24, 32)]
    assert pairs(train(records=records(chain), dedupe="near")) == {1: 0, 3: 2}


@pytest.mark.parametrize("header", [0, 170])
def test_close_pairs_are_found_even_among_pages_that_share_most_of_their_words(header):
    originals = [f"{page('header', header)} {page(n, 200 - header)}" for n in range(400)]
    copies = [text.rsplit(" ", 10)[0] + " " + page(-n - 1, 10) for n, text in enumerate(originals)]
    assert 0.9 <= reference.similarity(originals[0], copies[0]) < 0.91
    found = pairs(train(records=records(originals + copies), dedupe={"threshold": 0.8}))
    assert len(found) >= 396
    assert all(gone == kept + 400 for gone, kept in found.items())


def test_short_documents_go_only_as_exact_copies_and_scripts_need_no_spaces():
    rng = random.Random(0)
    chinese, other = ("".join(chr(rng.randrange(0x4E00, 0x5E00)) for _ in range(200)) for _ in range(2))
    pages = ["C++", "C#", "🙂", "🙁", "C++", "🙂", chinese, other, chinese[:90] + "，布" + chinese[90:]]
    pages += ["One two three four five", "ONE, two  three four five!"]
    assert pairs(train(records=records(pages), dedupe="near")) == {4: 0, 5: 2, 8: 6, 10: 9}


def test_later_files_and_thresholds_reuse_signatures_and_change_no_earlier_document(tmp_path, cache, run, monkeypatch):
    pages = corpus(3)
    keys = {"files": "web", "holdout": 0.3, "shard_bytes": 8000}
    jsonl(tmp_path / "web/a.jsonl", pages[:90])
    before = {name: texts(store) for name, store in splits(dedupe="near", **keys).items()}
    signed = {path: path.stat().st_ino for path in cache.glob("indexes/*/signatures.npy")}
    run("cache", "--prune")
    splits(dedupe={"threshold": 0.6}, **keys)
    assert {path: path.stat().st_ino for path in cache.glob("indexes/*/signatures.npy")} == signed
    jsonl(tmp_path / "web/b.jsonl", pages[90:])
    after = {name: texts(store) for name, store in splits(dedupe="near", **keys).items()}
    assert sum(len(np.load(path)) for path in cache.glob("indexes/*/signatures.npy")) == len(pages)
    for name in ("train", "validation"):
        assert after[name][: len(before[name])] == before[name]
    assert sorted(after["train"] + after["validation"]) == sorted(kept_of(pages))
    assert max(reference.similarity(one, other) for one in after["train"] for other in after["validation"]) < 0.8
    monkeypatch.setattr(search, "find_matches", None)  # a warm start does not search
    assert texts(train(dedupe="near", **keys)) == after["train"]


def test_training_gives_way_to_held_out_files_fields_and_sources(tmp_path):
    marked = {"text": edited(page(3), 0), "split": "validation"}
    jsonl(tmp_path / "train.jsonl", [page(0), page(1), page(2), page(3), marked, *map(page, range(10, 20))])
    jsonl(tmp_path / "test.jsonl", [edited(page(1), 0), edited(page(1), 0) + "!"])
    jsonl(tmp_path / "other.jsonl", [edited(page(2), 0)])
    web = {"files": {"train": "train.jsonl", "test": "test.jsonl"}, "dedupe": "near", "holdout": 0.2}
    other = {"files": {"validation": "other.jsonl"}}
    with pytest.warns(tl.TokenloomWarning, match="near-copies of held-out ones"):
        found = tl.prepare(sources(web=web, other=other))["web"]
    reasons = {(file, line): why for file, line, why in found["train"].left_out()}
    assert sorted(reasons) == [("test.jsonl", 2), ("train.jsonl", 2), ("train.jsonl", 3), ("train.jsonl", 4)]
    assert reasons["train.jsonl", 3].endswith('of other.jsonl:1, which source "other" holds out.')
    assert marked["text"] in texts(found["validation"])
    keeping = tl.prepare(sources(web=web | {"held_out_copies": "keep"}, other=other))["web"]
    assert {page(1), page(2), page(3)} <= {*texts(keeping["train"]), *texts(keeping["validation"])}


def test_dedupe_against_equals_the_reference():
    pages = corpus(0.8)
    theirs = pages[::2]
    own = [text for text in pages[1::2] if text not in theirs]
    web = {"records": records(own), "dedupe": {"threshold": 0.8}, "dedupe_against": ["wiki"]}
    store = tl.prepare(sources(web=web, wiki={"records": records(theirs)}))["web"]["train"]
    expected = reference.matches(own, 0.8, theirs)
    rest = [text for at, text in enumerate(own) if at not in expected]
    assert pairs(store).items() >= expected.items()
    assert store.counts["in_another_source"] == len(expected) > 5
    assert texts(store) == kept_of(rest)


def test_without_near_only_exact_copies_go():
    web = {"records": records([page(0), edited(page(1), 0), "hi", page(2)]), "dedupe_against": "wiki"}
    found = tl.prepare(sources(web=web, wiki={"records": records(["hi", page(1), page(2)])}))
    assert list(found["web"]["train"].left_out()) == [
        ("records", 3, 'It is a copy of records:1, which source "wiki" has.'),
        ("records", 4, 'It is a copy of records:3, which source "wiki" has.'),
    ]
    assert len(found["wiki"]["train"]) == 3


def test_a_source_is_compared_with_what_the_other_keeps():
    words = page(1, 140).split()
    first, second, third = (" ".join(words[at : at + 100]) for at in (0, 8, 16))
    a = {"records": records([third]), "dedupe": "near", "dedupe_against": ["b"]}
    found = tl.prepare(sources(a=a, b={"records": records([first, second]), "dedupe": "near"}))
    assert texts(found["b"]["train"]) + texts(found["a"]["train"]) == [first, third]


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        ({"dedupe_against": ["bb"]}, {}, 'no source is named "bb"'),
        ({"dedupe_against": "a"}, {}, "names the source itself"),
        ({"dedupe_against": "b"}, {"dedupe_against": "a"}, 'circle: "a" against "b" against "a"'),
        ({"dedupe_against": []}, {}, "the list is empty"),
        ({"dedupe_against": True}, {}, "takes the name of a source"),
        ({"dedupe_against": "b"}, {"files": None, "synthetic": 1000}, '"b" is synthetic'),
        ({"files": None, "synthetic": 1000, "dedupe": "near"}, {}, '"dedupe" has no effect'),
        ({"dedupe": "fuzzy"}, {}, "true, false, near, or a map"),
        ({"dedupe": 0.8}, {}, "true, false, near, or a map"),
        ({"dedupe": {"threshold": 80}}, {}, "threshold: should be less than or equal to 1"),
        ({"dedupe": {"treshold": 0.8}}, {}, 'unknown key "treshold"'),
    ],
)
def test_mistakes_are_refused_before_any_file_is_read(a, b, message):
    with pytest.raises(tl.TokenloomError, match=re.escape(message)):
        tl.prepare(sources(a={"files": "missing"} | a, b={"files": "missing"} | b))


def test_losing_most_documents_is_a_question_unless_they_are_exact_copies():
    alike = records(f"{page(0)} {word}" for word in WORDS[:300])
    with pytest.raises(tl.TokenloomError, match=r"299 of 300 train documents .* set dedupe: \{threshold: 0.8\}"):
        train(records=alike, dedupe="near")
    assert len(train(records=alike, dedupe={"threshold": 0.8})) == 1
    assert len(train(records=records([page(0)] * 300), dedupe="near")) == 1


def test_exact_copies_do_not_fill_a_sample():
    assert len(train(records=records([page(n // 20) for n in range(200)]), dedupe="near", sample=5)) == 5


@pytest.mark.parametrize("values", [2, 10, 1000])
def test_tables_of_numbers_are_copies_only_if_their_numbers_are(values):
    tables = [" ".join(map(str, random.Random(n).choices(range(values), k=20_000))) for n in range(3)]
    assert pairs(train(records=records([*tables, f"7 {tables[1]}"]), dedupe={"threshold": 0.5})) == {3: 1}


def test_the_turns_of_one_conversation_are_no_copies_of_each_other():
    said = [page("long", 300), *(page(n, 6) for n in range(7))]

    def chat(texts):
        return {"messages": [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]}

    store = train(records=[chat(said), chat(map(str.upper, said))], per_turn=True, dedupe="near")
    assert [store.origin(number)[1] for number in range(len(store))] == [1] * 4
    # Records that share a line and a prompt are still copies, wherever the shards are cut.
    Path("one.json").write_text(json.dumps([chat([said[0], answer]) for answer in said[1:]] + [chat(said)]))
    for size in (2000, 1 << 20):
        assert len(train(files="one.json", per_turn=True, dedupe="near", shard_bytes=size)) == 1


def test_plan_lists_copies_among_tokens_that_have_no_tokenizer(run):
    def source(name, ids):
        np.array(ids, np.uint16).tofile(name)
        return {"tokens": {"files": name, "dtype": "uint16", "separator": 0, "separator_at": "start"}}

    first = source("a.bin", [0, 5, 6, 7, 0, 8, 9, 0, 3, 4]) | {"dedupe_against": ["b"]}
    keys = {"seq_len": 2, "batch_size": 1, "sources": {"a": first, "b": source("b.bin", [0, 5, 6, 7, 0, 11])}}
    assert "matches b.bin:1" in run("plan", keys).out


def test_a_shared_system_prompt_makes_no_copies():
    def chat(question):
        turns = ("system", page("system", 400)), ("user", question), ("assistant", "Yes, that is so.")
        return {"messages": [{"role": role, "content": text} for role, text in turns]}

    chats = [*(chat(page(n, 12)) for n in range(20)), chat(page(4, 12).upper())]
    assert pairs(train(records=chats, dedupe="near")) == {20: 4}


@pytest.mark.slow
def test_real_conversations_with_shared_tools_stay(samples):
    keys = {"files": str(samples / "glaive_toolcall_en_demo.json")}
    assert len(train(dedupe="near", **keys)) > 0.85 * len(train(dedupe=True, **keys))


@pytest.mark.slow
def test_stores_token_files_copies_pickles_and_texts_agree(tmp_path, run):
    pages = corpus(5, 60)
    jsonl(tmp_path / "a.jsonl", pages)
    kept = kept_of(pages)
    near = recipe(files="a.jsonl", dedupe="near", seq_len=64, batch_size=2)
    assert list(tl.texts(near | {"tokenizer": None})) == kept
    run("prepare", near, "--out", "narrowed")
    run("prepare", recipe(files="a.jsonl"), "--out", "whole")
    np.concatenate([[255, *text.encode()] for text in pages]).astype(np.uint16).tofile("a.bin")
    tokens = {"files": "a.bin", "dtype": "uint16", "separator": 255, "separator_at": "start"}
    for keys in ({"store": "narrowed"}, {"store": "whole", "dedupe": "near"}, {"tokens": tokens, "dedupe": "near"}):
        assert texts(pickle.loads(pickle.dumps(train(**keys)))) == kept
    with pytest.raises(tl.TokenloomError, match='Source "s": its tokens have no tokenizer'):
        train(tokenizer=None, tokens=tokens, dedupe="near")
    loader = pickle.loads(pickle.dumps(tl.Loader(near)))
    expected = tl.Loader(recipe(records=records(kept), seq_len=64, batch_size=2))
    assert np.array_equal(loader[3]["input_ids"], expected[3]["input_ids"])


@pytest.mark.slow
def test_commands_and_examples_say_what_matched_what(tmp_path, run):
    jsonl(tmp_path / "a.jsonl", [page(0), page(1), page(0) + " and more"])
    near = recipe(files="a.jsonl", dedupe="near", seq_len=64, batch_size=2)
    why = "It is a near-copy (similarity 0.97) of a.jsonl:1, which dedupe keeps."
    printed = run("prepare", near, "--left-out").out
    assert "1 near copies" in printed and f"a.jsonl:3: {why}" in printed
    assert "1 near copies" in run("plan", near).out
    run("report", near, "-o", "report.html")
    assert "a.jsonl:1" in (tmp_path / "report.html").read_text()
    (found,) = run("find", near, "--record", "a.jsonl:3", "--json").json["matches"]
    assert found["left_out"] == {"cause": "near_copy", "why": why}
    stores = SourceStores(load_recipe(near))
    opened = stores.open_all()["s"]
    (removal,) = opened.removals
    (example,) = removal.selection.examples(scope_of("s", stores.recipe, {"s": opened.folder}), removal, 3)
    assert (example.line, example.other_line, example.score) == (3, 1, 96 / 98)
    assert example.text == example.other_text == page(0)[:300]
