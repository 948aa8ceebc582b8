"""The names of splits, the words that stand for them in data, and the order in which they are listed."""

import re
from collections.abc import Iterable

SPLIT_NAMES = {"train": "train", "test": "test"} | dict.fromkeys(("val", "valid", "dev", "validation"), "validation")
"""For the keys of a map. Any other key names a split of its own."""
SPLIT_WORDS = (
    SPLIT_NAMES
    | {"training": "train", "testing": "test"}
    | dict.fromkeys(("eval", "evaluation", "validate", "development", "devtest", "holdout", "heldout"), "validation")
)
"""For the names of files, and the values of a record's `split` field."""
_GLUED = re.compile(rf"\b({'|'.join(SPLIT_WORDS)})(?:set|data)\b")


def words_of(name: str) -> list[str]:
    """In lower case, without digits and punctuation. `TestSet` and `testset` are both `test`, `set`."""
    spaced = re.sub(r"[\W\d_]+", " ", re.sub("(?<=[a-z])(?=[A-Z])", " ", name)).lower()
    return _GLUED.sub(r"\1 set", re.sub(r"\b(held|hold) out\b", r"\1out", spaced)).split()


def train_first(splits: Iterable[str]) -> list[str]:
    """Each name once: `train`, and then the others by the alphabet."""
    return sorted(set(splits), key=lambda split: (split != "train", split))
