"""kind: ids. A record's ids are one document as they are. BOS and EOS are added only if the source asks for them."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash

from tokenloom.arrays import Array, bounds
from tokenloom.errors import BadFile, BadRecord, TokenloomError
from tokenloom.kinds.encoder import ID_LIMIT, LARGEST_IDS, fields_in_use, frame_id, stored_type, tokenizer_of
from tokenloom.kinds.field_names import RECORD_WEIGHT
from tokenloom.kinds.ids.sequence import Sequence, SequenceReader
from tokenloom.kinds.record_weights import RecordWeights, without_weight
from tokenloom.kinds.unused_fields import FIRST_VALUES, fields_line, looks_like_mask, quoted, words_of
from tokenloom.read.names import squashed
from tokenloom.recipe import Source
from tokenloom.store.shard import Encoded, GivenIds
from tokenloom.store.split import edges_of
from tokenloom.tokenizer import Definition

# Tokenizers return these beside the ids. They say nothing about the loss.
_HARMLESS = frozenset(map(squashed, ("special_tokens_mask", "token_type_ids", "offset_mapping", "word_ids")))
_PROMPT_WORDS = frozenset({"prompt", "prefix", "context", "source", "instruction", "response", "completion", "answer"})
_LABEL_WORDS = frozenset({"label", "labels", "target", "targets", "decoder"})
_SIZE_WORDS = frozenset({"len", "length", "start"})


class IdsEncoder:
    """The Encoder of `kind: ids`. The source has a mask if any of its first records has one."""

    kind = "ids"
    python_bound = True
    portable = True
    wanted: frozenset[str] | None = None

    def __init__(self, source: Source, definition: Definition, first: list[Any]) -> None:
        if source.special_tokens == "parse":
            raise TokenloomError('"special_tokens" means nothing to kind: ids, which tokenizes no text. Remove it.')
        self._definition = definition
        self._weights = RecordWeights(source, first, bare_is_clear=True)
        self._fields = dict(source.fields or {})
        source = without_weight(source)
        self._reader = SequenceReader(source.fields or {})
        self._asks = not source.fields
        self._keeps = bool(source.keep)
        self._taken = fields_in_use(source) | self._weights.used
        self._ignored = frozenset(map(squashed, RECORD_WEIGHT if "weight" in self._fields else ()))
        self.bos_id = None if source.bos is None else frame_id("bos", source.bos, definition)
        self._eos_id = None if source.eos is None else frame_id("eos", source.eos, definition)
        tokenizer = tokenizer_of(definition)
        self._token_bytes = tokenizer.token_bytes() if tokenizer else None
        self._limit = tokenizer.vocab_size if tokenizer else ID_LIMIT
        self.masked = any(map(self._reader.has_mask, first))
        self.detected: object = [self.masked, self._weights.may_be_missing]
        self.notes = list(self._weights.notes)
        for record in filter(self._reader.has_mask, first):
            names = [name for role, name, _ in self._reader.values(record) if role in ("labels", "mask")]
            self.notes.append(f"What is trained is taken from {quoted(names)}.")
            break

    def review(self, records: list[Any], opening: bool) -> list[str]:
        """Refuses an unused field that may mark what is trained, or where packed documents end."""
        unused: dict[str, None] = {}
        for number, record in enumerate(records[: FIRST_VALUES if opening else 1]):
            self._review_record(number, record, unused)
        return list(unused)

    def _review_record(self, number: int, record: dict[str, Any], unused: dict[str, None]) -> None:
        try:
            specs = {name: role for role, name, _ in self._reader.values(record)}
        except BadRecord:  # reported when the record is encoded
            return
        ids = [name for name, role in specs.items() if role == "input_ids"]
        for name, value in record.items():
            if name in specs or value is None or squashed(name) in self._taken:
                continue
            unused[str(name)] = None
            if self._asks and ids and squashed(name) not in self._ignored and (doubt := _doubt(str(name), value)):
                raise BadFile(
                    f"{doubt} To ignore it, set {fields_line({'input_ids': ids[0], **self._fields})}.", number
                )

    def _framed(self, sequence: Sequence) -> Sequence:
        """Adds the BOS and EOS that the source asks for, unless they are there. EOS is trained like the last id."""
        ids = sequence.ids
        trained = np.ones(len(ids), bool) if sequence.trained is None else sequence.trained
        given = sequence.given
        if self.bos_id is not None and ids[0] != self.bos_id:
            ids = np.append(self.bos_id, ids)
            given = GivenIds(given.count, np.append(-1, given.places))
            trained = np.append(False, trained)
        if self._eos_id is not None and ids[-1] != self._eos_id:
            ids = np.append(ids, self._eos_id)
            trained = np.append(trained, trained[-1])
            given = GivenIds(given.count, np.append(given.places, given.places[-1] + 1), ends_with_added=True)
        return Sequence(ids, np.append(False, trained[1:]), given)

    def _read(self, record: dict[str, Any]) -> Sequence:
        sequence = self._reader.read(record)
        ids = sequence.ids
        if len(ids) and not 0 <= ids.min() <= ids.max() < self._limit:
            wrong = ids[np.argmax((ids < 0) | (ids >= self._limit))]
            if wrong < 0 or self._token_bytes is None:
                raise BadRecord(f"it has the id {wrong:,}, and ids run from 0 to {self._limit - 1:,}. Mend it.")
            raise BadRecord(
                f"it has the id {wrong:,}, and those of the tokenizer {self._definition.name} end at "
                f"{self._limit - 1:,}. Name the tokenizer that wrote it."
            )
        if sequence.trained is not None and not self.masked and not sequence.trained[1:].all():
            raise BadRecord("it has labels or a mask, unlike the first records. Give such records their own source.")
        return sequence

    def encode(self, records: list[Any]) -> Iterator[Encoded]:
        return self._weights.encode(records, self._encode)

    def _encode(self, records: list[Any]) -> Iterator[Encoded]:
        # 1. Read each record, or note why it gives no document.
        documents: list[Array] = []
        masks: list[Array] = []
        kept = []
        given = {}
        hashes = []
        problems = []
        dropped = []
        counts: Counter[str] = Counter()
        for number, record in enumerate(records):
            try:
                sequence = self._read(record)
            except BadRecord as error:
                problems.append((number, str(error)))
                continue
            if not len(sequence.ids):
                dropped.append((number, "no tokens"))
                continue
            is_padded = len(sequence.ids) < sequence.given.count
            sequence = self._framed(sequence)
            assert sequence.trained is not None
            if self.masked and not sequence.trained.any():
                dropped.append((number, "none of its tokens is trained"))
                continue
            counts["with padding removed"] += is_padded
            if is_padded or len(sequence.ids) != sequence.given.count:
                given[len(documents)] = sequence.given
            documents.append(sequence.ids.astype("<u4"))
            masks.append(sequence.trained)
            kept.append(number)
            hashes.append(_hashes(documents[-1], sequence.trained))
        # 2. Lay the documents end to end. No first token is trained, so no run of the mask joins two of them.
        tokens = np.concatenate([np.zeros(0, "<u4"), *documents])
        lengths = np.array(list(map(len, documents)), np.int64)
        edges = bounds(lengths)
        runs = edges_of(np.concatenate([np.zeros(0, bool), *masks])).reshape(-1, 2)
        if self._token_bytes is None:
            sizes = np.zeros(len(kept), np.int64)
            extras = {LARGEST_IDS: np.maximum.reduceat(tokens, edges[:-1]) if kept else tokens}
        else:
            sizes = np.diff(bounds(self._token_bytes[tokens])[edges])
            extras = {}
        yield Encoded(
            tokens.astype(stored_type(self._definition)),
            lengths,
            np.array(kept, np.int64),
            np.array(hashes, np.uint64).reshape(-1, 3),
            sizes,
            runs=runs if self.masked else None,
            extras=extras,
            given=given if self._keeps else {},
            problems=problems,
            dropped=dropped,
            counts=dict(counts),
        )


def _hashes(ids: Array, trained: Array) -> tuple[int, int, int]:
    """The group stands for the ids alone, and the other two also for the mask."""
    group = xxhash.xxh3_64_intdigest(ids.data)
    whole = group if trained[1:].all() else xxhash.xxh3_64_intdigest(np.packbits(trained).data, seed=group)
    return group, whole, whole


def _doubt(name: str, value: Any) -> str | None:
    """The cause and a remedy, if training on the ids without this field may be wrong."""
    if squashed(name) in _HARMLESS:
        return None
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, str) and value.startswith("["):  # a table's cell
        with contextlib.suppress(ValueError):
            value = list(map(float, value.strip("[]").replace(",", " ").split()))
    words = words_of(name)
    if isinstance(value, list):
        restarts = squashed(name) == "positionids" and value.count(0) > 1 and value.count(1) > 1
        if restarts or (squashed(name) in ("seqlengths", "seqlens") and len(value) > 1):
            return (
                f"{quoted([name])} shows that the record packs several documents, which would see each other. "
                "Divide it with a map that returns a list of records."
            )
        if looks_like_mask(name, value) or not _LABEL_WORDS.isdisjoint(words):
            role = "mask" if looks_like_mask(name, value) else "labels"
            return f"{quoted([name])} may mark what is trained. If it does, set {fields_line({role: name})}."
    elif looks_like_mask(name, value):
        return f"{quoted([name])} may mark what is not to be trained. To leave such records out, test it with where."
    elif not _PROMPT_WORDS.isdisjoint(words) and not _SIZE_WORDS.isdisjoint(words):
        return f'{quoted([name])} may mark where the prompt ends. If it does, make a "loss_mask" of it in a map.'
    return None
