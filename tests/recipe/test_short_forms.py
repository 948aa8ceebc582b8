"""Data needs no recipe."""

import json

import pytest
from training import write

import tokenloom as tl

CHATS = [{"prompt": f"Hi {n}", "completion": "Yo" * n} for n in range(1, 30)]
KEYS = {"tokenizer": "bytes", "seq_len": 128, "batch_size": 2}


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "d/chat.jsonl", CHATS)
    (tmp_path / "chat.json").write_text(json.dumps(CHATS))


@pytest.mark.parametrize("path", ["d/chat.jsonl", "chat.json", "d", "d/*.jsonl"])
def test_a_path_is_a_source_and_a_recipe(tmp_path, path):
    expected = tl.Loader(KEYS | {"sources": {"data": {"records": CHATS}}}).fingerprint
    for sources in (path, [path], {"data": path}, tmp_path / path):
        assert tl.Loader(KEYS | {"sources": sources}).fingerprint == expected
    assert tl.Loader(path, **KEYS).fingerprint == expected
    assert tl.Loader(path, holdout=0.3, **KEYS).splits == ["train", "validation"]


def test_flags_reach_a_source_that_is_only_a_path(run):
    found = run("prepare", KEYS | {"sources": "chat.json"}, "--limit", 3, "--json").json
    assert found["sources"]["data"]["counts"]["records"] == 3


def test_show_needs_no_sizes(run, tmp_path):
    write(tmp_path / "long.jsonl", [{"prompt": "Hi", "completion": "Y" * 2000}])
    shown = run("show", "long.jsonl", "--tokenizer", "bytes", "--full")
    assert (shown.status, shown.out.count("Y"), "batch_size 4 and seq_len 20" in shown.err) == (0, 2000, True)
