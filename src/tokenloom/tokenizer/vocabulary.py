"""Reads the vocabulary of a tokenizer.json."""

from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

_SEPARATOR = b"\xff"  # never part of UTF-8


class _Entry(msgspec.Struct, array_like=True, gc=False):
    """A piece of a Unigram model, without its score."""

    piece: str


class PackedVocabulary(Mapping[str, int]):
    """A vocabulary kept in one string of bytes. XLM-R's takes 3 MB in this form, and 45 MB as a dict.

    Each look-up is a linear search, which is enough where only a few special tokens are looked up.
    """

    def __init__(self, pieces: list[str]) -> None:
        self._size = len(pieces)
        self._data = _SEPARATOR.join([b"", *map(str.encode, pieces), b""])

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[str]:
        return map(bytes.decode, self._data.split(_SEPARATOR)[1:-1])

    def __getitem__(self, piece: str) -> int:
        place = self._data.find(_SEPARATOR + piece.encode(errors="surrogatepass") + _SEPARATOR)
        if place < 0:
            raise KeyError(piece)
        return self._data.count(_SEPARATOR, 0, place)

    def values(self) -> Any:
        return range(self._size)

    def items(self) -> Any:
        return zip(self, self.values(), strict=True)


def parse_vocabulary(raw: msgspec.Raw) -> tuple[Mapping[str, int], bool]:
    """The id of each token, and whether the tokens come with scores, as a Unigram model's do."""
    entries = msgspec.json.decode(raw, type=dict[str, int] | list[_Entry])
    if isinstance(entries, dict):
        return entries, False
    pieces = [entry.piece for entry in entries]
    if len(set(pieces)) < len(pieces):
        return {piece: index for index, piece in enumerate(pieces)}, True
    return PackedVocabulary(pieces), True
