"""JSON files that carry their format's version and a checksum of themselves."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import msgspec
import xxhash

from tokenloom.storage.location import Location
from tokenloom.store.npy import Damaged, Unusable, unreadable

FORMAT = 1
WITH_WEIGHTS = 2
"""The format of the manifest of a store with weights, which a reader of format 1 would pass over."""
T = TypeVar("T")


class _Envelope(msgspec.Struct):
    """What such a file holds. `checksum` is the XXH3-128 of the bytes of `content`."""

    version: int
    checksum: str = ""
    content: msgspec.Raw = msgspec.Raw(b"null")


def seal(content: object, version: int = FORMAT) -> tuple[bytes, str]:
    """Encodes `content`, and returns the file's bytes and the checksum in them."""
    raw = msgspec.json.encode(content, order="deterministic")
    checksum = xxhash.xxh3_128_hexdigest(raw)
    return msgspec.json.encode(_Envelope(version, checksum, msgspec.Raw(raw))), checksum


def has_checksum(data: bytes, checksum: str) -> bool:
    """Whether these are the bytes of a sound file with this checksum."""
    try:
        envelope = msgspec.json.decode(data, type=_Envelope)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return False
    found = xxhash.xxh3_128_hexdigest(bytes(envelope.content))
    return envelope.version == FORMAT and envelope.checksum == found == checksum


def unseal(path: Location | Path, shape: type[T], read: Callable[[], bytes] | None = None) -> tuple[T, str]:
    """Reads and checks a file, and returns its content and its checksum. `read` takes the place of `read_bytes`."""
    try:
        envelope = msgspec.json.decode(read() if read else path.read_bytes(), type=_Envelope)
        if envelope.version > WITH_WEIGHTS:
            problem = f"has store format {envelope.version}, and this tokenloom reads up to {WITH_WEIGHTS}"
            raise Unusable(path, problem, "Upgrade it.")
        if envelope.version < FORMAT or xxhash.xxh3_128_hexdigest(bytes(envelope.content)) != envelope.checksum:
            raise Damaged(path, "its content does not match its checksum")
        return msgspec.json.decode(envelope.content, type=shape), envelope.checksum
    except FileNotFoundError:
        raise Damaged(path, "it is missing") from None
    except OSError as error:
        raise unreadable(path, error) from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Damaged(path, f"it cannot be parsed ({error})") from None
