"""The fsspec clients behind URLs, with time limits on every call."""

import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from tokenloom.errors import TokenloomError
from tokenloom.storage.urls import Transient, patience, shown

PIECE_BYTES = 1 << 20
_PACKAGES = {"s3": "s3fs", "s3a": "s3fs", "http": "aiohttp requests", "https": "aiohttp requests"}
# A forked child that let go of its parent's clients would close their connections, through a selector that the two
# share, and the parent's next requests would wait for their time limit.
_clients: dict[int, Any] = {}


class ConnectionLost(Transient):
    """The body of an answer stopped before its end."""

    def __init__(self) -> None:
        super().__init__("the answer broke off")


def socket_timeout() -> float:
    """Seconds for which one connection may be silent."""
    return max(1.0, min(30.0, patience() / 2))


def filesystem(url: str) -> tuple[Any, str]:
    """The file system and the path in it. Endpoints and credentials come from each client's own settings."""
    import fsspec

    protocol = url.partition("://")[0].lower()
    options: dict[str, Any] = {}
    if protocol in ("s3", "s3a"):
        # The client's own retries are turned off: they would multiply ours, and outlast the patience.
        wait = socket_timeout()
        limits = {"connect_timeout": wait, "read_timeout": wait, "retries": {"total_max_attempts": 1}}
        own = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        options = {"config_kwargs": limits | {"max_pool_connections": 32} | own, "use_listings_cache": False}
    elif protocol in ("http", "https"):
        own = fsspec.config.conf.get(protocol, {}).get("client_kwargs", {})
        options = {"client_kwargs": {"trust_env": True, "requote_redirect_url": False} | own}
    try:
        system, path = fsspec.core.url_to_fs(url, **options)
    except ImportError as error:
        packages = _PACKAGES.get(protocol)
        remedy = f"Run: pip install {packages}" if packages else f"{error}."
        raise TokenloomError(f"{shown(url)}: {protocol}:// needs a package that is not installed. {remedy}") from None
    except ValueError as error:
        raise TokenloomError(f"{shown(url)}: cannot be used ({error}). Check the URL.") from None
    if protocol in ("s3", "s3a"):
        system.retries = 1
    if getattr(system, "async_impl", False):
        _clients[id(system)] = system
    return system, path


def time_limit(system: Any, size: int = 0) -> dict[str, float]:
    """Keyword arguments that end one call of a file system that moves this many bytes, however it stalls."""
    return {"timeout": max(1.0, patience() / 2) + size / 250_000} if getattr(system, "async_impl", False) else {}


def read_body(system: Any, read: Callable[[int], Awaitable[bytes]]) -> Iterator[bytes]:
    """The pieces that an asynchronous `read(size)` gives. If the connection breaks, those that came are given first."""
    from fsspec.asyn import sync

    async def gather(pieces: list[bytes]) -> bool:
        """Reads up to a second's worth, as each trip to the client's thread has a cost. Returns whether more follow."""
        room = 4 * PIECE_BYTES
        deadline = time.monotonic() + 1
        while piece := await read(PIECE_BYTES):
            pieces.append(piece)
            room -= len(piece)
            if room <= 0 or time.monotonic() > deadline:
                return True
        return False

    limit = time_limit(system, PIECE_BYTES)
    more = True
    while more:
        pieces: list[bytes] = []
        try:
            more = sync(system.loop, gather, pieces, **limit)
        except Exception:  # each client has exceptions of its own
            yield from pieces.copy()
            raise ConnectionLost from None
        yield from pieces
