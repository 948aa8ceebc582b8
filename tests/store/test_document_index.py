"""Look-ups in a split of many extents give the same for values in any order."""

import numpy as np
from corpora import jsonl, sentences

import tokenloom as tl


def test_scattered_look_ups_equal_those_in_stored_order(tmp_path):
    source = {"files": str(jsonl(tmp_path / "a.jsonl", sentences(400))), "holdout": 0.3}
    recipe = {"tokenizer": "bytes", "seq_len": 8, "batch_size": 1, "shard_bytes": 3000, "sources": {"a": source}}
    lengths = np.array([len(ids) for ids in tl.prepare(recipe)["a"]["train"]])
    starts = np.cumsum(lengths) - lengths
    index = tl.Loader(recipe, tensors="numpy").cursor.run.sources[0].index
    scattered = np.random.default_rng(0).integers(0, len(lengths), 1500)
    documents = np.concatenate([scattered, np.arange(len(lengths)).repeat(8), scattered[:700]])
    assert np.array_equal(index.spans(documents), [starts[documents], lengths[documents]])
    for positions in (starts, starts + lengths - 1):
        assert np.array_equal(index.locate(positions[documents]), documents)
    assert np.array_equal(index.locate(starts[documents] - documents, 1), documents)
