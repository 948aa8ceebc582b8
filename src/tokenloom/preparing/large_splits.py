"""Finds the splits of a large store from what workers have summed up, so that this process reads no array."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
import xxhash

from tokenloom.arrays import Array
from tokenloom.preparing.job import Job
from tokenloom.preparing.spread import Spread
from tokenloom.preparing.survey import RUN_SHARDS, Survey, open_shards
from tokenloom.select.hash_set import HashSet
from tokenloom.select.selection import Scope
from tokenloom.select.stored import assign_splits
from tokenloom.select.table import SELECTIONS
from tokenloom.store import npy
from tokenloom.store.fingerprint import is_large
from tokenloom.store.manifest import SplitInfo
from tokenloom.store.shard import Shard
from tokenloom.store.side_by_side import side_by_side
from tokenloom.store.split import Portion, Tally, describe, portions

Splits = tuple[dict[str, SplitInfo], dict[str, Path]]
"""The splits, and the table of extents of each that has one."""
_RUN_DOCUMENTS = 1 << 23
MOST_COMPARED = 1 << 25
"""Held-out documents that workers compare train with. Each takes 24 bytes on every node, and twice that here."""


@dataclass(frozen=True)
class _Run:
    """Consecutive shards of the training files."""

    first: int
    names: list[str]


@dataclass(frozen=True)
class _Selected:
    """What the selections make of one run."""

    splits: dict[str, Portion]
    """Only the held-out ones have their words."""
    held_out: Array
    """The hashes of all documents in those."""
    counts: Counter[str]


def large_splits(job: Job, scope: Scope, found: Survey, spread: Spread) -> Splits | None:
    """None unless train is large, and every selection judges each document alone. Also None if a split is empty."""
    if found.has_marks or not is_large(found.tallies.get("train", Tally()).documents):
        return None
    names = list(found.ranges)
    selects = False
    for selection in SELECTIONS.values():
        if selection.stored and selection.splits(scope, names):
            if not selection.is_local(scope):
                return None
            selects = True
            names += [selection.moves_to] if selection.moves_to else []
    splits = {name: _whole_split(job, found, name) for name in found.ranges}
    tables: dict[str, Path] = {}
    counts: Counter[str] = Counter()
    if selects:
        selected, tables = _select(job, scope, found, spread, counts)
        splits |= selected
    if not is_large(splits["train"].documents) or not all(info.documents for info in splits.values()):
        return None
    found.counts.update(counts)
    return splits, tables


def _whole_split(job: Job, found: Survey, name: str) -> SplitInfo:
    first, stop = found.ranges[name]
    if is_large(found.tallies[name].documents):
        return found.tallies[name].as_split((first, stop), xxhash.xxh3_128())
    return describe(open_shards(job, [entry.name for entry in found.entries[first:stop]]), first)


def _select(job: Job, scope: Scope, found: Survey, spread: Spread, counts: Counter[str]) -> Splits:
    """Train and what is held out of it. The fingerprint of train is right only if it is large."""
    assert scope.scratch is not None
    runs = list(_runs(found))
    tables: dict[str, Path] = {}
    writers: dict[str, npy.Writer] = {}
    totals: dict[str, Tally] = {}
    streamed: dict[str, xxhash.xxh3_128] = {}
    held_out: list[Array] = []
    compared = 0
    splits = {}
    with contextlib.ExitStack() as stack:
        # 1. Put the runs' extents and sums end to end.
        for selected in spread(job, _select_in_run, runs):
            counts.update(selected.counts)
            compared += len(selected.held_out)
            if compared <= MOST_COMPARED:
                held_out.append(np.array(selected.held_out))  # a copy, which lets go of the rest of the result
            for name, portion in selected.splits.items():
                if name not in tables:
                    tables[name] = scope.scratch / f"large-{len(tables)}.npy"
                    writers[name] = npy.Writer(tables[name])
                    stack.callback(writers[name].abandon)
                    totals[name] = Tally()
                    streamed[name] = xxhash.xxh3_128()
                writers[name].append(portion.extents_after(totals[name]))
                totals[name] += portion.tally
                if portion.words is not None:
                    streamed[name].update(portion.words.data)
        first, stop = found.ranges["train"]
        for name, total in totals.items():
            writers[name].append(np.array([[*total.sizes, 0, 0, 0, 0]], np.int64))
            info = total.as_split((first if name == "train" else 0, stop), streamed[name])
            splits[name] = msgspec.structs.replace(info, extents=writers[name].finish())
    # 2. Look for copies of the held-out documents. Where there are none, opening the store need not look again.
    if 0 < compared <= MOST_COMPARED:
        wanted = [HashSet(np.concatenate([hashes[:, column] for hashes in held_out])) for column in range(3)]
        held_out.clear()
        if sum(spread(job, _count_matches, runs, wanted)) == compared:  # each matches itself
            clear_of = tuple(sorted(info.fingerprint for name, info in splits.items() if name != "train"))
            splits["train"] = msgspec.structs.replace(splits["train"], clear_of=clear_of)
    return splits, tables


def _runs(found: Survey) -> Iterator[_Run]:
    first, stop = found.ranges["train"]
    names: list[str] = []
    documents = 0
    for number in range(first, stop):
        names.append(found.entries[number].name)
        documents += found.entries[number].documents
        if len(names) == RUN_SHARDS or documents >= _RUN_DOCUMENTS or number == stop - 1:
            yield _Run(number + 1 - len(names), names)
            names = []
            documents = 0


def _select_in_run(job: Job, run: _Run, _: None) -> _Selected:
    shards = open_shards(job, run.names)
    # Selections take one shard after another, so what they read is fetched side by side first.
    hashes = list(side_by_side(_hashes, shards, job.cache.shared.parallel_requests))
    counts: Counter[str] = Counter()
    splits = {}
    held_out = [np.zeros((0, 3), np.uint64)]
    with job.cache.scratch(job.key) as spill:
        scope = Scope(name=job.name, recipe=job.recipe, kind=job.kind, scratch=spill)
        for name, chosen in assign_splits(scope, {"train": shards}, counts).items():
            assert chosen.taken is not None
            taken = list(chosen.taken)
            splits[name] = _joined(shards, run.first, taken, with_words=name != "train")
            if name != "train":
                held_out += [own[flags] for own, flags in zip(hashes, taken, strict=True)]
    return _Selected(splits, np.concatenate(held_out), counts)


def _joined(shards: list[Shard], first: int, taken: list[Array], with_words: bool) -> Portion:
    total = Tally()
    extents = [np.zeros((0, 7), np.int64)]
    words = [np.zeros(0, np.uint64)]
    for portion in portions(shards, first, taken, lambda: with_words, with_sums=True):
        extents.append(portion.extents_after(total))
        total += portion.tally
        if portion.words is not None:
            words.append(portion.words)
    return Portion(total, np.concatenate(extents), np.concatenate(words) if with_words else None)


def _count_matches(job: Job, run: _Run, wanted: list[HashSet]) -> int:
    """The run's documents that share any of their three hashes with a held-out one."""

    def count(shard: Shard) -> int:
        hashes = _hashes(shard)
        places = [among.find(hashes[:, column])[0] for column, among in enumerate(wanted)]
        return len(np.unique(np.concatenate(places)))

    return sum(side_by_side(count, open_shards(job, run.names), job.cache.shared.parallel_requests))


def _hashes(shard: Shard) -> Array:
    return shard.checked("hashes")
