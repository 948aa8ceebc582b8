"""What it costs to put a store's manifest together, once its shards are built.

Each contestant assembles real shards of 17,000 documents or so, as many as 64 MiB of text has. "Alone" is a plain
`prepare`, which does every step itself. "Driver" is the part that stays in the driver of `prepare --ray`: a worker's
result for the first 256 shards is made beforehand, and is unpickled in the place of every result. So it can be given
the 894,000 shards of 15 trillion tokens. Ray's own time to pass on 3,500 results for each step is not in it.
"""

import pickle
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

from benchmarks.stopwatch import Sample, Stopwatch
from benchmarks.suite import PEAK_MEMORY, SECONDS, Contestant, Goal, Suite, counted
from benchmarks.suites.remote import with_server
from benchmarks.workspace import Workspace

RUN = 256
DOCUMENTS = 17_000
FULL_SIZE = 3492 * RUN
S3 = "s3://bucket/manifest"
CPU = counted("s of CPU", "cpu", min, digits=2)
REQUESTS = counted("GETs a shard", "requests", min, digits=2)


def job_of(workspace: Workspace, shards: int, documents: int, cache: str | None = None, **keys: Any) -> Any:
    from tokenloom.recipe import load_recipe
    from tokenloom.sources.stores import SourceStores

    source = {"files": str(workspace.shared / f"{shards * documents}.txt"), "document": "line"} | keys
    recipe = {"tokenizer": "bytes", "shard_bytes": 8 * documents, "sources": {"numbers": source}}
    return SourceStores(load_recipe(recipe, cache_dir=cache or str(workspace.shared / "cache"))).job("numbers")


def write_shards(workspace: Workspace, **size: Any) -> None:
    """Each document is a number of seven digits."""
    from tokenloom.preparing.build import build_shards

    count = size["shards"] * size["documents"]
    if not (path := workspace.shared / f"{count}.txt").exists():
        path.write_text("".join(f"{number:07}\n" for number in range(count)))
    job = job_of(workspace, **size)
    build_shards(job, job.plan_tasks())


def timed(job: Any, tasks: list[Any], spread: Any) -> Sample:
    from tokenloom.preparing.assemble import assemble
    from tokenloom.storage.s3 import S3Url
    from tokenloom.store.manifest import read_manifest

    with mock.patch.object(S3Url, "stream", autospec=True, side_effect=S3Url.stream) as gets, Stopwatch() as watch:
        began = time.process_time()
        assemble(job, tasks, {"bytes"}, spread)
        cpu = time.process_time() - began
    shards = read_manifest(job.path).shards
    job.path.withdraw(job.cache.root / "tmp")
    return watch.sample(sum(shard.tokens for shard in shards), cpu=cpu, requests=gets.call_count / len(shards))


def alone(workspace: Workspace, **keys: Any) -> Sample:
    from tokenloom.preparing.spread import in_this_process

    with mock.patch.dict("os.environ", TOKENLOOM_CACHE="machine"):  # so that no trial finds another's downloads
        job = job_of(workspace, **keys)
    return timed(job, job.plan_tasks(), in_this_process)


def driver(workspace: Workspace, shards: int, **keys: Any) -> Sample:
    from tokenloom.preparing.assemble import assemble

    job = job_of(workspace, RUN, DOCUMENTS, **keys)
    tasks = job.plan_tasks()[:RUN]
    results: dict[object, bytes] = {}

    def replay(job: Any, function: Callable[..., Any], items: Sequence[Any], common: Any = None) -> Iterator[Any]:
        if function not in results:
            results[function] = pickle.dumps(function(job, items[0], common))
        for item in items:
            pickle.dumps(item)
            yield pickle.loads(results[function])

    assemble(job, tasks, {"bytes"}, replay)
    job.path.withdraw(job.cache.root / "tmp")
    return timed(job, [replace(task) for _ in range(shards // RUN) for task in tasks], replay)


def build(workspace: Workspace) -> Suite:
    from benchmarks.s3_server import find_weed

    sizes = {
        "256 shards": {"shards": RUN, "documents": DOCUMENTS},
        "256 shards of twice the documents": {"shards": RUN, "documents": 2 * DOCUMENTS},
        "512 shards": {"shards": 2 * RUN, "documents": DOCUMENTS},
    }
    if find_weed():
        sizes["256 shards on S3"] = sizes["256 shards"] | {"cache": S3}
    setups = {name: [partial(write_shards, **size)] for name, size in sizes.items()}
    runs = {f"Alone, {name}": (partial(alone, **size), setups[name]) for name, size in sizes.items()}
    for name in sizes.keys() & {"256 shards", "256 shards on S3"}:
        runs[f"Alone, {name}, holdout"] = partial(alone, **sizes[name], holdout=0.001), setups[name]
    full = f"Driver, {FULL_SIZE:,} shards"
    runs[full] = partial(driver, shards=FULL_SIZE), setups["256 shards"]
    runs[f"{full}, holdout"] = partial(driver, shards=FULL_SIZE, holdout=0.001), setups["256 shards"]
    contestants = [Contestant(name, run, setup, work=name) for name, (run, setup) in sorted(runs.items())]
    goals = [Goal("The driver's seconds at 15 trillion tokens", full, SECONDS, "at most", 300)]
    suite = Suite(contestants=contestants, metrics=[SECONDS, CPU, PEAK_MEMORY, REQUESTS], goals=goals)
    return with_server(suite) if find_weed() else suite
