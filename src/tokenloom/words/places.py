"""Maps words of a stored document back to the tokens that spell them."""

import bisect
import functools

import numpy as np

from tokenloom.arrays import Array, Ints, expand
from tokenloom.kinds.content import Content
from tokenloom.words import kernels
from tokenloom.words.hashed import WordHasher, words_of_texts
from tokenloom.words.shard_tokens import ShardTokens
from tokenloom.words.stored import BATCH_TOKENS, StoreWords

_LONGEST_WORD = 64
"""In tokens. The end of a longer word is not looked for."""


class _Hasher(WordHasher):
    def first_tokens(self, ids: Array, spans: Ints) -> Ints:
        """For each word of one document, the token in which it starts."""
        state = np.zeros(2, np.int64)
        sums = [np.zeros(1, np.uint64)]
        tokens = [np.zeros(0, np.int64)]
        # 1. Scan with each token as a piece, which gives the number of words after each.
        for start, stop in spans.tolist():
            for first in range(start, stop, BATCH_TOKENS):
                part = ids[first : min(stop, first + BATCH_TOKENS)]
                places = np.arange(len(part))
                pieces = np.column_stack([places, places + 1, np.full(len(part), kernels.GOES_ON)])
                pieces[0, 2] = kernels.AFTER_SPACE if first == start else kernels.GOES_ON
                own, ends = self._scan(part, pieces, state, sums[-1][-1])
                sums[-1:] = sums[-1][:-1], own
                tokens.append(first + expand(np.diff(ends, prepend=0))[0])
        # 2. Leave out the endings, which join the word before them. Each is tried as the second word of a pair.
        pairs = np.zeros((sum(map(len, tokens)), 2), np.uint64)
        pairs[:, 1] = np.concatenate(sums)[1:]
        edges = 2 * np.arange(len(pairs) + 1)
        kernels.finish(pairs.reshape(-1), edges)
        is_word = np.diff(edges) == 2
        is_word[:1] = True
        return np.concatenate(tokens)[is_word]


class WordPlaces(StoreWords):
    """Also says where a document's words lie. It keeps the last document, so ask in their order, from one thread."""

    _last: tuple[tuple[int, int, bool], Array, Ints, Ints | None] | None = None
    _last_shard: tuple[tuple[int, bool], Ints, Content, ShardTokens] | None = None

    @functools.cached_property
    def _hasher(self) -> _Hasher | None:
        spellings = self._tokenizer.spellings()
        return None if spellings is None else _Hasher(spellings)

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
        return next((at for at in earlier if not self._decode(ids[at : first + 4]).startswith("\ufffd")), first), end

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
            return self.text(shard, row, most, shared)
        return self._decode(self._document(shard, row, shared)[0][slice(*tokens)]).strip()[:most]

    def _document(self, shard: int, row: int, shared: bool) -> tuple[Array, Ints, Ints | None]:
        """Its tokens, the spans of them that are its text, and the token in which each word starts."""
        if self._last_shard is None or self._last_shard[0] != (shard, shared):
            self._last_shard = (shard, shared), *self._open(shard, shared), ShardTokens(self._files, shard)
        if self._last is None or self._last[0] != (shard, row, shared):
            _, offsets, content, tokens = self._last_shard
            ids = tokens.read(int(offsets[row]), int(offsets[row + 1]))
            spans = content.spans_of(np.array([row]))[0] - offsets[row]
            firsts = self._hasher.first_tokens(ids, spans) if self._hasher else None
            self._last = (shard, row, shared), ids, spans, firsts
        return self._last[1:]

    def _by_decoding(self, ids: Array, spans: Ints, start: int, stop: int) -> tuple[int, int] | None:
        """For a tokenizer whose text only `decode` can tell: bisects by the words of the document's first tokens."""

        def words_before(end: int) -> Array:
            parts = (self._decode(ids[first : min(last, end)]) for first, last in spans.tolist() if first < end)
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
