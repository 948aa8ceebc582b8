"""JSONL to GPT-2 tokens on disk, with an EOS after each document: all cores, a cold cache, imports aside.

Loading the tokenizer is timed, except for the engine alone. The input is in the page cache.
"""

import importlib
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import numpy as np

from benchmarks.corpus import read_texts, write_texts
from benchmarks.gpt2 import EOS, EOS_ID
from benchmarks.stopwatch import Sample, Stopwatch
from benchmarks.suite import PEAK_MEMORY, SECONDS, Contestant, Goal, Metric, Suite
from benchmarks.workspace import Workspace

DOCUMENTS_PER_CALL = 1000
COPIES = 10
# What `tl.prepare` would otherwise import on its way, under the stopwatch.
LAZY_IMPORTS = (
    *("fastokens", "filelock", "importlib.metadata", "tokenizers", "tokenloom.tokenizer.huggingface"),
    *("tokenloom.preparing.build", "tokenloom.preparing.record_pipeline", "tokenloom.preparing.assemble", "loky"),
)


def chunks_of_texts(corpus: Path) -> Iterator[list[str]]:
    texts = read_texts(corpus)
    while chunk := list(islice(texts, DOCUMENTS_PER_CALL)):
        yield chunk


def with_tokenloom(workspace: Workspace) -> Sample:
    """Also hashes the input and each document, records origins and checksums, and syncs its shards to disk."""
    from tokenloom import prepare

    for module in LAZY_IMPORTS:
        importlib.import_module(module)
    with Stopwatch() as watch:
        store = prepare(workspace.recipe(cache_dir=str(Path("cache").resolve())))["corpus"]["train"]
    return watch.sample(sum(len(store[document]) for document in range(len(store))))


def compile_kernels(workspace: Workspace) -> None:
    """numba compiles once for each installation, which is no part of preparing a corpus."""
    corpus = write_texts(Path("tiny.jsonl").resolve(), ["A first document.", "A second one."])
    with_tokenloom(replace(workspace, corpus=corpus))


def copies_file(workspace: Workspace) -> Path:
    return workspace.shared / "copies.jsonl"


def write_copies(workspace: Workspace) -> None:
    """Each document starts with the number of its copy, so no cache of files, shards or documents can skip it.

    The words do repeat, which flatters an engine that caches words: this input is for measuring memory.
    """
    texts = (f"Copy {copy}. {text}" for copy in range(COPIES) for text in read_texts(workspace.corpus))
    write_texts(copies_file(workspace), texts)


def with_tokenloom_on_copies(workspace: Workspace) -> Sample:
    return with_tokenloom(replace(workspace, corpus=copies_file(workspace)))


def with_engine_alone(workspace: Workspace) -> Sample:
    """The engine inside tokenloom, already loaded, on texts already in memory. It reads and writes nothing."""
    import fastokens

    tokenizer = fastokens.Tokenizer.from_file(str(workspace.gpt2 / "tokenizer.json"))
    chunks = list(chunks_of_texts(workspace.corpus))
    tokens = 0
    with Stopwatch() as watch:
        for chunk in chunks:
            ids, _ = tokenizer.encode_batch_flat(chunk, split_special_tokens=True)
            tokens += len(ids) // 4 + len(chunk)
    return watch.sample(tokens)


def with_tiktoken(workspace: Workspace) -> Sample:
    """A thread per core, straight into numpy, appended to one uint16 file. No document index, hashes or sync."""
    import tiktoken
    from tiktoken.load import data_gym_to_mergeable_bpe_ranks
    from tiktoken_ext.openai_public import r50k_pat_str

    os.environ["TIKTOKEN_CACHE_DIR"] = ""
    output = Path("tokens.bin")
    with Stopwatch() as watch:
        ranks = data_gym_to_mergeable_bpe_ranks(str(workspace.gpt2 / "merges.txt"), str(workspace.gpt2 / "vocab.json"))
        encoding = tiktoken.Encoding("gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens={EOS: EOS_ID})
        eos = np.array([EOS_ID], np.uint32)

        def encode(texts: list[str]) -> np.ndarray:
            parts = [part for text in texts for part in (encoding.encode_to_numpy(text, disallowed_special=()), eos)]
            return np.concatenate(parts).astype(np.uint16)

        # A task for each document, as in `encode_ordinary_batch`, spends its time on the GIL when they are short.
        with ThreadPoolExecutor(workspace.cores) as pool, output.open("wb") as file:
            for chunk in chunks_of_texts(workspace.corpus):
                for tokens in pool.map(encode, [chunk[start : start + 16] for start in range(0, len(chunk), 16)]):
                    file.write(tokens)
    return watch.sample(output.stat().st_size // 2)


def time_datasets_map(workspace: Workspace, encode: Callable[[list[str]], Any], num_proc: int | None) -> Sample:
    """Times reading the corpus and a batched `map` of its texts to the column `ids`."""
    import datasets
    import pyarrow.compute

    datasets.disable_progress_bars()
    os.environ["TOKENIZERS_PARALLELISM"] = "false" if num_proc else "true"
    with Stopwatch() as watch:
        records = datasets.Dataset.from_json(str(workspace.corpus), cache_dir="cache")
        encoded = records.map(
            encode,
            input_columns="text",
            remove_columns=records.column_names,
            features=datasets.Features(ids=datasets.List(datasets.Value("uint16"))),
            batched=True,
            batch_size=DOCUMENTS_PER_CALL,
            num_proc=num_proc,
        )
    return watch.sample(pyarrow.compute.sum(pyarrow.compute.list_value_length(encoded.data["ids"])).as_py())


def with_datasets(workspace: Workspace, engine: Literal["tokenizers", "fastokens"], num_proc: int | None) -> Sample:
    """A batched `map` to a uint16 column. It first copies the text into Arrow files, and syncs nothing.

    Its guides use `tokenizers` through transformers; calling it directly, without offsets, is faster. One process
    uses the engine's threads and several use one thread each. The variant on fastokens is not what its guides
    teach: it shows how much of the gap is the engine.
    """
    library = importlib.import_module(engine)
    path = str(workspace.gpt2 / "tokenizer.json")
    loaded: dict[str, Any] = {}

    def encode_with_tokenizers(texts: list[str]) -> dict[str, Any]:
        if not loaded:
            loaded[engine] = library.Tokenizer.from_file(path)
            loaded[engine].encode_special_tokens = True
        encodings = loaded[engine].encode_batch_fast([text for text in texts if text], add_special_tokens=False)
        return {"ids": [np.array([*encoding.ids, EOS_ID], np.uint16) for encoding in encodings]}

    def encode_with_fastokens(texts: list[str]) -> dict[str, Any]:
        if not loaded:
            loaded[engine] = library.Tokenizer.from_file(path)
        ids, offsets = loaded[engine].encode_batch_flat([text for text in texts if text], split_special_tokens=True)
        ends = np.frombuffer(offsets, np.int64)[1:]
        tokens = np.insert(np.frombuffer(ids, np.uint32).astype(np.uint16), ends, EOS_ID)
        return {"ids": np.split(tokens, ends + np.arange(1, len(ends) + 1))[:-1]}

    encode = encode_with_tokenizers if engine == "tokenizers" else encode_with_fastokens
    return time_datasets_map(workspace, encode, num_proc)


def write_a_file_per_core(workspace: Workspace) -> None:
    folder = workspace.shared / "parts"
    folder.mkdir()
    for part in range(workspace.cores):
        write_texts(folder / f"{part}.jsonl", islice(read_texts(workspace.corpus), part, None, workspace.cores))


def with_datatrove(workspace: Workspace) -> Sample:
    """A task per core. Tasks cannot share a file, so the corpus is cut for it beforehand, untimed.

    It writes a document index and statistics, but no hashes. Its shuffle is off, since tokenloom shuffles when it
    loads. Workers are forked, to keep their imports out of the time.
    """
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import DocumentTokenizer

    class PlainTextTokenizer(DocumentTokenizer):
        """Reads an `<|endoftext|>` in the data as text, like the other contestants."""

        def run(self, data: Any, rank: int = 0, world_size: int = 1) -> Any:
            self.tokenizer.encode_special_tokens = True
            return DocumentTokenizer.run(self, data, rank, world_size)

    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    with Stopwatch() as watch:
        reader = JsonlReader(str(workspace.shared / "parts"))
        writer = PlainTextTokenizer(
            "tokens",
            str(workspace.gpt2 / "tokenizer.json"),
            eos_token=EOS,
            batch_size=DOCUMENTS_PER_CALL,
            shuffle_documents=False,
        )
        LocalPipelineExecutor([reader, writer], tasks=workspace.cores, logging_dir="logs", start_method="fork").run()
    return watch.sample(sum(path.stat().st_size for path in Path("tokens").glob("*.ds")) // 2)


def build(workspace: Workspace) -> Suite:
    ours = Contestant("tokenloom", with_tokenloom, setup=[compile_kernels])
    ours_on_copies = Contestant(
        f"tokenloom, {COPIES}x the input", with_tokenloom_on_copies, [compile_kernels, write_copies], work="copies"
    )
    tiktoken = Contestant("tiktoken script", with_tiktoken)
    datasets = [
        Contestant(f"datasets.map, num_proc={num_proc}", partial(with_datasets, engine="tokenizers", num_proc=num_proc))
        for num_proc in (None, workspace.cores)
    ]
    megabytes = workspace.corpus.stat().st_size / 1e6
    rate = Metric(
        "MB/s", lambda who, sample: megabytes * (COPIES if who is ours_on_copies else 1) / sample.seconds, max, digits=1
    )
    return Suite(
        contestants=[
            ours,
            ours_on_copies,
            Contestant("fastokens alone, in memory", with_engine_alone),
            tiktoken,
            *datasets,
            Contestant("datasets.map on fastokens", partial(with_datasets, engine="fastokens", num_proc=None)),
            Contestant("datatrove", with_datatrove, setup=[write_a_file_per_core]),
        ],
        metrics=[rate, SECONDS, PEAK_MEMORY],
        goals=[
            Goal("Speed against the tiktoken script", ours.name, rate, "at least", 8, [tiktoken.name]),
            Goal(
                "Speed against datasets.map on tokenizers, at its best num_proc",
                ours.name,
                rate,
                "at least",
                25,
                [each.name for each in datasets],
            ),
            Goal("Memory", ours.name, PEAK_MEMORY, "at most", 800),
            Goal(f"Memory at {COPIES}x the input", ours_on_copies.name, PEAK_MEMORY, "at most", 800),
            Goal("Its growth, with 5% for noise", ours_on_copies.name, PEAK_MEMORY, "at most", 1.05, [ours.name]),
        ],
    )
