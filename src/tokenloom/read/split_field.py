"""Records that say which split they belong to, in a field such as `split`."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from tokenloom.arrays import Ints
from tokenloom.read.columns import field_names
from tokenloom.read.fields import Field
from tokenloom.read.names import squashed
from tokenloom.splits import SPLIT_NAMES, SPLIT_WORDS, words_of

MARKED_SPLITS = ("train", "validation", "test")
"""A record's mark is an index into this."""
# In the first of these, any word of the value counts, as in "test_hard". The others may also hold topics.
_SPLIT_FIELDS = ("split", "data_split", "dataset_split", "split_name", "original_split")
_OTHER_FIELDS = ("subset", "set", "partition", "fold")
_NESTED_IN = ("meta", "metadata", "extra_info")
_RANKS = {squashed(name): rank for rank, name in enumerate((*_SPLIT_FIELDS, *_OTHER_FIELDS))}


class SplitField:
    """Finds the field in which a source's records name their split, and reads it."""

    def __init__(self, fields: Mapping[str, str | None], filtered_by: frozenset[str], first: list[Any]) -> None:
        """`filtered_by` are the fields that `where` tests. Those are ignored, since the recipe then picks the split."""
        self._ignored = frozenset(map(squashed, filtered_by))
        self._by_usual_names = "split" not in fields
        self._named = Field(spec, "split") if (spec := fields.get("split")) else None
        self.roots = self.named_roots = self._named.roots if self._named else frozenset()
        if self._named and first and not any(map(self._named.present, first)):
            self._named.get(first[0])  # raises, with the fields that there are
        if self._by_usual_names:
            nested = (field.spec.partition(".")[0] for field in self.fields_of(first))
            self.roots = frozenset((*_SPLIT_FIELDS, *_OTHER_FIELDS, *nested))

    def reads(self, name: str) -> bool:
        """Whether a field of this name is there for the split alone."""
        if self._named:
            return squashed(name) == squashed(self._named.spec)
        return self._by_usual_names and squashed(name) in map(squashed, _SPLIT_FIELDS)

    def fields_of(self, records: list[Any]) -> list[Field]:
        """The fields that may hold the split, the likeliest first."""
        if not self._by_usual_names or not records:
            return [self._named] if self._named else []
        names = field_names(records)
        specs = sorted((name for name in names if squashed(name) in _RANKS), key=lambda name: _RANKS[squashed(name)])
        specs += [f"{name}.split" for name in _NESTED_IN if name in names and _any_has_split(records, name)]
        return [Field(spec, "split") for spec in specs if squashed(spec) not in self._ignored]

    def marks(self, records: list[Any], inherited: Ints | None = None) -> Ints | None:
        """For each record, its index in MARKED_SPLITS. None where all are for training.

        A record that names no split has its mark in `inherited`: that of the record which a map made it of.
        """
        if not (fields := self.fields_of(records)):
            return inherited
        marks = np.zeros(len(records), np.int64) if inherited is None else inherited.copy()
        for field in reversed(fields):
            by_word = squashed(field.spec) not in _OTHER_FIELDS or field is self._named
            for number, record in enumerate(records):
                value = field.get(record) if field.present(record) else None
                if isinstance(value, str) and (split := _split_of(value[:100], by_word)):
                    marks[number] = MARKED_SPLITS.index(split)
        return marks if marks.any() else None


def _any_has_split(records: list[Any], name: str) -> bool:
    return any(isinstance(inner := record.get(name), dict) and "split" in inner for record in records)


@functools.lru_cache(1024)
def _split_of(value: str, by_word: bool) -> str | None:
    """The split that a value names. With `by_word` any word of it counts, and else it must be the name alone."""
    words = words_of(value)
    splits = {SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS}
    is_plain = len(words) == 1 and words[0] in (*SPLIT_NAMES, "eval")  # "development" may be a topic
    return splits.pop() if len(splits) == 1 and (by_word or is_plain) else None
