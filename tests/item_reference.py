"""The rule of docs/guides/decontamination.md, written slowly and plainly. Items and documents are lists of words."""

from fractions import Fraction


def phrases(words):
    return [tuple(words[at : at + 5]) for at in range(len(words) - 4)]


def covered(places):
    return {place + nth for place in places for nth in range(5)}


def found_words(item, file, document, threshold):
    """(found, total) for one of a file's items, or None if the document does not hold it."""
    size = len(item)
    if size < 16 and all(map(str.isdigit, item)):
        return None
    if size < 5:
        return (size, size) if size >= 3 and document[:size] == item else None
    own = phrases(item)
    others = [set(phrases(other)) for other in set(map(tuple, file))]
    boilerplate = [at for at, phrase in enumerate(own) if sum(phrase in other for other in others) >= 3]
    counted = covered(own.index(phrase) for phrase in own) - covered(boilerplate)
    spelled = {at for at in counted if not item[at].isdigit()}
    if len(counted) < 8 or not spelled:
        return (size, size) if any(document[at : at + size] == item for at in range(len(document))) else None
    found = 0
    for start in range(len(document)):
        passage = phrases(document[start : start + 2 * size])
        words = counted & covered(own.index(phrase) for phrase in passage if phrase in own)
        if 2 * len(words & spelled) >= len(spelled):
            found = max(found, len(words))
    return (found, len(counted)) if found >= max(8, Fraction(str(threshold)) * len(counted)) else None
