"""layout: random. Rows at uniform offsets, with replacement, moved on to a document's start where one is near."""

import itertools

import numpy as np

from tokenloom.arrays import Ints
from tokenloom.errors import TokenloomError
from tokenloom.hashing import key
from tokenloom.order.layout import Layout, LayoutContext, Spans, count_targets, round_up
from tokenloom.order.permutations import draw
from tokenloom.order.ring import Ring

_ATTEMPTS = 16


class Random(Layout):
    """Draws each row's offset on the ring anew in each pass, and puts BOS in place of its first input."""

    can_align = True

    def __init__(self, setting: LayoutContext, isolated: bool, bos_id: int) -> None:
        super().__init__(setting)
        if isolated and setting.align > 1:
            raise TokenloomError(
                f'Source "{setting.name}": layout: random with isolate: true leaves no room for the padding of align. '
                "Set layout: concat or pack, or remove align."
            )
        self.isolated = isolated
        self.first_input = bos_id
        self._ring = Ring(setting.documents, isolated)
        self.many_spans = isolated
        self._key = setting.key("offset")
        self._count = min(setting.seq_len, self._ring.size)
        self.rows = -(-self._ring.size // setting.seq_len)
        self.steady = not self.documents.masked
        if self.steady:
            self.even = self._count, self._count
        else:
            self._num_targets = int(self.documents.trained(np.array([self.documents.tokens]))[0])
            if not self._num_targets:
                self.rows = 0

    def spans(self, passes: Ints, rows: Ints) -> Spans:
        offsets = self._offsets(passes, rows, self._key)
        counts = np.full(len(rows), self._count)
        # With a loss mask, a row that has no target is drawn again, with another key in each attempt.
        redraw = np.arange(len(rows) if self.documents.masked else 0)
        for attempt in itertools.count(1):
            if len(redraw):
                spans = self._ring.spans(passes[redraw], offsets[redraw], counts[redraw])
                has_target = count_targets(self.documents, spans.start, spans.count) > 0
                redraw = np.delete(redraw, spans.row[has_target])
            if not len(redraw):
                break
            place = self._offsets if attempt < _ATTEMPTS else self._offsets_ending_on_target
            offsets[redraw] = place(passes[redraw], rows[redraw], key(self._key, attempt))
        return self._ring.spans(passes, offsets, counts)

    def _offsets(self, passes: Ints, rows: Ints, key: int) -> Ints:
        """Uniform offsets, each moved on to the next document's start if that is less than a row away."""
        offsets = draw(rows, key, passes) % self._ring.size
        ahead = self._ring.to_next_document(offsets)
        return (offsets + np.where(ahead < self.setting.seq_len, ahead, 0)) % self._ring.size

    def _offsets_ending_on_target(self, passes: Ints, rows: Ints, key: int) -> Ints:
        """Offsets of rows that end on a uniformly drawn target, for targets too rare to hit by chance."""
        nth = draw(rows, key, passes) % self._num_targets
        # Bisect for the position of target number `nth`.
        low = np.zeros_like(nth)
        high = np.full_like(nth, self.documents.tokens)
        while (high - low > 1).any():
            middle = (low + high) // 2
            early = self.documents.trained(middle) <= nth
            low = np.where(early, middle, low)
            high = np.where(early, high, middle)
        offsets = low - self.documents.locate(low) if self.isolated else low
        return (offsets - self._count) % self._ring.size

    def measure(self, passes: Ints, rows: Ints) -> tuple[Ints, Ints]:
        if self.even is None:
            return super().measure(passes, rows)
        return np.full(len(rows), round_up(self._count, self.setting.align)), np.full(len(rows), self._count)
