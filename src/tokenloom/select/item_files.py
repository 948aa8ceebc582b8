"""Reads the items of test files: finds the question in each record, and keeps its file and line."""

import contextlib
import itertools
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenloom import read
from tokenloom.errors import BadRecord, TokenloomError, nearest, printable
from tokenloom.kinds.field_names import CHAT, CONTENT, TEXT
from tokenloom.read.messages import CONTENT_KEYS, role_of
from tokenloom.read.names import squashed
from tokenloom.recipe.decontaminate_keys import AgainstKeys

QUESTION_FIELDS = tuple(
    map(
        squashed,
        (
            *("question", "problem", "question_text", "question_stem", "problem_statement"),
            *CHAT["messages"],
            *("prompt", "instruction", "query", "turns", "user", "human", "input", "inputs"),
            *("ctx", "goal", "sentence", "premise", "chosen"),
            *TEXT,
        ),
    )
)
"""Where a record has its question. The first of them that holds text is taken."""
LATER_TURN_BYTES = 40
"""A user's later turn with fewer, such as "Can you tell me more?", is no item."""


@dataclass(frozen=True)
class ItemFile:
    """The items of one test file, in its order. A text is empty where a record has none."""

    name: str
    texts: list[str]
    lines: list[int]
    threshold: float


def read_item_files(keys: AgainstKeys, base: Path) -> list[ItemFile]:
    """All files that the keys name. Their paths start at `base`."""
    fields = [read.Field(spec, "fields") for spec in keys.fields or ()]
    options = read.ReadOptions(
        format=keys.format,
        document=keys.document,
        encoding=keys.encoding,
        delimiter=keys.delimiter,
        columns=keys.columns,
        records_key=keys.records_key,
        named=frozenset(squashed(root) for field in fields for root in field.roots),
        usual=CONTENT | frozenset(QUESTION_FIELDS),
        quiz=True,
    )
    # Naming a split keeps a folder's files together, whatever they are called.
    files = read.find_files({"test": list(keys.against)}, base, options)["test"]
    return [_read_items(file, options, fields, keys.threshold) for file in files]


def _read_items(
    file: read.InputFile, options: read.ReadOptions, fields: list[read.Field], threshold: float
) -> ItemFile:
    """Each of the `fields` gives an item of its own. Without any, a record gives its question."""
    texts: list[str] = []
    lines: list[int] = []
    names: dict[str, None] = {}
    unfilled = {field.spec for field in fields}
    for line, record in _records(file, options):
        if isinstance(record, Mapping) and len(names) < 40:
            names |= dict.fromkeys(str(name)[:60] for name in record)
        try:
            own = [_field_items(field, record) for field in fields] or [_questions(record)]
        except BadRecord as error:
            raise TokenloomError(f"{file.name}:{line}: {error}") from None
        unfilled -= {field.spec for field, items in zip(fields, own, strict=False) if any(items)}
        texts += itertools.chain.from_iterable(own)
        lines += [line] * (len(texts) - len(lines))
    found = printable(", ".join(names)) or "none"
    if not texts:
        raise TokenloomError(f"{file.name} has no records. Name a file of test items.")
    for spec in sorted(unfilled):
        hint = printable(nearest(spec, names)) if names and spec not in names else "Change fields."
        raise TokenloomError(f'{file.name}: no record has text in a "{spec}" field (found: {found}). {hint}')
    if not any(texts):
        raise TokenloomError(
            f"{file.name}: no record has text in a field such as question, problem, prompt or messages "
            f"(found: {found}). Name the one that has the items with fields: NAME."
        )
    return ItemFile(file.name, texts, lines, threshold)


def _records(file: read.InputFile, options: read.ReadOptions) -> Iterator[tuple[int, Any]]:
    """Each record with its line. A bad one is an error, since its item would stay in training unseen."""
    try:
        for chunk in read.chunks(file, options, read.portions(file, options, 1 << 62)[0]):
            parsed = chunk.parse()
            for line, problem in parsed.problems:
                raise TokenloomError(f"{file.name}:{line}: {problem}")
            yield from zip(map(int, parsed.lines), parsed.values, strict=True)
    finally:
        file.release()


def _field_items(field: read.Field, record: Any) -> list[str]:
    return _items(field.get(record)) if isinstance(record, Mapping) and field.present(record) else [""]


def _questions(record: Any) -> list[str]:
    if not isinstance(record, Mapping):
        return _items(record)
    values = {squashed(name): value for name, value in record.items()}
    for name in QUESTION_FIELDS:
        value = values.get(name)
        if name == "turns" and isinstance(value, list) and all(isinstance(turn, str) for turn in value):
            value = [{"role": "user", "content": turn} for turn in value]
        if name == "instruction":  # often the same for many records, which differ in their input
            value = value and [value, values.get("input")]
        if any(items := _items(value)):
            return items
    return [""]


def _items(value: Any) -> list[str]:
    """One item, unless the value is a conversation. There the question may follow worked examples."""
    if isinstance(value, str) and value.startswith("[{"):  # a conversation in a cell of a table
        with contextlib.suppress(ValueError, RecursionError):
            value = turns if any(map(role_of, turns := json.loads(value))) else value
    if not isinstance(value, list | tuple) or not any(map(role_of, value)):
        return [_text(value)]
    first, *later = [_text(turn) for turn in value if role_of(turn) == "user"] or [""]
    return [first, *(text for text in later if len(text.encode()) >= LATER_TURN_BYTES)]


def _text(value: Any) -> str:
    if isinstance(value, read.LongText):
        raise BadRecord("it is too long for a test item. Set document to line or paragraph.")
    if isinstance(value, bytes):
        return _text(read.Field("text", "fields").text({"text": value}))
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, Mapping):
        values = {squashed(name): inner for name, inner in value.items()}
        return next(filter(None, (_text(values.get(name)) for name in (*CONTENT_KEYS, "stem", "question"))), "")
    if isinstance(value, list | tuple):
        return "\n".join(filter(None, map(_text, value)))
    return ""
