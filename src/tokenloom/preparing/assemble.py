"""Makes a store of finished shards: selects each split's documents, and publishes the manifest."""

import itertools
import os
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from msgspec.structs import replace

from tokenloom.cache.cache import Cache
from tokenloom.errors import TokenloomError, printable
from tokenloom.kinds.encoder import id_type
from tokenloom.preparing.job import Job
from tokenloom.preparing.tasks import Task
from tokenloom.select.selection import Scope
from tokenloom.select.stored import assign_splits
from tokenloom.storage.disk import make_folder, write_synced
from tokenloom.store import npy
from tokenloom.store.checksummed_json import seal, unseal
from tokenloom.store.manifest import BY_FIELD, Manifest, ShardEntry, SplitInfo, TokenizerInfo, extents_file
from tokenloom.store.shard import GROUP, MOST_UNUSED, Shard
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
        everything = list(itertools.chain(*shards.values()))
        scope = Scope(name=job.name, recipe=job.recipe, kind=job.kind, scratch=spill)
        for name, chosen in assign_splits(scope, shards, counts).items():
            first, taken = chosen.first, chosen.taken
            members = everything[first : chosen.stop]
            if taken is None:
                splits[name] = describe(members, first)
            else:
                tables[name] = spill / f"{len(tables)}.npy"
                writer = npy.Writer(tables[name])
                splits[name] = replace(describe(members, first, taken, writer.append), extents=writer.finish())
            if not splits[name].documents:
                raise TokenloomError(_why_empty(job, name, members, counts, entries[first:]))
        known = facts()
        if unused := _unused(job, everything):
            known["notes"].append(printable(f"These fields are not used: {', '.join(unused[:MOST_UNUSED])}."))
        manifest = Manifest(
            source=printable(job.name),
            **known,
            files=[printable(item.name) for item in job.all_inputs],
            shards=entries,
            splits=splits,
            counts=dict(+counts),
        )
        for name, info in splits.items():
            if info.extents is not None:
                os.rename(tables[name], folder / extents_file(manifest, name))
        write_synced(folder / "manifest.json", seal(manifest)[0])
        job.path.publish(folder)


def _unused(job: Job, shards: list[Shard]) -> list[str]:
    if job.source.tokens is not None:
        return []
    names = dict.fromkeys([*job.unused, *(name for shard in shards for name in shard.info.unused)])
    return [name[:60] for name in names if not job.work.split_field.reads(name)]


def _why_empty(job: Job, split: str, shards: list[Shard], counts: Counter[str], entries: list[ShardEntry]) -> str:
    start = f'Source "{job.name}" has no documents in its {split} split'
    if documents := sum(shard.rows("hashes") for shard in shards):
        if job.source.tokens is not None and documents <= len(job.inputs["train"]):
            return f"{start}: each file is one document. Set tokens: {{separator: ID}}, or give validation files."
        if counts[BY_FIELD] == documents:
            return f"{start}: each record's split field holds it out. To train on them, set fields: {{split: null}}."
        change = "Raise" if split == "validation" else "Lower"
        remedy = f"{change} it, or add data."
        prompts = len(np.unique(np.concatenate([shard.array("hashes")[:10_000, GROUP] for shard in shards[:100]])))
        if (ungrouping := job.kind.ungrouping_key(job.source)) and 2 * prompts < min(documents, 10_000):
            remedy += f" Few prompts differ, and each stays in one split. To divide them, set {ungrouping}."
        return f"{start}: holdout: {job.source.holdout} of {documents:,} leaves none there. {remedy}"
    notes = ((entry, note) for shard, entry in zip(shards, entries, strict=False) for note in shard.left_out())
    for entry, (file, line, why) in itertools.islice(notes, 1):
        place = f"{job.all_inputs[entry.file + file].name}:{entry.line + line}"
        return f"{start}: every record was left out. The first is {place}: {why}"
    if counts["filtered"]:
        return f"{start}: no record passes where: {job.source.where}. Loosen it."
    return f"{start}: {job.inputs[split][0].name} has no records. Check the files."


def keep_tokenizer(definition: Definition, cache: Cache) -> TokenizerInfo:
    """Puts the tokenizer's files beside the shards, so that a store can be decoded wherever it goes."""
    target = cache.tokenizer(definition.fingerprint)
    if not target.is_published():
        tokenizer = load(definition)
        with cache.scratch(definition.fingerprint) as folder:
            make_folder(folder / "files")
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
            target.publish(folder)
    return unseal(target / "info.json", TokenizerInfo)[0]
