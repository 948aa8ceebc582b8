"""Remembers what was learned by reading a file, for as long as its inode, size, mtime and ctime stay the same."""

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
from tokenloom.errors import TokenloomError, changed_while_read
from tokenloom.hashing import digest
from tokenloom.read import InputFile
from tokenloom.storage.hub_memory import HubMemory, Listing
from tokenloom.storage.publish import write_note
from tokenloom.store.checksummed_json import seal, unseal

T = TypeVar("T")
Signature = tuple[int, int, int, int]
Scan = tuple[int, int, int, str]
Entries = dict[str, tuple[Signature, dict[str, Any]]]
# Clocks of file systems tick as slowly as this. A file changed within the last tick could change again unseen.
SETTLED_NS = 2_000_000_000
_hub_memories: dict[int, HubMemory] = {}


def signature(file: InputFile) -> Signature:
    try:
        status = os.stat(file.path)
    except OSError as error:
        raise TokenloomError(f"{file.name}: cannot be read ({error.strerror}). Check the path.") from None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def check_unchanged(file: InputFile, before: Signature) -> None:
    if signature(file) != before or before[1] != file.size:
        raise changed_while_read(file.name)


class Memo:
    """One small file for each folder of inputs. Losing it only costs time."""

    def __init__(self, cache: Cache) -> None:
        self._cache, self._lock = cache, threading.Lock()
        self._folders: dict[str, Entries] = {}
        self._changed: set[str] = set()

    def _path(self, folder: str) -> Path:
        return self._cache.root / "memos" / f"{digest(folder)}.json"

    def recall(self, file: InputFile, now: Signature, question: str, answer: Callable[[], Any]) -> Any:
        folder, name = os.path.split(file.path)
        name = ascii(name)
        with self._lock:
            if folder not in self._folders:
                try:
                    self._folders[folder] = msgspec.json.decode(self._path(folder).read_bytes(), type=Entries)
                except (OSError, ValueError, msgspec.DecodeError):
                    self._folders[folder] = {}
        then, answers = self._folders[folder].get(name, (None, {}))
        if then != now:
            answers = {}
        if question not in answers:
            settled = time.time_ns() - now[3] > SETTLED_NS
            answers = answers | {question: answer()}
            check_unchanged(file, now)
            if settled:
                self._folders[folder][name] = now, answers
                self._changed.add(folder)
        return answers[question]

    def recall_shared(self, content: str, question: str, answer: Callable[[], Scan]) -> Scan:
        """For a remote input, which no machine that shares the cache should download to learn this again."""
        return _recall_shared(self._cache, "scans", Scan, digest(content, question), answer)

    def save(self) -> None:
        for folder in self._changed:
            write_note(self._path(folder), msgspec.json.encode(self._folders[folder]))
        self._changed.clear()


def hub_memory(cache: Cache) -> HubMemory:
    """What the Hub has said to those who hold this very object, which is made anew for each opening of a recipe."""
    if id(cache) not in _hub_memories:
        # A copy, or the memory would keep the object alive.
        keep = functools.partial(_recall_shared, dataclasses.replace(cache), "listings", Listing)
        _hub_memories[id(cache)] = HubMemory(keep)
        weakref.finalize(cache, _hub_memories.pop, id(cache), None)
    return _hub_memories[id(cache)]


def _recall_shared(cache: Cache, area: str, shape: Any, key: str, answer: Callable[[], T]) -> T:
    """An answer that never changes, kept for all machines that share the cache."""
    place = cache.shared / area / f"{key}.json"
    with contextlib.suppress(TokenloomError):  # missing, damaged or unreadable
        return unseal(place, shape)[0]
    found = answer()
    content, _ = seal(found)
    if isinstance(place, Path):
        write_note(place, content)
        return found
    with contextlib.suppress(OSError, TokenloomError), cache.scratch(key) as folder:
        (folder / place.name).write_bytes(content)
        place.upload(folder / place.name)
    return found
