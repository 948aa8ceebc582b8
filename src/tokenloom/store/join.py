"""Checks that stores can be one source, and makes the manifest and the extents of their splits end to end."""

import itertools
from collections import Counter
from collections.abc import Callable, Mapping

import numpy as np
from msgspec.structs import replace

from tokenloom.arrays import Array, bounds
from tokenloom.errors import TokenloomError
from tokenloom.splits import train_first
from tokenloom.store.columns import COLUMN_HASHES
from tokenloom.store.files import StoreFiles
from tokenloom.store.fingerprint import is_large
from tokenloom.store.joined import JoinedFiles, first_filled_shard
from tokenloom.store.kept_values import JSON, KeptType, common_type, stored_columns
from tokenloom.store.manifest import SHARD, Manifest, SplitInfo
from tokenloom.store.paged import IndexArray
from tokenloom.store.refingerprint import fingerprint_of, has_fingerprint
from tokenloom.store.shard import HELD_OUT, HOLDOUT_KEYS, TEXT_BYTES, WEIGHTS
from tokenloom.store.vocabulary import Vocabulary, shared_vocabulary

Allocate = Callable[[int], Array]
Cached = Callable[[str, object, Callable[[Allocate], dict[str, Array]]], Mapping[str, IndexArray]]
"""Keeps arrays under a split's fingerprint and a JSON value, and builds them if they are missing."""

_APART = "Give each a source of its own."
# The arrays in which the shards of one source may differ.
_MAY_DIFFER = {"tokens", "left_out", "changed", "ids", HELD_OUT, HOLDOUT_KEYS, TEXT_BYTES, COLUMN_HASHES, WEIGHTS}
_MAY_DIFFER |= {"own_spans", "own_counts"}  # stores of earlier releases lack these


def join(parts: list[StoreFiles], cached: Cached) -> JoinedFiles:
    """Raises unless the parts are distinct and alike. Reads no document's arrays once `cached` has the splits."""
    _require_distinct(parts)
    _require_alike(parts)
    vocabulary = _vocabulary(parts)
    owner = vocabulary.origin
    assert isinstance(owner, StoreFiles)
    manifests = [part.manifest for part in parts]
    kept = _kept_types(manifests)
    first_files = bounds([len(manifest.files) for manifest in manifests]).tolist()
    counts: Counter[str] = Counter()
    for manifest in manifests:
        counts.update(manifest.counts)
    names = train_first(name for manifest in manifests for name in manifest.splits)
    joined = {name: _join_split(parts, name, cached) for name in names}
    bos_ids = {manifest.bos_id for manifest in manifests}
    whole = replace(
        manifests[0],
        dtype=max((manifest.dtype for manifest in manifests), key=lambda dtype: np.dtype(dtype).itemsize),
        bos_id=bos_ids.pop() if len(bos_ids) == 1 else None,
        tokenizer=replace(owner.manifest.tokenizer, bos_id=vocabulary.bos_id, eos_id=vocabulary.eos_id),
        engine=", ".join(dict.fromkeys(manifest.engine for manifest in manifests)),
        notes=list(dict.fromkeys(note for manifest in manifests for note in manifest.notes)),
        files=[file for manifest in manifests for file in manifest.files],
        shards=[
            replace(entry, file=first + entry.file)
            for manifest, first in zip(manifests, first_files, strict=False)
            for entry in manifest.shards
        ],
        splits=_with_clear_of({name: info for name, (info, _) in joined.items()}, manifests),
        counts=dict(counts),
        kept=kept,
        serving=[serving for manifest in manifests for serving in manifest.serving],
    )
    tables = {name: table for name, (_, table) in joined.items()}
    return JoinedFiles(owner.path, owner.root, whole, owner.lease, parts=parts, tables=tables)


def _require_distinct(parts: list[StoreFiles]) -> None:
    """By content, so that another spelling of a path, a link and a copy are all seen."""
    seen: dict[object, list[StoreFiles]] = {}
    for part in parts:
        splits = part.manifest.splits
        of_its_size = seen.setdefault(frozenset((name, one.documents, one.tokens) for name, one in splits.items()), [])
        for earlier in of_its_size:
            if not all(has_fingerprint(earlier, name, info.fingerprint) for name, info in splits.items()):
                continue
            also = "" if earlier.path == part.path else f", since {part.path} has the same documents"
            raise TokenloomError(
                f"{earlier.path} is listed twice{also}. List it once. To serve it more often, give it a source of its "
                "own, with repeat."
            )
        of_its_size.append(part)


def _require_alike(parts: list[StoreFiles]) -> None:
    first = parts[0]
    arrays = _arrays_of_kind(first)
    for part in parts[1:]:
        if part.manifest.kind != first.manifest.kind:
            raise TokenloomError(
                f"{first.path} is {first.manifest.kind} and {part.path} is {part.manifest.kind}, and a source has "
                f"one kind. {_APART}"
            )
        if part.manifest.masked != first.manifest.masked:
            raise TokenloomError(f"only one of {first.path} and {part.path} has a loss mask. {_APART}")
        if different := sorted({name for name, _ in arrays ^ _arrays_of_kind(part)}):
            raise TokenloomError(
                f"{first.path} and {part.path} differ in what they hold of each record ({', '.join(different)}). "
                "Prepare them with the same fields."
            )


def _arrays_of_kind(part: StoreFiles) -> set[tuple[str, object]]:
    """The name, type and row shape of each array that batches need from every shard."""
    info = first_filled_shard(part).info
    kept = {column.array for name, own in info.kept.items() for column in stored_columns(name, own)}
    return {(name, (a.dtype, a.shape[1:])) for name, a in info.arrays.items() if name not in _MAY_DIFFER | kept}


def _vocabulary(parts: list[StoreFiles]) -> Vocabulary:
    """The one that has the ids of all parts."""
    known = [Vocabulary.of_store("", part).has_tokenizer for part in parts]
    if any(known) and not all(known):
        raise TokenloomError(
            f"{parts[known.index(False)].path} has no tokenizer, and {parts[known.index(True)].path} has one. {_APART}"
        )
    found = shared_vocabulary(None, {str(part.path): part for part in parts}, owner="{}")
    assert found is not None
    return found


def _kept_types(manifests: list[Manifest]) -> dict[str, KeptType]:
    """A column that some parts lack needs a type that has a null."""
    found = {}
    for name in dict.fromkeys(name for manifest in manifests for name in manifest.kept):
        types = [manifest.kept[name] for manifest in manifests if name in manifest.kept]
        kept = common_type(name, types)
        needs_null = len(types) < len(manifests) and kept.per == "document" and kept.dtype != "float64"
        found[name] = JSON if needs_null else kept
    return found


def _join_split(parts: list[StoreFiles], split: str, cached: Cached) -> tuple[SplitInfo, IndexArray]:
    """The split's description and extents. Its fingerprint is that of one store with the same documents."""
    first_shards = bounds([len(part.manifest.shards) for part in parts]).tolist()
    having = [(part, first) for part, first in zip(parts, first_shards, strict=False) if split in part.manifest.splits]
    infos = [part.manifest.splits[split] for part, _ in having]

    def build(allocate: Allocate) -> dict[str, Array]:
        rows = bounds([len(part.extents(split)) - 1 for part, _ in having]).tolist()
        extents = allocate(7 * (rows[-1] + 1)).reshape(-1, 7)
        before = np.zeros(7, np.int64)
        # Each part's first row overwrites the row of totals of the part before it.
        for (part, first), (start, stop) in zip(having, itertools.pairwise(rows), strict=True):
            before[SHARD] = first
            np.add(part.checked_extents(split), before, out=extents[start : stop + 1])
            before[:SHARD] = extents[stop, :SHARD]
        extents[-1, SHARD] = 0
        fingerprint = infos[0].fingerprint
        if len(having) > 1:
            tables = [(part, part.extents(split)) for part, _ in having]
            fingerprint = fingerprint_of(tables, is_large(sum(info.documents for info in infos)))
        return {"extents": extents, "fingerprint": np.frombuffer(bytes.fromhex(fingerprint), np.uint8)}

    found = cached(infos[0].fingerprint, ["join", [[part.identity(split), first] for part, first in having]], build)
    info = SplitInfo(
        shards=(having[0][1] + infos[0].shards[0], having[-1][1] + infos[-1].shards[1]),
        extents=None,
        documents=sum(info.documents for info in infos),
        tokens=sum(info.tokens for info in infos),
        bytes=sum(info.bytes for info in infos),
        fingerprint=found["fingerprint"][:].tobytes().hex(),
    )
    return info, found["extents"]


def _with_clear_of(splits: dict[str, SplitInfo], manifests: list[Manifest]) -> dict[str, SplitInfo]:
    """Train is clear of what each part's train is, and of a joined split if it is clear of each of its parts."""
    if "train" not in splits:
        return splits
    clear = set.intersection(*(set(one.splits["train"].clear_of) for one in manifests if "train" in one.splits))
    for name, info in splits.items():
        if all(one.splits[name].fingerprint in clear for one in manifests if name in one.splits):
            clear.add(info.fingerprint)
    return splits | {"train": replace(splits["train"], clear_of=tuple(sorted(clear)))}
