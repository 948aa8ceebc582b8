"""A store of ten million documents, built once in a run for the suites that need it.

Their lengths are log-normal, with a mean of about 40 byte tokens and a tail past 2048.
"""

import shutil
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.workspace import Workspace

DOCUMENTS, FILES = 10_000_000, 20


def store_path(workspace: Workspace) -> Path:
    return workspace.lasting / "many-documents"


def write_store(workspace: Workspace) -> None:
    import tokenloom as tl

    if store_path(workspace).exists():
        return
    random, raw = np.random.default_rng(0), Path("raw")
    raw.mkdir()
    for number in range(FILES):
        ends = np.cumsum(2 + random.lognormal(3.1, 1, DOCUMENTS // FILES).astype(np.int64))
        text = np.full(ends[-1], ord("a"), np.uint8)
        text[ends - 1] = ord("\n")
        text.tofile(raw / f"{number:02}.txt")
    source = {"files": str(raw), "document": "line", "bos": True}
    store = tl.prepare({"tokenizer": "bytes", "cache_dir": "cache", "sources": {"many": source}})["many"]["train"]
    assert len(store) == DOCUMENTS
    shutil.rmtree(raw)
    # As `prepare --out` lays it out, without the time of a copy. Apart from its cache, it can meet an empty one.
    workspace.lasting.mkdir(exist_ok=True)
    for part in ("shards", "tokenizers"):
        shutil.move(store._files.root.as_path() / part, store._files.path.as_path() / part)
    shutil.move(store._files.path.as_path(), store_path(workspace))


def source(workspace: Workspace, **keys: Any) -> dict[str, Any]:
    return {"store": str(store_path(workspace))} | keys


def load_kernels(**keys: Any) -> None:
    """Serves a batch of a few documents with these source keys, so that numba has compiled what they need."""
    import tokenloom as tl

    records = [{"text": "a" * length} for length in range(1, 99)]
    sources = {"few": {"records": records} | keys, "rest": {"synthetic": 9999}}
    recipe = {"tokenizer": "bytes", "seq_len": 64, "batch_size": 8, "cache_dir": "few", "sources": sources}
    tl.Loader(recipe, tensors="numpy", steps="forever")[1000]
