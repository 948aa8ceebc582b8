"""The values of the key `shuffle`. Each maps the places of a pass to a stream's rows, and back."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from tokenloom.arrays import Ints, bounds
from tokenloom.hashing import key
from tokenloom.order.layout import Layout
from tokenloom.order.permutations import draw, permute

# With `shuffle: blocks`, rows form groups of about this many tokens, and are shuffled over this many groups at once.
GROUP_TOKENS = 1 << 20
GROUPS_AT_ONCE = 64
# There are 2**ADDRESS_BITS addresses, and with `shuffle: lanes` as many lanes.
ADDRESS_BITS = 12
# With `shuffle: lanes`, rows are shuffled within windows of about this many tokens. A group has this many windows, or
# if that is more, this many times the rows that `pack` fills from one set of documents.
LANE_WINDOW_TOKENS = 1 << 15
LANE_GROUP_WINDOWS = 64
LANE_GROUP_PACKS = 16


@dataclass(frozen=True)
class Shuffle(ABC):
    """The order of one stream's rows in each pass."""

    stream: str
    rows: int
    seq_len: int
    seed: int
    layouts: Sequence[Layout]
    """Those whose rows it orders."""

    varies: ClassVar[bool] = True
    """Whether passes differ, and a layout may vary its rows too."""
    is_local: ClassVar[bool] = True
    """Whether nearby steps read nearby tokens. Packing then keeps neighbours together, and few blocks are needed."""
    default_assign: ClassVar[str] = "interleave"
    """The value of `assign` in a recipe that has none."""

    @abstractmethod
    def order(self, passes: Ints, places: Ints, inverse: bool = False) -> Ints:
        """The row at each place of a pass. `inverse` gives the place of each row."""

    def addresses(self, passes: Ints, rows: Ints) -> Ints:
        """A number for each row, such that rows with like numbers read like blocks. `assign: nearby` sorts by it."""
        return (rows << ADDRESS_BITS) // self.rows

    @property
    def reuse_distance(self) -> int | None:
        """A block is used up once the stream has gone on for so many positions without it. None if that is unknown."""
        return None

    def _key(self, purpose: str) -> int:
        return key(self.seed, self.stream, purpose)

    def _within_windows(self, size: int, passes: Ints, places: Ints, inverse: bool) -> Ints:
        """Permutes each `size` consecutive places among themselves."""
        window, inside = np.divmod(places, size)
        sizes = np.minimum(size, self.rows - window * size)
        number = passes * (self.rows // size + 1) + window
        return window * size + permute(inside, sizes, self._key("rows"), number, inverse)

    def _between_groups(self, size: int, passes: Ints, places: Ints, inverse: bool) -> Ints:
        """Permutes groups of `size` consecutive places, each as a whole."""
        number, inside = np.divmod(places, size)
        count = self.rows // size
        whole = number < count  # a short last group stays last
        number[whole] = permute(number[whole], count, self._key("blocks"), passes[whole], inverse)
        return number * size + inside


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
        group = max(1, GROUP_TOKENS // self.seq_len)
        window = group * GROUPS_AT_ONCE
        if inverse:
            return self._within_windows(window, passes, self._between_groups(group, passes, places, True), True)
        return self._between_groups(group, passes, self._within_windows(window, passes, places, False), False)


class LaneShuffle(Shuffle):
    """Deals the places of a pass to lanes in turn. Each lane reads its own section of a *tape* of all rows.

    place ─ lane and turn ─► spot on the tape ─ rotate ─► permute groups ─► permute within windows ─► row

    The sections lie in the order of the lanes' numbers with their bits reversed. So any consecutive places are spread
    evenly over the tape, and lanes with neighbouring addresses read neighbouring rows.
    """

    default_assign = "nearby"

    def order(self, passes: Ints, places: Ints, inverse: bool = False) -> Ints:
        rotation = draw(np.zeros_like(places), self._key("tape"), passes) % self.rows
        if inverse:
            spots = self._within_windows(self._window, passes, places, True)
            spots = (self._between_groups(self._group, passes, spots, True) - rotation) % self.rows
            sections = np.searchsorted(self._starts, spots, "right") - 1
            return (spots - self._starts[sections]) * len(self._reversed) + self._reversed[sections]
        turns, lanes = np.divmod(places, len(self._reversed))
        spots = (self._starts[self._reversed[lanes]] + turns + rotation) % self.rows
        spots = self._between_groups(self._group, passes, spots, False)
        return self._within_windows(self._window, passes, spots, False)

    def addresses(self, passes: Ints, rows: Ints) -> Ints:
        count = len(self._reversed)
        lanes = self.order(passes, rows, inverse=True) % count
        return (self._reversed[lanes] + self._key("address") % count) % count

    @property
    def reuse_distance(self) -> int:
        # Two rows of one block lie in one window or in two that follow each other, or else were packed together.
        return len(self._reversed) * (2 * self._window + self._rows_packed_together) * self.seq_len

    @cached_property
    def _reversed(self) -> Ints:
        """Each lane's section of the tape, and each section's lane."""
        lanes = np.arange(1 << ADDRESS_BITS)
        bits = np.arange(ADDRESS_BITS)
        return (lanes[:, None] >> bits & 1) @ (1 << bits[::-1])

    @cached_property
    def _starts(self) -> Ints:
        """Where each section starts. Where the rows do not divide among the lanes, the first lanes have one more."""
        turns, rest = divmod(self.rows, len(self._reversed))
        return bounds(turns + (self._reversed < rest))

    @cached_property
    def _window(self) -> int:
        """A part of a stored block, so that a lane needs one block at a time. A small stream is shuffled whole."""
        tokens = sum(layout.documents.tokens for layout in self.layouts)
        if tokens <= LANE_WINDOW_TOKENS * LANE_GROUP_WINDOWS:
            return self.rows
        return max(1, LANE_WINDOW_TOKENS * self.rows // tokens)

    @cached_property
    def _group(self) -> int:
        """Large enough that the blocks at its two ends, which other lanes fetch too, are a small part of it."""
        return self._window * max(LANE_GROUP_WINDOWS, LANE_GROUP_PACKS * self._rows_packed_together // self._window)

    @cached_property
    def _rows_packed_together(self) -> int:
        """How many consecutive rows, on average, take their documents from all over one range of the store."""
        return max(
            min(layout.rows, layout.packed_together * layout.rows // layout.documents.count) for layout in self.layouts
        )


SHUFFLES: dict[bool | str, type[Shuffle]] = {
    False: Unshuffled,
    True: FullShuffle,
    "blocks": GroupShuffle,
    "lanes": LaneShuffle,
    "documents": FullShuffle,  # `concat` also permutes the documents
}
