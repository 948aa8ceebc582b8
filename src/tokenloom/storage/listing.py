"""Expands paths, URLs, folders and globs into the files that they name."""

import fnmatch
import functools
import glob
import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

from tokenloom.errors import TokenloomError
from tokenloom.storage.input_file import InputFile
from tokenloom.storage.locate import locate_url
from tokenloom.storage.urls import is_url

if TYPE_CHECKING:
    from tokenloom.storage.remote import Stat, Url

_WILDCARD = re.compile(r"[*?[]")


@dataclass(frozen=True)
class NameRules:
    """How a search treats a file or a folder, by the last component of its name."""

    is_visible: Callable[[str], object]
    """What is not visible is left out of folders."""
    is_entered: Callable[[str], object]
    """Whether a subfolder is searched."""
    is_data: Callable[[str], object]
    """A glob that matches no such file on a disk stands for the folders that it matches."""


class Match(NamedTuple):
    """A file that a search has found. A local one is not looked at until `file` is called."""

    name: str
    sort_key: str
    inside: str
    """Its path inside the folder in which it was found, if any."""
    file: Callable[[], InputFile]


@dataclass(frozen=True)
class Listing:
    """The files that one pattern names."""

    pattern: str
    """Without secrets."""
    kind: Literal["file", "folder", "glob of files", "glob of folders"]
    matches: list[Match]
    skipped_folders: list[str] = field(default_factory=list)
    """The names of folders that a glob of files also matches, and that were not searched."""


def list_files(patterns: Sequence[str], root: str, rules: NameRules) -> Iterator[Listing]:
    """A listing for each pattern. Relative paths start at the absolute path `root`. Servers are asked in parallel."""
    patterns = [os.path.expanduser(pattern).removeprefix("file://") for pattern in patterns]
    urls = list(filter(is_url, patterns))
    with ThreadPoolExecutor(16) as pool:
        remote = dict(zip(urls, pool.map(lambda url: _search_server(locate_url(url), rules), urls), strict=True))
    for pattern in patterns:
        yield remote[pattern] if pattern in remote else _search_disk(pattern, root, rules)


def _search_disk(pattern: str, root: str, rules: NameRules) -> Listing:
    is_absolute = os.path.isabs(pattern)

    def match(path: str, inside: str = "") -> Match:
        relative = _relative(path, root)
        name = path.replace(os.sep, "/") if is_absolute else relative
        return Match(name, relative, inside, functools.partial(InputFile.at, path, name))

    def under(folder: str) -> list[Match]:
        return [match(path, _relative(path, folder)) for path in _walk(folder, rules, frozenset())]

    path = os.path.abspath(os.path.join(root, pattern))
    if os.path.isdir(path):
        return Listing(pattern, "folder", under(path))
    if os.path.lexists(path):
        return Listing(pattern, "file", [match(path)])
    looked = "" if is_absolute else f" in {root}"
    if not _WILDCARD.search(pattern):
        raise TokenloomError(f"{pattern}: no such file or folder{looked}. Check the path.")

    paths = {os.path.abspath(os.path.join(root, found)) for found in glob.glob(pattern, root_dir=root, recursive=True)}
    if not paths:
        raise TokenloomError(f"{pattern}: this glob matches nothing{looked}. Check the pattern.")
    folders = set(filter(os.path.isdir, paths))
    files = paths - folders
    if folders and not any(rules.is_data(os.path.basename(file)) for file in files):
        return Listing(pattern, "glob of folders", [found for folder in sorted(folders) for found in under(folder)])
    skipped = set() if "**" in pattern else folders - set(map(os.path.dirname, paths))
    return Listing(pattern, "glob of files", list(map(match, files)), sorted(map(os.path.basename, skipped)))


def _relative(path: str, folder: str) -> str:
    """`relpath` for two absolute, normal paths. The library's takes a third of the time to list many files."""
    parent, _, name = path.rpartition(os.sep)
    if path.startswith(folder + os.sep):
        relative = path[len(folder) + 1 :]
    elif folder.startswith(parent):
        relative = os.path.relpath(path, folder)
    else:
        relative = _relative_folder(parent, folder) + os.sep + name
    return relative.replace(os.sep, "/")


_relative_folder = functools.lru_cache(64)(os.path.relpath)


def _walk(folder: str, rules: NameRules, above: frozenset[str]) -> Iterator[str]:
    """The paths of all visible files under a folder. A subfolder that is not entered is given as if it were a file."""
    real = os.path.realpath(folder)
    if real in above:  # a link back up the tree
        return
    try:
        with os.scandir(folder) as listing:
            entries = [entry for entry in listing if rules.is_visible(entry.name)]
        folders = {entry.path for entry in entries if entry.is_dir()}
    except OSError as error:
        raise TokenloomError(f"{folder}: cannot be listed ({error.strerror}). Check its permissions.") from None
    for entry in entries:
        if entry.path in folders and rules.is_entered(entry.name):
            yield from _walk(entry.path, rules, above | {real})
        else:
            yield entry.path


def _search_server(url: "Url", rules: NameRules) -> Listing:
    """A server has no folders, so this tries the URL as a file, then as the prefix of a folder, then as a glob."""
    url.check_searchable()
    text = url.text
    wildcard = _WILDCARD.search(text)
    if "*" not in str(url):
        if found := url.find():
            return Listing(str(url), "file", [_remote_match(*found)])
        start = len(str(url).rstrip("/")) + 1
        files = url.listed(text.rstrip("/") + "/", deep=True)
        if matches := [_remote_match(file, stat, str(file)[start:]) for file, stat in files]:
            return Listing(str(url), "folder", _reachable(matches, rules))
        if not wildcard and not text.endswith("/"):  # an empty file looks like a folder to some servers
            for file, stat in url.listed(text, deep=False):
                if str(file) == str(url):
                    return Listing(str(url), "file", [_remote_match(file, stat)])
    if not wildcard:
        raise TokenloomError(f"{url}: no such file or folder. Check the URL.")
    return _glob_server(url, wildcard.start(), rules)


def _glob_server(url: "Url", literal: int, rules: NameRules) -> Listing:
    """`literal` is the length of the URL before its first wildcard."""
    pattern = str(url).rstrip("/").split("/")
    in_one_folder = not re.search(r"/|\*\*", url.text[literal:])
    for deep in (False, True) if in_one_folder else (True,):
        listed = [(file, stat, str(file).split("/")) for file, stat in url.listed(url.text[:literal], deep)]
        matches = [_remote_match(file, stat) for file, stat, parts in listed if _matches(parts, pattern)]
        if matches and not url.text.endswith("/"):
            return Listing(str(url), "glob of files", matches)
    matches = []
    for file, stat, parts in listed:
        if depth := next((depth for depth in range(3, len(parts)) if _matches(parts[:depth], pattern)), 0):
            matches.append(_remote_match(file, stat, "/".join(parts[depth:])))
    if not matches:
        raise TokenloomError(f"{url}: this glob matches nothing. Check the pattern.")
    return Listing(str(url), "glob of folders", _reachable(matches, rules))


def _remote_match(url: "Url", stat: "Stat", inside: str = "") -> Match:
    from tokenloom.storage.remote_file import RemoteFile

    return Match(str(url), url.sort_key, inside, functools.partial(RemoteFile.of, url, stat))


def _reachable(matches: list[Match], rules: NameRules) -> list[Match]:
    """Those that a walk through real folders would find."""

    def is_reached(parts: list[str]) -> bool:
        return all(map(rules.is_visible, filter(None, parts))) and all(map(rules.is_entered, parts[:-1]))

    return [match for match in matches if is_reached(match.inside.split("/"))]


def _matches(parts: list[str], pattern: list[str]) -> bool:
    """As on a disk: * stays within a folder, ** goes through any number, and neither takes hidden names."""
    if not parts or not pattern:
        return not parts and not pattern
    hidden = parts[0].startswith(".") and not pattern[0].startswith(".")
    if pattern[0] == "**":
        return _matches(parts, pattern[1:] or ["*"]) or (not hidden and _matches(parts[1:], pattern))
    return not hidden and fnmatch.fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])
