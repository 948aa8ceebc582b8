"""Reads the stored weights: the runs of trained tokens whose weight is not 1."""

import functools
from dataclasses import dataclass

import numpy as np

from tokenloom.arrays import Array, Ints, expand, groups
from tokenloom.store import npy
from tokenloom.store.document_index import DocumentIndex
from tokenloom.store.files import StoreFiles
from tokenloom.store.shard import WEIGHTS

_OPEN_SHARDS = 256


@dataclass(frozen=True)
class WeightedRuns:
    """Runs of tokens that have one weight each, as parallel arrays."""

    span: Ints
    """Which of the spans that were asked for holds it."""
    start: Ints
    """In that span."""
    count: Ints
    weight: Array


class StoredWeights:
    """Those of one split. They are few beside the tokens, so a step's sum needs no token of another rank."""

    def __init__(self, index: DocumentIndex) -> None:
        self._index = index
        self._runs_of = functools.lru_cache(_OPEN_SHARDS)(functools.partial(_open, index.files))

    def at(self, positions: Ints) -> Array:
        """The weight of the token at each position."""
        weights = np.ones(len(positions))
        shards, offsets, _ = self._index.place(positions)
        for shard, at in groups(shards):
            if len(runs := self._runs_of(shard)):
                found = runs[np.searchsorted(runs[:, 0], offsets[at], "right") - 1]
                weights[at] = np.where((found[:, 0] <= offsets[at]) & (offsets[at] < found[:, 1]), found[:, 2], 1)
        return weights

    def within(self, positions: Ints, counts: Ints) -> WeightedRuns:
        """The parts of runs in these spans, each of which lies in one document. There is at least one span."""
        shards, offsets, _ = self._index.place(positions)
        parts = []
        for shard, at in groups(shards):
            runs = self._runs_of(shard)
            begins = offsets[at]
            ends = begins + counts[at]
            first = np.searchsorted(runs[:, 1], begins, "right")
            span, nth = expand(np.searchsorted(runs[:, 0], ends) - first)
            found = runs[first[span] + nth]
            starts = np.maximum(found[:, 0].astype(np.int64), begins[span])
            stops = np.minimum(found[:, 1].astype(np.int64), ends[span])
            parts.append((np.arange(len(positions))[at][span], starts - begins[span], stops - starts, found[:, 2]))
        return WeightedRuns(*map(np.concatenate, zip(*parts, strict=True)))


def _open(files: StoreFiles, number: int) -> Array:
    """A shard's runs, checked once, since a wrong weight would not show in a batch."""
    if not (count := files.manifest.shards[number].weights):
        return np.zeros((0, 3))
    shard = files.shard(number)
    runs = shard.checked(WEIGHTS)
    if runs.shape != (count, 3):
        raise npy.Damaged(shard.folder / f"{WEIGHTS}.npy", "it does not have the runs that the manifest counts")
    return runs
