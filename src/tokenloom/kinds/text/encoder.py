"""kind: text. One field of each record is one document, with BOS before it and EOS after it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import xxhash

from tokenloom.arrays import Array, Ints, bounds
from tokenloom.errors import BadFile, BadRecord, TokenloomError
from tokenloom.kinds.chat import advice
from tokenloom.kinds.encoder import SURROGATE, fields_in_use, frame_token, hash_pairs, hash_tokens, id_type
from tokenloom.kinds.field_names import RECORD_WEIGHT, TEXT
from tokenloom.kinds.map_advice import Reshape, all_content
from tokenloom.kinds.record_weights import RecordWeights, without_weight
from tokenloom.kinds.text.joined import encode_joined, join_short
from tokenloom.kinds.token_checks import UNKNOWN, ControlStrings, count_unknown
from tokenloom.kinds.unused_fields import FIRST_VALUES
from tokenloom.read import Field, LongText
from tokenloom.read.columns import column_of
from tokenloom.read.names import squashed
from tokenloom.recipe import Source
from tokenloom.store.shard import TEXT_BYTES, Encoded
from tokenloom.tokenizer import Definition, load
from tokenloom.tokenizer.cuts import Uncuttable

ROLES = ("text",)
EMPTY = "empty text"
# Longer texts are tokenized in pieces, because the engines need many times a text's size in memory.
_LONG = 8 << 20
_TAIL = 4096  # characters in which a long text's own EOS is looked for
_JOINED_TOKENS = 1000  # texts with more than this on average are framed one by one


def guess_field(record: Any) -> str | None:
    """The field that holds the text, where only one reading fits."""
    if not isinstance(record, dict):
        return None
    names = [name for name, value in record.items() if isinstance(name, str) and isinstance(value, str | LongText)]
    if Field("text", "text").present(record):
        return "text"
    names = [name for name in names if squashed(name) not in map(squashed, RECORD_WEIGHT)]  # a table's cells are text
    usual = [name for name in names if name.strip().lower() in TEXT]
    if len(usual) == 1 and len(names) == 1:
        return usual[0]
    return names[0] if len(record) == len(names) == 1 else None


def _agreed_field(first: list[Any]) -> str | None:
    """The field that most records point to, so that a stray one such as {"error": "..."} decides nothing."""
    guesses = Counter(map(guess_field, first))
    return next((name for name, count in guesses.items() if 2 * count > len(first)), None)


class TextEncoder:
    """The Encoder of `kind: text`."""

    kind = "text"
    masked = False
    python_bound = False
    portable = True
    takes_columns: Literal[True] = True

    def __init__(self, source: Source, definition: Definition, first: list[Any]) -> None:
        tokenizer = load(definition)
        self._weights = RecordWeights(source, first, bare_is_clear=False)
        source = without_weight(source)
        given = (source.fields or {}).get("text")
        if source.fields and given is None:
            raise TokenloomError("fields: text is null, which leaves nothing to read. Name a field.")
        spec = (_agreed_field(first) or "text") if given is None else given
        self.detected: object = [spec, self._weights.may_be_missing]
        self.notes = [] if given or spec == "text" else [f'The text is taken from the field "{spec}".']
        if self.notes and squashed(spec) == squashed("input_ids"):
            self.notes.append("Its digits are trained as text. If they are token ids, set kind: ids.")
        self.notes += self._weights.notes
        self._field = Field(spec, "text")
        self.wanted: frozenset[str] | None = self._field.roots | self._weights.roots
        self._definition = definition
        self._dtype = id_type(tokenizer.vocab_size)
        self._parse = source.special_tokens == "parse"
        self.bos_id = frame_token("bos", source.bos, tokenizer)
        self._eos_id = frame_token("eos", source.eos, tokenizer)
        self._field_given = given is not None
        self._as_text = source.kind == "text"
        self._field_in_first_records = any(map(self._field.present, first))
        self._used = fields_in_use(source).union(map(squashed, self._field.roots), self._weights.used)
        self._controls = ControlStrings(tokenizer)
        self._eos_string = next((text for text, at in tokenizer.control_tokens.items() if at == self._eos_id), None)
        self._unk_string = next((text for text, at in tokenizer.control_tokens.items() if at == tokenizer.unk_id), None)
        if self._parse:
            self._control_bytes = np.zeros(tokenizer.vocab_size, np.int64)
            for text, number in tokenizer.control_tokens.items():
                if number != tokenizer.unk_id:
                    self._control_bytes[number] = len(text.encode())

    def review(self, records: list[Any], opening: bool) -> list[str]:
        """The other fields of a file's first records. Beside a text, none is an error."""
        if not opening:
            return []
        seen = dict.fromkeys(name for record in records[:FIRST_VALUES] for name in record)
        return [str(name) for name in seen if squashed(name) not in self._used]

    def encode(self, records: list[Any]) -> Iterator[Encoded]:
        return self._weights.encode(records, self._encode)

    def _encode(self, records: list[Any]) -> Iterator[Encoded]:
        plain = self._encode_uniform(records)
        return self._encode_each(records) if plain is None else iter([plain])

    def _encode_uniform(self, records: list[Any]) -> Encoded | None:
        """The fast path, with no loop in Python. None unless each record has a short text under the exact name."""
        column = column_of(records, self._field.spec) if records else None
        if column is None or column.sizes.min() == 0 or column.sizes.max() > _LONG:
            return None
        kept = np.arange(len(records))
        digests = list(map(xxhash.xxh3_128_digest, column.utf8))
        tokenizer = load(self._definition)
        joined = None if self._parse else join_short(column, tokenizer)
        if joined and (encoded := encode_joined(joined, len(kept), tokenizer)):
            texts = column.texts if self._controls.count(joined) else []
            return self._documents(*encoded, texts, kept, digests, column.sizes)
        texts = column.texts
        sizes = column.sizes
        del column  # the engine can use the memory of its UTF-8
        return self._encode_batch(texts, kept, digests, sizes)

    def _encode_each(self, records: list[Any]) -> Iterator[Encoded]:
        """The general path, which reports bad and empty records, and streams long texts."""
        texts: list[str] = []
        kept: list[int] = []
        digests: list[bytes] = []
        sizes: list[int] = []
        problems: list[tuple[int, str]] = []
        dropped: list[tuple[int, str]] = []
        for number, record in enumerate(records):
            try:
                text = self._field.text(record)
                data = None if isinstance(text, LongText) else text.encode()
            except BadRecord as error:
                problems.append((number, self._explain(record, error)))
                continue
            except UnicodeEncodeError:
                problems.append((number, SURROGATE))
                continue
            if data is None or len(data) > _LONG:
                del data
                yield self._encode_batch(texts, kept, digests, sizes)
                texts = []
                kept = []
                digests = []
                sizes = []
                try:
                    yield from self._encode_long(text, number)
                except Uncuttable as error:  # its first pieces may be written already, so it cannot be skipped
                    if isinstance(text, LongText):
                        raise TokenloomError(f"{text.file.name}: {error}") from None
                    raise BadFile(str(error), number) from None
            elif data and isinstance(text, str):
                texts.append(text)
                kept.append(number)
                digests.append(xxhash.xxh3_128_digest(data))
                sizes.append(len(data))
            else:
                dropped.append((number, EMPTY))
        yield self._encode_batch(texts, kept, digests, sizes, problems, dropped)

    def _explain(self, record: Any, error: BadRecord) -> str:
        """The message for a record without a usable text. Suggests another field only if no first record had it."""
        if self._field_given or squashed(self._field.spec) in map(squashed, record):
            return str(error)
        start = f'no "{self._field.spec}" field (found: {advice.listed(record)})'
        if self._field_in_first_records:
            return f"{start}, unlike the first records. Mend it, or give such records a source of their own."
        return f"{start}. {advice.advise(record, as_text=True, as_chat=not self._as_text)}"

    def reshape(self, record: dict[str, Any]) -> Reshape | None:
        spec = self._field.spec
        if isinstance(record.get(spec), dict | list) and not self._field_given:
            return all_content({spec: record[spec]}, as_text=True, as_chat=not self._as_text)
        if self._field_given or self._field_in_first_records or squashed(spec) in map(squashed, record):
            return None
        return all_content(record, as_text=True, as_chat=not self._as_text)

    def texts(self, record: dict[str, Any]) -> Iterator[str]:
        """A text file too long to hold in memory comes in parts, which end with a line where it has any."""
        text = self._field.text(record)
        if isinstance(text, str):
            yield text
            return
        rest = ""
        for piece in text.pieces():
            piece = rest + piece
            end = piece.rfind("\n") + 1 or len(piece)
            rest = piece[end:]
            yield piece[:end]
        if rest:
            yield rest

    def _without_own_eos(self, text: str) -> str:
        """Strips an EOS that ends the text, so that with `special_tokens: parse` it does not get two."""
        if self._eos_string and (stripped := text.rstrip()).endswith(self._eos_string):
            return stripped.removesuffix(self._eos_string)
        return text

    def _count(self, texts: list[str], ids: Array) -> Counter[str]:
        """Counts the texts with control strings, and the unknown tokens."""
        counts = Counter[str]() if self._parse else self._controls.count(texts)
        counts[UNKNOWN] = count_unknown(ids, load(self._definition))
        if self._parse and self._unk_string and counts[UNKNOWN]:  # where the data spells it, nothing is lost
            counts[UNKNOWN] -= sum(text.count(self._unk_string) for text in texts)
        return +counts

    def _encode_batch(
        self,
        texts: list[str],
        kept: list[int] | Ints,
        digests: list[bytes],
        sizes: list[int] | Ints,
        problems: list[tuple[int, str]] | None = None,
        dropped: list[tuple[int, str]] | None = None,
    ) -> Encoded:
        """Tokenizes texts in one batch. `kept` has their records' numbers, `digests` and `sizes` their bytes'."""
        texts = list(map(self._without_own_eos, texts)) if self._parse else texts
        ids, offsets = load(self._definition).encode_batch(texts, self._parse)
        documents = self._documents(ids, offsets, texts, kept, digests, sizes)
        return replace(documents, problems=problems or [], dropped=(dropped or []) + documents.dropped)

    def _documents(
        self,
        ids: Array,
        offsets: Ints,
        texts: list[str],
        kept: list[int] | Ints,
        digests: list[bytes],
        sizes: list[int] | Ints,
    ) -> Encoded:
        """The documents with these ids. Under `special_tokens: text`, only texts with control strings are needed."""
        tokens, lengths = self._add_bos_and_eos(ids, offsets)
        hashes = np.column_stack([hash_pairs(digests), hash_tokens(tokens, lengths)])
        records = np.array(kept, np.int64)
        has_tokens: Array | slice = slice(None)
        dropped = []
        if not (counts := np.diff(offsets)).all():  # a normalizer left nothing of these
            has_tokens = counts > 0
            dropped = [(number, "no tokens") for number in records[~has_tokens].tolist()]
            tokens = tokens[np.repeat(has_tokens, lengths)]
        extras = {}
        if self._parse:
            spelled = np.array([len(text.encode()) for text in texts], np.int64)
            extras[TEXT_BYTES] = (spelled - np.diff(bounds(self._control_bytes[ids])[offsets]))[has_tokens]
        return Encoded(
            tokens.astype(self._dtype),
            lengths[has_tokens],
            records[has_tokens],
            hashes[has_tokens],
            np.array(sizes, np.int64)[has_tokens],
            dropped=dropped,
            extras=extras,
            counts=self._count(texts, ids),
        )

    def _add_bos_and_eos(self, ids: Array, offsets: Ints) -> tuple[Array, Ints]:
        """The ids of each text between BOS and EOS, and how many each then has."""
        lengths = np.diff(offsets)
        if self._parse and self.bos_id is not None:  # one BOS, never two
            texts = np.flatnonzero(lengths)
            texts = texts[ids[offsets[texts]] == self.bos_id]
            ids = np.delete(ids, offsets[texts])
            lengths[texts] -= 1
        if len(ids) > _JOINED_TOKENS * len(lengths):
            return self._join_long(ids, lengths)
        lengths += (self.bos_id is not None) + (self._eos_id is not None)
        edges = bounds(lengths)
        tokens = np.empty(edges[-1], "<u4")
        is_text = np.ones(edges[-1], bool)
        for token, places in ((self.bos_id, edges[:-1]), (self._eos_id, edges[1:] - 1)):
            if token is not None:
                tokens[places] = token
                is_text[places] = False
        tokens[is_text] = ids
        return tokens, lengths

    def _join_long(self, ids: Array, lengths: Ints) -> tuple[Array, Ints]:
        """The same by a copy for each text, which takes half the time or less where texts are long."""
        bos, eos = (np.array([] if token is None else [token], "<u4") for token in (self.bos_id, self._eos_id))
        data = np.ascontiguousarray(ids, "<u4").data
        edges = bounds(lengths).tolist()
        parts: list[Any] = [eos.tobytes() + bos.tobytes()] * (2 * len(lengths) + 1)
        parts[1::2] = map(data.__getitem__, map(slice, edges, edges[1:]))
        parts[0] = bos.tobytes()
        parts[-1] = eos.tobytes()
        return np.frombuffer(b"".join(parts), "<u4"), lengths + len(bos) + len(eos)

    def _encode_long(self, text: str | LongText, number: int) -> Iterator[Encoded]:
        """Streams one long text through the tokenizer, to the same document that `_encode_batch` would make.

        Each Encoded but the last holds only tokens. The last has the document's length, hashes and counts.
        """
        content = xxhash.xxh3_128()
        token_hash = xxhash.xxh3_64()
        size = 0
        length = 0
        none = np.zeros(0, np.int64)
        tokenizer = load(self._definition)
        marks: set[str] = set()
        plain_bytes = unknown = 0

        def chunks() -> Iterator[str]:
            nonlocal size
            step = _LONG // 4
            parts = (text[i : i + step] for i in range(0, len(text), step)) if isinstance(text, str) else text.pieces()
            tail = ""
            for part in parts:
                content.update(data := part.encode())
                size += len(data)
                if self._parse:
                    # Hold the end back, since it may turn out to be the text's own EOS.
                    joined = tail + part
                    part = joined[:-_TAIL]
                    tail = joined[-_TAIL:]
                yield counted(part)
            yield counted(self._without_own_eos(tail))

        def counted(part: str) -> str:
            nonlocal plain_bytes, unknown
            if self._parse:
                plain_bytes += len(part.encode())
                if self._unk_string:
                    unknown -= part.count(self._unk_string)
            else:
                marks.update(self._controls.count([part]))
            return part

        def piece(ids: Array | list[int]) -> Encoded:
            nonlocal length
            wide = np.ascontiguousarray(ids, "<u4")
            token_hash.update(wide.data)
            length += len(wide)
            return Encoded(wide.astype(self._dtype), none, none, np.zeros((0, 3), np.uint64), none)

        for ids in tokenizer.encode_stream(chunks(), self._parse):
            unknown += count_unknown(ids, tokenizer)
            if self._parse:
                plain_bytes -= int(self._control_bytes[ids].sum())
            if len(ids):
                if not length and self.bos_id is not None and not (self._parse and ids[0] == self.bos_id):
                    yield piece([self.bos_id])
                yield piece(ids)
        if not length:
            yield self._encode_batch([], [], [], [], dropped=[(number, "no tokens")])
            return
        end = piece([] if self._eos_id is None else [self._eos_id])
        hashes = np.column_stack([hash_pairs([content.digest()]), np.array([token_hash.intdigest()], np.uint64)])
        yield Encoded(
            end.tokens,
            np.array([length]),
            np.array([number]),
            hashes,
            np.array([size]),
            extras={TEXT_BYTES: np.array([plain_bytes])} if self._parse else {},
            counts=dict.fromkeys(marks, 1) | {UNKNOWN: max(0, unknown)},
        )
