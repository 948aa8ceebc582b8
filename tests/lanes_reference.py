"""`shuffle: lanes` and `assign` as docs/internals/order.md specifies them, in slow and obvious Python.

order_reference.py calls the first part, with its own streams and keyed functions.
"""

import functools

ADDRESS_BITS, LANE_WINDOW_TOKENS, LANE_GROUP_WINDOWS, LANE_GROUP_PACKS = 12, 2**15, 64, 16


def reversed_bits(lane, bits):
    return int(f"{lane:0{bits}b}"[::-1], 2)


@functools.cache
def tape(size, bits):
    """The spot on the tape of each place of a pass."""
    lanes = sorted(range(2**bits), key=lambda lane: reversed_bits(lane, bits))
    places = [place for lane in lanes for place in range(lane, size, 2**bits)]
    return {place: spot for spot, place in enumerate(places)}


def window_and_group(stream, pack_block):
    tokens = sum(len(document) for source in stream.sources for document in source.documents)
    is_small = tokens <= LANE_WINDOW_TOKENS * LANE_GROUP_WINDOWS
    window = stream.size if is_small else max(1, LANE_WINDOW_TOKENS * stream.size // tokens)
    packed = [(len(source.rows(0)), len(source.documents)) for source in stream.sources if source.layout == "pack"]
    together = max((min(rows, pack_block * rows // documents) for rows, documents in packed), default=0)
    return window, window * max(LANE_GROUP_WINDOWS, LANE_GROUP_PACKS * together // window)


def row_at(stream, number, place, key, draw, permute, pack_block):
    """The row at a place of pass `number`."""
    size, seed = stream.size, stream.sources[0].seed
    window, group = window_and_group(stream, pack_block)
    spot = (tape(size, ADDRESS_BITS)[place] + draw(key(seed, stream.name, "tape"), number, 0)) % size
    which, inside = divmod(spot, group)
    if which < size // group:
        which = permute(key(seed, stream.name, "blocks"), number, size // group, which)
    which, inside = divmod(which * group + inside, window)
    own, length = number * (size // window + 1) + which, min(window, size - which * window)
    return which * window + permute(key(seed, stream.name, "rows"), own, length, inside)


def address(stream, place, row, key):
    """The address of a stream's row, which is at this place of its pass."""
    first, count = stream.sources[0], 2**ADDRESS_BITS
    if first.shuffle != "lanes":
        return count * row // stream.size
    return (reversed_bits(place % count, ADDRESS_BITS) + key(first.seed, stream.name, "address")) % count


def cost(row):
    return sum(24_576 * len(sequence) + len(sequence) ** 2 for sequence in row.sequences)


def folded(items):
    lists = [[item] for item in items]
    while len(lists) > 1:
        joined = []
        while len(lists) > 1:
            joined.append(lists.pop(0) + lists.pop())
        lists = joined + lists
    return lists[0]


def balanced(costs, world_size):
    """Each rank's places, given the cost of each row of the step."""
    costs = costs + [0] * (-len(costs) % world_size)
    seats, ranks = len(costs) // world_size, [[] for _ in range(world_size)]

    def load(rank):
        return sum(costs[place] for place in rank) + (seats - len(rank)) * min(costs)

    for place in sorted(range(len(costs)), key=lambda place: -costs[place]):
        min((rank for rank in ranks if len(rank) < seats), key=load).append(place)
    return [[place for place in folded(rank) if costs[place]] for rank in ranks]


def nearby(rows, world_size):
    places = sorted((place for place, row in enumerate(rows) if row.source), key=lambda place: rows[place].address)
    counts = [len(places[rank::world_size]) for rank in range(world_size)]
    return [sorted(places.pop(0) for _ in range(count)) for count in counts]


def places(recipe, rows, world_size):
    """For each rank, the places of its rows in a training step, with None where it is topped up."""
    assign = recipe.get("assign", "nearby" if recipe.get("shuffle") == "lanes" else "interleave")
    if assign == "balanced":
        ranks = balanced([cost(row) for row in rows], world_size)
    elif assign == "nearby":
        ranks = nearby(rows, world_size)
    else:
        ranks = [list(range(rank, len(rows), world_size)) for rank in range(world_size)]
    return [rank + [None] * (-(-len(rows) // world_size) - len(rank)) for rank in ranks]
