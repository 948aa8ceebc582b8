"""Searches a source's shards for a text, a window of tokens at a time.

The tokens are decoded, so it does not matter how the text was cut into them. Decoding is slow, so in a large store a
window is first tested by its *skeleton*: its printable ASCII without the spaces. That is the same however the tokens
are grouped, so it comes from a table with an entry for each id.
"""

import bisect
import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from tokenloom.arrays import Array, Ints, bounds
from tokenloom.compiled import kernel
from tokenloom.inspect.characters import BROKEN, MOST_TOKENS, count_characters
from tokenloom.kinds.display import Display
from tokenloom.kinds.table import kind_named
from tokenloom.store.files import StoreFiles
from tokenloom.store.shard import Shard
from tokenloom.tokenizer import Tokenizer

WINDOW = 1 << 13
# The table costs about as much as decoding this many tokens for each id.
TOKENS_PER_ID = 20
_CONTEXT_LENGTH = 30

Wanted = Callable[[int, int], bool]
"""Takes a shard, and the number of a document in it."""


@dataclass(frozen=True)
class Occurrence:
    """One place where a document holds the text."""

    shard: int
    row: int
    """The document's number in the shard."""
    tokens: tuple[int, int] | None
    """Start and stop within the document. None for a row that is served whole."""
    context: tuple[str, str, str]
    """The text before it, itself, and the text after it."""


class Searcher:
    """Searches stores of one tokenizer, and keeps the table of skeletons between them."""

    def __init__(self, tokenizer: Tokenizer, progress: Callable[[int], object]) -> None:
        self._tokenizer = tokenizer
        self._decode = tokenizer.decode
        self._progress = progress
        self._table: tuple[Array, Ints] | None = None

    def search(self, files: StoreFiles, text: str, is_wanted: Wanted = lambda shard, row: True) -> Iterator[Occurrence]:
        """Yields occurrences in stored order, also in documents that no split takes. None spans two documents.

        A document for which `is_wanted` is false may be passed over without being decoded.
        """
        entries = files.manifest.shards
        kind = kind_named(files.manifest.kind)
        if self._table is None and sum(e.tokens for e in entries) > TOKENS_PER_ID * self._tokenizer.vocab_size:
            self._table = self._skeleton_table()
        for number, entry in enumerate(entries):
            if entry.documents:
                shard = files.shard(number)
                tokens = files.array(number, "tokens", files.manifest.dtype, entry.tokens)
                found = self._in_tokens(number, tokens, shard.array("offsets"), text, is_wanted)
                yield from found if kind.shape().sides else _in_whole_rows(kind.display, number, shard, text, found)

    def _skeleton_table(self) -> tuple[Array, Ints]:
        """The skeletons of all token ids end to end, and their edges."""
        # Each is decoded after another token, since decoders treat the first one differently.
        lead = self._tokenizer.encode("a").tolist()[:1]
        known = len(_skeleton(self._decode(lead)))
        parts = [_skeleton(self._decode([*lead, token]))[known:] for token in range(self._tokenizer.vocab_size)]
        return np.frombuffer(b"".join(parts), np.uint8), bounds(list(map(len, parts)))

    def _in_tokens(
        self, number: int, tokens: Array, offsets: Ints, text: str, is_wanted: Wanted
    ) -> Iterator[Occurrence]:
        """Searches one shard, a window at a time.

        1. Widen the window, so that it holds any match that starts in it, with context.
        2. Skip it if its skeleton lacks that of the text.
        3. Decode each of its documents, and keep the matches that start in the window.
        """
        skeleton = _skeleton(text)
        reach = len(text.encode()) + 2 * MOST_TOKENS
        for start in range(0, len(tokens), WINDOW):
            stop = min(start + WINDOW, len(tokens))
            low = max(0, start - 2 * MOST_TOKENS - _CONTEXT_LENGTH)
            high = min(stop + reach + _CONTEXT_LENGTH, len(tokens))
            self._progress(stop - start)
            if (
                self._table
                and skeleton not in _join_skeletons(tokens[low:high].astype(np.int64), *self._table).tobytes()
            ):
                continue
            for row in range(bisect.bisect_right(offsets, start) - 1, bisect.bisect_left(offsets, stop)):
                if not is_wanted(number, row):
                    continue
                begin, end = offsets[row : row + 2].tolist()
                at = max(begin, low)
                for first, last, context in self._in_ids(tokens[at : min(end, high)], text, at > begin, high < end):
                    if start <= at + first < stop:
                        yield Occurrence(number, row, (at + first - begin, at + last - begin), context)

    def _in_ids(
        self, ids: Array, text: str, cut_before: bool, cut_after: bool
    ) -> Iterator[tuple[int, int, tuple[str, str, str]]]:
        """Yields the first token, the stop and the context of each match in some ids of one document.

        A character belongs to the token that ends it. `cut_before` and `cut_after` say that the document goes on there.
        """
        # Some decoders spoil a whole run of bytes of which one character is cut, so such ends are trimmed.
        whole = self._decode(ids)
        skipped = 0
        if (cut_before and whole.startswith(BROKEN)) or (cut_after and whole.endswith(BROKEN)):
            heads, tails = (range(MOST_TOKENS if cut else 1) for cut in (cut_before, cut_after))
            tried = {(a, b): self._decode(ids[a : len(ids) - b]) for a in heads for b in tails}
            (skipped, trimmed), whole = min(tried.items(), key=lambda item: (item[1].count(BROKEN), sum(item[0])))
            ids = ids[skipped : len(ids) - trimmed]
        characters = functools.partial(count_characters, self._decode, ids, whole)
        first = 0
        stops = range(1, len(ids) + 1)
        for found in re.finditer(f"(?={re.escape(text)})", whole) if text in whole else ():
            at = found.start()
            first = bisect.bisect_left(stops, at + 1, first, key=characters)
            last = bisect.bisect_left(stops, at + len(text), first, key=characters)
            yield skipped + first, skipped + min(last + 1, len(ids)), _context(whole, at, text)


def _in_whole_rows(
    display: Display, number: int, shard: Shard, text: str, in_tokens: Iterator[Occurrence]
) -> Iterator[Occurrence]:
    """For kinds whose rows are served whole: one occurrence for each row whose tokens or strings hold the text."""
    found = {one.row: one.context for one in in_tokens} if display.has_text_tokens(shard) else {}
    for row, string in display.find_in_strings(shard, text).items():
        found.setdefault(row, _context(string, string.index(text), text))
    return (Occurrence(number, row, None, found[row]) for row in sorted(found))


def _context(whole: str, at: int, text: str) -> tuple[str, str, str]:
    return whole[max(0, at - _CONTEXT_LENGTH) : at], text, whole[at + len(text) : at + len(text) + _CONTEXT_LENGTH]


def _skeleton(text: str) -> bytes:
    return re.sub("[^!-~]+", "", text).encode()


@kernel
def _join_skeletons(ids: Ints, letters: Array, edges: Ints) -> Array:
    """Concatenates the skeletons of these ids, skipping any id outside the table."""
    size = 0
    for token in ids:
        if token < len(edges) - 1:
            size += edges[token + 1] - edges[token]
    result = np.empty(size, np.uint8)
    size = 0
    for token in ids:
        if token < len(edges) - 1:
            for at in range(edges[token], edges[token + 1]):
                result[size] = letters[at]
                size += 1
    return result
