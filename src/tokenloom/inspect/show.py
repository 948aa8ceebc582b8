"""Decodes a batch for display: each row's segments, their origins, and which of their text is trained.

All text here is the user's own and is not escaped. Whoever prints it does that.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tokenloom.arrays import Array, Ints
from tokenloom.batch.batch import Batch
from tokenloom.batch.fill import IGNORE
from tokenloom.batch.run_source import RunSource
from tokenloom.batch.segments import Segment
from tokenloom.batch.weights import LOSS_WEIGHTS
from tokenloom.errors import TokenloomError
from tokenloom.inspect.characters import BROKEN, MOST_TOKENS, count_characters
from tokenloom.kinds.display import RowDetail
from tokenloom.loader import Loader
from tokenloom.store.document_index import DocumentIndex
from tokenloom.store.kept_values import as_json

Decode = Callable[[list[int]], str]
# The tokens of a character that may lie beyond a cut.
_MAX_CUT_TOKENS = MOST_TOKENS - 1


@dataclass(frozen=True)
class Passage:
    """Consecutive tokens that are all trained, or all not. A character belongs to the token that ends it."""

    text: str
    trained: bool
    ids: list[int]


@dataclass(frozen=True)
class ShownSegment:
    """One segment of a row, as text.

    Its passages hold the inputs, and then the last target if that is trained and is not the next segment's input.
    """

    source: str
    file: str | None
    line: int | None
    document: int
    start: int
    count: int
    side: str | None
    """Which of its row's sequences it is in, where there are several."""
    passages: list[Passage]
    columns: dict[str, Any] = field(default_factory=dict)
    """Its document's kept values, but for those with one for each token."""
    added: int = 0
    """The positions that an objective adds to `count`."""
    answers: list[str] = field(default_factory=list)
    """Where targets are about their own positions: the text of each. The passages then hold the inputs alone."""
    weights: list[tuple[float, int]] = field(default_factory=list)
    """Where the recipe has weights: each weight of its targets in turn, and how many consecutive targets have it."""
    padding: int = 0
    """The positions that `align` adds after it."""
    blanked: bool = False
    """Whether a phase's `exclude` has made its inputs padding. It then has no passages."""


@dataclass(frozen=True)
class ShownRow:
    """One row of a rank's batch."""

    row: int
    global_row: int | None
    """Its place among the rows of all ranks. None for a row that only tops this rank up."""
    source: str | None
    """None for an empty row."""
    inputs: int
    targets: int
    padding: int
    segments: list[ShownSegment]
    detail: RowDetail | None = None
    """For a row that is no sequence of tokens, and so has no segments."""
    columns: dict[str, Any] = field(default_factory=dict)
    """The kept values of a row that has a `detail`."""


@dataclass(frozen=True)
class ShownStep:
    """Some rows of one rank's batch."""

    step: int
    epoch: int
    split: str
    rank: int
    world_size: int
    skipped: bool
    """Whether `skip_steps` has it."""
    num_rows: int
    """On this rank, shown or not."""
    num_targets: int
    """On all ranks."""
    rows: list[ShownRow]


def show_step(loader: Loader, step: int, rows: Iterable[int] | None = None) -> ShownStep:
    """Decodes some rows of this rank's batch, or all if `rows` is None. The loader's format must be `shifted`."""
    batch = loader[step]
    sources = batch.sources
    wanted = []
    for row in range(len(sources)) if rows is None else rows:
        if not 0 <= row < len(sources):
            raise TokenloomError(f"There is no row {row:,}: this rank has rows 0 to {len(sources) - 1:,}.")
        wanted.append(row)
    by_name = {source.name: source for source in loader.cursor.run.sources}
    tokenizer = loader.tokenizer
    sides = loader.cursor.builder.shape.sides
    by_row = {row: list(found) for row, found in itertools.groupby(batch.segments, lambda segment: segment.row)}

    blanked = {(one.source, one.document) for one in itertools.compress(batch.segments, batch.blanked)}

    assert batch.place is not None
    details = loader.cursor.run.kind.display.details(batch, tokenizer)
    places = loader.cursor.builder.assignment.places(batch.place.plan.steps, batch.step)[loader.rank].tolist()
    shown = []
    for row in dict.fromkeys(wanted):
        source_name = sources[row]
        length = 0
        trained = 0
        width = 0
        segments: list[ShownSegment] = []
        for side, inputs, targets, positions, parts in _sides(batch, sides, row, by_row.get(row, [])):
            if source_name is not None:
                source = by_name[source_name]
                decode = tokenizer.decode if tokenizer is not None and source.files is not None else None
                segments += _segments(source, decode, side, parts, inputs, targets, positions)
                if LOSS_WEIGHTS in batch:
                    segments = list(_with_weights(segments, np.array(batch[LOSS_WEIGHTS][row].tolist())))
            length += sum(part.count + part.added for part in parts)
            trained += int(np.count_nonzero(targets != IGNORE))
            width += len(inputs)
        segments = [replace(s, passages=[], blanked=True) if (s.source, s.document) in blanked else s for s in segments]
        length -= sum(one.count + one.added for one in segments if one.blanked)
        global_row = None if places[row] < 0 else places[row]
        detail = details.get(row)
        columns = _columns(by_name[source_name], detail.document) if detail and source_name else {}
        shown.append(ShownRow(row, global_row, source_name, length, trained, width - length, segments, detail, columns))
    return ShownStep(
        step=batch.step,
        epoch=batch.epoch,
        split=loader.cursor.run.split,
        rank=loader.rank,
        world_size=loader.world_size,
        skipped=batch.step in loader.cursor.skipped,
        num_rows=len(sources),
        num_targets=batch.num_targets,
        rows=shown,
    )


def _sides(
    batch: Batch, prefixes: tuple[str, ...], row: int, segments: list[Segment]
) -> Iterator[tuple[str | None, Array, Array, Array, list[Segment]]]:
    """Yields each of a row's sequences: its name, inputs, targets, positions and share of the segments."""
    each = len(segments) // max(1, len(prefixes))
    for number, prefix in enumerate(prefixes):
        inputs, targets, positions = (
            np.array(batch[prefix + key][row].tolist()) for key in ("input_ids", "targets", "position_ids")
        )
        yield prefix.rstrip("_") or None, inputs, targets, positions, segments[number * each : (number + 1) * each]


def _segments(
    source: RunSource,
    decode: Decode | None,
    side: str | None,
    parts: list[Segment],
    inputs: Array,
    targets: Array,
    positions: Array,
) -> Iterator[ShownSegment]:
    """Decodes the segments of one sequence into trained and untrained passages."""
    at = 0
    for number, part in enumerate(parts):
        end = at + part.count + part.added
        # 1. A token is trained if it is the target of the position before it, or with some objectives of its own.
        ids = inputs[at:end].tolist()
        has_target = targets[at:end] != IGNORE
        answers = []
        if source.objective is None or source.objective.predicts_next:
            trained = [bool(positions[at] and targets[at - 1] != IGNORE), *has_target[:-1].tolist()]
            continues = number + 1 < len(parts) and positions[end + part.padding] != 0
            if not continues and has_target[-1]:
                ids.append(int(targets[end - 1]))
                trained.append(True)
        else:
            trained = has_target.tolist()
            answers = [decode([token]) if decode else str(token) for token in targets[at:end][has_target].tolist()]
        # 2. Cut where that changes, and decode the passages.
        edges = [0, *(np.flatnonzero(np.diff(trained)) + 1).tolist(), len(ids)]
        spans = list(itertools.pairwise(edges))
        if decode is None:
            texts = ["".join(f" {token}" for token in ids[start:stop]) for start, stop in spans]
            texts[0] = texts[0].lstrip()
        elif source.objective is not None:
            texts = _texts(decode, ids, edges, [], [])
        else:
            texts = _texts(decode, ids, edges, *_neighbours(source, part, len(ids)))
        passages = [Passage(text, trained[a], ids[a:b]) for text, (a, b) in zip(texts, spans, strict=True)]
        columns = _columns(source, part.document)
        place = part.source, part.file, part.line, part.document, part.start, part.count
        yield ShownSegment(*place, side, passages, columns, part.added, answers, padding=part.padding)
        at = end + part.padding


def _with_weights(segments: list[ShownSegment], weights: Array) -> Iterator[ShownSegment]:
    """The segments of one row, each with its part of the row's weights."""
    at = 0
    for segment in segments:
        own = weights[at : at + segment.count + segment.added]
        at += len(own) + segment.padding
        runs = itertools.groupby(own[own > 0].tolist())
        yield replace(segment, weights=[(weight, len(list(run))) for weight, run in runs])


def _columns(source: RunSource, document: int) -> dict[str, Any]:
    """A document's kept values as JSON, but for those with one for each token."""
    if not isinstance(index := source.index, DocumentIndex):
        return {}
    home = index.home(np.array(index.copies_of(document)[:1]))
    names = [name for name, kept in index.kept.types.items() if kept.per == "document"]
    return {name: as_json(index.kept.of_documents(name, *home)[0]) for name in names}


def _neighbours(source: RunSource, part: Segment, size: int) -> tuple[list[int], list[int]]:
    """Reads a few tokens of the document before and after a segment, to complete cut characters."""
    starts, lengths = source.index.spans(np.array(source.index.copies_of(part.document)[:1]))

    def tokens(start: int, stop: int) -> list[int]:
        places: Ints = starts[0] + np.arange(max(0, start), min(stop, int(lengths[0])))
        if not len(places):
            return []
        shards, offsets, _ = source.index.place(places)
        return source.index.tokens_of(int(shards[0]))[offsets].tolist()

    return tokens(part.start - _MAX_CUT_TOKENS, part.start), tokens(
        part.start + size, part.start + size + _MAX_CUT_TOKENS
    )


def _texts(decode: Decode, ids: list[int], edges: list[int], before: list[int], after: list[int]) -> list[str]:
    """The text between each two edges. All is decoded at once, with the neighbours that complete a cut character."""
    whole = decode(ids)
    lead = 0
    trail = 0
    if whole.startswith(BROKEN) or whole.endswith(BROKEN):
        reaches = itertools.product(range(len(before) + 1), range(len(after) + 1))
        tried = {(a, b): decode(before[len(before) - a :] + ids + after[:b]) for a, b in reaches}
        (lead, trail), whole = min(tried.items(), key=lambda item: (item[1].count(BROKEN), sum(item[0])))
    tokens = before[len(before) - lead :] + ids
    characters = functools.partial(count_characters, decode, tokens, whole)
    cuts = [characters(lead + edge) for edge in edges[:-1]] + [characters(len(tokens)) + 1 if trail else len(whole)]
    return [whole[start:stop] for start, stop in itertools.pairwise(itertools.accumulate(cuts, max))]
