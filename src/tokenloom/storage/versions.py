"""What a service's ETag, date and encoding say about an object's bytes."""

import re
from datetime import datetime
from email.utils import parsedate_to_datetime

# MinIO gives 32 zeros and "-1" to every file that was put on its disk from outside.
_PLACEHOLDER = re.compile(r"0*(-\d+)?")
# Dates count whole seconds, so a file younger than this could change again unseen.
_SETTLED_SECONDS = 2


def bare_etag(etag: str) -> str:
    """An ETag without its marks. Azure quotes it in the reply to a read, and not in a listing."""
    return etag.removeprefix("W/").strip('"')


def strong_etag(etag: str | None) -> str | None:
    """The bare ETag, if it changes whenever the bytes do."""
    if not etag or etag.startswith("W/") or _PLACEHOLDER.fullmatch(bare_etag(etag)):
        return None
    return bare_etag(etag)


def parse_date(header: str | None) -> datetime | None:
    """The time in an HTTP header, if it holds one with a zone."""
    try:
        date = parsedate_to_datetime(header or "")
    except ValueError:
        return None
    return date if date.tzinfo else None


def is_settled(modified: datetime | None, now: datetime | None) -> bool:
    """Whether any later change would show in the date. Both times are the server's."""
    if modified is None or now is None:
        return False
    return (now - modified).total_seconds() >= _SETTLED_SECONDS


def is_encoded(content_encoding: str | None) -> bool:
    """Whether the stored size may differ from the size of what is sent."""
    return (content_encoding or "identity").lower() != "identity"
