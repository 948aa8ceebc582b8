"""Suggests a remedy for a record in which no text or conversation was found.

A `fields` line is offered only if it leaves out no content.
"""

import re
from collections.abc import Iterator
from typing import Any

from tokenloom.errors import printable
from tokenloom.kinds import field_names
from tokenloom.kinds.chat.turn_formats import as_messages, is_transcript
from tokenloom.kinds.unused_fields import fields_line, is_metadata_name, is_prose, pattern_of, texts_in, words_of
from tokenloom.read.messages import CONTENT_KEYS, is_conversation, role_of
from tokenloom.read.names import squashed

_CHOICE_FIELDS = frozenset({*field_names.CHOICES["choices"], "label", "labels", "gold", "answerkey"})
_GENERAL_ADVICE = "Name its content under fields: as text, as messages, or as prompt and completion."


def listed(record: Any) -> str:
    """The names of the record's first fields, for an error message."""
    return printable(", ".join(str(name)[:60] for name in list(record)[:20])) or "none"


def advise(record: Any, as_text: bool, as_chat: bool) -> str:
    """The remedy, as a sentence or two. `as_text` and `as_chat` say which kinds the source's other keys allow."""
    if role_of(record) and not any(key in record for key in CONTENT_KEYS):
        return "It is a message without content. Give it one."
    leaves = dict(_leaves(record, ""))
    # 1. Look for texts that no field can name, and for a conversation under an unusual name.
    as_kind = "" if as_chat else "kind: chat and "
    for path in (path for path, value in leaves.items() if value is None):
        return f'"{printable(path)}" holds texts that no field can name. Save a record for each sample, as JSONL.'
    for path, value in leaves.items():
        if not isinstance(value, str) or is_transcript(value):
            return f'"{printable(path)}" holds a conversation. Set {as_kind}{fields_line({"messages": path})}.'
    # 2. Guess from names and values which fields are content, and which of those ask or answer.
    if as_chat and (system := [path for path in leaves if squashed(path) in map(squashed, field_names.CHAT["system"])]):
        del leaves[system[0]]  # a conversation takes it by its name, and a text would not
        as_text = False
    asking = [path for path in leaves if not field_names.PROMPT_WORDS.isdisjoint(words_of(path))]
    answering = [
        path for path in leaves if not field_names.ANSWER_WORDS.isdisjoint(words_of(path)) and path not in asking
    ]
    prose = [path for path, text in leaves.items() if is_prose(text)]
    usual = [path for path in leaves if squashed(path) in map(squashed, field_names.TEXT)]
    content = [path for path in leaves if path in (*prose, *usual, *asking, *answering)]
    if not (prose or usual or answering):
        content = [path for path in leaves if words_of(leaves[path])]
    # 3. Suggest the reading that uses all of them.
    if as_text and content and (len(content) == 1 or not as_chat):
        return f"Set {fields_line({'text': pattern_of(content)})}."
    if any(squashed(name) in _CHOICE_FIELDS for name in record):
        return "For a question with choices or a label, set kind to choices, and name its parts under fields."
    if len(content) < 2 or (len(content) > 2 and not answering) or set(content) == set(asking):
        return _GENERAL_ADVICE
    if len(answering) > 1:
        return (
            f"It has several answers ({printable(', '.join(answering))}). Under fields, name a prompt with either a "
            "completion, or the chosen and the rejected one."
        )
    completion = answering[0] if answering else content[-1]
    prompt = [path.strip("{}") for path in content if path != completion]
    chat = fields_line({"prompt": prompt, "completion": completion})
    advice = f'To train "{printable(completion)}" as the answer to the rest, set {chat}.'
    if as_text and not (asking or answering):
        advice += f" To train all of it as one text, set {fields_line({'text': pattern_of(content)})}."
    return advice


def _leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """The paths of the texts and conversations in a value. Of several answers in a list, the first stands for all.

    None stands for texts that no path reaches.
    """
    if path.count(".") > 3:
        return
    if path and is_conversation(as_messages(value)):
        yield path, as_messages(value)
    elif isinstance(value, str) and re.match(r"""\{(["'])text\1: """, value):
        yield path, None
    elif isinstance(value, str) and value.strip():
        yield path, value
    elif isinstance(value, dict):
        for name, item in list(value.items())[:100]:
            # Beside a target, a source is what it translates.
            if not is_metadata_name(name) or (name == "source" and "target" in value):
                yield from _leaves(item, f"{path}.{name}" if path else str(name))
    elif isinstance(value, list) and value and ("answer" in path or (len(value) == 1 and isinstance(value[0], str))):
        yield from _leaves(value[0], f"{path}.0")
    elif isinstance(value, list) and value and all(isinstance(item, str) for item in value):
        yield f"{{{path}}}", "\n".join(value)
    elif isinstance(value, list) and any(map(is_prose, texts_in(value))):
        yield path, None
