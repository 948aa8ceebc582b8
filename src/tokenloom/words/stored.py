"""The words of a store's documents, from their tokens."""

import functools
import itertools
import threading
from collections.abc import Iterator

import numpy as np

from tokenloom.arrays import Array, Ints, bounds, expand
from tokenloom.errors import TokenloomError
from tokenloom.kinds.content import Content
from tokenloom.kinds.table import kind_named
from tokenloom.store import npy
from tokenloom.store.files import StoreFiles
from tokenloom.store.vocabulary import NO_TOKENIZER, stored_tokenizer, with_own_tokenizer
from tokenloom.tokenizer import Definition, Tokenizer, load
from tokenloom.words.hashed import WordHasher, Words, batch_ranges, byte_hasher, utf8, words_of_texts
from tokenloom.words.shard_tokens import ShardTokens

BATCH_TOKENS = 1 << 18
LONG_DOCUMENT = 1 << 22
"""The words of a document with more tokens are kept in a temporary file."""
_LEAST_TOKENS = 16
"""What a document counts for in a batch at least, since its kind may have text for it beside its tokens."""
_PROBE = "the cat and the dog"
_building = threading.Lock()


class OwnTextUnknown(TokenloomError):
    """A shard does not say which of its text is shared by design. The message lacks the name of the source."""


class StoreWords:
    """Gives the words of a store's documents. Raises at once if its tokens cannot be turned into text.

    `definition` is the recipe's tokenizer, which serves where the store has none, or only a description of it.
    """

    def __init__(self, files: StoreFiles, definition: Definition | None) -> None:
        self._files = files
        self._kind = kind_named(files.manifest.kind)
        self._tokenizer = _decoding_tokenizer(files, definition)
        self._controls = np.array(list(self._tokenizer.control_tokens.values()), np.int64)

    def batches(self, shard: int, rows: Ints, shared: bool = False) -> Iterator[tuple[Ints, Words]]:
        """The words of these documents of a shard, in the order given, each batch with its rows.

        Unless `shared`, what documents of the kind have in common by design is left out, such as a system prompt.
        Several threads may each run a call.
        """
        rows = np.asarray(rows, np.int64)
        if not len(rows):
            return
        hasher = self.hasher()
        offsets, content = self.content(shard, shared)
        tokens = self.tokens(shard)
        lengths = offsets[rows + 1] - offsets[rows]
        for first, stop in batch_ranges(np.maximum(lengths, _LEAST_TOKENS), BATCH_TOKENS):
            batch = rows[first:stop]
            spans, counts = content.spans_of(batch)
            if lengths[first] > LONG_DOCUMENT:
                strings = content.strings(batch) if content.strings else []
                words = self._of_long_document(hasher, tokens, spans, strings)
            else:
                words = self._of_documents(hasher, *_gather(tokens, offsets, batch, spans, counts), counts)
                if content.strings:
                    words = words.followed_by(words_of_texts(content.strings(batch)))
            yield batch, words

    def text(self, shard: int, row: int, most: int, shared: bool = False) -> str:
        """The first `most` characters of the text whose words `batches` gives, or else of all its text."""
        try:
            _, content = self.content(shard, shared)
        except OwnTextUnknown:
            _, content = self.content(shard, shared=True)
        tokens = self.tokens(shard)
        rows = np.array([row], np.int64)
        # A character has at most four tokens. Some more allow for control tokens.
        spans = content.spans_of(rows)[0][:most].tolist()
        parts = [self.decode(tokens.read(start, min(stop, start + 4 * most + 16))) for start, stop in spans]
        parts += content.strings(rows) if content.strings else []
        return "\n".join(filter(None, map(str.strip, parts)))[:most]

    def hasher(self) -> WordHasher | None:
        """None for a tokenizer whose text only `decode` can tell."""
        with _building:
            return _hasher_of(self._tokenizer)

    def tokens(self, shard: int) -> ShardTokens:
        return ShardTokens(self._files, shard)

    def content(self, number: int, shared: bool) -> tuple[Ints, Content]:
        """The offsets of a shard's documents, and where their text lies."""
        shard = self._files.whole_shard(number)
        offsets = shard.array("offsets")
        try:
            content = self._kind.content(shard, shared)
        except npy.Unusable:
            raise
        except TokenloomError as error:
            raise OwnTextUnknown(str(error)) from None
        # The kernels trust these numbers.
        total = self._files.manifest.shards[number].tokens
        if offsets[0] != 0 or offsets[-1] != total or (offsets[1:] <= offsets[:-1]).any():
            raise npy.Damaged(shard.folder, "its offsets are not what the manifest says")
        if not content.lies_within(offsets):
            raise npy.Damaged(shard.folder, "the parts of its documents lead outside them")
        return offsets, content

    def _of_documents(self, hasher: WordHasher | None, ids: Array, spans: Ints, counts: Ints) -> Words:
        if hasher is not None:
            return hasher.of_documents(ids, spans, counts)
        texts = (self.decode(ids[start:stop]) for start, stop in spans.tolist())
        return words_of_texts(" ".join(itertools.islice(texts, count)) for count in counts.tolist())

    def _of_long_document(
        self, hasher: WordHasher | None, tokens: ShardTokens, spans: Ints, strings: list[str]
    ) -> Words:
        def parts() -> Iterator[tuple[Array, bool]]:
            for start, stop in spans.tolist():
                pieces = (tokens.read(at, min(stop, at + BATCH_TOKENS)) for at in range(start, stop, BATCH_TOKENS))
                for number, piece in enumerate(pieces if hasher else self._decode_pieces(pieces)):
                    yield piece, number == 0

        return (hasher or byte_hasher()).of_long_document(parts()).followed_by(words_of_texts(strings or [""]))

    def _decode_pieces(self, pieces: Iterator[Array]) -> Iterator[Array]:
        """The UTF-8 of consecutive tokens. A piece is decoded after the last, on which its spaces may depend."""
        before = held = np.zeros(0, np.uint32)
        for piece in pieces:
            ids = np.concatenate([held, piece])
            # Up to three tokens wait for the rest of their character.
            ends = range(len(ids), max(-1, len(ids) - 4), -1)
            whole = (end for end in ends if not self.decode(ids[:end]).endswith("\ufffd"))
            end = next(whole, len(ids))
            yield self._decode_after(before, ids[:end])
            before = ids[:end]
            held = ids[end:]
        yield self._decode_after(before, held)

    def _decode_after(self, before: Array, ids: Array) -> Array:
        text = self.decode(np.concatenate([before, ids]))[len(self.decode(before)) :]
        return np.frombuffer(utf8(text), np.uint8)

    def decode(self, ids: Array) -> str:
        """The text of some tokens, with a space for each control token."""
        cuts = [-1, *np.flatnonzero(np.isin(ids, self._controls)).tolist(), len(ids)]
        return " ".join(self._tokenizer.decode(ids[a + 1 : b]) for a, b in itertools.pairwise(cuts) if a + 1 < b)


def _gather(tokens: ShardTokens, offsets: Ints, rows: Ints, spans: Ints, counts: Ints) -> tuple[Array, Ints]:
    """The tokens of these documents end to end, and where their spans lie in those."""
    if not len(spans):
        return np.zeros(0, np.uint32), spans
    starts = offsets[rows]
    stops = offsets[rows + 1]
    cuts = [0, *(np.flatnonzero(starts[1:] != stops[:-1]) + 1).tolist(), len(rows)]
    parts = [tokens.read(int(starts[first]), int(stops[stop - 1])) for first, stop in itertools.pairwise(cuts)]
    moves = bounds(stops - starts)[:-1] - starts
    return np.concatenate(parts) if len(parts) > 1 else parts[0], spans + moves[expand(counts)[0], None]


def _decoding_tokenizer(files: StoreFiles, definition: Definition | None) -> Tokenizer:
    if files.manifest.tokenizer.fingerprint != NO_TOKENIZER.fingerprint:
        tokenizer = stored_tokenizer(with_own_tokenizer(files, definition))
    elif definition is None or definition == NO_TOKENIZER:
        raise TokenloomError(
            "its tokens have no tokenizer, so its words cannot be read. Set tokenizer to the one that wrote them."
        )
    else:
        tokenizer = load(definition)
    if not tokenizer.decodes:
        raise TokenloomError(
            f"its tokenizer, {tokenizer.definition.name}, cannot decode here, so its words cannot be read. Give that "
            "object as the recipe's tokenizer, with a method decode(ids)."
        )
    return tokenizer


@functools.lru_cache(4)
def _hasher_of(tokenizer: Tokenizer) -> WordHasher | None:
    """None for a tokenizer whose text only `decode` can tell."""
    if (spellings := tokenizer.spellings()) is None:
        return None
    spelled = b"".join(spellings[token] for token in tokenizer.encode(_PROBE).tolist())
    if spelled.strip().lower() == _PROBE.replace(" ", "").encode():
        raise TokenloomError(
            f"the tokens of {tokenizer.definition.name} do not show where words end, so its documents cannot be "
            "compared by their words. Use a tokenizer that keeps spaces."
        )
    return WordHasher(spellings)
