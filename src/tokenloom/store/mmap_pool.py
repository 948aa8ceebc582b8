"""Lazy maps of many arrays, with a table of their addresses so that one kernel call can read from all of them."""

import os
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from tokenloom.arrays import Array, Ints

# Linux allows a process 65,530 maps unless it is told otherwise.
MOST_MAPS = 24_000


@dataclass(frozen=True)
class Maps:
    """The open arrays of a pool and their addresses, 0 where not open. They stay valid while this object is held."""

    addresses: Ints
    arrays: dict[int, Array] = field(default_factory=dict)


class MmapPool:
    """Numbered arrays, each mapped when it is first needed.

    When the process has too many maps, all pools forget theirs. A map that is still held is closed once it is let go.
    """

    _all: ClassVar["weakref.WeakSet[MmapPool]"] = weakref.WeakSet()
    _opened = 0
    _lock = threading.Lock()

    def __init__(self, size: int, open_one: Callable[[int], Array]) -> None:
        self._open_one = open_one
        self.maps = Maps(np.zeros(size, np.int64))
        with MmapPool._lock:
            MmapPool._all.add(self)

    def holding(self, numbers: Ints) -> Maps:
        """Maps in which at least these arrays are open."""
        maps = self.maps
        if maps.addresses[numbers].all():
            return maps
        if MmapPool._opened >= MOST_MAPS:
            with MmapPool._lock:
                MmapPool._opened = 0
                for pool in MmapPool._all:
                    pool.maps = Maps(np.zeros_like(pool.maps.addresses))
            maps = self.maps
        for number in np.unique(numbers[maps.addresses[numbers] == 0]).tolist():
            # Where two threads open the same array, both take the first one's map.
            maps.addresses[number] = maps.arrays.setdefault(number, self._open_one(number)).ctypes.data
            MmapPool._opened += 1
        return maps


if hasattr(os, "register_at_fork"):  # the thread that held it is not in the child
    os.register_at_fork(after_in_child=lambda: setattr(MmapPool, "_lock", threading.Lock()))
