"""Lists the test items that a run trains on, and from which step. `dataclasses.asdict` of the result is JSON.

All text here is the user's own and is not escaped. Whoever prints it does that.
"""

import collections
import operator
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tokenloom.arrays import Ints
from tokenloom.errors import TokenloomError, TokenloomWarning, printable
from tokenloom.inspect.find import HORIZON
from tokenloom.inspect.find_rows import Wanted
from tokenloom.inspect.first_steps import FirstRow, first_rows
from tokenloom.order.blanks import NEVER
from tokenloom.order.run import FOREVER
from tokenloom.recipe import RecipeLike, load_recipe
from tokenloom.recipe.decontaminate_keys import checked_against
from tokenloom.select.decontaminate import read_items
from tokenloom.select.item_index import FEWEST
from tokenloom.select.item_passages import Passages
from tokenloom.select.item_search import FOUND, ITEM, ROW, SHARD, TOTAL, search
from tokenloom.select.items import Items
from tokenloom.select.opened import scope_of
from tokenloom.sources.open_run import OpenRun
from tokenloom.store.document_index import DocumentIndex


@dataclass(frozen=True, kw_only=True)
class Exposed:
    """A test item in a document that is trained. With `file`, `line` and `source` it is an entry of `exclude`."""

    test_file: str
    test_line: int
    item: int
    """Its number among the items of all test files, from 0. Several may share a line."""
    text: str
    """The item."""
    score: float
    """The share of its words that the document has."""
    source: str
    file: str
    line: int
    tokens: tuple[int, int] | None
    """Start and stop of the matching tokens within the document. None for a row that is served whole."""
    step: int
    """The first that has any of those tokens."""
    global_row: int
    inputs: int
    targets: int | None
    """How many of them carry loss in that row: 0 in a prompt, and None where an objective draws its targets."""


@dataclass(frozen=True, kw_only=True)
class Exposure:
    """What steps 0:end_step have of some test files."""

    end_step: int
    items: int
    """In the test files."""
    items_not_searched: int
    """Those with too little text."""
    items_trained: int
    items_not_trained: int
    """Those that the stored training documents hold, but these steps do not: removed, cut off or not reached."""
    matches: list[Exposed]
    """One for each item and document, in the order of the run."""


@dataclass(frozen=True)
class _Place:
    """One copy of one match, as the run numbers its tokens."""

    name: str
    """The source that has the store. Its group, if it has groups, is that of `wanted`."""
    match: Ints
    tokens: tuple[int, int] | None
    wanted: Wanted
    blanked_from: int


def exposure(
    recipe: RecipeLike, against: Any, *, step: int | None = None, prepare: bool = True, **overrides: Any
) -> Exposure:
    """Finds the test items that a run trains on before `step`, which by default is its end.

    `against` is written as the value of `decontaminate`, with paths from the working folder. `overrides` replace keys
    of the recipe.
    """
    if step is not None and (isinstance(step, bool) or not hasattr(step, "__index__") or step < 0):
        raise TokenloomError(f"step is a whole number from 0 (got {step!r}).")
    try:
        asked = tuple((keys, Path.cwd()) for keys in checked_against(against))
    except ValueError as error:
        raise TokenloomError(f"against: {error}.") from None
    items = read_items(asked)
    for note in items.notes():
        warnings.warn(printable(note), TokenloomWarning, stacklevel=2)
    open_run = OpenRun(load_recipe(recipe, **overrides), "train", prepare, True)
    run = open_run.order
    end = min(run.end, operator.index(step) if step is not None else HORIZON if run.steps == FOREVER else run.steps)
    # 1. Search the stores, and turn each match into positions of the run's sources.
    stored: set[int] = set()
    places: list[_Place] = []
    stores = open_run.ungrouped_files
    for name in (name for name, files in stores.items() if "train" in files.whole.manifest.splits):
        scope = scope_of(name, open_run.stores.recipe, stores)
        if len(matches := search(scope, items)):
            stored.update(np.unique(matches[:, ITEM]).tolist())
            places += _places(open_run, name, matches, Passages(scope)) if end else ()
    # 2. Keep the first row of each item in each document.
    firsts: dict[tuple[str | int, ...], list[tuple[FirstRow, _Place]]] = collections.defaultdict(list)
    rows = first_rows(open_run, [place.wanted for place in places], end) if places else []
    for place, row in zip(places, rows, strict=True):
        if row is not None and row.step < place.blanked_from:
            firsts[place.name, *place.match[[SHARD, ROW, ITEM]].tolist()].append((row, place))
    earliest = (min(own, key=lambda one: (one[0].step, one[0].global_row)) for own in firsts.values())
    exposed = [_describe(open_run, items, row, place) for row, place in earliest]
    trained = len({one.item for one in exposed})
    return Exposure(
        end_step=end,
        items=len(items.texts),
        items_not_searched=int(np.count_nonzero(items.lengths < FEWEST)),
        items_trained=trained,
        items_not_trained=len(stored) - trained,
        matches=sorted(exposed, key=lambda one: (one.step, one.global_row, one.item)),
    )


def _places(open_run: OpenRun, name: str, matches: Ints, passages: Passages) -> Iterator[_Place]:
    """The matches in documents that the run's source, or one of its groups, still has."""
    has_tokens = bool(open_run.kind.shape().sides)
    for source_id, source in enumerate(open_run.sources):
        opened = open_run.opened.get(source.name)
        if opened is None or (opened.group_of or source.name) != name:
            continue
        index = DocumentIndex(opened.folder, "train")
        blanks = open_run.blanks.get(source.name)
        for match in matches:
            if (document := index.document_at(int(match[SHARD]), int(match[ROW]))) is None:
                continue
            tokens = passages.tokens(match) if has_tokens else None
            since = int(blanks.since(np.array([document]))[0]) if blanks else NEVER
            for copy in source.index.copies_of(document):
                begin, length = (int(column[0]) for column in source.index.spans(np.array([copy])))
                start, stop = tokens or (0, length)
                wanted = Wanted.in_document(source_id, source, begin, start, stop)
                yield _Place(name, match, tokens, wanted, since)


def _describe(open_run: OpenRun, items: Items, row: FirstRow, place: _Place) -> Exposed:
    shard, number, item, found, total = place.match[[SHARD, ROW, ITEM, FOUND, TOTAL]].tolist()
    file, line = open_run.ungrouped[place.name].folder.origin(shard, number)
    test_file, test_line = items.origin(item)
    return Exposed(
        test_file=test_file,
        test_line=test_line,
        item=item,
        text=items.texts[item],
        score=found / total,
        source=open_run.sources[place.wanted.source_id].name,
        file=file,
        line=line,
        tokens=place.tokens,
        step=row.step,
        global_row=row.global_row,
        inputs=row.inputs,
        targets=row.targets,
    )
