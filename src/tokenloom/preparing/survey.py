"""Lists and totals the finished shards of a job. It reads one shard.json for each, and keeps only its entry."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import msgspec

from tokenloom.errors import TokenloomError
from tokenloom.kinds.encoder import LARGEST_IDS
from tokenloom.preparing.job import Job
from tokenloom.preparing.spread import Spread
from tokenloom.preparing.tasks import Task
from tokenloom.store.kept_values import KeptType
from tokenloom.store.manifest import ShardEntry
from tokenloom.store.npy import Damaged
from tokenloom.store.shard import HELD_OUT, MOST_UNUSED, WEIGHTS, Shard
from tokenloom.store.side_by_side import side_by_side
from tokenloom.store.split import Tally, whole_tally

RUN_SHARDS = 256
"""About how many shards one worker is given at a time."""


@dataclass
class Survey:
    """What the shards of some consecutive tasks hold."""

    entries: list[ShardEntry] = field(default_factory=list)
    ranges: dict[str, tuple[int, int]] = field(default_factory=dict)
    """The entries that come from each split's files."""
    tallies: dict[str, Tally] = field(default_factory=dict)
    """Of all their documents."""
    counts: Counter[str] = field(default_factory=Counter)
    has_marks: bool = False
    """Whether any record names its own split."""
    kept: list[dict[str, KeptType]] = field(default_factory=list)
    """The distinct types that shards have for the columns of `keep`."""
    telling: list[tuple[Task, Shard]] = field(default_factory=list)
    """The shards that `Job.token_facts` needs: those that record their ids, and the first to name each unused field."""
    unused: set[str] = field(default_factory=set)

    def note_kept(self, kept: dict[str, KeptType]) -> None:
        if kept and kept not in self.kept:
            self.kept.append(kept)

    def note_telling(self, task: Task, shard: Shard) -> None:
        records_ids = "tokens" not in shard.info.arrays or LARGEST_IDS in shard.info.arrays
        # The manifest lists only so many, and records may have any number of names.
        if records_ids or (len(self.unused) < 2 * MOST_UNUSED and not self.unused.issuperset(shard.info.unused)):
            self.telling.append((task, shard))
            self.unused.update(shard.info.unused)


def survey(job: Job, tasks: list[Task], spread: Spread) -> Survey:
    """Raises unless every task is done."""
    whole = Survey()
    runs = list(_runs(tasks, job.recipe.shard_bytes))
    items = [[(task.key, task.split, task.first_input) for task in run] for run in runs]
    line = 0
    for run, (part, ends) in zip(runs, spread(job, _survey_run, items), strict=True):
        # 1. Line numbers go on from one portion of a file to the next.
        first = len(whole.entries)
        start = 0
        for task, (stop, lines) in zip(run, ends, strict=True):
            if not task.continues:
                line = 0
            whole.entries += [msgspec.structs.replace(entry, line=line) for entry in part.entries[start:stop]]
            line += lines
            start = stop
        # 2. Add up the rest.
        split = run[0].split
        whole.ranges[split] = whole.ranges.get(split, (first,))[0], len(whole.entries)
        whole.tallies[split] = whole.tallies.get(split, Tally()) + part.tallies[split]
        whole.counts.update(part.counts)
        whole.has_marks |= part.has_marks
        for kept in part.kept:
            whole.note_kept(kept)
        with_inputs = {task.key: task for task in run} if part.telling else {}
        for task, shard in part.telling:
            whole.note_telling(with_inputs[task.key], replace(shard, folder=job.cache.shard(shard.folder.name)))
    return whole


def open_shards(job: Job, names: list[str]) -> list[Shard]:
    threads = job.cache.shared.parallel_requests
    return list(side_by_side(lambda name: _open(job, name), names, threads))


def _open(job: Job, name: str) -> Shard:
    folder = job.cache.shard(name)
    try:
        return Shard.open(folder)
    except Damaged:
        if folder.is_published():
            raise
        raise TokenloomError(f"{job.cache.shared}: shards were removed while they were prepared. Run again.") from None


def _runs(tasks: list[Task], shard_bytes: int) -> Iterator[list[Task]]:
    """Consecutive tasks of one split, with about RUN_SHARDS shards."""
    run: list[Task] = []
    shards = 0
    for task in tasks:
        if run and (shards >= RUN_SHARDS or task.split != run[0].split):
            yield run
            run = []
            shards = 0
        run.append(task)
        shards += max(1, task.size // shard_bytes)
    if run:
        yield run


def _survey_run(job: Job, tasks: list[tuple[str, str, int]], _: None) -> tuple[Survey, list[tuple[int, int]]]:
    """Takes each task's key, split and first input. Also returns where its entries end, and its number of lines."""

    def read(task: Task) -> list[tuple[Shard, Tally]]:
        shards = [_open(job, task.shard_name(0))]
        while not shards[-1].info.last:
            shards.append(_open(job, task.shard_name(len(shards))))
        return [(shard, whole_tally(shard)) for shard in shards]

    bare = [Task(key, split, [], first) for key, split, first in tasks]
    found = Survey()
    total = Tally()
    ends = []
    for task, shards in zip(bare, side_by_side(read, bare, job.cache.shared.parallel_requests), strict=True):
        for shard, tally in shards:
            sizes = tally.documents, tally.tokens, tally.trained, shard.rows("mask")
            weights = shard.rows(WEIGHTS)
            found.entries.append(ShardEntry(shard.folder.name, shard.checksum, *sizes, task.first_input, 0, weights))
            found.counts.update(shard.info.counts)
            found.has_marks |= bool(shard.rows(HELD_OUT))
            found.note_kept(shard.info.kept)
            found.note_telling(task, shard)
            total += tally
        ends.append((len(found.entries), shards[-1][0].info.lines))
    found.tallies[bare[0].split] = total
    return found, ends
