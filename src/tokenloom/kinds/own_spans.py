"""The arrays that say which parts of each document are its own, and not a system prompt, tools or a template.

Shards do not list them as columns, so they are no part of a fingerprint. Those of earlier releases lack them.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from tokenloom.arrays import Array, Ints, bounds
from tokenloom.errors import TokenloomError
from tokenloom.store import npy
from tokenloom.store.columns import Column
from tokenloom.store.rewrite import rows_kept
from tokenloom.store.shard import Shard

OWN_COUNTS = "own_counts"
OWN_SPANS = Column("own_spans", "list", (OWN_COUNTS, 0))
"""(start, stop) from the start of the document."""


def as_arrays(documents: Sequence[Sequence[tuple[int, int]]]) -> dict[str, Array]:
    """The arrays for documents that have these spans."""
    return {
        OWN_COUNTS: np.array(list(map(len, documents)), np.uint32).reshape(-1, 1),
        OWN_SPANS.array: np.array(list(itertools.chain.from_iterable(documents)), np.uint32).reshape(-1, 2),
    }


def read(shard: Shard) -> tuple[Ints, Ints]:
    """(spans, edges): document d has spans[edges[d]:edges[d + 1]]."""
    if OWN_COUNTS not in shard.info.arrays:
        raise TokenloomError(
            "its store is from an earlier release, which did not record where a system prompt or a template ends. "
            "Those would make different records look like copies. Prepare it again from its raw files."
        )
    counts = shard.checked(OWN_COUNTS)
    spans = shard.checked(OWN_SPANS.array)
    if counts.shape != (shard.rows("hashes"), 1) or spans.shape != (counts.sum(), 2) or (counts < 0).any():
        raise npy.Damaged(shard.folder, f"its {OWN_SPANS.array} do not have the rows that its documents count")
    return spans.astype(np.int64), bounds(counts[:, 0])


def compact(shard: Shard, kept: Array) -> dict[str, Array]:
    """What stays of the spans when only the flagged documents do."""
    return {OWN_SPANS.array: rows_kept(shard, OWN_SPANS, kept)} if OWN_COUNTS in shard.info.arrays else {}
