"""The true similarity of two texts, in plain Python. It shares no code with the tools whose results it checks."""

import re
import unicodedata

SHINGLE_WORDS = 5
# Thai, kana and Han are written without spaces, so each of their characters counts as a word.
_UNSPACED = "\u0e01-\u0e3a\u0e40-\u0e4e\u3041-\u3096\u30a1-\u30fa\u30fc\u3400-\u9fff"
WORD = re.compile(f"[{_UNSPACED}]|[^\\W_{_UNSPACED}]+")

Shingles = set[tuple[str, ...]]


def words(text: str) -> list[str]:
    return WORD.findall(unicodedata.normalize("NFKC", text).casefold())


def shingles(text: str) -> Shingles:
    """A text of under five words is one shingle."""
    found = words(text)
    return set(zip(*(found[start:] for start in range(SHINGLE_WORDS)), strict=False)) or {tuple(found)}


def jaccard(first: Shingles, second: Shingles) -> float:
    shared = len(first & second)
    return shared / (len(first) + len(second) - shared)
