"""Divides a job into tasks. A task is named by what goes into it, and its shards by that name and a number."""

import functools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from tokenloom import read
from tokenloom.cache.cache import Cache
from tokenloom.hashing import digest, key
from tokenloom.preparing.inputs import Input, Reader
from tokenloom.store.shard import Shard

T = TypeVar("T")
R = TypeVar("R")
# Files under this size are grouped, where a split has more than a few of them.
_TINY_BYTES = 256 << 10
_FEW_FILES = 32


@dataclass(frozen=True, eq=False)
class Task:
    """Work that one thread does from start to end: one input, a portion of a large file, or a group of tiny ones."""

    key: str
    split: str
    inputs: list[Input]
    first_input: int
    """The place of its first input among all of the job's."""
    portion: read.Portion | None = None
    continues: bool = False
    """Whether the task before it has the earlier part of the same file."""
    size: int = 0
    """About how many bytes on disk it reads."""

    def shard_name(self, number: int) -> str:
        return f"{self.key}-{number}"

    def finished_shards(self, cache: Cache) -> list[Shard]:
        """Its shards that the cache has, up to the first gap."""
        shards: list[Shard] = []
        while not (shards and shards[-1].info.last):
            folder = cache.shard(self.shard_name(len(shards)))
            if not folder.is_published():
                break
            shards.append(Shard.open(folder))
        return shards

    def is_done(self, cache: Cache) -> bool:
        return any(shard.info.last for shard in self.finished_shards(cache))

    def release_inputs(self) -> None:
        """Removes any temporary copies of its files."""
        for item in self.inputs:
            if item.file:
                item.file.release()


def divide(inputs: dict[str, list[Input]], reader: Reader, shard_bytes: int, encoding: str) -> list[Task]:
    """The tasks for the inputs of each split. `encoding` stands for all else that decides their shards."""
    tasks = []
    first = 0
    for split, items in inputs.items():
        groups = list(_grouped(items, shard_bytes))
        threads = max((item.file.parallel_requests for item in items if item.file), default=1)
        divided = _map_on_threads(functools.partial(_portions, reader, shard_bytes), groups, threads)
        for group, portions in zip(groups, divided, strict=True):
            size = sum(item.file.size for item in group if item.file and not item.cut) // len(portions)
            size += sum(item.cut.chunks * reader.chunk_bytes for item in group if item.cut)
            for number, portion in enumerate(portions):
                name = digest(encoding, [item.content for item in group], portion and (portion.start, portion.stop))
                tasks.append(Task(name, split, group, first, portion, number > 0, size))
            first += len(group)
    return tasks


def unfinished(tasks: list[Task], cache: Cache) -> list[Task]:
    """The tasks that are not done, in their order. Of those with one key, only the first."""
    distinct: dict[str, Task] = {}
    for task in tasks:
        distinct.setdefault(task.key, task)
    done = _map_on_threads(lambda task: task.is_done(cache), distinct.values(), cache.shared.parallel_requests)
    return [task for task, is_done in zip(distinct.values(), done, strict=True) if not is_done]


def measure(tasks: list[Task]) -> tuple[int, int]:
    """The bytes in the tasks' files, and the number of their records in memory."""
    in_memory = [item for task in tasks for item in task.inputs if not (item.file or item.cut)]
    return sum(task.size for task in tasks), sum(read.count_records(item.records) for item in in_memory)


def _map_on_threads(function: Callable[[T], R], items: Iterable[T], threads: int) -> list[R]:
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(function, items) if threads > 1 else map(function, items))


def _portions(reader: Reader, shard_bytes: int, group: list[Input]) -> list[read.Portion | None]:
    if len(group) == 1 and group[0].file is not None and group[0].cut is None:
        return list(read.portions(group[0].file, reader.options, shard_bytes))
    return [None]


def _is_tiny(item: Input, shard_bytes: int) -> bool:
    if item.file is None or item.cut or not item.file.size_is_known:
        return False
    return item.file.size < min(_TINY_BYTES, shard_bytes)


def _grouped(items: list[Input], shard_bytes: int) -> Iterator[list[Input]]:
    """Groups consecutive tiny files, and gives every other input alone.

    A group ends after a file that is chosen by its hash, so that one more file changes only one group.
    """
    tiny = [_is_tiny(item, shard_bytes) for item in items]
    grouping = sum(tiny) > _FEW_FILES
    group: list[Input] = []
    for item, is_tiny in zip(items, tiny, strict=True):
        if not (grouping and is_tiny and item.file):
            if group:
                yield group
            yield [item]
            group = []
            continue
        group.append(item)
        # A file counts for at least 4 KB, so groups average a quarter of a shard or 4,096 files.
        if key(item.content) % (shard_bytes // 4) < max(item.file.size, 4096):
            yield group
            group = []
    if group:
        yield group
