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


@dataclass(frozen=True)
class Separator:
    id: int
    starts: bool
    """Whether it is a document's first token. If not, it is the last."""


@dataclass(frozen=True)
class Scanned:
    """Consecutive documents. Only `seen` counts the empty ones."""

    seen: int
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
    """Holds at most `most` documents and a bounded number of tokens at once, however long a document is.

    Without `token_bytes`, which has the bytes of each id, all sizes are 0.
    """
    start = seen = 0
    for ends in _ends(tokens, separator):
        while len(ends):
            count = max(1, int(np.searchsorted(ends[:most], start + file.TOKENS_AT_ONCE, "right")))
            edges, ends = np.r_[start, ends[:count]] - start, ends[count:]
            kept = np.flatnonzero(np.diff(edges))
            edges, stop = np.r_[edges[kept], edges[-1]], start + int(edges[-1])
            digests, firsts, largest, sizes = (_long if len(kept) == 1 else _short)(tokens, start, edges, token_bytes)
            hashes = np.frombuffer(digests, ">u8").reshape(-1, 3).astype(np.uint64)
            yield Scanned(count, np.diff(edges), seen + 1 + kept, hashes, firsts, largest, sizes)
            start, seen = stop, seen + count


def _ends(tokens: TokenFile, separator: Separator | None) -> Iterator[Ints]:
    if tokens.ends is not None:
        yield from tokens.ends()
        return
    if separator is not None:
        for at, ids in tokens.pieces(0, tokens.count):
            ends = np.flatnonzero(ids == separator.id) + (at + (not separator.starts))
            yield ends[(ends > 0) & (ends < tokens.count)]
    yield np.array([tokens.count], np.int64)


def _short(tokens: TokenFile, start: int, edges: Ints, token_bytes: Array | None) -> tuple[bytes, Array, int, Ints]:
    ids, largest = _checked(tokens, start, tokens.read(start, start + int(edges[-1])))
    sizes = _sizes(ids, edges[:-1], token_bytes)
    data, wide, narrow = ids.data, xxhash.xxh3_128_digest, xxhash.xxh3_64_digest
    parts = (data[first:stop] for first, stop in itertools.pairwise(edges.tolist()))
    return b"".join([wide(part) + narrow(part) for part in parts]), ids[edges[:-1]], largest, sizes


def _long(tokens: TokenFile, start: int, edges: Ints, token_bytes: Array | None) -> tuple[bytes, Array, int, Ints]:
    wide, narrow, largest = xxhash.xxh3_128(), xxhash.xxh3_64(), 0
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
