import os

import pytest

from tokenloom.kinds.text.encoder import TextEncoder


@pytest.fixture(autouse=True)
def unsynced(monkeypatch):
    """These tests write thousands of tiny shards, and none of them cuts the power."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture
def encoded(monkeypatch):
    """The records that this process has tokenized."""
    seen, encode = [], TextEncoder.encode

    def watched(self, records):
        seen.extend(records)
        return encode(self, records)

    monkeypatch.setattr(TextEncoder, "encode", watched)
    return seen
