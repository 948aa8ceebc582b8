import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "examples"))


@pytest.fixture
def data():
    """A recipe whose rows hold several documents each."""
    records = [{"text": "abcdefghijklmnop"[: 3 + number % 13]} for number in range(60)]
    source = {"records": records, "layout": "pack"}
    return {"tokenizer": "bytes", "seq_len": 32, "batch_size": 4, "sources": {"words": source}}
