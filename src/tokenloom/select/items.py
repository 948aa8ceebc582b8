"""The test items that a source is compared with: their texts, where each is from, and their words."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from tokenloom import words
from tokenloom.errors import TokenloomError
from tokenloom.hashing import digest
from tokenloom.select.item_files import ItemFile
from tokenloom.select.item_index import FEWEST, PHRASE, ItemIndex, index_items, usable_lengths

VERSION = 2
"""Raised when the rule in `item_index.py` changes."""


class Items:
    """The items of some test files, numbered from 0 through all of them."""

    def __init__(self, files: Sequence[ItemFile]) -> None:
        self.files = files
        self.texts = [text for file in files for text in file.texts]
        self._lines = [line for file in files for line in file.lines]
        self._file_numbers = np.repeat(np.arange(len(files)), [len(file.texts) for file in files])
        self._words = words.words_of_texts(self.texts)
        self.lengths = usable_lengths(self._words)
        """In words."""
        for number, file in enumerate(files):
            if self.lengths[self._file_numbers == number].max() < FEWEST:
                raise TokenloomError(
                    f"{file.name} has no usable text: none of its {len(file.texts):,} items has {FEWEST} words or "
                    "more. Name the field that has the questions with fields: NAME."
                )

    @functools.cached_property
    def key(self) -> str:
        """Stands for all that decides which documents match. The names of the files do not."""
        return digest(VERSION, words.VERSION, [(file.texts, file.threshold) for file in self.files])

    @functools.cached_property
    def index(self) -> ItemIndex:
        return index_items(self._words, self._file_numbers, [file.threshold for file in self.files])

    def origin(self, item: int) -> tuple[str, int]:
        """The file and the line of an item."""
        return self.files[self._file_numbers[item]].name, self._lines[item]

    def notes(self) -> Iterator[str]:
        """A sentence on the items of each file that are too short for the usual rule."""
        is_unused = self.lengths < FEWEST
        rules = (
            (is_unused, f"no text or fewer than {FEWEST} words, or only a few digits, and are not searched for"),
            (~is_unused & (self.lengths < PHRASE), f"fewer than {PHRASE} words, and match only at a document's start"),
        )
        for number, file in enumerate(self.files):
            for flags, rule in rules:
                if len(own := np.flatnonzero(flags & (self._file_numbers == number))):
                    yield (
                        f"{file.name}: {len(own):,} of {len(file.texts):,} test items have {rule}. "
                        f"The first is on line {self._lines[own[0]]}."
                    )
