"""Sizes that cannot be served are refused with advice that works, and those below the limits take bounded memory."""

import re
import tracemalloc

import pytest
from counting import plain, served

import tokenloom as tl

KEYS = {"seq_len": 8, "batch_size": 4, "sources": {"a": {"synthetic": 1000}}}


def loader(**keys):
    return tl.Loader(KEYS | keys, tensors="numpy")


@pytest.mark.parametrize(
    ("keys", "place"),
    [
        ({"batch_size": 4_000_000}, "batch_size"),
        ({"steps": 9, "phases": [{"from_step": 5, "batch_size": 4_000_000}]}, "phases.0.batch_size"),
    ],
)
def test_a_step_of_millions_of_rows_is_refused_before_any_file_is_read(keys, place):
    with pytest.raises(tl.TokenloomError, match=f"{place}: a step has at most 1,048,576 rows .* divide it by seq_len"):
        loader(sources="missing.jsonl", **keys)


@pytest.mark.parametrize("length", [{"steps": 9}, {"epochs": 1}], ids=["full rows", "empty rows"])
def test_a_batch_of_too_many_tokens_is_refused_and_more_ranks_serve_it(length):
    keys = KEYS | {"batch_size": 1 << 19, "seq_len": 1024} | length
    with pytest.raises(tl.TokenloomError, match=r"the limit is 268,435,456.* more ranks"):
        loader(**keys)[0]
    assert tl.Loader(keys, rank=0, world_size=1024, tensors="numpy")[0]["input_ids"].shape == (512, 1024)


def test_a_million_epochs_are_refused_and_steps_serve_as_many():
    with pytest.raises(tl.TokenloomError, match=r"epochs: a run has at most 100,000 .* steps: forever"):
        loader(epochs=1_000_000)
    assert loader(steps="forever")[125 * 10**6 // 4].epoch == 10**6


def test_a_group_of_too_many_rows_is_refused_and_the_advised_bucket_works():
    keys = {"steps": 9, "phases": [{"from_step": 1, "batch_size": 16}]}
    with pytest.raises(tl.TokenloomError, match="bucket: at most 1,048,576 rows") as refusal:
        loader(bucket="1e7", **keys)
    advised = re.search(r"Set bucket: (\d+)", str(refusal.value))[1]
    assert len(served(loader(bucket=int(advised), **keys))) == 9


def test_any_bucket_sorts_a_small_epoch_whole():
    assert served(loader(bucket="1e7")) == served(loader(bucket=32))


def test_a_large_group_of_packed_rows_is_located_a_few_steps_at_a_time():
    sources = {"a": {"records": [str(n) for n in range(5000)], "layout": "pack"}}
    keys = {"tokenizer": "bytes", "seq_len": 256, "steps": "forever", "bucket": 20_000, "sources": sources}
    expected = plain(loader(**keys)[7])
    tracemalloc.start()
    try:
        assert plain(loader(**keys)[7]) == expected
        assert tracemalloc.get_traced_memory()[1] < 40e6  # the pieces of the whole group would take over 200 MB
    finally:
        tracemalloc.stop()
