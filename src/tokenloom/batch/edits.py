"""What a batch remembers of the loader's `transform`, where that overrules the plan of its step."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tokenloom.batch import slicing


@dataclass(frozen=True)
class Edits:
    """The figures of a transformed batch, which its micro-batches share."""

    num_targets: int
    has_other_targets: bool
    """Whether targets were added or removed, so that the stored text is not what lies under them."""
    has_other_bounds: bool
    """Whether the bounds of sequences were changed, so that those of a micro-batch do not follow from its rows."""


def divide_bounds(batch: dict[str, Any], sides: tuple[str, ...], micros: Sequence[dict[str, Any]]) -> None:
    """Gives micro-batches of consecutive positions their parts of the batch's own bounds of sequences."""
    for side, end in itertools.product(sides, "qk"):
        key = f"{side}cu_seq_lens_{end}"
        if batch.get(key) is None:
            continue
        edges = np.array(batch[key].tolist(), np.int32)
        start = 0
        for micro in micros:
            rows, width = micro[f"{side}input_ids"].shape
            stop = start + rows * width
            inside = edges[(start < edges) & (edges < stop)] - start
            own = np.concatenate([[0], inside, [stop - start]]).astype(np.int32)
            micro[key] = slicing.like(batch[key], own)
            if (longest := f"{side}max_length_{end}") in micro:
                micro[longest] = int(np.diff(own).max())
            start = stop
