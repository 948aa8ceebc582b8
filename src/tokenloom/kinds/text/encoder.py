"""kind: text. One field of each record is one document, with BOS before it and EOS after it."""

import operator
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash

from tokenloom.arrays import Array, Ints, bounds
from tokenloom.errors import BadFile, BadRecord, TokenloomError
from tokenloom.kinds import advice
from tokenloom.kinds.encoder import SURROGATE, fields_in_use, frame_token, hash_pairs, hash_tokens, id_type
from tokenloom.kinds.field_names import TEXT
from tokenloom.kinds.token_losses import UNKNOWN, ControlStrings, count_unknown
from tokenloom.kinds.unused_fields import FIRST_VALUES
from tokenloom.read import Field, LongText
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


def guess_field(record: Any) -> str | None:
    """The field that holds the text, where only one reading fits."""
    if not isinstance(record, dict):
        return None
    names = [name for name, value in record.items() if isinstance(name, str) and isinstance(value, str | LongText)]
    if Field("text", "text").present(record):
        return "text"
    usual = [name for name in names if name.strip().lower() in TEXT]
    if len(usual) == 1 and len(names) == 1:
        return usual[0]
    return names[0] if len(record) == len(names) == 1 else None


def _agreed_field(first: list[Any]) -> str | None:
    """The field that most records point to, so that a stray one such as {"error": "..."} decides nothing."""
    guesses = Counter(map(guess_field, first))
    return next((name for name, count in guesses.items() if 2 * count > len(first)), None)


class TextEncoder:
    kind, masked, python_bound, portable = "text", False, False, True

    def __init__(self, source: Source, definition: Definition, first: list[Any]) -> None:
        tokenizer = load(definition)
        given = (source.fields or {}).get("text")
        if source.fields and given is None:
            raise TokenloomError("fields: text is null, which leaves nothing to read. Name a field.")
        spec = (_agreed_field(first) or "text") if given is None else given
        self.detected: object = spec
        self.notes = [] if given or spec == "text" else [f'The text is taken from the field "{spec}".']
        self._field = Field(spec, "text")
        self.wanted: frozenset[str] | None = self._field.roots
        self._definition, self._dtype = definition, id_type(tokenizer.vocab_size)
        self._parse = source.special_tokens == "parse"
        self.bos_id = frame_token("bos", source.bos, tokenizer)
        self._eos_id = frame_token("eos", source.eos, tokenizer)
        self._named, self._as_text = given is not None, source.kind == "text"
        self._in_first = any(map(self._field.present, first))
        self._used = fields_in_use(source).union(map(squashed, self._field.roots))
        self._controls = ControlStrings(tokenizer)
        self._eos_string = next((text for text, at in tokenizer.control_tokens.items() if at == self._eos_id), None)
        self._unk_string = next((text for text, at in tokenizer.control_tokens.items() if at == tokenizer.unk_id), None)
        if self._parse:
            self._control_bytes = np.zeros(tokenizer.vocab_size, np.int64)
            for text, number in tokenizer.control_tokens.items():
                self._control_bytes[number] = len(text.encode()) * (number != tokenizer.unk_id)

    def review(self, records: list[Any], opening: bool) -> list[str]:
        """Whatever stands beside a text passes."""
        seen = dict.fromkeys(name for record in records[: FIRST_VALUES * opening] for name in record)
        return [str(name) for name in seen if squashed(name) not in self._used]

    def encode(self, records: list[Any]) -> Iterator[Encoded]:
        plain = self._plain(records)
        return self._one_by_one(records) if plain is None else iter([plain])

    def _plain(self, records: list[Any]) -> Encoded | None:
        """Without a loop in Python, for records that all have a short text under the field's very name."""
        try:
            texts = list(map(operator.itemgetter(self._field.spec), records))
            if set(map(type, texts)) != {str} or not all(texts) or max(map(len, texts)) > _LONG // 4:
                return None
            encoded = list(map(str.encode, texts))
        except (KeyError, UnicodeEncodeError):
            return None
        digests, sizes = list(map(xxhash.xxh3_128_digest, encoded)), list(map(len, encoded))
        del encoded
        return self._short(texts, np.arange(len(texts)), digests, sizes)

    def _one_by_one(self, records: list[Any]) -> Iterator[Encoded]:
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
                yield self._short(texts, kept, digests, sizes)
                texts, kept, digests, sizes = [], [], [], []
                try:
                    yield from self._long(text, number)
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
        yield self._short(texts, kept, digests, sizes, problems, dropped)

    def _explain(self, record: Any, error: BadRecord) -> str:
        """Naming another field is a remedy only where no record has this one."""
        if self._named or squashed(self._field.spec) in map(squashed, record):
            return str(error)
        start = f'no "{self._field.spec}" field (found: {advice.listed(record)})'
        if self._in_first:
            return f"{start}, unlike the first records. Mend it, or give such records a source of their own."
        return f"{start}. {advice.advise(record, as_text=True, as_chat=not self._as_text)}"

    def _without_own_eos(self, text: str) -> str:
        """With `parse`, a text may bring its EOS. It then gets no second one."""
        if self._eos_string and (stripped := text.rstrip()).endswith(self._eos_string):
            return stripped.removesuffix(self._eos_string)
        return text

    def _count(self, texts: list[str], ids: Array) -> Counter[str]:
        counts = Counter[str]() if self._parse else self._controls.count(texts)
        counts[UNKNOWN] = count_unknown(ids, load(self._definition))
        if self._parse and self._unk_string and counts[UNKNOWN]:  # where the data spells it, nothing is lost
            counts[UNKNOWN] -= sum(text.count(self._unk_string) for text in texts)
        return +counts

    def _short(
        self,
        texts: list[str],
        kept: list[int] | Ints,
        digests: list[bytes],
        sizes: list[int],
        problems: list[tuple[int, str]] | None = None,
        dropped: list[tuple[int, str]] | None = None,
    ) -> Encoded:
        texts = list(map(self._without_own_eos, texts)) if self._parse else texts
        ids, offsets = load(self._definition).encode_batch(texts, self._parse)
        tokens, lengths = self._frame(ids, offsets)
        hashes = np.column_stack([hash_pairs(digests), hash_tokens(tokens, lengths)])
        records, has = np.array(kept, np.int64), np.diff(offsets) > 0
        if not has.all():  # a normalizer left nothing of these
            dropped = (dropped or []) + [(number, "no tokens") for number in records[~has].tolist()]
            tokens = tokens[np.repeat(has, lengths)]
        extras = {}
        if self._parse:
            spelled = np.array([len(text.encode()) for text in texts], np.int64)
            extras[TEXT_BYTES] = (spelled - np.diff(bounds(self._control_bytes[ids])[offsets]))[has]
        return Encoded(
            tokens.astype(self._dtype),
            lengths[has],
            records[has],
            hashes[has],
            np.array(sizes, np.int64)[has],
            problems=problems or [],
            dropped=dropped or [],
            extras=extras,
            counts=self._count(texts, ids),
        )

    def _frame(self, ids: Array, offsets: Ints) -> tuple[Array, Ints]:
        """The ids of each text between BOS and EOS, and how many each then has."""
        lengths = np.diff(offsets)
        if self._parse and self.bos_id is not None:  # one BOS, never two
            texts = np.flatnonzero(lengths)
            texts = texts[ids[offsets[texts]] == self.bos_id]
            ids = np.delete(ids, offsets[texts])
            lengths[texts] -= 1
        lengths += (self.bos_id is not None) + (self._eos_id is not None)
        edges = bounds(lengths)
        tokens, is_text = np.empty(edges[-1], "<u4"), np.ones(edges[-1], bool)
        for token, places in ((self.bos_id, edges[:-1]), (self._eos_id, edges[1:] - 1)):
            if token is not None:
                tokens[places], is_text[places] = token, False
        tokens[is_text] = ids
        return tokens, lengths

    def _long(self, text: str | LongText, number: int) -> Iterator[Encoded]:
        """The same document as `_short` would make, in pieces."""
        content, token_hash, size, length = xxhash.xxh3_128(), xxhash.xxh3_64(), 0, 0
        none, tokenizer = np.zeros(0, np.int64), load(self._definition)
        marks: set[str] = set()
        plain_bytes = unknown = 0

        def chunks() -> Iterator[str]:
            nonlocal size
            step = _LONG // 4
            parts = (text[i : i + step] for i in range(0, len(text), step)) if isinstance(text, str) else text.chunks()
            tail = ""
            for part in parts:
                content.update(data := part.encode())
                size += len(data)
                if self._parse:
                    part, tail = (tail + part)[:-_TAIL], (tail + part)[-_TAIL:]
                yield counted(part)
            yield counted(self._without_own_eos(tail))

        def counted(part: str) -> str:
            nonlocal plain_bytes, unknown
            if self._parse:
                plain_bytes += len(part.encode())
                unknown -= part.count(self._unk_string) if self._unk_string else 0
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
            plain_bytes -= int(self._control_bytes[ids].sum()) if self._parse else 0
            if len(ids):
                if not length and self.bos_id is not None and not (self._parse and ids[0] == self.bos_id):
                    yield piece([self.bos_id])
                yield piece(ids)
        if not length:
            yield self._short([], [], [], [], dropped=[(number, "no tokens")])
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
