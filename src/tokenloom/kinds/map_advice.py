"""Writes a short `map` that would read a shape of record which is refused.

The code is made of the record's own field names, each as a Python literal, so no name can add code of its own.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from tokenloom.errors import BadFile, printable, without_secrets
from tokenloom.kinds import field_names
from tokenloom.kinds.unused_fields import is_metadata_name, is_prose, words_of
from tokenloom.read.messages import is_conversation
from tokenloom.read.names import squashed

_MOST_TEXTS = 8
_LONGEST_NAME = 200
_DEEPEST = 5


@dataclass(frozen=True)
class Reshape:
    """The record that a map should return."""

    entries: dict[str, str]
    """For each field, a Python expression over `record`."""
    keeps_others: bool = False

    def advice(self, carried: Iterable[str], has_map: bool) -> str:
        """To follow a message. `carried` are further fields that the source needs, such as those of `keep`."""
        entries = self.entries
        if not self.keeps_others:
            entries = {name: f"record.get({literal(name)})" for name in carried} | entries
        lines = [f"        {literal(name)}: {expression}," for name, expression in entries.items()]
        if self.keeps_others:
            lines.insert(0, "        **record,")
        use = "by adding reshape.py:reshape to a list under map" if has_map else "with map: reshape.py:reshape"
        start = f"\nOr reshape the records {use}, where reshape.py has:\n"
        return "\n".join([start, "def reshape(record):", "    return {", *lines, "    }"])


class Misshapen(BadFile):
    """A refusal of a whole file, which a map could answer."""

    def __init__(self, message: str, record: int, reshape: Reshape | None) -> None:
        super().__init__(message, record)
        self.reshape = reshape


@runtime_checkable
class Advises(Protocol):
    """An encoder that can suggest a map."""

    def reshape(self, record: dict[str, Any]) -> Reshape | None:
        """For a bad record. None unless its shape is the fault."""


@dataclass(frozen=True)
class _Text:
    """A text somewhere in a record."""

    expression: str
    words: frozenset[str]
    """Those of the names that lead to it."""
    name: str
    value: str


def literal(name: str) -> str:
    """Python for this text. It is safe to print, and nothing in it looks like a URL's password."""
    written = repr(name)
    if written.startswith("'") and '"' not in name:
        written = f'"{written[1:-1]}"'
    if without_secrets(f" {written} ") != f" {written} " or "@" in written:
        written = written.replace("@", r"\x40").replace("?", r"\x3f")
    return printable(written)


def joined_fields(record: dict[str, Any], names: Iterable[str]) -> str | None:
    """An expression for these top-level fields as one text, of which some may be missing. None if it cannot be had."""
    parts = []
    for name in dict.fromkeys(names):
        if not isinstance(name, str) or len(name) > _LONGEST_NAME or (name not in record and not name.isidentifier()):
            return None
        value = record.get(name)
        part = f"record.get({literal(name)})"
        if isinstance(value, list) and all(isinstance(item, str) for item in value):
            part = f'"\\n".join({part} or [])'
        elif not isinstance(value, str | None):
            part = f'str({part} or "")'
        parts.append(part)
    return parts[0] if len(parts) == 1 else f'"\\n\\n".join(filter(None, [{", ".join(parts)}]))'


def all_content(record: dict[str, Any], as_text: bool, as_chat: bool, field: str = "text") -> Reshape | None:
    """Reads all of a record's content: as a conversation, as a prompt with its answer, or as one text in `field`."""
    if as_chat and (found := next(_conversations(record, "record", 0), None)):
        return Reshape({"messages": found})
    texts = list(_texts(record, "record", (), 0))
    asking = [text for text in texts if text.words & field_names.PROMPT_WORDS]
    answering = [text for text in texts if text.words & field_names.ANSWER_WORDS and text not in asking]
    usual = [text for text in texts if squashed(text.name) in map(squashed, field_names.TEXT)]
    content = [text for text in texts if text in (*asking, *answering, *usual) or is_prose(text.value)]
    content = content or [text for text in texts if words_of(text.value)]
    if not 0 < len(content) <= _MOST_TEXTS:
        return None
    if as_chat and len(content) > 1 and (len(answering) == 1 or not (as_text or answering)):
        answer = answering[0] if answering else content[-1]
        prompt = _joined([text for text in content if text != answer])
        return Reshape({"prompt": prompt, "completion": answer.expression})
    return Reshape({field: _joined(content)}) if as_text else None


def alternating_turns(name: str) -> Reshape:
    """Reads a list of texts as a conversation that the user opens."""
    message = '{"role": ("user", "assistant")[n % 2], "content": text}'
    return Reshape({"messages": f"[{message} for n, text in enumerate(record[{literal(name)}])]"})


def _joined(texts: list[_Text]) -> str:
    return ' + "\\n\\n" + '.join(text.expression for text in texts)


def _members(value: dict[Any, Any], expression: str) -> Iterator[tuple[str, Any, str]]:
    for name, item in list(value.items())[:100]:
        if isinstance(name, str) and len(name) <= _LONGEST_NAME:
            yield name, item, f"{expression}[{literal(name)}]"


def _conversations(value: Any, expression: str, depth: int) -> Iterator[str]:
    if depth and is_conversation(value):
        yield expression
    elif isinstance(value, dict) and depth < _DEEPEST:
        for _, item, inner in _members(value, expression):
            yield from _conversations(item, inner, depth + 1)


def _texts(value: Any, expression: str, names: tuple[str, ...], depth: int) -> Iterator[_Text]:
    """The texts in a value. All the items of a list make one, which is shaped like the first."""
    words = frozenset(word for name in names for word in words_of(name))
    if isinstance(value, str) and value.strip():
        yield _Text(expression, words, names[-1], value)
    elif isinstance(value, dict) and depth < _DEEPEST:
        for name, item, inner in _members(value, expression):
            # Beside a target, a source is what it translates.
            if not is_metadata_name(name) or (name == "source" and "target" in value):
                yield from _texts(item, inner, (*names, name), depth + 1)
    elif isinstance(value, list) and value and depth < _DEEPEST:
        if "answers" in words and isinstance(value[0], str):  # the first stands for all
            yield _Text(f"{expression}[0]", words, names[-1], value[0])
        elif isinstance(value[0], str):
            yield _Text(f'"\\n".join({expression})', words, names[-1], "\n".join(map(str, value[:100])))
        elif inside := list(_texts(value[0], item := f"item{depth}", names, depth + 1)):
            inside = [text for text in inside if is_prose(text.value)] or inside
            whole = f'"\\n\\n".join({_joined(inside)} for {item} in {expression})'
            yield _Text(whole, words, names[-1], "\n".join(text.value for text in inside))
