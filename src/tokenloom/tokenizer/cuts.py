"""Cuts a huge document into pieces whose ids, end to end, are those of the whole.

A cut lies where no token can cross, so the ids after it do not depend on the text far before it. Each piece is encoded
behind the few characters that precede it, its lead, whose ids are then dropped. So whatever a tokenizer does at the
start of a text, such as adding a space, happens to the lead.

    text    ...the quick brown| fox jumps over| the lazy...
    piece           ick brown | fox jumps over
                    '--lead--'
"""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from tokenloom.arrays import Array, Ints
from tokenloom.errors import TokenloomError

Encode = Callable[[list[str]], tuple[Array, Ints]]

MOST_UNCUT_BYTES = 8 << 20
"""The engines need 50 to 120 times a piece's size in memory."""

_PIECE_CHARACTERS = 1 << 14  # short enough that a batch of pieces spreads over the cores
_BATCH_CHARACTERS = 1 << 19
_CONTEXT = 16  # characters on each side by which a place is judged

# Candidates for a cut. None lies inside a run of white space, which an added token could strip.
AT_SPACES = re.compile(r"(?<=\S)(?=\s)")
AT_NON_WORDS = re.compile(r"(?<=\S)(?=[\W\u3400-\u9fff])")
AFTER_CHARACTERS = re.compile(r"(?<=\S)|(?<=\S\s)(?=\S)")
_AT_WORD_EDGES = re.compile(r"(?<=\S)(?= )|(?<=\w)(?=\W)|(?<=\S\n)(?=\w)|(?<=[^\W\d])(?=\d)")


class Uncuttable(TokenloomError):
    """The error for a text that goes on too long with no place to cut. The caller adds file and line."""


@dataclass(frozen=True)
class Cuts:
    """The rule for where one tokenizer's texts can be cut."""

    places: re.Pattern[str]
    """Finds candidates."""
    divides: Callable[[str, str], bool]
    """Whether no token can cross a place, given the text just before it and just after it."""
    added: tuple[str, ...] = ()
    """No cut touches one of these tokens, which may span or strip a space."""


def at_word_edges(added: Iterable[str]) -> Cuts:
    """The cuts for the patterns in `patterns.py`, with or without NFC before them."""
    return Cuts(_AT_WORD_EDGES, _is_word_edge, tuple(added))


def between_words(places: re.Pattern[str], words: Callable[[str], list[str]], added: Iterable[str]) -> Cuts:
    """The cuts for a tokenizer that first splits a text into `words`, by looking only at neighbouring characters."""

    def divides(before: str, after: str) -> bool:
        first = words(before)
        both = words(before + after)
        return 0 < len(first) < len(both) and both[: len(first)] == first

    return Cuts(places, divides, tuple(added))


def between_merges(
    places: re.Pattern[str], normalize: Callable[[str], str], vocabulary: Iterable[str], added: Iterable[str]
) -> Cuts:
    """The cuts for BPE over a whole text. No merge joins two characters that are neighbours in no token."""
    tokens = "\0".join(vocabulary)

    def divides(before: str, after: str) -> bool:
        first = normalize(before)
        both = normalize(before + after)
        if first == normalize(before[:-1]) or not both.startswith(first):
            return False
        return 0 < len(first) < len(both) and both[len(first) - 1 : len(first) + 1] not in tokens

    return Cuts(places, divides, tuple(added))


def _is_word_edge(before: str, after: str) -> bool:
    """Whether every known pattern splits here. None of them looks behind, or runs across these four places."""
    left = unicodedata.category(unicodedata.normalize("NFC", before)[-1])[0]
    right = unicodedata.category(after[0])[0]
    if after[0] == " ":  # from a visible character into a space
        return True
    if before[-1] == "\n":  # from a lone line break into a letter or digit
        return right in "LN"
    if right == "N":  # from a letter into a digit
        return left == "L"
    # From a letter or digit into punctuation, a symbol or white space. An apostrophe may start an ending.
    return left in "LN" and (right in "PSZ" or after[0] in "\t\r\n") and after[0] != "'"


def encode_in_pieces(
    chunks: Iterable[str], cuts: Cuts | None, encode: Encode, most_bytes: int | None = None
) -> Iterator[Array]:
    """The ids of the joined chunks, a batch of pieces at a time. Raises Uncuttable at a piece over `most_bytes`."""
    # 1. Collect text until there is a batch of it.
    # 2. Split it at safe places. The last piece may go on in the next chunk, so it is held back.
    # 3. Encode the other pieces, each after its lead.
    lead = ""
    held: list[str] = []
    size = 0
    due = _BATCH_CHARACTERS
    for part in _parts(chunks):
        held.append(part)
        size += len(part)
        if size < due:
            continue
        pieces = _split("".join(held), cuts, encode, most_bytes)
        rest = pieces.pop()
        held = [rest]
        size = len(rest)
        due = max(
            _BATCH_CHARACTERS, 2 * size
        )  # waiting for twice the text keeps the search linear where there is no cut
        if pieces:
            yield _encode_after_lead(lead, pieces, encode)
            lead = pieces[-1][-_CONTEXT:]
    if size:
        yield _encode_after_lead(lead, _split("".join(held), cuts, encode, most_bytes), encode)


def _parts(chunks: Iterable[str]) -> Iterator[str]:
    return (
        chunk[start : start + _BATCH_CHARACTERS]
        for chunk in chunks
        for start in range(0, len(chunk), _BATCH_CHARACTERS)
    )


def _encode_after_lead(lead: str, pieces: list[str], encode: Encode) -> Array:
    """The ids of consecutive pieces, of which the first follows `lead`."""
    leads = [lead, *(piece[-_CONTEXT:] for piece in pieces[:-1])]
    ids, offsets = encode([before + piece for before, piece in zip(leads, pieces, strict=True)])
    starts = offsets[:-1] + np.diff(encode(leads)[1])
    return np.concatenate([ids[start:stop] for start, stop in zip(starts, offsets[1:], strict=True)])


def _split(text: str, cuts: Cuts | None, encode: Encode, most_bytes: int | None) -> list[str]:
    pieces = []
    start = 0
    while cuts and (stop := _next_cut(text, start + max(_PIECE_CHARACTERS, _CONTEXT), cuts, encode)):
        pieces.append(text[start:stop])
        start = stop
    pieces.append(text[start:])
    for piece in pieces:
        if most_bytes and 4 * len(piece) > most_bytes and len(piece.encode()) > most_bytes:
            raise Uncuttable(_uncuttable_message(piece, cuts, most_bytes))
    return pieces


def _next_cut(text: str, position: int, cuts: Cuts, encode: Encode) -> int | None:
    """A place from `position` on where the text can be cut, whatever may follow its end."""
    last = len(text) - max(map(len, cuts.added), default=0) - _CONTEXT
    misses = 0
    while (found := cuts.places.search(text, position)) and (place := found.start()) <= last:
        before = text[place - _CONTEXT : place]
        after = text[place : place + _CONTEXT]
        divided = cuts.divides(before, after) and not _touches(text, place, cuts.added)
        if divided and _keeps_ids(before, after, encode):
            return place
        misses += 1
        position = place + 1 + misses // 16  # so 8 million places that all fail take 16,000 looks
    return None


def _touches(text: str, place: int, tokens: tuple[str, ...]) -> bool:
    return any(token in text[max(0, place - len(token) - 1) : place + len(token) + 1] for token in tokens)


def _keeps_ids(before: str, after: str, encode: Encode) -> bool:
    """Confirms a cut on the engine itself, whose Unicode tables may be older than Python's."""
    ids, (_, size, _) = encode([before, before + after])
    return np.array_equal(ids[:size], ids[size : 2 * size])


def _uncuttable_message(piece: str, cuts: Cuts | None, most_bytes: int) -> str:
    limit = f"the limit of {most_bytes >> 20} MB"
    divide = "Divide it into shorter records (in a text file, set document: line or paragraph)"
    if cuts is None:
        return (
            f"the text is over {limit} for this tokenizer, which has no known place to cut a text without changing "
            f"its ids. {divide}."
        )
    middle = piece[len(piece) // 2 :][:20]
    return (
        f"the text runs past {limit} with no place where this tokenizer can cut it (near {middle!r}). {divide}, "
        "or put spaces or line breaks into it."
    )
