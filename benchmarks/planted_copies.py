"""Plants near-copies, chains and boilerplate among the pages of a corpus, from a seed."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from random import Random

from benchmarks.shingles import SHINGLE_WORDS, WORD, jaccard, shingles

CHAIN_PAGES = 12
SITE_PAGES = 100
LEAST_WORDS = 20


def replace_words(text: str, similarity: float, random: Random) -> str:
    """Replaces scattered words with others of the text. Each costs both sides up to five shingles."""
    spans = [match.span() for match in WORD.finditer(text)]
    count = round(len(spans) * (1 - similarity) / (1 + similarity) / SHINGLE_WORDS)
    edited = text
    for start, end in sorted(random.sample(spans, max(count, 1)), reverse=True):
        edited = edited[:start] + text[slice(*random.choice(spans))] + edited[end:]
    return edited


def edit(text: str, similarity: float, other: str, random: Random) -> str:
    """A copy with about this Jaccard: words replaced, the end cut off, or a header taken from `other`."""
    kind = random.choice(["words", "words", "cut", "header"])
    if kind == "words":
        copy = replace_words(text, similarity, random)
    elif kind == "cut":
        copy = text[: round(len(text) * similarity)]
    else:
        copy = other[: round(len(text) * (1 / similarity - 1))] + "\n" + text
    return " ".join(copy.lower().split()) if random.random() < 0.25 else copy


def chain(text: str, random: Random) -> list[str]:
    """Each page is close to the one before it, and the last is far from the first."""
    pages = [text]
    while len(pages) < CHAIN_PAGES:
        pages.append(replace_words(pages[-1], 0.92, random))
    return pages


def site(boilerplate: str, bodies: Sequence[str], random: Random) -> list[str]:
    """Pages that are no copies, though their shared header gives them a Jaccard of about 0.5 to 0.7."""
    return [f"{boilerplate}\n{body[: round(len(boilerplate) * random.uniform(0.22, 0.5))]}" for body in bodies]


def excerpts(pages: Sequence[str], random: Random) -> Iterator[str]:
    """Each page once, cut to between 200 and 6,400 characters. Short pages are where an estimate errs most."""
    for page in pages:
        excerpt = page[: round(200 * 2 ** random.uniform(0, 5))]
        if len(WORD.findall(excerpt)) >= LEAST_WORDS:
            yield excerpt


def plant(corpus: Sequence[str], seed: int = 0) -> tuple[list[str], list[tuple[int, int, float]]]:
    """The pages in a random order, and (page, page, true Jaccard) of each planted pair.

    Up to 2,000 pages get a copy, half of them at 0.9 or more and half from 0.5 to 0.9. For each 50 of them there is a
    chain, and for each 400 a site, of whose pages every fifth has a copy too. The other pages stay as they are.
    """
    random = Random(seed)
    corpus = random.sample(corpus, len(corpus))
    count = min(2000, len(corpus) // 3)
    chains, sites = count // 50, count // 400
    pages: list[str] = []
    pairs: list[tuple[int, int]] = []

    def add(*related: str) -> None:
        pairs.extend(pairwise(range(len(pages), len(pages) + len(related))))
        pages.extend(related)

    for text in excerpts([corpus.pop() for _ in range(count)], random):
        similarity = random.uniform(0.9, 1) if random.random() < 0.5 else random.uniform(0.5, 0.9)
        add(text, edit(text, similarity, random.choice(corpus), random))
    for text in excerpts([corpus.pop() for _ in range(chains)], random):
        add(*chain(text, random))
    for _ in range(sites):
        boilerplate = max((corpus.pop() for _ in range(5)), key=len)[:2000]
        for number, text in enumerate(site(boilerplate, [corpus.pop() for _ in range(SITE_PAGES)], random)):
            if number % 5:
                add(text)
            else:
                add(text, replace_words(text, 0.95, random))
    pages += corpus

    order = random.sample(range(len(pages)), len(pages))
    place = {page: at for at, page in enumerate(order)}
    measured = [(place[a], place[b], jaccard(shingles(pages[a]), shingles(pages[b]))) for a, b in pairs]
    return [pages[page] for page in order], measured
