"""The batch shape of pairs: each side's keys under its own prefix, row for row and of equal width."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from tokenloom.arrays import Ints, bounds
from tokenloom.batch import fill
from tokenloom.batch.sequences import SequenceFormatter, Sequences
from tokenloom.batch.shape import Formatter, Presentation
from tokenloom.batch.tokens import Located
from tokenloom.batch.unpacked import Unpacked

_SIDES = ("chosen_", "rejected_")


class PairShape(Sequences):
    """Two sequences in each row."""

    sides = _SIDES
    answers = frozenset(side + key for side in _SIDES for key in Sequences.answers)
    rows_key = "chosen_input_ids"

    def formatter(self, presentation: Presentation) -> Formatter:
        return PairFormatter(self, presentation)


class PairFormatter(SequenceFormatter):
    """Writes each side as a batch of sequences."""

    def _unpack(self, pieces: Ints, edges: Ints) -> tuple[Unpacked, Ints]:
        return Unpacked.of_whole_rows(pieces, edges)

    def _arrays(self, located: Located, start: int, stop: int, width: int, items: float) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for side, own in _sides(located, start, stop):
            arrays = super()._arrays(own, 0, stop - start, width, items)
            found |= {side + key: value for key, value in arrays.items() if key != "num_items_in_batch"}
        return found

    def _bounds(self, located: Located, start: int, stop: int, width: int) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for side, own in _sides(located, start, stop):
            keys = super()._bounds(own, 0, stop - start, width)
            found |= {side + key: value for key, value in keys.items()}
        return found


def _sides(located: Located, start: int, stop: int) -> Iterator[tuple[str, Located]]:
    edges = located.edges[start : stop + 1]
    pieces = located.pieces[edges[0] : edges[-1]]
    # A row that is not empty has exactly two segments.
    is_chosen = np.cumsum(pieces[:, fill.POSITION] == 0) % 2 == 1
    for side, taken in zip(_SIDES, (is_chosen, ~is_chosen), strict=True):
        yield side, replace(located, pieces=pieces[taken], edges=bounds(taken)[edges - edges[0]])
