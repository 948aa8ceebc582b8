"""The interface of a file or a folder, whether it is on this machine or behind a URL."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path

from tokenloom.arrays import Array
from tokenloom.errors import TokenloomError
from tokenloom.storage.downloads import Downloads


class NotLocal(TokenloomError):
    """A URL was given where only a path will do."""


class Location(ABC):
    """A file or a folder, which need not exist. `str` gives a form without secrets, for messages.

    Reading a missing file raises FileNotFoundError. Requests to a server are retried, and end in a TokenloomError.
    """

    mappable: bool
    """Whether its files are memory-mapped where they are. If not, they are first fetched into `downloads`."""
    counts_requests: bool = False
    """Whether its server has a rate limit that a request on the off chance should not use up."""
    parallel_requests: int
    """How many threads are worth using to ask about many files."""

    @property
    @abstractmethod
    def text(self) -> str:
        """What `locate` turns into this location again. It may hold a secret."""

    @property
    @abstractmethod
    def name(self) -> str:
        """The last component."""

    @property
    @abstractmethod
    def downloads(self) -> Downloads:
        """Where this machine keeps what it fetches from a location that is not `mappable`."""

    @abstractmethod
    def __truediv__(self, name: str) -> "Location": ...

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Location) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self}>"

    @abstractmethod
    def as_path(self, refusal: str = "is not on this machine.") -> Path:
        """Its path in the file system. Without one, raises NotLocal with this message."""

    # Listing

    @abstractmethod
    def children(self) -> list["Location"]:
        """The files and folders directly inside, sorted. Empty for a missing folder, and on a web server."""

    @abstractmethod
    def is_file(self) -> bool:
        """Whether a file has exactly this name. An outage is an error, and never a no."""

    @abstractmethod
    def size(self) -> int:
        """The file's size in bytes."""

    @abstractmethod
    def require_inside(self, *patterns: str) -> None:
        """Raises if something at or under these relative paths is a pipe, a device or a link out of this folder."""

    # Reading

    @abstractmethod
    def read_bytes(self) -> bytes:
        """The whole file."""

    @abstractmethod
    def read(self, start: int, stop: int) -> bytes:
        """A range of the file, or less of it where the file ends early."""

    @abstractmethod
    def pieces(self, start: int = 0) -> Iterator[bytes]:
        """The file from an offset to its end, a bounded amount at a time."""

    @abstractmethod
    def download(self, target: Path) -> None:
        """Copies the file to a path."""

    @abstractmethod
    def read_cached(self, name: str, is_sound: Callable[[bytes], bool]) -> bytes:
        """As `read_bytes`, for a file that never changes. A machine fetches it once, and keeps it under `name`."""

    @abstractmethod
    def map(self, header: bytes, size: int, checksum: Callable[[], str]) -> Array:
        """A read-only memory map of the `size` bytes that follow `header`. Raises Mismatch if the file has others.

        A file that is mapped in place is checked by its size and header, and a download by its XXH3-128 `checksum`.
        """

    # Writing

    @abstractmethod
    def is_published(self) -> bool:
        """Whether this folder is there, and complete."""

    @abstractmethod
    def publish(self, folder: Path) -> None:
        """Makes a finished local folder appear here, whole or not at all.

        If another process was first, its folder stays: a name is only ever given to one content.
        """

    @abstractmethod
    def withdraw(self, trash: Path) -> None:
        """Undoes `publish`, so that no reader finds half of the folder. `trash` is a folder for temporary files."""

    @abstractmethod
    def draft(self) -> AbstractContextManager["Location"]:
        """For a folder too large to `publish` at once: yields where to write its parts, each through `staged`.

        The folder counts as published only after the last part.
        """

    @abstractmethod
    def staged(self) -> AbstractContextManager[Path]:
        """For a part of a draft: yields the path of a folder to make and fill, whose files then end up here."""

    @abstractmethod
    def is_vacant(self, parts: str) -> bool:
        """Whether it is missing, empty, or an interrupted draft with only names that match the regex `parts`."""

    @abstractmethod
    def write_note(self, data: bytes) -> None:
        """Replaces a small file that only saves time. A failure is ignored."""
