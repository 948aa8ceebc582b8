"""Joins a prompt or an answer that is spread over several fields. Parts that are not blank get blank lines between."""

import difflib
import re
from typing import Any

from tokenloom.kinds import field_names
from tokenloom.kinds.chat.turn_formats import text_of
from tokenloom.read import Field
from tokenloom.read.names import squashed

_ONE_WORD = re.compile(r"[!-~]*")
_PERSON = re.compile(r"[A-Z][a-z.]*( [A-Z][a-z.]*){1,2}")
_BEFORE_ANSWER = re.compile(r"(output|response|answer|assistant)\W{1,6}\Z", re.IGNORECASE)


def as_part(value: Any) -> str:
    """A field's value as the text of one part. Empty for null, NaN, an empty object or white space."""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        value = "\n\n".join(value)
    if value is None or (isinstance(value, float) and value != value) or (isinstance(value, dict) and not value):
        return ""
    text = text_of(value, "prompt")
    return text if text.strip() else ""


def find_prompt_parts(
    record: dict[str, Any], keys: list[str], main: str, answer: Any
) -> tuple[list[str], dict[str, str]]:
    """Picks the parts of a prompt among `keys`, the record's fields that have a usual name for one.

    Returns the fields that count as parts, and the text of each that goes into the prompt. `main` is the field that was
    found for the role `prompt`.
    """
    # 1. Leave out fields that only identify something, such as `user: ann`.
    keys = [key for key in keys if not _is_identifier(key, record[key], main)]
    # 2. Leave out a field that is the whole sample written out, answer included.
    texts = {key: text for key in keys if (text := as_part(record[key]))}
    for key in list(texts):
        if is_whole_sample(texts[key], answer) and any(
            _contains(texts[key], texts[other]) for other in texts.keys() - {key}
        ):
            keys.remove(key)
            del texts[key]
    # 3. Do not repeat a text that another part contains.
    for key in list(texts):
        # Alpaca's input follows its instruction even where that quotes it.
        follows = squashed(main) == "instruction" and squashed(key) in ("instruction", "input", "context")
        if not follows and any(other != key and _contains(texts[other], texts[key]) for other in texts):
            del texts[key]
    return keys, texts


def is_whole_sample(text: str, answer: Any) -> bool:
    """Whether the text ends with a label such as "Response:" and then the answer."""
    if not isinstance(answer, str) or not answer.strip() or not text.rstrip().endswith(answer.strip()):
        return False
    return bool(_BEFORE_ANSWER.search(text.rstrip().removesuffix(answer.strip())[-40:]))


def _contains(text: str, part: str) -> bool:
    """Whether `text` contains `part`. A short part must equal it, since "a" or "12" may be there by chance."""
    return text.strip() == part.strip() or (len(part.strip()) >= 8 and part.strip() in text)


def _is_identifier(key: str, value: Any, main: str) -> bool:
    """Whether the field holds a name or an id and no prompt, as `user: ann` and `document: a.pdf` do."""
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


class JoinedFields(Field):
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
    """The reader for one entry of `fields`. A list of names arrives here joined by commas."""
    is_list = role in ("prompt", "completion", "context") and "," in spec and "{" not in spec
    return JoinedFields(spec, role) if is_list else Field(spec, role)
