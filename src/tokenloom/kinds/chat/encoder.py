"""kind: chat. A record gives one document, or one for each assistant's turn, with a mask of what is trained."""

import contextlib
import itertools
import operator
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from tokenloom.arrays import Array
from tokenloom.errors import BadRecord, TokenloomError
from tokenloom.kinds import field_names, own_spans
from tokenloom.kinds.chat.answer_ends import with_answer_ends
from tokenloom.kinds.chat.conversation_builder import ConversationBuilder
from tokenloom.kinds.chat.hashes import document_hash, messages_hash, prompt_hash
from tokenloom.kinds.chat.keys import ChatSource
from tokenloom.kinds.chat.messages import Conversation, Message, MessageNormalizer
from tokenloom.kinds.chat.renderer import Renderer, Sample
from tokenloom.kinds.chat.review import ChatReviewer
from tokenloom.kinds.chat.roles import RoleValues
from tokenloom.kinds.chat.sample_tokenizer import SampleTokenizer, Tokenized, utf8_size
from tokenloom.kinds.chat.template import ESCAPE
from tokenloom.kinds.chat.weights import WEIGHTED, ZERO_WEIGHT
from tokenloom.kinds.encoder import SURROGATE, fields_in_use, frame_token, id_type
from tokenloom.kinds.map_advice import Reshape, all_content, alternating_turns
from tokenloom.kinds.token_checks import UNKNOWN, ControlStrings, count_unknown
from tokenloom.kinds.unused_fields import flag_of
from tokenloom.read.names import squashed
from tokenloom.store.shard import TEXT_BYTES, Encoded
from tokenloom.tokenizer import Definition, load

NO_TARGET = "it has no assistant's turn to train on"
BLANK = "its answer is empty"
LOST_REASONING = "the template leaves out the reasoning of earlier turns. To train on it, remove per_turn: false"
# A chat of 3 kB holds the GIL for about 65 µs if it is joined from a skeleton, and for 190 µs if it is rendered.
_BOUND_WITH_SKELETONS = 1 / 3
_TELLING_RECORDS = 8


class RecordDropped(Exception):
    """Raised for a valid record that gives no document. The message is the reason that is reported."""


@dataclass(slots=True)
class Draft:
    """A document before it is tokenized: its samples end to end, and the hashes for holdout and dedupe."""

    samples: tuple[Sample, ...]
    group: int
    content: int
    controls: list[str]
    """The counts of control strings that its record adds to."""


BAD_RECORD_ERRORS = (BadRecord, TypeError, ValueError, RecursionError)


def why_bad(error: Exception) -> str:
    """Cause and remedy, for one of BAD_RECORD_ERRORS that reading a conversation raised."""
    if isinstance(error, BadRecord):
        return str(error)
    if isinstance(error, UnicodeEncodeError):
        return SURROGATE
    return f"the record holds something that is not JSON ({error}). Mend it."


def is_empty(message: Message) -> bool:
    """Whether this is a user's or an assistant's message with no text, call or reasoning."""
    if message["content"].strip():
        return False
    return message["role"] in ("user", "assistant") and not ("tool_calls" in message or "reasoning_content" in message)


def count_shared(one: list[Message], other: list[Message]) -> int:
    """How many messages both begin with."""
    return len(list(itertools.takewhile(bool, map(operator.eq, one, other))))


class ChatEncoder:
    """The Encoder of `kind: chat`: finds each record's conversation, renders it, and tokenizes it."""

    kind = "chat"
    masked = True
    portable = True
    answers: tuple[str, ...] = ("chosen", "completion")
    """The roles that may hold the answer, the preferred one first."""
    sides = 1
    """The samples in each document."""

    def __init__(self, source: ChatSource, definition: Definition, base: Path, first: list[Any]) -> None:
        tokenizer = load(definition)
        if source.per_turn and source.loss == "all":
            raise TokenloomError("per_turn with loss: all would train the early turns many times. Keep one of them.")
        self._source = source
        self._dtype = id_type(tokenizer.vocab_size)
        self.renderer = renderer = Renderer(source, tokenizer, base)
        fields = source.fields or {}
        weight_key = squashed(fields["weight"] or "") if "weight" in fields else None
        normalizer = MessageNormalizer(
            source.images == "drop", source.reasoning == "drop", weight_key, renderer.result_tags, source.loss == "all"
        )
        self._builder = ConversationBuilder(fields, normalizer, source.system, renderer.plain, source.loss == "all")
        self._reviewer = ChatReviewer(self._builder, fields_in_use(source), not fields, first)
        self._definition = definition
        self._origins: dict[tuple[object, ...], str] = {}
        self._controls = ControlStrings(tokenizer, but="think")
        # Without `fields`, every column has to be accounted for.
        self.wanted: frozenset[str] | None = self._builder.roots if fields else None
        self.detected: object = None
        # A template frames its own text.
        bos, eos = (
            frame_token(key, choice, tokenizer) if renderer.plain or choice is not None else None
            for key, choice in (("bos", source.bos), ("eos", source.eos))
        )
        eos = tokenizer.eos_id if renderer.needs_eos else eos
        example = "An example." if renderer.plain else renderer.turn_formats["default"].example
        self._tokenize = SampleTokenizer(definition, bos, eos, example)
        opens_with_bos = not renderer.plain and tokenizer.encode(example, True)[0] == tokenizer.bos_id
        self.bos_id = tokenizer.bos_id if bos is None and opens_with_bos else bos
        self.notes = [*renderer.notes, *self._field_notes(first)]
        is_quick = self._tokenize.adds_up and all(map(self._has_skeleton, first[:_TELLING_RECORDS]))
        self.python_bound = _BOUND_WITH_SKELETONS if first and is_quick else 1.0

    def _has_skeleton(self, record: Any) -> bool:
        try:
            found = self._builder.find(record)
            whole = self._builder.conversation(found, found.answer_role, Counter())
        except BAD_RECORD_ERRORS:
            return False
        return self.renderer.has_skeleton(whole)

    def _field_notes(self, first: list[Any]) -> Iterator[str]:
        """Notes for the user on which fields of the first record were taken, where that is not obvious."""
        for record in first[:1]:
            try:
                found = self._builder.find(record)
            except BadRecord:
                return
            usual = map(squashed, field_names.CHAT["completion"])
            others = [key for name in usual for key in record if squashed(key) == name and key not in found.used]
            if "completion" in found.specs and others and "completion" not in (self._source.fields or {}):
                remedy = f'For "{others[0]}", set {self._builder.suggest_fields(found, completion=others[0])}.'
                yield f'The answer is taken from "{found.specs["completion"]}". {remedy}'
            if "weight" in found.specs and flag_of(found.values["weight"]) is None and found.values["weight"] != "":
                remedy = f"If it is no weight of the loss, set {self._builder.suggest_fields(found, weight=None)}."
                yield f'Each record is weighted by its "{found.specs["weight"]}". {remedy}'
            for role in ("context", "reasoning"):
                if role in found.specs and not (role == "reasoning" and found.is_pair):
                    yield f'The {role} is taken from "{found.specs[role]}".'

    def review(self, records: list[Any], opening: bool) -> list[str]:
        return self._reviewer(records, opening)

    def reshape(self, record: dict[str, Any]) -> Reshape | None:
        for name, value in record.items() if "completion" in self.answers else ():
            is_texts = isinstance(value, list) and len(value) > 1 and all(isinstance(item, str) for item in value)
            if is_texts and squashed(name) in map(squashed, field_names.CHAT["messages"]):
                return alternating_turns(name)
        with contextlib.suppress(BadRecord):
            if "completion" in self.answers and not self._source.fields and not self._builder.find(record).is_chat:
                return all_content(record, as_text=False, as_chat=True)
        return None

    def texts(self, record: dict[str, Any]) -> Iterator[str]:
        """The reasoning and the content of each message. What both sides of a pair share comes once."""
        found = self._builder.find(record)
        sides = self.answers if "rejected" in self.answers else [found.answer_role]
        earlier: list[Message] = []
        for side in sides:
            messages = self._builder.conversation(found, side, Counter()).messages
            for message in messages[count_shared(messages, earlier) :]:
                yield from filter(None, (message.get("reasoning_content"), message["content"]))
            earlier = messages

    def _count_controls(self, samples: list[Sample], conversation: Conversation) -> list[str]:
        """The counters that the record adds to, if it has control strings that stay text."""
        for sample in samples:
            if ESCAPE in sample.text:
                return self._controls.of_record(message["content"] for message in conversation.messages)
        return []

    def _origin(self, found: RoleValues) -> str:
        """The counter of the records that are read from the same fields."""
        key = (*found.specs.items(), *found.filled_parts)
        if (name := self._origins.get(key)) is None:
            name = self._origins[key] = f"read from {' + '.join(found.source_fields(self.answers)).lower()}"
        return name

    def _drafts(self, found: RoleValues, counts: Counter[str]) -> list[Draft]:
        """The documents of one record, rendered. Raises RecordDropped if it has nothing to train."""
        if self._builder.is_undesirable(found):
            raise RecordDropped("its label is false, which marks a bad answer")
        if not (weight := self._builder.weight(found)):
            raise RecordDropped(ZERO_WEIGHT)
        if found.has_blank_answer:
            raise RecordDropped(BLANK)
        whole = self._builder.conversation(found, found.answer_role, counts)
        whole.weight = weight
        if whole.has_weights:
            counts[WEIGHTED] += 1
        if empty := [number for number, message in enumerate(whole.messages) if is_empty(message)]:
            counts["with an empty message"] += 1
            had_target = any(whole.trained)
            whole.trained = [flag and number not in empty for number, flag in enumerate(whole.trained)]
            if had_target and not any(whole.trained):
                raise RecordDropped(BLANK)
        if not whole.messages or not (any(whole.trained) or self._source.loss == "all"):
            raise RecordDropped(NO_TARGET)
        parts = self._render_documents(whole)
        content = messages_hash(whole.messages, rest=whole.tools)
        group = (self._source.holdout_by == "prompt" and prompt_hash(whole)) or content
        controls = self._count_controls([sample for _, sample in parts], whole)
        if len(parts) > 1 and not self._source.per_turn:
            counts["with several documents, to keep their reasoning"] += 1
        masks: list[object] = [list(whole.untrained.items())] if whole.untrained else []
        if not all(whole.other_weights.values()):
            masks.append([(number, []) for number, weight in whole.other_weights.items() if not weight])
        return [Draft((sample,), group, document_hash(content, part, masks), controls) for part, sample in parts]

    def _render_documents(self, whole: Conversation) -> list[tuple[Conversation, Sample]]:
        """Splits a conversation into its documents, and renders each. No turn is trained in two of them."""
        source = self._source
        parts = [whole]
        if source.per_turn:
            parts = [whole.upto(turn + 1, turn) for turn, flag in enumerate(whole.trained) if flag]
        elif source.loss == "last":
            last = max(number for number, message in enumerate(whole.messages) if message["role"] == "assistant")
            if not whole.trained[last]:
                raise RecordDropped(NO_TARGET)
            parts = [whole.upto(len(whole.messages), last)]
        made = [(part, self.renderer.sample(part, whole.trained)) for part in parts]
        # Where the template drops a turn's reasoning, that turn ends a document of its own, in which it is the last.
        while (lost := made[0][1].lost_reasoning) is not None and not source.wrote("per_turn"):
            if source.loss == "all":
                raise BadRecord(
                    "the template leaves out the reasoning of earlier turns. To train on it, remove loss: all. "
                    "To go without it, set per_turn: false."
                )
            part = made[0][0]
            parts = [part.upto(lost + 1), part.upto(len(part.messages), lost + 1)]
            made[:1] = [(part, self.renderer.sample(part, whole.trained)) for part in parts if any(part.trained)]
        return made

    def encode(self, records: list[Any]) -> Iterator[Encoded]:
        # 1. Render each record, or note why it gives no document.
        drafts: list[tuple[int, Draft, int]] = []
        problems: list[tuple[int, str]] = []
        dropped: list[tuple[int, str]] = []
        changed: list[tuple[int, str]] = []
        counts: Counter[str] = Counter()
        own: Counter[str] = Counter()
        for number, record in enumerate(records):
            own.clear()
            try:
                found = self._builder.find(record)
                made = self._drafts(found, own)
                drafts += [(number, draft, sum([utf8_size(s.text) for s in draft.samples])) for draft in made]
            except RecordDropped as error:
                dropped.append((number, str(error)))
            except BAD_RECORD_ERRORS as error:
                problems.append((number, why_bad(error)))
            else:
                if own:
                    counts.update(own)
                counts[self._origin(found)] += 1
                for name in made[0].controls:
                    counts[name] += 1
                if [sample for draft in made for sample in draft.samples if sample.lost_reasoning is not None]:
                    changed.append((number, LOST_REASONING))

        # 2. Tokenize all samples in one batch, and drop the documents in which one has no trained token.
        tokenized = self._tokenize([sample for _, draft, _ in drafts for sample in draft.samples])
        trains = np.bincount(tokenized.runs.owners, minlength=len(drafts) * self.sides) > 0
        kept = np.asarray(trains.reshape(-1, self.sides).all(axis=1))
        if not kept.all():
            dropped += [(number, NO_TARGET) for number, _, _ in itertools.compress(drafts, ~kept)]
            drafts = list(itertools.compress(drafts, kept))
            tokenized = tokenized.where(np.repeat(kept, self.sides))
        encoded = self._documents(drafts, tokenized)
        counts[UNKNOWN] = count_unknown(encoded.tokens, load(self._definition))
        encoded = replace(encoded, problems=problems, dropped=dropped, changed=changed, counts=dict(counts))
        if self._source.overflow == "turns":
            encoded = with_answer_ends(encoded, [draft.samples[0] for _, draft, _ in drafts], self._tokenize)
        yield encoded

    def _documents(self, drafts: list[tuple[int, Draft, int]], tokenized: Tokenized) -> Encoded:
        """The documents end to end, with their runs and hashes. Each draft has its record's number and its size."""
        offsets = tokenized.offsets
        edges = offsets[:: self.sides]
        token_hashes = tokenized.hashes(self.sides)
        hashes = [(draft.group, draft.content, own) for (_, draft, _), own in zip(drafts, token_hashes, strict=True)]
        weights = [
            (offsets[sample] + start, offsets[sample] + stop, weight)
            for sample, weighted in tokenized.weighted.items()
            for start, stop, weight in weighted
        ]
        trained_bytes = [sum(map(self._tokenize.trained_bytes, draft.samples)) for _, draft, _ in drafts]
        own = tokenized.own.moved(offsets[:-1] - np.repeat(edges[:-1], self.sides))
        own_counts = np.bincount(own.owners // self.sides, minlength=len(drafts))
        extras: dict[str, Array] = {
            TEXT_BYTES: np.array(trained_bytes, np.int64),
            own_spans.OWN_COUNTS: own_counts.astype(np.uint32).reshape(-1, 1),
            own_spans.OWN_SPANS.array: own.spans.astype(np.uint32),
        }
        if self.sides > 1:
            extras["divide"] = np.diff(offsets)[:: self.sides]
        return Encoded(
            tokenized.ids.astype(self._dtype),
            np.diff(edges),
            np.array([number for number, _, _ in drafts], np.int64),
            np.array(hashes, np.uint64).reshape(-1, 3),
            np.array([size for _, _, size in drafts], np.int64),
            runs=tokenized.runs.moved(offsets).spans,
            weights=np.array(weights, np.float64) if weights else None,
            extras=extras,
        )
