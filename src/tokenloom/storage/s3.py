"""S3, and the servers that speak its protocol."""

import re
from collections.abc import Callable, Generator, Iterator
from typing import Any, TypeVar

from tokenloom.hashing import digest
from tokenloom.storage.clients import filesystem, read_body, time_limit
from tokenloom.storage.remote import Stat, Url
from tokenloom.storage.urls import Refused, Unreachable, refuse_credentials
from tokenloom.storage.versions import is_settled, parse_date, strong_etag

T = TypeVar("T")
# An MD5 of the content, or of its parts' MD5s. Encryption makes it another 128 bits that no other content has.
_FROM_CONTENT = re.compile(r"[0-9a-f]{32}(-\d+)?")


class S3Url(Url):
    """An s3:// URL. It calls S3's API through s3fs, whose own methods do not say which version they have read."""

    def retried(self, attempt: Callable[[], T]) -> T:
        def naming_a_missing_bucket() -> T:
            try:
                return attempt()
            except OSError as error:
                if _error_code(error) == "NoSuchBucket":
                    raise self._no_bucket() from None
                raise

        return super().retried(naming_a_missing_bucket)

    def _stat(self) -> Stat:
        reply = _call(self.text, "head_object", "Key")
        return _describe(self.text, reply["ContentLength"], reply, reply)

    def find(self) -> tuple[Url, Stat] | None:
        if self.text.endswith("/") or self.text.count("/") < 3:
            return None
        try:
            stat = self.stat()
        except (FileNotFoundError, Refused):  # a listing tells the two apart, and may be allowed
            return None
        return (self, stat) if stat.size else None  # some servers describe a folder as an empty file

    def stream(self, start: int, stop: int | None, expected: Stat | None) -> Generator[bytes]:
        system, _ = filesystem(self.text)
        part = {} if stop is None else {"Range": f"bytes={start}-{stop - 1}"}
        try:
            reply = _call(self.text, "get_object", "Key", **part)
        except OSError as error:
            if _error_code(error) != "InvalidRange":
                raise
            if expected:  # it has become shorter
                raise self.changed() from None
            return
        body = reply["Body"]
        try:
            if expected and expected.version and _version(reply) != expected.version:
                raise self.changed()
            if stop is not None:
                excess = reply.get("ContentLength", 0) - (stop - start)
                if excess > 0 or (expected and excess):
                    raise self.no_ranges()
            yield from read_body(system, body.read)
        finally:
            system.loop.call_soon_threadsafe(body.close)

    def listed(self, prefix: str, deep: bool) -> Iterator[tuple[Url, Stat]]:
        options = {} if deep else {"Delimiter": "/"}
        while True:
            try:
                page = self.retried(lambda: _call(prefix, "list_objects_v2", "Prefix", **options))
            except FileNotFoundError:
                raise self._no_bucket() from None
            for entry in page.get("Contents", ()):
                if not entry["Key"].endswith("/"):
                    file = S3Url(f"{self._bucket}/{entry['Key']}")
                    yield file, _describe(file.text, entry["Size"], entry, page)
            if not page.get("IsTruncated"):
                return
            options["ContinuationToken"] = page["NextContinuationToken"]

    def check_searchable(self) -> None:
        refuse_credentials(self.text)
        super().check_searchable()

    @property
    def _bucket(self) -> str:
        return "/".join(self.text.split("/")[:3])

    def _no_bucket(self) -> Unreachable:
        return Unreachable(f"{self._bucket}: no such bucket. Check the URL and the endpoint.")


def _call(url: str, method: str, role: str, **arguments: str) -> Any:
    """One request. `role` is the name of the argument that takes the URL's path."""
    system, _ = filesystem(url)
    bucket, _, key = url.partition("://")[2].partition("/")
    return system.call_s3(method, Bucket=bucket, **{role: key}, **arguments, **system.req_kw, **time_limit(system))


def _describe(url: str, size: int, entry: dict[str, Any], reply: dict[str, Any]) -> Stat:
    """`entry` describes the file, and came in `reply`."""
    now = parse_date(reply["ResponseMetadata"]["HTTPHeaders"].get("date"))
    reliable = strong_etag(entry.get("ETag")) or is_settled(entry.get("LastModified"), now)
    version = _version(entry) if reliable else None
    if not version:
        return Stat(stored_size=size, size=size, divisible=False)
    place = None if _FROM_CONTENT.fullmatch(version) else url
    return Stat(stored_size=size, size=size, version=version, content=f"s3:{digest(version, size, place)}")


def _version(entry: dict[str, Any]) -> str | None:
    """The ETag, or else the date. A listing gives fractions of a second, which a read does not."""
    modified = entry.get("LastModified")
    return strong_etag(entry.get("ETag")) or (modified and f"modified {int(modified.timestamp())}")


def _error_code(error: Exception) -> str | None:
    """S3's name for an error."""
    response = getattr(error.__cause__, "response", None)
    return response.get("Error", {}).get("Code") if isinstance(response, dict) else None
