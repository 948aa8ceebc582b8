"""Kernels that run WordPiece and Unigram on words of plain ASCII. Inside them the mark "▁" is spelled as a space.

Both find pieces in a trie that is a hash table. A node is a row: (parent's row << 8 | byte, the id of its piece or -1).
Both write no ids for a word that they leave to the reference.
"""

import numpy as np

from tokenloom.arrays import Array, Ints
from tokenloom.compiled import inlined, kernel

LONGEST_WORD = 256
_ROOT = 1 << 40  # no row's number
_MIX = 0x2545F4914F6CDD1D
_SPACE = 32


@inlined
def _child(trie: Ints, node: int, byte: int) -> int:
    """The row of this child, or the free one where it belongs. A free row holds -1 twice."""
    key = node << 8 | byte
    mask = len(trie) - 1
    row = (key * _MIX >> 32) & mask
    while trie[row, 0] != key and trie[row, 0] >= 0:
        row = (row + 1) & mask
    return row


@kernel
def fill_trie(data: Array, edges: Ints, ids: Ints, trie: Ints) -> None:
    """Adds pieces, none of them empty."""
    for piece in range(len(ids)):
        node = _ROOT
        for place in range(edges[piece], edges[piece + 1]):
            row = _child(trie, node, data[place])
            trie[row, 0] = node << 8 | data[place]
            node = row
        trie[node, 1] = ids[piece]


@inlined
def _normalize(data: Array, start: int, stop: int, plain: Array, out: Array) -> bool:
    """Writes what each byte of a word becomes. False if one is not plain, or the word is empty or too long."""
    if not 0 < stop - start <= len(out):
        return False
    for place in range(start, stop):
        out[place - start] = plain[data[place]]
        if not plain[data[place]]:
            return False
    return True


@kernel
def longest_pieces(data: Array, spans: Ints, plain: Array, trie: Ints, prefix: Array, longest: int, out: Array) -> Ints:
    """WordPiece: writes the longest piece at each place, all but the first with `prefix`. Returns the words' edges."""
    word = np.empty(longest, np.uint8)
    inside = _ROOT
    for byte in prefix:
        inside = _child(trie, inside, byte)
    edges = np.empty(len(spans) + 1, np.int64)
    edges[0] = count = 0
    for number in range(len(spans)):
        size = spans[number, 1] - spans[number, 0]
        start = 0 if _normalize(data, spans[number, 0], spans[number, 1], plain, word) else size
        while start < size:
            node = inside if start else _ROOT
            stop = start
            for place in range(start, size):
                node = _child(trie, node, word[place])
                if trie[node, 0] < 0:
                    break
                if trie[node, 1] >= 0:
                    out[count] = trie[node, 1]
                    stop = place + 1
            if stop == start:  # the whole word is unknown
                count = edges[number]
                break
            count += 1
            start = stop
        edges[number + 1] = count
    return edges


@kernel
def best_pieces(
    data: Array, spans: Ints, plain: Array, trie: Ints, scores: Array, fused: int, spaced: bool, out: Array
) -> Ints:
    """Unigram: writes the pieces of a mark and the word that have the highest sum of scores. Returns the words' edges.

    With `spaced`, a word must start with a space, which is its mark. The mark and each plain byte must be a piece.
    A run of the id `fused` is written once. Sums are formed and compared in the reference's order, so that rounding
    decides ties in the same way.
    """
    # 1. From each place in turn, follow the trie. Where a piece ends, keep it if no path to there is as good.
    # 2. Follow the kept pieces back from the end, and then reverse them.
    word = np.empty(LONGEST_WORD + 1, np.uint8)
    word[0] = _SPACE
    best = np.zeros(LONGEST_WORD + 2, np.float64)
    starts = np.empty(LONGEST_WORD + 2, np.int64)
    ids = np.empty(LONGEST_WORD + 2, np.int64)
    edges = np.empty(len(spans) + 1, np.int64)
    edges[0] = count = 0
    for number in range(len(spans)):
        first = spans[number, 0] + int(spaced)
        size = spans[number, 1] - first + 1
        if (spaced and data[first - 1] != _SPACE) or not _normalize(data, first, spans[number, 1], plain, word[1:]):
            size = 0
        for place in range(size + 1):
            starts[place] = -1
        for start in range(size):
            node = _ROOT
            for stop in range(start + 1, size + 1):
                node = _child(trie, node, word[stop - 1])
                if trie[node, 0] < 0:
                    break
                piece = trie[node, 1]
                if piece >= 0 and (starts[stop] < 0 or scores[piece] + best[start] > best[stop]):
                    best[stop] = scores[piece] + best[start]
                    starts[stop] = start
                    ids[stop] = piece
        while size:
            if ids[size] != fused or count == edges[number] or out[count - 1] != fused:
                out[count] = ids[size]
                count += 1
            size = starts[size]
        for step in range((count - edges[number]) // 2):
            left = edges[number] + step
            out[left], out[count - 1 - step] = out[count - 1 - step], out[left]
        edges[number + 1] = count
    return edges
