"""Hashes the words of tokens or of texts that are in memory."""

import functools
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from tokenloom.arrays import Array, Ints, bounds, expand
from tokenloom.errors import TokenloomError
from tokenloom.words import kernels
from tokenloom.words.characters import folded_characters


@dataclass(frozen=True)
class Words:
    """The words of some documents. Document d has `hashes[edges[d]:edges[d + 1]]`, which may be none."""

    hashes: Array
    edges: Ints

    def __len__(self) -> int:
        return len(self.edges) - 1

    def followed_by(self, other: "Words") -> "Words":
        """Each document's words, and then those that it has in `other`."""
        if not len(self.hashes):
            return other
        if not len(other.hashes):
            return self
        places = np.repeat(self.edges[1:], np.diff(other.edges))
        return Words(np.insert(self.hashes, places, other.hashes), self.edges + other.edges)


class WordHasher:
    """Turns one vocabulary's ids into words. An id beyond the vocabulary is a space. Safe in several threads."""

    def __init__(self, spellings: Sequence[bytes]) -> None:
        data = np.frombuffer(b"".join([*spellings, b" "]), np.uint8)
        starts = bounds([*map(len, spellings), 1])
        flags = np.empty(len(spellings) + 1, np.uint8)
        steps = np.empty((len(flags), 2), np.uint64)
        kernels.summarize_tokens(data, starts, *folded_characters(), flags, steps)
        self._tables = data, starts, flags, steps, *folded_characters()

    def of_documents(self, tokens: Array, spans: Ints, counts: Ints) -> Words:
        """`spans` are (start, stop) in `tokens`, of which each document has the next `counts`. Spaces divide them."""
        firsts = bounds(counts)
        pieces = np.column_stack([spans, np.full(len(spans), kernels.AFTER_SPACE)])
        sums, ends = self._scan(tokens, pieces, np.zeros(2, np.int64), 0)
        return _finished(sums[1:], np.append(0, ends)[firsts])

    def of_long_document(self, parts: Iterable[tuple[Array, bool]]) -> Words:
        """One document from its tokens in parts, each with whether a space comes first. The words lie in a file."""
        state = np.zeros(2, np.int64)
        last = np.zeros(1, np.uint64)
        try:
            with tempfile.TemporaryFile(prefix="tokenloom-words-") as file:
                for tokens, after_space in parts:
                    pieces = np.array([[0, len(tokens), kernels.AFTER_SPACE if after_space else kernels.GOES_ON]])
                    sums, _ = self._scan(tokens, pieces, state, last[0])
                    file.write(sums[:-1].data)
                    last = sums[-1:]  # the next part may add to it
                file.write(last.data)
                file.flush()
                sums = np.asarray(np.memmap(file, np.uint64, "r+"))[1:]
        except OSError as error:
            raise TokenloomError(
                f"{tempfile.gettempdir()}: cannot hold the words of a long document ({error.strerror}). Set TMPDIR to "
                "a folder with room."
            ) from error
        return _finished(sums, np.array([0, len(sums)]))

    def first_tokens(self, ids: Array, spans: Ints, batch: int) -> Ints:
        """For each word of one document, the token in which it starts. Reads `batch` tokens at a time."""
        state = np.zeros(2, np.int64)
        sums = [np.zeros(1, np.uint64)]
        tokens = [np.zeros(0, np.int64)]
        # 1. Scan with each token as a piece, which gives the number of words after each.
        for start, stop in spans.tolist():
            for first in range(start, stop, batch):
                part = ids[first : min(stop, first + batch)]
                places = np.arange(len(part))
                pieces = np.column_stack([places, places + 1, np.full(len(part), kernels.GOES_ON)])
                pieces[0, 2] = kernels.AFTER_SPACE if first == start else kernels.GOES_ON
                own, ends = self._scan(part, pieces, state, sums[-1][-1])
                sums[-1:] = sums[-1][:-1], own
                tokens.append(first + expand(np.diff(ends, prepend=0))[0])
        # 2. Leave out the endings that join the word before them.
        words = np.concatenate(sums)[1:]
        is_word = np.ones(len(words), bool)
        is_word[1:] = ~np.isin(words[1:], kernels.ENDINGS) | are_digits(words[:-1])
        return np.concatenate(tokens)[is_word]

    def _scan(self, tokens: Array, pieces: Ints, state: Ints, last: int) -> tuple[Array, Ints]:
        """The polynomials of `last` and of the words after it, and how many of those each piece's end has before it."""
        tokens = np.require(tokens, np.uint32, ["C", "W"])  # so that the kernel is compiled once
        ends = np.empty(len(pieces), np.int64)
        room = int((pieces[:, 1] - pieces[:, 0]).sum()) * 3 // 2 + 4096
        while True:
            sums = np.empty(room, np.uint64)
            sums[0] = last
            if kernels.scan(tokens, pieces, *self._tables, state, sums, ends):
                return sums[: 1 + ends.max(initial=0)], ends
            room *= 2


def _finished(sums: Array, edges: Ints) -> Words:
    kernels.finish(sums, edges)
    return Words(sums[: edges[-1]], edges)


def are_digits(hashes: Array) -> Array:
    """Flags the words that are a digit."""
    return hashes - kernels.DIGIT_ZERO < 10


def join_digits(words: Words) -> Words:
    """The words by which near-copies are compared. It overwrites the hashes of `words`, which may lie in a file."""
    edges = words.edges.copy()
    kernels.join_digits(words.hashes, edges)
    return Words(words.hashes[: edges[-1]], edges)


@functools.cache
def byte_hasher() -> WordHasher:
    """The hasher whose ids are the bytes of UTF-8."""
    return WordHasher([bytes([byte]) for byte in range(256)])


def utf8(text: str) -> bytes:
    """A lone surrogate becomes a question mark, which is a space between words."""
    return text.encode(errors="replace")


def words_of_texts(texts: Iterable[str]) -> Words:
    """The words of each text."""
    hashes = [np.zeros(0, np.uint64)]
    counts = [np.zeros(0, np.int64)]
    encoded = list(map(utf8, texts))
    edges = bounds(list(map(len, encoded)))
    for first, stop in batch_ranges(np.diff(edges), 1 << 20):
        spans = np.column_stack([edges[first:stop], edges[first + 1 : stop + 1]]) - edges[first]
        data = np.frombuffer(b"".join(encoded[first:stop]), np.uint8)
        words = byte_hasher().of_documents(data, spans, np.ones(stop - first, np.int64))
        hashes.append(words.hashes.copy())
        counts.append(np.diff(words.edges))
    return Words(np.concatenate(hashes), bounds(np.concatenate(counts)))


def batch_ranges(sizes: Ints, most: int) -> Iterable[tuple[int, int]]:
    """(first, stop) of runs of items whose sizes add up to at most `most`. A larger item is alone."""
    edges = bounds(sizes)
    first = 0
    while first < len(sizes):
        stop = max(first + 1, int(np.searchsorted(edges, edges[first] + most, "right")) - 1)
        yield first, stop
        first = stop
