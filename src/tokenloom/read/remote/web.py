"""Files on web servers. The session and its settings are fsspec's; the requests are made here, since fsspec neither
checks that an answer is the range that was asked for nor says which version it is of."""

import contextlib
import re
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import parse_qsl, quote, urlsplit

from tokenloom.errors import TokenloomError
from tokenloom.hashing import digest
from tokenloom.read.remote.base import PIECE_BYTES, NoRanges, Remote, read_body
from tokenloom.urls import Transient, filesystem, patience, retried, shown, time_limit

# The parts of a query that grant access for a while, and do not say which file is meant.
_SIGNING = re.compile(
    r"(?i)x-amz-.*|x-goog-.*|awsaccesskeyid|googleaccessid|signature|expires|policy|key-pair-id"
    r"|(access_)?token|api_?key|sig|se|st|sp|sv|sr|spr|sk(oid|tid|t|e|s|v)"
)
# Last-Modified counts whole seconds, so a file younger than this could change again unseen.
_SETTLED_SECONDS = 2


class Refusal(OSError):
    """An HTTP error, without the URL and its secrets."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(f"HTTP {status} {reason}".strip())
        self.status = status


@dataclass(frozen=True)
class Answer:
    status: int
    headers: Mapping[str, str]
    body: Iterator[bytes]

    @property
    def size(self) -> int | None:
        """Of the whole file."""
        header = "Content-Length" if self.status == 200 else "Content-Range"
        size = self.headers.get(header, "").rpartition("/")[2]
        return int(size) if size.isdecimal() else None


@contextlib.contextmanager
def request(method: str, url: str, headers: Mapping[str, str]) -> Iterator[Answer]:
    """One try. A redirect to another host does not carry the Authorization header along."""
    system, _ = filesystem(url)
    import aiohttp
    from fsspec.asyn import sync
    from yarl import URL

    async def send() -> Any:
        wait = max(1.0, min(30.0, patience() / 2))
        return await (await system.set_session()).request(
            method,
            URL(quote(url.partition("#")[0], safe="%/:=&?~+!$,;'@()*[]"), encoded=True),  # a signature is of the bytes
            **system.kwargs
            | {
                "headers": {**system.kwargs.get("headers", {}), "Accept-Encoding": "identity", **headers},
                "timeout": aiohttp.ClientTimeout(sock_connect=wait, sock_read=wait),
                "auto_decompress": False,
                "read_bufsize": PIECE_BYTES,
            },
        )

    try:
        response = sync(system.loop, send, **time_limit(system))
    except aiohttp.ClientConnectorCertificateError as error:
        cause = getattr(error.certificate_error, "verify_message", "it cannot be verified")
        raise TokenloomError(
            f"{shown(url)}: the server's certificate is not trusted ({cause}). "
            "If it is your own, set SSL_CERT_FILE to its authority's certificate."
        ) from None
    except (ValueError, aiohttp.TooManyRedirects) as error:
        raise TokenloomError(f"{shown(url)}: cannot be followed ({type(error).__name__}). Check the URL.") from None
    try:
        if response.status in (404, 410):
            raise FileNotFoundError(shown(url))
        if response.status not in (200, 206, 416):
            raise Refusal(response.status, response.reason or "")
        yield Answer(response.status, response.headers, read_body(system, response.content.read))
    finally:
        system.loop.call_soon_threadsafe(response.release)


@dataclass(eq=False, kw_only=True)
class WebFile(Remote):
    version: tuple[str, str] | None = None
    """A header that changes with the content, and its value."""

    def headers(self) -> dict[str, str]:
        return {}

    def pieces(self, start: int, stop: int | None) -> Generator[bytes]:
        part = {} if stop is None else {"Range": f"bytes={start}-{stop - 1}"}
        with request("GET", self.url, self.headers() | part) as answer:
            if answer.status == 416 or (None not in (self.size, answer.size) and self.size != answer.size):
                raise self.changed()
            if self.version and answer.headers.get(*self.version) != self.version[1]:
                raise self.changed()
            if answer.status == 206 and not answer.headers.get("Content-Range", "").startswith(f"bytes {start}-"):
                raise Transient("the server sent another part than was asked for")
            if answer.status == 200 and stop is not None and (start, stop) != (0, self.size):
                raise NoRanges
            yield from answer.body


def find(url: str) -> Remote:
    name = shown(url)
    if "*" in name:
        raise TokenloomError(f"{name}: a web server cannot be searched with a glob. List each file's URL.")
    try:
        answer = retried(url, lambda: _look(url))
    except FileNotFoundError:
        raise TokenloomError(f"{name}: no such file on the server. Check the URL.") from None
    size, version = answer.size, _version(answer.headers)
    in_parts = answer.status == 206 or answer.headers.get("Accept-Ranges", "").lower() == "bytes"
    return WebFile(
        url=url,
        name=name,
        size=size if version else None,
        content=f"web:{digest(lasting(url), version, size)}" if version else None,
        divisible=bool(in_parts and version and size),
        version=version,
    )


def lasting(url: str) -> str:
    """What stays the same when a URL is signed again."""
    query = [pair for pair in parse_qsl(urlsplit(url).query, True) if not _SIGNING.fullmatch(pair[0])]
    return shown(url) + (f"?{query}" if query else "")


def _look(url: str) -> Answer:
    try:
        with request("HEAD", url, {}) as answer:
            return answer
    except (Refusal, FileNotFoundError):  # a signed URL is good for GET alone
        with request("GET", url, {"Range": "bytes=0-0"}) as answer:
            return answer


def _version(headers: Mapping[str, str]) -> tuple[str, str] | None:
    if (etag := headers.get("ETag")) and not etag.startswith("W/"):
        return "ETag", etag
    with contextlib.suppress(KeyError, ValueError, TypeError):
        age = parsedate_to_datetime(headers["Date"]) - parsedate_to_datetime(headers["Last-Modified"])
        if age.total_seconds() >= _SETTLED_SECONDS:
            return "Last-Modified", headers["Last-Modified"]
    return None
