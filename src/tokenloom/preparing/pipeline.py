"""The interface between the shard builder and the work that fills shards."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from tokenloom.preparing.tasks import Task
from tokenloom.store.shard import Shard, ShardWriter

T = TypeVar("T")


class Meter(Protocol):
    """Shows or reports progress."""

    def advance(self, size: int) -> None: ...

    def close(self) -> None: ...


class Stopped(Exception):
    """Another task failed, or the user interrupted."""


@dataclass(frozen=True, kw_only=True)
class BuildContext:
    """What a pipeline knows of the run of the builder that it serves."""

    size: int
    """About how many bytes all of its tasks will read."""
    cores: int | None
    """None for all that this process may use."""
    meter: Meter
    stop: threading.Event = field(default_factory=threading.Event)

    def check_stop(self) -> None:
        if self.stop.is_set():
            raise Stopped


@dataclass(frozen=True, kw_only=True)
class Piece(Generic[T]):
    """Some consecutive documents of a task, ready to be written. A shard ends only between two pieces."""

    content: T
    size: int
    """What it counts towards the pipeline's `shard_size`."""
    progress: int
    chunks: int = 0
    """The chunks of input that it used up. A shard records their total, so that its task can be resumed."""
    lines: int = 0


class Pipeline(ABC, Generic[T]):
    """Turns tasks into pieces, and pieces into the arrays of shards."""

    def __init__(self, shard_size: int, threads: int = 1) -> None:
        self.shard_size = shard_size
        """A shard ends with the piece that takes it to this size."""
        self.threads = threads
        """How many tasks to run at once."""
        self.engines: set[str] = set()
        """The tokenizer engines that have been used so far."""

    @abstractmethod
    def pieces(self, task: Task, finished: list[Shard]) -> Generator[Piece[T]]:
        """The task's pieces in order, after those that its `finished` shards hold."""

    @abstractmethod
    def write(self, task: Task, contents: Iterator[T], writer: ShardWriter) -> None:
        """Writes the contents of one shard's pieces, of which there may be none."""

    @abstractmethod
    def close(self) -> None:
        """Ends any workers."""
