"""The names of splits, the words that stand for them in data, and the order in which they are listed."""

import re
from collections.abc import Iterable

SPLIT_NAMES = {"train": "train", "test": "test"} | dict.fromkeys(("val", "valid", "dev", "validation"), "validation")
"""The split that each key of a map of splits stands for. Any other key names a split of its own."""
SPLIT_WORDS = (
    SPLIT_NAMES
    | {"training": "train", "testing": "test"}
    | dict.fromkeys(("eval", "evaluation", "validate", "development", "devtest", "holdout", "heldout"), "validation")
)
"""The split that a word stands for, in a file's name or in a record's `split` field."""
_GLUED = re.compile(rf"\b({'|'.join(SPLIT_WORDS)})(?:set|data)\b")


def words_of(name: str) -> list[str]:
    """The words of a name, in lower case and without digits. `TestSet` and `testset` both give `test`, `set`."""
    spaced = re.sub(r"[\W\d_]+", " ", re.sub("(?<=[a-z])(?=[A-Z])", " ", name)).lower()
    return _GLUED.sub(r"\1 set", re.sub(r"\b(held|hold) out\b", r"\1out", spaced)).split()


def train_first(splits: Iterable[str]) -> list[str]:
    """The distinct names, with `train` first and the others in alphabetical order."""
    return sorted(set(splits), key=lambda split: (split != "train", split))
