"""Counts two things that tokenizing does silently: keeping control strings as text, and giving unknown tokens.

A few of either are only reported. With many, the user is asked to set `special_tokens` or `unknown_tokens`.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np

from tokenloom.arrays import Array
from tokenloom.recipe import Source
from tokenloom.tokenizer import Tokenizer

WITH_CONTROLS = "with control strings kept as text"
FRAMED = "with control strings as separators"
"""Among those, the records in which they start, end or divide the text."""
UNKNOWN = "unknown_tokens"
MOST_LOST = 0.01
"""The part of a source's tokens that a default may lose."""
_FEW = 3
_JOIN_ABOVE = 1000  # more texts than this in one call are short ones, which are searched faster when joined
_SPARSE = 100_000  # control strings that are on average more characters apart than this are no separators


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """A pattern that captures any of these strings, the longest first. With none, it never matches."""
    return re.compile("(" + ("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)") + ")")


class ControlStrings:
    """Finds records whose text spells one of the tokenizer's control tokens, such as <|endoftext|>."""

    def __init__(self, tokenizer: Tokenizer, but: str = "") -> None:
        """Leaves out the tokens with `but` in them, and the unknown token, which corpora such as WikiText spell."""
        tokens = [
            token
            for token, number in tokenizer.control_tokens.items()
            if len(token) > 1 and number != tokenizer.unk_id and not (but and but in token.lower())
        ]
        self._pattern = any_of(tokens)
        self._only = tokens[0] if len(tokens) == 1 else None
        self._starts = {token[0] for token in tokens}

    def _holds_any(self, text: str) -> bool:
        # One character is found by memchr, many times as fast as a string, and that again as fast as a pattern.
        if not any(map(text.__contains__, self._starts)):
            return False
        return self._only in text if self._only else bool(self._pattern.search(text))

    def count(self, texts: list[str]) -> Counter[str]:
        """How many of these texts, one for each record, count as WITH_CONTROLS and as FRAMED."""
        many = len(texts) > _JOIN_ABOVE
        suspects = filter(self._holds_any, texts) if not many or self._holds_any("\0".join(texts)) else ()
        counts: Counter[str] = Counter()
        for text in suspects:
            counts.update(self.of_record([text]))
        return counts

    def of_record(self, texts: Iterable[str]) -> list[str]:
        """The counters that a record with these texts adds to: none, WITH_CONTROLS, or also FRAMED."""
        found = []
        for text in texts:
            if not (places := [match.span() for match in self._pattern.finditer(text)]):
                continue
            if not text[: places[0][0]].strip() or not text[places[-1][1] :].strip():
                return [WITH_CONTROLS, FRAMED]
            alone = any(text[start - 1] + text[stop] == "\n\n" for start, stop in places)
            if len(places) * _SPARSE >= len(text) and (alone or len(places) >= _FEW):
                return [WITH_CONTROLS, FRAMED]
            found = [WITH_CONTROLS]
        return found


def count_unknown(ids: Array, tokenizer: Tokenizer) -> int:
    return 0 if tokenizer.unk_id is None else int(np.count_nonzero(ids == tokenizer.unk_id))


def missing_key_message(source: Source, counts: Mapping[str, int], tokens: int) -> str | None:
    """The message that asks for `special_tokens` or `unknown_tokens`, if these counts call for one. Else None."""
    records = counts.get("records", 0) + counts.get("records_added_by_map", 0) - counts.get("filtered", 0)
    having = counts.get(WITH_CONTROLS, 0)
    framed = counts.get(FRAMED, 0)
    widespread = 2 * (having if having >= _FEW else framed) > records or (framed >= _FEW and 20 * framed > records)
    if widespread and not source.wrote("special_tokens"):
        return (
            f"{having:,} of {records:,} records hold control strings of the tokenizer, such as its end of text, and "
            "these would be spelled out as plain text. To make them the tokens that they name, set special_tokens: "
            "parse. To keep them as text, set special_tokens: text."
        )
    if (unknown := counts.get(UNKNOWN, 0)) > MOST_LOST * tokens and source.unknown_tokens is None:
        return (
            f"{unknown:,} of {tokens:,} tokens ({unknown / tokens:.1%}) are the unknown token: the tokenizer cannot "
            "spell that text, and it would be lost. Use a tokenizer that covers the data, or set unknown_tokens: keep."
        )
    return None
