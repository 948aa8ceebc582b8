"""Constant tokens on no disk, with the interface of a DocumentIndex."""

import numpy as np

from tokenloom.arrays import Array, Ints

TOKEN = 1
_STOCK = 1 << 16


class Synthetic:
    """One document of any length. All of it is read from the same few tokens."""

    count, masked, itemsize = 1, False, 1
    outside = None

    def __init__(self, tokens: int) -> None:
        self.tokens = tokens
        self.sizes = np.array([[1, _STOCK, 0]], np.int64)

    def tokens_of(self, shard: int) -> Array:
        return np.full(_STOCK, TOKEN, np.uint8)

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
