"""Logs the data files that a user's function opens, so that a later run can tell whether they have changed."""

import contextlib
import contextvars
import functools
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from tokenloom.user_code.source_files import is_library_file

_SYSTEM_FOLDERS = ("/dev/", "/proc/", "/sys/")
_ABSENT = "absent"
_active_log: contextvars.ContextVar["ReadLog | None"] = contextvars.ContextVar("active_log", default=None)


class _FirstRead(NamedTuple):
    """A file as it was when the function first opened it."""

    size_and_mtime: list[int] | None
    content_hash: str


class ReadLog:
    """An append-only log of the files that one function has opened for reading, each with its content at that time.

    A cache key is needed before the function runs, when nobody knows what it will read. So a file enters the key only
    once it differs from its first entry here. Equal keys then mean that every file that was read is the same.
    """

    def __init__(self, path: Path, may_create: bool = True) -> None:
        """Without `may_create`, nothing is logged where the cache is missing, as it is on another machine."""
        self.path = path
        self.may_create = may_create
        self._written: set[str] = set()
        self._first_reads: dict[str, _FirstRead] = {}
        with contextlib.suppress(FileNotFoundError), path.open("rb") as lines:
            for line in lines:
                with contextlib.suppress(ValueError):  # cut short by a crash
                    file, size_and_mtime, content_hash = json.loads(line)
                    self._first_reads.setdefault(file, _FirstRead(size_and_mtime, content_hash))

    def changed_files(self) -> dict[str, str]:
        """The present hash of each logged file whose content is not what it first was."""
        changed = {}
        for file, first in self._first_reads.items():
            if _size_and_mtime(file) != first.size_and_mtime and (now := _content_hash(file)) != first.content_hash:
                changed[file] = now
        return changed

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Logs what this thread opens through Python inside the block."""
        _install_audit_hook()
        token = _active_log.set(self)
        try:
            yield
        finally:
            _active_log.reset(token)

    def add(self, file: str, flags: int) -> None:
        """Notes a call of `open`. A relative path stays relative, as it will be for the function's next run."""
        if file in self._first_reads or file in self._written:
            return
        if flags & (os.O_WRONLY | os.O_CREAT):  # the function's own log or scratch file
            self._written.add(file)
            return
        absolute = os.path.abspath(file)
        is_code = file.endswith((".py", ".pyc")) or is_library_file(absolute)
        if is_code or absolute.startswith(_SYSTEM_FOLDERS):
            return
        first = _FirstRead(_size_and_mtime(file), _content_hash(file))
        if self.path.parent.parent.is_dir() or self.may_create:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a") as log:
                log.write("\n" + json.dumps([file, *first]))
        self._first_reads[file] = first


@functools.cache
def _install_audit_hook() -> None:
    """Python cannot remove such a hook, so only a process that runs user code gets it."""
    sys.addaudithook(_on_audit_event)


def _on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or (log := _active_log.get()) is None:
        return
    file, _, flags = arguments
    if isinstance(file, int):  # a descriptor, whose own opening was seen
        return
    token = _active_log.set(None)  # the log opens files too
    try:
        log.add(os.fsdecode(file), flags)
    finally:
        _active_log.reset(token)


def _size_and_mtime(file: str) -> list[int] | None:
    try:
        status = os.stat(file)
    except (OSError, ValueError):
        return None
    return [status.st_size, status.st_mtime_ns]


def _content_hash(file: str) -> str:
    if not os.path.isfile(file):  # reading a pipe would take its data from the function
        return _ABSENT
    state = xxhash.xxh3_128()
    try:
        with open(file, "rb") as reader:
            while data := reader.read(1 << 20):
                state.update(data)
    except OSError:
        return _ABSENT
    return state.hexdigest()
