"""The keys of each format, made from filled planes. A format only presents a step: its targets are the same in all."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from tokenloom.arrays import bounds
from tokenloom.batch import fill, padding
from tokenloom.batch.tokens import FLAT, Located, TokenReader
from tokenloom.batch.unpacked import Unpacked

FORMATS = ("shifted", "hf", "flat", "padded")
Labels = Literal["shifted", "aligned", "none"]


@dataclass(frozen=True)
class Presentation:
    """A format, and what a model or a trainer needs of it."""

    format: str
    pad_id: int = 0
    bounds: bool = True
    """Whether `hf` has the bounds of its sequences, where documents are isolated."""
    labels: Labels = "shifted"
    """`aligned` is for a model that takes the mean over labels as they stand, which is right for a whole step only."""


class Formatter:
    _unpack = staticmethod(Unpacked.of_documents)

    def __init__(self, reader: TokenReader, presentation: Presentation, isolated: bool) -> None:
        self._reader, self._format, self._labels = reader, presentation.format, presentation.labels
        self._pad_id, self._masked = presentation.pad_id, self._format == "padded"
        self._extra = fill.LABELS if self._format != "shifted" else fill.SEGMENTS if isolated else fill.NOTHING
        self.has_row_bounds = self._format == "hf" and isolated and presentation.bounds

    def arrays(self, located: Located, start: int, stop: int, width: int, items: float) -> dict[str, Any]:
        """Rows start:stop as views of one array, which is not written again while the caller holds any of them."""
        result = self._reader.fill(located, start, stop, FLAT if self._format == "flat" else width, self._extra)
        if self._extra != fill.LABELS:
            arrays = {"input_ids": result[0], "targets": result[1], "position_ids": result[2]}
            if self._extra == fill.SEGMENTS:
                arrays["segment_ids"] = result[3]
            return arrays
        found = {
            "input_ids": result[0],
            "shift_labels": result[1],
            "labels": result[3],
            "attention_mask" if self._masked else "position_ids": result[2],
            "use_cache": False,
            "num_items_in_batch": items,
        }
        if self._labels == "aligned":
            result[3] = result[1]
        elif self._labels == "none":
            del found["labels"]
        pieces, edges = located.pieces, located.edges
        if self._format == "flat":
            return found | padding.flat_bounds(pieces[edges[start] : edges[stop]], result.shape[2])
        if self._pad_id or self._masked:
            padding.pad(result, pieces, edges, start, self._pad_id, self._masked)
        return found | padding.row_bounds(pieces, edges, start, stop, width) if self.has_row_bounds else found

    def unpacked(self, located: Located, start: int, stop: int, items: float) -> tuple[dict[str, Any], Unpacked]:
        """For the format `padded`."""
        rows, edges = self._unpack(located.pieces, located.edges[start : stop + 1])
        return self.arrays(replace(located, edges=edges), 0, len(edges) - 1, rows.width, items), rows

    def row_bounds(self, located: Located, start: int, stop: int, width: int) -> dict[str, Any]:
        return padding.row_bounds(located.pieces, located.edges, start, stop, width)


class PairFormatter(Formatter):
    """Each side's keys under its own prefix, row for row and of equal width."""

    _unpack = staticmethod(Unpacked.of_pairs)

    def arrays(self, located: Located, start: int, stop: int, width: int, items: float) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for side, own in _sides(located, start, stop):
            arrays = super().arrays(own, 0, stop - start, width, items)
            found |= {side + key: value for key, value in arrays.items() if key != "num_items_in_batch"}
        return found

    def row_bounds(self, located: Located, start: int, stop: int, width: int) -> dict[str, Any]:
        return {
            side + key: value
            for side, own in _sides(located, start, stop)
            for key, value in padding.row_bounds(own.pieces, own.edges, 0, stop - start, width).items()
        }


def _sides(located: Located, start: int, stop: int) -> Iterator[tuple[str, Located]]:
    edges = located.edges[start : stop + 1]
    pieces = located.pieces[edges[0] : edges[-1]]
    # A row that is not empty has exactly two segments.
    is_chosen = np.cumsum(pieces[:, fill.POSITION] == 0) % 2 == 1
    for side, taken in (("chosen_", is_chosen), ("rejected_", ~is_chosen)):
        yield side, replace(located, pieces=pieces[taken], edges=bounds(taken)[edges - edges[0]])
