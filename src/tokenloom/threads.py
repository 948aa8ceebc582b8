"""Work that goes on beside its caller."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


def aside(name: str, function: Callable[..., T], *arguments: Any) -> Future[T]:
    """Makes one call on a thread of its own, and returns at once."""
    pool = ThreadPoolExecutor(1, f"tokenloom-{name}")
    future = pool.submit(function, *arguments)
    pool.shutdown(wait=False)
    return future
