"""One record of choices after parsing, and the hashes and arrays that a shard keeps of such rows."""

import functools
import math
from dataclasses import dataclass

import msgspec
import numpy as np
import xxhash

from tokenloom.arrays import Array
from tokenloom.kinds.choices.stored import CHOICE, LABEL, QUESTION, string_key


@dataclass(frozen=True)
class ParsedRow:
    """A checked record: its state, question and choices, and whatever it has of answer, soft labels and score."""

    state: dict[str, str | Array]
    question: str
    choices: list[str]
    """Empty where the choices are the source's distinct labels."""
    answer: int
    label: str | None
    soft: Array | None
    teacher: Array | None
    score: float
    minus_one: bool
    """Whether its label was -1, and is read as no label."""

    @property
    def is_unlabelled(self) -> bool:
        nothing = self.label is None and self.soft is None and self.teacher is None
        return nothing and self.answer < 0 and math.isnan(self.score)


def row_hashes(row: ParsedRow) -> tuple[int, int, int]:
    """A hash of the model's inputs, a hash of the whole row, and the bytes of the state's text."""
    state = {name: value if isinstance(value, str) else value.tobytes() for name, value in row.state.items()}
    inputs = msgspec.msgpack.encode([state, row.question, row.choices])
    numbers = [None if array is None else array.tobytes() for array in (row.soft, row.teacher)]
    known = msgspec.msgpack.encode([row.answer, row.label, numbers, repr(row.score)])
    size = sum(len(value.encode()) for value in state.values() if isinstance(value, str))
    return xxhash.xxh3_64_intdigest(inputs), xxhash.xxh3_64_intdigest(inputs + known), size


def row_arrays(rows: list[ParsedRow]) -> dict[str, Array]:
    """The shard's arrays for these rows, as `stored.py` describes them."""
    texts_seen: dict[tuple[int, str], None] = {}

    @functools.cache
    def key(use: int, text: str) -> int:
        texts_seen[use, text] = None
        return string_key(text)

    table = [
        (
            key(QUESTION, row.question),
            row.answer if row.label is None else 0,
            0 if row.label is None else key(LABEL, row.label),
            len(row.choices),
            0 if row.soft is None else len(row.soft),
            0 if row.teacher is None else len(row.teacher),
        )
        for row in rows
    ]
    none = [np.zeros(0, np.float32)]
    return {
        "rows": np.array(table, np.int64).reshape(-1, 6),
        "choices": np.array([key(CHOICE, text) for row in rows for text in row.choices], np.int64),
        "soft": np.concatenate(none + [row.soft for row in rows if row.soft is not None]),
        "teacher_logits": np.concatenate(none + [row.teacher for row in rows if row.teacher is not None]),
        "score": np.array([row.score for row in rows], np.float32),
        "strings": np.frombuffer(msgspec.json.Encoder().encode_lines(texts_seen), np.uint8),
    }
