"""Objects on S3 and on the servers that speak its protocol."""

import re
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any

from tokenloom.errors import TokenloomError
from tokenloom.hashing import digest
from tokenloom.storage.remote_object import NoRanges, Remote, read_body
from tokenloom.storage.urls import filesystem, retried, shown, time_limit
from tokenloom.storage.versions import is_settled, parse_date, strong_etag

# An MD5 of the content, or of its parts' MD5s. Encryption makes it another 128 bits that no other content has.
_FROM_CONTENT = re.compile(r"[0-9a-f]{32}(-\d+)?")


@dataclass(eq=False, kw_only=True)
class S3Object(Remote):
    version: str | None

    def pieces(self, start: int, stop: int | None) -> Generator[bytes]:
        system, _ = filesystem(self.url)
        part = {} if stop is None else {"Range": f"bytes={start}-{stop - 1}"}
        try:
            answer = _call(system, "get_object", self.url, "Key", **part)
        except OSError as error:
            if "InvalidRange" in str(error.__cause__):  # it has become shorter
                raise self.changed() from None
            raise
        body = answer["Body"]
        try:
            if self.version and _version(answer) != self.version:
                raise self.changed()
            if stop is not None and answer.get("ContentLength") != stop - start:
                raise NoRanges
            yield from read_body(system, body.read)
        finally:
            system.loop.call_soon_threadsafe(body.close)


def find(url: str) -> Remote | None:
    """The object of just this name."""
    if url.endswith("/") or url.count("/") < 3:
        return None
    system, _ = filesystem(url)

    def attempt() -> Remote | None:
        try:
            answer = _call(system, "head_object", url, "Key")
        except (FileNotFoundError, PermissionError):  # a listing tells the two apart, and may be allowed
            return None
        # Some servers answer for a folder too.
        return _object(url, answer["ContentLength"], answer, answer) if answer["ContentLength"] else None

    return retried(url, attempt)


def listed(prefix: str, deep: bool) -> Iterator[Remote]:
    """The objects whose URLs start so. Unless `deep`, only those with no slash after that."""
    system, _ = filesystem(prefix)
    bucket = "/".join(prefix.split("/")[:3])
    options = {} if deep else {"Delimiter": "/"}
    while True:
        try:
            page = retried(prefix, lambda: _call(system, "list_objects_v2", prefix, "Prefix", **options))
        except FileNotFoundError:
            raise TokenloomError(f"{shown(bucket)}: no such bucket. Check the URL and the endpoint.") from None
        for entry in page.get("Contents", ()):
            if not entry["Key"].endswith("/"):
                yield _object(f"{bucket}/{entry['Key']}", entry["Size"], entry, page)
        if not page.get("IsTruncated"):
            return
        options["ContinuationToken"] = page["NextContinuationToken"]


def _call(system: Any, method: str, url: str, role: str, **arguments: str) -> Any:
    bucket, _, key = url.partition("://")[2].partition("/")
    return system.call_s3(method, Bucket=bucket, **{role: key}, **arguments, **system.req_kw, **time_limit(system))


def _version(entry: dict[str, Any]) -> str | None:
    """The ETag, or else the date. A listing gives fractions of a second, which a read does not."""
    modified = entry.get("LastModified")
    return strong_etag(entry.get("ETag")) or (modified and f"modified {int(modified.timestamp())}")


def _object(url: str, size: int, entry: dict[str, Any], reply: dict[str, Any]) -> Remote:
    """`entry` describes the object, and came in `reply`."""
    now = parse_date(reply["ResponseMetadata"]["HTTPHeaders"].get("date"))
    reliable = strong_etag(entry.get("ETag")) or is_settled(entry.get("LastModified"), now)
    version = _version(entry) if reliable else None
    content = f"s3:{digest(version, size, None if _FROM_CONTENT.fullmatch(version) else url)}" if version else None
    return S3Object(url=url, name=url, size=size, content=content, divisible=bool(version), version=version)
