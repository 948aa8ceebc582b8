"""kind: chat. A record gives one document, or one for each assistant's turn, with a mask of what is trained."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from tokenloom.arrays import Array
from tokenloom.encode.base import SURROGATE, frame_token, id_type
from tokenloom.encode.chat.messages import Conversation, Message, Tidier
from tokenloom.encode.chat.samples import Renderer, Sample
from tokenloom.encode.chat.shapes import USUAL, Found, Shapes
from tokenloom.encode.chat.template import ESCAPE
from tokenloom.encode.chat.tokens import SampleTokenizer
from tokenloom.errors import BadRecord, TokenloomError
from tokenloom.recipe import Source
from tokenloom.store.shard import Encoded
from tokenloom.tokenizer import Definition, load

NO_TARGET = "it has no assistant's turn to train on"
LOST_REASONING = "the template leaves out the reasoning of earlier turns. To train on it, set per_turn: true"


class Dropped(Exception):
    """A sound record that gives no document."""


@dataclass(frozen=True)
class Draft:
    """A document before it is tokenized: its samples end to end, and the hashes for holdout and dedupe."""

    samples: tuple[Sample, ...]
    group: int
    content: int


def content_hash(*values: object) -> int:
    return xxhash.xxh3_64_intdigest(json.dumps(values, sort_keys=True, default=str).encode())


def _is_empty(message: Message) -> bool:
    return message["role"] in ("user", "assistant") and not (message["content"].strip() or "tool_calls" in message)


class ChatEncoder:
    kind, masked, python_bound, portable = "chat", True, True, True
    answers: tuple[str, ...] = ("chosen", "completion")

    def __init__(self, source: Source, definition: Definition, base: Path, first: list[Any]) -> None:
        tokenizer = load(definition)
        if source.per_turn and source.loss == "all":
            raise TokenloomError("per_turn with loss: all would train the early turns many times. Keep one of them.")
        self._source, self._dtype = source, id_type(tokenizer.vocab_size)
        self._renderer = renderer = Renderer(source, tokenizer, base)
        tidier = Tidier(source.images == "drop", source.reasoning == "drop")
        self._shapes = Shapes(source.fields or {}, tidier, source.system, renderer.plain)
        self.wanted: frozenset[str] | None = self._shapes.roots
        self.detected: object = None
        # A template frames its own text.
        bos, eos = (
            frame_token(key, choice, tokenizer) if renderer.plain or choice is not None else None
            for key, choice in (("bos", source.bos), ("eos", source.eos))
        )
        example = "An example." if renderer.plain else renderer.habits["default"].example
        self._tokenize = SampleTokenizer(definition, bos, eos, example)
        opens_with_bos = not renderer.plain and tokenizer.encode(example, True)[0] == tokenizer.bos_id
        self.bos_id = tokenizer.bos_id if bos is None and opens_with_bos else bos
        self.notes = [*renderer.notes, *self._choices_made(first)]

    def _choices_made(self, first: list[Any]) -> Iterator[str]:
        for record in first[:1]:
            try:
                found = self._shapes.find(record)
            except BadRecord:
                return
            taken = found.taken(self.answers)
            others = [name for name in USUAL["completion"] if name in found.loose and name not in taken]
            if found.names.get("completion") in taken and others and "completion" not in (self._source.fields or {}):
                remedy = f'For "{others[0]}", set fields: {{completion: {others[0]}}}.'
                yield f'The answer is taken from "{taken[-1]}". {remedy}'

    def _drafts(self, found: Found, counts: Counter[str]) -> list[Draft]:
        if self._shapes.is_undesirable(found):
            raise Dropped("its label is false, which marks a bad answer")
        whole = self._shapes.conversation(found, "chosen" if "chosen" in found.values else "completion", counts)
        turns = [number for number, flag in enumerate(whole.trained) if flag]
        if not whole.messages or not (turns or self._source.loss == "all"):
            raise Dropped(NO_TARGET)
        parts: list[Conversation] = [whole]
        if self._source.per_turn:
            parts = [whole.upto(turn + 1, turn) for turn in turns]
        elif self._source.loss == "last":
            last = max(number for number, message in enumerate(whole.messages) if message["role"] == "assistant")
            if last not in turns:
                raise Dropped(NO_TARGET)
            parts = [whole.upto(len(whole.messages), last)]
        if any(_is_empty(message) for message in whole.messages):
            counts["with an empty message"] += 1
        group = content_hash(whole.messages, whole.tools)
        return [
            Draft(
                (self._renderer.sample(part, whole.trained),), group, content_hash(group, part.trained, part.arguments)
            )
            for part in parts
        ]

    def encode(self, records: list[Any]) -> Iterator[Encoded]:
        drafts: list[tuple[int, Draft, int]] = []
        problems, dropped, changed = list[tuple[int, str]](), list[tuple[int, str]](), list[tuple[int, str]]()
        counts: Counter[str] = Counter()
        for number, record in enumerate(records):
            own: Counter[str] = Counter()
            try:
                found = self._shapes.find(record)
                made = self._drafts(found, own)
                drafts += [(number, draft, sum(len(s.text.encode()) for s in draft.samples)) for draft in made]
            except BadRecord as error:
                problems.append((number, str(error)))
            except Dropped as error:
                dropped.append((number, str(error)))
            except UnicodeEncodeError:
                problems.append((number, SURROGATE))
            except (TypeError, ValueError, RecursionError) as error:
                problems.append((number, f"the record holds something that is not JSON ({error}). Mend it."))
            else:
                counts.update(own)
                counts[f"read from {' + '.join(found.taken(self.answers))}"] += 1
                if any(ESCAPE in sample.text for draft in made for sample in draft.samples):
                    counts["with control strings kept as text"] += 1
                if any(sample.lost_reasoning for draft in made for sample in draft.samples):
                    changed.append((number, LOST_REASONING))

        tokenized = iter(self._tokenize([sample for _, draft, _ in drafts for sample in draft.samples]))
        pieces: list[Array] = [np.zeros(0, np.uint32)]
        runs, rows, hashes, size = [], [], [], 0
        for number, draft, text_size in drafts:
            sides = [next(tokenized) for _ in draft.samples]
            if not all(side_runs for _, side_runs in sides):
                dropped.append((number, NO_TARGET))
                continue
            token_hash, start = xxhash.xxh3_64(), size
            for ids, side_runs in sides:
                token_hash.update(ids.astype("<u4").tobytes() + repr(side_runs).encode())
                runs += [(size + first, size + stop) for first, stop in side_runs]
                pieces.append(ids)
                size += len(ids)
            rows.append((size - start, number, text_size, len(sides[0][0])))
            hashes.append((draft.group, draft.content, token_hash.intdigest()))
        lengths, numbers, sizes, divides = np.array(rows, np.int64).reshape(-1, 4).T
        yield Encoded(
            np.concatenate(pieces).astype(self._dtype),
            lengths,
            numbers,
            np.array(hashes, np.uint64).reshape(-1, 3),
            sizes,
            runs=np.array(runs, np.int64).reshape(-1, 2),
            extras={"divide": divides} if self.kind == "pairs" else {},
            problems=problems,
            dropped=dropped,
            changed=changed,
            counts=dict(counts),
        )
