"""Vectorised look-ups of a split's documents, positions and loss mask, without reading a token.

A *position* counts tokens from the start of the split, as if its documents lay end to end. An *extent* is a run of the
split's documents that are consecutive in one shard.
"""

import bisect

import numpy as np
from numpy.typing import DTypeLike

from tokenloom.arrays import Array, Ints, bounds, expand, groups
from tokenloom.compiled import early_kernel, inlined, int64s, kernel, prefetch
from tokenloom.store import npy
from tokenloom.store.columns import ANSWER_COUNTS, ANSWER_ENDS
from tokenloom.store.files import StoreFiles
from tokenloom.store.kept_columns import KeptColumns
from tokenloom.store.manifest import (
    DOCUMENTS,
    FIRST_DOCUMENT,
    FIRST_TOKEN,
    FIRST_TRAINED,
    SHARD,
    TOKENS,
    TRAINED,
)
from tokenloom.store.mmap_pool import MmapPool
from tokenloom.store.paged import Paged

_AT_ONCE = 256  # values that are bisected together


class DocumentIndex:
    """Maps a split's document numbers and token positions to shards, through its table of extents."""

    def __init__(self, files: StoreFiles, split: str) -> None:
        files.check_sizes()
        self.files = files
        self.info = info = files.manifest.splits[split]
        self._table = extents = files.table(split)
        entries = files.manifest.shards
        if extents[0][:SHARD].any() or extents[-1][:TRAINED].tolist() != [info.documents, info.tokens]:
            raise npy.Damaged(files.path, "its extents do not match its manifest")
        self.count = info.documents
        self.tokens = info.tokens
        self.masked = files.manifest.masked
        self.outside = files.outside
        self.kept = KeptColumns(files)
        self.counts: dict[str, int] = {}
        """How its documents differ from those of the split."""
        self.itemsizes = np.array([np.dtype(files.dtype_of(number)).itemsize for number in range(len(entries))])
        """The bytes of a token in each shard. Those of joined stores may differ."""
        self.itemsize = int(self.itemsizes.max())
        # For each shard: documents, tokens and mask runs.
        self.sizes = sizes = np.array([(entry.documents, entry.tokens, entry.runs) for entry in entries], np.int64)

        def open_array(name: str, shard: int, dtype: str, *shape: int) -> Array:
            return files.array(shard, name, dtype, *map(int, shape))

        self._offsets = MmapPool(len(sizes), lambda s: open_array("offsets", s, "int64", sizes[s, 0] + 1))
        self._masks = MmapPool(len(sizes), lambda s: open_array("mask", s, "int64", sizes[s, 2], 3))
        self._tokens = MmapPool(len(sizes), lambda s: open_array("tokens", s, files.manifest.dtype, sizes[s, 1]))

    @property
    def _extents(self) -> Ints:
        """The table of extents. Only the rows that `_find` has returned, and the one after each, are verified."""
        return self._table.unchecked if isinstance(self._table, Paged) else self._table

    def tokens_of(self, shard: int) -> Array:
        return self._tokens.holding(np.array([shard])).arrays[shard]

    def read(self, shard: int, start: int, stop: int, dtype: DTypeLike) -> Array:
        """A copy of these tokens of a shard."""
        return self.files.copy_tokens(shard, self.tokens_of(shard)[start:stop], dtype)

    def token_at(self, shard: int, offset: int) -> int:
        """One token. Of a remote shard, only its block is fetched."""
        files = self.files
        if not files.is_remote(shard):
            return int(self.read(shard, offset, offset + 1, np.int64)[0])
        block, inside = divmod(offset, npy.BLOCK // int(self.itemsizes[shard]))
        return int(files.blocks(shard).open(block).view(files.dtype_of(shard))[inside])

    def mask_of(self, shard: int) -> Array:
        return self._masks.holding(np.array([shard])).arrays[shard]

    def _find(self, values: Ints, per_document: int, per_token: int) -> tuple[Ints, Ints]:
        """The extent and the shard of each value, a count of `per_document` * documents + `per_token` * tokens."""
        extents, shards = _output_arrays(values)
        valid = _find_extents(self._extents, self.sizes, values, per_document, per_token, extents, shards)
        if isinstance(table := self._table, Paged):
            # Whatever a bisection met on its way, it is right if the two rows between which it ends are intact.
            if not valid:
                table.confirm_all()
            if not (valid and table.confirm(extents) and table.confirm(extents + 1)):
                valid = _find_extents(self._extents, self.sizes, values, per_document, per_token, extents, shards)
        if not valid:
            raise npy.Damaged(self.files.path, "its offsets lead outside its shards")
        return extents, shards

    def spans(self, documents: Ints) -> tuple[Ints, Ints]:
        """The position and the length of each document."""
        extents, shards = self._find(documents, 1, 0)
        maps = self._offsets.holding(shards)
        starts, lengths = _output_arrays(documents)
        bad = _spans(self._extents, extents, maps.addresses, self.sizes, documents, starts, lengths)
        if bad >= 0:
            raise npy.Damaged(self.files.shard_path(bad) / "offsets.npy", "its offsets do not rise")
        return starts, lengths

    def locate(self, positions: Ints, less: int = 0) -> Ints:
        """The document at each position, were every document shorter by `less` tokens."""
        extents, shards = self._find(positions, -less, 1)
        maps = self._offsets.holding(shards)
        return _locate(self._extents, extents, maps.addresses, positions, less)

    def trained(self, positions: Ints) -> Ints:
        """How many tokens before each position carry loss."""
        if not self.masked:
            return positions
        extents, shards = self._find(positions, 0, 1)
        maps = self._masks.holding(shards)
        counts = np.empty(len(positions), np.int64)
        bad = _trained(self._extents, extents, maps.addresses, self.sizes, positions, counts)
        if bad >= 0:
            raise npy.Damaged(self.files.shard_path(bad) / "mask.npy", "its runs do not add up")
        return counts

    def place(self, positions: Ints) -> tuple[Ints, Ints, Ints]:
        """For each position: its shard, its offset there, and how many tokens are left in its extent."""
        extents, shards = self._find(positions, 0, 1)
        offsets, room = _output_arrays(positions)
        _places(self._extents, extents, positions, offsets, room)
        return shards, offsets, room

    def home(self, documents: Ints) -> tuple[Ints, Ints]:
        """For each document: its shard, and its number there."""
        extents, shards = self._find(documents, 1, 0)
        return shards, documents + self._extents[extents, FIRST_DOCUMENT] - self._extents[extents, DOCUMENTS]

    def document_at(self, shard: int, row: int) -> int | None:
        """The inverse of `home`. None if the split does not take that document of the shard."""
        table = self._table[:]
        at = bisect.bisect(
            range(len(table) - 1), (shard, row), key=lambda e: (table[e, SHARD], table[e, FIRST_DOCUMENT])
        )
        if not at or table[at - 1, SHARD] != shard:
            return None
        document = int(table[at - 1, DOCUMENTS] + row - table[at - 1, FIRST_DOCUMENT])
        return document if document < table[at, DOCUMENTS] else None

    def numbers_in_store(self, documents: Ints) -> Ints:
        """The number that each document has in the split's `Store`."""
        return documents

    def copies_of(self, document: int) -> list[int]:
        """The inverse of `numbers_in_store`."""
        return [document]

    def origins(self, documents: Ints) -> list[tuple[str, int]]:
        """The file and the line that each document came from."""
        manifest = self.files.manifest
        shards, rows = self.home(documents)
        found = np.empty((len(documents), 2), np.int64)
        for number, at in groups(shards):
            entry = manifest.shards[number]
            path = self.files.shard_path(number) / "origins.npy"
            origins = self.files.array(number, "origins", "int64", entry.documents, 3)
            found[at] = origins[rows[at], :2] + np.array([entry.file, entry.line])
            if not 0 <= found[at, 0].min() <= found[at, 0].max() < len(manifest.files):
                raise npy.Damaged(path, "it names a file that the manifest lacks")
        return [(manifest.files[file], line) for file, line in found.tolist()]

    def column(self, name: str, documents: Ints) -> Array:
        """These documents' rows of a shard array that has one row per document."""
        shards, rows = self.home(documents)
        found = []
        for number, at in groups(shards):
            shard = self.files.shard(number)
            # Rows are cut at `divide`, and a wrong one would train on the wrong tokens.
            array = shard.checked(name) if name == "divide" else shard.array(name)
            if len(array) != self.sizes[number, 0]:
                raise npy.Damaged(shard.folder / f"{name}.npy", "it does not have a row for each document")
            found.append((at, array[rows[at]]))
        result = np.empty((len(documents), *found[0][1].shape[1:]), found[0][1].dtype)
        for at, values in found:
            result[at] = values
        return result

    @property
    def has_answer_ends(self) -> bool:
        """Whether its shards were prepared for `overflow: turns`."""
        first = self.home(np.zeros(1, np.int64))[0][0]
        return ANSWER_ENDS in self.files.shard(int(first)).info.arrays

    def last_answer_ends(self, documents: Ints, longest: int) -> Ints:
        """Each document's length up to the end of its last answer within `longest` tokens, or 0 if it has none."""
        shards, rows = self.home(documents)
        result = np.zeros_like(documents)
        for number, at in groups(shards):
            shard = self.files.shard(number)
            counts = shard.checked(ANSWER_COUNTS).reshape(-1)
            ends = shard.checked(ANSWER_ENDS)
            if len(counts) != self.sizes[number, 0] or counts.min() < 0 or counts.sum() != len(ends):
                raise npy.Damaged(shard.folder / f"{ANSWER_ENDS}.npy", "it does not have a list for each document")
            owner, nth = expand(counts[rows[at]])
            own = ends[bounds(counts)[rows[at]][owner] + nth]
            np.maximum.at(result, np.arange(len(documents))[at][owner], np.where(own <= longest, own, 0))
        return result


def _output_arrays(values: Ints) -> tuple[Ints, Ints]:
    """Two arrays for a kernel to fill."""
    return np.empty(len(values), np.int64), np.empty(len(values), np.int64)


@early_kernel
def _find_extents(
    table: Ints, sizes: Ints, values: Ints, per_document: int, per_token: int, extents: Ints, shards: Ints
) -> bool:
    """Bisects for the last extent that starts at or before each value. Returns False if the table is damaged.

    The other kernels index memory without checks, and rely on the bounds that are checked here.
    """
    low = shard = begin = end = 0
    is_scattered = False
    for first in range(0, len(values), _AT_ONCE):
        stop = min(first + _AT_ONCE, len(values))
        # Values often come in order, so the previous extent is tried first. Where that has mostly failed, all are
        # bisected together.
        if is_scattered:
            _bisect_together(table, values[first:stop], per_document, per_token, extents[first:stop])
        misses = 0
        for i in range(first, stop):
            value = values[i]
            if not begin <= value < end:
                misses += 1
                low = extents[i] if is_scattered else _bisect_one(table, value, per_document, per_token)
                shard = table[low, SHARD]
                documents = table[low + 1, DOCUMENTS] - table[low, DOCUMENTS]
                tokens = table[low + 1, TOKENS] - table[low, TOKENS]
                begin = table[low, DOCUMENTS] * per_document + table[low, TOKENS] * per_token
                end = begin + documents * per_document + tokens * per_token
                if not (
                    begin <= value < end + per_token
                    and 0 <= shard < len(sizes)
                    and 0 < documents <= sizes[shard, 0] - table[low, FIRST_DOCUMENT]
                    and 0 < tokens <= sizes[shard, 1] - table[low, FIRST_TOKEN]
                    and min(table[low, FIRST_DOCUMENT], table[low, FIRST_TOKEN]) >= 0
                    and min(table[low, DOCUMENTS], table[low, TOKENS]) >= 0
                ):
                    return False
            extents[i] = low
            shards[i] = shard
        is_scattered = 4 * misses > _AT_ONCE
    return True


@inlined
def _bisect_one(table: Ints, value: int, per_document: int, per_token: int) -> int:
    low = 0
    high = len(table) - 1
    while high - low > 1:
        middle = (low + high) >> 1
        if table[middle, DOCUMENTS] * per_document + table[middle, TOKENS] * per_token <= value:
            low = middle
        else:
            high = middle
    return low


@inlined
def _bisect_together(table: Ints, values: Ints, per_document: int, per_token: int, extents: Ints) -> None:
    """Takes each round for all values and without a branch, so that the processor overlaps them. It is 4x as fast."""
    extents[:] = 0
    left = len(table) - 1
    while left > 1:
        half = left >> 1
        for i in range(len(values)):
            middle = np.uint64(extents[i] + half)  # unsigned, or numba would test it for a negative index
            start = table[middle, DOCUMENTS] * per_document + table[middle, TOKENS] * per_token
            extents[i] += half * (start <= values[i])
        left -= half


@early_kernel
def _places(table: Ints, extents: Ints, positions: Ints, offsets: Ints, room: Ints) -> None:
    """Writes each position's offset in its shard, and the tokens left in its extent."""
    for i, extent in enumerate(extents):
        offsets[i] = positions[i] - table[extent, TOKENS] + table[extent, FIRST_TOKEN]
        room[i] = table[extent + 1, TOKENS] - positions[i]


@kernel
def _spans(
    table: Ints, extents: Ints, addresses: Ints, sizes: Ints, documents: Ints, starts: Ints, lengths: Ints
) -> int:
    """Writes each document's position and length. Returns the number of a damaged shard, or -1."""
    for i, extent in enumerate(extents):
        ahead = min(i + 16, len(extents) - 1)  # documents may come in any order, so a later one's offset is fetched now
        later = documents[ahead] - table[extents[ahead], DOCUMENTS] + table[extents[ahead], FIRST_DOCUMENT]
        prefetch(addresses[table[extents[ahead], SHARD]] + 8 * later)
        shard = table[extent, SHARD]
        offsets = int64s(addresses[shard])
        at = documents[i] - table[extent, DOCUMENTS] + table[extent, FIRST_DOCUMENT]
        if not 0 <= offsets[at] < offsets[at + 1] <= sizes[shard, 1]:
            return shard
        starts[i] = offsets[at] - table[extent, FIRST_TOKEN] + table[extent, TOKENS]
        lengths[i] = offsets[at + 1] - offsets[at]
        if starts[i] < table[extent, TOKENS] or starts[i] + lengths[i] > table[extent + 1, TOKENS]:
            return shard
    return -1


@kernel
def _locate(table: Ints, extents: Ints, addresses: Ints, positions: Ints, less: int) -> Ints:
    """Bisects the offsets of each position's extent for the document that holds it."""
    documents = np.empty(len(positions), np.int64)
    for i, extent in enumerate(extents):
        offsets = int64s(addresses[table[extent, SHARD]])
        # Add these to a document's number and offset in the shard to get those in the split.
        number = table[extent, DOCUMENTS] - table[extent, FIRST_DOCUMENT]
        position = table[extent, TOKENS] - table[extent, FIRST_TOKEN]
        low = table[extent, FIRST_DOCUMENT]
        high = table[extent + 1, DOCUMENTS] - number
        while high - low > 1:
            middle = (low + high) >> 1
            if offsets[middle] + position - less * (middle + number) <= positions[i]:
                low = middle
            else:
                high = middle
        documents[i] = low + number
    return documents


@kernel
def _trained(table: Ints, extents: Ints, addresses: Ints, sizes: Ints, positions: Ints, result: Ints) -> int:
    """Writes the number of trained tokens before each position. Returns the number of a damaged shard, or -1.

    A mask run is three numbers: its start, its stop, and the shard's trained tokens before it.
    """
    for i, extent in enumerate(extents):
        shard = table[extent, SHARD]
        runs = int64s(addresses[shard])
        offset = positions[i] - table[extent, TOKENS] + table[extent, FIRST_TOKEN]
        # 1. Bisect for the last run that starts at or before the offset.
        low = -1
        high = sizes[shard, 2]
        while high - low > 1:
            middle = (low + high) >> 1
            if runs[3 * middle] <= offset:
                low = middle
            else:
                high = middle
        # 2. Count the shard's trained tokens up to the offset, and convert that to the split's count.
        before = 0 if low < 0 else runs[3 * low + 2] + min(offset, runs[3 * low + 1]) - runs[3 * low]
        result[i] = before - table[extent, FIRST_TRAINED] + table[extent, TRAINED]
        # 3. Check the count against the extent, and the run against its neighbours.
        valid = table[extent, TRAINED] <= result[i] <= table[extent + 1, TRAINED]
        for run in range(max(low - 1, 0), min(low + 1, sizes[shard, 2] - 1)):
            start = runs[3 * run]
            stop = runs[3 * run + 1]
            earlier = runs[3 * run + 2]
            valid &= 0 <= start <= stop <= runs[3 * run + 3] and earlier + stop - start == runs[3 * run + 5]
        if not valid:
            return shard
    return -1
