"""Reads the weights of records, turns and blocks, and carries them from characters to tokens."""

import contextlib
import itertools
import math
from typing import Any

import numpy as np

from tokenloom.errors import BadRecord
from tokenloom.kinds.unused_fields import flag_of
from tokenloom.read.names import squashed

Span = tuple[int, int]
Weighted = tuple[int, int, float]
"""A start, a stop, and the weight of what lies between them."""

WEIGHTED = "with weights other than 0 and 1"
ZERO_WEIGHT = "its weight is 0"
_SMALLEST = float(np.finfo(np.float32).tiny)
_LARGEST = float(np.finfo(np.float32).max)


def read_weight(key: str, value: Any, is_named: bool) -> float | None:
    """The value as a weight, or None if it is not one.

    Under a key such as `loss` or `train`, a number may be a measurement, so it must be a flag unless `fields` names it.
    """
    if (flag := flag_of(value)) is not None:
        return float(flag)
    if takes_numbers(key, is_named):
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            if 0 <= (number := float(value)) < math.inf:
                return number
    return None


def takes_numbers(key: str, is_named: bool) -> bool:
    return is_named or squashed(key).endswith("weight")


def allowed_weights(key: str, is_named: bool) -> str:
    """The end of the message about a value that is no weight."""
    if takes_numbers(key, is_named):
        return "and a weight is a finite number. Use 0 or more."
    return 'and a loss mask is on or off. Use 0 or 1, or give other numbers under "weight".'


def storable(weight: float) -> float:
    """A product of weights above 0, within the range of float32."""
    if weight > _LARGEST:
        raise BadRecord(f"its weights come to {weight:.3g}, which float32 cannot hold. Scale them down.")
    return max(weight, _SMALLEST)


def divide_spans(spans: list[Span], factors: list[Weighted], weight: float) -> list[Weighted]:
    """Cuts the spans where their weight changes. Each part has `weight` times the factors that cover it."""
    parts = []
    for start, stop in spans:
        inside = [factor for factor in factors if factor[0] < stop and start < factor[1]]
        edges = {start, stop, *(edge for factor in inside for edge in factor[:2] if start < edge < stop)}
        for first, end in itertools.pairwise(sorted(edges)):
            product = math.prod((factor for low, high, factor in inside if low <= first < high), start=weight)
            parts.append((first, end, storable(product)))
    return parts


def weighted_runs(runs: list[Weighted]) -> list[Weighted]:
    """Disjoint, rising runs of the tokens whose weight is not 1. A token in several runs takes the largest weight."""
    weights = np.zeros(max((stop for _, stop, _ in runs), default=0) + 1, np.float32)
    for start, stop, weight in runs:
        np.maximum(weights[start:stop], weight, out=weights[start:stop])
    weights[0] = 0  # nothing predicts the first token
    edges = (np.flatnonzero(np.diff(weights)) + 1).tolist()
    found = ((start, stop, float(weights[start])) for start, stop in itertools.pairwise(edges))
    return [run for run in found if run[2] not in (0, 1)]
