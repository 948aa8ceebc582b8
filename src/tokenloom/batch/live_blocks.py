"""Tracks the downloaded blocks that the lanes of `shuffle: lanes` have begun and not yet used up.

Evicting the least recently used block goes by the clock. A stream with a small share comes back to a lane only after
the others have read a great deal, so here a block's age is counted in the rows of its own stream.
"""

import numpy as np

from tokenloom.arrays import Ints
from tokenloom.order.run import Steps
from tokenloom.order.stream import EMPTY, Stream


class LiveBlocks:
    """Records for each block that was read how far its stream can go on before the block is used up."""

    def __init__(self, streams: list[Stream]) -> None:
        sources = np.concatenate([stream.sources for stream in streams])
        self._stream_of = np.zeros(sources.max() + 1, np.int64)
        for number, stream in enumerate(streams):
            self._stream_of[stream.sources] = number
        self._distances = np.array([stream.shuffle.reuse_distance for stream in streams])
        self._served = np.zeros(len(streams), np.int64)
        """Each stream's rows so far, times their width, so that the count holds where `seq_len` changes."""
        self.blocks = np.zeros(0, np.int64)
        """The blocks that are not used up, from the one read last."""
        self._streams = np.zeros(0, np.int64)
        self._ends = np.zeros(0, np.int64)
        """For each of `blocks`, the value of its stream's `_served` at which it is used up."""

    def see(self, blocks: Ints, sources: Ints, steps: Steps) -> int:
        """Notes the distinct blocks that this rank reads in some steps, each with its source. Counts the new ones."""
        is_read_again = np.isin(self.blocks, blocks)
        kept = ~is_read_again & (self._ends > self._served[self._streams])
        served = self._stream_of[steps.rows.source[steps.rows.source != EMPTY]]
        self._served += np.bincount(served, minlength=len(self._served)) * steps.widths.max()
        streams = self._stream_of[sources]
        self.blocks = np.concatenate([blocks, self.blocks[kept]])
        self._streams = np.concatenate([streams, self._streams[kept]])
        self._ends = np.concatenate([(self._served + self._distances)[streams], self._ends[kept]])
        return len(blocks) - int(np.count_nonzero(is_read_again))
