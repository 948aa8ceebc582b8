import runpy
from pathlib import Path

import pytest

import tokenloom as tl
from tokenloom.select.table import SELECTIONS

# Loaded by path, since this folder has the name of a module of Python's.
NotLonger = runpy.run_path(str(Path(__file__).with_name("toy_selection.py")))["NotLonger"]


@pytest.fixture
def recipe(monkeypatch, tmp_path):
    monkeypatch.setitem(SELECTIONS, "not_longer_than", NotLonger())
    (tmp_path / "a.txt").write_text("".join("x" * n + "\n" for n in (3, 9, 3, 5, 1, 8)))

    def recipe(longest):
        a = {"files": str(tmp_path / "a.txt"), "document": "line", "dedupe": True, "not_longer_than": "b"}
        sources = {"a": a, "b": {"records": ["y" * longest]}}
        return {"tokenizer": "bytes", "seq_len": 4, "batch_size": 2, "sources": sources}

    return recipe


def test_it_narrows_a_store_and_follows_another_source(recipe, encoded):
    def lengths(longest):
        return [len(ids) - 1 for ids in tl.prepare(recipe(longest))["a"]["train"]]

    assert lengths(5) == [3, 5, 1]
    encoded.clear()
    assert lengths(8) == [3, 5, 1, 8]
    assert encoded == [{"text": "y" * 8}]


def test_the_commands_count_it_and_give_its_reason(recipe, run, tmp_path):
    assert run("plan", recipe(5), "--json").json["sources"]["a"]["preparing"]["longer"] == 2
    causes = [run("find", recipe(5), "--record", f"a.txt:{n}", "--json").json["matches"][0]["left_out"] for n in (2, 3)]
    assert [cause["cause"] for cause in causes] == ["longer", "duplicate"]
    assert run("report", recipe(5), "-o", "report.html").status == 0
    assert "Removed by dedupe, not_longer_than" in (tmp_path / "report.html").read_text()
