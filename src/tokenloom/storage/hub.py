"""Files on the Hugging Face Hub. They are read at the commit that was listed, so a push meanwhile changes nothing."""

import functools
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any
from urllib.parse import quote, unquote

from tokenloom.errors import TokenloomError
from tokenloom.hashing import digest
from tokenloom.storage import hub_memory
from tokenloom.storage.downloads import Downloads
from tokenloom.storage.hub_memory import HubListing
from tokenloom.storage.remote import Stat, Url
from tokenloom.storage.urls import refuse_credentials, retried
from tokenloom.storage.web import Answer, HttpError, HttpUrl, Missing, request

_URL = re.compile(
    r"(?P<root>(?i:hf)://(?:(?P<kind>datasets|spaces)/|(?!datasets/|spaces/))(?P<name>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>refs/(?:convert|pr)/[^/]+|[^/]+))?)(?:/(?P<path>.*))?"
)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_ACCESS = "Check the name. For a private or gated one, set HF_TOKEN or run `hf auth login`."


class HubUrl(HttpUrl):
    """An hf:// URL. One that a listing gave is read at that listing's `commit`, and any other at its own revision."""

    counts_requests = True

    def __init__(self, text: str, downloads: Downloads | None = None, commit: str | None = None) -> None:
        super().__init__(text, downloads)
        self._commit = commit

    def _request(self, method: str, headers: Mapping[str, str]) -> AbstractContextManager[Answer]:
        _require_online(str(self))
        parts = _parse(self.text)
        revision = self._commit or _revision(parts)
        address = [_endpoint(), parts["kind"], parts["name"], "resolve", revision, quote(parts["path"] or "")]
        return request(method, "/".join(filter(None, address)), {**_authorization(), **headers})

    @functools.cached_property
    def _repository(self) -> "_Repository":
        return _Repository(self.text)

    def check_searchable(self) -> None:
        refuse_credentials(self.text)
        _parse(self.text)

    def find(self) -> tuple[Url, Stat] | None:
        path = _parse(self.text)["path"]
        if not path or path.endswith("/"):
            return None
        entry = self._repository.listing(path.rpartition("/")[0], deep=False).get(path)
        return self._repository.file(path, *entry) if entry else None

    def listed(self, prefix: str, deep: bool) -> Iterator[tuple[Url, Stat]]:
        start = prefix[len(_parse(self.text)["root"]) + 1 :]
        for path, entry in self._repository.listing(start.rpartition("/")[0], deep).items():
            if path.startswith(start):
                yield self._repository.file(path, *entry)


class _Repository:
    """Lists the repository and commit that a URL names. A URL with the commit's hash costs no request to resolve."""

    def __init__(self, url: str) -> None:
        parts = _parse(url)
        self._root = parts["root"]
        self._memory = hub_memory.current()
        self._endpoint = _endpoint()
        self._name = f"{parts['kind'] or 'models'}/{parts['name']}"
        self._api = f"{self._endpoint}/api/{self._name}"
        revision = _revision(parts)
        self._commit = revision if _COMMIT.fullmatch(revision) else self._resolve(revision)

    def file(self, path: str, size: int, oid: str) -> tuple[Url, Stat]:
        """A file of a listing."""
        url = HubUrl(f"{self._root}/{path}", commit=self._commit)
        return url, Stat(stored_size=size, size=size, content=f"hf:{digest(oid, size)}")

    def _resolve(self, revision: str) -> str:
        url = f"{self._api}/revision/{revision}?expand=sha"
        try:
            return self._memory.once(url, lambda: self._ask(url)[0]["sha"])
        except Missing:
            raise TokenloomError(f"{self._root}: no such repository or revision. {_ACCESS}") from None

    def listing(self, folder: str, deep: bool) -> HubListing:
        """The files in a folder. With `deep`, those in its subfolders too."""
        key = digest(self._name, self._commit, folder, deep)
        try:
            return self._memory.listing(key, lambda: self._fetch_listing(folder, deep))
        except _Unlisted:
            return {}

    def _fetch_listing(self, folder: str, deep: bool) -> HubListing:
        tree = f"{self._api}/tree/{self._commit}/{quote(folder, safe='')}".rstrip("/")
        first = f"{tree}?recursive={str(deep).lower()}"
        page: str | None = first
        listing: HubListing = {}
        while page:
            try:
                entries, page = self._ask(page)
            except Missing as error:
                if page != first:
                    raise TokenloomError(f"{self._root}: its list of files broke off. Run again.") from None
                # A listing is kept for good, so only the Hub's own word counts as "no such folder".
                if error.headers.get("X-Error-Code") == "EntryNotFound":
                    return {}
                self._resolve(self._commit)  # raises if it is the commit that is missing
                raise _Unlisted from None
            for entry in entries:
                if entry["type"] == "file":
                    # A SHA-256 of the content for a large file, and git's hash of it for a small one.
                    listing[entry["path"]] = entry["size"], (entry.get("lfs") or entry)["oid"]
        return dict(sorted(listing.items()))

    def _ask(self, url: str) -> tuple[Any, str | None]:
        """The answer, and the URL of its next page."""

        def attempt() -> tuple[Any, str | None]:
            try:
                with request("GET", url, _authorization() if url.startswith(f"{self._endpoint}/") else {}) as answer:
                    more = re.search(r'<([^>]+)>;\s*rel="next"', answer.headers.get("Link", ""))
                    return json.loads(b"".join(answer.body)), more[1] if more else None
            except HttpError as error:
                if error.status in (401, 403):
                    raise TokenloomError(f"{self._root}: not found, or access is refused. {_ACCESS}") from None
                raise

        _require_online(self._root)
        return retried(self._root, attempt)


class _Unlisted(Exception):
    """A folder got a bare 404, as from a mirror. It counts as empty, but that is not kept."""


def _parse(url: str) -> re.Match[str]:
    if parts := _URL.fullmatch(url):
        return parts
    raise TokenloomError(f"{url}: cannot be used. Write it as hf://datasets/OWNER/NAME[@REVISION]/PATH.")


def _revision(parts: re.Match[str]) -> str:
    return quote(unquote(parts["revision"] or "main"), safe="")


def _endpoint() -> str:
    from huggingface_hub import constants

    return (os.environ.get("HF_ENDPOINT") or constants.ENDPOINT).rstrip("/")


def _require_online(name: str) -> None:
    from huggingface_hub import constants

    if constants.HF_HUB_OFFLINE:
        raise TokenloomError(
            f"{name}: cannot be read while HF_HUB_OFFLINE is set. Unset it; or pin the URL to a commit, as "
            "OWNER/NAME@HASH, and prepare it once with a connection."
        )


def _authorization() -> dict[str, str]:
    from huggingface_hub import constants, get_token

    token = None if constants.HF_HUB_DISABLE_IMPLICIT_TOKEN else get_token()
    return {"Authorization": f"Bearer {token}"} if token else {}
