"""Reads rows of one source of choices from its shards."""

import functools
from dataclasses import dataclass

import numpy as np

from tokenloom.arrays import Array, Ints, bounds, groups
from tokenloom.kinds.choices import stored
from tokenloom.kinds.choices.stored import ChoiceShard
from tokenloom.kinds.choices.tables.ids import padded
from tokenloom.kinds.choices.tables.source import ChoiceTables
from tokenloom.store.document_index import DocumentIndex
from tokenloom.store.shard import Shard

_OPEN_SHARDS = 512
_CHOICES_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class ChoiceRows:
    """Rows of one shard, padded to their most choices and longest state.

    `question` and `choices` are entries of the source's tables, 0 where absent.
    """

    question: Ints
    choices: Ints
    arrays: dict[str, Array]
    """The rest, under its keys in a batch."""


class ChoiceReader:
    """Turns the stored string keys of each row into entries of the source's tables."""

    def __init__(self, tables: ChoiceTables, index: DocumentIndex) -> None:
        self.tables = tables
        self._index = index
        files = tables.folder
        self._shard = functools.lru_cache(_OPEN_SHARDS)(lambda n: ChoiceShard.open(Shard.open(files.shard_path(n))))
        first = Shard.open(files.shard_path(next(n for n, e in enumerate(files.manifest.shards) if e.documents)))
        self.texts = stored.text_parts(first)
        self.numbers = {n: (i.dtype, i.shape[1:]) for n, i in first.info.arrays.items() if n.startswith("state_")}
        self._label_order = np.argsort(tables.labels)

    def read(self, documents: Ints) -> list[tuple[Ints | slice, ChoiceRows]]:
        """The rows of each shard, with their places among the documents."""
        shards, rows = self._index.home(documents)
        return [(at, self._read(self._shard(shard), rows[at])) for shard, at in groups(shards)]

    @functools.cached_property
    def classes(self) -> list[str]:
        """The choices that all rows have, in their order. Empty if rows differ in them."""
        if len(self.tables.labels):
            return self.tables.label_names()
        first = None
        size = max(1, _CHOICES_AT_ONCE // max(1, self.tables.most_choices))
        for start in range(0, self._index.count, size):
            for _, rows in self.read(np.arange(start, min(start + size, self._index.count))):
                first = rows.choices[0] if first is None else first
                if rows.choices.shape[1] != len(first) or (rows.choices != first).any():
                    return []
        return [] if first is None else self.tables.choice_names(first)

    def _read(self, shard: ChoiceShard, at: Ints) -> ChoiceRows:
        """Reads the rows `at` of one shard."""
        tables = self.tables
        arrays = shard.arrays
        rows = shard.arrays["rows"][at]
        by_labels = rows[:, stored.CHOICES] == 0
        target = rows[:, stored.ANSWER].copy()
        width = int(rows[:, stored.CHOICES].max())
        if by_labels.any():
            width = max(width, len(tables.labels))
        # 1. Pad the ragged arrays, and turn the choices' keys into table entries.
        values = {}
        for name, column in stored.RAGGED.items():
            values[name], mask = padded(arrays[name], shard.starts[name][at], rows[:, column], width)
            values[f"{name}_present"] = mask if name == "choices" else mask[:, 0]
        keys = values.pop("choices")
        entries = np.where(values.pop("choices_present"), tables.choices.entries(keys), 0)
        # 2. A row without choices of its own gets the source's labels, and its label's place as the target.
        if by_labels.any():
            entries[by_labels, : len(tables.labels)] = tables.labels
            known = by_labels & (target == 0)
            own = tables.choices.entries(rows[known, stored.LABEL_KEY])
            target[known] = self._label_order[np.searchsorted(tables.labels, own, sorter=self._label_order)]
        # 3. Add the score and the state, whose texts lie one after another in the document's tokens.
        score = arrays["score"][at]
        values |= {"target": target, "score": np.nan_to_num(score), "score_present": ~np.isnan(score)}
        starts = arrays["offsets"][at]
        for name in self.texts:
            counts = arrays[f"length_{name}"][at]
            ids, lengths = tables.wrap.around(arrays["tokens"], starts, np.minimum(counts, tables.state_room))
            values[f"{name}_ids"], values[f"{name}_mask"] = padded(ids, bounds(lengths)[:-1], lengths, lengths.max())
            starts = starts + counts
        values |= {name: arrays[name][at] for name in self.numbers}
        return ChoiceRows(tables.questions.entries(rows[:, stored.QUESTION_KEY]), entries, values)
