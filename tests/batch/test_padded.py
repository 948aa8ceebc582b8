"""A format only presents a step: `padded` and `hf` hold the documents and targets that `shifted` does."""

import pickle

import numpy as np
import pytest
import tokenizers
import torch

import tokenloom as tl

pytestmark = pytest.mark.filterwarnings("ignore::tokenloom.TokenloomWarning")
LENGTHS = [3, 9, 2, 5, 21, 4, 4, 7, 2, 3, 12, 6]


def documents(batch):
    """Of the format `shifted`: the row, inputs and targets of each. An empty row gives one without any."""
    found = []
    for row, (ids, targets) in enumerate(zip(batch["input_ids"], batch["targets"], strict=True)):
        length = batch.lengths[row]
        starts = np.flatnonzero(batch["position_ids"][row, :length] == 0)[1:]
        parts = zip(np.split(ids[:length], starts), np.split(targets[:length], starts), strict=True)
        found += [(row, one.tolist(), other.tolist()) for one, other in parts]
    return found


def rows(batch):
    kept = batch.lengths.tolist()
    return [(batch["input_ids"][r, :n].tolist(), batch["shift_labels"][r, :n].tolist()) for r, n in enumerate(kept)]


@pytest.fixture(params=[{"layout": "pack"}, {"isolate": True}, {"layout": "windows"}, {}], ids=str)
def both(corpora, request):
    """Makes a loader in any format, on a rank that has empty rows."""
    sources = {"a": corpora.source(LENGTHS, **request.param), "b": corpora.source([4, 6, 3], 500, **request.param)}
    return lambda format: corpora.loader(sources, seq_len=12, batch_size=7, rank=1, world_size=2, format=format)


def test_each_document_has_a_row_of_its_own(both):
    for packed, padded in zip(both("shifted"), both("padded"), strict=True):
        expected = documents(packed)
        assert rows(padded) == [(ids, targets) for _, ids, targets in expected]
        assert padded.sources == [packed.sources[row] for row, _, _ in expected]
        assert padded["input_ids"].shape[1] == max(1, padded.lengths.max())
        assert padded.num_targets == packed.num_targets
        assert padded.row_bytes.sum() == packed.row_bytes.sum()
        assert (padded["shift_labels"][padded["attention_mask"] == 0] == -100).all()
        # An empty row attends to one position, since a row that attends to none gives NaN.
        assert padded["attention_mask"].sum(axis=1).tolist() == np.maximum(padded.lengths, 1).tolist()
        assert [sum(s.count for s in padded.segments if s.row == r) for r in range(len(expected))] == [
            len(ids) for _, ids, _ in expected
        ]


def test_micro_batches_share_the_rows_and_are_only_as_wide_as_they_need(both):
    for batch in both("padded"):
        micros = batch.split(3)
        assert sorted(row for micro in micros for row in rows(micro)) == sorted(rows(batch))
        assert sum(len(micro.segments) for micro in micros) == len(batch.segments)
        for micro in micros:
            assert micro["input_ids"].shape == (len(micro.lengths), max(1, micro.lengths.max()))
            assert pickle.loads(pickle.dumps(micro)).sources == micro.sources


def test_the_bounds_of_hf_are_where_positions_start_again(both):
    isolated = "segment_ids" in both("shifted")[0]
    for batch in both("hf"):
        for micro in [batch, *batch.split(2)]:
            assert ("cu_seq_lens_q" in micro) == isolated
            if isolated:
                positions = micro["position_ids"].ravel()
                assert micro["cu_seq_lens_q"].tolist() == [*np.flatnonzero(positions == 0), len(positions)]
                assert micro["max_length_k"] == positions.max() + 1


@pytest.mark.parametrize(("format", "pad"), [("hf", 3), ("padded", 3), ("shifted", 0)])
def test_padding_is_the_tokenizers_pad_id(tmp_path, format, pad):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"x": 0, "a": 1, "b": 2, "<pad>": 3}, "x"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"pad_token": "<pad>"}')
    sources = {"s": {"records": ["a b a b", "b a"], "layout": "windows"}}
    recipe = {"tokenizer": str(tmp_path), "seq_len": 3, "batch_size": 2, "shuffle": False, "sources": sources}
    assert tl.Loader(recipe, format=format)[0]["input_ids"].tolist() == [[1, 2, 1], [2, pad, pad]]


@pytest.mark.parametrize("tensors", ["numpy", "torch"])
def test_a_batch_moves_to_a_device_and_keeps_its_attributes(corpora, tensors):
    batch = corpora.loader({"a": corpora.source(LENGTHS, layout="pack")}, format="hf", tensors=tensors)[1]
    moved = batch.to("meta")
    assert moved.step == 1 and moved["use_cache"] is False
    assert [value.is_meta for value in moved.split(2)[1].values() if torch.is_tensor(value)] == [True] * 6
    with pytest.raises(tl.TokenloomError, match="moves to a device"):
        batch.to(torch.float16)
