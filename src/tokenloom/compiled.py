"""The one way in which hot loops are compiled."""

from collections.abc import Callable
from typing import TypeVar, cast

import numba

F = TypeVar("F", bound=Callable[..., object])


def kernel(function: F) -> F:
    """Compile on first use, release the GIL, and keep the machine code on disk where any folder can be written."""
    try:
        return cast(F, numba.njit(nogil=True, cache=True, error_model="numpy")(function))
    except RuntimeError:  # numba found nowhere to write its cache
        return cast(F, numba.njit(nogil=True, error_model="numpy")(function))
