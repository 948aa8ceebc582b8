"""Nothing public vanishes. `python -m tests.promises.freeze surface` pins what has been added."""

import re

import pytest
from promises import freeze, surface

import tokenloom as tl


def is_kept(line, present):
    """A needed parameter may get a default, if it keeps its name and its place."""
    if line in present or not (call := re.fullmatch(r"(\S+)\((.+)\)", line)):
        return line in present
    *before, last = call[2].split(", ")
    optional = re.compile(rf"{re.escape(call[1])} takes {last}=.* at {len(before)}")
    return any(map(optional.fullmatch, present)) and is_kept(f"{call[1]}({', '.join(before)})", present)


def test_a_parameter_may_get_a_default_but_no_other_name_or_place():
    assert is_kept("f(a, b)", {"f(a)", "f takes b=None at 1"})
    for present in ({"f(a)"}, {"f(a)", "f takes c=None at 1"}, {"f(a)", "f takes b=None at 2"}, {"f(a, b, c)"}):
        assert not is_kept("f(a, b)", present)


@pytest.mark.parametrize("part", surface.PARTS)
def test_no_public_name_parameter_key_or_flag_has_vanished(part):
    if part == "frameworks":
        pytest.importorskip("lightning")
        pytest.importorskip("transformers")
    pinned = set((freeze.HERE / "public" / f"{part}.txt").read_text().splitlines())
    assert pinned
    present = set(surface.PARTS[part]())
    assert sorted(line for line in pinned if not is_kept(line, present)) == []


def test_errors_warnings_and_batches_keep_their_base_classes():
    assert issubclass(tl.TokenloomError, Exception)
    assert issubclass(tl.TokenloomWarning, UserWarning)
    assert issubclass(tl.Batch, dict)


def test_a_loader_keeps_its_rank_and_world_size():
    recipe = {"seq_len": 4, "batch_size": 2, "sources": {"a": {"synthetic": 100}}}
    with tl.Loader(recipe, rank=1, world_size=2, tensors="numpy") as loader:
        assert (loader.rank, loader.world_size) == (1, 2)
