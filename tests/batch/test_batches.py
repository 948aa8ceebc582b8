import copy
import pickle

import numpy as np
import pytest
from counting import plain

import tokenloom as tl

HF = {"input_ids", "shift_labels", "labels", "position_ids", "use_cache", "num_items_in_batch"}
FLAT = HF | {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"}


@pytest.fixture
def packed(corpora):
    return {"a": corpora.source([4, 3, 7, 6, 9, 8, 2], layout="pack")}


@pytest.mark.parametrize(
    ("format", "isolate", "keys"),
    [
        ("shifted", False, {"input_ids", "targets", "position_ids"}),
        ("shifted", True, {"input_ids", "targets", "position_ids", "segment_ids"}),
        ("hf", False, HF),
        ("hf", True, FLAT),
        ("padded", True, HF - {"position_ids"} | {"attention_mask"}),
        ("flat", True, FLAT),
    ],
)
def test_a_format_has_its_keys_as_contiguous_arrays(corpora, format, isolate, keys):
    batch = corpora.loader({"a": corpora.source([5, 9, 20], isolate=isolate)}, format=format)[0]
    assert batch.keys() == keys
    for name, value in batch.items():
        if isinstance(value, np.ndarray):
            assert value.dtype == (np.int32 if name.startswith("cu_") else np.int64)
            assert value.flags.c_contiguous
            assert value.flags.writeable
        else:
            assert type(value) in (bool, int, float)


def test_attributes_say_what_is_in_each_row(corpora, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "héé"}\n\n{"text": "ab"}\n', encoding="utf-8")
    sources = {"a": {"files": str(tmp_path / "a.jsonl")}}
    batch = corpora.loader(sources, tokenizer="bytes", seq_len=4, shuffle=False, rank=1, world_size=2)[0]
    assert (batch.step, batch.epoch, batch.num_targets, batch.num_bytes) == (0, 0, 9, 7)
    assert (batch.sources, batch.lengths.tolist()) == (["a", None], [4, 0])
    found = [(s.row, s.source, s.document, s.start, s.count, s.line) for s in batch.segments]
    assert found == [(0, "a", 0, 4, 2, 1), (0, "a", 1, 0, 2, 3)]
    assert all(segment.file.endswith("a.jsonl") for segment in batch.segments)


def test_synthetic_rows_have_no_file_and_no_bytes(corpora):
    batch = corpora.loader({"a": {"synthetic": 10**6}}, tokenizer=None, seq_len=150_000, shuffle=False)[0]
    assert (batch["input_ids"] == 1).all()
    assert (batch["targets"] == 1).all()
    assert (batch["position_ids"] == np.arange(150_000)).all()
    assert (batch.segments[0].file, batch.segments[0].line) == (None, None)
    with pytest.raises(tl.TokenloomError, match="needs a tokenizer"):
        batch.num_bytes  # noqa: B018


@pytest.mark.parametrize("format", ["hf", "flat"])
@pytest.mark.parametrize("parts", [1, 2, 3, np.int64(4)])
def test_micro_batches_make_up_the_batch(corpora, packed, format, parts):
    batch = corpora.loader(packed, format=format)[0]
    micro = batch.split(parts)
    assert len(micro) == parts
    for name in ("input_ids", "shift_labels", "position_ids"):
        assert np.concatenate([part[name] for part in micro], int(format == "flat")).tolist() == batch[name].tolist()
    assert {part["num_items_in_batch"] for part in micro} == {batch.num_targets}
    assert [length for part in micro for length in part.lengths] == batch.lengths.tolist()
    assert all(part.segments[0].row == 0 for part in micro)
    for wrong in (0, 5, 1.5):
        with pytest.raises(tl.TokenloomError, match="1 to 4 parts"):
            batch.split(wrong)


def test_a_batch_can_be_copied_and_pickled(corpora, packed):
    batch = corpora.loader(packed)[0]
    assert copy.copy(batch).segments == batch.segments
    for other in (pickle.loads(pickle.dumps(batch)), copy.deepcopy(copy.deepcopy(batch))):
        assert plain(other) == plain(batch)
        assert (other.step, other.epoch, other.num_targets, other.sources) == (0, 0, batch.num_targets, batch.sources)
        assert other.lengths.tolist() == batch.lengths.tolist()
        with pytest.raises(tl.TokenloomError, match=r"loader\[0\]"):
            other.split(2)
    assert plain(pickle.loads(pickle.dumps(type(batch)(batch.items())))) == plain(batch)


@pytest.mark.parametrize("format", ["shifted", "flat"])
def test_torch_is_the_default_and_equals_numpy(corpora, packed, format):
    torch = pytest.importorskip("torch")
    batch = corpora.loader(packed, format=format, tensors=None)[0]
    assert batch["input_ids"].dtype == torch.int64
    assert plain(batch) == plain(corpora.loader(packed, format=format)[0])


def test_every_way_of_getting_a_batch_moves_it_off_the_cpu(corpora, packed):
    torch = pytest.importorskip("torch")
    loader = corpora.loader(packed, format="flat", steps=5, tensors=None, device="meta")
    for batch in [*loader, loader[3], *loader[3].split(2)]:
        assert {value.device.type for value in batch.values() if torch.is_tensor(value)} == {"meta"}


def test_an_unknown_device_is_refused(corpora, packed):
    pytest.importorskip("torch")
    with pytest.raises(tl.TokenloomError, match="device='gpu' cannot be used"):
        corpora.loader(packed, tensors="torch", device="gpu")
