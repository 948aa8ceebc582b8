import errno
import os

import numpy as np
import pytest

from tokenloom.storage.local import LocalPath
from tokenloom.store import npy

PAGE = (2 << 20) // 2  # in tokens
HEADER = npy.HEADER // 2


@pytest.mark.parametrize(
    "sizes", [[0], [PAGE - HEADER], [PAGE - HEADER, 1], [5, 3 * PAGE, 0, 7], [PAGE // 3] * 7], ids=str
)
def test_pieces_of_any_size_make_the_array(tmp_path, sizes):
    tokens = np.random.default_rng(0).integers(1 << 16, size=sum(sizes), dtype=np.uint16)
    writer = npy.Writer(tmp_path / "a.npy", in_blocks=True)
    for piece in np.split(tokens, np.cumsum(sizes)[:-1]):
        writer.append(piece)
    info = writer.finish()
    assert np.array_equal(np.load(tmp_path / "a.npy"), tokens)
    assert npy.fault(LocalPath(tmp_path / "a.npy"), info) is None


@pytest.mark.parametrize("pages", [4, 20])
def test_a_failure_that_only_an_early_sync_sees_is_raised(tmp_path, monkeypatch, pages):
    failures = [OSError(errno.EIO, "Input/output error")]

    def fsync(descriptor):
        if failures:
            raise failures.pop()

    monkeypatch.setattr(os, "fsync", fsync)
    writer = npy.Writer(tmp_path / "a.npy")
    with pytest.raises(OSError, match="Input/output error"):
        writer.append(np.zeros(pages * PAGE, np.uint16))
        writer.finish()
    writer.abandon()
