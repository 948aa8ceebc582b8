"""What machines fetch of a remote store with `shuffle: lanes`. Blocks, windows and lanes are scaled down alike."""

import collections
import json
import random
import shutil

import numpy as np
import pytest

import tokenloom as tl
from tokenloom.batch import background, block_prefetch, builder
from tokenloom.batch.live_blocks import LiveBlocks
from tokenloom.cli import main
from tokenloom.order import pack, shuffles
from tokenloom.storage.remote import Url
from tokenloom.store import npy

BLOCK = 4096


@pytest.fixture
def fetched(monkeypatch):
    """How often each block of tokens was received."""
    monkeypatch.setattr(npy, "BLOCK", BLOCK)
    monkeypatch.setattr(shuffles, "ADDRESS_BITS", 5)
    monkeypatch.setattr(shuffles, "LANE_WINDOW_TOKENS", 512)
    monkeypatch.setattr(pack, "BLOCK", 32)
    # Jobs run at once, so that none is left over when the next machine starts, and the counts never vary.
    monkeypatch.setattr(background.Queue, "add", lambda _, jobs, urgent=False: [job() for job in jobs])
    counts, read = collections.Counter(), Url.read

    def counting(self, start, stop, *rest):
        if self.name == "tokens.npy":
            counts.update((self.text, at) for at in range(start, stop, BLOCK))
        return read(self, start, stop, *rest)

    monkeypatch.setattr(Url, "read", counting)
    return counts


def upload(url, tmp_path, documents, seed=0):
    """Returns the same source as local files."""
    rng, path = random.Random(seed), tmp_path / f"{seed}.jsonl"
    texts = (rng.randbytes(rng.randint(10, 90)).hex() for _ in range(documents))
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    assert not main(["prepare", str(path), "--tokenizer", "bytes", "--out", url])
    return {"files": str(path)}


def serve(recipe, **arguments):
    with tl.Loader(recipe, tensors="numpy", **arguments) as loader:
        return np.stack([batch["input_ids"] for batch in loader])


@pytest.mark.parametrize("layout", ["concat", "pack"])
def test_each_machine_fetches_its_own_part_of_the_store(s3, tmp_path, cache, fetched, layout):
    local = upload(s3, tmp_path, 2500)
    keys = {"tokenizer": "bytes", "seq_len": 256, "batch_size": 16, "shuffle": "lanes"}
    for machine in range(4):
        for rank in (2 * machine, 2 * machine + 1):
            remote, expected = (
                serve(keys | {"sources": {"a": source | {"layout": layout}}}, rank=rank, world_size=8)
                for source in ({"store": s3}, local)
            )
            assert np.array_equal(remote, expected)
        shutil.rmtree(cache / "downloads")
    assert len(fetched) > 50
    assert fetched.total() < 1.5 * len(fetched)


def test_no_block_is_fetched_for_skipped_steps_alone(s3, tmp_path, cache, fetched):
    upload(s3, tmp_path, 2500)
    skipped = [*range(8, 18), *range(30, 70)]
    recipe = {"seq_len": 256, "batch_size": 8, "steps": 90, "shuffle": False, "sources": {"a": {"store": s3}}}
    with tl.Loader(recipe | {"skip_steps": skipped}, tensors="numpy") as loader:
        steps = [batch.step for batch in loader]
        per_block = BLOCK // np.dtype(loader.cursor.run.sources[0].files.manifest.dtype).itemsize
        needed = {(2048 * step + place) // per_block for step in steps for place in (0, 2048)}
        assert len(fetched) == len(needed)
        skipped_rows = loader[50]["input_ids"]
    assert np.array_equal(skipped_rows, serve(recipe)[50])


def test_a_block_of_a_small_share_is_kept_until_it_is_used_up(s3, tmp_path, cache, fetched, monkeypatch):
    """The large source reads more than the cache holds before the small one returns to a lane."""
    monkeypatch.setattr(shuffles, "ADDRESS_BITS", 2)
    monkeypatch.setattr(builder, "_MOST_ROWS", 128)
    monkeypatch.setattr(block_prefetch, "_LOOKAHEAD_TOKENS", 1)
    upload(f"{s3}/large", tmp_path, 15_000)
    upload(f"{s3}/small", tmp_path, 1500, seed=1)
    sources = {"large": {"store": f"{s3}/large"}, "small": {"store": f"{s3}/small", "share": 0.0008}}
    recipe = {"seq_len": 256, "batch_size": 64, "steps": 130, "shuffle": "lanes", "download_bytes": 1 << 20}

    def most_fetches():
        fetched.clear()
        serve(recipe | {"sources": sources})
        shutil.rmtree(cache / "downloads")
        return max(count for (url, _), count in fetched.items() if "/small/" in url)

    assert most_fetches() == 1
    monkeypatch.setattr(LiveBlocks, "see", lambda *_: 0)
    assert most_fetches() > 1


def test_a_block_ages_by_the_rows_of_its_own_stream(monkeypatch):
    monkeypatch.setattr(shuffles.LaneShuffle, "reuse_distance", 10 * 8)
    sources = {"a": {"synthetic": 1000}, "b": {"synthetic": 1000, "share": 0.1}}
    run = tl.Loader(
        {"seq_len": 8, "batch_size": 10, "steps": 99, "shuffle": "lanes", "sources": sources}
    ).cursor.run.order
    live = LiveBlocks(run.streams)
    assert live.see(np.array([7, 8, 9]), np.array([0, 0, 1]), run.plan(0, 0)) == 3
    seen = []
    for step in range(1, 13):
        assert live.see(np.array([7]), np.array([0]), run.plan(step, 0)) == 0
        seen.append(live.blocks.tolist())
    assert seen == [[7, 8, 9]] * 2 + [[7, 9]] * 8 + [[7]] * 2
