"""The rule by which a document holds a test item."""

import random

import numpy as np
import pytest
from item_reference import found_words

from tokenloom.select.item_index import find_items, find_short_items, index_items
from tokenloom.words import words_of_texts

QUESTION = (
    "A baker sells 24 rolls each morning and half as many cakes each evening, but on Sundays she closes early and "
    "sells only rolls. How many items does she sell in one week?"
)
FILLER = "the weft crosses over and under while a shuttle carries thread through every open shed "


def matches(files, documents, thresholds=None):
    numbers = np.repeat(np.arange(len(files)), list(map(len, files)))
    index = index_items(words_of_texts([item for file in files for item in file]), numbers, thresholds or [0.7])
    words = words_of_texts(documents)
    return np.concatenate([find_items(index, words), find_short_items(index, words)]).tolist()


def holds(items, document):
    return sorted({match[1] for match in matches([items], [document])})


@pytest.mark.parametrize("seed", range(12))
def test_it_equals_the_reference(seed):
    rng = random.Random(seed)
    vocabulary = [f"w{letter}x" for letter in "abcdefghijklmnopqrstuvwxyz"[: rng.choice([2, 3, 26])]]
    vocabulary += list("01234567") * (seed % 3)

    def some(most):
        return rng.choices(vocabulary, k=rng.randrange(most))

    def damaged(item):
        words = [word for old in item for word in (some(3) if rng.random() < 0.06 else [old])]
        cut = rng.randrange(len(words) + 1)
        return words[:cut] + some(rng.choice([1, 1, 2 * len(item) + 1])) + words[cut:]

    opening = some(12)
    files = [[rng.choice([opening, []]) + some(rng.choice([7, 30])) for _ in range(6)] for _ in range(2)]
    files[0] += files[0][:1] * 2 + files[1][:1]
    thresholds = [rng.choice([0.3, 0.7, 1]) for _ in files]
    items = [(item, file, threshold) for file, threshold in zip(files, thresholds, strict=True) for item in file]
    documents = [some(rng.choice([1, 20])) + damaged(rng.choice(items)[0]) + some(8) for _ in range(14)] + [[]]
    expected = {
        (at, number): found
        for at, document in enumerate(documents)
        for number, (item, file, threshold) in enumerate(items)
        if (found := found_words(item, file, document, threshold))
    }
    best = {}
    texts = [[" ".join(item) for item in file] for file in files]
    for at, number, found, total, start, stop in matches(texts, list(map(" ".join, documents)), thresholds):
        best[at, number] = max(best.get((at, number), (0, 0)), (found, total))
        item, file, threshold = items[number]
        assert found_words(item, file, documents[at][start:stop], threshold) == (found, total)
    assert expected
    assert best == expected


def test_a_long_page_hides_no_item_and_each_place_is_given():
    changed = QUESTION.upper().replace(" ", " \n ").replace(",", " ;")
    found = matches([[QUESTION]], [FILLER * 200 + changed + " " + FILLER * 200 + QUESTION])
    assert found == [[0, 0, 34, 34, 3000, 3034], [0, 0, 34, 34, 6034, 6068]]


def test_a_changed_number_still_matches_and_half_an_item_does_not():
    assert holds([QUESTION], QUESTION.replace("Sundays", "Mondays").replace("week", "year")) == [0]
    assert holds([QUESTION], QUESTION[:80]) == []


def test_phrases_scattered_over_a_long_document_do_not_add_up():
    words = QUESTION.split()
    parts = [" ".join(words[at : at + 6]) + " " for at in range(0, len(words), 6)]
    assert holds([QUESTION], "um ".join(parts)) == [0]
    assert holds([QUESTION], (FILLER * 2).join(parts)) == []


def test_boilerplate_neither_makes_a_match_nor_hides_one():
    opening = "Read the question with care, think step by step, and then say which of the following is true. " * 2
    asked = ["Owls hunt mice at night in the old barn", "Seals dive under ice for up to an hour", "Bees dance", "Ants"]
    items = [opening + one for one in asked]
    assert holds(items, opening + "Cats sleep") == []
    assert holds(items, f"{FILLER} {asked[1]} {FILLER}") == [1]
    assert holds(items, f"{FILLER} Bees dance") == []
    assert holds(items, f"{FILLER} {items[2]} {FILLER}") == [2]


def test_a_phrase_that_an_item_repeats_counts_once():
    assert holds(["ha " * 100 + QUESTION], "ha " * 500) == []


@pytest.mark.parametrize("before", ["", "7.", "12)", "Problem 345:"])
def test_numbers_around_an_item_do_not_hide_it(before):
    items = [
        "Simplify $\\sqrt{242}$.",
        "What is $9^3 + 3(9^2) + 3(9) + 1$?",
        "1001, 1002, 1004 and 1008 add up to what?",
    ]
    for number, item in enumerate(items):
        assert holds(items, f"{FILLER} {before} {item} 1000 {FILLER}") == [number]


def test_digits_alone_make_no_match():
    items = ["Evaluate 1+2+3+4+5+6+7+8+9+10", "12 + 345 =", "1 2 3", "31415926 + 27182818 ="]
    assert holds(items, "Pages: 1 2 3 4 5 6 7 8 9 10. Write to 12345 Main Street.") == []
    assert holds(items, "1 2 3 go, 31415926 + 27182") == []
    assert holds(items, f"{items[0]} and {items[3]} 58598744") == [0, 3]


def test_a_short_item_matches_only_at_the_start():
    items = ["Can pigs fly?", "Why not?", "Where do the swallows sleep?"]
    assert holds(items, "can pigs fly - no") == [0]
    assert holds(items, "Why not? Can pigs fly? Where do the swallows sleep?") == [2]
    assert holds(items[:1], "Can pigs") == []
