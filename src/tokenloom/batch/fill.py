"""The one kernel that fills every batch."""

from typing import Any

import numpy as np

from tokenloom.arrays import Ints
from tokenloom.compiled import int64s, kernel, prefetch, uint8s, uint16s, uint32s

IGNORE = -100

# The columns of a table of pieces. A piece is some tokens that lie together in one shard and go together in one row.
# Its last target is the token at NEXT_OFFSET in NEXT_SHARD. POSITION is that of its first token, so 0 begins a
# segment. Where FIRST is not negative, it takes the place of the first input.
SHARD, OFFSET, COUNT, NEXT_SHARD, NEXT_OFFSET, POSITION, FIRST = range(7)
# The columns of a table of shards. RUNS is negative where there is no mask.
ITEMSIZE, RUNS = range(2)
# The planes of the result. The last is filled if it is there: with segment ids, or with labels.
INPUTS, TARGETS, POSITIONS, EXTRA = range(4)
# Tokens that are copied, and bytes that are fetched ahead, at a time.
_STRETCH, _FETCHED = 256, 576


@kernel
def allocate(planes: int, rows: int, width: int) -> Ints:
    """Starts on a cache line, which numpy's arrays do not. Vector stores are then a tenth faster."""
    size = planes * rows * width
    memory = np.empty(size + 8, np.int64)
    skip = -(np.int64(memory.ctypes.data) >> 3) & 7
    return memory[skip : skip + size].reshape(planes, rows, width)


@kernel
def tabulate(shards: Ints, base: int, offsets: Ints, counts: Ints, positions: Ints) -> Ints:
    """A table of pieces whose last targets lie right after them. `base` is added to each shard."""
    table = np.empty((len(shards), 7), np.int64)
    for i in range(len(shards)):
        table[i, SHARD] = table[i, NEXT_SHARD] = base + shards[i]
        table[i, OFFSET], table[i, COUNT], table[i, NEXT_OFFSET] = offsets[i], counts[i], offsets[i] + counts[i]
        table[i, POSITION], table[i, FIRST] = positions[i], -1
    return table


@kernel
def _copy(tokens: Any, count: int, position: int, here: int, plane: int, ahead: int, ahead_end: int) -> None:
    """Leaves the last target unset: it may lie in another shard.

    The next piece is anywhere in memory, so its addresses ahead:ahead_end are fetched meanwhile. That goes a few lines
    at a time, since the processor stalls when asked for more.
    """
    inputs, targets, positions = int64s(here), int64s(here + plane), int64s(here + 2 * plane)
    for first in range(0, count, _STRETCH):
        for line in range(ahead, min(ahead + _FETCHED, ahead_end), 64):
            prefetch(line)
        ahead += _FETCHED
        for i in range(np.uint64(first), np.uint64(min(first + _STRETCH, count - 1))):
            inputs[i], targets[i], positions[i] = tokens[i], tokens[i + np.uint64(1)], position + np.int64(i)
    inputs[count - 1], positions[count - 1] = tokens[count - 1], position + count - 1


@kernel
def _token(address: int, itemsize: int, offset: int) -> Any:
    if itemsize == 2:
        return np.int64(uint16s(address)[offset])
    if itemsize == 8:
        return int64s(address)[offset]
    return np.int64(uint8s(address)[offset]) if itemsize == 1 else np.int64(uint32s(address)[offset])


@kernel
def _mask(runs: Any, size: int, offset: int, count: int, targets: Any) -> None:
    """Blanks the targets that no run holds. They are tokens offset:offset + count of the shard."""
    low, high = 0, size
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


@kernel
def fill(result: Ints, pieces: Ints, edges: Ints, shards: Ints, addresses: Ints, labels: bool, flat: bool) -> int:
    """Fills (planes, rows, width) from pieces edges[r]:edges[r + 1] for row r; `flat` puts them all in one row.

    `addresses` has each shard's tokens and then its mask. Returns 0; 1 if a map is not open; 2 if a row overflows.
    """
    planes, rows, width = result.shape
    plane, base = rows * width * 8, result.ctypes.data
    for row in range(rows):
        done, segment, start = 0, 0, np.int64(base) + row * width * 8
        for at in range(edges[0 if flat else row], edges[len(edges) - 1 if flat else row + 1]):
            shard, offset, count = pieces[at, SHARD], pieces[at, OFFSET], pieces[at, COUNT]
            following, position, runs = pieces[at, NEXT_SHARD], pieces[at, POSITION], shards[shard, RUNS]
            address, itemsize = addresses[2 * shard], shards[shard, ITEMSIZE]
            if not (address and addresses[2 * following] and (runs < 0 or addresses[2 * shard + 1])):
                return 1
            if not 0 < count <= width - done:
                return 2
            coming = min(at + 1, len(pieces) - 1)
            size = shards[pieces[coming, SHARD], ITEMSIZE]
            ahead = addresses[2 * pieces[coming, SHARD]] + pieces[coming, OFFSET] * size
            ahead_end = ahead + pieces[coming, COUNT] * size + 64
            here, address = start + done * 8, address + offset * itemsize
            inputs, targets = int64s(here), int64s(here + plane)
            if itemsize == 2:
                _copy(uint16s(address), count, position, here, plane, ahead, ahead_end)
            elif itemsize == 1:
                _copy(uint8s(address), count, position, here, plane, ahead, ahead_end)
            elif itemsize == 8:  # only in other tools' files
                _copy(int64s(address), count, position, here, plane, ahead, ahead_end)
            else:
                _copy(uint32s(address), count, position, here, plane, ahead, ahead_end)
            targets[count - 1] = _token(addresses[2 * following], shards[following, ITEMSIZE], pieces[at, NEXT_OFFSET])
            if pieces[at, FIRST] >= 0:
                inputs[0] = pieces[at, FIRST]
            if runs >= 0:
                _mask(int64s(addresses[2 * shard + 1]), runs, offset + 1, count, targets)
            if planes > EXTRA and not labels:
                segment += position == 0
                segments = int64s(here + 3 * plane)
                for i in range(count):
                    segments[i] = segment
            done += count
        _finish(start, plane, done, width, planes > EXTRA, labels)
    return 0


@kernel
def _finish(start: int, plane: int, done: int, width: int, extra: bool, labels: bool) -> None:
    """Pads a row. The padding's positions count from 0, so a model takes it for one more document."""
    inputs, targets, positions, last = (
        int64s(start),
        int64s(start + plane),
        int64s(start + 2 * plane),
        int64s(start + 3 * plane),
    )
    for i in range(done, width):
        inputs[i], targets[i], positions[i] = 0, IGNORE, i - done
    if extra and labels:
        last[0] = IGNORE
        for i in range(1, width):
            last[i] = targets[i - 1]
    elif extra:
        for i in range(done, width):
            last[i] = 0
