"""exclude on a source, and how the entries of any exclude find their documents."""

import json
import shutil

import numpy as np
import pytest
from corpora import jsonl

import tokenloom as tl

PAGES = [f"page {n}" for n in range(1, 11)]


@pytest.fixture(autouse=True)
def web(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    jsonl(tmp_path / "web/a.jsonl", PAGES)
    jsonl(tmp_path / "web/b.jsonl", [text.upper() for text in PAGES])


def recipe(**keys):
    source = keys if keys.keys() & {"store", "tokens", "records"} else {"files": "web"} | keys
    return {"tokenizer": "bytes", "seq_len": 16, "batch_size": 4, "shard_bytes": 64, "sources": {"web": source}}


def entry(file="web/a.jsonl", line=3, **more):
    return {"file": str(file), "line": line} | more


def removed(recipe, source="web"):
    return [(file, line) for file, line, _ in tl.prepare(recipe)[source]["train"].left_out()]


def test_it_removes_documents_without_tokenizing_again_and_lists_them(run, tmp_path, cache):
    assert len(tl.prepare(recipe())["web"]["train"]) == 20
    shards = sorted(cache.glob("**/shard.json"))
    excluding = recipe(exclude=[entry(), entry("web/b.jsonl", 10), entry()])
    store = tl.prepare(excluding)["web"]["train"]
    assert [bytes(ids[1:].tolist()).decode() for ids in store] == [
        text for text in PAGES + [text.upper() for text in PAGES] if text not in ("page 3", "PAGE 10")
    ]
    assert list(store.left_out()) == [("web/a.jsonl", 3, "exclude names it."), ("web/b.jsonl", 10, "exclude names it.")]
    assert sorted(cache.glob("**/shard.json")) == shards
    assert "2 excluded" in run("plan", excluding).out
    assert "web/a.jsonl:3: exclude names it." in run("prepare", excluding, "--left-out").out
    assert (
        run("find", excluding, "--record", "a.jsonl:3", "--json").json["matches"][0]["left_out"]["cause"] == "excluded"
    )
    run("report", excluding, "-o", "report.html")
    assert "Removed by exclude" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_what_find_writes_is_a_list(run, tmp_path, encoding):
    outputs = [run("find", recipe(), "--json", *ask).out for ask in (["--text", "e 1"], ["--record", "b.jsonl:4"])]
    (tmp_path / "bad.jsonl").write_text("".join(outputs) + json.dumps(entry()), encoding, newline="\r\n")
    wanted = [("web/a.jsonl", 1), ("web/a.jsonl", 3), ("web/a.jsonl", 10), ("web/b.jsonl", 4)]
    assert removed(recipe(exclude="bad.jsonl")) == wanted
    batches = list(tl.Loader(recipe() | {"phases": [{"from_step": 0, "exclude": "bad.jsonl"}]}, tensors="numpy"))
    blanked = {(s.file, s.line) for one in batches for s, gone in zip(one.segments, one.blanked, strict=True) if gone}
    assert sorted(blanked) == wanted


def test_an_output_of_find_that_was_cut_short_is_refused(run, tmp_path):
    (tmp_path / "bad.json").write_text(run("find", recipe(), "--json", "--text", "page", "--max-matches", 2).out)
    with pytest.raises(tl.TokenloomError, match=r"bad\.json:1: .*higher --max-matches"):
        removed(recipe(exclude="bad.json"))


def test_an_edit_of_the_list_takes_effect_and_its_spelling_does_not(tmp_path):
    for line in (3, 4):
        jsonl(tmp_path / "bad.jsonl", [entry(line=line)])
        stores = [tl.prepare(recipe(exclude=one))["web"]["train"] for one in ("bad.jsonl", entry("a.jsonl", line))]
        assert stores[0].fingerprint == stores[1].fingerprint
        assert ("web/a.jsonl", line) not in map(stores[0].origin, range(19))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "names no document"),
        ('{"file": "web/a.jsonl", "line": 1}\n\n{"file": "web/a.jsonl"}', 'bad.jsonl:3: an entry has no "line"'),
        ('{"file": "web/a.jsonl", "line": 1}\nweb/a.jsonl:3', "bad.jsonl:2: not valid JSON"),
        ('{"file": "web/a.jsonl", "line": 0}', "bad.jsonl:1: not an entry"),
        ('{"file": "web/a.jsonl", "line": 11}', "web/a.jsonl:11, listed in .*bad.jsonl, matches no document"),
        ('{"file": "web/c.jsonl", "line": 1}', "web/c.jsonl:1, listed in .* No source has read this file. Did you"),
    ],
)
def test_a_bad_list_is_refused_with_its_place(tmp_path, text, message):
    (tmp_path / "bad.jsonl").write_text(text)
    with pytest.raises(tl.TokenloomError, match=f'Source "web": exclude: .*{message}'):
        removed(recipe(exclude="bad.jsonl"))
    with pytest.raises(tl.TokenloomError, match=f"phases: exclude from step 2: .*{message}"):
        tl.Loader(recipe() | {"phases": [{"from_step": 2, "exclude": "bad.jsonl"}]}, tensors="numpy")


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([], "the list is empty"),
        ([entry(), {"file": "a.jsonl"}], "sources.web.exclude: item 2 is"),
        (entry(line=True), "item 1 is"),
        ("web/a.jsonl:3", "A document is written as"),
        ([entry(f"web/{name}.jsonl", n) for name in "ab" for n in range(1, 11)], "nothing left to train on"),
    ],
)
def test_a_bad_value_is_refused(value, message):
    with pytest.raises(tl.TokenloomError, match=message):
        removed(recipe(exclude=value))


def test_all_documents_of_a_record_go(tmp_path):
    turns = [{"role": role, "content": "Hi"} for role in ["user", "assistant"] * 3]
    jsonl(tmp_path / "chat.jsonl", [{"messages": turns}, {"messages": turns[:4]}])
    chat = recipe(files="chat.jsonl", per_turn=True, exclude=entry("chat.jsonl", 1))
    store = tl.prepare(chat)["web"]["train"]
    assert (len(store), store.counts["excluded"], removed(chat)) == (2, 3, [("chat.jsonl", 1)])


def test_a_line_that_holds_a_whole_json_file_is_refused(tmp_path):
    (tmp_path / "all.json").write_text(json.dumps([{"text": text} for text in PAGES]))
    with pytest.raises(tl.TokenloomError, match="has all its 10 documents on line 1"):
        removed(recipe(files="all.json", exclude=entry("all.json", 1)))


def test_records_in_memory_and_token_files_have_lines_too():
    assert removed(recipe(records=[{"text": text} for text in PAGES], exclude=entry("records"))) == [("records", 3)]
    np.array([255, 1, 2, 255, 3, 255, 4, 5], "<u2").tofile("t.bin")
    tokens = recipe(tokens={"files": "t.bin", "dtype": "uint16", "separator": 255}, exclude=entry("t.bin", 2))
    assert 3 not in np.concatenate(list(tl.prepare(tokens)["web"]["train"]))


def test_a_name_may_be_spelled_from_anywhere(tmp_path):
    for name in ("./web/a.jsonl", "a.jsonl", "web\\a.jsonl", tmp_path / "web/a.jsonl", "/old/disk/web/a.jsonl"):
        assert removed(recipe(exclude=entry(name))) == [("web/a.jsonl", 3)]
    jsonl(tmp_path / "lists/bad.jsonl", [entry("../web/b.jsonl")])
    assert removed(recipe(exclude="lists/bad.jsonl")) == [("web/b.jsonl", 3)]


def test_a_moved_file_is_followed_and_another_file_is_not_taken_for_it(tmp_path):
    shutil.move("web", "crawl")
    with pytest.warns(tl.TokenloomWarning, match="web/a.jsonl, so it is taken to have moved to crawl/a.jsonl"):
        assert removed(recipe(files="crawl", exclude=entry())) == [("crawl/a.jsonl", 3)]
    with pytest.raises(tl.TokenloomError, match=r"is also listed as crawl/a\.jsonl"):
        removed(recipe(files="crawl", exclude=[entry(), entry("crawl/a.jsonl")]))
    jsonl(tmp_path / "web/a.jsonl", PAGES[:5])
    with pytest.raises(tl.TokenloomError, match="No source has read this file"):
        removed(recipe(files="crawl", exclude=entry()))
    with pytest.raises(tl.TokenloomError, match=r"It may be crawl/a\.jsonl or web/a\.jsonl"):
        removed(recipe(files=["crawl", "web"], exclude=entry("a.jsonl")))


def test_sources_may_share_a_list(tmp_path):
    jsonl(tmp_path / "bad.jsonl", [entry(), entry("web/b.jsonl", 5, source="b")])
    both = recipe() | {"sources": {name: {"files": f"web/{name}.jsonl", "exclude": "bad.jsonl"} for name in "ab"}}
    assert [removed(both, name) for name in "ab"] == [[("web/a.jsonl", 3)], [("web/b.jsonl", 5)]]
    del both["sources"]["b"]["exclude"]
    with pytest.raises(tl.TokenloomError, match='It is of source "b"'):
        removed(both, "a")


def test_excluding_a_held_out_document_brings_no_copy_into_training(tmp_path):
    jsonl(tmp_path / "held.jsonl", ["page 1", "other"])
    files = {"train": "web/a.jsonl", "validation": "held.jsonl"}
    with pytest.warns(tl.TokenloomWarning, match="held out too"):
        stores = tl.prepare(recipe(files=files, exclude=entry("held.jsonl", 1)))["web"]
    assert (len(stores["train"]), len(stores["validation"])) == (9, 1)


def test_a_prepared_store_takes_the_names_of_its_files_and_keeps_what_was_removed_out(run, tmp_path):
    assert run("prepare", recipe(files=str(tmp_path / "web"), exclude=entry(line=1)), "--out", "out").status == 0
    shutil.rmtree("web")
    stored = recipe(store="out", exclude=entry(tmp_path / "web/a.jsonl"))
    assert (removed(stored), len(tl.prepare(stored)["web"]["train"])) == ([("a.jsonl", 3)], 18)
    twice = stored | {"sources": {name: {"store": "out"} for name in "xy"}}
    with pytest.raises(tl.TokenloomError, match='Give the entry a "source"'):
        tl.Loader(twice | {"phases": [{"from_step": 0, "exclude": entry("a.jsonl")}]}, tensors="numpy")


@pytest.mark.slow
def test_files_stores_and_lists_may_be_remote(s3, run, tmp_path):
    import s3fs

    server = s3fs.S3FileSystem()
    server.put_file("web/a.jsonl", f"{s3}/a.jsonl")
    remote = recipe(files=f"{s3}/a.jsonl") | {"shard_bytes": 1 << 20}
    server.pipe_file(f"{s3}/bad.json", run("find", remote, "--json", "--text", "page 3").out.encode())
    assert removed(recipe(files=f"{s3}/a.jsonl", exclude=f"{s3}/bad.json")) == [(f"{s3}/a.jsonl", 3)]
    assert run("prepare", remote, "--out", f"{s3}/store").status == 0
    phases = [{"from_step": 0, "exclude": f"{s3}/bad.json"}]
    with tl.Loader(recipe(store=f"{s3}/store") | {"phases": phases}, tensors="numpy") as loader:
        inputs = np.concatenate([batch["input_ids"].reshape(-1) for batch in loader])
    assert (ord("3") in inputs, ord("4") in inputs) == (False, True)
    with pytest.raises(tl.TokenloomError, match=r"none\.json"):
        removed(recipe(exclude=f"{s3}/none.json"))


def test_the_texts_for_a_tokenizer_lack_what_a_source_excludes():
    assert list(tl.texts(recipe(files="web/a.jsonl", exclude=entry()))) == PAGES[:2] + PAGES[3:]
