"""The order in which `concat` joins a source's documents in each pass. A *place* counts documents in that order."""

import bisect
import warnings
from collections.abc import Callable

import numpy as np

from tokenloom.arrays import Array, Ints, slices
from tokenloom.errors import TokenloomWarning, printable
from tokenloom.order.layout import LayoutContext, count_targets, round_up
from tokenloom.order.permutations import permute


def ring_sizes(lengths: Ints, isolated: bool, align: int) -> Ints:
    """The offsets that documents of these lengths take on a ring: their inputs and, if isolated, their padding."""
    return round_up(lengths - 1, align) if isolated else lengths


class DocumentOrder:
    """The stored order, in every pass."""

    identity: object = "stored"
    """JSON for all that decides the order, besides the documents and the pass."""
    varies = False

    def documents_at(self, passes: Ints, places: Ints) -> Ints:
        return places

    def places_of(self, number: int, documents: Ints) -> Ints:
        """The inverse of `documents_at`, for pass `number` and documents in rising order."""
        return documents


class PermutedOrder(DocumentOrder):
    """A keyed permutation of all documents for each pass."""

    varies = True

    def __init__(self, setting: LayoutContext) -> None:
        self._key = setting.key("documents")
        self._permuted = setting.documents.count
        self.identity = self._key

    def documents_at(self, passes: Ints, places: Ints) -> Ints:
        return permute(places, self._permuted, self._key, passes)

    def places_of(self, number: int, documents: Ints) -> Ints:
        return permute(documents, self._permuted, self._key, np.full(len(documents), number), inverse=True)


class MaskedOrder(PermutedOrder):
    """For documents with a loss mask: permutes them so that the same rows have a target in every pass.

    A document is *dense* if it has a target, and under half a row of positions without one. Any full row of dense
    documents then has a target. They come first, permuted but for the last, and the others follow in stored order:

        dense, permuted | the last dense one | the others

    So a row either has a target from a dense document, or the same content in every pass.
    """

    def __init__(self, setting: LayoutContext, isolated: bool) -> None:
        super().__init__(setting)
        self._setting = setting
        self._isolated = isolated
        table = setting.cached(setting.index_name("dense documents", isolated), self._list_documents)
        self._listed = table["documents"]
        self._dense = int(table["dense"][0])
        self._permuted = max(0, self._dense - 1)
        self.identity = [self._key, setting.seq_len]
        if (count := setting.documents.count) > 2 * self._dense:
            message = (
                f'Source "{setting.name}": shuffle: documents leaves {count - self._dense:,} of {count:,} documents in '
                "stored order, since they have no target, or half a row or more of untrained tokens. Set layout: pack, "
                "or raise seq_len."
            )
            warnings.warn(printable(message), TokenloomWarning, stacklevel=2)

    def _is_dense(self, numbers: Ints) -> Array:
        setting = self._setting
        starts, lengths = setting.documents.spans(numbers)
        targets = count_targets(setting.documents, starts, lengths - 1)
        untrained = ring_sizes(lengths, self._isolated, setting.align) - targets
        return (targets > 0) & (2 * untrained < setting.seq_len)

    def _list_documents(self, allocate: Callable[[int], Array]) -> dict[str, Array]:
        """Builds the cached list of the dense documents and then the others, each in stored order."""
        count = self._setting.documents.count
        dense = sum(int(self._is_dense(numbers).sum()) for numbers in slices(count))
        listed = allocate(count)
        ends = [0, dense]
        for numbers in slices(count):
            is_dense = self._is_dense(numbers)
            for part, own in enumerate([numbers[is_dense], numbers[~is_dense]]):
                listed[ends[part] : ends[part] + len(own)] = own
                ends[part] += len(own)
        return {"documents": listed, "dense": np.array([dense])}

    def documents_at(self, passes: Ints, places: Ints) -> Ints:
        entries = places.copy()
        moves = places < self._permuted
        entries[moves] = super().documents_at(passes[moves], places[moves])
        return self._listed[entries]

    def places_of(self, number: int, documents: Ints) -> Ints:
        # 1. Find the documents' entries in the part of each half of the list that spans their numbers.
        entries = np.empty_like(documents)
        for first, end in ((0, self._dense), (self._dense, len(self._listed))):
            low = bisect.bisect_left(self._listed, documents[0], first, end)
            high = bisect.bisect_right(self._listed, documents[-1], first, end)
            _, own, listed = np.intersect1d(documents, self._listed[low:high], assume_unique=True, return_indices=True)
            entries[own] = low + listed
        # 2. Undo the permutation.
        moves = entries < self._permuted
        entries[moves] = super().places_of(number, entries[moves])
        return entries
