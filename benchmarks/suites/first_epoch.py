"""Raw JSONL to the end of a first epoch of shuffled 32 x 2048 batches in numpy: all cores, and nothing cached.

Loading the tokenizer is timed. Importing each library's entry point is not, except where a name says so. The input is
in the page cache. The peers tokenize as they go and keep nothing, so each later epoch costs them as much again. Each
contestant ends its rows in its own way, so token counts differ: one that serves under 98% of the corpus fails.
"""

import math
import os
from collections.abc import Iterable
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.corpus import read_texts
from benchmarks.gpt2 import EOS, EOS_ID
from benchmarks.stopwatch import Sample, Stopwatch
from benchmarks.suite import PEAK_MEMORY, SECONDS, Contestant, Goal, Metric, Suite
from benchmarks.suites.load import BATCH_SIZE, SEQ_LEN
from benchmarks.suites.prepare import with_engine_alone, write_a_file_per_core
from benchmarks.workspace import Workspace

LEAST_SERVED = 0.98
ZEPHON_CHUNK = 16_384


def count_tokens(workspace: Workspace) -> None:
    (workspace.shared / "tokens").write_text(str(with_engine_alone(workspace).tokens))


def checked_sample(workspace: Workspace, watch: Stopwatch, served: int) -> Sample:
    expected = int((workspace.shared / "tokens").read_text())
    if served < LEAST_SERVED * expected:
        raise RuntimeError(f"It served {served:,} of the corpus's {expected:,} tokens.")
    return watch.sample(served)


def count_inputs(batches: Iterable[Any]) -> int:
    return sum(batch["input_ids"].size for batch in batches)


def tokenloom_epoch(workspace: Workspace) -> int:
    import tokenloom as tl

    with tl.Loader(workspace.recipe(cache_dir=str(Path("cache").resolve())), tensors="numpy") as loader:
        return count_inputs(loader)


def with_tokenloom(workspace: Workspace, since_launch: bool = False) -> Sample:
    """Reads and parses the file, writes and syncs a store, opens it, loads the kernels and serves the epoch."""
    from tokenloom import Loader  # noqa: F401

    with Stopwatch(since_launch=since_launch) as watch:
        served = tokenloom_epoch(workspace)
    return checked_sample(workspace, watch, served)


def with_tokenloom_in_two_calls(workspace: Workspace) -> Sample:
    """`prepare` and then a loader, whose import is timed."""
    from tokenloom import prepare

    with Stopwatch() as watch:
        prepare(workspace.recipe(cache_dir=str(Path("cache").resolve())))
        served = tokenloom_epoch(workspace)
    return checked_sample(workspace, watch, served)


def with_litdata(workspace: Workspace, runner: str, since_launch: bool = False) -> Sample:
    """`Pipeline` on fastokens. It reads no JSONL, so it gets the texts in a list, and their parsing is not timed.

    It has a lane for each core, since each lane ends with a padded row and a short batch. With threads, each has a
    lane and one thread of the engine. Inline, the engine has all cores.
    """
    import fastokens
    from litdata.pipeline import Pipeline

    workers = workspace.cores if runner == "thread" else 1
    if runner == "thread":
        os.environ["FASTOKENS_BPE_THREADS"] = "1"
    texts = list(read_texts(workspace.corpus))
    with Stopwatch(since_launch=since_launch) as watch:
        tokenizer = fastokens.Tokenizer.from_file(str(workspace.gpt2 / "tokenizer.json"))
        pipeline = (
            Pipeline.from_dataset(texts, num_lanes=workspace.cores)
            .tokenize(tokenizer, eos_token_id=EOS_ID)
            .pack(SEQ_LEN + 1, flush_every_k_chunks=0)
            .batch(BATCH_SIZE)
            .with_runtime(runner=runner, num_workers=workers)
        )
        served = count_inputs(pipeline)
    return checked_sample(workspace, watch, served)


@cache
def fastokens_from(path: Path) -> Any:
    import fastokens

    return fastokens.Tokenizer.from_file(str(path))


class FastokensForZephon:
    """fastokens behind the call of a transformers tokenizer, which Zephon takes. Its copies share one engine."""

    name_or_path = "gpt2"
    pad_token = eos_token = EOS
    pad_token_id = eos_token_id = EOS_ID

    def __init__(self, path: Path) -> None:
        self._path = path

    def __call__(self, texts: list[str], **options: object) -> dict[str, list[np.ndarray]]:
        ids, offsets = fastokens_from(self._path).encode_batch_flat(list(texts), split_special_tokens=True)
        tokens = np.frombuffer(ids, np.uint32)
        return {"input_ids": [tokens[start:stop] for start, stop in pairwise(np.frombuffer(offsets, np.int64))]}


def write_zephon_index(workspace: Workspace) -> None:
    from zephon.build_index import build_index

    build_index("jsonl", workspace.shared / "parts")


def with_zephon(workspace: Workspace, runner: str) -> Sample:
    """Its `tokenize`, `pack_flat` and `batch`, on a file for each core with an index, both made beforehand, untimed.

    Its guide tokenizes with transformers. It gets fastokens, which is faster, and skips its check of the operators.
    Its runner with processes is left out: each of its many workers starts Python and builds an engine.
    """
    from zephon import Pipeline
    from zephon.io import Dataset
    from zephon.work import StaticMixtureWorkSource

    path = workspace.gpt2 / "tokenizer.json"
    # It leaves out a last work chunk that is not full, so its default size is lowered to one that divides the corpus.
    documents = sum(1 for _ in read_texts(workspace.corpus))
    chunk_size = documents // math.ceil(documents / ZEPHON_CHUNK)
    with Stopwatch() as watch:
        fastokens_from(path)
        dataset = Dataset.from_path("corpus", str(workspace.shared / "parts"))
        work = StaticMixtureWorkSource([dataset], {"corpus": 1.0}, chunk_size=chunk_size, shuffle_within_shard=True)
        pipeline = (
            Pipeline(work)
            .tokenize(
                FastokensForZephon(path),
                field="text",
                special_tokens="eos",
                add_attention_mask=False,
                parallelism=workspace.cores,
            )
            .pack_flat(SEQ_LEN + 1, algorithm="wrap")
            .batch(BATCH_SIZE, drop_last=False)
            .options(runner=runner, auto_validation="off")
        )
        served = count_inputs(batch.to_training(return_labels=True, dtype=np.int64) for batch in pipeline)
    return checked_sample(workspace, watch, served)


def build(workspace: Workspace) -> Suite:
    def contestant(name: str, run: Any, *setup: Any) -> Contestant:
        return Contestant(name, run, [count_tokens, *setup], work=name)

    # One untimed epoch fills numba's cache, which lasts as long as the installation.
    ours = contestant("tokenloom", with_tokenloom, tokenloom_epoch)
    two_calls = contestant(
        "tokenloom, prepare and then importing the loader", with_tokenloom_in_two_calls, tokenloom_epoch
    )
    launched = contestant("tokenloom, from launch", partial(with_tokenloom, since_launch=True), tokenloom_epoch)
    litdata = [
        contestant(f"LitData Pipeline, {runner}", partial(with_litdata, runner=runner))
        for runner in ("thread", "inline")
    ]
    litdata_launched = contestant(
        "LitData Pipeline, thread, from launch and with parsing",
        partial(with_litdata, runner="thread", since_launch=True),
    )
    zephon = [
        contestant(f"Zephon, {runner}", partial(with_zephon, runner=runner), write_a_file_per_core, write_zephon_index)
        for runner in ("threads", "inline")
    ]
    megabytes = workspace.corpus.stat().st_size / 1e6
    rate = Metric("MB/s", lambda _, sample: megabytes / sample.seconds, max, digits=1)
    best_litdata = [each.name for each in litdata]
    return Suite(
        contestants=[ours, two_calls, *litdata, *zephon, launched, litdata_launched],
        metrics=[rate, SECONDS, PEAK_MEMORY],
        goals=[
            Goal("Speed against LitData at its best", ours.name, rate, "at least", 1.7, best_litdata),
            Goal("The same in two calls", two_calls.name, rate, "at least", 1.7, best_litdata),
            Goal("Memory", ours.name, PEAK_MEMORY, "at most", 800),
        ],
    )
