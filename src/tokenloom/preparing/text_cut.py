"""Finds where to cut one long text in two: at the start of a line if one is near, and never inside a character."""

import contextlib
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from tokenloom.arrays import Array
from tokenloom.errors import BadRecord
from tokenloom.tokenizer import Tokenizer

ReadText = Callable[[], Iterable[bytes]]
"""Reads the text's UTF-8 from its start, in pieces."""

_NEAR = 4096
"""A cut moves by at most this many tokens, and by at most a tenth of the smaller part."""
_AT_ONCE = 1 << 18
_WINDOW_BYTES = 1 << 16
_LEAD_BYTES = 64
_SAMPLE_BYTES = 2048
_SAMPLE_TOKENS = 256
_BROKEN = "\ufffd"


@dataclass(frozen=True)
class Cut:
    """What lies before a cut."""

    tokens: int
    bytes: int = 0
    lines: int = 0


@dataclass(frozen=True)
class _Window:
    """A part of the text, with the bytes and the line breaks that come before it."""

    data: bytes
    start: int
    lines: int

    @classmethod
    def around(cls, text: ReadText, offset: int) -> "_Window":
        start = max(0, offset - _WINDOW_BYTES)
        stop = offset + _WINDOW_BYTES
        data = b""
        lines = 0
        seen = 0
        for piece in text():
            skipped = max(0, start - seen)
            lines += piece.count(b"\n", 0, skipped)
            data += piece[skipped : stop - seen]
            seen += len(piece)
            if seen >= stop:
                break
        return cls(data, start, lines)

    def cut(self, tokens: int, offset: int) -> Cut:
        return Cut(tokens, offset, self.lines + self.data.count(b"\n", 0, offset - self.start))


@dataclass(frozen=True)
class LongDocument:
    """A document's tokens, and what is known of its text."""

    tokens: Array
    size: int
    """The bytes of its text."""
    tokenizer: Tokenizer | None
    text: ReadText | None
    """None where lines are not counted within the record."""
    parse_special: bool

    def cut_before_last(self, fraction: float) -> Cut | None:
        """The fraction is of the text's bytes, so that every tokenizer holds out about the same text.

        None if a part would have less than two tokens.
        """
        target = len(self.tokens) - round(len(self.tokens) * fraction)
        if self.tokenizer is not None:
            target = _position_at(self.tokenizer.token_weights(), self.tokens, 1 - fraction) or target
        smaller = min(target, len(self.tokens) - target)
        if smaller < 2:
            return None
        if (tokenizer := self.tokenizer) is None:
            return Cut(target)
        # 1. Look for a line break among the tokens, and add up the bytes that those before it spell.
        near = min(_NEAR, smaller // 10)
        position = self._boundary(tokenizer, target, near) if tokenizer.decodes else target
        sizes = tokenizer.token_weights()
        before = _sum_of(sizes, self.tokens[:position])
        spelled = before + _sum_of(sizes, self.tokens[position:])
        offset = self.size * before // max(1, spelled)
        if self.text is None:
            return Cut(position, offset)
        # 2. Where the tokens spell the text exactly, that is the place in it.
        window = _Window.around(self.text, offset)
        if spelled == self.size and tokenizer.decodes:
            following = tokenizer.decode(self.tokens[position : position + 8][:-1]).rstrip(_BROKEN)
            if window.data.startswith(following.encode(), offset - window.start):
                return window.cut(position, offset)
        # 3. Otherwise it is an estimate. Take the line that is nearest in the text, and find its tokens.
        wanted = round(self.size * (1 - fraction))
        line = self._nearest_line(tokenizer, _Window.around(self.text, wanted), wanted, position)
        is_near = line is not None and abs(line.bytes - wanted) <= min(wanted, self.size - wanted) // 10
        return line if line and is_near and 2 <= line.tokens <= len(self.tokens) - 2 else window.cut(position, offset)

    def _boundary(self, tokenizer: Tokenizer, target: int, near: int) -> int:
        """The nearest position after a token that ends a line, or else the next that starts a character."""
        positions = np.arange(target - near, target + near + 1)
        ids, places = np.unique(self.tokens[positions - 1], return_inverse=True)
        ends_line = np.array([tokenizer.decode([token]).endswith("\n") for token in ids.tolist()])
        if len(starts := positions[ends_line[places]]):
            return int(starts[np.argmin(np.abs(starts - target))])
        for position in range(target, min(target + 4, len(self.tokens) - 1)):
            if any(not tokenizer.decode(self.tokens[position : position + n]).startswith(_BROKEN) for n in range(1, 5)):
                return position
        return target

    def _nearest_line(self, tokenizer: Tokenizer, window: _Window, offset: int, position: int) -> Cut | None:
        """The cut at the line that starts nearest to `offset`, which is thought to be at `position`."""
        data = window.data
        starts = (found.end() for found in re.finditer(rb"\n(?=[^\n])", data))
        if (at := min(starts, key=lambda start: abs(window.start + start - offset), default=None)) is None:
            return None
        # The line is encoded behind what precedes it, since a tokenizer may treat the start of a text differently.
        lead = data[max(0, at - _LEAD_BYTES) : at].decode(errors="ignore")
        sample = data[at : at + _SAMPLE_BYTES].decode(errors="ignore")
        with contextlib.suppress(BadRecord):  # a user's tokenizer may fail on a word that is cut
            alone = tokenizer.encode(lead, self.parse_special)
            both = tokenizer.encode(lead + sample, self.parse_special)
            shared = min(len(alone), len(both))
            first = int(np.argmin(np.append(alone[:shared] == both[:shared], False)))
            ids = both[first : first + min(_SAMPLE_TOKENS, (len(both) - first + 1) // 2)]
            expected = position + (window.start + at - offset) * len(self.tokens) // self.size
            if len(ids) and (found := _find_nearest(self.tokens, ids, expected)) is not None:
                return window.cut(found, window.start + at)
        return None


def _sum_of(sizes: Array, tokens: Array) -> int:
    return sum(int(sizes[tokens[at : at + _AT_ONCE]].sum()) for at in range(0, len(tokens), _AT_ONCE))


def _position_at(sizes: Array, tokens: Array, fraction: float) -> int:
    """How many tokens it takes to spell this fraction of the bytes."""
    left = round(_sum_of(sizes, tokens) * fraction)
    for at in range(0, len(tokens), _AT_ONCE):
        totals = np.cumsum(sizes[tokens[at : at + _AT_ONCE]], dtype=np.int64)
        if totals[-1] >= left:
            return at + int(np.searchsorted(totals, left)) + bool(left)
        left -= int(totals[-1])
    return len(tokens)


def _find_nearest(tokens: Array, ids: Array, expected: int) -> int | None:
    """Where the ids occur. The search starts with the tokens around `expected`, and goes outwards."""
    end = len(tokens) - len(ids) + 1
    first = expected - _AT_ONCE // 2
    for start in sorted(range(first % _AT_ONCE - _AT_ONCE, end, _AT_ONCE), key=lambda start: abs(start - first)):
        places = np.arange(max(0, start), min(start + _AT_ONCE, end))
        for nth, token in enumerate(ids.tolist()):
            places = places[tokens[places + nth] == token]
        if len(places):
            return int(places[np.argmin(np.abs(places - expected))])
    return None
