"""Reads characters.txt: what each character is folded to, and the class of the result."""

import functools
from importlib import resources

import numpy as np

from tokenloom.arrays import Array, bounds, expand

SPACE, LETTER, MARK, UNSPACED, DIGIT, _IGNORED = range(6)
CLASS_BITS = 3
CODES = 0x110000
_CLASSES = {"letter": LETTER, "mark": MARK, "unspaced": UNSPACED, "digit": DIGIT, "ignored": _IGNORED}


@functools.cache
def folded_characters() -> tuple[Array, Array]:
    """(edges, folded): code point c becomes folded[edges[c]:edges[c + 1]], each `code << CLASS_BITS | class`."""
    classes = np.full(CODES, SPACE, np.uint8)
    folds = _hangul()
    for line in resources.files(__package__).joinpath("characters.txt").read_text("ascii").splitlines():
        if line.startswith("#"):
            continue
        first, second, *rest = line.split()
        if second == "=":
            folds[int(first, 16)] = [int(code, 16) for code in rest]
        else:
            classes[int(first, 16) : int(second, 16) + 1] = _CLASSES[rest[0]]

    changed = np.array(list(folds))
    counts = np.ones(CODES, np.int32)
    counts[changed] = list(map(len, folds.values()))
    edges = bounds(counts)
    codes = np.repeat(np.arange(CODES, dtype=np.uint32), counts)
    owner, place = expand(counts[changed])
    codes[edges[changed][owner] + place] = [code for fold in folds.values() for code in fold]
    kept = classes[codes] != _IGNORED
    return bounds(kept).astype(np.uint32)[edges], (codes << CLASS_BITS | classes[codes])[kept]


def _hangul() -> dict[int, list[int]]:
    """The letters of each Hangul syllable: one of 19 consonants, one of 21 vowels, and perhaps one of 27 consonants."""
    folds = {}
    for number in range(19 * 21 * 28):
        letters = [0x1100 + number // (21 * 28), 0x1161 + number // 28 % 21]
        if number % 28:
            letters.append(0x11A7 + number % 28)
        folds[0xAC00 + number] = letters
    return folds
