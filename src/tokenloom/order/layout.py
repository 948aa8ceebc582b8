"""The interface of layouts. A layout cuts one source's documents into the numbered rows of a pass."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, runtime_checkable

import numpy as np

from tokenloom.arrays import Array, Ints, slices
from tokenloom.errors import TokenloomError
from tokenloom.hashing import key

Build = Callable[[Callable[[int], Array]], dict[str, Array]]
"""Makes named arrays for the cache. Its argument allocates an int64 array of a given length."""
_TOKENS_AT_ONCE = 1 << 23


class CachedArray(Protocol):
    """An array that is kept in the cache. It may be too large to read whole, which `column[:]` does."""

    def __len__(self) -> int: ...
    def __getitem__(self, rows: Any, /) -> Any: ...
    def searchsorted(self, values: Any, /, side: Literal["left", "right"] = "left") -> Any: ...


Cached = Callable[[object, Build], Mapping[str, CachedArray]]
"""Returns the arrays that the cache has for the documents and a JSON key, and calls `Build` if it has none.

`Build` is called again if the arrays turn out to be damaged, so it must give the same at any later time.
"""


class Documents(Protocol):
    """The lengths and masks of a store. A *position* counts tokens as if the documents lay end to end."""

    count: int
    tokens: int
    masked: bool

    def spans(self, documents: Ints) -> tuple[Ints, Ints]:
        """The position and the length of each document."""

    def locate(self, positions: Ints, less: int = 0) -> Ints:
        """The document at each position, were every document shorter by `less` tokens."""

    def trained(self, positions: Ints) -> Ints:
        """How many tokens before each position carry loss."""

    def column(self, name: str, documents: Ints) -> Array:
        """These documents' rows of a stored array that has one row for each document."""


@runtime_checkable
class Conversations(Protocol):
    """Documents that know where their answers end."""

    def last_answer_ends(self, documents: Ints, longest: int) -> Ints:
        """Each document's length up to the end of its last answer within `longest` tokens, or 0 if it has none."""


@dataclass(frozen=True, kw_only=True)
class Cut:
    """How `pack` and `windows` cut documents into pieces. The defaults are those of predicting the next token."""

    skip_first: int = 0
    skip_last: int = 1
    """So many tokens at each end of a document are in no piece. A last token is a target, and no input."""
    room: int = 0
    """The positions that are kept free beside each piece."""
    room_if_cut: int = 0
    """And beside each full piece of a document too long for one row. At most `room`, so no other piece fits there."""

    def inputs(self, lengths: Any) -> Any:
        """How many tokens of documents of these lengths are in pieces."""
        return lengths - (self.skip_first + self.skip_last)

    def longest(self, seq_len: int) -> int:
        """The length of the longest document that is one piece."""
        return seq_len - self.room + self.skip_first + self.skip_last

    def stride(self, seq_len: int) -> int:
        """The tokens in each full piece of a longer one."""
        return seq_len - self.room - self.room_if_cut


@dataclass(frozen=True, kw_only=True)
class LayoutContext:
    """What every layout is given: the source's documents, the recipe's keys that bear on rows, and the cache."""

    name: str
    documents: Documents
    seq_len: int
    seed: int
    shuffle: bool | str
    varies: bool
    """Whether rows may differ from pass to pass. False outside training, and with `shuffle: false`."""
    cached: Cached
    cut: Cut = Cut()
    align: int = 1
    """Each sequence in a row is padded to a multiple of this, which divides `seq_len`."""

    def index_name(self, what: str, choice: object) -> list[object]:
        """The name in the cache of a table that depends on `seq_len`, on `align` and on one more choice."""
        return [what, self.seq_len, choice, *([self.align] if self.align > 1 else [])]

    def key(self, purpose: str) -> int:
        """The random key of this source for one purpose: K(purpose) in docs/internals/order.md."""
        return key(self.seed, self.name, purpose)


@dataclass(frozen=True)
class Spans:
    """The runs of tokens that fill some rows, sorted by row and then as they lie in the row.

    A span's inputs are `tokens[start:start + count]`, and its targets lie one further on.
    """

    row: Ints
    """The place of the row among those asked for."""
    start: Ints
    count: Ints
    last_target: Ints | None = field(default=None, kw_only=True)
    """Where documents are joined in another order than the stored one: the position of each span's last target.
    Every span then lies in one document."""

    @property
    def size(self) -> Ints:
        """The positions that each fills in its row, before any padding. An objective may add to its tokens."""
        return self.count

    def last_targets(self, tokens: int) -> Ints:
        """The position of each span's last target, in a source of so many tokens."""
        return (self.start + self.count) % tokens if self.last_target is None else self.last_target


class TooLong(Exception):
    """With `overflow: error`, a document does not fit in a row. The arguments are its number and its length."""


class Layout(ABC):
    """Maps the number of a pass and of a row to that row's spans of tokens.

    Rows are numbered before any shuffle. Every pass has the same number of them, and each has a target.
    """

    rows: int
    isolated = True
    """Whether positions restart at each span. If not, a span may run across documents."""
    many_spans = False
    """Whether a row has a span for each of its documents, of which there may be any number."""
    packed_together = 0
    """Where rows take their pieces from anywhere among some consecutive documents: how many those are."""
    first_input: int | None = None
    """A token that takes the place of each row's first input."""
    steady = True
    """Whether every pass has the same number of targets."""
    even: tuple[int, int] | None = None
    """Where all rows but the last have the same number of targets: that number, and the last row's."""
    framing: object = None
    """The objective by which its pieces are cut and measured, if there is one."""
    measures_lengths = True
    """Whether `measure` gives a row's real length, by which its cost is known."""
    can_align = False
    """Whether its rows have room for the padding of `align`, and `measure` counts that."""

    def __init__(self, setting: LayoutContext) -> None:
        if setting.align > 1 and not self.can_align:
            raise TokenloomError(
                f'Source "{setting.name}": align pads the sequences of text, chat and ids, and the rows of this kind '
                "are built otherwise. Remove align."
            )
        self.setting = setting
        self.documents = setting.documents
        self.losses: dict[str, int] = {}
        """What each pass leaves out or cuts, crops aside."""

    @abstractmethod
    def spans(self, passes: Ints, rows: Ints) -> Spans:
        """The spans of these rows. `passes` has the number of the pass for each."""

    def rows_holding(self, number: int, start: int, stop: int) -> Ints | None:
        """The inverse of `spans`: the rows of pass `number` with an input among positions start:stop.

        The positions lie in one document, and crops are ignored. None if the layout has no inverse.
        """
        return None

    @property
    def rows_at_once(self) -> int:
        """How many rows' spans may be in memory together. A long row of short documents has thousands."""
        return max(1, _TOKENS_AT_ONCE // self.setting.seq_len) if self.many_spans else _TOKENS_AT_ONCE

    def measure(self, passes: Ints, rows: Ints) -> tuple[Ints, Ints]:
        """The length of each of these rows, which is its inputs and the padding of `align`, and its targets."""
        if len(rows) <= (size := self.rows_at_once):
            return self._measure_spans(passes, rows)
        inputs = np.empty_like(rows)
        targets = np.empty_like(rows)
        for first in range(0, len(rows), size):
            part = slice(first, first + size)
            inputs[part], targets[part] = self._measure_spans(passes[part], rows[part])
        return inputs, targets

    def _measure_spans(self, passes: Ints, rows: Ints) -> tuple[Ints, Ints]:
        spans = self.spans(passes, rows)
        firsts = np.searchsorted(spans.row, np.arange(len(rows)))
        targets = count_targets(self.documents, spans.start, spans.count)
        sizes = spans.count + self.padding(spans.row, spans.count) if self.setting.align > 1 else spans.count
        return np.add.reduceat(sizes, firsts), np.add.reduceat(targets, firsts)

    def padding(self, row: Ints, sizes: Ints) -> Ints:
        """The positions that `align` adds after each span of whole rows. A row that is not isolated is one sequence."""
        if self.setting.align == 1:
            return np.zeros_like(sizes)
        if self.isolated:
            return -sizes % self.setting.align
        padding = np.zeros_like(sizes)
        lasts = np.flatnonzero(np.diff(row, append=-1))
        padding[lasts] = -np.diff(np.cumsum(sizes)[lasts], prepend=0) % self.setting.align
        return padding

    def total_padding(self, passes: Ints, rows: Ints) -> int:
        """The positions that `align` adds to these rows in all."""
        total = 0
        for at in slices(len(rows) if self.setting.align > 1 else 0, self.rows_at_once):
            spans = self.spans(passes[at], rows[at])
            total += int(self.padding(spans.row, spans.size).sum())
        return total


def round_up(sizes: Any, multiple: int) -> Any:
    return sizes if multiple == 1 else sizes + -sizes % multiple


def count_targets(documents: Documents, start: Ints, count: Ints) -> Ints:
    """The number of targets in each span, leaving out those outside the loss mask."""
    if not documents.masked:
        return count
    # A span that ends the ring has the first token as its last target, and no mask trains a document's first token.
    return documents.trained(np.minimum(start + count + 1, documents.tokens)) - documents.trained(start + 1)


def overlapping(starts: CachedArray, counts: CachedArray, start: int, stop: int) -> Ints:
    """Which spans share a position with start:stop. They are disjoint and rising, and a count's sign is ignored."""
    first, end = starts.searchsorted([start, stop]).tolist()
    reaches = first > 0 and starts[first - 1] + abs(counts[first - 1]) > start
    return np.arange(first - int(reaches), end)
