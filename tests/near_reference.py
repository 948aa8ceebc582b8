"""The specification in docs/guides/near-copies.md, written slowly and plainly."""

import functools
from collections import defaultdict
from fractions import Fraction

from tokenloom.words import join_digits, words_of_texts

ALL = (1 << 64) - 1


def mix(value):
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & ALL
    value = (value ^ value >> 27) * 0x94D049BB133111EB & ALL
    return value ^ value >> 31


@functools.cache
def shingles(text):
    words = join_digits(words_of_texts([text])).hashes.tolist()
    return frozenset(
        sum(word * 0xD6E8FEB86659FD93 ** (4 - place) for place, word in enumerate(words[at : at + 5])) & ALL
        for at in range(len(words) - 4)
    )


@functools.cache
def signature(text):
    values = [((shingle ^ shingle >> 32) * 0xD6E8FEB86659FD93 & ALL) >> 32 for shingle in shingles(text)]
    slots = []
    for slot in range(128):
        factor = mix(slot + 1) | 1
        own = [value for value in values if value >> 25 == slot] or [value * factor % (1 << 32) for value in values]
        slots.append(min(own, default=0))
    return slots


def agreement(one, other):
    return sum((a - b) % (1 << 16) == 0 for a, b in zip(signature(one), signature(other), strict=True))


def similarity(one, other):
    either = shingles(one) | shingles(other)
    return Fraction(len(shingles(one) & shingles(other)), len(either)) if either else Fraction(one == other)


def matches(texts, threshold, others=None):
    """{place of a text that goes: place of the kept one}. With `others`, the kept one is among those."""
    threshold = Fraction(str(threshold))
    width = max([1] + [w for w in range(1, 9) if (1 - threshold**w) ** (128 // w) <= Fraction(1, 100)])
    targets = texts if others is None else others
    buckets = defaultdict(list)

    def bands(text):
        slots = signature(text)
        return [(b, *slots[b * width : (b + 1) * width]) if shingles(text) else (b, text) for b in range(128 // width)]

    def keep(place):
        for band in bands(targets[place]):
            buckets[band].append(place)

    for place in range(len(others or ())):
        keep(place)
    found = {}
    for place, text in enumerate(texts):
        proposed = {kept for band in bands(text) for kept in buckets[band][-8:]}
        agreeing = {kept: agreement(text, targets[kept]) for kept in proposed}
        ranked = sorted((-n, kept) for kept, n in agreeing.items() if n >= (threshold - Fraction(1, 5)) * 128)
        close = [kept for _, kept in ranked[:8] if similarity(text, targets[kept]) >= threshold]
        if close:
            found[place] = close[0]
        elif others is None:
            keep(place)
    return found
