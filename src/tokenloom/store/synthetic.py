"""Constant tokens on no disk, with the interface of a DocumentIndex."""

import numpy as np

from tokenloom.arrays import Array, Ints
from tokenloom.hashing import digest
from tokenloom.recipe.synthetic_keys import DEFAULT_ID

_STOCK = 1 << 16


class Synthetic:
    """One document of any length. All of it is read from the same few tokens."""

    count = 1
    masked = False
    outside = None

    def __init__(self, tokens: int, token_id: int) -> None:
        self.tokens = tokens
        self.token_id = token_id
        self._dtype = np.min_scalar_type(token_id)
        self.itemsize = self._dtype.itemsize
        self.itemsizes = np.array([self.itemsize])
        self.sizes = np.array([[1, _STOCK, 0]], np.int64)

    @property
    def fingerprint(self) -> str:
        """Saved states hold it, and those of `synthetic: N` name no id."""
        if self.token_id == DEFAULT_ID:
            return digest("synthetic", self.tokens)
        return digest("synthetic", self.tokens, self.token_id)

    def tokens_of(self, shard: int) -> Array:
        return np.full(_STOCK, self.token_id, self._dtype)

    def spans(self, documents: Ints) -> tuple[Ints, Ints]:
        return np.zeros_like(documents), np.full_like(documents, self.tokens)

    def locate(self, positions: Ints, less: int = 0) -> Ints:
        return np.zeros_like(positions)

    def trained(self, positions: Ints) -> Ints:
        return positions

    def column(self, name: str, documents: Ints) -> Array:
        raise KeyError(name)

    def numbers_in_store(self, documents: Ints) -> Ints:
        return documents

    def copies_of(self, document: int) -> list[int]:
        return [document]

    def origins(self, documents: Ints) -> list[tuple[None, None]]:
        return [(None, None)] * len(documents)

    def place(self, positions: Ints) -> tuple[Ints, Ints, Ints]:
        return np.zeros_like(positions), np.zeros_like(positions), np.full_like(positions, _STOCK)
