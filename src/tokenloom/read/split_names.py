"""Which split the name of a file, or of a folder above it, puts the file in.

A word such as `test` marks a split if it is the whole name, numbers aside, or if it has a twin: another name in
the same folder with `train` in its place.
"""

import json
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from tokenloom.errors import TokenloomError
from tokenloom.read.inputs import named_type
from tokenloom.splits import SPLIT_NAMES, SPLIT_WORDS, train_first, words_of

_FILLERS = frozenset({"of", "set", "data", "dataset", "split", "part", "shard", "chunk"})
_PLURALS = {"tests": "test", "evals": "validation"}  # these mark only beside a twin
_MARKS = SPLIT_WORDS | _PLURALS
_TITLE = re.compile(r"[A-Z][a-z]*([ _][A-Za-z][a-z]*)*")
_ANY_WORD = re.compile("train|test|val|dev|h[eo]ld", re.IGNORECASE)
_ENDINGS = re.compile(rf"(\.(?!(?:{'|'.join(SPLIT_WORDS)})\d*\b)[a-z][a-z0-9]{{0,9}}){{1,2}}\Z", re.IGNORECASE)
_HASH = re.compile(r"(?<=\d-)[0-9a-f]{16}\b")  # the Hub ends a shard's name with one
_TOKEN_ENDINGS = (".bin", ".idx", ".ds", ".npy")
_MOST_LISTED = 8


@dataclass(frozen=True)
class Mark:
    """The split that a file's path suggests."""

    split: str
    certain: bool = True
    """False where the word is only part of a longer name, and no twin confirms its meaning."""


def in_folder(paths: Sequence[str], names: Sequence[str], of_records: bool) -> list[str]:
    """The split of each file of a folder. `paths` lie inside it, and `names` are for messages."""
    marks = find_marks(paths, of_records)
    splits = [mark.split if mark else "train" for mark in marks]
    if not all(marks) and len(set(splits)) > 1:
        for name, mark in zip(names, marks, strict=True):
            if mark and not mark.certain and mark.split != "train":
                raise TokenloomError(
                    f"{name}: the name may or may not mean that the file is held out. {_remedies(names, splits)}"
                )
    return splits


def refuse_mixed(names: Sequence[str], of_records: bool) -> None:
    """Raises if files that would all be trained on, from globs and lists, include held-out ones."""
    shared = len(os.path.commonprefix(list(names)).rpartition("/")[0])  # noqa: RUF071 (URLs too)
    marks = find_marks([name[shared:].lstrip("/") for name in names], of_records)
    has_train = any(mark and mark.split == "train" for mark in marks)
    splits = [
        # Among articles, a folder named test or dev is only a topic.
        mark.split if mark and (has_train or (mark.certain and _holds_records(name, of_records))) else "train"
        for name, mark in zip(names, marks, strict=True)
    ]
    if "train" in splits and len(set(splits)) > 1:
        name, split = next(pair for pair in zip(names, splits, strict=True) if pair[1] != "train")
        raise TokenloomError(
            f"{name}: the name marks a {split} file, and it would be trained on. {_remedies(names, splits)}"
        )


def _remedies(names: Sequence[str], splits: Sequence[str]) -> str:
    by_split = {split: [n for n, s in zip(names, splits, strict=True) if s == split] for split in train_first(splits)}
    apart = ", ".join(f"{split}: {_listed(own, names)}" for split, own in by_split.items())
    return f"To hold it out, set files: {{{apart}}}. To train on all, set files: {{train: {_listed(names, names)}}}."


def _listed(own: Sequence[str], everything: Sequence[str]) -> str:
    """YAML that gives these files. For many of them it is a glob, if one matches no other."""
    if len(own) > _MOST_LISTED:
        start = os.path.commonprefix(list(own))  # noqa: RUF071 (a prefix of names is wanted)
        end = os.path.commonprefix([name[len(start) :][::-1] for name in own])[::-1]  # noqa: RUF071
        matched = sum(name.startswith(start) and name.endswith(end) for name in everything)
        if matched == len(own) and not any("/" in name[len(start) : len(name) - len(end)] for name in own):
            return json.dumps(f"{start}*{end}", ensure_ascii=False)
        return (
            json.dumps(list(own[:2]), ensure_ascii=False).removesuffix("]") + f", ...and the {len(own) - 2:,} others]"
        )
    return json.dumps(own[0] if len(own) == 1 else list(own), ensure_ascii=False)


def find_marks(paths: Sequence[str], of_records: bool) -> list[Mark | None]:
    """The mark of each path, which is written with slashes. The outermost decides, as in train/test_cases.txt."""
    # 1. Divide each part of each path into split words and other words.
    # 2. Note the names in each folder that say train, since they are the twins of the others.
    # 3. Walk each path from the outside in. A twin or a whole name is a certain mark, and ends the walk.
    marked = [(number, _parts(path)) for number, path in enumerate(paths) if _ANY_WORD.search(path)]
    # For each folder, the other words of the names in it that say train.
    trains: defaultdict[str, set[tuple[str, ...]]] = defaultdict(set)
    for _, parts in marked:
        for folder, splits, others in parts:
            if "train" in splits.values():
                trains[folder].add(others)
    stems = {path.lower().partition(".")[0] for path in paths} if marked else set()
    marks: list[Mark | None] = [None] * len(paths)
    for number, parts in marked:
        records = _holds_records(paths[number], of_records)
        for depth, (folder, splits, others) in enumerate(parts, 1):
            meant = set(splits.values())
            if len(meant) > 1 and depth == len(parts) and (records or not others):
                raise TokenloomError(
                    f"{paths[number]}: the name marks both {' and '.join(sorted(meant))}. "
                    "Rename it, or give the splits as a map: files: {train: ..., test: ...}."
                )
            if len(meant) != 1:
                continue
            split = meant.pop()
            if others in trains[folder]:
                marks[number] = Mark(split)
                break
            if splits.keys() <= _PLURALS.keys():
                continue
            # An article may well be called Evaluation.
            whole = not others and (records or not splits.keys().isdisjoint(SPLIT_NAMES))
            if whole or (records and () in trains[folder]):
                marks[number] = Mark(split)
                break
            is_title = _TITLE.fullmatch(_ENDINGS.sub("", paths[number]).split("/")[depth - 1])
            has_related_file = trains[folder] or posixpath.join(folder.lower(), "_".join(others)) in stems
            if records or (has_related_file and not is_title):
                marks[number] = marks[number] or Mark(split, certain=False)
    return marks


def _parts(path: str) -> list[tuple[str, dict[str, str], tuple[str, ...]]]:
    """For each part of the path: the folder that it is in, its words that name splits, and its other words."""
    found = []
    folder = ""
    for part in _ENDINGS.sub("", path).split("/"):
        words = words_of(_HASH.sub("", part))
        splits = {word: _MARKS[word] for word in words if word in _MARKS}
        found.append((folder, splits, tuple(word for word in words if word not in splits and word not in _FILLERS)))
        folder = posixpath.join(folder, part)
    return found


def _holds_records(path: str, of_records: bool) -> bool:
    """False for plain text, whose files are often named by their titles. No title is like wiki.valid.txt."""
    if not SPLIT_WORDS.keys().isdisjoint(posixpath.basename(path).split(".")[1:-1]):
        return True
    return of_records or named_type(path)[0] not in (None, "text") or path.endswith(_TOKEN_ENDINGS)
