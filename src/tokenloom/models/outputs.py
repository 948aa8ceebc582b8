"""Measures how much a model's outputs differ between two calls."""

from typing import Any

import numpy as np

from tokenloom.arrays import Array

POSITION_TOLERANCE = 0.1
"""The largest mean `change` that still counts as the same outputs, for a document at another place in its row.

Moving it changes the order of sums, which costs a deep model in bfloat16 a few hundredths.
"""


def as_numpy(values: Any) -> Array:
    """A tensor or an array as a numpy array. Floating-point tensors become float32."""
    if hasattr(values, "detach"):
        values = (values.float() if values.is_floating_point() else values).detach().cpu()
    return np.asarray(values)


def relative_difference(one: Any, other: Any) -> Array:
    """For each position, the root-mean-square difference of two outputs, relative to the spread of the first."""
    one, other = (as_numpy(values).astype(np.float32, copy=False).reshape(len(values), -1) for values in (one, other))
    # Logits may share a large offset, which says nothing.
    size = one.std(axis=1) if one.shape[1] > 1 else np.abs(one[:, 0])
    return np.sqrt(np.square(one - other).mean(axis=1)) / np.maximum(size, 1e-30)
