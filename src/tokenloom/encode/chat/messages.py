"""Messages as people store them, brought into the one form that templates take."""

import json
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from tokenloom.errors import BadRecord, printable

Message = dict[str, Any]

_ROLES = (
    dict.fromkeys(("user", "human", "prompter"), "user")
    | dict.fromkeys(("assistant", "gpt", "bot", "model", "chatgpt", "ai", "function_call", "tool_call"), "assistant")
    | dict.fromkeys(("tool", "observation", "function", "function_response", "tool_response", "ipython"), "tool")
    | {"system": "system", "developer": "developer"}
)
_REASONING = ("reasoning_content", "thinking", "reasoning")
_WEIGHTS = ("weight", "train", "loss")
_CONSUMED = {"role", "from", "content", "value", "tool_calls", "function_call", *_REASONING, *_WEIGHTS}
_MEDIA = ("image", "audio", "video", "file", "document")


@dataclass
class Conversation:
    messages: list[Message] = field(default_factory=list)
    trained: list[bool] = field(default_factory=list)
    """For each message. False for all but the assistant's, and for those of weight 0."""
    tools: list[Any] | None = None
    arguments: dict[str, Any] = field(default_factory=dict)
    """Further variables for the template."""

    def upto(self, stop: int, first_trained: int = 0) -> "Conversation":
        trained = [flag and number >= first_trained for number, flag in enumerate(self.trained[:stop])]
        return Conversation(self.messages[:stop], trained, self.tools, self.arguments)


@dataclass(frozen=True)
class Tidier:
    drop_media: bool
    drop_reasoning: bool

    def media(self, what: str, counts: Counter[str], amount: int = 1) -> None:
        if not self.drop_media:
            raise BadRecord(
                f"the record has {printable(what)}, and only text is encoded. To keep the text, set images: drop."
            )
        counts["images_dropped"] += amount

    def add(self, conversation: Conversation, given: Any, counts: Counter[str]) -> None:
        """Appends one stored message, which becomes several where it holds tools' results as blocks."""
        where = f"message {len(conversation.messages) + 1}"
        if not isinstance(given, dict):
            raise BadRecord(f"{where} is of type {type(given).__name__}. Give an object with a role and a content.")
        if not ("role" in given or "from" in given):
            given = {str(key).strip().lower(): value for key, value in given.items()}
        spelled = str(given.get("role") or given.get("from")).strip().lower()
        if (role := _ROLES.get(spelled)) is None:
            found = f'the role "{printable(spelled[:40])}"' if spelled != "none" else "no role"
            raise BadRecord(f"{where} has {found}. Use system, user, assistant or tool.")
        content = given["content"] if given.get("content") is not None else given.get("value")
        reasoning = next((given[key] for key in _REASONING if given.get(key)), "")
        calls = _listed(given.get("tool_calls") or given.get("function_call") or [], f"tool_calls in {where}")
        if spelled in ("function_call", "tool_call") and content is not None:
            calls, content = _listed(content, f"the call in {where}"), ""
        if isinstance(content, list) and (role != "tool" or all(map(_is_block, content))):
            content, thought, more, results = self._blocks(content, where, counts)
            reasoning, calls = reasoning or thought, calls + more
            for result in results:
                self.add(conversation, result, counts)
            if results and not content:
                return
        elif content is not None and not isinstance(content, str):
            if role != "tool" and type(content) not in (int, float):
                raise BadRecord(f"the content of {where} is of type {type(content).__name__}. Give text or blocks.")
            content = _json(content)
        if content is None and not (calls or reasoning):
            raise BadRecord(f"{where} has no content (found: {printable(', '.join(map(str, given)))}). Give it one.")
        if not isinstance(reasoning, str) or (role != "assistant" and (calls or reasoning)):
            raise BadRecord(f"{where} has tool calls or reasoning that no template takes. Give them to the assistant.")

        message: Message = {"role": role, "content": content or ""}
        if len(given) > 2:
            message |= {key: value for key, value in given.items() if key not in _CONSUMED and value is not None}
        if self.drop_reasoning and role == "assistant" and (reasoning or _inline_thought(message["content"])):
            counts["reasoning_dropped"] += 1
            if _inline_thought(message["content"]):
                message["content"] = message["content"].partition("</think>")[2].lstrip()
        elif reasoning:
            message |= dict.fromkeys(_REASONING[:2], reasoning)
            message |= {"reasoning": reasoning} if given.get("reasoning") else {}
        if calls:
            message["tool_calls"] = [_call(call, where) for call in calls]
        weight = next((given[key] for key in _WEIGHTS if given.get(key) is not None), 1)
        if weight not in (0, 1):
            raise BadRecord(f"{where} has the weight {weight!r:.40}, and a loss mask is on or off. Use 0 or 1.")
        conversation.messages.append(message)
        conversation.trained.append(role == "assistant" and bool(weight))

    def _blocks(self, blocks: list[Any], where: str, counts: Counter[str]) -> tuple[str, str, list[Any], list[Message]]:
        """The text, the reasoning, the calls and the tools' results."""
        texts: list[Any] = []
        thoughts: list[Any] = []
        calls, results = [], []
        for block in blocks:
            block = {"text": block} if isinstance(block, str) else block
            kind = str(block.get("type", "text")) if isinstance(block, dict) else type(block).__name__
            keys = ("text", "value", "content", kind) if isinstance(block, dict) else ()
            value = next((block[key] for key in keys if block.get(key) is not None), None)
            if kind in ("text", "input_text", "output_text", "refusal"):
                texts.append(value)
            elif kind in ("reasoning", "thinking"):
                thoughts.append(value)
            elif kind in ("tool_call", "tool_use", "function_call"):
                calls += _listed(block if value is None else value, f"the call in {where}")
            elif kind == "tool_result":
                results.append({"role": "tool", "content": value or "", "tool_call_id": block.get("tool_use_id")})
            elif any(word in kind for word in _MEDIA):
                self.media(f"a block of type {kind[:40]}", counts)
            else:
                raise BadRecord(f'{where} has a block of the unknown type "{printable(kind[:40])}". Make it text.')
        if not all(isinstance(text, str) for text in texts + thoughts):
            raise BadRecord(f'{where} has a block without text. Give it a "text" field.')
        return "".join(texts), "".join(thoughts), calls, results


def split_reasoning(message: Message) -> tuple[str, str]:
    """An answer's reasoning and its text, stripped. Templates take what comes before a `</think>` for reasoning."""
    thought, _, answer = message["content"].rpartition("</think>")
    return (message.get("reasoning_content") or thought.partition("<think>")[2] or thought).strip(), answer.strip()


def _inline_thought(content: str) -> bool:
    return "</think>" in content and (content.lstrip().startswith("<think>") or "<think>" not in content)


def is_answer(given: Any) -> bool:
    """Whether a stored message is the assistant's."""
    spelled = (given.get("role") or given.get("from")) if isinstance(given, dict) else None
    return _ROLES.get(str(spelled).strip().lower()) == "assistant"


def read_tools(given: Any) -> list[Any] | None:
    """Bare function schemas are wrapped as OpenAI and transformers wrap them."""
    tools = _listed(given, "tools") if given is not None and given != "" else []
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadRecord("the tools are not objects. Give a list of JSON schemas.")
    return [tool if "function" in tool or "name" not in tool else _wrapped(tool) for tool in tools] or None


def _wrapped(tool: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}


def decoded(value: Any, what: str) -> Any:
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        raise BadRecord(f"{what} is a string that is not valid JSON ({error}). Mend it.") from None


def _listed(value: Any, what: str) -> list[Any]:
    value = decoded(value, what)
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def _is_block(value: Any) -> bool:
    kind = value.get("type") if isinstance(value, dict) else None
    return isinstance(kind, str) and (kind.endswith("text") or kind.startswith(("image", "input_")))


def _json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=isinstance(value, dict | list))
    except (TypeError, ValueError) as error:
        raise BadRecord(f"a message's content is not text or JSON ({error}). Mend it.") from None


def _call(given: Any, where: str) -> dict[str, Any]:
    given = decoded(given, f"a call in {where}")
    function = given.get("function", given) if isinstance(given, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRecord(f'a tool call in {where} has no name. Write it as {{"name": ..., "arguments": ...}}.')
    arguments: Any = next((function[key] for key in ("arguments", "parameters", "input") if function.get(key)), {})
    call = {"name": function["name"], "arguments": decoded(arguments, f"the arguments of a call in {where}")}
    return ({"id": given["id"]} if given.get("id") else {}) | {"type": "function", "function": call}
