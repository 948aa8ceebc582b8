"""Where the steps of assembling a store run that look at each shard."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

from tokenloom.preparing.job import Job

T = TypeVar("T")
R = TypeVar("R")


class Spread(Protocol):
    """Yields `function(job, item, common)` for each item, in order. On a cluster the job is its `for_cluster` copy."""

    def __call__(
        self, job: Job, function: Callable[[Job, T, Any], R], items: Sequence[T], common: Any = None
    ) -> Iterator[R]: ...


def in_this_process(
    job: Job, function: Callable[[Job, T, Any], R], items: Sequence[T], common: Any = None
) -> Iterator[R]:
    return (function(job, item, common) for item in items)
