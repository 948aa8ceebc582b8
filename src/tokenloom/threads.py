"""Runs a function in the background."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


def aside(name: str, function: Callable[..., T], *arguments: Any) -> Future[T]:
    """Starts `function(*arguments)` on a new thread named after `name`, and returns its future at once."""
    pool = ThreadPoolExecutor(1, f"tokenloom-{name}")
    future = pool.submit(function, *arguments)
    pool.shutdown(wait=False)
    return future
