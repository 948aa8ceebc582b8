import json

import pytest

from tokenloom.store.foreign import file


@pytest.fixture
def small_pieces(monkeypatch):
    """So that small files cross every edge that large ones do."""
    monkeypatch.setattr(file, "TOKENS_AT_ONCE", 20)
    monkeypatch.setattr(file, "ENTRIES_AT_ONCE", 5)


@pytest.fixture
def text(tmp_path):
    """A recipe of text that we tokenize, in several shards."""
    lines = [json.dumps({"text": f"document {number} " + "ab" * (number % 23)}) for number in range(60)]
    (tmp_path / "web.jsonl").write_text("\n".join(lines))
    source = {"files": str(tmp_path / "web.jsonl")}
    return {"tokenizer": "bytes", "seq_len": 16, "batch_size": 4, "shard_bytes": 1024, "sources": {"web": source}}
