"""Web servers.

The session and its settings are fsspec's. The requests are made here, since fsspec neither checks that an answer is the
range that was asked for nor says which version it is of.
"""

import contextlib
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from tokenloom.errors import TokenloomError
from tokenloom.hashing import digest
from tokenloom.storage.clients import PIECE_BYTES, filesystem, read_body, socket_timeout, time_limit
from tokenloom.storage.location import Location
from tokenloom.storage.remote import Stat, Url
from tokenloom.storage.signatures import without_signature
from tokenloom.storage.urls import Transient, Unreachable, shown
from tokenloom.storage.versions import bare_etag, is_encoded, is_settled, parse_date, strong_etag

# Google Cloud Storage sends the second where it decodes a file on the way.
_ENCODINGS = ("Content-Encoding", "x-goog-stored-content-encoding")


class HttpError(OSError):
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
    """An HTTP response. Its body can be read for as long as the request is open."""

    status: int
    headers: Mapping[str, str]
    body: Iterator[bytes]

    @property
    def size(self) -> int | None:
        """The size of the whole file, even where the body is a range of it."""
        header = "Content-Length" if self.status == 200 else "Content-Range"
        size = self.headers.get(header, "").rpartition("/")[2]
        return int(size) if size.isdecimal() else None


@contextlib.contextmanager
def request(method: str, url: str, headers: Mapping[str, str]) -> Iterator[Answer]:
    """Makes one request. A redirect to another host does not carry the Authorization header along."""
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

        wait = socket_timeout()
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
        raise Unreachable(
            f"{shown(url)}: the server's certificate is not trusted ({cause}). "
            "If it is your own, set SSL_CERT_FILE to its authority's certificate."
        ) from None
    except (ValueError, aiohttp.TooManyRedirects) as error:
        raise TokenloomError(f"{shown(url)}: cannot be followed ({type(error).__name__}). Check the URL.") from None
    try:
        if response.status in (404, 410):
            raise Missing(url, response.headers)
        if response.status not in (200, 206, 416):
            raise HttpError(response.status, response.reason or "", response.headers)
        yield Answer(response.status, response.headers, read_body(system, response.content.read))
    finally:
        system.loop.call_soon_threadsafe(response.release)


class HttpUrl(Url):
    """A file that is read by plain HTTP requests: on a web server, or on the Hub."""

    def _request(self, method: str, headers: Mapping[str, str]) -> contextlib.AbstractContextManager[Answer]:
        return request(method, self.text, headers)

    def _stat(self) -> Stat:
        answer = self._head()
        encoded = any(is_encoded(answer.headers.get(header)) for header in _ENCODINGS)
        size = None if encoded else answer.size
        version = _version(answer.headers)
        if version is None:
            return Stat(stored_size=size, size=None, divisible=False, encoded=encoded)
        offers_ranges = answer.status == 206 or answer.headers.get("Accept-Ranges", "").lower() == "bytes"
        return Stat(
            stored_size=size,
            size=size,
            version_header=version[0],
            version=version[1],
            content=f"web:{digest(self.sort_key, version, size)}",
            divisible=bool(offers_ranges and size),
            encoded=encoded,
        )

    def _head(self) -> Answer:
        try:
            with self._request("HEAD", {}) as answer:
                return answer
        except (HttpError, Missing) as error:
            if isinstance(error, HttpError) and error.status == 429:
                raise
        # A signed URL is good for GET alone.
        with self._request("GET", {"Range": "bytes=0-0"}) as answer:
            return answer

    def stream(self, start: int, stop: int | None, expected: Stat | None) -> Generator[bytes]:
        part = {} if stop is None else {"Range": f"bytes={start}-{stop - 1}"}
        with self._request("GET", part) as answer:
            if expected and not _is_of(answer, expected):
                raise self.changed()
            if answer.status == 416:  # the range starts past the end
                return
            if answer.status == 206 and not answer.headers.get("Content-Range", "").startswith(f"bytes {start}-"):
                raise Transient("the server sent another part than was asked for")
            if answer.status == 200 and stop is not None and (start or answer.size is None or answer.size > stop):
                raise self.no_ranges()
            yield from answer.body


class WebUrl(HttpUrl):
    """An http:// or https:// URL. It can be read, but not listed or written. Its query goes along to its children."""

    @property
    def sort_key(self) -> str:
        return without_signature(self.text)

    def __truediv__(self, name: str) -> "WebUrl":
        folder, mark, query = self.text.partition("?")
        return WebUrl(f"{folder.rstrip('/')}/{name}{mark}{query}", self._downloads)

    def check_searchable(self) -> None:
        if "*" in str(self):
            raise TokenloomError(f"{self}: a web server cannot be searched with a glob. List each file's URL.")

    def find(self) -> tuple[Url, Stat]:
        if found := super().find():
            return found
        raise TokenloomError(f"{self}: no such file on the server. Check the URL.")

    def listed(self, prefix: str, deep: bool) -> Iterator[tuple[Url, Stat]]:
        return iter(())

    def children(self) -> list[Location]:
        return []

    def upload(self, file: Path) -> None:
        raise self._read_only()

    def remove(self) -> None:
        raise self._read_only()

    def _read_only(self) -> TokenloomError:
        return TokenloomError(f"{self}: a web server can only be read. Write to a folder or to object storage.")


def _is_of(answer: Answer, expected: Stat) -> bool:
    """Whether nothing in the answer says that the file has changed."""
    if answer.status == 416 or (None not in (expected.size, answer.size) and expected.size != answer.size):
        return False
    if expected.version is None:
        return True
    return bare_etag(answer.headers.get(expected.version_header, expected.version)) == expected.version


def _version(headers: Mapping[str, str]) -> tuple[str, str] | None:
    """The name and the value of a header that changes with the content."""
    if etag := strong_etag(headers.get("ETag")):
        return "ETag", etag
    if is_settled(parse_date(headers.get("Last-Modified")), parse_date(headers.get("Date"))):
        return "Last-Modified", headers["Last-Modified"]
    return None
