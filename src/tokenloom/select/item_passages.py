"""Where a match of a test item lies in its document: its tokens, and their text."""

from tokenloom.arrays import Ints
from tokenloom.select.item_index import PHRASE
from tokenloom.select.item_search import ROW, SHARD, START, STOP, TOTAL
from tokenloom.select.selection import Scope
from tokenloom.words.places import WordPlaces


class Passages:
    """Takes rows of what `item_search.search` returns for the scope's source."""

    def __init__(self, scope: Scope) -> None:
        self._places = WordPlaces(scope.words(scope.name))

    def tokens(self, match: Ints) -> tuple[int, int] | None:
        """Start and stop within the document. None if the words are not stored as tokens."""
        return self._places.tokens(*_words_of(match))

    def text(self, match: Ints, most: int) -> str:
        return self._places.passage(*_words_of(match), most)


def _words_of(match: Ints) -> tuple[int, int, int, int, bool]:
    """A short item was found among the words without the system prompt, and any other among all."""
    shard, row, start, stop, total = match[[SHARD, ROW, START, STOP, TOTAL]].tolist()
    return shard, row, start, stop, total >= PHRASE
