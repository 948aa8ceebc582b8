import json
import threading
from concurrent.futures import Future

import pytest
from chat_reference import chat, tokenizer_for

import tokenloom as tl
from tokenloom.preparing import workers
from tokenloom.preparing.own_share import OwnShare


def test_it_takes_all_chunks_until_a_worker_starts_and_then_keeps_level():
    start = Future()
    held = threading.Event()
    own = OwnShare([start])
    own.submit(lambda: held.wait(60))
    assert own.is_next()
    start.set_result(None)
    sent = [Future(), Future()]
    for future in sent:
        assert not own.is_next()
        own.sent(future)
    assert own.is_next()
    sent[0].set_result(None)
    assert not own.is_next()
    held.set()
    own.close()
    assert own.is_next()


@pytest.mark.slow
def test_chats_shared_with_a_worker_give_the_bytes_of_one_thread(tmp_path, monkeypatch):
    records = [{"messages": chat(f"u:Question {number}", f"a:Answer {number}")} for number in range(200)]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    recipe = {"tokenizer": tokenizer_for(), "shard_bytes": 5000, "sources": {"chat": {"files": tmp_path / "a.jsonl"}}}
    monkeypatch.setenv("TOKENLOOM_WORKERS", "1")
    tl.prepare(recipe | {"cache_dir": tmp_path / "alone"})
    turns = []

    def by_turns(self):
        turns.append(len(turns) % 2 == 0)
        return turns[-1]

    monkeypatch.setenv("TOKENLOOM_WORKERS", "2")
    monkeypatch.setattr(workers, "_WORTH_PROCESSES", 1)
    monkeypatch.setattr(OwnShare, "is_next", by_turns)
    tl.prepare(recipe | {"cache_dir": tmp_path / "shared"})
    alone, shared = (
        {path.relative_to(root): path.read_bytes() for path in root.glob("s*/*/*")}
        for root in (tmp_path / "alone", tmp_path / "shared")
    )
    assert len(turns) > 1
    assert alone and alone == shared
