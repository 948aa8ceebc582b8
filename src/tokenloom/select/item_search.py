"""Searches the training documents of a store for test items, on all cores, and keeps the result in the cache."""

from collections.abc import Iterator

import numpy as np

from tokenloom.arrays import Array, Ints, groups
from tokenloom.cores import count_cores, in_order
from tokenloom.errors import TokenloomError
from tokenloom.select.item_index import DOCUMENT, PHRASE, ItemIndex, find_items, find_short_items
from tokenloom.select.items import Items
from tokenloom.select.selection import Scope
from tokenloom.store.files import StoreFiles
from tokenloom.words import OwnTextUnknown, StoreWords

SHARD, ROW, ITEM, FOUND, TOTAL, START, STOP = range(7)
"""The columns of a store's matches: those of `item_index.py`, with each document as a shard and a row of it."""
TASK_TOKENS = 1 << 21


def search(scope: Scope, items: Items) -> Ints:
    """The matches in the source's train split as it is stored, sorted by document.

    What other selections remove is searched too, so that a change to them costs no new search.
    """
    files = scope.stores[scope.name].whole
    lent = scope.lent_tokenizer(scope.name)
    what = ["test items", files.identity("train"), items.key, lent and lent.fingerprint]

    def build(_: object) -> dict[str, Array]:
        try:
            words = scope.words(scope.name)
        except TokenloomError as error:
            raise TokenloomError(f'Source "{scope.name}" cannot be searched for test items: {error}') from None
        try:
            return {"matches": _search(files, words, items).reshape(-1)}
        except OwnTextUnknown:
            file, line = items.origin(int(items.index.short.min()))
            raise TokenloomError(
                f'Source "{scope.name}" cannot be searched for test items of fewer than {PHRASE} words, such as '
                f"{file}:{line}. Its store is from an earlier release, which did not record where the user's text "
                "starts. Prepare it again from its raw files, or take those items out of the test file."
            ) from None

    found = scope.cache.shared_index(files.manifest.splits["train"].fingerprint, what, build)
    return np.asarray(found["matches"][:]).reshape(-1, 7)


def _search(files: StoreFiles, words: StoreWords, items: Items) -> Ints:
    index = items.index
    found = in_order(lambda task: _in_rows(words, index, *task), _tasks(files), count_cores())
    matches = np.concatenate([np.zeros((0, 7), np.int64), *filter(len, found)])
    return matches[np.lexsort((matches[:, START], matches[:, ITEM], matches[:, ROW], matches[:, SHARD]))]


def _tasks(files: StoreFiles) -> Iterator[tuple[int, Ints]]:
    """Rows of one shard with about TASK_TOKENS tokens, so that one large shard keeps all cores busy."""
    taken = files.taken("train")
    for number in range(*files.manifest.splits["train"].shards):
        if len(rows := np.flatnonzero(taken(number))):
            lengths = np.diff(files.whole_shard(number).checked("offsets"))[rows]
            for _, at in groups(np.cumsum(lengths) // TASK_TOKENS):
                yield number, rows[at]


def _in_rows(words: StoreWords, index: ItemIndex, shard: int, rows: Ints) -> Ints:
    found = [np.zeros((0, 6), np.int64)]

    def keep(own_rows: Ints, matches: Ints) -> None:
        matches[:, DOCUMENT] = own_rows[matches[:, DOCUMENT]]
        found.append(matches)

    # An item counts in a system prompt too. A short one has to open the conversation itself.
    for own_rows, batch in words.batches(shard, rows, shared=True):
        keep(own_rows, find_items(index, batch))
    for own_rows, batch in words.batches(shard, rows, shared=False) if len(index.short) else ():
        keep(own_rows, find_short_items(index, batch))
    matches = np.concatenate(found)
    return np.column_stack([np.full(len(matches), shard), matches])
