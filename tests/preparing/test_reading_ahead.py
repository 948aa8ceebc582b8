"""Blocks are parsed while the tokenizer's engine is being built."""

from concurrent.futures import Future

import pytest
from corpora import jsonl, origins, sentences, texts, train

import tokenloom as tl
from tokenloom.preparing import workers
from tokenloom.tokenizer.byte import ByteTokenizer

TEXTS = sentences(400)


@pytest.fixture(params=[3, 1000], ids=["ready midway", "never ready"])
def parsed_early(request, monkeypatch):
    """For each block, whether the engine was still being built. It is ready after so many blocks."""
    engine, seen, submit = Future(), [], workers.Workers.submit

    def watched(self, *block):
        seen.append(self.held_up)
        if len(seen) == request.param:
            engine.set_result(None)
        return submit(self, *block)

    monkeypatch.setattr(workers, "_WORTH_WARMING", 0)
    monkeypatch.setattr(ByteTokenizer, "warm_up", lambda self: engine)
    monkeypatch.setattr(workers.Workers, "submit", watched)
    return seen


@pytest.mark.parametrize("limit", [None, 333])
def test_the_store_is_the_same(tmp_path, parsed_early, limit):
    store = train(files=jsonl(tmp_path / "a.jsonl", TEXTS), shard_bytes=1000, limit=limit)
    assert texts(store) == TEXTS[:limit]
    assert origins(store) == [("a.jsonl", line + 1) for line in range(limit or 400)]
    assert parsed_early[0]


def test_a_bad_record_keeps_its_line(tmp_path, parsed_early):
    path = jsonl(tmp_path / "a.jsonl", TEXTS[:40])
    path.write_bytes(path.read_bytes() + b"{broken\n")
    with pytest.raises(tl.TokenloomError, match=r"a\.jsonl:41: not valid JSON"):
        train(files=path, shard_bytes=1000)
    assert parsed_early[0]
