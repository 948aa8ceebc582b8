"""An input file as it was when it was listed: how to open it, identify its content and notice a change."""

import io
import os
import stat
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, BinaryIO, ClassVar, NamedTuple, Protocol, TypeVar

import xxhash

from tokenloom.errors import TokenloomError, changed_while_read

T = TypeVar("T")
# A file up to this size is read in three system calls. Each gives up the GIL, and `open` makes several more.
_SMALL_BYTES = 256 << 10


class Signature(NamedTuple):
    """The parts of a local file's status that change when it is written to or replaced."""

    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int

    @classmethod
    def of(cls, status: os.stat_result) -> "Signature":
        return cls(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class Memo(Protocol):
    """Keeps the answers to questions that take a read of a file."""

    def by_signature(self, file: "InputFile", question: str, answer: Callable[[], Any]) -> Any:
        """The answer for as long as the file keeps its signature."""

    def by_content(self, content: str, question: str, answer: Callable[[], Any]) -> Any:
        """The answer for this content, on every machine that shares the cache."""


@dataclass(frozen=True)
class InputFile:
    """One version of a file. These methods serve one on this machine, and RemoteFile overrides them."""

    path: str
    """An absolute path, or a URL without its secrets."""
    name: str
    """How messages and stores show it."""
    size: int
    """0 unless `size_is_known`."""
    signature: Signature = field(default=Signature(0, 0, 0, 0), compare=False)

    parallel_requests: ClassVar[int] = 1
    """How many threads are worth using to look into many such files."""

    @staticmethod
    def at(path: str, name: str) -> "InputFile":
        """The local file as it is now."""
        try:
            status = os.stat(path)
        except OSError as error:
            raise TokenloomError(
                f"{name}: cannot be read ({error.strerror}). Check its link and permissions."
            ) from None
        if not stat.S_ISREG(status.st_mode):
            raise TokenloomError(f"{name}: is a pipe or a device, which cannot be read twice. Save its data to a file.")
        return InputFile(path, name, status.st_size, Signature.of(status))

    @property
    def size_is_known(self) -> bool:
        return True

    def open(self, until: int | None = None) -> BinaryIO:
        """A seekable stream. `until` says that it will be read straight on to that offset."""
        data = self._read_if_small()
        return open(self.path, "rb") if data is None else io.BytesIO(data)

    def _read_if_small(self) -> bytes | None:
        """All its bytes. None if it is large, or if one read does not give the size that it was listed with."""
        if self.size > _SMALL_BYTES:
            return None
        descriptor = os.open(self.path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        try:
            data = os.read(descriptor, self.size + 1)
        finally:
            os.close(descriptor)
        return data if len(data) == self.size else None

    def may_divide(self, named_as_archive: bool) -> bool:
        """Whether it is worth looking into the file to see if its portions can be read independently."""
        return True

    def for_reading(self, twice: bool) -> "InputFile":
        """The file to read all records from: itself, or a temporary local copy where that is cheaper or safer."""
        return self

    def release(self) -> None:
        """Removes a temporary copy, once a task has read the file."""

    def identify(self, memo: Memo) -> str:
        """Text that is equal for two files only if their bytes are."""
        return memo.by_signature(self, "content", self.checksum)

    def identify_part(self, label: bytes, hash_part: Callable[[], bytes]) -> bytes:
        """Bytes that stand for the part of the file that `label` names, and that `hash_part` would read and hash."""
        return hash_part()

    def recall(self, memo: Memo, question: str, answer: Callable[[], T]) -> T:
        """`answer()`, which reads the file, unless the memo has it for this version."""
        return memo.by_signature(self, question, answer)

    def checksum(self) -> str:
        """Reads the whole file, and returns its XXH3-128."""
        hasher = xxhash.xxh3_128()
        try:
            if (data := self._read_if_small()) is not None:
                return xxhash.xxh3_128_hexdigest(data)
            buffer = memoryview(bytearray(min(self.size + 1, 1 << 20)))
            with open(self.path, "rb", buffering=0) as stream:
                while size := stream.readinto(buffer):
                    hasher.update(buffer[:size])
        except OSError as error:
            raise TokenloomError(f"{self.name}: cannot be read ({error.strerror}). Check its rights.") from None
        return hasher.hexdigest()

    def check_unchanged(self) -> None:
        """Raises if what was read since the file was listed may be of another version."""
        if InputFile.at(self.path, self.name).signature != self.signature:
            raise changed_while_read(self.name)

    def as_seen_by(self, worker: str) -> "InputFile":
        """The same file after it was sent to another machine. `worker` names that machine in messages."""
        if not os.path.exists(self.path):
            raise TokenloomError(
                f"{self.name}: {worker} has no {self.path}. "
                "Put the files in a folder that every node mounts at the same path, or on object storage."
            )
        here = InputFile.at(self.path, self.name).signature
        if here[1:] != self.signature[1:]:  # each mount may number its inodes in its own way
            raise TokenloomError(
                f"{changed_while_read(self.name)} If {worker} has a copy of its own, share one file instead."
            )
        return replace(self, signature=here)
