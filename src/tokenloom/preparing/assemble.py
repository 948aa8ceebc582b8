"""Makes a store of finished shards: selects each split's documents, and publishes the manifest."""

import itertools
import os
from collections import Counter
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from tokenloom.errors import TokenloomError, printable
from tokenloom.kinds.table import PLAIN
from tokenloom.preparing.job import Job, TokenFacts
from tokenloom.preparing.large_splits import large_splits
from tokenloom.preparing.spread import Spread, in_this_process
from tokenloom.preparing.survey import Survey, open_shards, survey
from tokenloom.preparing.tasks import Task
from tokenloom.preparing.text_end import cut_in_two, is_one_text
from tokenloom.select.selection import Scope
from tokenloom.select.stored import assign_splits
from tokenloom.select.table import SELECTIONS
from tokenloom.storage.disk import write_synced
from tokenloom.store import npy
from tokenloom.store.checksummed_json import seal
from tokenloom.store.files import StoreFiles
from tokenloom.store.kept_values import KeptType, common_type
from tokenloom.store.manifest import BY_FIELD, Manifest, ShardEntry, SplitInfo, extents_file
from tokenloom.store.shard import GROUP, WEIGHTS, Shard
from tokenloom.store.split import Tally, describe


def assemble(job: Job, tasks: list[Task], engines: set[str], spread: Spread = in_this_process) -> None:
    """Publishes the job's store. `engines` are the tokenizer engines that built its shards, where known."""
    # 1. List the shards of all tasks.
    found = survey(job, tasks, spread)
    entries = found.entries

    # 2. One long text is cut in two, so that its end can be held out.
    made_from = []
    if found.tallies.get("train", Tally()).documents == 1 and is_one_text(job, _shards(job, found, "train")):
        number = next(number for number, entry in enumerate(entries) if entry.documents)
        draft = _manifest(job, job.token_facts(found.telling, engines), entries)
        files = StoreFiles(job.path, job.cache.shared, draft, outside=job.external_tokens(draft))
        if (two := cut_in_two(job, files, number)) is not None:
            made_from.append(entries[number].name)
            entries[number] = replace(
                entries[number], name=two.folder.name, checksum=two.checksum, documents=2, weights=two.rows(WEIGHTS)
            )

    with job.cache.scratch(job.key) as folder, job.cache.scratch(job.key) as spill:
        # 3. Select each split's documents. One that takes only some gets a table of extents.
        scope = Scope(name=job.name, recipe=job.recipe, kind=job.kind, scratch=spill, is_one_text=bool(made_from))
        splits, tables = large_splits(job, scope, found, spread) or _select_here(job, scope, found)

        # 4. Write the manifest, and publish it with the tables.
        manifest = _manifest(job, job.token_facts(found.telling, engines), entries)
        manifest = replace(
            manifest, splits=splits, counts=dict(+found.counts), kept=_kept_types(found.kept), made_from=made_from
        )
        if made_from:
            manifest.notes.append("The source is one document, so its end is held out.")
        for name, table in tables.items():
            os.rename(table, folder / extents_file(manifest, name))
        write_synced(folder / "manifest.json", seal(manifest, manifest.format)[0])
        job.path.publish(folder)


def _shards(job: Job, found: Survey, split: str) -> list[Shard]:
    return open_shards(job, [entry.name for entry in found.entries[slice(*found.ranges[split])]])


def _select_here(job: Job, scope: Scope, found: Survey) -> tuple[dict[str, SplitInfo], dict[str, Path]]:
    """The splits and their tables of extents, for any selections. It opens all shards in this process."""
    assert scope.scratch is not None
    shards = {split: _shards(job, found, split) if split in found.ranges else [] for split in job.inputs}
    everything = list(itertools.chain(*shards.values()))
    splits: dict[str, SplitInfo] = {}
    tables: dict[str, Path] = {}
    for name, chosen in assign_splits(scope, shards, found.counts).items():
        first = chosen.first
        members = everything[first : chosen.stop]
        if chosen.taken is None:
            splits[name] = describe(members, first)
        else:
            tables[name] = scope.scratch / f"{len(tables)}.npy"
            writer = npy.Writer(tables[name])
            splits[name] = replace(describe(members, first, chosen.taken, writer.append), extents=writer.finish())
        if not splits[name].documents:
            raise TokenloomError(_why_empty(job, name, members, found.counts, found.entries[first:]))
    return splits, tables


def _manifest(job: Job, facts: TokenFacts, entries: list[ShardEntry]) -> Manifest:
    """As yet without splits."""
    return Manifest(
        source=printable(job.name),
        kind=job.kind.name,
        dtype=facts.dtype,
        masked=facts.masked,
        bos_id=facts.bos_id,
        tokenizer=facts.tokenizer,
        engine=facts.engine,
        notes=list(facts.notes),
        files=[printable(item.name) for item in job.all_inputs],
        shards=entries,
        splits={},
        counts={},
        serving=[] if facts.serving is None else [facts.serving],
    )


def _kept_types(filled: list[dict[str, KeptType]]) -> dict[str, KeptType]:
    return {name: common_type(name, (kept[name] for kept in filled)) for name in (filled[0] if filled else ())}


def _why_empty(job: Job, split: str, shards: list[Shard], counts: Counter[str], entries: list[ShardEntry]) -> str:
    start = f'Source "{job.name}" has no documents in its {split} split'
    if documents := sum(shard.rows("hashes") for shard in shards):
        if is_one_text(job, shards):
            return f"{start}: it is one document, too short to hold out {job.source.holdout} of it. Add data."
        if job.source.tokens is not None and documents <= len(job.inputs["train"]):
            return f"{start}: each file is one document. Set tokens: {{separator: ID}}, or give validation files."
        if counts[BY_FIELD] == documents:
            return f"{start}: each record's split field holds it out. To train on them, set fields: {{split: null}}."
        change = "Raise" if split == "validation" else "Lower"
        remedy = f"{change} it, or add data."
        if job.source.dedupe and (copies := counts[SELECTIONS["dedupe"].count("train")]):
            documents -= copies
            remedy += f" dedupe has removed {copies:,} more."
            if documents == 1 and job.kind is PLAIN:
                return f"{start}: all are copies of one text. To hold out its end, give it once."
        if by := job.source.holdout_keys.by:
            remedy += f' Documents with the same "{by}" stay in one split, so it needs many values.'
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
