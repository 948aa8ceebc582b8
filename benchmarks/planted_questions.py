"""Hides test questions in long pages, with other case, spacing and punctuation, from a seed."""

import json
import re
import textwrap
from collections.abc import Sequence
from pathlib import Path
from random import Random

FIELDS = {"gsm8k_test.jsonl": "question", "math500_limo_eval.jsonl": "problem"}

CASES = {"upper": str.upper, "lower": str.lower, "title": str.title}
SPACINGS = {
    "wrapped": lambda text: textwrap.fill(text, 40, break_long_words=False, subsequent_indent="\t"),
    "wide": lambda text: text.replace(" ", "\u00a0 "),
    "around marks": lambda text: re.sub(r"([^\w\s])", r" \1 ", text),
}
PUNCTUATIONS = {
    "typeset": lambda text: text.translate(str.maketrans("'\u2019\"-?*", "\u2019'\u201d\u2013\uff1f\u00d7")),
    "to spaces": lambda text: re.sub(r"[^\w\s]", " ", text),
    "deleted": lambda text: re.sub("[.,;:!?$'\u2019\"]", "", text),
}


def read_questions(data: Path, file: str) -> list[str]:
    with (data / file).open(encoding="utf-8") as lines:
        return [json.loads(line)[FIELDS[file]] for line in lines]


def disguise(question: str, random: Random) -> str:
    for styles in (PUNCTUATIONS, SPACINGS, CASES):
        question = random.choice(list(styles.values()))(question)
    return question


def hide(question: str, corpus: Sequence[str], characters: int, random: Random) -> str:
    """A page of this many characters from the corpus, with the disguised question between two of its words.

    One question in four stands between two numbers, as it would in a numbered list with answers.
    """
    page = ""
    while len(page) < characters:
        page += random.choice(corpus) + "\n"
    page = page[:characters]
    at = page.rfind(" ", 0, random.randrange(characters)) + 1
    hidden = disguise(question, random)
    if random.random() < 0.25:
        hidden = f"{random.randrange(1, 100)}. {hidden}\n{random.randrange(1000)}"
    return f"{page[:at]}\n{hidden}\n{page[at:]}"
