"""Tells which documents of a search were made from one conversation, each with more of its turns."""

from collections.abc import Iterator, Mapping

import numpy as np

from tokenloom.arrays import Ints
from tokenloom.select.copies.documents import Part
from tokenloom.select.selection import Scope
from tokenloom.store.shard import GROUP
from tokenloom.words import StoreWords


def firsts_of_records(scope: Scope, parts: list[Part], own: int, words: Mapping[str, StoreWords]) -> Iterator[Ints]:
    """For each part, the number of the first document of each document's record. `own` starts a record.

    A document goes on from the one before it if it has the same file, line and group, and more spans of text. The line
    alone would not tell, since all records of a JSON file may share one.
    """
    last = np.full((1, 4), -1)
    last_first = 0
    for part in parts:
        if part.first == own:
            last[:] = -1
        files = scope.stores[part.source]
        entry = files.manifest.shards[part.shard]
        shard = files.whole_shard(part.shard)
        rows = part.rows
        places = shard.checked("origins")[rows, :2] + [entry.file, entry.line]
        groups = shard.checked("hashes")[rows, GROUP].astype(np.int64)
        spans = np.diff(words[part.source].content(part.shard, shared=False)[1].edges)[rows]
        facts = np.concatenate([last, np.column_stack([places, groups, spans])])
        goes_on = (facts[1:, :3] == facts[:-1, :3]).all(axis=1) & (facts[1:, 3] > facts[:-1, 3])
        firsts = np.maximum.accumulate(np.where(goes_on, last_first, part.first + np.arange(len(rows))))
        last = facts[-1:].copy()
        last_first = int(firsts[-1])
        yield firsts
