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


def collect(source: str, folder: StoreFiles) -> dict[str, Array]:
    """For questions and choices, their keys (rising) and texts. Also the labels' keys and the most choices."""
    found: list[dict[int, str]] = [{}, {}, {}]
    shards = [folder.shard(n) for n in range(len(folder.manifest.shards))]
    for shard in shards:
        for use, text in stored.strings(shard):
            if found[use].setdefault(stored.string_key(text), text) != text:
                raise TokenloomError(f"{text!r:.80} has the same 63-bit hash as another text. Change it slightly.")
    remarked = _remarks(source, shards)
    shards = [shard for shard in shards if shard.rows("hashes")]  # one without rows may still have labels
    labels = _sorted(found[stored.LABEL].values())
    most = max(len(labels), *(_check(folder, shard, len(labels)) for shard in shards))
    result = {"labels": np.array([stored.string_key(label) for label in labels], np.int64), "most": np.array([most])}
    for name, table in (
        ("question", found[stored.QUESTION]),
        ("choice", found[stored.CHOICE] | found[stored.LABEL]),
    ):
        keys = sorted(table)
        texts = [table[key].encode() for key in keys]
        result[f"{name}_keys"], result[f"{name}_edges"] = np.array(keys, np.int64), bounds(list(map(len, texts)))
        result[f"{name}_text"] = np.frombuffer(b"".join(texts), np.uint8)
    return result | remarked


def texts(collected: Mapping[str, IndexArray], name: str) -> list[str]:
    data = collected[f"{name}_text"][:].tobytes()
    return [data[start:stop].decode() for start, stop in itertools.pairwise(collected[f"{name}_edges"][:].tolist())]


def _remarks(source: str, shards: list[Shard]) -> dict[str, Array]:
    """Any record may lack its answer, so a misspelt name shows only in that no record has it."""
    said: dict[str, dict[str, str]] = defaultdict(dict)
    for what, name, text in itertools.chain.from_iterable(map(stored.remarks, shards)):
        said[what].setdefault(name, text)
    for name, why in said[stored.MISSING].items():
        if name not in said[stored.FOUND]:
            raise TokenloomError(f'Source "{source}": every record has {why}')
    unused = ", ".join(list(said[stored.UNUSED])[:12]).encode()
    return {"parse": np.array([len(said[stored.PARSED])]), "unused": np.frombuffer(unused, np.uint8)}


def _sorted(labels: Iterable[str]) -> list[str]:
    """Whole numbers by value, and all else by code point."""
    labels = sorted(labels)
    return sorted(labels, key=int) if all(re.fullmatch(r"-?[0-9]{1,18}", label) for label in labels) else labels


def _check(folder: StoreFiles, shard: Shard, labels: int) -> int:
    """What could not be checked before all labels were known. Returns the most choices that a row lists."""
    rows: Ints = shard.checked("rows")
    by_labels = rows[:, stored.CHOICES] == 0
    counts = rows[:, [stored.SOFT, stored.TEACHER]]
    wrong = by_labels & ((counts != 0) & (counts != labels)).any(axis=1) if labels else by_labels
    for at in np.flatnonzero(wrong)[:1]:
        entry = next(entry for entry in folder.manifest.shards if entry.name == shard.folder.name)
        file, line, _ = shard.array("origins")[at].tolist()
        place = f"{folder.manifest.files[entry.file + file]}:{entry.line + line}"
        if not labels:
            raise TokenloomError(f"{place}: no choices, and no labels to make them of. Set fields: {{choices: NAME}}.")
        raise TokenloomError(
            f"{place}: soft or teacher_logits has {counts[at].max()} numbers, and the source has {labels} distinct "
            "labels. Give one for each label in sorted order, or list the choices with the source key choices."
        )
    return int(rows[:, stored.CHOICES].max())
