"""Turns a path or a URL, as a user writes it, into a Location."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from tokenloom.storage.downloads import Downloads
from tokenloom.storage.local import LocalPath
from tokenloom.storage.location import Location
from tokenloom.storage.urls import is_url

if TYPE_CHECKING:
    from tokenloom.storage.remote import Url


def locate(written: str | os.PathLike[str], base: Path = Path(), downloads: Downloads | None = None) -> Location:
    """A relative path starts at `base`. `downloads` is needed only to map or to stage files behind a URL."""
    text = os.fspath(written)
    if is_url(text):
        return locate_url(text.rstrip("/"), downloads)
    return LocalPath(base / os.path.expanduser(text))


def locate_url(text: str, downloads: Downloads | None = None) -> "Url":
    """The Url of the class that serves its protocol."""
    # Imported here, so that a run on local files does not pay for them.
    from tokenloom.storage.hub import HubUrl
    from tokenloom.storage.other_services import FsspecUrl
    from tokenloom.storage.s3 import S3Url
    from tokenloom.storage.web import WebUrl

    services: dict[str, type[Url]] = {"s3": S3Url, "s3a": S3Url, "http": WebUrl, "https": WebUrl, "hf": HubUrl}
    return services.get(text.partition("://")[0].lower(), FsspecUrl)(text, downloads)
