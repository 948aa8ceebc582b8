"""Files on the Hugging Face Hub. They are read at the commit that was listed, so a push meanwhile changes nothing."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, unquote

from tokenloom.errors import TokenloomError
from tokenloom.hashing import digest
from tokenloom.read.remote.base import Remote
from tokenloom.read.remote.web import Refusal, WebFile, request
from tokenloom.urls import retried

_URL = re.compile(
    r"(?P<root>(?i:hf)://(?:(?P<kind>datasets|spaces)/|(?!datasets/|spaces/))(?P<name>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>refs/(?:convert|pr)/[^/]+|[^/]+))?)(?:/(?P<path>.*))?"
)
_ACCESS = "Check the name. For a private or gated one, set HF_TOKEN or run `hf auth login`."


@dataclass(eq=False, kw_only=True)
class HubFile(WebFile):
    def headers(self) -> dict[str, str]:
        return _authorization()


class Repository:
    def __init__(self, url: str) -> None:
        from huggingface_hub import constants

        if not (parts := _URL.fullmatch(url)):
            raise TokenloomError(f"{url}: cannot be used. Write it as hf://datasets/OWNER/NAME[@REVISION]/PATH.")
        if constants.HF_HUB_OFFLINE:
            raise TokenloomError(f"{url}: cannot be read while HF_HUB_OFFLINE is set. Unset it, or give a store.")
        self._root, kind, name = parts["root"], parts["kind"], parts["name"]
        self._endpoint = (os.environ.get("HF_ENDPOINT") or constants.ENDPOINT).rstrip("/")
        self._api = f"{self._endpoint}/api/{kind or 'models'}/{name}"
        revision = quote(unquote(parts["revision"] or "main"), safe="")
        try:
            self._commit = self._ask(f"{self._api}/revision/{revision}?expand=sha")[0]["sha"]
        except FileNotFoundError:
            raise TokenloomError(f"{self._root}: no such repository or revision. {_ACCESS}") from None
        self._files = "/".join(filter(None, [self._endpoint, kind, name, "resolve", self._commit]))

    def find(self, url: str) -> Remote | None:
        if url == self._root or url.endswith("/"):
            return None
        return next((file for file in self.listed(url, deep=False) if file.name == url), None)

    def listed(self, prefix: str, deep: bool) -> Iterator[Remote]:
        folder = prefix[len(self._root) + 1 :].rpartition("/")[0]
        page: str | None = f"{self._api}/tree/{self._commit}/{quote(folder, safe='')}".rstrip("/")
        page = f"{page}?recursive={str(deep).lower()}"
        first = page
        while page:
            try:
                entries, page = self._ask(page)
            except FileNotFoundError:
                if page == first:
                    return
                raise TokenloomError(f"{self._root}: its list of files broke off. Run again.") from None
            for entry in entries:
                if entry["type"] == "file" and (name := f"{self._root}/{entry['path']}").startswith(prefix):
                    # A SHA-256 of the content for a large file, and git's hash of it for a small one.
                    content = f"hf:{digest((entry.get('lfs') or entry)['oid'], entry['size'])}"
                    url = f"{self._files}/{quote(entry['path'])}"
                    yield HubFile(url=url, name=name, size=entry["size"], content=content)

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

        return retried(self._root, attempt)


def _authorization() -> dict[str, str]:
    from huggingface_hub import constants, get_token

    token = None if constants.HF_HUB_DISABLE_IMPLICIT_TOKEN else get_token()
    return {"Authorization": f"Bearer {token}"} if token else {}
