"""From a URL to the objects that it names: one, those in a folder, or those that match a glob."""

import fnmatch
import re
from dataclasses import dataclass
from typing import Any

from tokenloom.errors import TokenloomError
from tokenloom.storage import hub, other, s3, web
from tokenloom.storage.remote_object import Remote
from tokenloom.storage.urls import shown


@dataclass(frozen=True)
class Listing:
    how: str
    """object, glob, folder, or folders where a glob matches only those."""
    objects: list[tuple[Remote, str]]
    """Each with its path inside the folder, if it was found in one."""


def find_objects(url: str) -> Listing:
    protocol = url.partition("://")[0].lower()
    if protocol in ("http", "https"):
        return Listing("object", [(web.find(url), "")])
    if protocol in ("s3", "s3a", "hf") and shown(url) != url:
        raise TokenloomError(f"{shown(url)}: credentials cannot be given in this URL. Set them in the environment.")
    service: Any = s3 if protocol in ("s3", "s3a") else hub.Repository(url) if protocol == "hf" else other
    magic = re.search(r"[*?[]", url)
    if magic and "/" not in url[len(protocol) + 3 : magic.start()]:
        raise TokenloomError(f"{shown(url)}: a glob cannot stand for a bucket. Name it in full.")
    if "*" not in url and (one := service.find(url)):
        return Listing("object", [(one, "")])
    if "*" not in url:
        folder = shown(url).rstrip("/") + "/"
        if objects := [(one, one.name[len(folder) :]) for one in service.listed(url.rstrip("/") + "/", True)]:
            return Listing("folder", objects)
        if not magic and not url.endswith("/"):  # an empty object looks like a folder to some servers
            objects = [(one, "") for one in service.listed(url, False) if one.name == shown(url)]
            if objects:
                return Listing("object", objects)
    if not magic:
        raise TokenloomError(f"{shown(url)}: no such file or folder. Check the URL.")
    return _matching(service, url, magic.start())


def _matching(service: Any, url: str, literal: int) -> Listing:
    pattern = shown(url).rstrip("/").split("/")
    flat = not re.search(r"/|\*\*", url[literal:])
    for deep in (False, True) if flat else (True,):
        listed = [(one, one.name.split("/")) for one in service.listed(url[:literal], deep)]
        if not url.endswith("/") and (files := [(one, "") for one, parts in listed if _matches(parts, pattern)]):
            return Listing("glob", files)
    inside = []
    for one, parts in listed:
        if depth := next((depth for depth in range(3, len(parts)) if _matches(parts[:depth], pattern)), 0):
            inside.append((one, "/".join(parts[depth:])))
    if not inside:
        raise TokenloomError(f"{shown(url)}: this glob matches nothing. Check the pattern.")
    return Listing("folders", inside)


def _matches(parts: list[str], pattern: list[str]) -> bool:
    """As on a disk: * stays within a folder, ** goes through any number, and neither takes hidden names."""
    if not parts or not pattern:
        return not parts and not pattern
    hidden = parts[0].startswith(".") and not pattern[0].startswith(".")
    if pattern[0] == "**":
        return _matches(parts, pattern[1:] or ["*"]) or (not hidden and _matches(parts[1:], pattern))
    return not hidden and fnmatch.fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])
