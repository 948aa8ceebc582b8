"""The keys of each format, made from filled planes."""

from dataclasses import replace
from typing import Any

import numpy as np

from tokenloom.arrays import Ints, bounds
from tokenloom.batch import fill
from tokenloom.batch.tokens import FLAT, Located, TokenReader

FORMATS = ("shifted", "hf", "flat")


class Formatter:
    def __init__(self, reader: TokenReader, name: str, segmented: bool) -> None:
        self._reader, self._hf, self._flat = reader, name != "shifted", name == "flat"
        self._extra = fill.LABELS if self._hf else fill.SEGMENTS if segmented else fill.NOTHING

    def arrays(self, located: Located, start: int, stop: int, width: int, items: float) -> dict[str, Any]:
        """Rows start:stop as views of one array, which is not written again while the caller holds any of them."""
        result = self._reader.fill(located, start, stop, FLAT if self._flat else width, self._extra)
        if not self._hf:
            arrays = {"input_ids": result[0], "targets": result[1], "position_ids": result[2]}
            if self._extra == fill.SEGMENTS:
                arrays["segment_ids"] = result[3]
            return arrays
        found = {
            "input_ids": result[0],
            "shift_labels": result[1],
            "labels": result[3],
            "position_ids": result[2],
            "use_cache": False,
            "num_items_in_batch": items,
        }
        if self._flat:
            found |= _sequences(located.pieces[located.edges[start] : located.edges[stop]], result.shape[2])
        return found


class PairFormatter(Formatter):
    """Each side's keys under its own prefix, row for row and of equal width."""

    def arrays(self, located: Located, start: int, stop: int, width: int, items: float) -> dict[str, Any]:
        edges = located.edges[start : stop + 1]
        pieces = located.pieces[edges[0] : edges[-1]]
        # A row that is not empty has exactly two segments.
        is_chosen = np.cumsum(pieces[:, fill.POSITION] == 0) % 2 == 1
        found: dict[str, Any] = {}
        for name, taken in (("chosen", is_chosen), ("rejected", ~is_chosen)):
            own = replace(located, pieces=pieces[taken], edges=bounds(taken)[edges - edges[0]])
            arrays = super().arrays(own, 0, stop - start, width, items)
            found |= {f"{name}_{key}": value for key, value in arrays.items() if key != "num_items_in_batch"}
        return found


def _sequences(pieces: Ints, width: int) -> dict[str, Any]:
    starts = np.cumsum(pieces[:, fill.COUNT]) - pieces[:, fill.COUNT]
    edges = np.append(starts[pieces[:, fill.POSITION] == 0] if len(pieces) else [0], width).astype(np.int32)
    longest = int(np.diff(edges).max())
    return {"cu_seq_lens_q": edges, "cu_seq_lens_k": edges.copy(), "max_length_q": longest, "max_length_k": longest}
