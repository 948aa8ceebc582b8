"""Cutting a huge document into pieces whose ids, end to end, are those of the whole."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

# Each pattern matches at a place to cut. What it consumes belongs to neither piece.

# For the patterns in `patterns.py`. None of them looks behind, and none runs from a visible character into a space,
# from a letter or digit into a line break, or from a lone line break into a letter or digit.
_PLAIN = "[0-9A-Za-z\u0410-\u044f\u3041-\u3096\u4e00-\u9fa5]"
AT_WORD_ENDS = re.compile(rf"(?<=\S)(?= )|(?<={_PLAIN})(?=[\r\n])|(?<=\S\n)(?={_PLAIN})")
# One space between characters that every normalizer leaves as letters or digits.
BEFORE_SPACE = re.compile(f"(?<={_PLAIN})(?= {_PLAIN})")
# The same, for tokenizers that put a space of their own in front of each text.
DROPPING_SPACE = re.compile(f"(?<={_PLAIN}) (?={_PLAIN})")

_PIECE = 1 << 15  # characters: short enough that a batch of pieces spreads over the cores
_BATCH = 1 << 21


@dataclass(frozen=True)
class Cuts:
    """Cut where `pattern` matches, unless one of the `added` tokens is near: those may span or strip a space."""

    pattern: re.Pattern[str]
    added: tuple[str, ...] = ()


def joins_words(vocabulary: Iterable[str]) -> bool:
    """Whether any SentencePiece-style token runs from a word into the space after it."""
    return re.search(f"{_PLAIN}▁", "\n".join(vocabulary)) is not None


def pieces(chunks: Iterable[str], cuts: Cuts | None, piece: int = _PIECE, batch: int = _BATCH) -> Iterator[list[str]]:
    """The joined chunks in pieces of at least `piece` characters, about `batch` characters at a time."""
    held: list[str] = []
    size, due = 0, batch
    for chunk in chunks:
        for start in range(0, len(chunk), batch):
            held.append(chunk[start : start + batch])
            size += len(held[-1])
            if cuts and size >= due:
                *ready, rest = _split("".join(held), cuts, piece)
                # Waiting for twice the text keeps the search linear where there is nowhere to cut.
                held, size, due = [rest], len(rest), max(batch, 2 * len(rest))
                if ready:
                    yield ready
    if size:
        text = "".join(held)
        yield _split(text, cuts, piece) if cuts else [text]


def _split(text: str, cuts: Cuts, piece: int) -> list[str]:
    reach = max(map(len, cuts.added), default=0) + 2
    result = []
    start, position = 0, piece
    while (found := cuts.pattern.search(text, position)) and found.end() + reach <= len(text):
        near = text[max(0, found.start() - reach) : found.end() + reach]
        if any(token in near for token in cuts.added):
            position = found.end() + reach
        else:
            result.append(text[start : found.start()])
            start, position = found.end(), found.end() + piece
    return [*result, text[start:]]
