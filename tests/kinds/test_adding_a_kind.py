import ast
from pathlib import Path

import pytest
from kinds.toy_kind import Series

import tokenloom as tl
from tokenloom.kinds.table import KINDS
from tokenloom.store import npy

RECORDS = [{"readings": [n / 2] * (n + 1)} for n in range(12)]
EXPECTED = [(n + 1, n / 2 * (n + 1)) for n in range(12)]


@pytest.fixture
def series(monkeypatch):
    monkeypatch.setitem(KINDS, "series", Series())


def recipe(**source):
    return {"tokenizer": "bytes", "batch_size": 4, "shard_bytes": 512, "sources": {"s": source}}


def rows(keys, world_size=1):
    loaders = [tl.Loader(keys, rank=rank, world_size=world_size, tensors="numpy") for rank in range(world_size)]
    found = [row for loader in loaders for batch in loader for row in zip(batch["count"], batch["sum"], strict=True)]
    return sorted(row for row in found if row[0])


def test_it_is_detected_and_served_on_any_ranks(series):
    assert rows(recipe(records=RECORDS)) == rows(recipe(records=RECORDS), 2) == EXPECTED
    batch = tl.Loader(recipe(records=RECORDS), tensors="numpy")[0]
    assert list(batch.inputs) == ["count"]
    assert [len(part["sum"]) for part in batch.split(2)] == [2, 2]
    assert [segment.line for segment in batch.segments] == batch["count"].tolist()


def test_its_keys_are_checked_and_shape_the_store(series):
    assert rows(recipe(records=RECORDS, scale=2)) == [(count, 2 * total) for count, total in EXPECTED]
    with pytest.raises(tl.TokenloomError, match=r"sources\.s\.scale: should be a valid number"):
        tl.Recipe(**recipe(records=RECORDS, scale="much"))
    with pytest.raises(tl.TokenloomError, match='"scale" means nothing to kind: text'):
        tl.prepare(recipe(records=["a text"], kind="text", scale=2))


def test_without_its_line_in_the_table_it_is_unknown():
    with pytest.raises(tl.TokenloomError, match='unknown key "scale"'):
        tl.Recipe(**recipe(records=RECORDS, scale=2))
    with pytest.raises(tl.TokenloomError, match="kind: should be one of text, chat"):
        tl.Recipe(**recipe(records=RECORDS, kind="series"))


def test_an_edited_column_is_an_edited_past(series):
    loader = tl.Loader(recipe(records=RECORDS))
    loader.seek(1)
    tl.Loader(recipe(records=RECORDS) | {"shard_bytes": 1 << 20}).load_state_dict(loader.state_dict())
    with pytest.raises(tl.TokenloomError, match="data of"):
        tl.Loader(recipe(records=[{"readings": [7]}, *RECORDS[1:]])).load_state_dict(loader.state_dict())


def test_the_commands_take_it(series, run, tmp_path):
    keys = recipe(records=RECORDS, sample=9)
    assert run("plan", keys, "--json").json["run"]["served"]["rows"] == 12
    assert run("report", keys, "-o", "report.html").status == 0
    assert "Batches of 4 series of readings" in (tmp_path / "report.html").read_text()
    assert run("prepare", keys, "--out", "frozen").status == 0
    assert rows(recipe(store="frozen")) == rows(keys)


def test_a_remote_column_is_fetched_by_block(series, run, s3, cache, monkeypatch):
    monkeypatch.setattr(npy, "BLOCK", 64)
    assert run("prepare", recipe(records=RECORDS) | {"shard_bytes": 1 << 20}, "--out", s3).status == 0
    tl.Loader(recipe(store=s3), batch_size=1)[0]
    first = len(list((cache / "downloads").glob("*.[0-9]*")))
    assert rows(recipe(store=s3)) == EXPECTED
    assert 0 < first < 4 < len(list((cache / "downloads").glob("*.[0-9]*")))


def test_no_code_outside_kinds_names_one():
    """`text` and `ids` are left out of the words, since they also name a file format, fields and arrays."""
    of_others = {"grpo.py": {"prompts"}}  # an argument of TRL's reward functions
    root, names, found = Path(tl.__file__).parent, set(KINDS), []
    for file in set(root.rglob("*.py")) - set((root / "kinds").rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_bytes())):
            imported = (node.module or "").split(".") if isinstance(node, ast.ImportFrom) else []
            is_word = isinstance(node, ast.Constant) and node.value in names - {"text", "ids"} - of_others.get(
                file.name, set()
            )
            if is_word or (imported[1:2] == ["kinds"] and names.intersection(imported)):
                found.append(f"{file.name}:{node.lineno}")
    assert not found
