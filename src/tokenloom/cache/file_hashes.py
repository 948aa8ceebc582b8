"""Remembers what was learned by reading inputs, such as their hashes, so that a warm start reads none of them."""

import contextlib
import dataclasses
import functools
import os
import threading
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from tokenloom.cache.cache import Cache
from tokenloom.errors import TokenloomError
from tokenloom.hashing import digest
from tokenloom.storage.disk import write_note
from tokenloom.storage.hub_memory import HubListing, HubMemory
from tokenloom.storage.input_file import InputFile, Signature
from tokenloom.store.checksummed_json import seal, unseal

T = TypeVar("T")
Entries = dict[str, tuple[Signature, dict[str, Any]]]
"""For each file of a folder: its signature, and the answer to each question that was asked about it."""
# Clocks of file systems tick as slowly as this. A file changed within the last tick could change again unseen.
SETTLED_NS = 2_000_000_000
_hub_memories: dict[int, HubMemory] = {}


class FileMemo:
    """Answers about input files, kept in the cache. Losing them only costs time."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._lock = threading.Lock()
        self._folders: dict[str, Entries] = {}
        self._changed: set[str] = set()

    def by_signature(self, file: InputFile, question: str, answer: Callable[[], Any]) -> Any:
        """The answer for as long as the file keeps its signature. A new one lasts only after `save`."""
        folder, name = os.path.split(file.path)
        name = ascii(name)
        entries = self._entries(folder)
        signature, answers = entries.get(name, (None, {}))
        if signature != file.signature:
            answers = {}
        if question not in answers:
            settled = time.time_ns() - file.signature.ctime_ns > SETTLED_NS
            answers = answers | {question: answer()}
            file.check_unchanged()
            if settled:
                entries[name] = file.signature, answers
                self._changed.add(folder)
        return answers[question]

    def by_content(self, content: str, question: str, answer: Callable[[], Any]) -> Any:
        """The answer for this content, which no machine that shares the cache should download to learn it again."""
        key = digest(content, question)
        with contextlib.suppress(OSError):  # marks it as used, for `cache --prune`
            os.utime(self._cache.root / "scans" / f"{key}.json")
        return _recall_shared(self._cache, "scans", Any, key, answer)

    def save(self) -> None:
        """Writes one small file for each folder of inputs that has new answers."""
        for folder in self._changed:
            write_note(self._path(folder), msgspec.json.encode(self._folders[folder]))
        self._changed.clear()

    def _path(self, folder: str) -> Path:
        return self._cache.root / "memos" / f"{digest(folder)}.json"

    def _entries(self, folder: str) -> Entries:
        with self._lock:
            if folder not in self._folders:
                try:
                    self._folders[folder] = msgspec.json.decode(self._path(folder).read_bytes(), type=Entries)
                except (OSError, ValueError, msgspec.DecodeError):
                    self._folders[folder] = {}
            return self._folders[folder]


def hub_memory(cache: Cache) -> HubMemory:
    """The Hub's answers for this very Cache object, which is made anew for each opening of a recipe."""
    if id(cache) not in _hub_memories:
        # A copy, or the memory would keep the object alive.
        keep = functools.partial(_recall_shared, dataclasses.replace(cache), "listings", HubListing)
        _hub_memories[id(cache)] = HubMemory(keep)
        weakref.finalize(cache, _hub_memories.pop, id(cache), None)
    return _hub_memories[id(cache)]


def _recall_shared(cache: Cache, area: str, shape: Any, key: str, answer: Callable[[], T]) -> T:
    """An answer that never changes, kept for all machines that share the cache."""
    note = cache.shared / area / f"{key}.json"
    with contextlib.suppress(TokenloomError):  # missing, damaged or unreadable
        return unseal(note, shape)[0]
    found = answer()
    note.write_note(seal(found)[0])
    return found
