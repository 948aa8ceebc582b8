"""Remembers what was learned by reading a file, for as long as its inode, size, mtime and ctime stay the same."""

import contextlib
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from tokenloom.errors import TokenloomError, changed_while_read
from tokenloom.hashing import digest
from tokenloom.read import InputFile
from tokenloom.store.cache import Cache
from tokenloom.store.publish import write_note

Signature = tuple[int, int, int, int]
Scan = tuple[int, int, int, str]
Entries = dict[str, tuple[Signature, dict[str, Any]]]
# Clocks of file systems tick as slowly as this. A file changed within the last tick could change again unseen.
SETTLED_NS = 2_000_000_000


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
        place = self._cache.shared / "scans" / f"{digest(content, question)}.json"
        with contextlib.suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode(place.read_bytes(), type=Scan)
        found = answer()
        if isinstance(place, Path):
            write_note(place, msgspec.json.encode(found))
            return found
        with contextlib.suppress(OSError, TokenloomError), self._cache.scratch("scan") as folder:
            (folder / place.name).write_bytes(msgspec.json.encode(found))
            place.upload(folder / place.name)
        return found

    def save(self) -> None:
        for folder in self._changed:
            write_note(self._path(folder), msgspec.json.encode(self._folders[folder]))
        self._changed.clear()
