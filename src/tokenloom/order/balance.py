"""For `assign: balanced`: what a row costs a transformer, and how rows are dealt so that no rank waits for another."""

import functools
from collections.abc import Sequence

import numpy as np

from tokenloom.arrays import Ints, groups
from tokenloom.compiled import kernel
from tokenloom.order.layout import Layout
from tokenloom.order.stream import EMPTY, Rows

LINEAR_COST = 24_576
"""A sequence of n tokens costs LINEAR_COST * n + n**2. At this length, attention is half of the work."""


def row_costs(layouts: Sequence[Layout], rows: Rows) -> Ints:
    """The cost of each row: the sum over the sequences that attention keeps apart. 0 for an empty row."""
    costs = _cost(rows.length)
    for source, at in groups(rows.source):
        if source == EMPTY or not (layout := layouts[source]).isolated:
            continue
        places = np.arange(len(rows))[at]
        for first in range(0, len(places), layout.rows_at_once):
            part = places[first : first + layout.rows_at_once]
            spans = layout.spans(rows.passes[part], rows.row[part])
            costs[part] = np.add.reduceat(_cost(spans.size), np.searchsorted(spans.row, np.arange(len(part))))
    return costs


def _cost(lengths: Ints) -> Ints:
    return lengths * (LINEAR_COST + lengths)


def deal(costs: Ints, ranks: int) -> Ints:
    """Seats rows with these costs, of shape (steps, batch size), as an array of places of shape (steps, ranks, rows).

    Rows of cost 0 get no seat, and the seats that stay free are -1 and come last.
    """
    per_rank = -(-costs.shape[1] // ranks)
    # 1. Give each rank its rows, dearest first. So its nth row costs about what the other ranks' nth rows do.
    #    Every seat will cost at least the cheapest row, so only what a row costs beyond that tells ranks apart.
    seats = np.full((len(costs), ranks, per_rank), -1)
    cheapest = 0 if costs.shape[1] % ranks else costs.min(axis=1, keepdims=True)
    dearest_first = np.argsort(-costs, axis=1, kind="stable")
    _deal_to_least_loaded(costs - cheapest, dearest_first, np.count_nonzero(costs, axis=1), seats)
    # 2. Put dear rows beside cheap ones, in the same way on all ranks, which evens out consecutive micro-batches.
    seats = seats[:, :, _folded(per_rank)]
    return np.take_along_axis(seats, np.argsort(seats < 0, axis=2, kind="stable"), axis=2)


@kernel
def _deal_to_least_loaded(costs: Ints, dearest_first: Ints, filled: Ints, seats: Ints) -> None:
    """Gives each row to the rank that has least so far and still has a seat. Among equals, that is the first.

    `filled` has the number of rows to seat in each step.
    """
    steps, ranks, per_rank = seats.shape
    # A tournament: node k has the winner of nodes 2k and 2k + 1, and rank r is the node `leaves + r`.
    leaves = 1
    while leaves < ranks:
        leaves *= 2
    full = np.iinfo(np.int64).max
    winners = np.empty(2 * leaves, np.int64)
    loads = np.empty(leaves, np.int64)
    counts = np.empty(leaves, np.int64)
    for step in range(steps):
        for rank in range(leaves):
            winners[leaves + rank] = rank
            loads[rank] = 0 if rank < ranks else full
            counts[rank] = 0
        for node in range(leaves - 1, 0, -1):
            winners[node] = winners[2 * node]
        for place in dearest_first[step, : filled[step]]:
            rank = winners[1]
            seats[step, rank, counts[rank]] = place
            counts[rank] += 1
            loads[rank] = loads[rank] + costs[step, place] if counts[rank] < per_rank else full
            node = (leaves + rank) // 2
            while node:
                left = winners[2 * node]
                right = winners[2 * node + 1]
                winners[node] = left if loads[left] <= loads[right] else right
                node //= 2


@functools.lru_cache(16)
def _folded(count: int) -> Ints:
    """range(count), ordered as players are seeded in a tournament. For 8 that is 0 7 3 4 1 6 2 5."""
    lists = [[number] for number in range(count)]
    while len(lists) > 1:
        half = len(lists) // 2
        lists = [lists[at] + lists[-1 - at] for at in range(half)] + lists[half : len(lists) - half]
    return np.array(lists[0])
