"""choice_dropout: which choices a row keeps in a pass."""

import numpy as np

from tokenloom.arrays import Array, Ints
from tokenloom.order.shuffle import draw, last_hit


def kept_choices(present: Array, protected: Array, probability: float, key: int, passes: Ints, rows: Ints) -> Array:
    """Drops each choice that is not protected with this probability. Then the luckiest return until a row has two."""
    width = present.shape[1]
    indexes = (rows[:, None] << 20) + np.arange(width)
    luck = draw(indexes.reshape(-1), key, passes.repeat(width)).reshape(-1, width)
    kept = present & (protected | (luck > last_hit(probability)))
    for _ in range(2):
        short = np.flatnonzero(kept.sum(axis=1) < np.minimum(2, present.sum(axis=1)))
        kept[short, np.where(present[short] & ~kept[short], luck[short], -1).argmax(axis=1)] = True
    return kept
