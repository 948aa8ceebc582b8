"""Normalizes stored messages, in any of the usual spellings, to the one form that chat templates take."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from tokenloom.errors import BadRecord, printable
from tokenloom.kinds import field_names
from tokenloom.kinds.chat import tools
from tokenloom.kinds.chat.json_values import as_json, decoded_list
from tokenloom.kinds.chat.weights import Weighted, allowed_weights, read_weight
from tokenloom.kinds.unused_fields import looks_like_mask
from tokenloom.read.messages import CONTENT_KEYS, SPEAKER_KEYS, SPEAKERS, spelled_role
from tokenloom.read.names import squashed

Message = dict[str, Any]
Span = tuple[int, int]

_REASONING = tuple(map(squashed, field_names.REASONING))
_WEIGHTS = frozenset(map(squashed, field_names.TURN_WEIGHT))
_MASKED = frozenset(map(squashed, field_names.TURN_MASKED))
_CONSUMED = frozenset(
    {"role", "from", "content", "value", "toolcalls", "functioncall", *_REASONING, *_WEIGHTS, *_MASKED}
)
_MEDIA = ("image", "audio", "video", "file", "document", "inlinedata")
_CALLS = ("toolcall", "tooluse", "functioncall")


@dataclass
class Conversation:
    """Normalized messages, which of them are trained, and all else that the template is given."""

    messages: list[Message] = field(default_factory=list)
    trained: list[bool] = field(default_factory=list)
    """For each message. False for all but the assistant's, and for those of weight 0."""
    tools: list[Any] | None = None
    arguments: dict[str, Any] = field(default_factory=dict)
    """Further variables for the template."""
    untrained: dict[int, list[Span]] = field(default_factory=dict)
    """By the number of a trained message, the characters of its content that blocks of weight 0 gave."""
    weight: float = 1.0
    """The record's."""
    turn_weights: dict[int, float] = field(default_factory=dict)
    """By the number of a trained message, its weight where that is not 1."""
    block_weights: dict[int, list[Weighted]] = field(default_factory=dict)
    """Likewise, the characters of its content that blocks of a weight other than 0 and 1 gave."""
    other_weights: dict[int, float] = field(default_factory=dict)
    """With `loss: all`: by the number of a message that is not the assistant's, its weight where that is not 1."""
    mask_like_keys: list[tuple[str, Any]] = field(default_factory=list)
    """The unknown keys of messages and blocks that look like masks, with their values."""
    own_system: bool = True
    """False where the first message is the recipe's system prompt."""

    @property
    def has_weights(self) -> bool:
        """Whether any weight in it is neither 0 nor 1."""
        return self.weight != 1 or bool(self.turn_weights or self.block_weights) or any(self.other_weights.values())

    def weight_of(self, number: int) -> float:
        """The weight of one message."""
        return self.turn_weights.get(number, 1.0) if self.trained[number] else 0.0

    def upto(self, stop: int, first_trained: int = 0) -> "Conversation":
        """A copy with the first `stop` messages, in which none before `first_trained` is trained."""
        trained = [flag and number >= first_trained for number, flag in enumerate(self.trained[:stop])]
        fields: dict[str, Any] = {**vars(self), "messages": self.messages[:stop], "trained": trained}
        return Conversation(**fields)  # faster than dataclasses.replace

    def put_first(self, message: Message) -> None:
        """Inserts an untrained message at the start."""
        self.messages.insert(0, message)
        self.trained.insert(0, False)
        self.untrained = {number + 1: spans for number, spans in self.untrained.items()}
        self.turn_weights = {number + 1: weight for number, weight in self.turn_weights.items()}
        self.other_weights = {number + 1: weight for number, weight in self.other_weights.items()}
        self.block_weights = {number + 1: spans for number, spans in self.block_weights.items()}


@dataclass
class _Blocks:
    """What the typed blocks of one message hold."""

    texts: list[tuple[str, float]] = field(default_factory=list)
    """Each with its weight."""
    thoughts: list[str] = field(default_factory=list)
    calls: list[Any] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)
    weights: set[float] = field(default_factory=set)
    """Those of the thoughts and calls."""

    def weighted(self) -> list[Weighted]:
        """The character spans of the joined texts whose weight is not 1."""
        spans = []
        start = 0
        for text, weight in self.texts:
            if text and weight != 1:
                spans.append((start, start + len(text), weight))
            start += len(text)
        return spans


@dataclass(frozen=True)
class MessageNormalizer:
    """Converts stored messages and appends them to a Conversation, as the source's keys ask."""

    drop_media: bool
    drop_reasoning: bool
    weight_key: str | None = None
    """The squashed key that `fields` names as the weight, or "" for null. The usual keys of a message count too."""
    result_tags: tuple[str, ...] = ()
    """The tags that the template itself puts around a tool's result."""
    weighs_all: bool = False
    """Whether the messages of others than the assistant are trained, so that their weights count."""

    def drop_or_refuse_media(self, what: str, counts: Counter[str], amount: int = 1) -> None:
        """Counts dropped images, audio or video, or refuses the record unless the source has `images: drop`."""
        if not self.drop_media:
            raise BadRecord(
                f"the record has {printable(what)}, and only text is encoded. To keep the text, set images: drop."
            )
        counts["images_dropped"] += amount

    def add(self, conversation: Conversation, given: Any, counts: Counter[str], trained: bool = True) -> None:
        """Appends one stored message, which becomes several where it holds tools' results.

        `trained` is for an answer that has no weight of its own.
        """
        if _is_plain(given) and not self.drop_reasoning:
            conversation.messages.append({"role": given["role"], "content": given["content"]})
            conversation.trained.append(trained and given["role"] == "assistant")
            return

        # 1. Find the role, content, reasoning, calls and weight, under whichever keys they have.
        where = f"message {len(conversation.messages) + 1}"
        if not isinstance(given, dict):
            raise BadRecord(f"{where} is of type {type(given).__name__}. Give an object with a role and a content.")
        if not ("role" in given or "from" in given):
            given = {str(key).strip().lower(): value for key, value in given.items()}
        spelled = spelled_role(given)
        if (role := SPEAKERS.get(spelled or "")) is None:
            found = f'the role "{printable(spelled[:40])}"' if spelled else "no role"
            raise BadRecord(f"{where} has {found}. Use system, user, assistant or tool.")
        content_key = next((key for key in CONTENT_KEYS if given.get(key) is not None), None)
        content = given.get(content_key)
        reasoning: Any = ""
        calls: list[Any] = []
        # All keys by their squashed names. Skipped for a message with only a role and a content, as most are.
        rest = {squashed(key): value for key, value in given.items()} if len(given) > 2 or content is None else {}
        if rest:
            reasoning = next((rest[key] for key in _REASONING if _is_reasoning(key, rest.get(key))), "")
            calls = decoded_list(rest.get("toolcalls") or rest.get("functioncall") or [], f"tool_calls in {where}")
        weight = float(trained and role == "assistant")
        if rest and role == "assistant":
            weight = self._weight(conversation, given, where, weight)
        weighs_other = self.weighs_all and role != "assistant"
        other_weight = self._weight(conversation, given, where, 1.0) if rest and weighs_other else 1.0

        # 2. Reduce the content to text. Typed blocks may also hold reasoning, calls and tools' results.
        blocks = None
        if spelled in ("function_call", "tool_call") and content is not None:
            content, calls = tools.calls_in(content, where)
        if isinstance(content, list) and (role != "tool" or content_key == "parts" or all(map(_is_block, content))):
            blocks = self._read_blocks(conversation, content, where, counts)
            content = "".join(text for text, _ in blocks.texts)
            reasoning = reasoning or "".join(blocks.thoughts)
            calls = calls + blocks.calls
            for result in blocks.results:
                self.add(conversation, result | {"weight": other_weight * result["weight"]}, counts)
            if blocks.results and not content:
                return
        elif content is not None and not isinstance(content, str):
            if role != "tool" and type(content) not in (int, float):
                raise BadRecord(f"the content of {where} is of type {type(content).__name__}. Give text or blocks.")
            content = as_json(content)
        if content is None and not (calls or reasoning):
            raise BadRecord(f"{where} has no content (found: {printable(', '.join(map(str, given)))}). Give it one.")
        if not isinstance(reasoning, str) or (role != "assistant" and (calls or reasoning)):
            raise BadRecord(f"{where} has tool calls or reasoning that no template takes. Give them to the assistant.")

        # 3. Build the message. Unknown keys are passed on, since the template may read them.
        message: Message = {"role": role, "content": content or ""}
        if rest:
            taken = (content_key, next(key for key in SPEAKER_KEYS if given.get(key)))
            message |= {
                k: v for k, v in given.items() if squashed(k) not in _CONSUMED and k not in taken and v is not None
            }
        if role == "assistant":
            self.set_reasoning(message, reasoning, counts)
            if rest.get("reasoning") and "reasoning_content" in message:
                message["reasoning"] = reasoning
        if calls:
            message["tool_calls"] = [tools.read_call(call, where) for call in calls]
        if blocks and weight:
            weight *= _apply_block_weights(conversation, blocks, message, where)
        if blocks and weighs_other and other_weight:
            other_weight *= _shared_weight(blocks, where)
        first = len(conversation.messages)
        self._append(conversation, message, weight)
        if other_weight != 1:
            conversation.other_weights |= dict.fromkeys(range(first, len(conversation.messages)), other_weight)

    def set_reasoning(self, message: Message, reasoning: str, counts: Counter[str]) -> None:
        """Attaches reasoning to an answer, or with `reasoning: drop` removes any from its text."""
        if self.drop_reasoning and (reasoning or _has_inline_reasoning(message["content"])):
            counts["reasoning_dropped"] += 1
            if _has_inline_reasoning(message["content"]):
                message["content"] = message["content"].partition("</think>")[2].lstrip()
        elif reasoning:
            message |= {"reasoning_content": reasoning, "thinking": reasoning}

    def _append(self, conversation: Conversation, message: Message, weight: float) -> None:
        """Appends a normalized message, merging consecutive calls and unwrapping results that are in tags."""
        before = conversation.messages[-1] if conversation.messages else {}
        only_calls = message.keys() == {"role", "content", "tool_calls"} and not message["content"].strip()
        if only_calls and "tool_calls" in before and conversation.weight_of(len(conversation.messages) - 1) == weight:
            before["tool_calls"] += message["tool_calls"]  # no result lies between them, so they are made together
            return
        messages = [message]
        for tag in self.result_tags if message["role"] == "tool" else ():
            messages = [message | {"content": text} for text in tools.tag_contents(tag, message["content"])] or messages
        if weight not in (0, 1):
            conversation.turn_weights[len(conversation.messages)] = weight
        conversation.messages += messages
        conversation.trained += [weight > 0] * len(messages)

    def _weight(self, conversation: Conversation, given: Message, where: str, default: float) -> float:
        """The weight of a message or block. Adds unknown keys that look like masks to the conversation."""
        weights = []
        for key, value in given.items():
            name = squashed(key)
            if value is None or value == "" or key in ("content", "value", "text"):
                continue
            if name in _WEIGHTS or name in _MASKED or (name and name == self.weight_key):
                is_named = name == self.weight_key and name not in _MASKED
                if (weight := read_weight(key, value, is_named)) is None:
                    if self.weight_key not in (None, name):  # a measurement, such as a loss of 0.37
                        continue
                    raise BadRecord(f"{where} has the {key} {value!r:.40}, {allowed_weights(key, is_named)}")
                weights.append(1 - weight if name in _MASKED else weight)
            elif looks_like_mask(key, value) or (name == "label" and value is False):
                conversation.mask_like_keys.append((str(key), value))
        # A flag beside a weight switches it on or off, and a weight that is given under two keys counts once.
        if len(numbers := set(weights) - {1}) > 1 and 0 not in numbers:
            raise BadRecord(f"{where} has the weights {min(numbers):g} and {max(numbers):g}. Give it one.")
        return min(numbers, default=1.0) if weights else default

    def _read_blocks(self, conversation: Conversation, given: list[Any], where: str, counts: Counter[str]) -> _Blocks:
        """Sorts a message's typed blocks into texts, reasoning, calls and results."""
        found = _Blocks()
        for block in given:
            if not isinstance(block := {"text": block} if isinstance(block, str) else block, dict):
                raise BadRecord(f'{where} has a block of the unknown type "{type(block).__name__}". Make it text.')
            spelled = _block_type(block)
            kind = squashed(spelled)
            weight = self._weight(conversation, block, f"a block of {where}", 1.0)
            value = next(
                (block[key] for key in ("text", "value", "content", spelled) if block.get(key) is not None), None
            )
            if kind in ("text", "inputtext", "outputtext", "refusal", "reasoning", "thinking"):
                if not isinstance(value, str):
                    raise BadRecord(f'{where} has a block without text. Give it a "text" field.')
                if kind in ("reasoning", "thinking") or block.get("thought") is True:
                    found.thoughts.append(value)
                    found.weights.add(weight)
                else:
                    found.texts.append((value, weight))
            elif kind in _CALLS:
                found.calls += decoded_list(block if value is None else value, f"the call in {where}")
                found.weights.add(weight)
            elif kind == "toolresult":
                result = {"content": value or "", "tool_call_id": block.get("tool_use_id")}
                found.results.append({"role": "tool", "weight": weight} | result)
            elif kind == "functionresponse" and isinstance(value, dict):
                result = {"content": value.get("response", ""), "name": value.get("name")}
                found.results.append({"role": "tool", "weight": weight} | result)
            elif any(word in kind for word in _MEDIA):
                self.drop_or_refuse_media(f"a block of type {spelled[:40]}", counts)
            else:
                raise BadRecord(f'{where} has a block of the unknown type "{printable(spelled[:40])}". Make it text.')
        return found


def _is_plain(given: Any) -> bool:
    """Whether a stored message is already as templates take it, as most are."""
    is_pair = type(given) is dict and len(given) == 2 and type(given.get("content")) is str
    return is_pair and given.get("role") in ("user", "assistant", "system")


def _apply_block_weights(conversation: Conversation, blocks: _Blocks, message: Message, where: str) -> float:
    """The weight that all the message's blocks share. If they differ it is 1, and the conversation notes each one's."""
    spans = blocks.weighted()
    if not spans and blocks.weights <= {1}:
        return 1.0
    distinct = blocks.weights | {weight for text, weight in blocks.texts if text.strip()}
    if len(distinct) <= 1 and 1 not in distinct:
        return max(distinct, default=0.0)
    if blocks.weights - {1} or len(message["content"]) != sum(len(text) for text, _ in blocks.texts):
        action = "leaves out" if 0 in distinct else "weighs"
        raise BadRecord(f"{where} {action} only its reasoning or a call. Give weights to its text, or to all of it.")
    if untrained := [(start, stop) for start, stop, weight in spans if not weight]:
        conversation.untrained[len(conversation.messages)] = untrained
    if weighted := [span for span in spans if span[2]]:
        conversation.block_weights[len(conversation.messages)] = weighted
    return 1.0


def _shared_weight(blocks: _Blocks, where: str) -> float:
    """The weight of all the texts of a message that is not the assistant's."""
    if len(distinct := {weight for text, weight in blocks.texts if text.strip()}) > 1:
        raise BadRecord(f"the blocks of {where} differ in weight, as only an assistant's may. Weigh it whole.")
    return max(distinct, default=1.0)


def _block_type(block: Message) -> str:
    """A block's type. Gemini's parts have no `type`, and say what they are by their one key."""
    if "type" in block:
        return str(block["type"])
    typed = (key for key in block if re.fullmatch("function(call|response)|(inline|file)data", squashed(key)))
    return str(next(typed, "text"))


def _is_reasoning(key: str, value: Any) -> bool:
    """Whether a value under one of the usual keys for reasoning is meant as that.

    Any text is. Under the three keys that servers use, so is a value of another type, which is then refused.
    """
    return bool(value) and (isinstance(value, str) or key in _REASONING[:3])


def split_reasoning(message: Message) -> tuple[str, str]:
    """An answer's reasoning and its text, stripped. Templates take what comes before a `</think>` for reasoning."""
    content = message["content"]
    # A search for one character is many times as fast.
    thought, _, answer = content.rpartition("</think>") if "<" in content else ("", "", content)
    return (message.get("reasoning_content") or thought.partition("<think>")[2] or thought).strip(), answer.strip()


def _has_inline_reasoning(content: str) -> bool:
    return "</think>" in content and (content.lstrip().startswith("<think>") or "<think>" not in content)


def _is_block(value: Any) -> bool:
    kind = value.get("type") if isinstance(value, dict) else None
    return isinstance(kind, str) and (kind.endswith("text") or kind.startswith(("image", "input_")))
