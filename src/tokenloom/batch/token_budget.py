"""Groups a rank's rows into micro-batches of at most so many positions, and into as many on every rank.

A row's *size* is the positions that it needs. A padded micro-batch takes its rows times its largest size, and a flat
one the sum of its sizes.
"""

import bisect

import numpy as np

from tokenloom.arrays import Ints, bounds
from tokenloom.batch.place import BatchPlace
from tokenloom.batch.segments import SegmentTable
from tokenloom.compiled import kernel
from tokenloom.errors import TokenloomError
from tokenloom.order.stream import Rows


def group_rows(place: BatchPlace, step: int, max_tokens: int) -> list[Ints]:
    """The rows of each micro-batch, rising. Where the rank has fewer rows than micro-batches, the last have none."""
    builder = place.builder
    is_flat = builder.presentation.format == "flat"
    # 1. Measure the rows of every rank, so that all ranks find the same count, or raise the same error.
    if place.unpacked is None:
        own = _sizes(place, place.rows)[1]
    else:
        own = np.maximum(place.unpacked.widths, 1) * len(builder.shape.sides)
    of_ranks = [own] if builder.assignment.world_size == 1 else _sizes_on_each_rank(place, step)
    if (largest := max(int(sizes.max()) for sizes in of_ranks)) > max_tokens:
        raise TokenloomError(_too_long(place, step, largest, max_tokens))
    # 2. Take as many micro-batches as the rank that needs most.
    count = max(len(_greedy_edges(_reach(sizes, max_tokens, is_flat))) - 1 for sizes in of_ranks)
    # 3. Divide this rank's rows among them.
    filled = min(count, len(own))
    groups = _even_groups(own, filled, max_tokens) if is_flat else least_padded_groups(own, filled, max_tokens)
    return groups + [own[:0]] * (count - filled)


def _too_long(place: BatchPlace, step: int, size: int, max_tokens: int) -> str:
    builder = place.builder
    is_pair = len(builder.shape.sides) > 1
    what = f"a pair takes {size:,} positions on its two sides" if is_pair else f"a row takes {size:,} positions"
    enough = builder.shape.run.seq_len * len(builder.shape.sides)
    remedy = f"Raise max_tokens to {enough:,}, which fits any, or lower seq_len."
    if place.unpacked is None and any(
        source.layout.isolated and source.layout.many_spans for source in builder.shape.sources
    ):
        remedy += ' With format="padded", each packed document is a row of its own.'
    return f"Step {step:,}: {what}, and max_tokens is {max_tokens:,}. split never cuts one. {remedy}"


def _sizes_on_each_rank(place: BatchPlace, step: int) -> list[Ints]:
    assignment = place.builder.assignment
    rows = place.plan.rows_of(step)
    places = assignment.places(place.plan.steps, step).reshape(-1)
    owners, sizes = _sizes(place, Rows.join([rows, Rows.empty(1)])[places])
    firsts = np.arange(1, assignment.world_size) * assignment.rows_per_rank(len(rows))
    return np.split(sizes, np.searchsorted(owners, firsts))


def _sizes(place: BatchPlace, rows: Rows) -> tuple[Ints, Ints]:
    """For each row that the format makes of these: which of them it comes from, and its size. Reads no token."""
    shape = place.builder.shape
    format = place.builder.presentation.format
    sides = len(shape.sides)
    owners = np.arange(len(rows))
    sizes = rows.length
    if sides > 1:
        table = SegmentTable.of_rows(shape.sources, rows)
        lengths = table.size.reshape(-1, sides)
        sizes = np.zeros_like(owners)
        sizes[table.row[::sides]] = lengths.sum(axis=1) if format == "flat" else sides * lengths.max(axis=1)
    elif format == "padded":
        isolated = [number for number, source in enumerate(shape.sources) if source.layout.isolated]
        is_unpacked = np.isin(rows.source, isolated)
        table = SegmentTable.of_rows(shape.sources, rows[owners[is_unpacked]])
        sizes = np.concatenate([table.size, sizes[~is_unpacked]])
        owners = np.concatenate([owners[is_unpacked][table.row], owners[~is_unpacked]])
    order = np.argsort(owners, kind="stable")
    return owners[order], np.maximum(sizes[order], sides * shape.run.recipe.align)  # an empty row has positions too


def _reach(sizes: Ints, budget: int, is_flat: bool) -> Ints:
    """How far a micro-batch that starts at each row may go. Flat rows keep their order; others go widest first."""
    if is_flat:
        ends = bounds(sizes)
        return np.searchsorted(ends, ends[:-1] + min(budget, ends[-1]), "right") - 1
    budget = min(budget, len(sizes) * int(sizes.max()))
    return np.minimum(np.arange(len(sizes)) + budget // np.sort(sizes)[::-1], len(sizes))


def _greedy_edges(reach: Ints, count: int = 0) -> list[int]:
    """The edges of groups that each take all they can, but leave enough rows to make `count` groups."""
    edges = [0]
    while edges[-1] < len(reach):
        edges.append(min(int(reach[edges[-1]]), len(reach) - max(0, count - len(edges))))
    return edges


def _even_groups(sizes: Ints, count: int, budget: int) -> list[Ints]:
    """Groups of consecutive rows, of which the largest is as small as it can be."""
    budgets = range(int(sizes.max()), min(budget, int(sizes.sum())) + 1)
    at = bisect.bisect_left(budgets, True, key=lambda one: len(_greedy_edges(_reach(sizes, one, True))) - 1 <= count)
    return np.split(np.arange(len(sizes)), _greedy_edges(_reach(sizes, budgets[at], True), count)[1:-1])


def least_padded_groups(sizes: Ints, count: int, budget: int) -> list[Ints]:
    """The `count` groups within the budget that have the least padding, widest first. There have to be such groups."""
    order = np.argsort(-sizes, kind="stable")
    reach = _reach(sizes, budget, False)
    # Each edge lies between where it is with all later groups full, and where it is with all earlier ones full.
    latest = np.array(_greedy_edges(reach, count))
    earliest = latest.copy()
    for edge in range(count - 1, 0, -1):
        earliest[edge] = max(edge, int(np.searchsorted(reach, earliest[edge + 1])))
    edges = _cheapest_edges(sizes[order], reach, earliest, latest, bounds(latest - earliest + 1))
    return [np.sort(group) for group in np.split(order, edges[1:-1])]


@kernel
def _cheapest_edges(sizes: Ints, reach: Ints, earliest: Ints, latest: Ints, bases: Ints) -> Ints:
    """Dynamic programming over falling sizes. Edge e at row r is the state bases[e] + r - earliest[e]."""
    costs = np.full(bases[-1], 1 << 62, np.int64)
    starts = np.zeros(bases[-1], np.int64)
    costs[0] = 0
    # 1. Find the fewest positions with which each state is reached, and where its last group then starts.
    for edge in range(len(latest) - 1):
        for start in range(earliest[edge], latest[edge] + 1):
            before = costs[bases[edge] + start - earliest[edge]]
            for stop in range(max(start + 1, earliest[edge + 1]), min(reach[start], latest[edge + 1]) + 1):
                state = bases[edge + 1] + stop - earliest[edge + 1]
                cost = before + (stop - start) * sizes[start]
                if cost < costs[state]:
                    costs[state] = cost
                    starts[state] = start
    # 2. Walk back from the last row.
    edges = latest.copy()
    for edge in range(len(edges) - 1, 0, -1):
        edges[edge - 1] = starts[bases[edge] + edges[edge] - earliest[edge]]
    return edges
