"""layout: random. Rows at uniform offsets, with replacement, moved on to a document's start where one is near."""

import itertools

import numpy as np

from tokenloom.arrays import Ints
from tokenloom.hashing import key
from tokenloom.order.layout import Layout, Setting, Spans, count_targets
from tokenloom.order.ring import Ring
from tokenloom.order.shuffle import draw

_ATTEMPTS = 16


class Random(Layout):
    def __init__(self, setting: Setting, isolated: bool, bos_id: int) -> None:
        super().__init__(setting)
        self.isolated, self.first_input, self._ring = isolated, bos_id, Ring(setting.documents, isolated)
        self.many_spans = isolated
        self._key, self._count = setting.key("offset"), min(setting.seq_len, self._ring.size)
        self.rows = -(-self._ring.size // setting.seq_len)
        self.steady = not self.documents.masked
        if self.steady:
            self.even = self._count, self._count
        else:
            self._trained = int(self.documents.trained(np.array([self.documents.tokens]))[0])
            self.rows *= self._trained > 0

    def spans(self, passes: Ints, rows: Ints) -> Spans:
        offsets, counts = self._offsets(passes, rows, self._key), np.full(len(rows), self._count)
        again = np.arange(len(rows) * self.documents.masked)
        for attempt in itertools.count(1):
            if len(again):
                spans = self._ring.spans(offsets[again], counts[again])
                has = count_targets(self.documents, spans.start, spans.count) > 0
                again = np.delete(again, spans.row[has])
            if not len(again):
                break
            place = self._offsets if attempt < _ATTEMPTS else self._before_a_target
            offsets[again] = place(passes[again], rows[again], key(self._key, attempt))
        return self._ring.spans(offsets, counts)

    def _offsets(self, passes: Ints, rows: Ints, key: int) -> Ints:
        offsets = draw(rows, key, passes) % self._ring.size
        ahead = self._ring.to_next_document(offsets)
        return (offsets + ahead * (ahead < self.setting.seq_len)) % self._ring.size

    def _before_a_target(self, passes: Ints, rows: Ints, key: int) -> Ints:
        """Rows that end on a uniformly drawn target: the way out where targets are too rare to hit by chance."""
        nth = draw(rows, key, passes) % self._trained
        low, high = np.zeros_like(nth), np.full_like(nth, self.documents.tokens)
        while (high - low > 1).any():
            middle = (low + high) // 2
            early = self.documents.trained(middle) <= nth
            low, high = np.where(early, middle, low), np.where(early, high, middle)
        return (low - self.isolated * self.documents.locate(low) - self._count) % self._ring.size

    def measure(self, passes: Ints, rows: Ints) -> tuple[Ints, Ints]:
        if self.even is None:
            return super().measure(passes, rows)
        return np.full(len(rows), self._count), np.full(len(rows), self._count)
