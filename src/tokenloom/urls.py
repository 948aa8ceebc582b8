"""Reaches URLs through fsspec, with time limits and retries, so that an outage ends in a message, not a hang."""

import os
import random
import re
import time
from collections.abc import Callable
from typing import Any, TypeVar

from tokenloom.errors import TokenloomError

T = TypeVar("T")
_URL = re.compile(r"[A-Za-z][\w+.-]+://")
_USUAL_PATIENCE = 120.0
_PACKAGES = {"s3": "s3fs", "s3a": "s3fs", "http": "aiohttp requests", "https": "aiohttp requests"}
# A forked child that let go of its parent's clients would close their connections, through a selector that the two
# share, and the parent's next requests would wait for their time limit.
_clients: dict[int, Any] = {}


class Unreachable(TokenloomError):
    """The server fails or refuses."""


class Refused(Unreachable):
    """The credentials do not allow it."""


class Transient(OSError):
    """What arrived is not what was asked for. Asking again may help."""


def is_url(text: object) -> bool:
    return isinstance(text, str) and bool(_URL.match(text))


def shown(url: str) -> str:
    """Without a password or a query, either of which may be a secret."""
    if url.lower().startswith("http"):
        return re.sub(r"^(\w+://)[^/]*@", r"\1", re.split(r"[?#]", url)[0])
    return re.sub(r"(?<=://)[^/@]*:[^@]*@|\?[\w-]+=.*", "", url)  # here a lone ? belongs to a glob


def patience() -> float:
    """Seconds for which a failing request is tried again."""
    chosen = os.environ.get("TOKENLOOM_PATIENCE") or _USUAL_PATIENCE
    try:
        if 0 < float(chosen) < 1e9:
            return float(chosen)
    except ValueError:
        pass
    raise TokenloomError(f"TOKENLOOM_PATIENCE should be a number of seconds above 0 (got {chosen!r}).")


def filesystem(url: str) -> tuple[Any, str]:
    """The file system and the path in it. Endpoints and credentials come from each client's own settings."""
    import fsspec

    protocol, options = url.partition("://")[0].lower(), dict[str, Any]()
    if protocol in ("s3", "s3a"):
        # The client's own retries are turned off: they would multiply ours, and outlast the patience.
        wait = max(1.0, min(30.0, patience() / 2))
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


def retried(url: str, attempt: Callable[[], T]) -> T:
    """Tries with backoff until the patience is used up. Only FileNotFoundError is left to the caller."""
    deadline, pause, tries = time.monotonic() + patience(), 0.05, 0
    while True:
        try:
            return attempt()
        except TokenloomError:
            raise
        except Exception as error:  # each client has exceptions of its own
            status = _status(error)
            # For HTTP, fsspec also reports a server that cannot be reached as a file that is not there.
            if isinstance(error, FileNotFoundError) and (status in (404, 410) or not _is_outage(error, status)):
                raise
            cause = re.sub(
                r"\?\S+|(?<=://)[^/\s]*@", "", str(error.__cause__ or error).splitlines()[0] if str(error) else ""
            )
            cause = cause[:200] or type(error).__name__
            if isinstance(error, PermissionError) or status in (401, 403) or "Credential" in type(error).__name__:
                raise Refused(f"{shown(url)}: access is refused ({cause}). Check the credentials.") from None
            tries += 1
            if tries > 1 and time.monotonic() + pause > deadline:
                raise Unreachable(
                    f"{shown(url)}: still failing after {tries} tries ({cause}). Check the server and the network, "
                    "then run again or resume. TOKENLOOM_PATIENCE sets how many seconds to keep trying."
                ) from None  # the client's own message may hold the whole URL
        time.sleep(pause * random.SystemRandom().uniform(0.5, 1))  # so that ranks do not all come back at once
        pause = min(2 * pause, 8)


def _status(error: BaseException) -> int | None:
    for one in (error, error.__cause__):
        status = getattr(one, "status", None) or getattr(getattr(one, "response", None), "status_code", None)
        if isinstance(status, int):
            return status
    return None


def _is_outage(error: BaseException, status: int | None) -> bool:
    cause = error.__cause__
    return status is not None or (isinstance(cause, OSError) and not isinstance(cause, FileNotFoundError))
