"""Files on web servers. The session and its settings are fsspec's; the requests are made here, since fsspec neither
checks that an answer is the range that was asked for nor says which version it is of."""

import contextlib
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from tokenloom.errors import TokenloomError
from tokenloom.hashing import digest
from tokenloom.storage.remote_object import PIECE_BYTES, NoRanges, Remote, read_body
from tokenloom.storage.signatures import lasting as lasting
from tokenloom.storage.urls import Transient, filesystem, patience, retried, shown, time_limit
from tokenloom.storage.versions import bare_etag, is_encoded, is_settled, parse_date, strong_etag

# Google Cloud Storage sends the second where it decodes a file on the way.
_ENCODINGS = ("Content-Encoding", "x-goog-stored-content-encoding")


class Refusal(OSError):
    """An HTTP error, without the URL and its secrets."""

    def __init__(self, status: int, reason: str, headers: Mapping[str, str]) -> None:
        super().__init__(f"HTTP {status} {reason}".strip())
        self.status = status
        self.headers = headers


class Missing(FileNotFoundError):
    """The server has no such file."""

    def __init__(self, url: str, headers: Mapping[str, str]) -> None:
        super().__init__(shown(url))
        self.headers = headers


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

    sent = {**system.kwargs.get("headers", {}), "Accept-Encoding": "identity", **headers}
    authorization = sent.pop("Authorization", None)

    async def send() -> Any:
        target = URL(quote(url.partition("#")[0], safe="%/:=&?~+!$,;'@()*[]"), encoded=True)  # a signature is of bytes

        # Set last: aiohttp refuses a request that is given this header where ~/.netrc also has an entry.
        async def authorize(outgoing: Any, handler: Any) -> Any:
            if outgoing.url.origin() == target.origin():
                outgoing.headers["Authorization"] = authorization
            return await handler(outgoing)

        wait = max(1.0, min(30.0, patience() / 2))
        options = {
            "headers": sent,
            "timeout": aiohttp.ClientTimeout(sock_connect=wait, sock_read=wait),
            "auto_decompress": False,
            "read_bufsize": PIECE_BYTES,
        }
        if authorization:
            options["middlewares"] = (authorize,)
        session = await system.set_session()
        return await session.request(method, target, **system.kwargs | options)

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
            raise Missing(url, response.headers)
        if response.status not in (200, 206, 416):
            raise Refusal(response.status, response.reason or "", response.headers)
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
            if self.version and bare_etag(answer.headers.get(*self.version)) != self.version[1]:
                raise self.changed()
            if answer.status == 206 and not answer.headers.get("Content-Range", "").startswith(f"bytes {start}-"):
                raise Transient("the server sent another part than was asked for")
            if answer.status == 200 and stop is not None and (start, stop) != (0, answer.size):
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
    version = _version(answer.headers)
    encoded = any(is_encoded(answer.headers.get(header)) for header in _ENCODINGS)
    size = None if encoded else answer.size
    in_parts = answer.status == 206 or answer.headers.get("Accept-Ranges", "").lower() == "bytes"
    return WebFile(
        url=url,
        name=name,
        size=size if version else None,
        content=f"web:{digest(lasting(url), version, size)}" if version else None,
        divisible=bool(in_parts and version and size),
        encoded=encoded,
        version=version,
    )


def _look(url: str) -> Answer:
    try:
        with request("HEAD", url, {}) as answer:
            return answer
    except (Refusal, Missing) as error:
        if isinstance(error, Refusal) and error.status == 429:
            raise
    # A signed URL is good for GET alone.
    with request("GET", url, {"Range": "bytes=0-0"}) as answer:
        return answer


def _version(headers: Mapping[str, str]) -> tuple[str, str] | None:
    if etag := strong_etag(headers.get("ETag")):
        return "ETag", etag
    if is_settled(parse_date(headers.get("Last-Modified")), parse_date(headers.get("Date"))):
        return "Last-Modified", headers["Last-Modified"]
    return None
