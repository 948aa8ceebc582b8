"""Makes a store of finished shards: selects each split's documents, and publishes the manifest."""

import itertools
import os
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from tokenloom.encode.base import id_type
from tokenloom.errors import TokenloomError, printable
from tokenloom.hashing import key
from tokenloom.preparing.job import Job
from tokenloom.preparing.tasks import Task
from tokenloom.store import npy, select
from tokenloom.store.cache import Cache
from tokenloom.store.manifest import Manifest, ShardEntry, SplitInfo, TokenizerInfo, extents_file
from tokenloom.store.publish import publish, published, write_synced
from tokenloom.store.sealed import seal, unseal
from tokenloom.store.shard import Shard
from tokenloom.store.split import describe
from tokenloom.tokenizer import Definition, load


def assemble(job: Job, tasks: list[Task], engines: set[str]) -> None:
    def facts() -> dict[str, Any]:
        tokenizer, encoder = load(job.definition), job.encoder
        return {
            "kind": encoder.kind,
            "dtype": id_type(tokenizer.vocab_size).name,
            "masked": encoder.masked,
            "bos_id": encoder.bos_id,
            "tokenizer": keep_tokenizer(job.definition, job.cache),
            "engine": ", ".join(sorted(engines)) or tokenizer.engine,
            "notes": [*encoder.notes, *filter(None, [tokenizer.engine_note])],
        }

    write_store(job, tasks, facts)


def write_store(job: Job, tasks: list[Task], facts: Callable[[], dict[str, Any]]) -> None:
    """`facts` gives the keys of the manifest that say what the tokens are."""
    entries: list[ShardEntry] = []
    shards: dict[str, list[Shard]] = {split: [] for split in job.inputs}
    counts: Counter[str] = Counter()
    line = 0
    for task in tasks:
        line *= task.continues
        finished = task.finished_shards(job.cache)
        if not finished or not finished[-1].info.last:
            raise TokenloomError(f"{job.cache.shared}: shards were removed while they were prepared. Run again.")
        for shard in finished:
            tokens = shard.rows("tokens") if job.source.tokens is None else shard.info.trained
            sizes = shard.rows("hashes"), tokens, shard.info.trained, shard.rows("mask")
            entries.append(ShardEntry(shard.folder.name, shard.checksum, *sizes, task.first_input, line))
            counts.update(shard.info.counts)
        shards[task.split] += finished
        line += finished[-1].info.lines

    with job.cache.scratch(job.key) as folder, job.cache.scratch(job.key) as spill:
        splits: dict[str, SplitInfo] = {}
        tables: dict[str, Path] = {}
        first = 0
        for number, (split, members) in enumerate(shards.items()):
            (room := spill / str(number)).mkdir()
            for name, taken in _select(job, split, members, room, counts).items():
                tables[name] = room / f"{len(tables)}.npy"
                splits[name] = describe(members, first, taken, tables[name])
                if not splits[name].documents:
                    raise TokenloomError(_why_empty(job, name, members, counts, entries[first:]))
            first += len(members)
        manifest = Manifest(
            source=printable(job.name),
            **facts(),
            files=[printable(item.name) for item in job.all_inputs],
            shards=entries,
            splits=splits,
            counts=dict(+counts),
        )
        for name, info in splits.items():
            if info.extents is not None:
                os.rename(tables[name], folder / extents_file(manifest, name))
        write_synced(folder / "manifest.json", seal(manifest)[0])
        publish(folder, job.path)


def _select(job: Job, split: str, shards: list[Shard], room: Path, counts: Counter[str]) -> dict[str, Any]:
    """The splits that come from these shards, each with flags for its documents, or None where it takes all."""
    source = job.source
    holdout = source.holdout if split == "train" else 0
    most = {"train": source.sample, "validation": source.max_validation}.get(split)
    if not (source.dedupe or holdout or most):
        return {split: None}
    fates = select.Fates(shards, room)
    if source.dedupe:
        counts["duplicates"] += fates.dedupe()
    if holdout:
        fates.hold_out(holdout)
    if most and split == "train":
        counts["not_sampled"] += fates.cap(select.KEPT, most, key(job.recipe.seed, "sample"))
    if source.max_validation and (holdout or split == "validation"):
        fate = select.HELD_OUT if holdout else select.KEPT
        counts["over_max_validation"] += fates.cap(fate, source.max_validation, key("max_validation"))
    taken = {split: (flags == select.KEPT for flags in fates.of_shards())}
    if holdout:
        taken["validation"] = (flags == select.HELD_OUT for flags in fates.of_shards())
    return taken


def _why_empty(job: Job, split: str, shards: list[Shard], counts: Counter[str], entries: list[ShardEntry]) -> str:
    start = f'Source "{job.name}" has no documents in its {split} split'
    if documents := sum(shard.rows("hashes") for shard in shards):
        if job.source.tokens is not None and documents <= len(job.inputs["train"]):
            return f"{start}: each file is one document. Set tokens: {{separator: ID}}, or give validation files."
        change = "Raise" if split == "validation" else "Lower"
        return f"{start}: holdout: {job.source.holdout} of {documents:,} leaves none there. {change} it, or add data."
    notes = ((entry, note) for shard, entry in zip(shards, entries, strict=False) for note in shard.left_out())
    for entry, (file, line, why) in itertools.islice(notes, 1):
        place = f"{job.all_inputs[entry.file + file].name}:{entry.line + line}"
        return f"{start}: every record was left out. The first is {place}: {why}"
    if counts["filtered"]:
        return f"{start}: no record passes where: {job.source.where}. Loosen it."
    return f"{start}: {job.inputs[split][0].name} has no records. Check the files."


def keep_tokenizer(definition: Definition, cache: Cache) -> TokenizerInfo:
    """Puts the tokenizer's files beside the shards, so that a store can be decoded wherever it goes."""
    target = cache.shared / "tokenizers" / definition.fingerprint
    if not published(target):
        tokenizer = load(definition)
        with cache.scratch(definition.fingerprint) as folder:
            (folder / "files").mkdir()
            for name, data in definition.files.items():
                write_synced(folder / "files" / name, data)
            info = TokenizerInfo(
                name=printable(definition.name),
                family=definition.family,
                fingerprint=definition.fingerprint,
                files={name: xxhash.xxh3_128_hexdigest(data) for name, data in definition.files.items()},
                token_bytes=npy.write(folder / "token_bytes.npy", tokenizer.token_bytes().astype(np.int32)),
                vocab_size=tokenizer.vocab_size,
                bos_id=tokenizer.bos_id,
                eos_id=tokenizer.eos_id,
            )
            write_synced(folder / "info.json", seal(info)[0])
            publish(folder, target)
    return unseal(target / "info.json", TokenizerInfo)[0]
