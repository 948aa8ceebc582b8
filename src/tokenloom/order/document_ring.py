"""A ring whose offsets do not follow from the stored positions: its documents are permuted, or padded, or both.

Each pass has a table of running totals, with the offset of every STRIDE-th document. A row is found by bisecting the
table, and walking on from there through the documents' lengths.
"""

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tokenloom.arrays import Array, Ints, bounds, groups, slices
from tokenloom.compiled import kernel
from tokenloom.order.document_order import DocumentOrder, ring_sizes
from tokenloom.order.layout import CachedArray, LayoutContext, Spans
from tokenloom.order.ring import Ring

STRIDE = 8
"""So the table of a pass takes a byte for each document."""
# Up to this many documents, a plan may reach over very many passes, whose tables are built together and not kept.
_FEW_DOCUMENTS = 1 << 10
# Below this many, a table is built faster than it is written.
_WORTH_KEEPING = 1 << 17
_TABLES_HELD = 4
_ARC, _START, _COUNT, _LAST_TARGET = range(4)


class DocumentRing(Ring):
    """The documents in the `order` of each pass. Isolated ones are padded to a multiple of the setting's `align`."""

    def __init__(self, setting: LayoutContext, isolated: bool, order: DocumentOrder) -> None:
        super().__init__(setting.documents, isolated)
        self._cached = setting.cached
        self._order = order
        self._isolated = isolated
        self._align = setting.align if isolated else 1
        self._strides = -(-setting.documents.count // STRIDE)
        self._tables: dict[int, CachedArray] = {}
        if self._align > 1:
            self.size = int(setting.cached(["ring size", self._align], self._sum_sizes)["size"][0])

    def _sizes(self, documents: Ints) -> Ints:
        return ring_sizes(self._documents.spans(documents)[1], self._isolated, self._align)

    def _sum_sizes(self, allocate: Callable[[int], Array]) -> dict[str, Array]:
        return {"size": np.array([sum(int(self._sizes(some).sum()) for some in slices(self._documents.count))])}

    def _build_table(self, number: int, allocate: Callable[[int], Array]) -> dict[str, Array]:
        """Reads the lengths in stored order, which is fastest, and adds each to the stride that has its document."""
        totals = allocate(self._strides + 1)
        totals[:] = 0
        for documents in slices(self._documents.count):
            _add_to_strides(totals, self._order.places_of(number, documents), self._sizes(documents))
        _accumulate(totals)
        return {"totals": totals}

    def _table(self, number: int) -> CachedArray:
        """The offset at which each stride of a pass starts, and then the ring's size."""
        number = number if self._order.varies else 0
        if (table := self._tables.get(number)) is None:
            build = functools.partial(self._build_table, number)
            if self._documents.count < _WORTH_KEEPING:
                table = build(lambda size: np.empty(size, np.int64))["totals"]
            else:
                name = ["ring", STRIDE, self._order.identity, self._isolated, self._align, number]
                table = self._cached(name, build)["totals"]
            # A new dict, since another thread may be reading this one.
            self._tables = dict([*self._tables.items(), (number, table)][-_TABLES_HELD:])
        return table

    def _find_strides(self, passes: Ints, offsets: Ints, counts: Ints) -> tuple[Ints, Ints, Ints]:
        """For each arc: its first stride, the one after its last, and the offset at which the first starts."""
        count = self._documents.count
        if count <= _FEW_DOCUMENTS:
            # One table runs through all these passes, each of which adds the ring's size to it.
            numbers, nth = np.unique(passes, return_inverse=True)
            sizes = self._sizes(
                self._order.documents_at(numbers.repeat(count), np.tile(np.arange(count), len(numbers)))
            )
            table = bounds(np.add.reduceat(sizes.reshape(-1, count), np.arange(0, count, STRIDE), axis=1).reshape(-1))
            firsts, ends, bases = _bisect(table, offsets + nth * self.size, counts)
            return firsts - nth * self._strides, ends - nth * self._strides, bases - nth * self.size
        firsts, ends, bases = np.empty((3, len(offsets)), np.int64)
        for number, at in groups(passes):
            firsts[at], ends[at], bases[at] = _bisect(self._table(number), offsets[at], counts[at])
        return firsts, ends, bases

    def spans(self, passes: Ints, offsets: Ints, counts: Ints) -> Spans:
        """A span for each document in each row."""
        if not len(offsets):
            return Spans(offsets, offsets, offsets)
        row, offsets, counts = self._arcs(offsets, counts)
        passes = passes[row]
        # 1. List the documents of the strides that each arc reaches. Unless they are isolated, the last target is the
        #    first token of one more.
        count = self._documents.count
        firsts, ends, bases = self._find_strides(passes, offsets, counts)
        listed = np.minimum(ends * STRIDE, count) - firsts * STRIDE + int(not self._isolated)
        edges = bounds(listed)
        documents = self._order.documents_at(passes.repeat(listed), _count_from(firsts * STRIDE, edges, count))
        # 2. Clip them to their arcs.
        starts, lengths = self._documents.spans(documents)
        table = np.empty((4, len(documents)), np.int64)
        found = _clip(table, starts, lengths, edges, offsets - bases, counts, self._isolated, self._align)
        spans = Spans(row[table[_ARC, :found]], table[_START, :found], table[_COUNT, :found])
        return spans if self._isolated else replace(spans, last_target=table[_LAST_TARGET, :found])

    def arc(self, number: int, start: int, stop: int) -> tuple[int, int]:
        document = self._documents.locate(np.array([start]))
        begin, length = (int(column[0]) for column in self._documents.spans(document))
        stride, inside = divmod(int(self._order.places_of(number, document)[0]), STRIDE)
        offset = int(self._table(number)[stride]) + start - begin
        if inside:
            before = self._order.documents_at(np.full(inside, number), stride * STRIDE + np.arange(inside))
            offset += int(self._sizes(before).sum())
        return offset, min(stop, begin + length - int(self._isolated)) - start


def _bisect(table: CachedArray, offsets: Ints, counts: Ints) -> tuple[Ints, Ints, Ints]:
    """As `_find_strides`, in one table. Arcs are looked up in rising order, so that they share cache lines."""
    order = np.argsort(offsets)
    firsts, ends = np.empty((2, len(offsets)), np.int64)
    firsts[order] = table.searchsorted(offsets[order], "right") - 1
    ends[order] = table.searchsorted((offsets + counts)[order])
    return firsts, ends, table[firsts]


@kernel
def _add_to_strides(totals: Ints, places: Ints, sizes: Ints) -> None:
    for i in range(len(places)):
        totals[1 + places[i] // STRIDE] += sizes[i]


@kernel
def _accumulate(totals: Ints) -> None:
    """A running sum in place. numpy's would copy the array, which may be larger than memory."""
    for i in range(1, len(totals)):
        totals[i] += totals[i - 1]


@kernel
def _count_from(firsts: Ints, edges: Ints, size: int) -> Ints:
    """Entries edges[a]:edges[a + 1] count up from firsts[a], with 0 in the place of `size`."""
    places = np.empty(edges[-1], np.int64)
    for arc in range(len(firsts)):
        for at in range(edges[arc], edges[arc + 1]):
            place = firsts[arc] + at - edges[arc]
            places[at] = place if place < size else 0
    return places


@kernel
def _clip(
    table: Ints, starts: Ints, lengths: Ints, edges: Ints, skips: Ints, counts: Ints, isolated: bool, align: int
) -> int:
    """Writes a column of `table` for each document that has inputs in an arc, and returns their number.

    Arc a takes counts[a] offsets from documents edges[a]:edges[a + 1], after their first skips[a].
    """
    found = 0
    for arc in range(len(counts)):
        low = skips[arc]
        high = low + counts[arc]
        for at in range(edges[arc], edges[arc + 1] - (0 if isolated else 1)):
            inputs = lengths[at] - (1 if isolated else 0)
            begin = max(low, 0)
            end = min(high, inputs)
            if begin < end:
                table[_ARC, found] = arc
                table[_START, found] = starts[at] + begin
                table[_COUNT, found] = end - begin
                table[_LAST_TARGET, found] = starts[at] + end if end < lengths[at] else starts[at + 1]
                found += 1
            size = inputs if align == 1 else (inputs + align - 1) // align * align
            low -= size
            high -= size
    return found
