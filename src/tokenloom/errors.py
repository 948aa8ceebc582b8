"""The errors and warnings that a user can cause, and how their text is kept safe to print."""

import difflib
import re
from collections.abc import Iterable

# C0 and C1 controls but tab and newline, the bidirectional overrides, and lone surrogates.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class TokenloomError(Exception):
    """A mistake in a recipe, in the data or around them. The message says where, what and what to do."""


class TokenloomWarning(UserWarning):
    """Data was left out or will be served in a way that its owner may not expect."""


class BadRecord(TokenloomError):
    """One record cannot be used. The message has cause and remedy; whoever catches it adds file and line."""


def changed_while_read(name: str) -> TokenloomError:
    return TokenloomError(f"{name}: changed while it was read. Run again once nothing writes to it.")


def printable(text: str) -> str:
    """The text with everything that a terminal would act on spelled out as an escape."""
    return _UNSAFE.sub(lambda found: found.group().encode("unicode_escape").decode(), text)


def nearest(word: str, known: Iterable[str]) -> str:
    """A sentence that suggests the known word closest to a mistyped one, or else lists them all."""
    known = list(known)
    close = difflib.get_close_matches(word.lower(), known, n=1)
    return f'Did you mean "{close[0]}"?' if close else f"Choose from: {', '.join(known)}."
