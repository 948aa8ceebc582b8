"""Maps words of a stored document back to the tokens that spell them."""

import bisect

import numpy as np

from tokenloom.arrays import Array, Ints
from tokenloom.kinds.content import Content
from tokenloom.words.hashed import words_of_texts
from tokenloom.words.shard_tokens import ShardTokens
from tokenloom.words.stored import BATCH_TOKENS, StoreWords

_LONGEST_WORD = 64
"""In tokens. The end of a longer word is not looked for."""


class WordPlaces:
    """Says where a document's words lie. It keeps the last document, so ask in their order, from one thread."""

    def __init__(self, words: StoreWords) -> None:
        self._words = words
        self._hasher = words.hasher()
        self._last: tuple[tuple[int, int, bool], Array, Ints, Ints | None] | None = None
        self._last_shard: tuple[tuple[int, bool], Ints, Content, ShardTokens] | None = None

    def tokens(self, shard: int, row: int, start: int, stop: int, shared: bool) -> tuple[int, int] | None:
        """The tokens of the document that spell its words start:stop. None if its kind stores those as text."""
        ids, spans, firsts = self._document(shard, row, shared)
        if firsts is None:
            found = self._by_decoding(ids, spans, start, stop)
        else:
            found = self._by_table(ids, spans, firsts, start, stop)
        if found is None:
            return None
        # A word shows in the token that completes its first character, which may have begun up to three before.
        first, end = found
        earlier = range(first, max(-1, first - 4), -1)
        return next(
            (at for at in earlier if not self._words.decode(ids[at : first + 4]).startswith("\ufffd")), first
        ), end

    def _by_table(self, ids: Array, spans: Ints, firsts: Ints, start: int, stop: int) -> tuple[int, int] | None:
        if stop > len(firsts):
            return None
        # The last word ends at the first token after which the text has the words that it has before the next word.
        last = int(firsts[stop - 1])
        limit = min(int(spans[np.searchsorted(spans[:, 1], last, "right"), 1]), last + _LONGEST_WORD)
        if stop < len(firsts):
            limit = min(limit, max(last + 1, int(firsts[stop])))
        begin = max(int(firsts[start]), last - _LONGEST_WORD)
        ends = np.arange(last + 1, limit + 1)
        assert self._hasher is not None
        tried = np.column_stack([np.zeros_like(ends), ends - begin])
        words = self._hasher.of_documents(ids[begin:limit], tried, np.ones_like(ends))
        endings = np.append(words.hashes, np.uint64(0))[words.edges[1:] - 1]
        return int(firsts[start]), int(ends[np.argmax(endings == endings[-1])])

    def passage(self, shard: int, row: int, start: int, stop: int, shared: bool, most: int) -> str:
        """At most `most` characters of the text of those words, or else of the document."""
        if (tokens := self.tokens(shard, row, start, stop, shared)) is None:
            return self._words.text(shard, row, most, shared)
        return self._words.decode(self._document(shard, row, shared)[0][slice(*tokens)]).strip()[:most]

    def _document(self, shard: int, row: int, shared: bool) -> tuple[Array, Ints, Ints | None]:
        """Its tokens, the spans of them that are its text, and the token in which each word starts."""
        if self._last_shard is None or self._last_shard[0] != (shard, shared):
            self._last_shard = (shard, shared), *self._words.content(shard, shared), self._words.tokens(shard)
        if self._last is None or self._last[0] != (shard, row, shared):
            _, offsets, content, tokens = self._last_shard
            ids = tokens.read(int(offsets[row]), int(offsets[row + 1]))
            spans = content.spans_of(np.array([row]))[0] - offsets[row]
            firsts = self._hasher.first_tokens(ids, spans, BATCH_TOKENS) if self._hasher else None
            self._last = (shard, row, shared), ids, spans, firsts
        return self._last[1:]

    def _by_decoding(self, ids: Array, spans: Ints, start: int, stop: int) -> tuple[int, int] | None:
        """For a tokenizer whose text only `decode` can tell: bisects by the words of the document's first tokens."""

        def words_before(end: int) -> Array:
            parts = (self._words.decode(ids[first : min(last, end)]) for first, last in spans.tolist() if first < end)
            return words_of_texts([" ".join(parts)]).hashes

        whole = words_before(len(ids))
        if stop > len(whole):
            return None
        ends = range(len(ids) + 1)
        first = bisect.bisect_left(ends, True, key=lambda end: len(words_before(end)) > start) - 1
        return first, bisect.bisect_left(
            ends, True, first, key=lambda end: _starts_with(words_before(end), whole[:stop])
        )


def _starts_with(words: Array, start: Array) -> bool:
    return np.array_equal(words[: len(start)], start)
