"""The errors and warnings that a user can cause, and how their text is kept safe to print."""

import difflib
import re
from collections.abc import Iterable

# C0 and C1 controls but tab and newline, the bidirectional overrides, and lone surrogates.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# A URL's credentials, also where it is mistyped or was taken for a path: user:password@, token@ and ?query=.
_SECRETS = re.compile(
    r"(?<![^\s\"'(/=])[\w.%+~-]{0,200}:(?!/)\S{0,500}@(?=[\w\[])"
    r"|(?:(?<=http://)|(?<=https://)|(?<=https:/)|(?<=http:/))[^/\s]{1,500}@"
)
_QUERY = re.compile(r"(/[^\s?/]{0,2000})\?[\w-]+=[^\s\"')]*[^\s\"').:,]")


class TokenloomError(Exception):
    """A mistake in a recipe, in the data or around them. The message says where, what and what to do."""

    def __init__(self, *parts: object) -> None:
        super().__init__(*(without_secrets(part) if isinstance(part, str) else part for part in parts))


class TokenloomWarning(UserWarning):
    """Data was left out, or will be served in a way that the user may not expect."""


class BadRecord(TokenloomError):
    """One record cannot be used. The message has cause and remedy; whoever catches it adds file and line."""


class BadFile(TokenloomError):
    """A whole file would be misread, as its record number `record` shows.

    Leaving that record out would not help, so `on_error: skip` does not apply.
    """

    def __init__(self, message: str, record: int = 0) -> None:
        super().__init__(message)
        self.record = record


def without_secrets(text: str) -> str:
    """The text without the passwords and signed queries of any URL in it."""
    text = _SECRETS.sub("", text) if "@" in text else text
    return _QUERY.sub(r"\1", text) if "?" in text else text


def changed_while_read(name: str) -> TokenloomError:
    """The error for a file that was written to while it was being read."""
    return TokenloomError(f"{name}: changed while it was read. Run again once nothing writes to it.")


def printable(text: str) -> str:
    """The text with everything that a terminal would act on spelled out as an escape."""
    return _UNSAFE.sub(lambda found: found.group().encode("unicode_escape").decode(), text)


def nearest(word: str, known: Iterable[str]) -> str:
    """A sentence that suggests the known word closest to a mistyped one, or else lists them all."""
    known = list(known)
    close = difflib.get_close_matches(word.lower(), known, n=1)
    return f'Did you mean "{close[0]}"?' if close else f"Choose from: {', '.join(known)}."
