"""One epoch of 1 GB of uint16 tokens from SeaweedFS on loopback, in int64 batches of 32 x 2048, from an empty cache.

The time runs from making the loader to its last batch, and the server shares the cores. tokenloom uses
`shuffle: blocks` and checks every block. LitData checks nothing, and takes a worker's batch from one chunk. It runs
as its guide to pretraining advises, with a worker for each core, and also without workers. Loopback has no latency,
so this measures the clients' own costs.
"""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from benchmarks import many_tokens, s3_server
from benchmarks.many_tokens import BATCH_SIZE, SEQ_LEN, TOKENS
from benchmarks.stopwatch import Sample, Stopwatch
from benchmarks.suite import TOKEN_RATE, Contestant, Goal, Suite, counted
from benchmarks.suites.load import shifted
from benchmarks.workspace import Workspace

STORE, LITDATA = "s3://bucket/tokenloom", "s3://bucket/litdata"
# LitData's rows are one token longer, and each of its workers drops a short batch.
STEPS = TOKENS // (SEQ_LEN + 1) // BATCH_SIZE - 256
FIRST_BATCH = counted("s to the first batch", "first", min, digits=2)
CPU = counted("s of CPU", "cpu", min, digits=1)


def upload_store(workspace: Workspace) -> None:
    from tokenloom.cache.cache import Cache
    from tokenloom.store.copy import copy_store
    from tokenloom.store.files import StoreFiles

    cache = Cache(workspace.shared)
    store = cache.locate(str(many_tokens.store_path(workspace)))
    copy_store(StoreFiles.open(store, store), cache.locate(STORE))


def upload_litdata(workspace: Workspace) -> None:
    """The writer that `litdata.optimize` drives, with the chunk size of LitData's guide to pretraining."""
    import s3fs
    from litdata import TokensLoader
    from litdata.streaming import Cache

    os.mkdir("chunks")
    tokens, size = np.asarray(np.memmap(many_tokens.bare_path(workspace), np.uint16, "r")), SEQ_LEN + 1
    cache = Cache("chunks", chunk_size=size * 8012, item_loader=TokensLoader())
    for index, row in enumerate(tokens[: len(tokens) // size * size].reshape(-1, size)):
        cache[index] = row
    cache.done()
    cache.merge()
    for name in os.listdir("chunks"):
        s3fs.S3FileSystem().put_file(f"chunks/{name}", f"{LITDATA}/{name}")


def cpu_seconds() -> float:
    """With the children that have ended."""
    return sum(os.times()[:4])


def time_epoch(library: Callable[[Workspace], Callable[[], Iterator[Any]]], workspace: Workspace) -> Sample:
    np.empty(16 << 20, np.uint8)  # see the suite `load`
    serve, cpu = library(workspace), cpu_seconds()
    with Stopwatch() as watch:
        began, batches = time.monotonic(), serve()
        shapes = Counter([tuple(next(batches).shape)])
        first = time.monotonic() - began
        shapes.update(tuple(inputs.shape) for inputs in islice(batches, STEPS - 1))
    del batches
    tokens = sum(rows * width * count for (rows, width), count in shapes.items())
    return watch.sample(tokens, first=first, cpu=cpu_seconds() - cpu)


def tokenloom(workspace: Workspace) -> Callable[[], Iterator[Any]]:
    import s3fs  # noqa: F401  LitData's import brings its S3 client too

    from tokenloom import Loader

    def serve() -> Iterator[Any]:
        with Loader(many_tokens.recipe(STORE, shuffle="blocks"), tensors="numpy") as loader:
            yield from (batch["input_ids"] for batch in loader)

    return serve


def litdata(workspace: Workspace, workers: bool) -> Callable[[], Iterator[Any]]:
    from litdata import StreamingDataLoader, StreamingDataset, TokensLoader
    from litdata.streaming import downloader

    # Its fast client takes only https, and it has no setting for a server without TLS.
    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True

    def serve() -> Iterator[Any]:
        rows = TokensLoader(SEQ_LEN + 1)
        dataset = StreamingDataset(LITDATA, os.path.abspath("cache"), rows, shuffle=True, drop_last=True)
        if workers:
            loader = StreamingDataLoader(dataset, batch_size=BATCH_SIZE, num_workers=workspace.cores, drop_last=True)
            yield from (batch.long()[:, :-1] for batch in loader)
        else:
            stream = iter(dataset)
            while len(batch := list(islice(stream, BATCH_SIZE))) == BATCH_SIZE:
                yield shifted(np.stack(batch))[0]

    return serve


def with_server(suite: Suite) -> Suite:
    return replace(suite, service=s3_server.serving, skipped=None if s3_server.find_weed() else s3_server.MISSING)


def build(workspace: Workspace) -> Suite:
    ours = Contestant("tokenloom", partial(time_epoch, tokenloom), [many_tokens.write, upload_store])
    peers = [
        Contestant(name, partial(time_epoch, partial(litdata, workers=workers)), [many_tokens.write, upload_litdata])
        for name, workers in (("LitData with workers", True), ("LitData without workers", False))
    ]
    goal = Goal("Speed against LitData", ours.name, TOKEN_RATE, "at least", 1, [peer.name for peer in peers])
    return with_server(Suite(contestants=[ours, *peers], metrics=[TOKEN_RATE, FIRST_BATCH, CPU], goals=[goal]))
