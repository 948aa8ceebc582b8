"""Retries requests to URLs and keeps secrets out of their errors, so that an outage ends in a message, not a hang."""

import contextlib
import logging
import os
import random
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NoReturn, TypeVar

from tokenloom.errors import TokenloomError, printable

if TYPE_CHECKING:
    from tenacity import RetryCallState

T = TypeVar("T")
_URL = re.compile(r"[A-Za-z][\w+.-]+://")
_USUAL_PATIENCE = 120.0
# Waits that a server asks for may add up to this many times the patience: by default, two of the Hub's 300 s windows.
_ASKED_PATIENCES = 5
_NOTICED_SECONDS = 5
# One quota in a RateLimit header that is used up, such as "api";r=0;t=55.
_USED_UP = re.compile(r";\s*r\s*=\s*0\s*;\s*t\s*=\s*(\d{1,9})")


class Unreachable(TokenloomError):
    """The server fails or refuses."""


class Refused(Unreachable):
    """The credentials do not allow it."""


class Transient(OSError):
    """What arrived is not what was asked for. Asking again may help."""


def is_url(text: object) -> bool:
    return isinstance(text, str) and bool(_URL.match(text))


def shown(url: str) -> str:
    """The URL without a password or a query, either of which may be a secret."""
    if url.lower().startswith("http"):
        return re.sub(r"^(\w+://)[^/]*@", r"\1", re.split(r"[?#]", url)[0])
    return re.sub(r"(?<=://)[^/@]*:[^@]*@|\?[\w-]+=.*", "", url)  # here a lone ? belongs to a glob


def refuse_credentials(url: str) -> None:
    """For services whose clients read credentials only from their own settings."""
    if shown(url) != url:
        raise TokenloomError(f"{shown(url)}: credentials cannot be given in this URL. Set them in the environment.")


def patience() -> float:
    """Seconds for which a failing request is tried again."""
    chosen = os.environ.get("TOKENLOOM_PATIENCE") or _USUAL_PATIENCE
    try:
        if 0 < float(chosen) < 1e9:
            return float(chosen)
    except ValueError:
        pass
    raise TokenloomError(f"TOKENLOOM_PATIENCE should be a number of seconds above 0 (got {chosen!r}).")


def retried(url: str, attempt: Callable[[], T]) -> T:
    """Tries with backoff until the patience is used up. Only FileNotFoundError is left to the caller."""
    import tenacity

    policy = _Policy(url)
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_is_transient),
        wait=policy.pause,
        stop=policy.is_over,
        before_sleep=policy.note_pause,
        retry_error_callback=policy.give_up,
    )
    try:
        return retrying(attempt)
    except Exception as error:  # each client has exceptions of its own
        if _is_refusal(error):
            raise Refused(f"{shown(url)}: access is refused ({cause_of(error)}). Check the credentials.") from None
        raise


class _Policy:
    """How long one request pauses between tries, and when it gives up."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._patience = patience()
        self._waited = 0.0
        """Seconds that the server asked for. They do not count against the patience."""

    def pause(self, state: "RetryCallState") -> float:
        # Both pauses are random, so that ranks do not all come back at once, even those that seed `random` alike.
        share = random.SystemRandom().uniform(0.5, 1)
        if asked := _asked_wait(_error(state)):
            return asked + share * min(asked, 2)
        return share * min(0.05 * 2 ** min(state.attempt_number - 1, 8), 8)

    def is_over(self, state: "RetryCallState") -> bool:
        if asked := _asked_wait(_error(state)):
            return self._waited + asked > _ASKED_PATIENCES * self._patience
        spent = (state.seconds_since_start or 0) - self._waited
        return state.attempt_number > 1 and spent + state.upcoming_sleep > self._patience

    def note_pause(self, state: "RetryCallState") -> None:
        asked = _asked_wait(_error(state))
        self._waited += asked
        if asked >= _NOTICED_SECONDS:
            message = f"{shown(self._url)}: waiting {asked:.0f} s for the server's rate limit."
            logging.getLogger("tokenloom").warning(printable(message))

    def give_up(self, state: "RetryCallState") -> NoReturn:
        error = _error(state)
        if asked := _asked_wait(error):
            problem = f"the server asks to wait {asked:.0f} s more ({cause_of(error)}). Run again or resume after that."
        else:
            problem = (
                f"still failing after {state.attempt_number} tries ({cause_of(error)}). Check the server and the "
                "network, then run again or resume."
            )
        # Not chained: the client's own message may hold the whole URL.
        raise Unreachable(
            f"{shown(self._url)}: {problem} TOKENLOOM_PATIENCE sets how many seconds to keep trying."
        ) from None


def _error(state: "RetryCallState") -> BaseException:
    error = state.outcome.exception() if state.outcome else None
    assert error is not None
    return error


def _is_transient(error: BaseException) -> bool:
    """Whether another try could succeed."""
    if not isinstance(error, Exception) or isinstance(error, TokenloomError):
        return False
    return not _is_missing(error) and not _is_refusal(error)


def _is_missing(error: BaseException) -> bool:
    if not isinstance(error, FileNotFoundError):
        return False
    # For HTTP, fsspec also reports a server that fails, or cannot be reached, as a file that is not there.
    if (status := status_of(error)) is not None:
        return status in (404, 410)
    return isinstance(error.__cause__, FileNotFoundError) or not isinstance(error.__cause__, OSError)


def _is_refusal(error: BaseException) -> bool:
    if isinstance(error, TokenloomError):
        return False
    return isinstance(error, PermissionError) or status_of(error) in (401, 403) or "Credential" in type(error).__name__


def cause_of(error: BaseException) -> str:
    """The first line of a client's message, without the secrets of any URL in it."""
    line = str(error.__cause__ or error).strip().partition("\n")[0]
    return re.sub(r"\?\S+|(?<=://)[^/\s]*@", "", line)[:200] or type(error).__name__


def status_of(error: BaseException) -> int | None:
    """The HTTP status behind a client's error."""
    return _response(error)[0]


def _response(error: BaseException) -> tuple[int | None, Mapping[str, str]]:
    """The status and headers. aiohttp has them on the error; httpx and requests have them on its response."""
    for one in (error, error.__cause__):
        for holder, name in ((one, "status"), (getattr(one, "response", None), "status_code")):
            if isinstance(status := getattr(holder, name, None), int):
                return status, getattr(holder, "headers", None) or {}
    return None, {}


def _asked_wait(error: BaseException) -> float:
    """The seconds after which the server says to come back, or 0."""
    status, headers = _response(error)
    if status not in (429, 503):
        return 0
    waits = [float(seconds) for seconds in _USED_UP.findall(headers.get("RateLimit", ""))]
    after = headers.get("Retry-After", "").strip()
    if after.isdecimal():
        waits.append(float(after))
    elif after:
        from email.utils import parsedate_to_datetime as parse

        with contextlib.suppress(ValueError, TypeError):
            waits.append((parse(after) - parse(headers.get("Date", ""))).total_seconds())
    return max([0, *waits])
