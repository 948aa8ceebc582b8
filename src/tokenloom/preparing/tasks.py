"""Divides a job into tasks. A task is named by what goes into it, and its shards by that name and a number."""

import functools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from tokenloom import read
from tokenloom.cache.cache import Cache
from tokenloom.hashing import digest, key
from tokenloom.preparing.inputs import Input
from tokenloom.preparing.job import Job
from tokenloom.store.shard import Shard

# Files under this size are grouped, where a split has more than a few of them.
_TINY, _FEW = 256 << 10, 32
T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True, eq=False)
class Task:
    key: str
    split: str
    inputs: list[Input]
    first_input: int
    """The place of its first input among all of the job's."""
    portion: read.Portion | None
    continues: bool
    """Whether the task before it has the earlier part of the same file."""
    size: int
    """About how many bytes on disk it reads."""

    def shard_name(self, number: int) -> str:
        return f"{self.key}-{number}"

    def finished_shards(self, cache: Cache) -> list[Shard]:
        shards: list[Shard] = []
        while (
            not (shards and shards[-1].info.last) and (path := cache.shard(self.shard_name(len(shards)))).is_published()
        ):
            shards.append(Shard.open(path))
        return shards

    def is_done(self, cache: Cache) -> bool:
        return any(shard.info.last for shard in self.finished_shards(cache))


def plan_tasks(job: Job) -> list[Task]:
    if job.source.tokens is not None:
        files = [(split, item, item.file.size) for split, items in job.inputs.items() for item in items if item.file]
        return [
            Task(digest(job.encoding, item.content), split, [item], number, None, False, size)
            for number, (split, item, size) in enumerate(files)
        ]
    # A task that was interrupted goes on after a number of blocks, so their size is part of its name.
    encoding = digest(job.encoding, job.reader.block_bytes, job.encoder.kind, job.encoder.detected)
    tasks, first = [], 0
    for split, items in job.inputs.items():
        groups = list(_grouped(items, job.recipe.shard_bytes))
        threads = max((item.file.parallel_requests for item in items if item.file), default=1)
        divided = _map_on_threads(functools.partial(_portions, job), groups, threads)
        for group, portions in zip(groups, divided, strict=True):
            size = sum(item.file.size for item in group if item.file and not item.cut) // len(portions)
            size += sum(item.cut[0] * job.reader.block_bytes for item in group if item.cut)
            for number, portion in enumerate(portions):
                name = digest(encoding, [item.content for item in group], portion and (portion.start, portion.stop))
                tasks.append(Task(name, split, group, first, portion, number > 0, size))
            first += len(group)
    return tasks


def unfinished(tasks: list[Task], cache: Cache) -> list[Task]:
    """Those that are not done, in their order. Of equal tasks, the first."""
    distinct: dict[str, Task] = {}
    for task in tasks:
        distinct.setdefault(task.key, task)
    done = _map_on_threads(lambda task: task.is_done(cache), distinct.values(), cache.shared.parallel_requests)
    return [task for task, is_done in zip(distinct.values(), done, strict=True) if not is_done]


def _map_on_threads(function: Callable[[T], R], items: Iterable[T], threads: int) -> list[R]:
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(function, items) if threads > 1 else map(function, items))


def _portions(job: Job, group: list[Input]) -> list[read.Portion | None]:
    if len(group) == 1 and group[0].file is not None and group[0].cut is None:
        return list(read.portions(group[0].file, job.reader.options, job.recipe.shard_bytes))
    return [None]


def _is_tiny(item: Input, shard_bytes: int) -> bool:
    if item.file is None or item.cut or not item.file.size_is_known:
        return False
    return item.file.size < min(_TINY, shard_bytes)


def _grouped(items: list[Input], shard_bytes: int) -> Iterator[list[Input]]:
    """A group of tiny files ends after a file chosen by its hash, so that one more file changes only one group."""
    tiny = [_is_tiny(item, shard_bytes) for item in items]
    grouping = sum(tiny) > _FEW
    group: list[Input] = []
    for item, is_tiny in zip(items, tiny, strict=True):
        if not (grouping and is_tiny and item.file):
            yield from [group, [item]] if group else [[item]]
            group = []
            continue
        group.append(item)
        # A file counts for at least 4 KB, so groups average a quarter of a shard or 4,096 files.
        if key(item.content) % (shard_bytes // 4) < max(item.file.size, 4096):
            yield group
            group = []
    if group:
        yield group
