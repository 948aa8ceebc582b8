"""A random number for each row that is the same on any number of ranks."""

from collections.abc import Sequence

import numpy as np

from tokenloom.arrays import Ints, groups
from tokenloom.order.layout import Layout
from tokenloom.order.lengths import layout_of
from tokenloom.order.permutations import draw
from tokenloom.order.stream import EMPTY, Rows


def row_seeds(layouts: Sequence[Layout], rows: Rows) -> Ints:
    """Each is below 2**63, and is made from the recipe's seed, the source, the pass and the row. An empty row has 0."""
    seeds = np.zeros(len(rows), np.int64)
    for source, at in groups(rows.source):
        if source != EMPTY:
            layout, own = layout_of(layouts[source], rows.row[at])
            seeds[at] = draw(own, layout.setting.key("row seed"), rows.passes[at])
    return seeds
