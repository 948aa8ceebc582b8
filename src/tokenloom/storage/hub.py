"""Files on the Hugging Face Hub. They are read at the commit that was listed, so a push meanwhile changes nothing."""

import json
import os
import re
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, unquote

from tokenloom.errors import TokenloomError
from tokenloom.hashing import digest
from tokenloom.storage import hub_memory
from tokenloom.storage.hub_memory import Listing
from tokenloom.storage.remote_object import Remote
from tokenloom.storage.urls import retried
from tokenloom.storage.web import Missing, Refusal, WebFile, request

_URL = re.compile(
    r"(?P<root>(?i:hf)://(?:(?P<kind>datasets|spaces)/|(?!datasets/|spaces/))(?P<name>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>refs/(?:convert|pr)/[^/]+|[^/]+))?)(?:/(?P<path>.*))?"
)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_ACCESS = "Check the name. For a private or gated one, set HF_TOKEN or run `hf auth login`."


@dataclass(eq=False, kw_only=True)
class HubFile(WebFile):
    """A file at one commit."""

    def headers(self) -> dict[str, str]:
        return _authorization()

    def pieces(self, start: int, stop: int | None) -> Generator[bytes]:
        _require_online(self.name)
        return super().pieces(start, stop)


class Repository:
    """The repository and commit that a URL names. A URL that holds the commit's hash costs no request to resolve."""

    def __init__(self, url: str) -> None:
        from huggingface_hub import constants

        if not (parts := _URL.fullmatch(url)):
            raise TokenloomError(f"{url}: cannot be used. Write it as hf://datasets/OWNER/NAME[@REVISION]/PATH.")
        self._root = parts["root"]
        self._memory = hub_memory.current()
        self._endpoint = (os.environ.get("HF_ENDPOINT") or constants.ENDPOINT).rstrip("/")
        self._name = f"{parts['kind'] or 'models'}/{parts['name']}"
        self._api = f"{self._endpoint}/api/{self._name}"
        revision = quote(unquote(parts["revision"] or "main"), safe="")
        self._commit = revision if _COMMIT.fullmatch(revision) else self._resolve(revision)
        self._files = "/".join(filter(None, [self._endpoint, parts["kind"], parts["name"], "resolve", self._commit]))

    def find(self, url: str) -> Remote | None:
        if url == self._root or url.endswith("/"):
            return None
        path = url[len(self._root) + 1 :]
        entry = self._listing(path.rpartition("/")[0], deep=False).get(path)
        return self._file(path, *entry) if entry else None

    def listed(self, prefix: str, deep: bool) -> Iterator[Remote]:
        start = prefix[len(self._root) + 1 :]
        for path, entry in self._listing(start.rpartition("/")[0], deep).items():
            if path.startswith(start):
                yield self._file(path, *entry)

    def _file(self, path: str, size: int, oid: str) -> Remote:
        url = f"{self._files}/{quote(path)}"
        return HubFile(url=url, name=f"{self._root}/{path}", size=size, content=f"hf:{digest(oid, size)}")

    def _resolve(self, revision: str) -> str:
        url = f"{self._api}/revision/{revision}?expand=sha"
        try:
            return self._memory.once(url, lambda: self._ask(url)[0]["sha"])
        except Missing:
            raise TokenloomError(f"{self._root}: no such repository or revision. {_ACCESS}") from None

    def _listing(self, folder: str, deep: bool) -> Listing:
        key = digest(self._name, self._commit, folder, deep)
        try:
            return self._memory.listing(key, lambda: self._fetch_listing(folder, deep))
        except _Unlisted:
            return {}

    def _fetch_listing(self, folder: str, deep: bool) -> Listing:
        tree = f"{self._api}/tree/{self._commit}/{quote(folder, safe='')}".rstrip("/")
        first = f"{tree}?recursive={str(deep).lower()}"
        page: str | None = first
        listing: Listing = {}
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
            except Refusal as error:
                if error.status in (401, 403):
                    raise TokenloomError(f"{self._root}: not found, or access is refused. {_ACCESS}") from None
                raise

        _require_online(self._root)
        return retried(self._root, attempt)


class _Unlisted(Exception):
    """A folder got a bare 404, as from a mirror. It counts as empty, but that is not kept."""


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
