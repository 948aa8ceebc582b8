"""The work of the `prepare` suite, with a function that strips the white space around each text.

tokenloom's time includes starting the function's process, sending it the records, and checking a sample in another.
"""

import importlib
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.gpt2 import EOS_ID
from benchmarks.stopwatch import Sample, Stopwatch
from benchmarks.suite import PEAK_MEMORY, SECONDS, Contestant, Goal, Metric, Suite
from benchmarks.suites.prepare import LAZY_IMPORTS, compile_kernels, time_datasets_map, with_tokenloom
from benchmarks.workspace import Workspace

CLEAN = 'def strip(record):\n    return record | {"text": record["text"].strip()}\n'


def with_map(workspace: Workspace) -> Sample:
    from tokenloom import prepare

    for module in LAZY_IMPORTS:
        importlib.import_module(module)
    Path("clean.py").write_text(CLEAN)
    sources = {"corpus": {"files": str(workspace.corpus), "map": f"{Path('clean.py').resolve()}:strip"}}
    with Stopwatch() as watch:
        store = prepare(workspace.recipe(sources=sources, cache_dir=str(Path("cache").resolve())))["corpus"]["train"]
    return watch.sample(store.num_tokens)


def with_datasets(workspace: Workspace, num_proc: int | None) -> Sample:
    """The function runs inside the batched `map` that tokenizes, which spares a second copy of the text."""
    import tokenizers

    path = str(workspace.gpt2 / "tokenizer.json")
    loaded: dict[str, Any] = {}

    def encode(texts: list[str]) -> dict[str, Any]:
        if not loaded:
            exec(CLEAN, loaded)
            loaded["tokenizer"] = tokenizers.Tokenizer.from_file(path)
            loaded["tokenizer"].encode_special_tokens = True
        stripped = [loaded["strip"]({"text": text})["text"] for text in texts]
        encodings = loaded["tokenizer"].encode_batch_fast(list(filter(None, stripped)), add_special_tokens=False)
        return {"ids": [np.array([*encoding.ids, EOS_ID], np.uint16) for encoding in encodings]}

    return time_datasets_map(workspace, encode, num_proc)


def build(workspace: Workspace) -> Suite:
    ours = Contestant("tokenloom with a map", with_map, setup=[compile_kernels])
    plain = Contestant("tokenloom without one", with_tokenloom, setup=[compile_kernels], work="unstripped")
    datasets = [
        Contestant(f"datasets.map, num_proc={num_proc}", partial(with_datasets, num_proc=num_proc))
        for num_proc in (None, workspace.cores)
    ]
    megabytes = workspace.corpus.stat().st_size / 1e6
    rate = Metric("MB/s", lambda who, sample: megabytes / sample.seconds, max, digits=1)
    peers = [each.name for each in datasets]
    return Suite(
        contestants=[ours, plain, *datasets],
        metrics=[rate, SECONDS, PEAK_MEMORY],
        goals=[
            Goal("Speed against no map", ours.name, rate, "at least", 0.6, [plain.name]),
            Goal(
                "Speed against datasets.map on tokenizers, at its best num_proc", ours.name, rate, "at least", 15, peers
            ),
        ],
    )
