"""The fast engine for WordPiece and Unigram, which encodes each distinct word once. Importing it imports numba."""

import itertools
import threading

import numpy as np

from tokenloom.arrays import Array, Ints, bounds
from tokenloom.tokenizer import ascii_words, word_kernels
from tokenloom.tokenizer.base import Encoded
from tokenloom.tokenizer.pipeline import Pipeline
from tokenloom.tokenizer.reference_engine import ReferenceEngine
from tokenloom.tokenizer.word_rules import WordRules

_CHARACTERS_AT_ONCE = 1 << 18  # bounds the working memory of a call with many texts
# A full cache takes 36 MB, and is then emptied.
_MOST_WORDS = 1 << 19
_MOST_LETTERS = 8 << 20
_MOST_IDS = 4 << 20
_LONGEST_CACHED = 128  # bytes


class WordEngine:
    """Looks words up in a cache that all threads share. It has the one method of fastokens that `FastEngine` calls."""

    def __init__(self, pipeline: Pipeline, rules: WordRules, reference: ReferenceEngine) -> None:
        self._pipeline = pipeline
        self._rules = rules
        self._reference = reference
        self._caches = {parse_special: _WordCache() for parse_special in (False, True)}
        self._ascii: dict[bool, ascii_words.EncodeWords | None] = {}
        self._building = threading.Lock()

    def encode_batch_flat(self, texts: list[str], split_special_tokens: bool) -> Encoded:
        groups = bounds(list(map(len, texts)))[:-1] // _CHARACTERS_AT_ONCE
        edges = [0, *(np.flatnonzero(np.diff(groups)) + 1).tolist(), len(texts)]
        parts = (self._encode(texts[a:b], not split_special_tokens) for a, b in itertools.pairwise(edges))
        ids, sizes = zip(*parts, strict=True)
        return np.concatenate(ids), bounds(np.concatenate(sizes))

    def _encode(self, texts: list[str], parse_special: bool) -> tuple[Array, Ints]:
        """The ids, and how many each text has. Buffers fit the worst case; pages that stay untouched cost nothing."""
        # 1. Divide the texts into words, and number the distinct ones.
        encoded = list(map(str.encode, texts))
        data = np.frombuffer(b"".join([*encoded, bytes(word_kernels.SPARE_BYTES)]), np.uint8)
        spans = np.empty((len(data), 2), np.int64)
        offsets = bounds(list(map(len, encoded)))
        firsts = word_kernels.find_words(data, offsets, self._rules.cuts, self._rules.skips, spans)
        distinct = _WordTable(int(firsts[-1]), len(data))
        numbers = distinct.number(data, spans[: firsts[-1]], add=True)

        # 2. Take their ids from the cache. Encode the others, and keep them there.
        cache = self._caches[parse_special]
        words = distinct.spans()
        is_known, known = cache.find(distinct.letters, words)
        missing = words[~is_known]
        new = self._encode_words(distinct.letters, missing, parse_special)
        cache.add(distinct.letters, missing, new)

        # 3. Put them in the order of the texts.
        ids, edges = _take_rows(*_interleaved(is_known, known, new), numbers)
        return ids, np.diff(edges[firsts])

    def _encode_words(self, data: Array, spans: Ints, parse_special: bool) -> Encoded:
        """Encodes words of plain ASCII on our kernels, and the others on the reference."""
        with self._building:
            if parse_special not in self._ascii:
                backend = self._reference.backend(parse_special)
                self._ascii[parse_special] = ascii_words.for_pipeline(self._pipeline, backend)
        if (encode := self._ascii[parse_special]) is None:
            return self._reference.encode_batch(_strings(data, spans), parse_special)
        ids, edges = encode(data, spans)
        is_plain = np.diff(edges) > 0
        others = self._reference.encode_batch(_strings(data, spans[~is_plain]), parse_special)
        return _interleaved(is_plain, (ids, bounds(np.diff(edges)[is_plain])), others)


class _WordTable:
    """A hash table that numbers words in the order in which they were added. It does not grow."""

    def __init__(self, most_words: int, most_letters: int) -> None:
        self.letters = np.empty(most_letters + word_kernels.SPARE_BYTES, np.uint8)
        self._count = np.zeros(1, np.int64)  # the kernel sets it, so Ctrl-C cannot come between a word and its count
        self._slots = np.zeros(1 << (most_words * 3 // 2).bit_length(), np.int32)
        self._edges = np.empty(most_words + 1, np.int64)
        self._edges[0] = 0

    @property
    def count(self) -> int:
        return int(self._count[0])

    @property
    def letters_used(self) -> int:
        return int(self._edges[self.count])

    def number(self, data: Array, spans: Ints, add: bool) -> Ints:
        """The number of the word at each span of `data`. One that is new is added, or else gets -1."""
        data = data.view()
        data.flags.writeable = False  # numba would compile the kernel once for each kind of array
        numbers = np.empty(len(spans), np.int64)
        word_kernels.number_words(data, spans, self._slots, self.letters, self._edges, self._count, add, numbers)
        return numbers

    def clear(self) -> None:
        self._slots[:] = 0
        self._count[0] = 0

    def spans(self) -> Ints:
        """The start and stop of each word in `letters`."""
        return np.stack([self._edges[: self.count], self._edges[1 : self.count + 1]], axis=1)


class _WordCache:
    """The ids of the words seen so far, in bounded memory. Several threads may use it at once."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._words = _WordTable(_MOST_WORDS, _MOST_LETTERS)
        self._ids = np.empty(_MOST_IDS, np.uint32)
        self._edges = np.zeros(_MOST_WORDS + 1, np.int64)

    def find(self, data: Array, spans: Ints) -> tuple[Array, Encoded]:
        """Which of these words it has, and their ids."""
        with self._lock:
            numbers = self._words.number(data, spans, add=False)
            return numbers >= 0, _take_rows(self._ids, self._edges, numbers[numbers >= 0])

    def add(self, data: Array, spans: Ints, encoded: Encoded) -> None:
        """Keeps the ids of these distinct words, but for the long ones and those that an empty cache cannot hold."""
        sizes = spans[:, 1] - spans[:, 0]
        rows = np.flatnonzero(sizes <= _LONGEST_CACHED)[:_MOST_WORDS]
        letters = np.cumsum(sizes[rows])
        counts = np.cumsum(np.diff(encoded[1])[rows])
        rows = rows[(letters <= _MOST_LETTERS) & (counts <= _MOST_IDS)]
        if not len(rows):
            return
        with self._lock:
            if (
                self._words.count + len(rows) > _MOST_WORDS
                or self._words.letters_used + letters[len(rows) - 1] > _MOST_LETTERS
                or self._edges[self._words.count] + counts[len(rows) - 1] > _MOST_IDS
            ):
                self._words.clear()
            first = self._words.count
            start = self._edges[first]
            # Another thread may have added some since they were looked up. Ids go in before their words, so that
            # Ctrl-C never leaves a word without them.
            rows = rows[self._words.number(data, spans[rows], add=False) < 0]
            ids, edges = _take_rows(*encoded, rows)
            self._ids[start : start + len(ids)] = ids
            self._edges[first : first + len(edges)] = start + edges
            self._words.number(data, spans[rows], add=True)


def _take_rows(ids: Array, edges: Ints, rows: Ints) -> Encoded:
    offsets = np.empty(len(rows) + 1, np.int64)
    return word_kernels.take_rows(ids, edges, rows, offsets), offsets


def _interleaved(is_first: Array, first: Encoded, second: Encoded) -> Encoded:
    """The next row of `first` wherever `is_first`, and the next of `second` elsewhere."""
    ids = np.concatenate([first[0], second[0]])
    edges = np.concatenate([first[1][:-1], first[1][-1] + second[1]])
    rows = np.where(is_first, np.cumsum(is_first), np.count_nonzero(is_first) + np.cumsum(~is_first)) - 1
    return _take_rows(ids, edges, rows)


def _strings(data: Array, spans: Ints) -> list[str]:
    content = data[: spans[:, 1].max(initial=0)].tobytes()
    return [content[start:stop].decode() for start, stop in zip(*spans.T.tolist(), strict=True)]
