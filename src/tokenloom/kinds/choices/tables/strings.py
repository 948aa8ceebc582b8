"""The distinct questions, choices and labels of a source, over all of its splits."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np

from tokenloom.arrays import Array, Ints, bounds
from tokenloom.errors import TokenloomError
from tokenloom.kinds.choices import stored
from tokenloom.store.files import StoreFiles
from tokenloom.store.paged import IndexArray
from tokenloom.store.shard import Shard


def collect(source: str, files: StoreFiles) -> dict[str, Array]:
    """Gathers the shards' strings: sorted keys and texts of questions and choices, label keys, and the most choices."""
    by_use: list[dict[int, str]] = [{}, {}, {}]
    shards = [files.shard(n) for n in range(len(files.manifest.shards))]
    for shard in shards:
        for use, text in stored.strings(shard):
            if by_use[use].setdefault(stored.string_key(text), text) != text:
                raise TokenloomError(f"{text!r:.80} has the same 63-bit hash as another text. Change it slightly.")
    remarked = _check_remarks(source, shards)
    shards = [shard for shard in shards if shard.rows("hashes")]  # one without rows may still have labels
    labels = _sorted(by_use[stored.LABEL].values())
    most = max(len(labels), *(_check_rows(files, shard, len(labels)) for shard in shards))
    result = {"labels": np.array([stored.string_key(label) for label in labels], np.int64), "most": np.array([most])}
    for name, table in (
        ("question", by_use[stored.QUESTION]),
        ("choice", by_use[stored.CHOICE] | by_use[stored.LABEL]),
    ):
        keys = sorted(table)
        texts = [table[key].encode() for key in keys]
        result[f"{name}_keys"] = np.array(keys, np.int64)
        result[f"{name}_edges"] = bounds(list(map(len, texts)))
        result[f"{name}_text"] = np.frombuffer(b"".join(texts), np.uint8)
    return result | remarked


def texts(collected: Mapping[str, IndexArray], name: str) -> list[str]:
    """The questions or the choices in the result of `collect`, in the order of their keys."""
    data = collected[f"{name}_text"][:].tobytes()
    return [data[start:stop].decode() for start, stop in itertools.pairwise(collected[f"{name}_edges"][:].tolist())]


def _check_remarks(source: str, shards: list[Shard]) -> dict[str, Array]:
    """Raises for a named field that no record has, and returns the `parse` flag and the unused fields.

    Any record may lack its answer, so a misspelt name shows only over the whole source.
    """
    by_type: dict[str, dict[str, str]] = defaultdict(dict)
    for what, name, text in itertools.chain.from_iterable(map(stored.remarks, shards)):
        by_type[what].setdefault(name, text)
    for name, why in by_type[stored.MISSING].items():
        if name not in by_type[stored.FOUND]:
            raise TokenloomError(f'Source "{source}": every record has {why}')
    unused = ", ".join(list(by_type[stored.UNUSED])[:12]).encode()
    return {"parse": np.array([len(by_type[stored.PARSED])]), "unused": np.frombuffer(unused, np.uint8)}


def _sorted(labels: Iterable[str]) -> list[str]:
    """Sorts labels by value if all are whole numbers, else by code point."""
    labels = sorted(labels)
    return sorted(labels, key=int) if all(re.fullmatch(r"-?[0-9]{1,18}", label) for label in labels) else labels


def _check_rows(files: StoreFiles, shard: Shard, labels: int) -> int:
    """Checks the rows that take the source's labels as choices. Returns the most choices that a row lists."""
    rows: Ints = shard.checked("rows")
    by_labels = rows[:, stored.CHOICES] == 0
    counts = rows[:, [stored.SOFT, stored.TEACHER]]
    wrong = by_labels & ((counts != 0) & (counts != labels)).any(axis=1) if labels else by_labels
    for at in np.flatnonzero(wrong)[:1]:
        entry = next(entry for entry in files.manifest.shards if entry.name == shard.folder.name)
        file, line, _ = shard.array("origins")[at].tolist()
        place = f"{files.manifest.files[entry.file + file]}:{entry.line + line}"
        if not labels:
            raise TokenloomError(f"{place}: no choices, and no labels to make them of. Set fields: {{choices: NAME}}.")
        raise TokenloomError(
            f"{place}: soft or teacher_logits has {counts[at].max()} numbers, and the source has {labels} distinct "
            "labels. Give one for each label in sorted order, or list the choices with the source key choices."
        )
    return int(rows[:, stored.CHOICES].max())
