"""The kernel that fills batches, against slicing. It writes several tokens at a time, so the ends of pieces matter."""

import numpy as np
import pytest

from tokenloom.batch import fill
from tokenloom.batch.buffers import Buffers

WIDTH = 83


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.uint32, np.int64])
def test_pieces_of_every_length_at_every_place_in_a_row(dtype):
    tokens = np.random.default_rng(0).integers(np.iinfo(dtype).max, size=200, dtype=dtype)
    rows = [[(3, lead, 0), (100 + lead, count, 5)] for lead in range(1, 10) for count in range(1, 75)]
    offsets, counts, positions = np.array(rows).reshape(-1, 3).T.copy()
    pieces = fill.tabulate(np.zeros_like(offsets), 0, offsets, counts, positions)
    shards, addresses = np.array([[tokens.itemsize, -1]]), np.array([tokens.ctypes.data, 0])
    edges = np.arange(0, len(pieces) + 1, 2)
    result = Buffers().take((3, len(rows), WIDTH))
    result[:] = -1

    fault = fill.fill(result, pieces, edges, shards, addresses, 0, len(rows), fill.NOTHING)

    assert fault == 0
    assert all(plane.flags.c_contiguous and plane.flags.writeable for plane in result)
    for number, row in enumerate(rows):
        places = [offset + i for offset, count, _ in row for i in range(count)]
        padding = WIDTH - len(places)
        assert result[:, number].tolist() == [
            tokens[places].tolist() + [0] * padding,
            tokens[1:][places].tolist() + [fill.IGNORE] * padding,
            [position + i for _, count, position in row for i in range(count)] + list(range(padding)),
        ]
