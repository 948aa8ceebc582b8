"""Held-out data is never trained: by the names of files, by a record's field, and by its copies in other sources."""

import pickle
import random
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from chat_reference import chat
from training import advice, recipe, trained, write

import tokenloom as tl
from tokenloom.read import find_files
from tokenloom.select import held_out_copies

pytestmark = pytest.mark.filterwarnings("ignore::tokenloom.TokenloomWarning")


def texts(store):
    return [bytes(ids.tolist()).lstrip(b"\xff").decode() for ids in store]


def splits_of(folder, names, files=""):
    for name in names:
        write(folder / name, [name])
    found = find_files(files or ".", folder)
    return {file.name: split for split, own in found.items() for file in own}


@pytest.mark.parametrize(
    "expected",
    [
        {"train.jsonl": "train", "eval.jsonl": "validation", "Held-Out.jsonl": "validation", "testset.jsonl": "test"},
        {"training.csv": "train", "evaluation_data.csv": "validation", "testing.csv": "test"},
        {"corpus.jsonl": "train", "test-00000-of-00002-0123456789abcdef.parquet": "test"},
        {"c4-train.00007-of-01024.json.gz": "train", "c4-validation.00000-of-00008.json.gz": "validation"},
        {"TalesV2-train.txt": "train", "Tales-valid.txt": "validation"},
        {"train_data/a.txt": "train", "test_docs/a.txt": "test"},
        {"train.jsonl": "train", "tests.jsonl": "test", "code/tests/a.json": "train"},
        {"train.tsv": "train", "dev_matched.tsv": "validation"},
        {"poems_train.txt": "train", "poems_test.txt": "test", "Turing_test.txt": "train"},
        {"Dev_tools.txt": "train", "Steam_train.md": "train", "Evaluation.txt": "train", "Test cricket/a.txt": "train"},
    ],
)
def test_a_word_marks_a_split_if_it_is_the_whole_name_or_has_a_twin(tmp_path, expected):
    assert splits_of(tmp_path, expected) == expected


@pytest.mark.parametrize(
    ("names", "files", "held"),
    [
        (["bank_train.jsonl", "bank_test.jsonl"], "bank_*.jsonl", "test"),
        (["d/all.jsonl", "d/eval.jsonl"], "d/*", "validation"),
        (["d/train/a.jsonl", "d/test/a.jsonl"], ["d/train", "d/test"], "test"),
        (["train.jsonl", "val.jsonl"], ["train.jsonl", "val.jsonl"], "validation"),
        ([*(f"train-{n}.jsonl" for n in range(20)), "test-0.jsonl"], "*.jsonl", "test"),
        (["qa_train_v1.jsonl", "qa_dev_hard.jsonl"], "*.jsonl", "validation"),
        (["d/plays.txt", "d/plays_valid.txt"], "d", "validation"),
        (["d/pages.jsonl", "d/unit_test.jsonl"], "d", "test"),
    ],
)
def test_files_that_mix_splits_are_refused_with_the_map_to_write(tmp_path, monkeypatch, names, files, held):
    monkeypatch.chdir(tmp_path)
    for name in names:
        write(tmp_path / name, [name])
    apart, together = advice(files=files, match="the name (marks a|may or may not mean)")
    (document,) = trained(split=held, **apart)
    assert names[-1] in document
    assert (len(trained(**apart)), len(trained(**together))) == (len(names) - 1, len(names))


def test_a_glob_of_articles_or_of_one_split_is_trained(tmp_path):
    names = ["docs/dev/a.md", "docs/b.md", "test/test.jsonl", "test/test_2.jsonl"]
    assert set(splits_of(tmp_path, names, "**/*.md").values()) == {"train"}
    assert set(splits_of(tmp_path, names, "test/*.jsonl").values()) == {"train"}


def test_a_file_that_is_taken_for_a_note_is_named_and_counted(tmp_path):
    for name in ("Apples.txt", "Notice.txt"):
        write(tmp_path / "d" / name, [name])
    with pytest.warns(tl.TokenloomWarning, match="taken for notes: Notice.txt"):
        assert tl.prepare(recipe(files=str(tmp_path / "d")))["s"]["train"].counts["files_taken_for_notes"] == 1
    assert len(trained(files=[str(tmp_path / "d"), str(tmp_path / "d/Notice.txt")])) == 2


MARKED = {"a": "train", "b": "TEST", "c": "dev", "d": None, "e": "test_hard", "f": "easy"}


@pytest.mark.parametrize("form", ["jsonl", "parquet", "sparse", "nested", "named"])
def test_a_record_goes_to_the_split_that_it_names(tmp_path, form):
    records = [{"text": text, "Split": split} for text, split in MARKED.items()]
    keys = {"fields": {"split": "use"}} if form == "named" else {}
    records = {
        "sparse": [
            {"text": text} | ({"partition": split.split("_")[0]} if split else {}) for text, split in MARKED.items()
        ],
        "nested": [{"text": text, "meta": {"split": split}} for text, split in MARKED.items()],
        "named": [{"text": text, "use": split} for text, split in MARKED.items()],
    }.get(form, records)
    file = write(tmp_path / "a.jsonl", records)
    if form in ("parquet", "nested"):
        pq.write_table(pa.Table.from_pylist(records), file := str(tmp_path / "a.parquet"))
    files = {"train": file, "test": write(tmp_path / "b.jsonl", [{"text": "g", "split": "train"}])}
    stores = tl.prepare(recipe(files=files, **keys))["s"]
    assert {name: "".join(texts(store)) for name, store in stores.items()} == {
        "train": "adf",
        "test": "beg",
        "validation": "c",
    }


def test_the_split_field_can_be_tested_or_ignored():
    records = [{"prompt": "Hi", "completion": "Yo", "split": "test"}]
    with pytest.raises(tl.TokenloomError, match=r"No source has a .train. split.*fields: \{split: null\}"):
        tl.Loader(recipe(records=records))
    assert trained(records, fields={"split": None}) == trained(records, where={"split": "test"}) != []


@pytest.mark.parametrize("opening", [[], ["u:Hello!", "a:Hi."]])
def test_conversations_with_one_prompt_are_held_out_together(opening):
    records = [
        {"messages": chat(*opening, f"u:Q{n}", f"a:A{k}", f"u:More {k}", "a:Done")}
        for n in range(200)
        for k in range(4)
    ]

    def prompts(**keys):
        stores = tl.prepare(recipe(records=records, holdout=0.1, **keys))["s"]
        return [{text.split("Q")[1].split()[0] for text in texts(store)} for store in stores.values()]

    train, validation = prompts()
    assert not train & validation and 10 <= len(validation) <= 32
    assert prompts(system="Be brief.") == [train, validation]
    assert set.intersection(*prompts(holdout_by="conversation"))


def test_a_prompt_with_more_conversations_than_the_whole_holdout_is_trained():
    few = [{"prompt": f"Q{n}", "completion": "A"} for n in range(60)]
    held = trained(few, "validation", holdout=0.2)
    prompt = held[0].removeprefix("U:").partition("<")[0]
    crowd = [{"prompt": prompt, "completion": f"A{n}"} for n in range(40)]
    assert trained(few + crowd, "validation", holdout=0.2) == held[1:]


def test_one_prompt_for_all_is_named_where_it_empties_a_split():
    records = [{"prompt": "Write a poem.", "completion": f"Poem {n}"} for n in range(100)]
    assert (
        len(trained(records, "validation", holdout=0.2, **advice(records, "Few prompts differ", holdout=0.2)[0])) > 10
    )


def test_another_answer_to_a_held_out_prompt_is_not_trained():
    def asked(*prompts):
        return [{"prompt": prompt, "completion": str(len(prompts))} for prompt in prompts]

    assert trained({"train": asked("A", "B"), "test": asked("B")}) == ["U:A<e>A:⟦2<e>⟧"]


@pytest.fixture
def overlapping(tmp_path):
    file = write(tmp_path / "a.jsonl", [{"text": f"page {n}", "score": n % 4} for n in range(400)])
    sources = {"web": {"files": file, "holdout": 0.1}, "best": {"files": file, "where": {"score": 0}}}
    return {"tokenizer": "bytes", "seq_len": 16, "batch_size": 8, "shard_bytes": 3000, "sources": sources}


def test_no_source_trains_what_another_holds_out(overlapping, run):
    with pytest.warns(tl.TokenloomWarning, match=r'"best": \d+ of 100 train documents are held out too.*a.jsonl:\d+'):
        stores = tl.prepare(overlapping)
    best, held = stores["best"]["train"], set(texts(stores["web"]["validation"]))
    assert texts(best) == [f"page {n}" for n in range(0, 400, 4) if f"page {n}" not in held]
    assert best.counts["held_out_copies"] == 100 - len(best) > 0
    assert texts(pickle.loads(pickle.dumps(best))) == texts(best)
    served = {(part.source, part.line) for batch in tl.Loader(overlapping) for part in batch.segments}
    assert {f"page {line - 1}" for source, line in served if source == "best"} == set(texts(best))
    gone = next(n for n in range(0, 400, 4) if f"page {n}" in held)
    assert "held_out_copy" in run("find", overlapping, "--text", f"page {gone}", "--json").out


def test_a_document_is_evaluated_once(overlapping):
    overlapping["sources"]["best"]["holdout"] = 0.1
    overlapping["sources"]["twin"] = overlapping["sources"]["best"]
    batches = tl.Loader(overlapping, split="validation")
    lines = [part.line for batch in batches for part in batch.segments if part.start == 0]
    alone = tl.prepare(overlapping | {"sources": {"web": overlapping["sources"]["web"]}})["web"]["validation"]
    assert sorted(lines) == [alone.origin(n)[1] for n in range(len(alone))]


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.slow_except(3)
def test_random_sources_equal_a_slow_removal(monkeypatch, seed):
    monkeypatch.setattr(held_out_copies, "AT_ONCE", 7)
    rng = random.Random(seed)
    sources = {}
    for name in "abc":
        records = {
            split: [f"t{rng.randrange(300)}" for _ in range(size)] for split, size in (("train", 80), ("test", 9))
        }
        sources[name] = {"records": records, "dedupe": rng.random() < 0.5, "holdout": rng.choice([0, 0.2])}
    keys = {"tokenizer": "bytes", "shard_bytes": 100}
    whole = tl.prepare(keys | {"sources": {name: own | {"held_out_copies": "keep"} for name, own in sources.items()}})
    held = {text for stores in whole.values() for split in stores if split != "train" for text in texts(stores[split])}
    for name, stores in tl.prepare(keys | {"sources": sources}).items():
        expected = [text for text in texts(whole[name]["train"]) if text not in held]
        assert texts(stores["train"]) == expected
        assert stores["train"].fingerprint == tl.prepare(recipe(records=expected))["s"]["train"].fingerprint


def test_token_files_are_compared_with_text(run, tmp_path):
    write(tmp_path / "a.jsonl", ["one", "two"])
    assert run("export", "a.jsonl", "--tokenizer", "bytes", "--to", "megatron", "-o", "tokens").status == 0
    sources = {"ids": {"tokens": "tokens"}, "s": {"records": {"test": ["two"]}}}
    assert texts(tl.prepare({"tokenizer": "bytes", "sources": sources})["ids"]["train"]) == ["one"]


def test_hashes_are_compared_once_and_never_for_stores_written_together(overlapping, run, monkeypatch, cache):
    expected = texts(tl.prepare(overlapping)["best"]["train"])
    monkeypatch.setattr(held_out_copies.HeldOutCopies, "choose", lambda *_: pytest.fail("compared again"))
    assert run("prepare", overlapping, "--out", "out").status == 0
    shutil.rmtree(cache)
    stores = tl.prepare({"sources": {name: {"store": f"out/{name}"} for name in ("web", "best")}})
    assert texts(stores["best"]["train"]) == expected


def test_machines_that_share_a_remote_cache_compare_once(overlapping, s3, monkeypatch, tmp_path):
    expected = texts(tl.prepare(overlapping, cache_dir=s3)["best"]["train"])
    monkeypatch.setenv("TOKENLOOM_CACHE", str(tmp_path / "another machine"))
    monkeypatch.setattr(held_out_copies.HeldOutCopies, "choose", lambda *_: pytest.fail("compared again"))
    assert texts(tl.prepare(overlapping, cache_dir=s3)["best"]["train"]) == expected


def test_a_run_of_order_1_goes_on_with_the_copies_that_it_began_with(overlapping):
    def loader(**keys):
        return tl.Loader(overlapping, tensors="numpy", **keys)

    keeping = {name: own | {"held_out_copies": "keep"} for name, own in overlapping["sources"].items()}
    old = loader(sources=keeping, order_version=1)
    old.seek(3)
    resumed = loader()
    with pytest.warns(tl.TokenloomWarning, match="goes on with its copies"):
        resumed.load_state_dict(old.state_dict())
    for other in (resumed, pickle.loads(pickle.dumps(resumed))):
        assert [batch["input_ids"].tolist() for batch in other] == [
            old[n]["input_ids"].tolist() for n in range(3, len(old))
        ]
    (new := loader(sources=keeping)).seek(3)
    with pytest.raises(tl.TokenloomError, match="held_out_copies: keep"):
        loader().load_state_dict(new.state_dict())
    with pytest.raises(tl.TokenloomError, match="order_version 1"):
        loader(order_version=2).load_state_dict(old.state_dict())


def test_a_split_field_is_found_in_any_record():
    for first, other in (({"a": 1}, {"split": "test"}), ({"meta": {"a": 1}}, {"meta": {"split": "test"}})):
        assert trained([{"text": "a"} | first, {"text": "b"} | other, {"text": "c", "subset": "testing"}]) == [
            "⟦a⟧",
            "⟦c⟧",
        ]


def test_texts_with_the_same_tokens_do_not_straddle_a_holdout(hub):
    records = [text for n in range(100) for text in (f"Story {n}", f"story  {n}")]
    stores = tl.prepare(recipe(records=records, holdout=0.2), tokenizer=hub("google-bert/bert-base-uncased"))["s"]
    assert not set.intersection(*({ids.tobytes() for ids in store} for store in stores.values()))


def test_an_opening_that_most_conversations_share_is_asked_about():
    def talks(numbers):
        return [{"messages": chat("u:Begin." if n % 4 else f"u:Q{n}", f"a:A{n}")} for n in numbers]

    records = {"train": talks(range(40)), "test": talks([41])}
    assert [len(trained(records, **keys)) for keys in advice(records, "30 of 40")] == [10, 40]
