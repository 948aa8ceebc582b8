import itertools
import random
import unicodedata
from importlib import resources

import numpy as np
import pytest
import words_reference as reference
import xxhash

from tokenloom.words import VERSION, join_digits, words_of_texts
from tokenloom.words.hashed import WordHasher

AWKWARD = [*"aZstdm019 .,'\n中がｶﾞก้क्षिال\u064e한ß½ﷺ㌖\u0301\xad\u200b🙂٣𝐀\U00020000", "ll", "re", "ve", " the"]
same_unicode = pytest.mark.skipif(
    unicodedata.unidata_version != reference.UNICODE, reason="this Python has another version of Unicode"
)


def listed(words):
    return [words.hashes[start:stop].tolist() for start, stop in itertools.pairwise(words.edges)]


@pytest.mark.parametrize(
    ("variants", "words"),
    [
        (
            ["Hello, World!", "hello\n\tWORLD", "Ｈｅｌｌｏ—𝐰𝐨𝐫𝐥𝐝", "hel\xadlo\u200bworld", "hello\ud800world"],
            "hello world",
        ),
        (["Café Straße ﬁn Łódź", "cafe\u0301 STRASSE fin lodz"], "cafe strasse fin lodz"),
        (["$1,000.50", "1000.50 $", "1 @,@ 000 @.@ 50", "١٬٠٠٠٫٥٠"], "1 0 0 0 5 0"),
        (["I don't", "i don’t", "I DONT", "i don ' t", "I donʼt"], "i dont"),
        (["we'll see Janet's", "well see Janets"], "well see janets"),
        ([r"\frac{1}{2}x^2+3y", r"\frac 12 x ^ {2} + 3 y"], "frac 1 2 x 2 3 y"),
        (["你好，世界", "你 好 世 界。"], "你 好 世 界"),
        (["ガスabc", "ｶﾞｽ abc"], "カ\u3099 ス abc"),
        (["น้ำดี"], "น้ํ า ดี"),
        (["नमस्ते दुनिया।"], "नमस्ते दुनिया"),
        (["كَتَبَ الوَلَدُ", "كتـــب الولد"], "كتب الولد"),
        (["", " ?! 🙂"], ""),
    ],
)
def test_variants_have_the_same_words(variants, words):
    assert listed(words_of_texts(variants)) == [reference.hashes(words)] * len(variants)
    assert reference.words(words) == words.split()


def test_digits_and_vowel_signs_matter():
    texts = ["16 eggs", "61 eggs", "016 eggs", "eggs", "दिन", "दान", "か", "が"]
    assert len(set(map(tuple, listed(words_of_texts(texts))))) == len(texts)


def test_jumbles_equal_the_reference():
    rng = random.Random(0)
    texts = ["".join(rng.choices(AWKWARD, k=rng.randrange(20))) for _ in range(3000)] + ["㌖" * 9000, "a" * 999]
    assert listed(words_of_texts(texts)) == list(map(reference.hashes, texts))
    texts += ["".join(rng.choices("0123456789 s", k=rng.randrange(40))) for _ in range(300)]
    assert listed(join_digits(words_of_texts(texts))) == list(map(reference.joined_hashes, texts))
    assert len(words_of_texts([])) == 0
    assert listed(words_of_texts(["one", " " * (1 << 20) + "two", "three"])) == listed(
        words_of_texts(["one", "two", "three"])
    )


def test_any_division_into_tokens_gives_the_same_words_even_of_broken_utf8():
    rng = random.Random(1)
    units = [
        *map(str.encode, AWKWARD),
        b"\xe4\xb8",
        b"\x80",
        b"\xff",
        b"\xc1\x81",
        b"\xed\xa0\x80",
        b"\xf7\xbf\xbf\xbf",
    ]
    data = b"".join(rng.choices(units, k=20_000))
    cuts = [0, *sorted(rng.choices(range(len(data)), k=len(data) // 3)), len(data)]
    hasher = WordHasher([data[start:stop] for start, stop in itertools.pairwise(cuts)])
    tokens = np.arange(len(cuts) - 1)
    expected = [reference.hashes(data.decode(errors="replace"))]
    assert listed(hasher.of_documents(tokens, np.array([[0, len(tokens)]]), np.array([1]))) == expected
    assert listed(hasher.of_long_document((part, False) for part in np.array_split(tokens, 999))) == expected


def test_an_id_beyond_the_vocabulary_is_a_space():
    words = WordHasher([b"a", b"b"]).of_documents(np.array([0, 1, 2**32 - 1, 1]), np.array([[0, 4]]), np.array([1]))
    assert listed(words) == [reference.hashes("ab b")]


def test_the_words_of_every_character_are_those_of_this_version():
    words = words_of_texts(["".join(f"a{chr(code)}b1{chr(code)}2" for code in range(0x32000))])
    assert (VERSION, xxhash.xxh3_64_hexdigest(words.hashes.astype("<u8").data)) == (2, "527ce85f6eb7c2f0")


@same_unicode
@pytest.mark.slow
def test_the_table_is_the_one_that_the_reference_writes():
    assert resources.files("tokenloom.words").joinpath("characters.txt").read_text().splitlines() == [
        *reference.table()
    ]


def test_hangul_is_folded_as_unicode_has_it():
    text = " ".join(map(chr, reference.HANGUL))
    assert listed(words_of_texts([text])) == [reference.hashes(text)]
