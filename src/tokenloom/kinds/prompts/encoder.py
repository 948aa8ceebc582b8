"""Encodes records as prompts. The prompt is stored as JSON, and a document's tokens are those of its texts.

The tokens serve `find`, `report` and the checks for overlap. No batch has them.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np

from tokenloom.errors import BadFile, BadRecord, printable
from tokenloom.kinds import field_names, own_spans
from tokenloom.kinds.chat import advice
from tokenloom.kinds.chat.conversation_builder import ConversationBuilder
from tokenloom.kinds.chat.encoder import BAD_RECORD_ERRORS, RecordDropped, count_shared, is_empty, why_bad
from tokenloom.kinds.chat.hashes import content_hash, prompt_hash
from tokenloom.kinds.chat.messages import Conversation, Message, MessageNormalizer
from tokenloom.kinds.chat.roles import RoleValues
from tokenloom.kinds.chat.tools import read_tools
from tokenloom.kinds.chat.weights import ZERO_WEIGHT, read_weight
from tokenloom.kinds.encoder import fields_in_use, id_type
from tokenloom.kinds.prompts.checks import ends_with_answer, lacks, option_fields
from tokenloom.kinds.prompts.content import BETWEEN_MESSAGES, own_characters
from tokenloom.kinds.prompts.keys import PromptSource
from tokenloom.kinds.prompts.stored import ANSWER_REMOVED, AS_TEXT, PROMPTS, SIZES
from tokenloom.kinds.unused_fields import (
    FIRST_VALUES,
    Usage,
    fields_line,
    find_unused_fields,
    quoted,
    texts_in,
    words_of,
)
from tokenloom.read import Field
from tokenloom.read.names import squashed
from tokenloom.store.shard import Encoded
from tokenloom.tokenizer import Definition, load

# Any other key of a message is left out, since it may hold the answer.
_MESSAGE_KEYS = ("role", "content", "name", "tool_calls", "tool_call_id", "reasoning_content", "thinking")
_ANSWER_ROLES = ("completion", "chosen", "rejected", "reasoning")
_ANSWER_NAMES = frozenset(squashed(name) for role in _ANSWER_ROLES for name in field_names.CHAT[role])
_ANSWER_WORDS = field_names.ANSWER_WORDS.union(field_names.REASONING, ("solutions", "explanation", "truth", "reward"))
LOST_TOOLS = "its tools are not part of a prompt. To serve them beside it, add their field to keep"
LOST_ENDING = (
    "its prompt goes on after the user's last message, and that part is left out. To start every answer with the same "
    "text, put it into the trainer's template. If it is the answer, name the field in fields: {messages: NAME}"
)
_JUDGING_WORDS = _ANSWER_WORDS.union(("gold", "label", "correct", "reference", "expected", "result"))


@dataclass(frozen=True)
class _Prompt:
    """What one record gives."""

    messages: list[Message]
    group: int
    """The hash for holdout."""
    lost_ending: bool
    """Whether messages were cut from a field that the record calls its prompt."""


def _served(whole: Conversation) -> list[Message]:
    return [{key: one[key] for key in _MESSAGE_KEYS if key in one} for one in whole.messages]


class PromptsEncoder:
    """The Encoder of `kind: prompts`. It finds a record's conversation as chat does, and cuts off the answer."""

    kind = "prompts"
    masked = False
    python_bound = True
    portable = True
    bos_id: int | None = None
    wanted: frozenset[str] | None = None
    detected: object = None

    def __init__(self, source: PromptSource, definition: Definition) -> None:
        self._as_text = source.prompt_as == "text"
        self._fields = source.fields or {}
        self._asks = self._fields.keys() <= {"weight"}
        self._taken = fields_in_use(source)
        roots = (root for kept in (source.keep or {}).values() for root in Field(kept.field, "keep").roots)
        self._kept = frozenset(map(squashed, roots))
        self._names_context = "context" in (source.fields or {})
        self._definition = definition
        normalizer = MessageNormalizer(source.images == "drop", False)
        self._builder = ConversationBuilder(source.fields or {}, normalizer, source.system, self._as_text, False)
        self.notes: list[str] = []
        if not source.keep:
            self.notes.append("Only prompts are served. To give a reward function their answers, set keep.")

    def _usage(self, record: Any) -> Usage | None:
        with contextlib.suppress(BadRecord):  # reported when the record is encoded
            found = self._builder.find(record)
            if found.values.keys() & {"messages", "prompt"}:
                answers = {found.specs[role] for role in _ANSWER_ROLES if role in found.specs}
                text = None if found.has_message_list else "".join(texts_in(found.values["prompt"]))
                return found.used - answers, text
        return None

    def review(self, records: list[Any], opening: bool) -> list[str]:
        """Asks about an unused field that may be a part of the question, such as its choices."""
        unused = find_unused_fields(records, self._usage, self._taken)
        if self._asks and opening:
            self._refuse_lost_options(records, {field.name for field in unused})
        for field in unused if self._asks and opening else ():
            name = squashed(field.name)
            if name in _ANSWER_NAMES or name == "text" or not _ANSWER_WORDS.isdisjoint(words_of(field.name)):
                continue
            if (at := field.first_prose()) is not None:
                found = self._builder.find(records[at])
                asked = found.filled_parts or [found.specs["prompt"]]
                joined = "\n\n".join(f"{{{part}}}" for part in (*asked, field.name))
                raise BadFile(
                    f'the prompt leaves out "{printable(field.name[:60])}". If it belongs to the question, set '
                    f"{self._fields_with(prompt=joined)}. If it is for the reward, add it to keep. To ignore it, set "
                    f"{self._fields_with(prompt=asked)}.",
                    at,
                )
        return [field.name for field in unused]

    def _fields_with(self, **changes: str | list[str] | None) -> str:
        """The source's `fields` line with these changes."""
        return fields_line({**self._fields, **changes})

    def _refuse_lost_options(self, records: list[Any], unused: set[str]) -> None:
        """Options are asked about however short they are, and also under a name such as `answerA`."""
        for at, record in enumerate(records[:FIRST_VALUES]):
            if not (options := [name for name in option_fields(record) if name in unused]):
                continue
            try:
                found = self._builder.find(record)
                text = "".join(message["content"] for message in self._prompt(found, Counter()).messages)
            except (BadRecord, RecordDropped):
                continue  # reported when the record is encoded
            role = "messages" if "messages" in found.specs else "prompt"
            if role not in found.specs or not any(lacks(text, record[name]) for name in options):
                continue
            asked = found.filled_parts or [found.specs[role]]
            remedy = "add it to the user's message with a map"
            if not found.has_message_list:
                listed = (f"{name}: {{{name}}}" if len(options) > 1 else f"{{{name}}}" for name in options)
                joined = "\n\n".join([*(f"{{{part}}}" for part in asked), "\n".join(listed)])
                remedy = f"set {self._fields_with(prompt=joined)}"
            raise BadFile(
                f"the prompt leaves out {quoted(options)}. If it belongs to the question, {remedy}. If it is for the "
                f"reward, add it to keep. To ignore it, set {self._fields_with(**{role: asked})}.",
                at,
            )

    def texts(self, record: dict[str, Any]) -> Iterator[str]:
        with contextlib.suppress(RecordDropped):
            messages = self._prompt(self._builder.find(record), Counter()).messages
            yield from filter(None, (message["content"] for message in messages))

    def _prompt(self, found: RoleValues, counts: Counter[str]) -> _Prompt:
        """The record's messages up to the user's last, and the system's that follow at once."""
        self._check_weight(found)
        # 1. Take the fields of answers away, so that nothing can be built from them.
        asking = found
        last_role = "completion"
        if found.values.keys() & {"messages", "prompt"}:
            asking = replace(found, values={k: v for k, v in found.values.items() if k not in _ANSWER_ROLES})
            if "messages" not in found.values:
                asking.values["completion"] = ""  # the builder wants an answer, and it is cut off below
                asking.specs = found.specs | {"completion": "completion"}
        elif "chosen" in found.values:  # a pair whose sides each begin with the prompt
            last_role = "chosen"
        else:
            raise BadRecord(f"no prompt found (fields: {advice.listed(found.record)}). Set fields: {{prompt: NAME}}.")
        self._refuse_kept_parts(found)
        whole = self._builder.conversation(asking, last_role, counts)
        messages = _served(whole)
        # 2. Read the record with its answer, as chat does. The sides of a pair are answers from where they differ.
        answered = whole
        end = len(messages)
        try:
            if asking is not found and found.values.keys() & {"chosen", "completion"}:
                answered = self._builder.conversation(found, found.answer_role, Counter())
            if found.is_pair and found.has_message_list:
                sides = _served(answered), _served(self._builder.conversation(found, "rejected", Counter()))
                if any(count_shared(messages, side) > count_shared(*sides) for side in sides):
                    end = count_shared(*sides)
        except BadRecord:
            if asking is found:  # with a prompt of its own, a record needs no answer that chat can read
                raise
        # 3. Cut after the user's last message. The calls that follow it, and their results, belong to the answer.
        last = max((number for number in range(end) if messages[number]["role"] == "user"), default=None)
        if last is None or not messages[last]["content"].strip():
            raise RecordDropped("its prompt is empty" if end == len(messages) else "its sides share no prompt")
        stop = last + 1
        while stop < end and messages[stop]["role"] in ("system", "developer"):
            stop += 1
        removed = [message for message in messages[stop:] if not is_empty(message)]
        if removed:
            counts[ANSWER_REMOVED] += 1
        self._refuse_given_answer(found, messages[last]["content"], removed)
        # Whatever the recipe's system prompt, the same prompts are held out.
        group = prompt_hash(answered) or content_hash(messages[0 if whole.own_system else 1 : stop])
        return _Prompt(messages[:stop], group, bool(removed) and "prompt" in found.values)

    def _check_weight(self, found: RoleValues) -> None:
        """Drops a record of weight 0, and refuses any other but 1. A weight that is only kept is the trainer's."""
        given = found.values.get("weight")
        key = found.specs.get("weight", "")
        is_named = "weight" in self._fields
        if given is None or given == "" or (squashed(key) in self._kept and not is_named):
            return
        if (weight := read_weight(key, given, is_named)) == 0:
            raise RecordDropped(ZERO_WEIGHT)
        if weight != 1:
            raise BadRecord(
                f'its "{printable(key)}" is {given!r:.40}, and all prompts count the same. Use 0 or 1. To go without '
                f"it, set {self._fields_with(weight=None)}. If the reward needs it, also add it to keep."
            )

    def _refuse_given_answer(self, found: RoleValues, question: str, removed: list[Message]) -> None:
        """Refuses a prompt that is the whole sample written out."""
        in_prompt = found.used - {found.specs.get(role) for role in (*_ANSWER_ROLES, "label")}
        answers = {
            f'"{printable(str(name))}"': value
            for name, value in found.record.items()
            if squashed(name) in _ANSWER_NAMES
            or (name not in in_prompt and (squashed(name) in self._kept or _JUDGING_WORDS.intersection(words_of(name))))
        }
        answers["the last message"] = [message["content"] for message in removed[-1:]]
        for where, value in answers.items():
            if ends_with_answer(question, value):
                raise BadRecord(
                    f"the prompt ends with its answer, {where}. Name a field without it in fields: "
                    "{prompt: NAME}, or cut it off with a map."
                )

    def _refuse_kept_parts(self, found: RoleValues) -> None:
        """A kept field that only its name would add to the question, such as `story`, may be the answer."""
        main = found.specs.get("prompt")
        added = [part for part in found.filled_parts if part != main]
        if "context" in found.specs and not self._names_context:
            added.append(found.specs["context"])
        for name in added:
            if squashed(name) in self._kept:
                if name in found.parts:
                    with_it = fields_line({"prompt": found.filled_parts})
                    without = fields_line({"prompt": [part for part in found.filled_parts if part != name] or main})
                else:
                    with_it = fields_line({"context": name})
                    without = fields_line({"context": None})
                raise BadRecord(
                    f'"{printable(name)}" is kept, and would also be a part of the prompt. If it is the answer, set '
                    f"{without}. If it belongs to the question, set {with_it}."
                )

    def encode(self, records: list[Any]) -> Iterator[Encoded]:
        # 1. Make each record's prompt, or note why it gives none.
        numbers: list[int] = []
        texts: list[str] = []
        stored: list[bytes] = []
        spans: list[list[tuple[int, int]]] = []
        hashes: list[tuple[int, int, int]] = []
        problems: list[tuple[int, str]] = []
        dropped: list[tuple[int, str]] = []
        changed: list[tuple[int, str]] = []
        counts: Counter[str] = Counter()
        for number, record in enumerate(records):
            own: Counter[str] = Counter()
            try:
                found = self._builder.find(record)
                prompt = self._prompt(found, own)
                messages = prompt.messages
                text = BETWEEN_MESSAGES.join(message["content"] for message in messages)
                if self._as_text and any(message["role"] not in ("system", "user") for message in messages):
                    raise BadRecord("the prompt has several turns, which one text cannot hold. Remove prompt_as.")
                data = msgspec.json.encode(text if self._as_text else messages)
                content = content_hash(messages)
            except RecordDropped as error:
                dropped.append((number, str(error)))
            except BAD_RECORD_ERRORS as error:
                problems.append((number, why_bad(error)))
            else:
                numbers.append(number)
                texts.append(text)
                stored.append(data)
                spans.append(own_characters(messages))
                hashes.append((prompt.group, content, content))
                counts.update(own)
                if prompt.lost_ending:
                    changed.append((number, LOST_ENDING))
                if read_tools(found.values.get("tools")) and squashed(found.specs["tools"]) not in self._kept:
                    changed.append((number, LOST_TOOLS))
        if self._as_text:
            counts[AS_TEXT] = len(numbers)

        # 2. Tokenize the texts. A document needs a token, even where the tokenizer drops all of its text.
        tokenizer = load(self._definition)
        pieces = [ids if len(ids) else np.zeros(1, np.uint32) for ids in map(tokenizer.encode, texts)]
        yield Encoded(
            np.concatenate([np.zeros(0, np.uint32), *pieces]).astype(id_type(tokenizer.vocab_size)),
            np.array(list(map(len, pieces)), np.int64),
            np.array(numbers, np.int64),
            np.array(hashes, np.uint64).reshape(-1, 3),
            np.array([len(text.encode()) for text in texts], np.int64),
            extras={
                SIZES.array: np.array(list(map(len, stored)), np.int64).reshape(-1, 1),
                PROMPTS.array: np.frombuffer(b"".join(stored), np.uint8),
                **(own_spans.as_arrays(spans) if self._as_text else {}),
            },
            columns=(SIZES, PROMPTS),
            problems=problems,
            dropped=dropped,
            changed=changed,
            counts=dict(counts),
        )
