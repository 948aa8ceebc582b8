"""Encodes records as prompts. The prompt is stored as JSON, and a document's tokens are those of its texts.

The tokens serve `find`, `report` and the checks for overlap. No batch has them.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from tokenloom.errors import BadFile, BadRecord, printable
from tokenloom.kinds import field_names
from tokenloom.kinds.chat import advice
from tokenloom.kinds.chat.conversation_builder import ConversationBuilder
from tokenloom.kinds.chat.encoder import RecordDropped, content_hash
from tokenloom.kinds.chat.messages import Message, MessageNormalizer
from tokenloom.kinds.chat.prompt_parts import is_whole_sample
from tokenloom.kinds.chat.roles import RoleValues
from tokenloom.kinds.chat.tools import read_tools
from tokenloom.kinds.encoder import SURROGATE, fields_in_use, id_type
from tokenloom.kinds.prompts.keys import PromptSource
from tokenloom.kinds.prompts.stored import ANSWER_REMOVED, AS_TEXT, PROMPTS, SIZES
from tokenloom.kinds.unused_fields import Usage, fields_line, find_unused_fields, texts_in, words_of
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
        self._asks = not source.fields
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
                    f"{fields_line({'prompt': joined})}. If it is for the reward, add it to keep. To ignore it, set "
                    f"{fields_line({'prompt': asked})}.",
                    at,
                )
        return [field.name for field in unused]

    def texts(self, record: dict[str, Any]) -> Iterator[str]:
        with contextlib.suppress(RecordDropped):
            messages, _ = self._messages(self._builder.find(record), Counter())
            yield from filter(None, (message["content"] for message in messages))

    def _messages(self, found: RoleValues, counts: Counter[str]) -> tuple[list[Message], bool]:
        """The messages up to the user's last, and whether a system prompt among them is the record's own."""
        # 1. Take the fields of answers away, so that nothing can be built from them.
        values = found.values
        last_role = "completion"
        if values.keys() & {"messages", "prompt"}:
            for role in _ANSWER_ROLES:
                values.pop(role, None)
            if "messages" not in values:
                values["completion"] = ""  # the builder wants an answer, and it is cut off below
                found.specs["completion"] = "completion"
        elif "chosen" in values:  # a pair whose sides each begin with the prompt
            last_role = "chosen"
        else:
            raise BadRecord(f"no prompt found (fields: {advice.listed(found.record)}). Set fields: {{prompt: NAME}}.")
        self._refuse_kept_parts(found)
        whole = self._builder.conversation(found, last_role, counts)
        # 2. Cut after the user's last message. The calls that follow it, and their results, belong to the answer.
        asking = [number for number, message in enumerate(whole.messages) if message["role"] == "user"]
        if not asking or not whole.messages[asking[-1]]["content"].strip():
            raise RecordDropped("its prompt is empty")
        stop = asking[-1] + 1
        if any(message["content"] or "tool_calls" in message for message in whole.messages[stop:]):
            counts[ANSWER_REMOVED] += 1
        # 3. Refuse a prompt that is the whole sample written out.
        for name, value in found.record.items():
            if squashed(name) in _ANSWER_NAMES and is_whole_sample(whole.messages[stop - 1]["content"], value):
                raise BadRecord(
                    f'the prompt ends with its answer, "{printable(name)}". Name a field without it in fields: '
                    "{prompt: NAME}, or cut it off with a map."
                )
        messages = [{key: one[key] for key in _MESSAGE_KEYS if key in one} for one in whole.messages[:stop]]
        return messages, whole.own_system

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
        hashes: list[tuple[int, int, int]] = []
        problems: list[tuple[int, str]] = []
        dropped: list[tuple[int, str]] = []
        changed: list[tuple[int, str]] = []
        counts: Counter[str] = Counter()
        for number, record in enumerate(records):
            own: Counter[str] = Counter()
            try:
                found = self._builder.find(record)
                messages, own_system = self._messages(found, own)
                text = "\n\n".join(message["content"] for message in messages)
                if self._as_text and any(message["role"] not in ("system", "user") for message in messages):
                    raise BadRecord("the prompt has several turns, which one text cannot hold. Remove prompt_as.")
                data = msgspec.json.encode(text if self._as_text else messages)
                content = content_hash(messages)
                # Whatever the recipe's system prompt, the same prompts are held out.
                group = content if own_system else content_hash(messages[1:])
            except BadRecord as error:
                problems.append((number, str(error)))
            except RecordDropped as error:
                dropped.append((number, str(error)))
            except UnicodeEncodeError:
                problems.append((number, SURROGATE))
            except (TypeError, ValueError, RecursionError) as error:
                problems.append((number, f"the record holds something that is not JSON ({error}). Mend it."))
            else:
                numbers.append(number)
                texts.append(text)
                stored.append(data)
                hashes.append((group, content, content))
                counts.update(own)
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
            },
            columns=(SIZES, PROMPTS),
            problems=problems,
            dropped=dropped,
            changed=changed,
            counts=dict(counts),
        )
