"""Builds the store of a source of token files: shards that have everything but the tokens."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from tokenloom.arrays import bounds
from tokenloom.cache.cache import Cache
from tokenloom.errors import TokenloomError
from tokenloom.preparing.assemble import keep_tokenizer, write_store
from tokenloom.preparing.progress import Progress
from tokenloom.preparing.tasks import Task
from tokenloom.preparing.token_job import TokenJob
from tokenloom.storage.disk import write_synced
from tokenloom.storage.local import LocalPath
from tokenloom.store import npy
from tokenloom.store.checksummed_json import seal
from tokenloom.store.foreign.scan import Scanned, scan
from tokenloom.store.manifest import TokenizerInfo
from tokenloom.store.shard import ShardInfo
from tokenloom.store.verify import Fault, Verifier
from tokenloom.store.vocabulary import NO_TOKENIZER
from tokenloom.tokenizer import load

# What a shard stores for each document, rounded up.
_DOCUMENT_BYTES = 64


def build_token_store(job: TokenJob, tasks: list[Task]) -> int:
    built = build_token_shards(job, tasks)
    with job.cache.writing(), job.cache.lock(job.key):
        if not job.path.is_published():
            write_store(job, tasks, lambda: _facts(job, tasks))
    return built


def build_token_shards(job: TokenJob, tasks: list[Task]) -> int:
    """Returns the number of shards that this process wrote. Ranks that start together share out the files."""
    built, left = 0, [task for task in tasks if not task.is_done(job.cache)]
    with job.cache.writing(), contextlib.closing(Progress(job.name, sum(t.size for t in left), True)) as progress:
        for wait, task in itertools.product((False, True), left):
            with job.cache.lock(task.key, wait) as held:
                if held and not task.is_done(job.cache):
                    built += _build(job, task, progress)
    return built


def _build(job: TokenJob, task: Task, progress: Progress) -> int:
    pinned, most = job.pinned[task.first_input], job.recipe.shard_bytes // _DOCUMENT_BYTES
    token_bytes = None if job.definition is NO_TOKENIZER else load(job.definition).token_bytes()
    found = scan(pinned.tokens, job.separator, most, token_bytes)
    upcoming, number, built = next(found, None), 0, 0

    def of_one_shard() -> Iterator[Scanned]:
        nonlocal upcoming
        seen = 0
        while upcoming is not None and seen < most:
            yield upcoming
            progress.advance(int(upcoming.lengths.sum()) * pinned.tokens.itemsize)
            seen, upcoming = seen + upcoming.seen, next(found, None)

    while upcoming is not None or not number:
        with job.cache.scratch(task.shard_name(number)) as folder:
            info = msgspec.structs.replace(_write(folder, of_one_shard()), last=upcoming is None)
            write_synced(folder / "shard.json", seal(info)[0])
            pinned.check_unchanged()
            target = job.cache.shard(task.shard_name(number))
            built += not target.is_published()
            target.publish(folder)
        number += 1
    return built


def _write(folder: Path, parts: Iterator[Scanned]) -> ShardInfo:
    """`ids.npy` has the largest id, and then the least and the greatest id that starts a document."""
    with contextlib.ExitStack() as stack:
        writers = {name: npy.Writer(folder / f"{name}.npy") for name in ("offsets", "hashes", "origins")}
        for writer in writers.values():
            stack.callback(writer.abandon)
        writers["offsets"].append(np.zeros(1, np.int64))
        writers["hashes"].append(np.zeros((0, 3), np.uint64))
        writers["origins"].append(np.zeros((0, 3), np.int64))
        tokens = seen = largest = greatest = 0
        least = 1 << 32
        for part in parts:
            offsets, zeros = tokens + bounds(part.lengths), np.zeros_like(part.numbers)
            writers["offsets"].append(offsets[1:])
            writers["hashes"].append(part.hashes)
            writers["origins"].append(np.column_stack([zeros, part.numbers, part.sizes]))
            tokens, seen, largest = int(offsets[-1]), seen + part.seen, max(largest, part.largest)
            if len(part.firsts):
                least, greatest = min(least, int(part.firsts.min())), max(greatest, int(part.firsts.max()))
        arrays = {name: writer.finish() for name, writer in writers.items()}
    arrays["ids"] = npy.write(folder / "ids.npy", np.array([largest, least, greatest], np.int64))
    counts = {"records": seen, "empty": seen - writers["hashes"].rows}
    return ShardInfo(arrays, tokens, counts, blocks=0, lines=0, last=False)


def _facts(job: TokenJob, tasks: list[Task]) -> dict[str, Any]:
    """The part of the manifest that an encoder gives other sources."""
    shards = [(task, shard) for task in tasks for shard in task.finished_shards(job.cache)]
    ids = np.array([shard.array("ids").tolist() for _, shard in shards])
    largest, first = int(ids[:, 0].max()), job.pinned[0].tokens
    tokenizer = (
        _no_tokenizer(job.cache) if job.definition is NO_TOKENIZER else keep_tokenizer(job.definition, job.cache)
    )
    common = int(ids[:, 1].min()) if ids[:, 1].min() == ids[:, 2].max() else None
    bos_id = _bos_id(job, tokenizer, common, sum(shard.rows("hashes") for _, shard in shards))
    if job.definition is NO_TOKENIZER:
        eos_id = job.separator.id if job.separator and not job.separator.starts else None
        size = max(largest, bos_id or 0, eos_id or 0) + 1
        tokenizer = msgspec.structs.replace(tokenizer, vocab_size=size, bos_id=bos_id, eos_id=eos_id)
    elif largest >= tokenizer.vocab_size:
        raise TokenloomError(
            f"{shards[ids[:, 0].argmax()][0].inputs[0].name}: has the id {largest:,}, and those of the tokenizer "
            f"{job.definition.name} end at {tokenizer.vocab_size - 1:,}. Name the tokenizer that wrote it, and check "
            "dtype."
        )
    if first.index is not None:
        documents = "documents from the index"
    elif job.separator is not None:
        documents = f"a document {'starts' if job.separator.starts else 'ends'} at each id {job.separator.id}"
    else:
        documents = "each file is one document, since there is no separator"
    return {
        "kind": job.kind.name,
        "dtype": f"uint{8 * first.itemsize}",
        "masked": False,
        "bos_id": bos_id,
        "tokenizer": tokenizer,
        "engine": "none",
        "notes": [f"{first.format} files of {first.dtype} ids up to {largest:,}", documents],
    }


def _no_tokenizer(cache: Cache) -> TokenizerInfo:
    """One without files or ids, so that every store has the same parts."""
    name, family, fingerprint = NO_TOKENIZER.name, NO_TOKENIZER.family, NO_TOKENIZER.fingerprint
    with cache.scratch(fingerprint) as folder:
        sizes = npy.write(folder / "token_bytes.npy", np.zeros(0, np.int32))
        info = TokenizerInfo(name, family, fingerprint, {}, sizes, 0, None, None)
        write_synced(folder / "info.json", seal(info)[0])
        cache.tokenizer(fingerprint).publish(folder)
    return info


def _bos_id(job: TokenJob, tokenizer: TokenizerInfo, common: int | None, documents: int) -> int | None:
    """`common` is the id that starts every document, if one does."""
    if "bos" in job.selection:
        return job.selection["bos"]
    if job.separator is not None and job.separator.starts:
        return job.separator.id
    if job.definition is NO_TOKENIZER:
        return common if documents > len(job.pinned) else None
    return common if common in (tokenizer.bos_id, tokenizer.eos_id) else None


def verify_token_files(job: TokenJob, verifier: Verifier) -> None:
    """Hashes each file again, without the memo. An edit makes a miss, so only silent damage shows here."""
    for pinned in job.pinned:
        for file, content in pinned.parts:
            verifier.files, verifier.bytes = verifier.files + 1, verifier.bytes + file.size
            if file.checksum() != content:
                path, problem = Path(file.path), "its content has changed, although its size and times have not"
                verifier.faults.append(Fault("tokens", LocalPath(path.parent), path.name, problem))
            verifier.advance(file.size)
