"""What preparing made of a record: the documents that it gave, or why it gave none, and the split of each."""

import bisect
import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tokenloom import read
from tokenloom.errors import BadRecord, printable
from tokenloom.preparing.job import Job
from tokenloom.recipe import Source
from tokenloom.select.fates import is_held_out
from tokenloom.store.files import StoreFiles
from tokenloom.store.shard import CONTENT, GROUP, Shard
from tokenloom.store.store import Store, stores_of


@dataclass(frozen=True)
class LeftOut:
    cause: str
    """One word, for programs. docs/inspecting.md lists them."""
    why: str


class SourceRecords:
    """Of one source. A file is a number in the manifest's `files`."""

    def __init__(self, source: Source, folder: StoreFiles) -> None:
        self.source, self.folder, self._manifest = source, folder, folder.manifest
        self._stores: dict[str, Store] = stores_of(folder)
        self._narrowed = {split: Store(folder.whole, split) for split in folder.narrowed}
        """The splits that lost copies of held-out documents, as they are stored."""

    def files_named(self, name: str, base: Path) -> tuple[list[int], list[int]]:
        """The files that have this name or path, and those whose names end with it."""
        name, path = printable(name), printable(os.path.abspath(os.path.expanduser(name)))
        files = list(enumerate(self._manifest.files))
        same = [n for n, file in files if file == name or os.path.abspath(base / os.path.expanduser(file)) == path]
        return same, [n for n, file in files if file.endswith("/" + name)]

    def _shards_of(self, file: int) -> Iterator[tuple[int, Shard]]:
        entries = self._manifest.shards
        first = max(entry.file for entry in entries if entry.file <= file)
        return ((number, self.folder.shard(number)) for number, entry in enumerate(entries) if entry.file == first)

    def documents(self, file: int, line: int) -> Iterator[tuple[int, int]]:
        """(shard, number there) of the documents of the records that start on this line."""
        for number, shard in self._shards_of(file):
            entry, origins = self._manifest.shards[number], shard.array("origins")
            place = [file - entry.file, line - entry.line]
            low, high = (
                side(origins, place, key=lambda origin: origin[:2].tolist())
                for side in (bisect.bisect_left, bisect.bisect_right)
            )
            yield from ((number, row) for row in range(low, high))

    def listed(self, file: int, line: int, name: str) -> Iterator[str]:
        """What the shards' list of this name, `left_out` or `changed`, says of the line."""
        for number, shard in self._shards_of(file):
            entry = self._manifest.shards[number]
            yield from (why for f, at, why in shard.left_out(name) if (entry.file + f, entry.line + at) == (file, line))

    def origin(self, shard: int, row: int) -> tuple[int, int]:
        entry, (file, line, _) = self._manifest.shards[shard], self.folder.shard(shard).array("origins")[row].tolist()
        return entry.file + file, entry.line + line

    def split_of(self, shard: int, row: int) -> tuple[str, int] | LeftOut:
        """The split that takes this document, and its number there."""
        for split, store in self._stores.items():
            if (document := store._index.document_at(shard, row)) is not None:
                return split, document
        for split, store in self._narrowed.items():
            if store._index.document_at(shard, row) is not None:
                fate = "is held out, so it is not trained" if split == "train" else "is evaluated in another source"
                return LeftOut("held_out_copy", f"A copy of it, or a record with its prompt, {fate}.")
        counts, hashes = self._manifest.counts, self.folder.shard(shard).array("hashes")[row]
        drawing = {
            name: info for name, info in self.folder.whole.manifest.splits.items() if shard in range(*info.shards)
        }
        if counts.get("duplicates"):
            for number in range(next(iter(drawing.values())).shards[0], shard + 1):
                others = self.folder.shard(number).array("hashes")[: row if number == shard else None]
                copies = np.flatnonzero((others[:, GROUP] == hashes[GROUP]) & (others[:, CONTENT] == hashes[CONTENT]))
                if len(copies):
                    file, line = self.origin(number, int(copies[0]))
                    return LeftOut("duplicate", f"dedupe keeps the copy at {self._manifest.files[file]}:{line}.")
        sampled, capped = "train" in drawing and counts.get("not_sampled"), "validation" in drawing
        if sampled and capped and counts.get("over_max_validation"):
            if not self.source.holdout:  # a store does not say at which hash its holdout ends
                return LeftOut("not_sampled", "sample or max_validation did not choose it.")
            sampled = not is_held_out(hashes, self.source.holdout)
        if sampled:
            return LeftOut("not_sampled", "sample did not choose it.")
        return LeftOut("over_max_validation", "It is held out, and max_validation did not choose it.")


def read_record(job: Job, file: int, line: int) -> tuple[int, LeftOut | None] | None:
    """From the raw file, for what shards do not list: the line on which the record at this line starts, and whether
    `where` or else `limit` would explain its absence. None if the line lies outside all records."""
    before: list[read.Block] = []
    with contextlib.closing(block for block in job.reader.blocks(job.all_inputs[file])) as blocks:
        for block in blocks:
            if block.first_line > line:
                break
            before = [*before[-1:], block]
        else:
            if not before or (line >= before[-1].first_line + before[-1].lines and not _is_whole_file(job, file)):
                return None
    for block in reversed(before):
        parsed = block.parse()
        values = {int(at): value for at, value in zip(parsed.lines, parsed.values, strict=True) if at <= line}
        if starts := [*values, *(at for at, _ in parsed.problems if at <= line)]:
            start, source = max(starts), job.source
            with contextlib.suppress(BadRecord):
                if start in values and source.where and not read.Where(source.where).keeps(values[start]):
                    return start, LeftOut("filtered", f"It does not pass where: {source.where}.")
            return start, LeftOut("over_limit", f"It lies beyond limit: {source.limit:,}.") if source.limit else None
    return None


def _is_whole_file(job: Job, file: int) -> bool:
    """The lines of such a record are not counted."""
    item, options = job.all_inputs[file].file, job.reader.options
    return item is not None and options.document == "file" and read.format_of(item, options).startswith("text")
