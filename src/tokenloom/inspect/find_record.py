"""Looks up what preparing made of a record: its documents and their splits, or why it gave none."""

import bisect
import contextlib
import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass

from tokenloom import read
from tokenloom.errors import BadRecord, printable
from tokenloom.preparing.job import Job
from tokenloom.select.opened import scope_of
from tokenloom.select.table import SELECTIONS
from tokenloom.sources.open_run import OpenRun
from tokenloom.splits import train_first
from tokenloom.store.document_index import DocumentIndex
from tokenloom.store.shard import Shard


@dataclass(frozen=True)
class LeftOut:
    """Why a record or a document is in no row."""

    cause: str
    """One word, for programs. docs/guides/inspecting.md lists them."""
    why: str


class SourceRecords:
    """Looks up the records of one source in its store. A file is a number in the manifest's `files`."""

    def __init__(self, run: OpenRun, name: str) -> None:
        self.source = run.stores.recipe.sources[name]
        self.files = run.ungrouped[name].folder
        self._manifest = self.files.manifest
        self._scope = scope_of(name, run.stores.recipe, run.ungrouped_files)
        self._removals = run.ungrouped[name].removals
        self._groups = {own: one.folder for own, one in run.opened.items() if (one.group_of or own) == name}
        """The source itself, unless it has `group_by`."""
        self._index = functools.cache(DocumentIndex)

    def files_named(self, name: str) -> tuple[list[int], list[int]]:
        """The numbers of the files that have this name or path, and of those whose names end with it."""
        base = self._scope.recipe.folder_of("tokens" if self.source.tokens else "files", self._scope.name)
        path = printable(os.path.abspath(os.path.expanduser(name)))
        name = printable(name)
        files = list(enumerate(self._manifest.files))
        same = [n for n, file in files if file == name or os.path.abspath(base / os.path.expanduser(file)) == path]
        return same, [n for n, file in files if file.endswith("/" + name)]

    def _shards_of(self, file: int) -> Iterator[tuple[int, Shard]]:
        """The shards that may hold records of this file, with their numbers."""
        entries = self._manifest.shards
        first = max(entry.file for entry in entries if entry.file <= file)
        return ((number, self.files.shard(number)) for number, entry in enumerate(entries) if entry.file == first)

    def documents(self, file: int, line: int) -> Iterator[tuple[int, int]]:
        """The (shard, number in the shard) of each document whose record starts on this line."""
        for number, shard in self._shards_of(file):
            entry = self._manifest.shards[number]
            origins = shard.array("origins")
            place = [file - entry.file, line - entry.line]
            low, high = (
                side(origins, place, key=lambda origin: origin[:2].tolist())
                for side in (bisect.bisect_left, bisect.bisect_right)
            )
            yield from ((number, row) for row in range(low, high))

    def last_start(self, file: int, line: int) -> int:
        """The last line, up to this one, on which a document of the file starts. 0 if there is none."""
        found = 0
        for number, shard in self._shards_of(file):
            entry = self._manifest.shards[number]
            origins = shard.array("origins")
            place = [file - entry.file, line - entry.line]
            at = bisect.bisect_right(origins, place, key=lambda origin: origin[:2].tolist())
            if at and origins[at - 1, 0] == place[0]:
                found = max(found, entry.line + int(origins[at - 1, 1]))
        return found

    def listed(self, file: int, line: int, name: str) -> Iterator[str]:
        """The reasons recorded for this line in the shards' list `name`: `left_out` or `changed`."""
        for number, shard in self._shards_of(file):
            entry = self._manifest.shards[number]
            yield from (why for f, at, why in shard.left_out(name) if (entry.file + f, entry.line + at) == (file, line))

    def place_of(self, shard: int, row: int) -> tuple[str, str, int] | None:
        """The source or group and the split that take this document, and its number there."""
        for name, files in self._groups.items():
            for split in train_first(files.manifest.splits):
                if (document := self._index(files, split).document_at(shard, row)) is not None:
                    return name, split, document
        return None

    def split_of(self, shard: int, row: int) -> tuple[str, str, int] | LeftOut:
        """As `place_of`, or why no split takes the document."""
        if place := self.place_of(shard, row):
            return place
        # The last selection that found it in its split is the one that took it out.
        for removal in reversed(self._removals):
            if self._index(removal.before, removal.split).document_at(shard, row) is not None:
                why = removal.selection.explain(self._scope, removal, shard, row)
                return LeftOut(removal.selection.cause, why or f"{removal.selection.key} leaves it out.")
        # A store does not record which selection took a document out, so each that counted any is asked.
        candidate_splits = [
            name for name, info in self.files.whole.manifest.splits.items() if shard in range(*info.shards)
        ]
        for selection in SELECTIONS.values():
            if selection.stored and any(map(self._manifest.counts.get, selection.counts)):
                for split in candidate_splits:
                    if why := selection.why(self._scope, split, shard, row):
                        return LeftOut(selection.cause, why)
        return LeftOut("not_stored", "No split of the store takes it.")


def read_record(job: Job, file: int, line: int) -> tuple[int, LeftOut | None] | None:
    """Finds the record at a line of a raw file, for records that no shard lists.

    Returns the line on which it starts, and its LeftOut if `where` or else `limit` would explain its absence. Returns
    None if the line lies outside all records.
    """
    # 1. Read up to the line, keeping the last two chunks, since the record may start in the earlier one.
    before: list[read.Chunk] = []
    with contextlib.closing(block for block in job.reader.chunks(job.all_inputs[file])) as blocks:
        for block in blocks:
            if block.first_line > line:
                break
            before = [*before[-1:], block]
        else:
            if not before or (line >= before[-1].first_line + before[-1].lines and not _is_whole_file(job, file)):
                return None
    # 2. Find the last record that starts at or before the line, and test it.
    for block in reversed(before):
        parsed = block.parse()
        values = {int(at): value for at, value in zip(parsed.lines, parsed.values, strict=True) if at <= line}
        if starts := [*values, *(at for at, _ in parsed.problems if at <= line)]:
            start = max(starts)
            source = job.source
            with contextlib.suppress(BadRecord):
                if start in values and source.where and not read.Where(source.where).keeps(values[start]):
                    return start, LeftOut("filtered", f"It does not pass where: {source.where}.")
            return start, LeftOut("over_limit", f"It lies beyond limit: {source.limit:,}.") if source.limit else None
    return None


def _is_whole_file(job: Job, file: int) -> bool:
    """Whether the whole file is one record, in which case its lines are not counted."""
    item = job.all_inputs[file].file
    options = job.reader.options
    return item is not None and options.document == "file" and read.format_of(item, options).startswith("text")
