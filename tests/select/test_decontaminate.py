"""decontaminate: its keys, the files that it reads, and what it removes from each kind of source."""

import gzip
import json
import pickle
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import web_server
import yaml
from corpora import jsonl, shards

import tokenloom as tl
from tokenloom.recipe import load_recipe
from tokenloom.select import item_search
from tokenloom.select.opened import scope_of
from tokenloom.sources.open_run import OpenRun

ASKED = [
    "A baker sells 24 rolls each morning. How many rolls does she sell in one week?",
    "Tom's train leaves at noon and takes three hours, so when does it arrive?",
    "一个篮子里有五个苹果，小明拿走了两个，还剩几个？",
]
CLEAN = "Nothing here was ever asked in any test of ours."
PAGES = [CLEAN, f"Intro.\n{ASKED[1].upper()} More.", f"{CLEAN} Again.", f"题目:{ASKED[2]}答案", "Last."]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    jsonl(tmp_path / "web.jsonl", PAGES)
    jsonl(tmp_path / "test.jsonl", [{"question": one, "answer": CLEAN} for one in ASKED])


def recipe(against="test.jsonl", **keys):
    source = keys if keys.keys() & {"store", "tokens", "records"} else {"files": "web.jsonl"} | keys
    source |= {"decontaminate": against}
    return {"tokenizer": "bytes", "seq_len": 512, "batch_size": 2, "shard_bytes": 256, "sources": {"web": source}}


def removed(recipe, source="web"):
    return [line for _, line, _ in tl.prepare(recipe)[source]["train"].left_out()]


def turns(*texts, system=None):
    opening = [{"role": "system", "content": system}] if system else []
    return opening + [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def test_it_removes_documents_without_tokenizing_again_and_names_what_matched(run, cache):
    assert removed(recipe(None)) == []
    before = shards(cache)
    store = tl.prepare(recipe())["web"]["train"]
    assert [bytes(ids[1:].tolist()).decode() for ids in store] == PAGES[::2]
    why = "It holds the test item at test.jsonl:2 (14 of 14 words, score 1.00)."
    assert next(store.left_out()) == ("web.jsonl", 2, why)
    assert shards(cache) == before
    assert "2 contaminated" in run("plan", recipe()).out
    found = run("find", recipe(), "--record", "web.jsonl:2", "--json").json
    assert found["matches"][0]["left_out"] == {"cause": "contaminated", "why": why}


def test_examples_show_the_passage_beside_the_item():
    run = OpenRun(load_recipe(recipe()), "train", True, True)
    (removal,) = run.ungrouped["web"].removals
    first, second = removal.selection.examples(scope_of("web", run.stores.recipe, run.files), removal, 5)
    assert (first.line, first.text, first.other_line, first.other_text) == (2, ASKED[1].upper()[:-1], 2, ASKED[1])
    assert (second.text, second.score) == (ASKED[2][:-1], 1)


def test_a_warm_start_searches_nothing_and_an_edit_of_the_test_file_is_seen(tmp_path, monkeypatch):
    assert removed(recipe()) == [2, 4]
    with monkeypatch.context() as patch:
        patch.setattr(item_search, "_search", None)
        Path("test.jsonl").rename("moved.jsonl")
        assert "moved.jsonl:2" in next(tl.prepare(recipe("moved.jsonl"))["web"]["train"].left_out())[2]
    jsonl(tmp_path / "moved.jsonl", [{"question": CLEAN}])
    assert removed(recipe("moved.jsonl")) == [1, 3]


def test_shards_and_threads_change_nothing(tmp_path, monkeypatch):
    jsonl(tmp_path / "web.jsonl", [f"{page} Page {n}." for n in range(8) for page in PAGES])
    expected = [line for line in range(1, 41) if line % 5 in (2, 4)]
    assert removed(recipe()) == expected
    monkeypatch.setattr(item_search, "TASK_TOKENS", 50)
    monkeypatch.setenv("TOKENLOOM_WORKERS", "3")
    assert removed(recipe() | {"shard_bytes": 1 << 20}) == expected


def test_fields_and_threshold(tmp_path):
    assert removed(recipe({"against": "test.jsonl", "fields": "answer"})) == [1, 3]
    assert removed(recipe({"against": "*t.jsonl", "fields": ["question", "answer"]})) == [1, 2, 3, 4]
    assert removed(recipe({"against": "test.jsonl", "fields": {"text": "{answer} {answer}"}})) == [1, 3]
    jsonl(tmp_path / "web.jsonl", [CLEAN, ASKED[0].replace("one week", "a day")])
    assert removed(recipe()) == [2]
    assert removed(recipe({"against": "test.jsonl", "threshold": 1})) == []


def test_the_recipes_test_files_join_a_sources_own_unless_it_is_exempt(tmp_path):
    jsonl(tmp_path / "other.jsonl", [CLEAN])
    own = {"plain": None, "more": ["other.jsonl"], "exempt": False}
    sources = {name: {"files": "web.jsonl", "decontaminate": value} for name, value in own.items()}
    whole = recipe() | {"sources": sources | {"made": {"synthetic": 1000}}, "decontaminate": "test.jsonl"}
    assert [removed(whole, name) for name in own] == [[2, 4], [1, 2, 3, 4], []]


def test_held_out_documents_stay():
    stores = tl.prepare(recipe(records={"train": PAGES[:2], "validation": PAGES[2:]}))["web"]
    assert (len(stores["train"]), len(stores["validation"])) == (1, 3)


RECORDS = {
    "chat": lambda text: {"messages": turns("Hello there", "Hi", text, "So it is")},
    "pairs": lambda text: {"prompt": text, "chosen": "Right", "rejected": "Wrong"},
    "prompts": lambda text: {"prompt": text},
    "choices": lambda text: {"question": text, "choices": ["yes", "no"], "answer": 0},
}


@pytest.mark.parametrize("kind", RECORDS)
def test_every_kind(kind):
    keys = {"records": list(map(RECORDS[kind], PAGES)), "kind": kind}
    assert removed(recipe(**keys)) == [2, 4]
    assert sorted(match.line for match in tl.exposure(recipe(None, **keys), "test.jsonl").matches) == [2, 4]


def test_a_system_prompt_may_hold_an_item_and_does_not_hide_a_short_one(tmp_path):
    jsonl(tmp_path / "test.jsonl", [ASKED[0], "Can pigs fly?", "Why?", {"text": None}])
    chats = [turns("Hi", "Yes", system=ASKED[0]), turns("Can pigs fly?", "No", system="Be brief."), turns("Why?", "So")]
    with pytest.warns(tl.TokenloomWarning) as caught:
        assert removed(recipe(records=[{"messages": chat} for chat in chats])) == [1, 2]
    said = "\n".join(str(warning.message) for warning in caught)
    assert re.search("2 of 4 test items have no text or fewer than 3 words.*line 3", said)
    assert re.search("1 of 4 test items have fewer than 5 words.*line 2", said)


def test_stores_and_token_files(run):
    assert run("prepare", recipe(None), "--out", "whole").status == 0
    assert removed(recipe(store="whole")) == [2, 4]
    assert run("export", recipe(None), "--to", "megatron", "-o", "tokens").status == 0
    assert removed(recipe(tokens={"files": "tokens/*.bin"})) == [2, 4]
    with pytest.raises(tl.TokenloomError, match=r'Source "web" cannot be searched.*no tokenizer'):
        tl.prepare(recipe(tokens={"files": "tokens/*.bin"}) | {"tokenizer": None})


def test_it_survives_a_copy_pickling_and_extends(run, tmp_path, monkeypatch):
    def batches(loader):
        return [{key: value.tolist() for key, value in batch.inputs.items()} for batch in loader]

    keys = recipe() | {"seq_len": 16}
    loader = tl.Loader(keys, tensors="numpy")
    expected = batches(tl.Loader(keys, tensors="numpy"))
    assert run("prepare", keys, "--out", "clean").status == 0
    assert batches(tl.Loader(recipe(None, store="clean") | {"seq_len": 16}, tensors="numpy")) == expected
    (tmp_path / "top.yaml").write_text(yaml.safe_dump(recipe(None) | {"seq_len": 16, "decontaminate": "test.jsonl"}))
    pickled = pickle.dumps(loader)
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    assert batches(pickle.loads(pickled)) == expected
    for base in ("recipe.yaml", "top.yaml"):
        assert batches(tl.Loader({"extends": f"../{base}"}, tensors="numpy")) == expected


@pytest.mark.slow
def test_a_store_and_a_test_file_on_a_web_server(run, tmp_path):
    assert run("prepare", recipe(None), "--out", "whole").status == 0
    with web_server.running() as server:
        paths = [Path("test.jsonl"), *filter(Path.is_file, Path("whole").rglob("*"))]
        server.files = {path.as_posix(): path.read_bytes() for path in paths}
        against = f"{server.url}/test.jsonl"
        assert removed(recipe(against, store=f"{server.url}/whole")) == [2, 4]
        found = tl.exposure(recipe(None, store=f"{server.url}/whole"), against)
    assert sorted(match.line for match in found.matches) == [2, 4]


def test_a_state_is_refused_once_other_documents_are_removed(tmp_path):
    loader = tl.Loader(recipe() | {"seq_len": 8}, tensors="numpy")
    next(iter(loader))
    jsonl(tmp_path / "test.jsonl", ASKED[:2])
    with pytest.raises(tl.TokenloomError, match="web"):
        tl.Loader(recipe() | {"seq_len": 8}, tensors="numpy").load_state_dict(loader.state_dict())


def test_texts_for_training_a_tokenizer_lack_the_items():
    assert list(tl.texts(recipe())) == PAGES[::2]
    assert list(tl.texts(recipe(None) | {"decontaminate": "test.jsonl"})) == PAGES[::2]


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


FORMS = {
    "math.jsonl": lines({"problem": one, "solution": CLEAN} for one in ASKED),
    "truthful.json": json.dumps([{"question": one, "mc1_targets": {CLEAN: 1}} for one in ASKED]).encode(),
    "wrapped.json": json.dumps({"name": "x", "examples": [{"input": one} for one in ASKED]}).encode(),
    "chat.jsonl.gz": gzip.compress(lines({"messages": turns(one, CLEAN, CLEAN[:30], system=CLEAN)} for one in ASKED)),
    "shots.jsonl": lines({"messages": turns(ASKED[0], CLEAN, one)} for one in ASKED),
    "cell.tsv": ("id\tmessages\n" + "".join(f"1\t{json.dumps(turns(one))}\n" for one in ASKED)).encode(),
    "sharegpt.jsonl": lines({"conversations": [{"from": "human", "value": one}]} for one in ASKED),
    "blocks.jsonl": lines({"prompt": turns([{"type": "text", "text": one}])} for one in ASKED),
    "arc.jsonl": lines({"question": {"stem": one, "choices": [{"text": CLEAN}]}} for one in ASKED),
    "turns.jsonl": lines({"turns": [one, CLEAN[:30]]} for one in ASKED),
    "alpaca.jsonl": lines({"instruction": "Solve", "input": one, "output": CLEAN} for one in ASKED),
    "excel.csv": ("Type;Question\r\n" + "".join(f"sum;{one}\r\n" for one in ASKED)).encode("utf-8-sig"),
    "mmlu.csv": "".join(f'"{one}",1,2,3,4,B\n' for one in ASKED).encode(),
    "lines.txt": "\n".join(ASKED).encode("utf-16"),
}


@pytest.mark.parametrize("name", [*FORMS, "folder"])
def test_the_question_is_found_in_each_form_of_test_file(tmp_path, name):
    if name == "folder":
        (tmp_path / name).mkdir()
        pq.write_table(pa.table({"question": ASKED[:2]}), tmp_path / "folder/validation.parquet")
        pq.write_table(pa.table({"question": ASKED[2:]}), tmp_path / "folder/test.parquet")
    else:
        (tmp_path / name).write_bytes(FORMS[name])
    assert removed(recipe(name)) == [2, 4]


@pytest.mark.parametrize(
    ("against", "content", "message"),
    [
        ("missing.jsonl", b"", 'Source "web": decontaminate: missing.jsonl'),
        ("bad.jsonl", b"", "bad.jsonl has no records"),
        ("bad.jsonl", b'{"question": "?!"}\n', "bad.jsonl has no usable text"),
        (["test.jsonl", "bad.jsonl"], b'{"frage": "a b c"}\n', r"bad.jsonl: no record has text.*\(found: frage\)"),
        ("bad.jsonl", b'{"question": "a b c"}\n{"question": \n{"question": "a"}\n', "bad.jsonl:2: "),
        ({"against": "test.jsonl", "fields": ["answer", "qestion"]}, b"", 'a "qestion" field.*Did you mean "question"'),
        ({"against": "test.jsonl", "treshold": 1}, b"", 'Did you mean "threshold"'),
        ({"against": "test.jsonl", "threshold": 70}, b"", "threshold: .*got 70"),
        ({"fields": "question"}, b"", "Add against"),
        (True, b"", "needs test files"),
        ([], b"", "the list is empty"),
    ],
)
def test_mistakes_are_named(against, content, message):
    Path("bad.jsonl").write_bytes(content)
    with pytest.raises(tl.TokenloomError, match=message):
        tl.prepare(recipe(against))


def test_a_source_that_is_all_test_items_is_an_error():
    with pytest.raises(tl.TokenloomError, match=r"nothing left to train on.*names the test files"):
        tl.prepare(recipe(records=ASKED))
    with pytest.raises(tl.TokenloomError, match="no effect on synthetic"):
        load_recipe({"sources": {"made": {"synthetic": 1000, "decontaminate": "test.jsonl"}}})


@pytest.mark.filterwarnings("ignore::tokenloom.TokenloomWarning")
def test_real_questions_are_found_in_real_pages(samples):
    names = {"gsm8k_test.jsonl": "question", "math500_limo_eval.jsonl": "problem"}
    asked = [
        json.loads(line)[key] for name, key in names.items() for line in (samples / name).read_bytes().splitlines()
    ]
    pages = [json.loads(line)["text"] for line in (samples / "c4_demo.jsonl").read_bytes().splitlines()]
    hidden = [re.sub(r"[,.?$]", " ", one).swapcase().replace(" ", "  ") for one in asked]
    planted = [f"{pages[n % 99][:200]} here: {one}\nNext {CLEAN}" for n, one in enumerate(hidden)]
    against = [str(samples / name) for name in (*names, "truthfulqa_mc_task.json")]
    gone = removed(recipe(against, records=pages + planted) | {"shard_bytes": 1 << 26})
    assert min(gone) > len(pages)
    assert len(gone) >= 0.99 * len(planted)
