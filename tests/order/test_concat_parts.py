"""Parts of `concat`'s rows, and the inverse that says where in its rows a stretch of a document lies."""

import numpy as np
import pytest

from tokenloom.arrays import bounds
from tokenloom.order.concat import Concat
from tokenloom.order.layout import LayoutContext


class Lengths:
    """Documents that are only their lengths and a flag for each token."""

    def __init__(self, lengths, flags=None):
        self.edges = bounds(lengths)
        self.count = len(lengths)
        self.tokens = int(self.edges[-1])
        self.masked = flags is not None
        self._trained = bounds(flags) if self.masked else None

    def spans(self, documents):
        return self.edges[documents], self.edges[documents + 1] - self.edges[documents]

    def locate(self, positions, less=0):
        return np.searchsorted(self.edges - less * np.arange(self.count + 1), positions, "right") - 1

    def trained(self, positions):
        return self._trained[positions]


def concat(seed, isolated, masked, shuffle):
    random = np.random.default_rng(seed)
    lengths = random.integers(1, 30, 12)
    flags = random.random(lengths.sum()) < 0.1
    flags[bounds(lengths)[:-1]] = False
    setting = LayoutContext(
        name="a",
        documents=Lengths(lengths, flags if masked else None),
        seq_len=12,
        seed=seed,
        shuffle=shuffle,
        varies=True,
        cached=lambda _, build: build(lambda size: np.empty(size, np.int64)),
    )
    return Concat(setting, isolated)


def positions(spans, rows):
    found = [[] for _ in range(rows)]
    for row, start, count in zip(spans.row, spans.start, spans.count, strict=True):
        found[row] += range(start, start + count)
    return found


@pytest.mark.parametrize("shuffle", [True, "documents"])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("isolated", [False, True])
def test_parts_and_their_inverse_agree_with_whole_rows(isolated, masked, shuffle):
    for seed in range(6):
        layout = concat(seed, isolated, masked, shuffle)
        rows = np.arange(layout.rows)
        passes = np.full(layout.rows, seed)
        whole = positions(layout.spans(passes, rows), layout.rows)
        for start in (0, 4, 8):
            part = layout.spans_within(passes, rows, np.full_like(rows, start), np.full_like(rows, 4))
            assert (part.count > 0).all()
            assert positions(part, layout.rows) == [row[start : start + 4] for row in whole]
        for start, stop in zip(layout.documents.edges, layout.documents.edges[1:], strict=False):
            held = [p for row, low, high in layout.inputs_holding(seed, start, stop) for p in whole[row][low:high]]
            assert held == [p for row in whole for p in row if start <= p < stop]
