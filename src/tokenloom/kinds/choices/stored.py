"""The arrays that a shard of `kind: choices` has besides the usual ones.

rows            one row per document, with the columns below
choices         the string key of each choice, row after row
soft, teacher_logits    one number for each choice, of the rows that have them
score           one per document, NaN where there is none
strings         JSON lines of [use, text]: every string that a key in the shard stands for
remarks         JSON lines of [what, name, text]: findings that can be judged only over the whole source
state_*         one row per document: the state's numbers
length_state*   one per document: how many of its tokens are this text of the state, in the order of names
"""

from collections.abc import Iterator
from dataclasses import dataclass

import msgspec
import numpy as np
import xxhash

from tokenloom.arrays import Array, Ints, bounds
from tokenloom.store.columns import Column
from tokenloom.store.shard import HELD_OUT, Shard

# The uses of a string.
QUESTION, CHOICE, LABEL = range(3)
# The columns of `rows`. ANSWER is -100 where there is none. A row with 0 CHOICES has the source's distinct labels
# for choices; its ANSWER is then 0 if it has one, and LABEL_KEY says which.
QUESTION_KEY, ANSWER, LABEL_KEY, CHOICES, SOFT, TEACHER = range(6)
# The remarks. A name under `fields` is FOUND in some record, or MISSING from one; a field of an unlabelled record is
# UNUSED; control strings in the texts are to be PARSED.
FOUND = "found"
MISSING = "missing"
UNUSED = "unused"
PARSED = "parsed"
MINUS_ONE = "with the label -1"
"""Counts the rows whose -1 is taken to mean that they have no label."""
RAGGED = {"choices": CHOICES, "soft": SOFT, "teacher_logits": TEACHER}
LISTS = tuple(Column(name, "list", ("rows", counts)) for name, counts in RAGGED.items())
"""Shards do not list these columns, and their values are part of each document's hash of its tokens."""


def string_key(text: str) -> int:
    """The 63-bit hash that stands for a string in a shard."""
    return xxhash.xxh3_64_intdigest(text.encode()) >> 1


def strings(shard: Shard) -> Iterator[tuple[int, str]]:
    """Yields (use, text) for each string of a shard."""
    if shard.rows("strings"):
        yield from msgspec.json.Decoder(tuple[int, str]).decode_lines(shard.checked("strings").data)


def remarks(shard: Shard) -> Iterator[tuple[str, str, str]]:
    """Yields (what, name, text) for each remark of a shard."""
    if shard.rows("remarks"):
        yield from msgspec.json.Decoder(tuple[str, str, str]).decode_lines(shard.checked("remarks").data)


def text_parts(shard: Shard) -> list[str]:
    """The names of the state's texts."""
    return sorted(name.removeprefix("length_") for name in shard.info.arrays if name.startswith("length_"))


@dataclass(frozen=True)
class ChoiceShard:
    """The arrays that batches read of one shard."""

    arrays: dict[str, Array]
    starts: dict[str, Ints]
    """For each ragged array, where each row's part begins."""

    @classmethod
    def open(cls, shard: Shard) -> "ChoiceShard":
        unused = ("strings", "remarks", "hashes", "origins", "left_out", "changed", HELD_OUT)
        index_arrays = ["rows", "choices", "offsets", *(f"length_{part}" for part in text_parts(shard))]
        arrays = {name: shard.checked(name) for name in index_arrays}
        for name in {"tokens", "score", *RAGGED, *shard.info.arrays}.difference(unused, index_arrays):
            arrays[name] = shard.array(name)
        tokens = np.diff(arrays["offsets"])
        return cls(arrays, {column.array: bounds(column.lengths(arrays.__getitem__, tokens)) for column in LISTS})
