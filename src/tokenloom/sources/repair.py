"""Verifies the store of a source, and builds again what is damaged in it."""

import contextlib
from dataclasses import dataclass

from tokenloom.errors import TokenloomError
from tokenloom.preparing.job import Job
from tokenloom.preparing.progress import Progress
from tokenloom.sources.stores import SourceStores
from tokenloom.storage.local import LocalPath
from tokenloom.storage.location import Location
from tokenloom.store.manifest import Manifest, read_manifest
from tokenloom.store.verify import Fault, Verifier


@dataclass(frozen=True)
class Verdict:
    """The result of verifying one source."""

    places: list[Location]
    """Of its store, or of each that it joins."""
    prepared: bool
    """Whether it has a store. If not, only what an unfinished run left was read."""
    files: int
    bytes: int
    faults: list[Fault]


def verify(sources: SourceStores, name: str) -> Verdict:
    """Reads every byte that the source has in a store or in the cache."""
    job = sources.job(name)
    paths = sources.store_places(name) if job is None else [job.path]
    if job is None:
        for path in paths:
            if not (path / "shards").children():  # with shards, it is a store that has lost its manifest
                sources.require_store(name, path)
    else:
        sources.lease.add([job.key, job.definition.fingerprint])
    prepared = job is None or job.path.is_published()
    with contextlib.closing(Progress(name, sum(map(_expected_bytes, paths)), in_bytes=True)) as progress:
        verifier = Verifier(progress.advance)
        if job is None:
            manifests = [verifier.standalone(path) for path in paths]
        else:
            manifests = [_verify_cached(sources, job, prepared, verifier)]
        fingerprints = {split.fingerprint for one in manifests if one for split in one.splits.values()}
        _verify_indexes(sources, fingerprints, verifier)
        if len(paths) > 1 and not verifier.faults:  # only sound stores can be joined
            joined = {split.fingerprint for split in sources.open_stores(name).manifest.splits.values()}
            _verify_indexes(sources, joined - fingerprints, verifier)
    return Verdict(paths, prepared, verifier.files, verifier.bytes, verifier.faults)


def _verify_cached(sources: SourceStores, job: Job, prepared: bool, verifier: Verifier) -> Manifest | None:
    """Checks a job's store, or else what an unfinished run left of it."""
    tokenizer = job.cache.tokenizer(job.definition.fingerprint)
    tokenizers = [tokenizer] if tokenizer.is_published() else []
    manifest = None
    if prepared:
        manifest = verifier.store(job.path, job.cache.shared, lambda: _shards(sources, job), tokenizers)
    else:
        verifier.parts(_shards(sources, job), tokenizers)
    originals = map(job.cache.shard, manifest.made_from if manifest else ())
    verifier.parts(shard for shard in originals if shard.is_published())
    job.verify_external_tokens(verifier)
    return manifest


def _verify_indexes(sources: SourceStores, fingerprints: set[str], verifier: Verifier) -> None:
    sources.lease.add(fingerprints)
    for fingerprint in sorted(fingerprints):
        for folder in sorted(sources.cache.root.glob(f"indexes/{fingerprint}-*")):
            verifier.index(LocalPath(folder))


def can_repair(sources: SourceStores, name: str, fault: Fault) -> bool:
    """Whether the damaged part can be built again. A `store:` source has no raw files, so only its indexes can."""
    return fault.part == "index" or (fault.part != "tokens" and sources.recipe.sources[name].store is None)


def repair(sources: SourceStores, name: str, faults: list[Fault]) -> int:
    """Rebuilds the damaged parts, and returns the number of shards built. An index is left for the next loader."""
    job = sources.job(name)
    cache = sources.cache
    faults = [fault for fault in faults if can_repair(sources, name, fault)]
    folders = [fault.folder for fault in faults]
    rebuild = job is not None and any(fault.part != "index" for fault in faults)
    if job is not None and rebuild:
        sources.lease.add(task.key for task in job.plan_tasks())
        folders.insert(0, job.path)  # first, so that an interrupted repair leaves a miss and not a hit with a hole
    with cache.writing():
        for folder in dict.fromkeys(folders):
            folder.withdraw(cache.root / "tmp")
    return sources.open_job(job).built if job is not None and rebuild else 0


def _shards(sources: SourceStores, job: Job) -> list[Location]:
    """The job's shards that are in the cache, found without a manifest."""
    keys = {job.key, *(task.key for task in job.plan_tasks())}
    sources.lease.add(keys)
    return [
        path
        for path in (job.cache.shared / "shards").children()
        if path.name.partition("-")[0] in keys and path.is_published()
    ]


def _expected_bytes(path: Location) -> int:
    """Near enough for a progress bar: the tokens, and seven numbers for each document."""
    try:
        manifest = read_manifest(path)
    except TokenloomError:
        return 0
    width = int(manifest.dtype.removeprefix("uint")) // 8
    return sum(shard.tokens * width + shard.documents * 56 + shard.runs * 24 for shard in manifest.shards)
