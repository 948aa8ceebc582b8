"""Reads rows of one source of choices from its shards."""

import functools
from dataclasses import dataclass

import numpy as np

from tokenloom.arrays import Array, Ints, bounds, groups
from tokenloom.kinds.choices import stored as stored
from tokenloom.kinds.choices.stored import ChoiceShard
from tokenloom.kinds.choices.tables.ids import padded
from tokenloom.kinds.choices.tables.source import ChoiceTables
from tokenloom.store.document_index import DocumentIndex
from tokenloom.store.shard import Shard

_OPEN_SHARDS = 512


@dataclass(frozen=True)
class ChoiceRows:
    """Padded to the source's most choices, or longest state. Entries are those of its tables, 0 where absent."""

    question: Ints
    choices: Ints
    arrays: dict[str, Array]
    """The rest, under its keys in a batch."""


class ChoiceReader:
    """Turns the stored string keys of each row into entries of the source's tables."""

    def __init__(self, tables: ChoiceTables, index: DocumentIndex) -> None:
        self.tables, self._index = tables, index
        folder = tables.folder
        self._shard = functools.lru_cache(_OPEN_SHARDS)(lambda n: ChoiceShard.open(Shard.open(folder.shard_path(n))))
        first = Shard.open(folder.shard_path(next(n for n, e in enumerate(folder.manifest.shards) if e.documents)))
        self.texts = stored.text_parts(first)
        self.numbers = {n: (i.dtype, i.shape[1:]) for n, i in first.info.arrays.items() if n.startswith("state_")}
        self._label_order = np.argsort(tables.labels)

    def read(self, documents: Ints) -> list[tuple[Ints | slice, ChoiceRows]]:
        """The rows of each shard, with their places among the documents."""
        shards, rows = self._index.home(documents)
        return [(at, self._read(self._shard(shard), rows[at])) for shard, at in groups(shards)]

    def _read(self, shard: ChoiceShard, at: Ints) -> ChoiceRows:
        tables, arrays, rows = self.tables, shard.arrays, shard.arrays["rows"][at]
        by_labels, target = rows[:, stored.CHOICES] == 0, rows[:, stored.ANSWER].copy()
        width = max(int(rows[:, stored.CHOICES].max()), len(tables.labels) * by_labels.any())
        found = {}
        for name, column in stored.RAGGED.items():
            found[name], mask = padded(arrays[name], shard.starts[name][at], rows[:, column], width)
            found[f"{name}_present"] = mask if name == "choices" else mask[:, 0]
        entries = tables.choices.entries(found.pop("choices")) * found.pop("choices_present")
        if by_labels.any():
            entries[by_labels, : len(tables.labels)] = tables.labels
            known = by_labels & (target == 0)
            own = tables.choices.entries(rows[known, stored.LABEL_KEY])
            target[known] = self._label_order[np.searchsorted(tables.labels, own, sorter=self._label_order)]
        score = arrays["score"][at]
        found |= {"target": target, "score": np.nan_to_num(score), "score_present": ~np.isnan(score)}
        starts = arrays["offsets"][at]
        for name in self.texts:
            counts = arrays[f"length_{name}"][at]
            ids, lengths = tables.wrap.around(arrays["tokens"], starts, np.minimum(counts, tables.state_room))
            found[f"{name}_ids"], found[f"{name}_mask"] = padded(ids, bounds(lengths)[:-1], lengths, lengths.max())
            starts = starts + counts
        found |= {name: arrays[name][at] for name in self.numbers}
        return ChoiceRows(tables.questions.entries(rows[:, stored.QUESTION_KEY]), entries, found)
