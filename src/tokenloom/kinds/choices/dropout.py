"""choice_dropout: which choices a row keeps in a pass."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tokenloom.arrays import Array, Ints
from tokenloom.order.layout import Layout, LayoutContext
from tokenloom.order.layouts import LayoutOptions
from tokenloom.order.permutations import draw, draw_threshold
from tokenloom.order.single import Single


@dataclass(frozen=True)
class ChoiceOptions(LayoutOptions):
    """Each document is one row, and only `choice_dropout` varies it."""

    dropout: float = 0

    @property
    def facts(self) -> dict[str, Any]:
        return {"choice_dropout": self.dropout}

    def make_layout(self, setting: LayoutContext, bos_id: int | None) -> Layout:
        return Single(setting)


def kept_choices(present: Array, protected: Array, probability: float, key: int, passes: Ints, rows: Ints) -> Array:
    """Drops each choice that is not protected with this probability. Then the luckiest return until a row has two."""
    width = present.shape[1]
    indexes = (rows[:, None] << 20) + np.arange(width)
    luck = draw(indexes.reshape(-1), key, passes.repeat(width)).reshape(-1, width)
    kept = present & (protected | (luck > draw_threshold(probability)))
    for _ in range(2):
        short = np.flatnonzero(kept.sum(axis=1) < np.minimum(2, present.sum(axis=1)))
        kept[short, np.where(present[short] & ~kept[short], luck[short], -1).argmax(axis=1)] = True
    return kept
