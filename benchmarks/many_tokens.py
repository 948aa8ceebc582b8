"""A gigabyte of random GPT-2 ids, as a bare file and as a store, built once in a run for the suites that need them.

The corpus will not do: it is too small, and copies of it would share their downloads.
"""

import shutil
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.gpt2 import EOS_ID
from benchmarks.workspace import Workspace

# Files of this size give shards like those that text gives.
FILES, TOKENS_PER_FILE, DOCUMENT = 32, 1 << 24, 1024
TOKENS = FILES * TOKENS_PER_FILE
SEQ_LEN, BATCH_SIZE = 2048, 32


def bare_path(workspace: Workspace) -> Path:
    return workspace.lasting / "many-tokens.bin"


def store_path(workspace: Workspace) -> Path:
    return workspace.lasting / "many-tokens"


def write(workspace: Workspace) -> None:
    import tokenloom as tl
    from tokenloom.storage.local import LocalPath
    from tokenloom.store.copy import copy_store

    if store_path(workspace).exists():
        return
    random, raw = np.random.default_rng(0), Path("raw")
    raw.mkdir()
    workspace.lasting.mkdir(exist_ok=True)
    with bare_path(workspace).open("wb") as bare:
        for number in range(FILES):
            ids = random.integers(EOS_ID, size=TOKENS_PER_FILE, dtype=np.uint16)
            ids[DOCUMENT - 1 :: DOCUMENT] = EOS_ID
            ids.tofile(raw / f"{number:02}.bin")
            bare.write(ids)
    source = {"tokens": {"files": "raw/*.bin", "dtype": "uint16", "separator": EOS_ID}}
    store = tl.prepare({"cache_dir": "cache", "sources": {"many": source}})["many"]["train"]
    copy_store(store._files, LocalPath(store_path(workspace)))
    shutil.rmtree(raw)
    tl.Loader(recipe(store_path(workspace), shuffle="blocks"), tensors="numpy")[0]  # fills numba's cache


def recipe(store: object, **keys: Any) -> dict[str, Any]:
    """With an empty cache in the trial's own folder."""
    sources = {"many": {"store": str(store)}}
    return {"seq_len": SEQ_LEN, "batch_size": BATCH_SIZE, "cache_dir": "cache", "sources": sources} | keys
