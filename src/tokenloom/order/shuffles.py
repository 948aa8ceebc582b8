"""The values of the key `shuffle`. Each maps the places of a pass to a stream's rows, and back."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from tokenloom.arrays import Ints
from tokenloom.hashing import key
from tokenloom.order.permutations import permute

# With `shuffle: blocks`, rows form groups of about this many tokens, and are shuffled over this many groups at once.
GROUP_TOKENS = 1 << 20
GROUPS_AT_ONCE = 64


@dataclass(frozen=True)
class Shuffle(ABC):
    """The order of one stream's rows in each pass."""

    stream: str
    rows: int
    seq_len: int
    seed: int

    varies: ClassVar[bool] = True
    """Whether passes differ, and a layout may vary its rows too."""
    is_local: ClassVar[bool] = True
    """Whether nearby steps read nearby tokens. Packing then keeps neighbours together, and few blocks are needed."""

    @abstractmethod
    def order(self, passes: Ints, places: Ints, inverse: bool = False) -> Ints:
        """The row at each place of a pass. `inverse` gives the place of each row."""

    def _key(self, purpose: str) -> int:
        return key(self.seed, self.stream, purpose)


class Unshuffled(Shuffle):
    """Rows as they are stored."""

    varies = False

    def order(self, passes: Ints, places: Ints, inverse: bool = False) -> Ints:
        return places


class FullShuffle(Shuffle):
    """Any row may come at any place."""

    is_local = False

    def order(self, passes: Ints, places: Ints, inverse: bool = False) -> Ints:
        return permute(places, self.rows, self._key("rows"), passes, inverse)


class GroupShuffle(Shuffle):
    """Permutes groups of consecutive rows, and then the rows within each window of groups."""

    def order(self, passes: Ints, places: Ints, inverse: bool = False) -> Ints:
        stages = [self._within_windows, self._between_groups]
        for stage in reversed(stages) if inverse else stages:
            places = stage(passes, places, inverse)
        return places

    @property
    def _group(self) -> int:
        return max(1, GROUP_TOKENS // self.seq_len)

    def _within_windows(self, passes: Ints, places: Ints, inverse: bool) -> Ints:
        size = self._group * GROUPS_AT_ONCE
        window, inside = np.divmod(places, size)
        sizes = np.minimum(size, self.rows - window * size)
        number = passes * (self.rows // size + 1) + window
        return window * size + permute(inside, sizes, self._key("rows"), number, inverse)

    def _between_groups(self, passes: Ints, places: Ints, inverse: bool) -> Ints:
        number, inside = np.divmod(places, self._group)
        count = self.rows // self._group
        whole = number < count  # a short last group stays last
        number[whole] = permute(number[whole], count, self._key("blocks"), passes[whole], inverse)
        return number * self._group + inside


SHUFFLES: dict[bool | str, type[Shuffle]] = {False: Unshuffled, True: FullShuffle, "blocks": GroupShuffle}
SHUFFLES["documents"] = FullShuffle  # `concat` also permutes the documents
