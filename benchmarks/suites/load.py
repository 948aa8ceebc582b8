"""Shuffled batches of 32 x 2048 as int64 inputs, targets and positions: one core, with the data in the page cache.

Peers hand out one constant array of positions, and their inputs and targets may be views of one array.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import count, islice
from pathlib import Path

import numpy as np

from benchmarks.corpus import read_texts
from benchmarks.gpt2 import EOS_ID
from benchmarks.stopwatch import Sample, Stopwatch
from benchmarks.suite import TOKEN_RATE, Contestant, Goal, Setup, Suite
from benchmarks.workspace import Workspace

BATCH_SIZE = 32
SEQ_LEN = 2048
SHAPE = BATCH_SIZE, SEQ_LEN
WARM_UP_TOKENS = 500 * BATCH_SIZE * SEQ_LEN
TIMED_TOKENS = 4000 * BATCH_SIZE * SEQ_LEN
POSITIONS = np.tile(np.arange(SEQ_LEN, dtype=np.int64), (BATCH_SIZE, 1))

Shape = tuple[int, int]
Arrays = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Inputs, targets and positions."""


def time_batches(serve: Callable[[Workspace], Iterator[Arrays]], shape: Shape, workspace: Workspace) -> Sample:
    """As many tokens whatever the shape."""
    # Until a large block has been freed, as it has in any training process, glibc returns each batch's pages to the
    # kernel and faults them in again. That slows even the floor tenfold, and hits contestants by luck.
    np.empty(16 << 20, np.uint8)
    batches, size = serve(workspace), shape[0] * shape[1]
    for arrays in islice(batches, WARM_UP_TOKENS // size):
        assert all(array.dtype == np.int64 and array.shape == shape for array in arrays)
    with Stopwatch() as watch:
        tokens = sum(inputs.size for inputs, _, _ in islice(batches, TIMED_TOKENS // size))
    return watch.sample(tokens)


def shifted(rows: np.ndarray) -> Arrays:
    """A batch from rows of `SEQ_LEN + 1` tokens."""
    rows = rows.astype(np.int64, copy=False)
    return rows[:, :-1], rows[:, 1:], POSITIONS


def write_tokens(workspace: Workspace) -> None:
    import fastokens

    tokenizer = fastokens.Tokenizer.from_file(str(workspace.gpt2 / "tokenizer.json"))
    with (workspace.shared / "tokens.bin").open("wb") as file:
        for text in read_texts(workspace.corpus):
            ids, _ = tokenizer.encode_batch_flat([text], split_special_tokens=True)
            file.write(np.append(np.frombuffer(ids, np.uint32), EOS_ID).astype(np.uint16))
    # Peers that drop a short batch would otherwise go from one empty epoch to the next for ever.
    if (rows := len(open_rows(workspace))) < BATCH_SIZE:
        raise ValueError(f"{workspace.corpus} fills {rows} rows, and a batch needs {BATCH_SIZE}. Use a larger corpus.")


def open_tokens(workspace: Workspace) -> np.ndarray:
    """A plain view of the map: slicing the `np.memmap` subclass runs Python code each time."""
    return np.asarray(np.memmap(workspace.shared / "tokens.bin", np.uint16, mode="r"))


def open_rows(workspace: Workspace) -> np.ndarray:
    tokens = open_tokens(workspace)
    return tokens[: len(tokens) - len(tokens) % (SEQ_LEN + 1)].reshape(-1, SEQ_LEN + 1)


def write_store(workspace: Workspace) -> None:
    import tokenloom as tl

    tl.prepare(workspace.recipe())


def from_tokenloom(workspace: Workspace, shape: Shape = SHAPE) -> Iterator[Arrays]:
    """`concat`: a global shuffle without replacement, cut anew in each pass, into three contiguous arrays."""
    import tokenloom as tl

    recipe = workspace.recipe(batch_size=shape[0], seq_len=shape[1], steps="forever")
    with tl.Loader(recipe, tensors="numpy") as loader:
        for batch in loader:
            yield batch["input_ids"], batch["targets"], batch["position_ids"]


def from_memmap_loop(workspace: Workspace, shape: Shape = SHAPE) -> Iterator[Arrays]:
    """nanoGPT's way: random offsets with replacement, each row sliced, widened and stacked. No epochs or resume.

    nanoGPT itself maps the file again for each batch and stacks with torch. This maps it once and stays in numpy.
    """
    return memmap_loop(open_tokens(workspace), shape)


def memmap_loop(tokens: np.ndarray, shape: Shape = SHAPE) -> Iterator[Arrays]:
    random, (rows, width) = np.random.default_rng(0), shape
    positions = np.tile(np.arange(width, dtype=np.int64), (rows, 1))
    while True:
        starts = random.integers(len(tokens) - width, size=rows).tolist()
        inputs = np.stack([tokens[start : start + width].astype(np.int64) for start in starts])
        targets = np.stack([tokens[start + 1 : start + 1 + width].astype(np.int64) for start in starts])
        yield inputs, targets, positions


def litdata_folder(workspace: Workspace) -> Path:
    return workspace.shared / "litdata"


def write_litdata(workspace: Workspace) -> None:
    """The writer that `litdata.optimize` drives, with the chunk size of LitData's guide to pretraining."""
    from litdata import TokensLoader
    from litdata.streaming import Cache

    litdata_folder(workspace).mkdir()
    cache = Cache(str(litdata_folder(workspace)), chunk_size=(SEQ_LEN + 1) * 8012, item_loader=TokensLoader())
    for index, row in enumerate(open_rows(workspace)):
        cache[index] = row
    cache.done()
    cache.merge()


def from_litdata(workspace: Workspace) -> Iterator[Arrays]:
    """`TokensLoader`, without workers, as there is one core. It shuffles chunks and then the rows within each.

    Rows are fixed when written. It can also stream from remote storage. Stacking in numpy spares it the collation
    and bookkeeping of `StreamingDataLoader`.
    """
    from litdata import StreamingDataset, TokensLoader

    dataset = StreamingDataset(str(litdata_folder(workspace)), item_loader=TokensLoader(SEQ_LEN + 1), shuffle=True)
    rows = (row for _ in count() for row in dataset)
    while True:
        yield shifted(np.stack(list(islice(rows, BATCH_SIZE))))


def from_grain(workspace: Workspace) -> Iterator[Arrays]:
    """A global shuffle of fixed rows, with no reader threads, as Grain advises for data in memory.

    It batches row numbers and gathers them from the bare map, which is faster than batching rows and spares it the
    decoding of ArrayRecord. Its shuffle is much slower over a few thousand rows or fewer, so small corpora wrong it.
    """
    import grain

    rows = open_rows(workspace)
    numbers = grain.MapDataset.range(len(rows)).shuffle(seed=0).repeat().batch(BATCH_SIZE, batch_fn=list)
    dataset = numbers.map(lambda batch: shifted(rows[batch]))
    return iter(dataset.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)))


def write_datasets(workspace: Workspace) -> None:
    import datasets
    import pyarrow

    column = pyarrow.FixedSizeListArray.from_arrays(open_rows(workspace).ravel(), SEQ_LEN + 1)
    datasets.Dataset(pyarrow.table({"ids": column})).save_to_disk(workspace.shared / "datasets")


def from_datasets(workspace: Workspace) -> Iterator[Arrays]:
    """A global shuffle of fixed rows in a mapped Arrow file. The `arrow` format spares it a conversion of each row."""
    import datasets

    dataset = datasets.load_from_disk(workspace.shared / "datasets").with_format("arrow")
    for epoch in count():
        for table in dataset.shuffle(seed=epoch, keep_in_memory=True).iter(BATCH_SIZE, drop_last_batch=True):
            yield shifted(table["ids"].combine_chunks().flatten().to_numpy().reshape(BATCH_SIZE, -1))


def from_datasets_as_numpy(workspace: Workspace) -> Iterator[Arrays]:
    """The same in the `numpy` format, which hands out arrays itself."""
    import datasets

    dataset = datasets.load_from_disk(workspace.shared / "datasets").with_format("numpy")
    for epoch in count():
        for batch in dataset.shuffle(seed=epoch, keep_in_memory=True).iter(BATCH_SIZE, drop_last_batch=True):
            yield shifted(batch["ids"])


def from_contiguous_copy(workspace: Workspace) -> Iterator[Arrays]:
    """The floor for a loader that writes inputs and targets: uint16 widened into two new arrays, with no shuffle."""
    tokens = open_tokens(workspace)
    size = BATCH_SIZE * SEQ_LEN
    while True:
        for start in range(0, len(tokens) - size, size):
            inputs = tokens[start : start + size].astype(np.int64).reshape(BATCH_SIZE, SEQ_LEN)
            targets = tokens[start + 1 : start + 1 + size].astype(np.int64).reshape(BATCH_SIZE, SEQ_LEN)
            yield inputs, targets, POSITIONS


def contestant(
    name: str, serve: Callable[[Workspace], Iterator[Arrays]], *setup: Setup, shape: Shape = SHAPE
) -> Contestant:
    return Contestant(name, partial(time_batches, serve, shape), setup)


MEMMAP_LOOP = contestant("nanoGPT-style memmap loop", from_memmap_loop, write_tokens)


def build(workspace: Workspace) -> Suite:
    ours = contestant("tokenloom", from_tokenloom, write_store)
    libraries = [
        contestant("LitData", from_litdata, write_tokens, write_litdata),
        contestant("Grain", from_grain, write_tokens),
        contestant("datasets, arrow format", from_datasets, write_tokens, write_datasets),
        contestant("datasets, numpy format", from_datasets_as_numpy, write_tokens, write_datasets),
    ]
    floor = contestant("floor: a contiguous copy", from_contiguous_copy, write_tokens)
    return Suite(
        contestants=[ours, MEMMAP_LOOP, *libraries, floor],
        metrics=[TOKEN_RATE],
        goals=[
            Goal("Speed against the memmap loop", ours.name, TOKEN_RATE, "at least", 3, [MEMMAP_LOOP.name]),
            Goal("Speed against the best library", ours.name, TOKEN_RATE, "at least", 5, [c.name for c in libraries]),
        ],
        one_core=True,
    )
