"""The kernel copies a row in stretches of 256 tokens."""

import numpy as np
import pytest

import tokenloom as tl


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32", "int64"])
@pytest.mark.parametrize("seq_len", [255, 256, 257, 513, 2048])
def test_a_long_row_is_copied_whole(tmp_path, dtype, seq_len):
    ids = np.random.default_rng(0).integers(min(np.iinfo(dtype).max, 100_000), size=4 * seq_len).astype(dtype)
    np.save(tmp_path / "a.npy", ids)
    recipe = {"seq_len": seq_len, "batch_size": 4, "shuffle": False, "sources": {"s": {"tokens": tmp_path / "a.npy"}}}
    (batch,) = tl.Loader(recipe, tensors="numpy")
    assert np.array_equal(batch["input_ids"].ravel(), ids)
    assert np.array_equal(batch["targets"].ravel(), np.roll(ids, -1))
    assert (batch["position_ids"] == np.arange(seq_len)).all()
