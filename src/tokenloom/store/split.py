"""Sums up the documents that a split takes from its shards, and lists them as extents."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import xxhash

from tokenloom.arrays import Array, Ints
from tokenloom.store.fingerprint import WordSum, is_large
from tokenloom.store.manifest import SplitInfo
from tokenloom.store.shard import Shard, words_of
from tokenloom.store.side_by_side import side_by_side


@dataclass(frozen=True)
class Tally:
    """The totals of some consecutive documents of a split. `a + b` is that of a's followed by b's."""

    documents: int = 0
    tokens: int = 0
    trained: int = 0
    bytes: int = 0
    sum: WordSum = WordSum()  # noqa: RUF009 (it is frozen)

    def __add__(self, later: "Tally") -> "Tally":
        return Tally(
            self.documents + later.documents,
            self.tokens + later.tokens,
            self.trained + later.trained,
            self.bytes + later.bytes,
            self.sum + later.sum,
        )

    @property
    def sizes(self) -> list[int]:
        """As the first three columns of a table of extents count them."""
        return [self.documents, self.tokens, self.trained]

    def as_split(self, shards: tuple[int, int], streamed: xxhash.xxh3_128) -> SplitInfo:
        """`streamed` has been fed the split's words, unless the split is large."""
        fingerprint = self.sum.fingerprint if is_large(self.documents) else streamed.hexdigest()
        return SplitInfo(shards, None, self.documents, self.tokens, self.bytes, fingerprint)


@dataclass(frozen=True)
class Portion:
    """What a split takes from one shard, or from a run of them."""

    tally: Tally
    extents: Ints
    """Rows of a table of extents, as if the split began here."""
    words: Array | None
    """None where they were not asked for."""

    def extents_after(self, before: Tally) -> Ints:
        return self.extents + np.array([*before.sizes, 0, 0, 0, 0])


def describe(
    shards: list[Shard], first: int, taken: Iterable[Array] | None = None, append: Callable[[Ints], None] | None = None
) -> SplitInfo:
    """`first` is the manifest's number for the first shard. `taken` flags each shard's documents; None takes all.

    `append` gets the table of extents, some rows at a time.
    """
    may_be_large = is_large(sum(shard.rows("hashes") for shard in shards))
    streamed = xxhash.xxh3_128()
    total = Tally()

    def wants_words() -> bool:
        return not (may_be_large if taken is None else is_large(total.documents))

    for portion in portions(shards, first, taken, wants_words, with_sums=may_be_large):
        if portion.words is not None:
            streamed.update(portion.words.data)
        if append:
            append(portion.extents_after(total))
        total += portion.tally
    if append:
        append(np.array([[*total.sizes, 0, 0, 0, 0]], np.int64))
    return total.as_split((first, first + len(shards)), streamed)


def portions(
    shards: list[Shard], first: int, taken: Iterable[Array] | None, wants_words: Callable[[], bool], with_sums: bool
) -> Iterator[Portion]:
    """That of each shard which gives a document. No array is read of one that is taken whole, unless for its words."""
    flags = (np.ones(shard.rows("hashes"), bool) for shard in shards) if taken is None else taken

    def read(item: tuple[int, tuple[Shard, Array]]) -> Portion | None:
        number, (shard, flag) = item
        return _portion(shard, number, flag, wants_words(), with_sums) if flag.any() else None

    threads = shards[0].folder.parallel_requests if shards else 1
    return filter(None, side_by_side(read, enumerate(zip(shards, flags, strict=True), first), threads))


def whole_tally(shard: Shard) -> Tally:
    """Of all the shard's documents. Its shard.json has that, unless an earlier release wrote it."""
    sums = shard.sums()
    return Tally(shard.rows("hashes"), shard.tokens, shard.info.trained, sums.bytes, sums.words)


def _portion(shard: Shard, number: int, flags: Array, with_words: bool, with_sum: bool) -> Portion:
    if flags.all():
        words = words_of(shard.array, bool(shard.info.columns)) if with_words else None
        return Portion(whole_tally(shard), np.array([[0, 0, 0, number, 0, 0, 0]], np.int64), words)
    words = words_of(shard.array, bool(shard.info.columns), flags)
    marks = before_documents(shard, edges_of(flags))
    starts = marks[::2]
    amounts = marks[1::2] - starts
    extents = np.column_stack([np.cumsum(amounts, axis=0) - amounts, np.full(len(starts), number), starts])
    documents, tokens, trained = amounts.sum(axis=0).tolist()
    size = int(shard.array("origins")[:, 2][flags].sum())
    tally = Tally(documents, tokens, trained, size, WordSum.of(words) if with_sum else WordSum())
    return Portion(tally, extents, words if with_words else None)


def edges_of(flags: Array) -> Ints:
    """Where each run of set flags starts and stops, in turn."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False))


def before_documents(shard: Shard, documents: Ints) -> Ints:
    """For each: the documents, the tokens and the trained tokens that come before it in the shard."""
    tokens = trained = shard.array("offsets")[documents]
    if "mask" in shard.info.arrays:
        # No run crosses a document's boundary, so this is the count before the next run.
        runs = shard.array("mask")
        trained = np.append(runs[:, 2], shard.info.trained)[np.searchsorted(runs[:, 0], tokens)]
    return np.column_stack([documents, tokens, trained])
