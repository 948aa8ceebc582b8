"""Reads the choices, the answer and the numbers of one record, and says what is wrong with them."""

import ast
import contextlib
import json
import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from tokenloom.arrays import Array
from tokenloom.errors import BadRecord, printable

NO_ANSWER = -100
_LETTER = re.compile(r"\(?([A-Za-z])[).]?")


@dataclass(frozen=True)
class Choices:
    """The choices of one record."""

    texts: list[str]
    scores: Any = None
    """Their scores, if the choices came as a map of choice to score."""
    letters: list[str] | None = None
    """Their letters, if the record gives any."""
    numeric: bool = False
    """Whether any choice was a number and not text."""


def is_missing(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float | np.floating) and math.isnan(value))


def read_label(value: Any) -> str | None:
    """A classification label as text, which is the same for the number 2 and for a CSV cell "2" or "2.0"."""
    if is_missing(value):
        return None
    label = _without_point_zero(text_of(value, "the label").strip())
    return None if label == str(NO_ANSWER) else label


def _without_point_zero(word: str) -> str:
    """pandas writes 2.0 for 2 in a column that has gaps."""
    return found[1] if (found := re.fullmatch(r"(-?[0-9]+)\.0", word)) else word


def parse_cell(value: Any, what: str) -> Any:
    """Parses a CSV cell that spells a list or a map. An array becomes a list, and any other value stays."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
        # pandas writes a list as Python spells it. numpy leaves out the commas, and Python would join those texts.
        if not re.search(r"""['"]\s+['"]""", value):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return ast.literal_eval(value.strip())
        raise BadRecord(f"{what} is the text {value[:40]!r}. Write it as a JSON list.")
    return value.tolist() if hasattr(value, "tolist") else value


def text_of(value: Any, what: str) -> str:
    if isinstance(value, str):
        return str(value)
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if isinstance(value, int | float | np.number) and math.isfinite(value):
        return str(int(value) if value == int(value) else value)
    raise BadRecord(f"{what} is {'missing' if is_missing(value) else 'a ' + type(value).__name__}, not text. Mend it.")


def read_choices(value: Any) -> Choices:
    """The choices from a list, a map of letter to text, a map of choice to score, or parallel lists."""
    value = parse_cell(value, "the list of choices") if not isinstance(value, list) else value
    scores = letters = None
    if isinstance(value, dict):
        if isinstance(value.get("text"), list):
            letters = [str(letter) for letter in value.get("label") or ()] or None
            value = value["text"]
        elif isinstance(value.get("choices"), list):
            scores = value.get("labels")
            value = value["choices"]
        elif value and all(isinstance(item, str) for item in value.values()):
            letters = list(map(str, value))
            value = list(value.values())
        else:
            scores = list(value.values())
            value = list(value)
    if not isinstance(value, list | tuple) or not value:
        raise BadRecord("the record has no choices. Give a list of them, or a map of choice to score.")
    if all(isinstance(item, dict) and "text" in item for item in value):
        letters = [str(item["label"]) for item in value] if all("label" in item for item in value) else None
        letters = letters if letters and len(set(letters)) == len(letters) else None
        value = [item["text"] for item in value]
    texts = [item if type(item) is str else text_of(item, f"choice {n}") for n, item in enumerate(value, 1)]
    if letters and len(letters) != len(texts):
        raise BadRecord(f"the record has {len(texts)} choices and {len(letters)} letters for them. Mend it.")
    return Choices(texts, scores, letters, not all(isinstance(item, str) for item in value))


def read_answer(value: Any, choices: Choices, way: str | None) -> int:
    """The index of the right choice. `way` is the source's `answer_as`."""
    # 1. Collect the choices that the value could mean as an index, a number, a letter and a text.
    # 2. Keep the readings that are in range, and that `way` allows.
    # 3. They must agree on one choice.
    if is_missing(value):
        return NO_ANSWER
    text = text_of(value, "the answer")
    count = len(choices.texts)
    word = _without_point_zero(text.strip())
    readings = dict[str, list[int]]()
    if word == str(NO_ANSWER) and way != "text" and word not in choices.texts:
        return NO_ANSWER
    if re.fullmatch(r"-?[0-9]{1,9}", word):
        readings["number" if way == "number" else "index"] = [int(word) - (way == "number")]
    own = choices.letters or []
    if word in own:
        readings = {"letter": [own.index(word)]} | (readings if way or not isinstance(value, str) else {})
    elif (letter := _LETTER.fullmatch(word)) and any(map(str.isalpha, own)):
        readings["letter"] = [at for at, name in enumerate(own) if name.lower() == letter[1].lower()]
    elif letter:
        readings["letter"] = [ord(letter[1].lower()) - ord("a")]
    if isinstance(value, bool | np.bool_):
        readings["text"] = [at for at, choice in enumerate(choices.texts) if choice.strip().lower() == word]
    elif isinstance(value, str) or choices.numeric or way == "text":
        same = [at for at, choice in enumerate(choices.texts) if choice == text]
        readings["text"] = same or [at for at, one in enumerate(choices.texts) if one.strip() in (word, text.strip())]
    fitting = {name: at for name, at in readings.items() if way in (None, name) and at and 0 <= at[0] < count}
    places = {place for at in fitting.values() for place in at}
    if len(places) == 1:
        return places.pop()
    shown = f'the answer "{printable(text[:60])}"'
    if not places:
        reading = f" as their {way}" if way else ""
        raise BadRecord(f"{shown} is not among the {count} choices{reading}. Mend it, or leave it empty.")
    if len(fitting) == 1:
        raise BadRecord(f"{shown} is the text of {len(places)} choices. Give its index, or make the choices differ.")
    ways = " and ".join(f"choice {at[0] + 1} as {name}" for name, at in fitting.items())
    raise BadRecord(f"{shown} is ambiguous: it is {ways}. Set answer_as to {' or '.join(fitting)}.")


def read_numbers(value: Any, what: str, choices: Choices | None) -> Array | None:
    """One number for each choice. Without `choices` their count is checked later, once all labels are known."""
    if is_missing(value):
        return None
    value = parse_cell(value, what)
    if value is None:
        return None
    if isinstance(value, dict):
        if choices is None:
            raise BadRecord(f"{what} is a map, and the record lists no choices. List them with the source key choices.")
        names = choices.letters if choices.letters and value.keys() <= set(choices.letters) else choices.texts
        if value.keys() - set(names) or (what != "soft" and len(value) < len(set(names))):
            raise BadRecord(f"the keys of {what} are not the choices. Give one number for each choice.")
        value = [value.get(name, 0) for name in names]
    try:
        with np.errstate(over="ignore"):
            numbers = np.array(value, np.float32)
    except (TypeError, ValueError, OverflowError):
        raise BadRecord(f"{what} is not a list of numbers. Give one for each choice.") from None
    if numbers.ndim != 1 or not len(numbers) or (choices is not None and len(numbers) != len(choices.texts)):
        expected = f"({len(choices.texts)},)" if choices else "(labels,)"
        raise BadRecord(f"{what} has the shape {numbers.shape}, and should have {expected}: one for each choice.")
    return numbers


def distribution(weights: Array) -> Array | None:
    """The soft labels scaled to add up to 1, or None if all are zero."""
    if not (np.isfinite(weights) & (weights >= 0)).all():
        raise BadRecord(f"the soft labels {weights.tolist()!s:.80} are negative, infinite or NaN. Mend them.")
    total = weights.sum(dtype=np.float64)
    return (weights / total).astype(np.float32) if total else None


def read_score(value: Any) -> float:
    """The score, or NaN where there is none."""
    try:
        score = math.nan if is_missing(value) else float(value)
    except (TypeError, ValueError, OverflowError):
        raise BadRecord(f"the score {value!r:.40} is not a number. Mend it, or leave it empty.") from None
    if abs(score) > float(np.finfo(np.float32).max):
        raise BadRecord(f"the score {score} is too large. Mend it, or leave it empty.")
    return score
