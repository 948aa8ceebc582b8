"""Builds a Conversation from a record's fields, whatever their shape: OpenAI, ShareGPT, Alpaca, pairs and so on."""

import os
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from tokenloom.errors import BadRecord, printable
from tokenloom.kinds import field_names
from tokenloom.kinds.chat import advice, turn_formats
from tokenloom.kinds.chat.json_values import decoded
from tokenloom.kinds.chat.messages import Conversation, MessageNormalizer, split_reasoning
from tokenloom.kinds.chat.prompt_parts import as_part
from tokenloom.kinds.chat.roles import RoleFinder, RoleValues
from tokenloom.kinds.chat.tools import lists_tools, read_tools
from tokenloom.kinds.unused_fields import means_not_to_train, words_of
from tokenloom.read.messages import CONTENT_KEYS, is_conversation, role_of
from tokenloom.read.names import squashed
from tokenloom.read.wrapped import wrapping

_PLACEHOLDER = re.compile("<(?:image|video|audio)>")
_SPELLED_ANSWERS = re.compile(r"""\{(["'])text\1: (\[|array\()""")
_GRADES = frozenset({"score", "rating", "grade", "verdict", "judge", "judgement", "judgment"})


class ConversationBuilder(RoleFinder):
    """Finds the roles of a record's fields, and assembles their values into a Conversation."""

    def __init__(
        self,
        fields: Mapping[str, str | None],
        normalizer: MessageNormalizer,
        system: str | None,
        plain: bool,
        all_loss: bool,
    ) -> None:
        """`system` is the source's default system prompt. `plain` is `template: none`, `all_loss` `loss: all`."""
        super().__init__(fields)
        self._normalizer = normalizer
        self._system = system
        self._plain = plain
        self._all_loss = all_loss
        self._fields_given = bool(fields)

    def conversation(self, found: RoleValues, answer: str, counts: Counter[str]) -> Conversation:
        """The record's conversation. `answer` is the role that ends it: completion, chosen or rejected."""
        values = found.values
        if not found.is_chat:
            remedy = advice.advise(found.record, as_text=False, as_chat=True)
            raise BadRecord(f"no conversation found (fields: {advice.listed(found.record)}). {remedy}")
        result = Conversation(tools=read_tools(values.get("tools")))
        for messages, trained in self._stored_messages(found, answer):
            for message in messages:
                self._normalizer.add(result, message, counts, trained)
        if result.mask_like_keys and not self._fields_given:
            raise BadRecord(self._mask_message(found, *result.mask_like_keys[0]))
        if len(values) == 1 and not (found.extras or self._system):  # the messages are all that there is
            return result
        for name, media in found.extras.items():
            if name in field_names.MEDIA and media not in ("", [], None):
                self._normalizer.drop_or_refuse_media(
                    f'the field "{name}"', counts, len(media) if isinstance(media, list) else 1
                )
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
        values = found.values
        messages = result.messages
        context = as_part(values.get("context"))
        if context and context.strip() not in turn_formats.all_text(messages):
            for message in [message for message in messages if message["role"] == "user"][:1]:
                message["content"] = f"{context}\n\n{message['content']}"
        reasoning = values.get("reasoning")
        if reasoning and not found.is_pair and role_of([*messages, None][-2]) == "assistant":
            reasoning = as_part(reasoning)
            self._refuse_judges_reasoning(found)
            if not split_reasoning(messages[-1])[0] and reasoning.strip() not in messages[-1]["content"]:
                self._normalizer.set_reasoning(messages[-1], reasoning, counts)
        system = values.get("system") or self._system
        if system and not any(message["role"] in ("system", "developer") for message in messages[:1]):
            text = (
                turn_formats.all_text(system)
                if isinstance(system, dict | list)
                else turn_formats.text_of(system, "system")
            )
            result.put_first({"role": "system", "content": text or turn_formats.text_of(system, "system")})
            result.own_system = bool(values.get("system"))
        if (
            result.tools
            and messages
            and messages[0]["role"] == "system"
            and lists_tools(messages[0]["content"], result.tools)
        ):
            result.tools = None

    def _refuse_judges_reasoning(self, found: RoleValues) -> None:
        """Refuses a `reasoning` or `rationale` field beside a grade, since it may be a judge's."""
        spec = found.specs["reasoning"]
        grades = [key for key in found.record if not _GRADES.isdisjoint(words_of(key))]
        if grades and squashed(spec) in ("reasoning", "rationale") and "reasoning" not in self._fields:
            raise BadRecord(
                f'beside "{printable(grades[0][:40])}", "{printable(spec)}" may be a judge\'s. If it is the thought '
                f"before the answer, set {self.suggest_fields(found)}. "
                f"If not, set {self.suggest_fields(found, reasoning=None)}."
            )

    def _mask_message(self, found: RoleValues, key: str, value: Any) -> str:
        """The error message for a key of a message that looks like a loss mask."""
        if isinstance(value, list | dict):
            remedy = 'Give the content as blocks of text, with "train": false on those that are not to be trained.'
        elif means_not_to_train(key):
            remedy = 'If true marks what is not to be trained, rename it to "masked".'
        else:
            remedy = f"If 0 or false marks what is not to be trained, set {self.suggest_fields(found, weight=key)}."
        cause = f'a message has "{printable(key[:40])}", which looks like a loss mask'
        return f"{cause}. {remedy} To ignore it, set {self.suggest_fields(found)}."

    def _stored_messages(self, found: RoleValues, answer: str) -> list[tuple[list[Any], bool]]:
        """The record's messages before normalization, in lists, each with whether its answers are trained."""
        values = found.values
        if "messages" in values:
            start = [(values["messages"], True)]
            if answer not in values:
                return start
        elif "prompt" in values:
            prompt = values["prompt"]
            if not is_conversation(prompt):
                content = (
                    prompt
                    if turn_formats.is_text_blocks(prompt)
                    else as_part(prompt) or turn_formats.text_of(prompt, "prompt")
                )
                prompt = [{"role": "user", "content": content}]
            # What the assistant says within a prompt is context. `loss: all` trains context too.
            start = [
                (turn_formats.messages_of(found.extras.get("history") or [], "history"), True),
                (prompt, self._all_loss),
            ]
        else:
            other = values.get("chosen" if answer == "rejected" else "rejected")
            return [(self._side_without_prompt(values[answer], other), True)]
        end = self._answer_messages(found, answer, start[-1][0])
        # An answer that is a whole conversation brings its own prompt.
        whole = len(end) > 1 and role_of(end[0]) in ("system", "user")
        return [(end, True)] if whole else [*start, (end, True)]

    def _answer_messages(self, found: RoleValues, role: str, before: list[Any]) -> list[Any]:
        """The messages in the field of an answer. Refuses a list or an object that could be read in two ways."""
        given = found.values[role]
        if type(given) is list and len(given) == 1 and role_of(given[0]) == "assistant":  # as a rule, in pairs
            return given
        asked = found.record.get(found.specs.get("prompt", ""))
        if not isinstance(given, str) and (cause := wrapping({"prompt": asked, role: given})):
            raise BadRecord(cause)  # a whole table, and no answer in JSON
        value = turn_formats.as_messages(given, objects=role != "completion")
        if is_conversation(value):
            # Asked for a dialogue in JSON, the assistant writes one. It does not replace the prompt.
            goes_on = role_of(value[0]) == "assistant" or found.has_message_list or role != "completion"
            prompt = "" if goes_on else turn_formats.all_text(before)
            if (
                goes_on
                or turn_formats.all_text(value[:-1]).strip().endswith(prompt.strip())
                or prompt.strip() == turn_formats.all_text(value[0]).strip()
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
            lines = f"To train the first, set {self.suggest_fields(found, **{role: f'{spec}.0'})}."
            if len(value) > 1 and role == "completion":
                pair = self.suggest_fields(found, chosen=f"{spec}.0", rejected=f"{spec}.1")
                lines = f"If they are ranked, the best first, set {pair}. {lines}"
            raise BadRecord(
                f'"{spec}" is a list of texts. {lines} To train the list as JSON, set {self.suggest_fields(found)}.'
            )
        if isinstance(value, dict) and role not in self._fields and (inner := _text_path(value)):
            raise BadRecord(
                f'"{spec}" is an object with a text in it. To train that text, set '
                f"{self.suggest_fields(found, **{role: f'{spec}.{inner}'})}. "
                f"To train the object as JSON, set {self.suggest_fields(found)}."
            )
        if isinstance(value, str) and _SPELLED_ANSWERS.match(value):
            raise BadRecord(
                f'"{spec}" spells an object with a list of answers in it. Save the records as JSONL or Parquet.'
            )
        if turn_formats.is_text_blocks(value):
            content = value
        else:
            content = "" if value is None else turn_formats.text_of(value, role)
        return [{"role": "assistant", "content": content}]

    def _side_without_prompt(self, answer: Any, other: Any) -> list[Any]:
        """The messages of one side of a pair that has no prompt field. `other` is the other side."""
        if not isinstance(answer := turn_formats.as_messages(answer, objects=True), str):
            return turn_formats.messages_of(answer, "chosen")
        if self._plain and isinstance(other, str):
            common = os.path.commonprefix([answer, other])  # noqa: RUF071 (texts, not paths)
            cut = max(map(common.rfind, " \n")) + 1  # whole words
            return [{"role": "user", "content": answer[:cut]}, {"role": "assistant", "content": answer[cut:]}]
        if (messages := turn_formats.parse_hh_dialogue(answer)) is None:
            raise BadRecord("the record has no prompt. Set fields: {prompt: NAME}, or template: none for plain text.")
        return messages


def _text_path(value: dict[str, Any]) -> str | None:
    """The path of the text in an object such as {"text": ["Paris"], "answer_start": [4]}."""
    for key in CONTENT_KEYS[:2] + CONTENT_KEYS[3:4]:
        if isinstance(inner := value.get(key), str | list) and inner:
            return key if isinstance(inner, str) else f"{key}.0"
    return None
