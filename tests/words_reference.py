"""The rule of `tokenloom.words`, slowly. Run on Python 3.11, this file prints words/characters.txt."""

import functools
import itertools
import re
import unicodedata

UNICODE = "14.0.0"


def _codes(ranges):
    pairs = (part.split("-") for part in ranges.split())
    return frozenset(code for pair in pairs for code in range(int(pair[0], 16), int(pair[-1], 16) + 1))


# Combining accents, the vowel points of Hebrew, Arabic and Syriac, the tatweel, and variation selectors.
ACCENTS = _codes(
    "300-36F 483-489 591-5BD 5BF 5C1-5C2 5C4-5C5 5C7 610-61A 640 64B-65F 670 6D6-6DC 6DF-6E4 6E7-6E8 6EA-6ED 730-74A "
    "180B-180F 1AB0-1AFF 1DC0-1DFF 20D0-20FF FE00-FE0F FE20-FE2F E0100-E01EF"
)
# Thai, Lao, Tibetan, Burmese, Khmer, the Tai scripts, kana, Bopomofo, Han and Yi.
UNSPACED = _codes(
    "E00-109F 1780-17FF 1950-19FF 1A20-1AAF 3005-31BF 31F0-31FF 3400-A48F A9E0-A9FF AA60-AADF F900-FAFF 1AFF0-1B16F"
)
HAN_PLANES = range(0x20000, 0x40000)
HANGUL = range(0xAC00, 0xD7A4)
PLAIN = str.maketrans({"ı": "i", "ø": "o", "ł": "l", "đ": "d", "ħ": "h", "æ": "ae", "œ": "oe"})
ENDINGS = ("s", "t", "d", "m", "ll", "re", "ve")
DIGITS = frozenset("0123456789")
SYMBOLS = {"letter": "a", "mark": "m", "unspaced": "u", "digit": "0", "space": " ", "ignored": ""}


@functools.cache
def fold(character):
    text = character
    for _ in range(2):
        text = unicodedata.normalize("NFKD", text).casefold()
    return "".join(str(unicodedata.decimal(each, each)) for each in text.translate(PLAIN))


@functools.cache
def class_of(character):
    code = ord(character)
    category = unicodedata.category(character)
    if code in ACCENTS or (category == "Cf" and code != 0x200B):
        return "ignored"
    if code in HAN_PLANES:
        return "unspaced"
    if category == "Nd":
        return "digit"
    if category[0] == "M":
        return "mark"
    if category[0] not in "LN" or 0x2B9 <= code <= 0x2BF:  # those are apostrophes
        return "space"
    return "unspaced" if code in UNSPACED else "letter"


def words(text):
    folded = [each for each in "".join(map(fold, text)) if class_of(each) != "ignored"]
    classes = "".join(SYMBOLS[class_of(each)] for each in folded)
    found = []
    for match in re.finditer(r"um*|[am]+|0", classes):
        word = "".join(folded[slice(*match.span())])
        if found and word in ENDINGS and found[-1] not in DIGITS:
            found[-1] += word
        else:
            found.append(word)
    return found


@functools.cache
def hash_word(word):
    value = 0
    for character in word:
        value = (value * 0x9E3779B97F4A7C15 + ord(character)) % 2**64
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    value = (value ^ value >> 27) * 0x94D049BB133111EB % 2**64
    return value ^ value >> 31


def hashes(text):
    return [ord(word) if word in DIGITS else hash_word(word) for word in words(text)]


def joined_hashes(text):
    found = []
    for is_digit, run in itertools.groupby(words(text), DIGITS.__contains__):
        if not is_digit:
            found += run
            continue
        digits = "".join(run)
        cuts = [end for end in range(4, len(digits)) if int(digits[end - 4 : end]) % 7 in (1, 2)]
        found += (digits[start:stop] for start, stop in itertools.pairwise([0, *cuts, len(digits)]))
    return list(map(hash_word, found))


def table():
    assert unicodedata.unidata_version == UNICODE
    yield f"# Derived from Unicode {UNICODE} by tests/words_reference.py. After a change, raise words.VERSION."
    yield "# FIRST LAST CLASS: the class of these characters. Those that no line names are spaces."
    yield "# CODE = CODES: what a character is folded to. Hangul syllables are folded by arithmetic."
    for name, run in itertools.groupby(range(0x110000), lambda code: class_of.__wrapped__(chr(code))):
        if name != "space":
            codes = list(run)
            yield f"{codes[0]:X} {codes[-1]:X} {name}"
    for code in range(0x30000):
        if code not in HANGUL and (folded := fold.__wrapped__(chr(code))) != chr(code):
            yield f"{code:X} = " + " ".join(f"{ord(each):X}" for each in folded)


if __name__ == "__main__":
    print("\n".join(table()))
