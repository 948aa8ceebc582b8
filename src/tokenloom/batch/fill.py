"""The one kernel that fills every batch."""

from typing import Any

import numpy as np

from tokenloom.arrays import Ints
from tokenloom.compiled import (
    LANES,
    count_up,
    early_kernel,
    inlined,
    int64s,
    kernel,
    prefetch,
    uint8s,
    uint16s,
    uint32s,
    widen,
)

IGNORE = -100

# The columns of a table of pieces. A piece is some tokens that lie together in one shard and go together in one row.
# Its last target is the token at NEXT_OFFSET in NEXT_SHARD. POSITION is that of its first token, so 0 begins a
# segment. Where FIRST is not negative, it takes the place of the first input. Where it is BLANK, the piece reads no
# token, and only continues its segment with positions for an objective to write. Where it is PADDING, it reads
# none either, and continues its segment with the padding of `align`.
SHARD, OFFSET, COUNT, NEXT_SHARD, NEXT_OFFSET, POSITION, FIRST = range(7)
BLANK = -2
PADDING = -3
# The columns of a table of shards. RUNS is negative where there is no mask.
ITEMSIZE, RUNS = range(2)
# The arrays of the result, and what the last one holds.
INPUTS, TARGETS, POSITIONS, EXTRA = range(4)
NOTHING, SEGMENTS, LABELS = range(3)
# Why `fill` gave up.
NOT_OPEN = 1
OVERFLOW = 2
_LINE_BYTES = 64
# A piece this short is copied sooner than memory answers, so the starts of several are then fetched at once.
_SHORT = 256
_PIECES_AHEAD = 16


def tabulate(shards: Ints, base: int, offsets: Ints, counts: Ints, positions: Ints) -> Ints:
    """A table of pieces whose last targets lie right after them. `base` is added to each shard."""
    table = np.empty((len(shards), 7), np.int64)  # numpy asks for huge pages, and a kernel would not
    _tabulate(table, shards, base, offsets, counts, positions)
    return table


@early_kernel
def _tabulate(table: Ints, shards: Ints, base: int, offsets: Ints, counts: Ints, positions: Ints) -> None:
    for i in range(len(shards)):
        table[i, SHARD] = table[i, NEXT_SHARD] = base + shards[i]
        table[i, OFFSET] = offsets[i]
        table[i, COUNT] = counts[i]
        table[i, NEXT_OFFSET] = offsets[i] + counts[i]
        table[i, POSITION] = positions[i]
        table[i, FIRST] = -1


@early_kernel
def join(pieces: Ints, rows: Ints, relink: bool) -> None:
    """Makes the pieces of each row one segment. With `relink`, each one's last target is the next one's first input."""
    for i in range(1, len(pieces)):
        if rows[i] == rows[i - 1]:
            pieces[i, POSITION] = pieces[i - 1, POSITION] + pieces[i - 1, COUNT]
            if relink:
                pieces[i - 1, NEXT_SHARD] = pieces[i, SHARD]
                pieces[i - 1, NEXT_OFFSET] = pieces[i, OFFSET]


@kernel
def extend(pieces: Ints, counts: Ints, marker: int) -> Ints:
    """Puts a piece of BLANK or PADDING after each piece whose entry in `counts` is not 0.

    It names the shards of the piece before it, so that it needs no other to be open.
    """
    table = np.empty((len(pieces) + np.count_nonzero(counts), pieces.shape[1]), np.int64)
    done = 0
    for at in range(len(pieces)):
        for _ in range(2 if counts[at] else 1):
            for column in range(pieces.shape[1]):
                table[done, column] = pieces[at, column]
            done += 1
        if counts[at]:
            table[done - 1, POSITION] += pieces[at, COUNT]
            table[done - 1, COUNT] = counts[at]
            table[done - 1, FIRST] = marker
    return table


@inlined
def _copy(tokens: Any, count: int, position: int, out: int, stride: int, ahead: int, ahead_end: int, pace: int) -> None:
    """Writes a piece's inputs, targets and positions at `out`, but not its last target, which may be in another shard.

    The next piece is anywhere in memory, so its addresses ahead:ahead_end are fetched meanwhile: a line for each `pace`
    tokens, since the processor stalls when asked for many at once.
    """
    done = 0
    while done + LANES < count:
        if not done & (pace - 1):
            prefetch(min(ahead, ahead_end))
            ahead += _LINE_BYTES
        widen(out + 8 * done, tokens, done)
        widen(out + stride + 8 * done, tokens, done + 1)
        count_up(out + 2 * stride + 8 * done, position + done)
        done += LANES
    prefetch(min(ahead, ahead_end))
    if done:  # the rest in one go, overlapping what is written
        done = count - LANES
        widen(out + 8 * done, tokens, done)
        widen(out + stride + 8 * (done - 1), tokens, done)
        count_up(out + 2 * stride + 8 * done, position + done)
        return
    inputs = int64s(out)
    targets = int64s(out + stride)
    positions = int64s(out + 2 * stride)
    for i in range(count - 1):
        inputs[i] = tokens[i]
        targets[i] = tokens[i + 1]
        positions[i] = position + i
    inputs[count - 1] = tokens[count - 1]
    positions[count - 1] = position + count - 1


@inlined
def _token(address: int, itemsize: int, offset: int) -> Any:
    """The token at `offset` in an array of `itemsize`-byte ids."""
    if itemsize == 2:
        return np.int64(uint16s(address)[offset])
    if itemsize == 8:
        return int64s(address)[offset]
    return np.int64(uint8s(address)[offset]) if itemsize == 1 else np.int64(uint32s(address)[offset])


@kernel
def _mask(runs: Any, size: int, offset: int, count: int, targets: Any) -> None:
    """Applies the loss mask: sets to IGNORE each target that lies in no run of trained tokens.

    The targets are tokens offset:offset + count of the shard. `runs` has `size` triples, each led by a start and a
    stop.
    """
    low = 0
    high = size
    while low < high:
        middle = (low + high) >> 1
        if runs[3 * middle + 1] <= offset:
            low = middle + 1
        else:
            high = middle
    done = 0
    while done < count:
        start = min(count, runs[3 * low] - offset) if low < size else count
        for i in range(done, start):
            targets[i] = IGNORE
        done = max(done, runs[3 * low + 1] - offset) if low < size else count
        low += 1


@early_kernel
def fill(
    result: Ints, pieces: Ints, edges: Ints, shards: Ints, addresses: Ints, first: int, stop: int, extra: int
) -> int:
    """Writes rows first:stop over all of `result`, which is (arrays, rows, width). If it has one row, all go there.

    Row r has pieces edges[r]:edges[r + 1]. `addresses` has each shard's tokens and then its mask. Returns 0, or else
    NOT_OPEN if a needed array is not mapped, or OVERFLOW if a piece is empty or does not fit its row.
    """
    _, rows, width = result.shape
    stride = result.strides[0]
    base = int(np.int64(result.ctypes.data))
    fetched = 0
    for row in range(rows):
        done = 0
        segment = 0
        start = base + row * width * 8
        for at in range(edges[first + row], edges[stop if rows == 1 else first + row + 1]):
            # 1. Check that the piece's arrays are mapped and that it fits.
            shard = pieces[at, SHARD]
            offset = pieces[at, OFFSET]
            count = pieces[at, COUNT]
            next_shard = pieces[at, NEXT_SHARD]
            position = pieces[at, POSITION]
            runs = shards[shard, RUNS]
            address = addresses[2 * shard]
            itemsize = shards[shard, ITEMSIZE]
            if not (address and addresses[2 * next_shard] and (runs < 0 or addresses[2 * shard + 1])):
                return NOT_OPEN
            if not 0 < count <= width - done:
                return OVERFLOW
            if pieces[at, FIRST] <= BLANK:
                _blank(start + done * 8, stride, count, position, segment, extra)
                done += count
                continue
            # 2. Find the next piece's bytes, to prefetch them during the copy.
            next_piece = min(at + 1, len(pieces) - 1)
            if pieces[next_piece, FIRST] <= BLANK:
                next_piece = min(at + 2, len(pieces) - 1)
            size = shards[pieces[next_piece, SHARD], ITEMSIZE]
            ahead = addresses[2 * pieces[next_piece, SHARD]] + pieces[next_piece, OFFSET] * size
            ahead_end = ahead + pieces[next_piece, COUNT] * size
            pace = _LINE_BYTES // size
            if count < _SHORT and fetched <= at + 1:
                fetched = min(at + _PIECES_AHEAD, len(pieces))
                _prefetch_starts(pieces, shards, addresses, at + 1, fetched)
            # 3. Copy the tokens, with a loop compiled for their width.
            out = start + done * 8
            address = address + offset * itemsize
            inputs = int64s(out)
            targets = int64s(out + stride)
            if itemsize == 2:
                _copy(uint16s(address), count, position, out, stride, ahead, ahead_end, pace)
            elif itemsize == 1:
                _copy(uint8s(address), count, position, out, stride, ahead, ahead_end, pace)
            elif itemsize == 8:  # only in other tools' files
                _copy(int64s(address), count, position, out, stride, ahead, ahead_end, pace)
            else:
                _copy(uint32s(address), count, position, out, stride, ahead, ahead_end, pace)
            # 4. Set the last target, the first input, the loss mask and the segment ids.
            targets[count - 1] = _token(
                addresses[2 * next_shard], shards[next_shard, ITEMSIZE], pieces[at, NEXT_OFFSET]
            )
            if pieces[at, FIRST] >= 0:
                inputs[0] = pieces[at, FIRST]
            if runs >= 0:
                _mask(int64s(addresses[2 * shard + 1]), runs, offset + 1, count, targets)
            if extra == SEGMENTS:
                if position == 0:
                    segment += 1
                segments = int64s(out + 3 * stride)
                for i in range(count):
                    segments[i] = segment
            done += count
        # 5. Pad the rest of the row.
        _pad_row(start, stride, done, width, extra)
    return 0


@inlined
def _prefetch_starts(pieces: Ints, shards: Ints, addresses: Ints, first: int, stop: int) -> None:
    """Asks for the first two lines of each of these pieces, so that the waits for them overlap."""
    for at in range(first, stop):
        shard = pieces[at, SHARD]
        begin = addresses[2 * shard] + pieces[at, OFFSET] * shards[shard, ITEMSIZE]
        prefetch(begin)
        prefetch(begin + _LINE_BYTES)


@inlined
def _blank(out: int, stride: int, count: int, position: int, segment: int, extra: int) -> None:
    """Writes a piece that reads no token as padding that continues its segment."""
    for i in range(count):
        int64s(out)[i] = 0
        int64s(out + stride)[i] = IGNORE
        int64s(out + 2 * stride)[i] = position + i
        if extra == SEGMENTS:
            int64s(out + 3 * stride)[i] = segment


@inlined
def _pad_row(start: int, stride: int, done: int, width: int, extra: int) -> None:
    """Pads a row and completes its labels or segment ids.

    The padding's positions count from 0, so a model takes it for one more document.
    """
    inputs = int64s(start)
    targets = int64s(start + stride)
    positions = int64s(start + 2 * stride)
    last = int64s(start + 3 * stride)
    for i in range(done, width):
        inputs[i] = 0
        targets[i] = IGNORE
        positions[i] = i - done
    if extra == LABELS:
        last[0] = IGNORE
        for i in range(1, width):
            last[i] = targets[i - 1]
    elif extra == SEGMENTS:
        for i in range(done, width):
            last[i] = 0
