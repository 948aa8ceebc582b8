"""The names of splits, and the order in which they are listed."""

from collections.abc import Iterable

SPLIT_NAMES = {"train": "train", "test": "test"} | dict.fromkeys(("val", "valid", "dev", "validation"), "validation")


def train_first(splits: Iterable[str]) -> list[str]:
    """Each name once: `train`, and then the others by the alphabet."""
    return sorted(set(splits), key=lambda split: (split != "train", split))
