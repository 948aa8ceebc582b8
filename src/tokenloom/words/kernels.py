"""The compiled loops from token ids to hashes of words. The package's docstring has the rule."""

import numpy as np

from tokenloom.arrays import Array, Ints
from tokenloom.compiled import inlined, kernel
from tokenloom.words.characters import CLASS_BITS, CODES, DIGIT, LETTER, MARK, SPACE, UNSPACED

BASE = np.uint64(0x9E3779B97F4A7C15)
_ZERO = np.uint64(0)
_ONE = np.uint64(1)
_TEN = np.uint64(10)
DIGIT_ZERO = np.uint64(ord("0"))

# How a piece of tokens stands to the one before it.
GOES_ON, AFTER_SPACE = range(2)
# What the last word can still take.
_CLOSED, _IN_LETTERS, _IN_UNSPACED = range(3)
# The flags of a token. One that is not _OTHER is whole characters: some spaces, and then some letters.
_HAS_SPACES, _HAS_LETTERS, _OTHER = 1, 2, 4
_MOST_FOLDED = 18
"""The most characters that one is folded to."""
_INCOMPLETE = -1
_BROKEN = 0xFFFD

_S, _T, _D, _M = (np.uint64(ord(letter)) for letter in "stdm")
_LL, _RE, _VE = (np.uint64((ord(first) * int(BASE) + ord(last)) % 2**64) for first, last in ("ll", "re", "ve"))
ENDINGS = (_S, _T, _D, _M, _LL, _RE, _VE)
"""The polynomials of the words that join the one before them."""


@inlined
def _decode(byte: int, partial: int) -> tuple[int, int]:
    """Reads a byte of UTF-8. Returns the code point that it completes or else _INCOMPLETE, and the next `partial`.

    `partial` is 0 between characters. Within one, it is the bits so far << 4 | the size - 1 << 2 | the bytes to come.
    """
    if byte < 0x80:
        return byte, 0
    if byte >= 0xF8:
        return _BROKEN, 0
    if byte >= 0xC0:
        more = 1 + (byte >= 0xE0) + (byte >= 0xF0)
        return _INCOMPLETE, (byte & (0x3F >> more)) << 4 | more << 2 | more
    if partial == 0:
        return _BROKEN, 0
    code = (partial >> 4) << 6 | (byte & 0x3F)
    if partial & 3 > 1:
        return _INCOMPLETE, code << 4 | ((partial & 15) - 1)
    more = (partial >> 2) & 3
    least = 0x80 if more == 1 else 0x800 if more == 2 else 0x10000
    return (code if least <= code < CODES else _BROKEN), 0


@inlined
def _is_digit(word: np.uint64) -> bool:
    return bool(word - DIGIT_ZERO < _TEN)


@inlined
def _mix(word: np.uint64) -> np.uint64:
    word = (word ^ (word >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return word ^ (word >> np.uint64(31))


@kernel
def summarize_tokens(data: Array, starts: Ints, edges: Array, folded: Array, flags: Array, steps: Array) -> None:
    """Fills in each token's flags, and the (factor, term) by which its letters extend the polynomial of a word."""
    for token in range(len(flags)):
        flag = 0
        factor = _ONE
        term = _ZERO
        partial = 0
        for at in range(starts[token], starts[token + 1]):
            if partial != 0 and data[at] & 0xC0 != 0x80:
                flag |= _OTHER
            code, partial = _decode(np.int64(data[at]), partial)  # type: ignore[arg-type]
            if code == _BROKEN:
                flag |= _OTHER
            elif code != _INCOMPLETE:
                for place in range(edges[code], edges[code + 1]):
                    kind = folded[place] & ((1 << CLASS_BITS) - 1)
                    if kind == LETTER or (kind == MARK and flag & _HAS_LETTERS):
                        flag |= _HAS_LETTERS
                        factor *= BASE
                        term = term * BASE + np.uint64(folded[place] >> CLASS_BITS)
                    elif kind == SPACE and not flag & _HAS_LETTERS:
                        flag |= _HAS_SPACES
                    else:
                        flag |= _OTHER
        flags[token] = _OTHER if partial != 0 or flag == 0 else flag
        steps[token, 0] = factor
        steps[token, 1] = term


@kernel
def scan(
    tokens: Array,
    pieces: Ints,
    data: Array,
    starts: Ints,
    flags: Array,
    steps: Array,
    edges: Array,
    folded: Array,
    state: Ints,
    sums: Array,
    ends: Ints,
) -> bool:
    """Writes the polynomial of each word to sums[1:], and the number of words up to each piece's end to `ends`.

    A piece is (start, stop, how it stands to the one before). sums[0] and `state` carry the last word from call to
    call. Returns False, with `state` as it was, if `sums` is too short. It must be longer than all pieces together.
    """
    mode = state[0]
    partial = state[1]
    word = sums[0]
    count = 0
    spare = len(sums) - 1 - (pieces[:, 1] - pieces[:, 0]).sum()
    last_id = np.uint64(len(flags) - 1)
    for piece in range(len(pieces)):
        if pieces[piece, 2] != GOES_ON:
            mode = _CLOSED
            partial = 0
        for position in range(pieces[piece, 0], pieces[piece, 1]):
            token = min(np.uint64(tokens[np.uint64(position)]), last_id)
            flag = np.int64(flags[token])
            # 1. Most tokens take one step, which has no branch that depends on the text.
            if (flag & _OTHER) | partial == 0:
                has_letters = flag >> 1
                opens = has_letters & (flag | (mode != _IN_LETTERS))
                count += opens
                word = (word & np.uint64(opens - 1)) * steps[token, 0] + steps[token, 1]
                sums[np.uint64(count)] = word
                mode = has_letters
                continue
            # 2. The others are read a byte at a time. They may give more than the one word that is set aside for each.
            first = starts[token]
            stop = starts[token + _ONE]
            if spare < (stop - first) * _MOST_FOLDED:
                return False
            spare += count + 1
            for at in range(first, stop):
                byte = np.int64(data[np.uint64(at)])
                if partial != 0 and byte & 0xC0 != 0x80:
                    mode = _CLOSED
                code, partial = _decode(byte, partial)  # type: ignore[arg-type]
                if code == _INCOMPLETE:
                    continue
                for place in range(edges[np.uint64(code)], edges[np.uint64(code + 1)]):
                    kind = folded[place] & ((1 << CLASS_BITS) - 1)
                    if kind == SPACE:
                        mode = _CLOSED
                        continue
                    if kind == DIGIT:
                        goes_on = False
                        mode = _CLOSED
                    elif kind == UNSPACED:
                        goes_on = False
                        mode = _IN_UNSPACED
                    else:
                        goes_on = mode == _IN_LETTERS or (kind == MARK and mode == _IN_UNSPACED)
                        mode = mode if goes_on else _IN_LETTERS
                    count += not goes_on
                    word = (word * BASE if goes_on else _ZERO) + np.uint64(folded[place] >> CLASS_BITS)
                    sums[np.uint64(count)] = word
            spare -= count
        ends[piece] = count
    state[0] = mode
    state[1] = partial
    return True


@kernel
def finish(sums: Array, edges: Ints) -> None:
    """Joins endings to their words and turns the polynomials into hashes, in place. Moves the documents' `edges`."""
    count = 0
    start = 0
    for document in range(1, len(edges)):
        for at in range(start, edges[document]):
            word = sums[np.uint64(at)]
            is_short = (word == _S) | (word == _T) | (word == _D) | (word == _M)
            if (
                (is_short | (word == _LL) | (word == _RE) | (word == _VE))
                and at > start
                and not _is_digit(sums[count - 1])
            ):
                sums[count - 1] = sums[count - 1] * (BASE if is_short else BASE * BASE) + word
            else:
                sums[np.uint64(count)] = word
                count += 1
        start = edges[document]
        edges[document] = count
    for at in range(count):
        sums[at] = sums[at] if _is_digit(sums[at]) else _mix(sums[at])


@kernel
def join_digits(hashes: Array, edges: Ints) -> None:
    """Joins digits into longer words, in place. Moves the documents' `edges`."""
    count = 0
    at = 0
    for document in range(1, len(edges)):
        stop = edges[document]
        while at < stop:
            if not _is_digit(hashes[np.uint64(at)]):
                hashes[np.uint64(count)] = hashes[np.uint64(at)]
                count += 1
                at += 1
                continue
            first = at
            word = _ZERO
            last_four = 0
            goes_on = True
            while goes_on:
                word = word * BASE + hashes[at]
                last_four = last_four % 1000 * 10 + int(np.int64(hashes[at] - DIGIT_ZERO))
                at += 1
                goes_on = at < stop and _is_digit(hashes[at])
                if not goes_on or (at - first >= 4 and 1 <= last_four % 7 <= 2):
                    hashes[count] = _mix(word)
                    count += 1
                    word = _ZERO
        edges[document] = count
