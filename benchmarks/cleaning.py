"""What the suites on clean data share: their input files, and how tokenloom and datatrove are run on them."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from random import Random
from typing import Any

import xxhash

from benchmarks.corpus import read_texts, write_texts
from benchmarks.stopwatch import Stopwatch
from benchmarks.suite import Metric
from benchmarks.workspace import Workspace

RATE = Metric("MB/s", lambda _, sample: sample.figures["bytes"] / sample.seconds / 1e6, max, digits=1)


def sample_of_pages(corpus: Path, megabytes: float) -> list[str]:
    """Pages drawn from all over the corpus, until they reach this size."""
    pages = list(read_texts(corpus))
    Random(0).shuffle(pages)
    size = 0
    for count, page in enumerate(pages):
        if size >= megabytes * 1e6:
            return pages[:count]
        size += len(page.encode())
    return pages


class Pages:
    """A suite's input: a JSONL file for each core, as datatrove's tasks cannot share one. Pages are dealt in turn."""

    def __init__(self, workspace: Workspace, name: str) -> None:
        self.files = workspace.cores
        self.folder = workspace.shared / name / "pages"
        self.answers = workspace.shared / name / "answers.json"
        self.cache = workspace.shared / name / "cache"

    def write(self, texts: Sequence[str]) -> None:
        self.folder.mkdir(parents=True)
        for file in range(self.files):
            write_texts(self.folder / f"{file:03}.jsonl", texts[file :: self.files])

    def read(self) -> dict[int, str]:
        paths = enumerate(sorted(self.folder.iterdir()))
        return {self.number(file, row): text for file, path in paths for row, text in enumerate(read_texts(path))}

    def size(self) -> int:
        return sum(path.stat().st_size for path in self.folder.iterdir())

    def number(self, file: int, row: int) -> int:
        return row * self.files + file

    def at_line(self, file: str, line: int | str) -> int:
        return self.number(int(Path(file).stem), int(line) - 1)

    def named_in(self, reason: str) -> int:
        """The page that a reason of `left_out()` names."""
        match = re.search(r"(\d+\.jsonl):(\d+)", reason)
        assert match, f"no file and line in {reason!r}"
        return self.at_line(*match.groups())


def load_kernels(keys: dict[str, Any], workspace: Workspace) -> None:
    """Prepares a few pages with these source keys, so that imports and compiled code are loaded."""
    import tokenloom as tl

    texts = [" ".join(f"w{word}" for word in range(start, 99)) for start in (0, 1, 60)]
    source = {"files": str(write_texts(Path("few.jsonl").resolve(), texts))} | keys
    # From a copy of the tokenizer's files, so that nothing kept in this process stands in for loading it.
    tokenizer = shutil.copytree(workspace.gpt2, Path("few-tokenizer").resolve())
    tl.prepare(workspace.recipe(tokenizer=str(tokenizer), cache_dir="few", sources={"few": source}))


def prepare(workspace: Workspace, pages: Pages, cache: Path, keys: dict[str, Any]) -> Any:
    import tokenloom as tl

    sources = {"pages": {"files": str(pages.folder)} | keys}
    return tl.prepare(workspace.recipe(cache_dir=str(cache), sources=sources))["pages"]["train"]


def tokenize(name: str, workspace: Workspace) -> None:
    pages = Pages(workspace, name)
    prepare(workspace, pages, pages.cache, {})


def time_tokenloom(workspace: Workspace, pages: Pages, keys: dict[str, Any], *, warm: bool) -> tuple[Stopwatch, Any]:
    """The time of `tl.prepare`, and its store. A warm cache has the tokens that `tokenize` wrote, and nothing more."""
    cache = Path("cache").resolve()
    if warm:
        shutil.copytree(pages.cache, cache, copy_function=os.link)
    load_kernels(keys, workspace)
    with Stopwatch() as watch:
        store = prepare(workspace, pages, cache, keys)
    return watch, store


def _hash_of_text(text: str) -> int:
    return xxhash.xxh64_intdigest(text.encode())


def load_datatrove() -> None:
    """Imports what its workers need, before they are forked."""
    import datatrove.utils.hashes.xxhash
    from datatrove.utils.word_tokenizers import SpaCyTokenizer

    SpaCyTokenizer("en").word_tokenize("a first text")
    # datatrove 0.10 hands xxhash a `str`, which xxhash 3 encodes as UTF-8 and xxhash 4 refuses.
    datatrove.utils.hashes.xxhash.xxhash64 = _hash_of_text


def run_datatrove(workspace: Workspace, name: str, steps: list[Any], tasks: int) -> None:
    from datatrove.executor import LocalPipelineExecutor

    workers = min(tasks, workspace.cores)
    LocalPipelineExecutor(steps, tasks=tasks, workers=workers, logging_dir=f"logs/{name}", start_method="fork").run()


def kept_by_datatrove(pages: Pages, folder: str) -> Iterator[int]:
    """The pages in its output, where each has the id FILE/ROW."""
    import orjson

    for path in Path(folder).iterdir():
        for line in path.read_bytes().splitlines():
            file, row = orjson.loads(line)["id"].split("/")
            yield pages.number(int(Path(file).stem), int(row))
