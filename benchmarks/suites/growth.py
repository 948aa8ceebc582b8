"""Time and peak memory of a job and of one ten times its size, in byte tokens, so that no tokenizer hides the rest.

The long jobs have 3 documents of 10 or 100 MB, the short ones 1 or 10 million lines of about 40 bytes, with `dedupe`
and `holdout`. Loading makes a loader that packs a prepared store, builds its index, and serves one epoch of the long
documents or a tenth of one of the short. A run serves 20,000 or 200,000 steps of a mix, over many passes.

Three more jobs have real tokenizers and a bound of 500 MB: preparing a Parquet file of 30,000 equal texts of 10 KB,
preparing one 20 MB text of Arabic, and `loader[1000]` of web text with a tenth of chat in long rows. The last needs
c4_demo.jsonl and fastchat_dummy_conversation.json in `--data`.

"Anonymous" is the peak of the main process without mapped file pages, which the kernel takes back when it needs them.
"""

import itertools
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks import large_inputs, many_documents
from benchmarks.stopwatch import Sample, Stopwatch
from benchmarks.suite import PEAK_MEMORY, SECONDS, Contestant, Goal, Suite, counted
from benchmarks.workspace import Workspace

SCALES = (1, 10)
LONG_DOCUMENTS, LONG_BYTES = 3, 10_000_000
SHORT_DOCUMENTS = 1_000_000
STEPS = 20_000
POLL_SECONDS = 0.01
MOST_MEGABYTES = 500
ANONYMOUS = counted("MB anonymous", "anonymous", min, digits=0)


def recipe(workspace: Workspace, shape: str, scale: int, cache_dir: Path | None = None) -> dict[str, Any]:
    source: dict[str, Any] = {"files": str(workspace.shared / f"{shape}-{scale}"), "bos": True, "layout": "pack"}
    if shape == "short":
        source |= {"document": "line", "dedupe": True, "holdout": 0.01}
    folder = cache_dir or workspace.shared / f"cache-{shape}-{scale}"
    return workspace.recipe(tokenizer="bytes", cache_dir=str(folder), sources={shape: source})


def write_files(workspace: Workspace) -> None:
    random = np.random.default_rng(0)
    for scale in SCALES:
        for shape in ("long", "short"):
            (workspace.shared / f"{shape}-{scale}").mkdir()
        with (workspace.shared / f"long-{scale}" / "all.jsonl").open("wb") as file:
            for _ in range(LONG_DOCUMENTS):
                file.write(b'{"text": "%s"}\n' % random.integers(97, 123, LONG_BYTES * scale, np.uint8).tobytes())
        for number in range(scale):
            ends = np.cumsum(2 + random.lognormal(3.1, 1, SHORT_DOCUMENTS).astype(np.int64))
            text = random.integers(97, 123, ends[-1], np.uint8)
            text[ends - 1] = ord("\n")
            text.tofile(workspace.shared / f"short-{scale}" / f"{number}.txt")


def load_kernels(workspace: Workspace) -> None:
    many_documents.load_kernels(layout="pack", dedupe=True, holdout=0.1)


@contextmanager
def anonymous_peak() -> Iterator[dict[str, float]]:
    figures, done, process = {"anonymous": 0.0}, threading.Event(), psutil.Process()

    def watch() -> None:
        while not done.wait(POLL_SECONDS):
            memory = process.memory_info()
            figures["anonymous"] = max(figures["anonymous"], (memory.rss - getattr(memory, "shared", 0)) / 1e6)

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield figures
    finally:
        done.set()
        thread.join()


def prepare(workspace: Workspace, shape: str, scale: int) -> Sample:
    from tokenloom import prepare

    with anonymous_peak() as figures, Stopwatch() as watch:
        splits = prepare(recipe(workspace, shape, scale, Path("cache")))[shape]
    tokens = sum(store.num_tokens for store in splits.values())
    # Loading takes this cache over, which spares preparing the same files again.
    if not (kept := Path(recipe(workspace, shape, scale)["cache_dir"])).exists():
        shutil.move("cache", kept)
    return watch.sample(tokens, **figures)


def load(workspace: Workspace, shape: str, scale: int) -> Sample:
    import tokenloom as tl

    prepared = recipe(workspace, shape, scale)
    shutil.rmtree(Path(prepared["cache_dir"]) / "indexes", ignore_errors=True)
    with (
        anonymous_peak() as figures,
        Stopwatch() as watch,
        tl.Loader(prepared, tensors="numpy", prepare=False) as loader,
    ):
        steps = len(loader) if shape == "long" else len(loader) // 10
        tokens = sum(batch["input_ids"].size for batch in itertools.islice(loader, steps))
    return watch.sample(tokens, **figures)


def ensure_prepared(workspace: Workspace, shape: str, scale: int) -> None:
    import tokenloom as tl

    tl.prepare(recipe(workspace, shape, scale))


def run(workspace: Workspace, scale: int) -> Sample:
    import tokenloom as tl

    random = np.random.default_rng(0)
    records = ["a" * length for length in random.integers(20, 900, 2000)]
    sources = {
        "packed": {"records": records, "layout": "pack", "share": 0.5},
        "cropped": {"records": records, "layout": "windows", "crop": {"probability": 0.5}, "share": 0.2},
        "joined": {"records": records, "share": 0.3},
    }
    mix = {"tokenizer": "bytes", "seq_len": 512, "batch_size": 16, "cache_dir": "cache", "sources": sources}
    with tl.Loader(mix, steps=STEPS * scale, tensors="numpy") as loader:
        loader[0]
        with anonymous_peak() as figures, Stopwatch() as watch:
            tokens = sum(batch["input_ids"].size for batch in loader)
    return watch.sample(tokens, **figures)


def watched(workspace: Workspace, trial: Callable[[Workspace], Sample]) -> Sample:
    with anonymous_peak() as figures:
        sample = trial(workspace)
    return replace(sample, figures=figures)


def build(workspace: Workspace) -> Suite:
    def pair(job: str, function: Any, shape: str | None = None) -> list[Contestant]:
        contestants = []
        for scale in SCALES:
            size = {"scale": scale} | ({"shape": shape} if shape else {})
            setup = [write_files, load_kernels] + [partial(ensure_prepared, **size)] * (function is load)
            name = f"{job}, {scale}x"
            contestants.append(Contestant(name, partial(function, **size), setup, work=name))
        return contestants

    pairs = {
        job: pair(job, function, shape)
        for job, function, shape in (
            ("prepare long", prepare, "long"),
            ("prepare short", prepare, "short"),
            ("load long", load, "long"),
            ("load short", load, "short"),
            ("run", run, None),
        )
    }
    goals = []
    for job, (small, large) in pairs.items():
        memory = PEAK_MEMORY if job.startswith("prepare") else ANONYMOUS
        goals += [
            Goal(f"{job}: time at 10x over 1x", large.name, SECONDS, "at most", 11, [small.name]),
            Goal(
                f"{job}: memory at 10x over 1x",
                large.name,
                memory,
                "at most",
                1.1 if job == "run" else 10,
                [small.name],
            ),
        ]
    contestants = list(itertools.chain(*pairs.values()))
    for job, (trial, setup) in large_inputs.jobs(workspace).items():
        contestants.append(Contestant(job, partial(watched, trial=trial), setup, work=job))
        goals.append(Goal(f"{job}: memory", job, PEAK_MEMORY, "at most", MOST_MEGABYTES))
    return Suite(contestants=contestants, metrics=[SECONDS, PEAK_MEMORY, ANONYMOUS], goals=goals)
