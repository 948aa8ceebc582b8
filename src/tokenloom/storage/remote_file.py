"""An input file behind a URL. Every read checks that the server still has the version that was listed."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import BinaryIO, ClassVar, TypeVar, cast

from tokenloom.storage.input_file import InputFile, Memo
from tokenloom.storage.ranged import RangedFile
from tokenloom.storage.remote import NoRanges, Stat, Url
from tokenloom.storage.temporary_copy import TemporaryCopy

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class RemoteFile(InputFile):
    """One version of a remote file. It is read by ranges where the server allows it, and else from a temporary copy."""

    url: Url
    stat: Stat
    copy: TemporaryCopy = field(compare=False, repr=False)

    parallel_requests: ClassVar[int] = Url.parallel_requests

    @classmethod
    def of(cls, url: Url, stat: Stat) -> "RemoteFile":
        return cls(str(url), str(url), stat.size or 0, url=url, stat=stat, copy=TemporaryCopy(url, stat))

    @property
    def size_is_known(self) -> bool:
        return self.stat.size is not None

    def open(self, until: int | None = None) -> BinaryIO:
        return cast(BinaryIO, RangedFile(self._read, self.size, until))

    def _read(self, start: int, stop: int) -> bytes:
        if not self.copy.ranges_failed:
            try:
                return self.url.read(start, stop, self.stat)
            except FileNotFoundError:
                raise self.url.changed() from None
            except NoRanges:
                self.copy.ranges_failed = True
        with open(self.copy.path(), "rb") as file:
            file.seek(start)
            return file.read(stop - start)

    def may_divide(self, named_as_archive: bool) -> bool:
        return self.stat.divisible and not named_as_archive

    def for_reading(self, twice: bool) -> InputFile:
        if self.stat.divisible and not twice:
            return self
        path = self.copy.path()
        return InputFile(path, self.name, os.path.getsize(path))

    def release(self) -> None:
        if not self.copy.ranges_failed:  # or else the file's other portions need the copy too
            self.copy.remove()

    def identify(self, memo: Memo | None = None) -> str:
        """What the service says of the content, or failing that the checksum that it would have on a disk."""
        return self.stat.content or self.checksum()

    def identify_part(self, label: bytes, hash_part: Callable[[], bytes]) -> bytes:
        return b"%b %b" % (self.identify().encode(), label)  # hashing the part would download it twice

    def recall(self, memo: Memo, question: str, answer: Callable[[], T]) -> T:
        return memo.by_content(self.identify(), question, answer)

    def checksum(self) -> str:
        return self.copy.checksum()

    def check_unchanged(self) -> None:
        """Each read has checked that already."""

    def as_seen_by(self, worker: str) -> InputFile:
        return self
