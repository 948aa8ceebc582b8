"""Prompts and answers that are spread over several fields. Those that are not blank are joined by blank lines."""

import difflib
import re
from typing import Any

from tokenloom.kinds import field_names
from tokenloom.kinds.chat.turns import text_of
from tokenloom.read import Field
from tokenloom.read.names import squashed

_ONE_WORD = re.compile(r"[!-~]*")
_PERSON = re.compile(r"[A-Z][a-z.]*( [A-Z][a-z.]*){1,2}")
_BEFORE_ANSWER = re.compile(r"(output|response|answer|assistant)\W{1,6}\Z", re.IGNORECASE)


def as_part(value: Any) -> str:
    """Empty for a value that is blank."""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        value = "\n\n".join(value)
    if value is None or (isinstance(value, float) and value != value) or (isinstance(value, dict) and not value):
        return ""
    text = text_of(value, "prompt")
    return text if text.strip() else ""


def usual_parts(record: dict[str, Any], keys: list[str], main: str, answer: Any) -> tuple[list[str], dict[str, str]]:
    """Of the fields with usual names: those that are parts of the prompt, and the texts that no other one has."""
    keys = [key for key in keys if not _only_names_something(key, record[key], main)]
    texts = {key: text for key in keys if (text := as_part(record[key]))}
    for key in list(texts):
        if _is_whole_sample(texts[key], answer) and any(
            _holds(texts[key], texts[other]) for other in texts.keys() - {key}
        ):
            keys.remove(key)
            del texts[key]
    for key in list(texts):
        # Alpaca's input follows its instruction even where that quotes it.
        follows = squashed(main) == "instruction" and squashed(key) in ("instruction", "input", "context")
        if not follows and any(other != key and _holds(texts[other], texts[key]) for other in texts):
            del texts[key]
    return keys, texts


def _is_whole_sample(text: str, answer: Any) -> bool:
    """Some files also have a `prompt` that is all the other fields written out, down to the answer."""
    if not isinstance(answer, str) or not answer.strip() or not text.rstrip().endswith(answer.strip()):
        return False
    return bool(_BEFORE_ANSWER.search(text.rstrip().removesuffix(answer.strip())[-40:]))


def _holds(text: str, part: str) -> bool:
    """A short part may be in a text by chance, as "a" or "12" is."""
    return text.strip() == part.strip() or (len(part.strip()) >= 8 and part.strip() in text)


def _only_names_something(key: str, value: Any, main: str) -> bool:
    """As `user: ann` and `document: a.pdf` do."""
    name = squashed(key)
    if value is None or (name not in field_names.CONTEXT and name not in ("user", "human")):
        return False
    if (name, squashed(main)) == ("context", "instruction") and isinstance(value, str):
        return False
    if isinstance(value, list):
        return not all(isinstance(item, str) for item in value)
    if not isinstance(value, str) or (name not in field_names.CONTEXT and _PERSON.fullmatch(value)):
        return True
    return bool(value and _ONE_WORD.fullmatch(value))


class Parts(Field):
    """A field that `fields` gives as a list of names. A record may lack any of them."""

    def __init__(self, spec: str, role: str) -> None:
        super().__init__(spec, role)
        self._parts = [Field(name.strip(), role) for name in spec.split(",")]
        self.roots = self.roots.union(*(part.roots for part in self._parts))

    def present(self, record: Any) -> bool:
        return self.spec in record or any(part.present(record) for part in self._parts)

    def get(self, record: Any) -> Any:
        if self.spec in record:  # one field with a comma in its name
            return record[self.spec]
        others = [str(key) for key in record if key not in self.roots]
        values = [
            part.get(record)  # raises, where the name is only misspelt or the record has none of them
            for part in self._parts
            if part.present(record) or not self.present(record) or difflib.get_close_matches(part.spec, others, 1, 0.85)
        ]
        return "\n\n".join(filter(None, map(as_part, values)))


def field_for(spec: str, role: str) -> Field:
    is_list = role in ("prompt", "completion", "context") and "," in spec and "{" not in spec
    return Parts(spec, role) if is_list else Field(spec, role)
