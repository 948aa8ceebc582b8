"""Finds the fields of records that no sample uses, and tells metadata from prose and loss masks.

Metadata may be left out silently. The kinds ask the user about the other two.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from tokenloom.errors import printable
from tokenloom.read.names import squashed

FIRST_VALUES = 100
"""A field is judged by this many of its values that are not empty."""
_METADATA = frozenset(
    """id ids uid uuid guid idx index key hash sha md5 url urls uri link links href path file filename date time
    timestamp at title headline heading name names author authors source sources origin license licence copyright
    category categories subcategory subject topic topics tag tags keywords type kind domain language lang level
    difficulty model models generator dataset split subset version meta metadata info stats""".split()  # noqa: SIM905
)
_MASK = re.compile(r"mask|weight|loss")
# These look like a mask only in a name that says no more, as `train_detail` does and `in_gsm8k_train` does not.
_VERDICT = re.compile(
    r"(un|in|non?)?(train|learn|supervis|ignor|skip|exclu|reject|correct|desirab|good|bad|chosen|accept|approv|"
    r"verifi|valid|passed)\w*"
)
_FILLERS = frozenset(
    """is to for on in use used should do not no dont include this sample example record message turn answer response
    detail details span spans offsets tokens flag""".split()  # noqa: SIM905
)
# Whatever these hold belongs to the question, however short it is.
_QUESTION_PARTS = frozenset(
    {"table", "schema", "sentence", "premise", "hypothesis", "background", "choices", "options"}
)
_SECOND_TEXTS = ("textpair", "textb", "text2")
# These name metadata, unless they hold whole sentences.
_METADATA_OR_PROSE = frozenset({"source", "info"})
_NOT_TO_TRAIN = re.compile(
    r"ignor|skip|exclu|reject|incorrect|invalid|undesirab|bad|(^|_)(no|not|dont)_|untrain|masked"
)
_FLAGS = dict.fromkeys(("true", "yes", "1", "1.0"), True) | dict.fromkeys(("false", "no", "0", "0.0"), False)
_WORD = re.compile(r"[^\W\d_]+")
_UNSPACED_SCRIPT = re.compile("[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]")
_URL = re.compile(r"\w+://\S+")


def words_of(name: object) -> list[str]:
    """The words of a field's name, in lower case: `sourceURL_2` gives `source` and `url`."""
    return _WORD.findall(re.sub("(?<=[a-z])(?=[A-Z])", " ", str(name)).lower())


def is_metadata_name(name: object) -> bool:
    """Whether the name's last word marks metadata, as in `source_url`, `createdAt` and `title`."""
    return any(word in _METADATA for word in words_of(name)[-1:])


def texts_in(value: Any, depth: int = 4) -> Iterator[str]:
    """The strings in a value, but for those that it keeps under names of metadata."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple) and depth:
        items = [v for name, v in value.items() if not is_metadata_name(name)] if isinstance(value, dict) else value
        for item in items[:FIRST_VALUES]:
            yield from texts_in(item, depth - 1)


def is_prose(text: str, varied: bool = False) -> bool:
    """Whether a text is more than an id, a date, a URL or a short category.

    `varied` says that the field's values do not recur, so that fewer words are enough.
    """
    text = _URL.sub("", text[:400]).strip()
    if len(_UNSPACED_SCRIPT.findall(text)) >= (6 if varied or text.endswith(("。", "？", "！")) else 12):
        return True
    words = sum(bool(_WORD.search(word)) for word in text.split())
    if text.endswith((".", "?", "!", '."')) or "\n" in text:
        return words >= 3 or (varied and words >= 1 and " " in text)
    return words >= (4 if varied else 7)


def _is_sentence(value: Any) -> bool:
    return isinstance(value, str) and value.rstrip().endswith((".", "?", "!", "。")) and is_prose(value)


def has_second_text(record: Mapping[str, Any]) -> bool:
    """Whether the record has the second text of a sentence pair, such as `text_pair`."""
    return any(squashed(name) in _SECOND_TEXTS for name in record)


def flag_of(value: Any) -> bool | None:
    """The value as a boolean, if it is true or false, 1 or 0, or a string such as "yes". Else None."""
    if isinstance(value, str):
        return _FLAGS.get(value.strip().lower())
    return bool(value) if isinstance(value, int | float) and value in (0, 1) else None


def means_not_to_train(name: object) -> bool:
    """Whether true under this name, rather than false, would mark what is not to be trained."""
    return bool(_NOT_TO_TRAIN.search("_".join(words_of(name))))


def looks_like_mask(name: object, value: Any) -> bool:
    """Whether a key looks like a mask, and this value of it would keep something from being trained."""
    words = "_".join(words_of(name))
    telling = [word for word in words_of(name) if word not in _FILLERS]
    is_verdict = bool(telling) and all(map(_VERDICT.fullmatch, telling))
    if not (is_verdict or _MASK.search(words)) or is_metadata_name(name):
        return False
    if isinstance(value, list | dict):
        items = value.values() if isinstance(value, dict) else value
        return (
            any(isinstance(item, dict | list) or flag_of(item) is not None for item in items) and "correct" not in words
        )
    flag = flag_of(value)
    return flag is not None and (words == "mask" or flag == means_not_to_train(name))


@dataclass
class UnusedField:
    """A field that samples do not use, with its first values, each as (number of the record, value)."""

    name: str
    values: list[tuple[int, Any]] = field(default_factory=list)
    missing: list[tuple[int, Any]] = field(default_factory=list)
    """The values with text that the sample lacks. Records whose Usage has no text add none."""

    def first_prose(self, always: bool = False) -> int | None:
        """The first record in which the field is prose, if a third of its values are. Else None.

        With `always`, any text counts as prose. A field with a name of metadata is never prose, but for `source` and
        `info` where most values are whole sentences.
        """
        words = words_of(self.name)
        if len(words) > 1 and words[-1] == "info":
            words.pop()
        elif is_metadata_name(self.name):
            sentences = [n for n, value in self.missing if words[-1] in _METADATA_OR_PROSE and _is_sentence(value)]
            return sentences[0] if 2 * len(sentences) > len(self.values) else None
        always |= squashed(self.name) in (*_SECOND_TEXTS, "text") or not _QUESTION_PARTS.isdisjoint(words[-1:])
        varied = len(self.values) >= 5 and len({repr(value) for _, value in self.values}) > 0.8 * len(self.values)
        prose = [n for n, value in self.missing if always or any(is_prose(text, varied) for text in texts_in(value))]
        return prose[0] if 3 * len(prose) >= len(self.values) and prose else None


Usage = tuple[Iterable[Any], str | None]
"""The fields of a record that its sample uses, and the sample's text. With None for the text, no field is prose."""


def find_unused_fields(
    records: list[Any], usage: Callable[[Any], Usage | None], taken: frozenset[str]
) -> list[UnusedField]:
    """The fields of these records that their samples do not use.

    `usage` gives None for a record that gives no sample. `taken` are squashed names that the recipe uses.
    """
    seen: dict[Any, int] = {}
    leftovers: dict[Any, UnusedField] = {}
    for number, record in enumerate(records):
        fresh = [name for name, value in record.items() if seen.get(name, 0) < FIRST_VALUES and not _is_empty(value)]
        if not fresh or (found := usage(record)) is None:
            continue
        used = set(found[0])
        sample = found[1] and _without_spaces(found[1])
        for name in fresh:
            seen[name] = seen.get(name, 0) + 1
            if name not in used and squashed(name) not in taken:
                leftover = leftovers.setdefault(name, UnusedField(str(name)))
                leftover.values.append((number, record[name]))
                if sample is not None and not _sample_contains(sample, record[name]):
                    leftover.missing.append((number, record[name]))
    return list(leftovers.values())


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str | list | dict) and not value)


def _without_spaces(text: str) -> str:
    return "".join(text.split())


def _sample_contains(sample: str, value: Any) -> bool:
    """Whether all text of the value is in `sample`, which has had its white space removed."""
    texts = list(texts_in(value)) or (list(map(str, value)) if isinstance(value, list) else [])
    return all(_without_spaces(text) in sample for text in texts)


def pattern_of(names: Iterable[str]) -> str:
    """The `fields` entry for these names: the one name, or a pattern with blank lines between several.

    Any of them may be a pattern already.
    """
    names = list(names)
    return names[0] if len(names) == 1 else "\n\n".join(n if n.startswith("{") else f"{{{n}}}" for n in names)


def fields_line(roles: Mapping[str, str | list[str] | None]) -> str:
    """The `fields: {...}` line that gives each role its entry, ready to be pasted into a recipe."""

    def written(spec: str | list[str] | None) -> str:
        if isinstance(spec, list):
            return written(spec[0]) if len(spec) == 1 else f"[{', '.join(map(written, spec))}]"
        plain = spec and re.fullmatch(r"[A-Za-z_][\w.]*", spec) and spec.lower() not in (*_FLAGS, "null", "on", "off")
        return str(spec) if plain else json.dumps(spec, ensure_ascii=False)

    return printable("fields: {" + ", ".join(f"{role}: {written(spec)}" for role, spec in roles.items()) + "}")


def quoted(fields: Iterable[str]) -> str:
    """Field names for a message: "a" and "b"."""
    return " and ".join(f'"{printable(name[:60])}"' for name in fields)
