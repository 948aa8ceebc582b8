"""Makes a conversation of the fields that were found in a record, whatever shape they have."""

import os
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from tokenloom.errors import BadRecord, printable
from tokenloom.kinds import advice, field_names
from tokenloom.kinds.chat import turns
from tokenloom.kinds.chat.messages import Conversation, Tidier, split_reasoning
from tokenloom.kinds.chat.parts import as_part
from tokenloom.kinds.chat.roles import RoleFinder, RoleValues
from tokenloom.kinds.chat.tools import lists_tools, read_tools
from tokenloom.kinds.chat.values import decoded
from tokenloom.kinds.unused_fields import means_not_to_train, words_of
from tokenloom.read.messages import CONTENT_KEYS, is_conversation, role_of
from tokenloom.read.names import squashed
from tokenloom.read.wrapped import wrapping

_PLACEHOLDER = re.compile("<(?:image|video|audio)>")
_SPELLED_ANSWERS = re.compile(r"""\{(["'])text\1: (\[|array\()""")
_GRADES = frozenset({"score", "rating", "grade", "verdict", "judge", "judgement", "judgment"})


class Shapes(RoleFinder):
    def __init__(
        self, fields: Mapping[str, str | None], tidier: Tidier, system: str | None, plain: bool, all_loss: bool
    ) -> None:
        super().__init__(fields)
        self._tidier, self._system, self._plain, self._all_loss = tidier, system, plain, all_loss
        self._chosen_by_user = bool(fields)

    def conversation(self, found: RoleValues, answer: str, counts: Counter[str]) -> Conversation:
        """`answer` is the role that ends it: completion, chosen or rejected."""
        values = found.values
        if not found.is_chat:
            remedy = advice.advise(found.record, as_text=False, as_chat=True)
            raise BadRecord(f"no conversation found (fields: {advice.listed(found.record)}). {remedy}")
        result = Conversation(tools=read_tools(values.get("tools")))
        for messages, trained in self._stored(found, answer):
            for message in messages:
                self._tidier.add(result, message, counts, trained)
        if result.masks and not self._chosen_by_user:
            raise BadRecord(self._about_mask(found, *result.masks[0]))
        for name, media in found.extras.items():
            if name in field_names.MEDIA and media not in ("", [], None):
                self._tidier.media(f'the field "{name}"', counts, len(media) if isinstance(media, list) else 1)
                for message in result.messages:
                    message["content"] = _PLACEHOLDER.sub("", message["content"])
        self._add_fields(found, result, counts)
        arguments = decoded(found.extras.get("chattemplatekwargs") or {}, "chat_template_kwargs")
        if not isinstance(arguments, dict):
            raise BadRecord("chat_template_kwargs is not an object. Mend it.")
        result.arguments = arguments
        return result

    def _add_fields(self, found: RoleValues, result: Conversation, counts: Counter[str]) -> None:
        """Puts the record's context, reasoning and system prompt among its messages, unless they are there."""
        values, messages = found.values, result.messages
        if (context := as_part(values.get("context"))) and context.strip() not in turns.said_in(messages):
            for message in [message for message in messages if message["role"] == "user"][:1]:
                message["content"] = f"{context}\n\n{message['content']}"
        if (
            (reasoning := values.get("reasoning"))
            and not found.is_pair
            and role_of([*messages, None][-2]) == "assistant"
        ):
            reasoning = as_part(reasoning)
            self._ask_whose_reasoning(found)
            if not split_reasoning(messages[-1])[0] and reasoning.strip() not in messages[-1]["content"]:
                self._tidier.give_reasoning(messages[-1], reasoning, counts)
        system = values.get("system") or self._system
        if system and not any(message["role"] in ("system", "developer") for message in messages[:1]):
            text = turns.said_in(system) if isinstance(system, dict | list) else turns.text_of(system, "system")
            result.put_first({"role": "system", "content": text or turns.text_of(system, "system")})
            result.own_system = bool(values.get("system"))
        if (
            result.tools
            and messages
            and messages[0]["role"] == "system"
            and lists_tools(messages[0]["content"], result.tools)
        ):
            result.tools = None

    def _ask_whose_reasoning(self, found: RoleValues) -> None:
        spec = found.specs["reasoning"]
        grades = [key for key in found.record if not _GRADES.isdisjoint(words_of(key))]
        if grades and squashed(spec) in ("reasoning", "rationale") and "reasoning" not in self._fields:
            raise BadRecord(
                f'beside "{printable(grades[0][:40])}", "{printable(spec)}" may be a judge\'s. If it is the thought '
                f"before the answer, set {self.line(found)}. If not, set {self.line(found, reasoning=None)}."
            )

    def _about_mask(self, found: RoleValues, key: str, value: Any) -> str:
        if isinstance(value, list | dict):
            remedy = 'Give the content as blocks of text, with "train": false on those that are not to be trained.'
        elif means_not_to_train(key):
            remedy = 'If true marks what is not to be trained, rename it to "masked".'
        else:
            remedy = f"If 0 or false marks what is not to be trained, set {self.line(found, weight=key)}."
        cause = f'a message has "{printable(key[:40])}", which looks like a loss mask'
        return f"{cause}. {remedy} To ignore it, set {self.line(found)}."

    def _stored(self, found: RoleValues, answer: str) -> list[tuple[list[Any], bool]]:
        """Runs of stored messages, each with whether the answers in it are trained."""
        values = found.values
        if "messages" in values:
            start = [(values["messages"], True)]
            if answer not in values:
                return start
        elif "prompt" in values:
            prompt = values["prompt"]
            if not is_conversation(prompt):
                content = prompt if turns.is_content(prompt) else as_part(prompt) or turns.text_of(prompt, "prompt")
                prompt = [{"role": "user", "content": content}]
            # What the assistant says within a prompt is context. `loss: all` trains context too.
            start = [(turns.messages_of(found.extras.get("history") or [], "history"), True), (prompt, self._all_loss)]
        else:
            other = values.get("chosen" if answer == "rejected" else "rejected")
            return [(self._without_prompt(values[answer], other), True)]
        end = self._answer(found, answer, turns.said_in(start[-1][0]))
        # An answer that is a whole conversation brings its own prompt.
        whole = len(end) > 1 and role_of(end[0]) in ("system", "user")
        return [(end, True)] if whole else [*start, (end, True)]

    def _answer(self, found: RoleValues, role: str, prompt: str) -> list[Any]:
        given = found.values[role]
        asked = found.record.get(found.specs.get("prompt", ""))
        if not isinstance(given, str) and (cause := wrapping({"prompt": asked, role: given})):
            raise BadRecord(cause)  # a whole table, and no answer in JSON
        value = turns.as_list(given, objects=role != "completion")
        if is_conversation(value):
            # Asked for a dialogue in JSON, the assistant writes one. It does not replace the prompt.
            goes_on = role_of(value[0]) == "assistant" or found.is_finished or role != "completion"
            if (
                goes_on
                or turns.said_in(value[:-1]).strip().endswith(prompt.strip())
                or prompt.strip() == turns.said_in(value[0]).strip()
            ):
                return list(value)
            value = given
        spec = found.specs[role]
        if (
            isinstance(value, list)
            and value
            and all(isinstance(item, str) for item in value)
            and role not in self._fields
        ):
            lines = f"To train the first, set {self.line(found, **{role: f'{spec}.0'})}."
            if len(value) > 1 and role == "completion":
                pair = self.line(found, chosen=f"{spec}.0", rejected=f"{spec}.1")
                lines = f"If they are ranked, the best first, set {pair}. {lines}"
            raise BadRecord(f'"{spec}" is a list of texts. {lines} To train the list as JSON, set {self.line(found)}.')
        if isinstance(value, dict) and role not in self._fields and (inner := _text_inside(value)):
            raise BadRecord(
                f'"{spec}" is an object with a text in it. To train that text, set '
                f"{self.line(found, **{role: f'{spec}.{inner}'})}. To train the object as JSON, set {self.line(found)}."
            )
        if isinstance(value, str) and _SPELLED_ANSWERS.match(value):
            raise BadRecord(
                f'"{spec}" spells an object with a list of answers in it. Save the records as JSONL or Parquet.'
            )
        content = value if turns.is_content(value) else "" if value is None else turns.text_of(value, role)
        return [{"role": "assistant", "content": content}]

    def _without_prompt(self, answer: Any, other: Any) -> list[Any]:
        if not isinstance(answer := turns.as_list(answer, objects=True), str):
            return turns.messages_of(answer, "chosen")
        if self._plain and isinstance(other, str):
            common = os.path.commonprefix([answer, other])  # noqa: RUF071 (texts, not paths)
            cut = max(map(common.rfind, " \n")) + 1  # whole words
            return [{"role": "user", "content": answer[:cut]}, {"role": "assistant", "content": answer[cut:]}]
        if (messages := turns.dialogue_of(answer)) is None:
            raise BadRecord("the record has no prompt. Set fields: {prompt: NAME}, or template: none for plain text.")
        return messages


def _text_inside(value: dict[str, Any]) -> str | None:
    """The path of the text in an object such as {"text": ["Paris"], "answer_start": [4]}."""
    for key in CONTENT_KEYS[:2] + CONTENT_KEYS[3:4]:
        if isinstance(inner := value.get(key), str | list) and inner:
            return key if isinstance(inner, str) else f"{key}.0"
    return None
