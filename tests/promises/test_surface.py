"""Nothing public vanishes. `python -m tests.promises.freeze surface` pins what has been added."""

import pytest
from promises import freeze, surface

import tokenloom as tl


@pytest.mark.parametrize("part", surface.PARTS)
def test_no_public_name_parameter_key_or_flag_has_vanished(part):
    if part == "frameworks":
        pytest.importorskip("lightning")
        pytest.importorskip("transformers")
    pinned = set((freeze.HERE / "public" / f"{part}.txt").read_text().splitlines())
    assert pinned
    assert sorted(pinned - set(surface.PARTS[part]())) == []


def test_errors_warnings_and_batches_keep_their_base_classes():
    assert issubclass(tl.TokenloomError, Exception)
    assert issubclass(tl.TokenloomWarning, UserWarning)
    assert issubclass(tl.Batch, dict)


def test_a_loader_keeps_its_rank_and_world_size():
    recipe = {"seq_len": 4, "batch_size": 2, "sources": {"a": {"synthetic": 100}}}
    with tl.Loader(recipe, rank=1, world_size=2, tensors="numpy") as loader:
        assert (loader.rank, loader.world_size) == (1, 2)
