"""Goes once through a token file: finds its documents, checks every id and hashes each document."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import xxhash

from tokenloom.arrays import Array, Ints
from tokenloom.errors import TokenloomError
from tokenloom.store.foreign import file
from tokenloom.store.foreign.file import TokenFile

_Summary = tuple[bytes, Array, int, Ints]
"""Of some documents: their hashes, their first ids, the largest id, and the bytes of their texts."""


@dataclass(frozen=True)
class Separator:
    """The token id that divides a file without an index into documents."""

    id: int
    starts: bool
    """Whether it is a document's first token. If not, it is the last."""


@dataclass(frozen=True)
class Scanned:
    """Some consecutive documents of a token file. The arrays leave out the empty ones."""

    seen: int
    """How many there are, with the empty ones."""
    lengths: Ints
    numbers: Ints
    """Each one's place in its file, from 1."""
    hashes: Array
    """As in a shard. The last column equals that of the same ids from a tokenizer."""
    firsts: Array
    """Each one's first id."""
    largest: int
    sizes: Ints
    """The bytes of text that each one's ids stand for."""


def scan(
    tokens: TokenFile, separator: Separator | None, most: int, token_bytes: Array | None = None
) -> Iterator[Scanned]:
    """Yields all documents, at most `most` at a time. It holds a bounded number of tokens, however long one is.

    Without `token_bytes`, which has the bytes of each id, all sizes are 0.
    """
    start = seen = 0
    for ends in _ends(tokens, separator):
        while len(ends):
            # 1. Take the documents that fit in TOKENS_AT_ONCE, or else one long one.
            count = max(1, int(np.searchsorted(ends[:most], start + file.TOKENS_AT_ONCE, "right")))
            edges = np.r_[start, ends[:count]] - start
            ends = ends[count:]
            # 2. Drop the empty ones.
            kept = np.flatnonzero(np.diff(edges))
            edges = np.r_[edges[kept], edges[-1]]
            # 3. Read, check and hash the rest.
            summarize = _summarize_one if len(kept) == 1 else _summarize_many
            digests, firsts, largest, sizes = summarize(tokens, start, edges, token_bytes)
            hashes = np.frombuffer(digests, ">u8").reshape(-1, 3).astype(np.uint64)
            yield Scanned(count, np.diff(edges), seen + 1 + kept, hashes, firsts, largest, sizes)
            start += int(edges[-1])
            seen += count


def _ends(tokens: TokenFile, separator: Separator | None) -> Iterator[Ints]:
    if tokens.ends is not None:
        yield from tokens.ends()
        return
    if separator is not None:
        for at, ids in tokens.pieces(0, tokens.count):
            ends = np.flatnonzero(ids == separator.id) + (at if separator.starts else at + 1)
            yield ends[(ends > 0) & (ends < tokens.count)]
    yield np.array([tokens.count], np.int64)


def _summarize_many(tokens: TokenFile, start: int, edges: Ints, token_bytes: Array | None) -> _Summary:
    ids, largest = _checked(tokens, start, tokens.read(start, start + int(edges[-1])))
    sizes = _sizes(ids, edges[:-1], token_bytes)
    data = ids.data
    wide = xxhash.xxh3_128_digest
    narrow = xxhash.xxh3_64_digest
    parts = (data[first:stop] for first, stop in itertools.pairwise(edges.tolist()))
    return b"".join([wide(part) + narrow(part) for part in parts]), ids[edges[:-1]], largest, sizes


def _summarize_one(tokens: TokenFile, start: int, edges: Ints, token_bytes: Array | None) -> _Summary:
    wide = xxhash.xxh3_128()
    narrow = xxhash.xxh3_64()
    largest = 0
    size = np.zeros(1, np.int64)
    for at, piece in tokens.pieces(start, start + int(edges[-1])):
        ids, top = _checked(tokens, at, piece)
        wide.update(ids.data)
        narrow.update(ids.data)
        largest = max(largest, top)
        size += _sizes(ids, np.zeros(1, np.int64), token_bytes)
    return wide.digest() + narrow.digest(), tokens.read(start, start + 1), largest, size


def _sizes(ids: Array, starts: Ints, token_bytes: Array | None) -> Ints:
    if token_bytes is None or not len(ids):
        return np.zeros(len(starts), np.int64)
    # An id beyond the vocabulary is refused once all are known.
    return np.add.reduceat(token_bytes.take(ids, mode="clip"), starts, dtype=np.int64)


def _checked(tokens: TokenFile, start: int, ids: Array) -> tuple[Array, int]:
    """The ids as uint32, and the largest. Batches read all types as unsigned, which is right only for these."""
    largest = int(ids.max(initial=0))
    if largest >= 1 << 32 or (ids.dtype.kind == "i" and ids.min(initial=0) < 0):
        at = int(ids.argmax() if largest >= 1 << 32 else ids.argmin())
        raise TokenloomError(
            f"{tokens.data.name}: token {start + at:,} is {ids[at]} as {tokens.dtype}, and ids go from 0 to 2^32 - 1. "
            "Check dtype, and that the file holds ids and not labels."
        )
    return ids.astype("<u4", copy=False), largest
