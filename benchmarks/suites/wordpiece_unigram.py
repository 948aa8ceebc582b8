"""JSONL to WordPiece and Unigram tokens on disk, beside `tokenizers` alone: all cores, a cold cache, imports aside.

The input is about 40 MB of documents, taken evenly from the corpus. Loading the tokenizer is timed for both. The peer
has the texts in memory, calls `encode_batch_fast` on its own threads, and neither reads out its ids nor writes them.
"""

import importlib
import math
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path

from benchmarks.corpus import read_texts, write_texts
from benchmarks.stopwatch import Sample, Stopwatch
from benchmarks.suite import PEAK_MEMORY, SECONDS, Contestant, Goal, Metric, Suite
from benchmarks.suites.prepare import LAZY_IMPORTS, chunks_of_texts
from benchmarks.workspace import Workspace

MODELS = {
    "BERT": "google-bert/bert-base-uncased",
    "T5": "google-t5/t5-small",
    "XLM-R": "FacebookAI/xlm-roberta-base",
}
SAMPLE_BYTES = 40_000_000
# `tokenizers` finds these among a Unigram model's pieces, and tokenloom keeps them as text, so the counts would differ.
CONTROL_STRINGS = re.compile(r"<(/?s|pad|unk|mask|extra_id_\d+)>")


def sample_file(workspace: Workspace) -> Path:
    return workspace.shared / "sample.jsonl"


@contextmanager
def inputs(workspace: Workspace) -> Iterator[None]:
    """Fetches the tokenizers, which a trial cannot, and writes the sample."""
    from huggingface_hub import hf_hub_download

    for model, name in MODELS.items():
        (workspace.shared / model).mkdir()
        for file in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(hf_hub_download(name, file), workspace.shared / model / file)
    step = math.ceil(workspace.corpus.stat().st_size / SAMPLE_BYTES)
    texts = islice(read_texts(workspace.corpus), 0, None, step)
    write_texts(sample_file(workspace), (text for text in texts if not CONTROL_STRINGS.search(text)))
    yield


def time_prepare(workspace: Workspace, model: str, corpus: Path) -> Sample:
    from tokenloom import prepare

    for module in LAZY_IMPORTS:
        importlib.import_module(module)
    recipe = workspace.recipe(
        tokenizer=str(workspace.shared / model),
        cache_dir=str(Path("cache").resolve()),
        sources={"corpus": {"files": str(corpus), "bos": False, "eos": False, "unknown_tokens": "keep"}},
    )
    with Stopwatch() as watch:
        store = prepare(recipe)["corpus"]["train"]
    return watch.sample(store.num_tokens, megabytes=corpus.stat().st_size / 1e6)


def with_tokenloom(workspace: Workspace, model: str) -> Sample:
    return time_prepare(workspace, model, sample_file(workspace))


def compile_kernels(workspace: Workspace) -> None:
    """numba compiles once for each installation. The text is long enough for the engine to be built."""
    small = write_texts(Path("small.jsonl").resolve(), ["Some words. " * 20_000, "More."])
    for model in ("BERT", "T5"):  # each kind of model has kernels of its own
        time_prepare(workspace, model, small)


def with_tokenizers(workspace: Workspace, model: str) -> Sample:
    import tokenizers

    chunks = list(chunks_of_texts(sample_file(workspace)))
    tokens = 0
    with Stopwatch() as watch:
        tokenizer = tokenizers.Tokenizer.from_file(str(workspace.shared / model / "tokenizer.json"))
        tokenizer.encode_special_tokens = True
        for chunk in chunks:
            tokens += sum(map(len, tokenizer.encode_batch_fast(chunk, add_special_tokens=False)))
    return watch.sample(tokens, megabytes=sample_file(workspace).stat().st_size / 1e6)


def build(workspace: Workspace) -> Suite:
    rate = Metric("MB/s", lambda _, sample: sample.figures["megabytes"] / sample.seconds, max, digits=1)
    contestants = []
    goals = []
    for model in MODELS:
        ours = Contestant(f"tokenloom, {model}", partial(with_tokenloom, model=model), [compile_kernels], work=model)
        peer = Contestant(f"tokenizers alone, {model}", partial(with_tokenizers, model=model), work=model)
        contestants += [ours, peer]
        goals += [
            Goal(f"Speed against tokenizers, {model}", ours.name, rate, "at least", 3, [peer.name]),
            Goal(f"Memory, {model}", ours.name, PEAK_MEMORY, "at most", 800),
        ]
    return Suite(
        contestants=contestants, metrics=[rate, SECONDS, PEAK_MEMORY], goals=goals, service=partial(inputs, workspace)
    )
