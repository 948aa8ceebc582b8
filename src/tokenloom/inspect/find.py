"""Finds where a record or a text is trained, or why it is not. `dataclasses.asdict` of the result is JSON.

All text here is the user's own and is not escaped. Whoever prints it does that.
"""

import functools
import itertools
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tokenloom.batch.run_source import RunSource
from tokenloom.errors import TokenloomError, nearest
from tokenloom.inspect.find_record import LeftOut, SourceRecords, read_record
from tokenloom.inspect.find_rows import Appearance, Tracer, Wanted
from tokenloom.inspect.find_text import Searcher
from tokenloom.order.blanks import NEVER
from tokenloom.order.layout import Conversations
from tokenloom.order.run import FOREVER
from tokenloom.recipe import RecipeLike, load_recipe
from tokenloom.sources.open_run import OpenRun

# How many steps of an endless run are searched by default.
HORIZON = 1_000_000
# So many rows of a match are traced where none of those that are shown is served.
_ROWS_TO_TELL = 1024
# The order of a text's matches: with a target, then read without loss or not known, then not trained.
_WITH_LOSS, _WITHOUT_LOSS, _UNTRAINED = range(3)


@dataclass(frozen=True, kw_only=True)
class Match:
    """A document of the record, a record without one, or one occurrence of the text."""

    source: str
    file: str
    line: int
    split: str | None = None
    document: int | None = None
    tokens: tuple[int, int] | None = None
    """Start and stop, within the document, of the tokens that were traced. None for a row served whole."""
    context: tuple[str, str, str] | None = None
    """The text before an occurrence, itself, and the text after it."""
    left_out: LeftOut | None = None
    """Why no row of the searched steps has it, or why that cannot be determined."""
    blanked_from: int | None = None
    """The step from which a phase's `exclude` blanks the document."""
    trained: bool | None = False
    """Whether a served row of the searched steps has it, with or without loss. None where that cannot be told."""
    notes: list[str] = field(default_factory=list)
    rows: list[Appearance] = field(default_factory=list)
    more_rows: bool = False


@dataclass(frozen=True, kw_only=True)
class Found:
    """The matches of one search, and the steps that were looked at."""

    split: str
    first_step: int
    end_step: int
    """The step after the last that was looked at."""
    world_size: int
    matches: list[Match]
    more_matches: bool


class Finder:
    """Searches steps from_step:until_step of one split. `overrides` replace keys of the recipe.

    `trained` leaves out the matches that are known not to be trained in those steps.
    """

    def __init__(
        self,
        recipe: RecipeLike,
        *,
        split: str = "train",
        world_size: int = 1,
        from_step: int = 0,
        until_step: int | None = None,
        max_matches: int = 10,
        max_rows: int = 20,
        trained: bool = False,
        prepare: bool = True,
        **overrides: Any,
    ) -> None:
        for name, value in (("world_size", world_size), ("max_matches", max_matches), ("max_rows", max_rows)):
            if value < 1:
                raise TokenloomError(f"{name} is at least 1 (got {value}).")
        self._open_run = open_run = OpenRun(load_recipe(recipe, **overrides), split, prepare, True)
        run = open_run.order
        if until_step is None:
            until_step = from_step + HORIZON if run.steps == FOREVER else run.steps
        if not 0 <= from_step < run.end:
            raise TokenloomError(f"There is no step {from_step:,}: the run has steps 0 to {run.end - 1:,}.")
        if until_step <= from_step:
            raise TokenloomError(f"No step lies from {from_step:,} until {until_step:,}. Raise the latter.")
        self._first = from_step
        self._end = min(until_step, run.end)
        self._world_size = world_size
        self._max_matches = max_matches
        self._max_rows = max_rows
        self._only_trained = trained
        self._tracer = Tracer(run, self._first, self._end, world_size, open_run.kind.repeats(open_run.recipe))
        self._records = {name: SourceRecords(open_run, name) for name in open_run.ungrouped}

    def record(self, file: str, line: int) -> Found:
        """Finds the record at a line of a file, which may be any of the record's lines.

        `file` is a path, a name as `show` prints it, or the last components of one.
        """
        recipe = self._open_run.recipe
        named = {name: records.files_named(file) for name, records in self._records.items()}
        exact = [(name, number) for name in named for number in named[name][0]]
        by_suffix = [(name, number) for name in named for number in named[name][1]]
        if not (files := exact or by_suffix):
            known = [name for records in self._records.values() for name in records.files.manifest.files]
            hint = nearest(file, known[:5000]) if known else "Synthetic sources have none."
            is_cut = any(source.limit for source in recipe.sources.values())
            cut = " Files after a source's limit are not read." if is_cut else ""
            raise TokenloomError(f'No source has a file "{file}".{cut} {hint:.300}')
        matches = (match for name, number in files for match in self._matches_at_line(name, number, line))
        if (first := next(matches, None)) is None:
            raise TokenloomError(f"{file}:{line}: no record is there. Lines count from 1 to the end of the file.")
        matches = (
            one for one in itertools.chain([first], matches) if one.trained is not False or not self._only_trained
        )
        return self._result(matches)

    def text(self, text: str, progress: Callable[[int], object] = int) -> Found:
        """Finds a text in the decoded documents. Trained matches come first, and among them those with loss.

        `progress` is called with each count of tokens searched.
        """
        if not text or text != text.encode(errors="replace").decode():
            raise TokenloomError("The text to find is empty or is not valid Unicode. Give some of a record's text.")
        if not self._records or self._open_run.vocabulary is None:
            return self._result(iter(()))
        if not self._open_run.vocabulary.has_tokenizer:
            raise TokenloomError("Finding text needs a tokenizer, and this recipe has none. Set tokenizer.")
        tokenizer = self._open_run.vocabulary.load()
        if not tokenizer.decodes:
            raise TokenloomError(
                f"Finding text needs the tokenizer object {tokenizer.definition.name}, with a decode. Give it as the "
                "recipe's tokenizer, or find by file and line."
            )
        searcher = Searcher(tokenizer, progress)
        found = self._result(self._best_matches(searcher, text))
        if not found.matches:
            # A tokenizer may change case, accents or spaces.
            decoded = tokenizer.decode(tokenizer.encode(text)).strip()
            if decoded and decoded != text.strip() and _normalised(decoded) == _normalised(text):
                return self._result(self._best_matches(searcher, decoded))
        return found

    def _best_matches(self, searcher: Searcher, text: str) -> Iterator[Match]:
        """The first matches of each rank, best rank first. The search ends once no later one could be shown."""
        most = self._max_matches + 1
        ranks: list[list[Match]] = [[], [], []]

        def has_room(rank: int) -> bool:
            return sum(map(len, ranks[: rank + 1])) < most and not (self._only_trained and rank == _UNTRAINED)

        def is_wanted(name: str, shard: int, row: int, tokens: tuple[int, int] | None = None) -> bool:
            return has_room(_UNTRAINED) or has_room(self._best_rank(name, shard, row, tokens))

        for name, records in self._records.items():
            for one in searcher.search(records.files, text, functools.partial(is_wanted, name)):
                if not is_wanted(name, one.shard, one.row, one.tokens):
                    continue
                match, rank = self._ranked_match(name, one.shard, one.row, one.tokens)
                if has_room(rank):
                    ranks[rank].append(replace(match, context=one.context))
                if len(ranks[_WITH_LOSS]) >= self._max_matches and sum(map(len, ranks)) >= most:
                    return itertools.chain(*ranks)
        return itertools.chain(*ranks)

    def _best_rank(self, name: str, shard: int, row: int, tokens: tuple[int, int] | None) -> int:
        """The best rank that a match there can have. It is found without tracing."""
        open_run = self._open_run
        place = self._records[name].place_of(shard, row)
        if place is None or place[1] != open_run.split:
            return _UNTRAINED
        source = open_run.sources[open_run.order.names.index(place[0])]
        if not (copies := source.index.copies_of(place[2])):
            return _UNTRAINED
        if source.index.masked and tokens is not None:
            before, after = source.index.trained(source.index.spans(np.array(copies[:1]))[0] + np.array(tokens))
            if before == after:
                return _WITHOUT_LOSS
        return _WITH_LOSS

    def _ranked_match(self, name: str, shard: int, row: int, tokens: tuple[int, int] | None) -> tuple[Match, int]:
        """Traces some tokens of a stored document, and says whether they are trained."""
        match = whole = self._trace_document(name, shard, row, tokens, self._max_rows)
        if _is_undecided(match) and self._max_rows < _ROWS_TO_TELL:
            whole = self._trace_document(name, shard, row, tokens, _ROWS_TO_TELL)
        if served := [one for one in whole.rows if one.fate == "served"]:
            has_loss = any(one.targets != 0 for one in served)
            return replace(match, trained=True), _WITH_LOSS if has_loss else _WITHOUT_LOSS
        if _is_undecided(whole) or (whole.left_out is not None and whole.left_out.cause == "no_inverse"):
            return replace(match, trained=None), _WITHOUT_LOSS
        return match, _UNTRAINED

    def _result(self, matches: Iterator[Match]) -> Found:
        first = list(itertools.islice(matches, self._max_matches + 1))
        return Found(
            split=self._open_run.split,
            first_step=self._first,
            end_step=self._end,
            world_size=self._world_size,
            matches=first[: self._max_matches],
            more_matches=len(first) > self._max_matches,
        )

    def _matches_at_line(self, name: str, file: int, line: int) -> Iterator[Match]:
        """The matches for a line: from the store if a record starts there, else by reading the raw file."""
        records = self._records[name]
        blank = Match(source=name, file=records.files.manifest.files[file], line=line)

        def stored(line: int, notes: list[str]) -> Iterator[Match]:
            notes = notes + [f"It is not kept whole: {why}" for why in records.listed(file, line, "changed")]
            for shard, row in records.documents(file, line):
                match, _ = self._ranked_match(name, shard, row, None)
                yield replace(match, notes=notes + match.notes)
            for why in records.listed(file, line, "left_out"):
                yield replace(blank, line=line, left_out=LeftOut("unusable", why.rstrip(".") + "."), notes=notes)

        def or_else(matches: Iterator[Match], otherwise: Callable[[], Iterator[Match]]) -> Iterator[Match]:
            first = next(matches, None)
            return otherwise() if first is None else itertools.chain([first], matches)

        def from_raw_file() -> Iterator[Match]:
            if records.source.tokens is not None:
                return iter(())
            if (job := self._open_run.stores.job(name)) is None:
                why = "No record of the store starts on this line, and without the raw file there is no telling why."
                return iter([replace(blank, left_out=LeftOut("not_stored", why))])
            if (record := read_record(job, file, line)) is None:
                return iter(())
            start, left_out = record
            start = max(start, records.last_start(file, line))  # the held-out end of a text starts inside its record
            notes = [f"This is the last record that starts before line {line:,}."] if start != line else []
            absent = [replace(blank, line=start, left_out=left_out, notes=notes)] if left_out else []
            return or_else(stored(start, notes), lambda: iter(absent))

        return or_else(stored(line, []), from_raw_file)

    def _trace_document(self, name: str, shard: int, row: int, tokens: tuple[int, int] | None, most: int) -> Match:
        """Follows some tokens of a stored document, or all of them, to the first `most` rows that have them."""
        open_run = self._open_run
        records = self._records[name]
        file, line = records.files.origin(shard, row)
        match = Match(source=name, file=file, line=line, tokens=tokens)
        # 1. Find the document's split, or the selection that removed it.
        place = records.split_of(shard, row)
        if isinstance(place, LeftOut):
            return replace(match, left_out=place)
        name, split, document = place
        match = replace(match, source=name, split=split, document=document)
        if split != open_run.split:
            cause = "held_out" if open_run.training else "other_split"
            return replace(match, left_out=LeftOut(cause, f"It is in the {split} split. Look there with --split."))
        # 2. Trace each of its copies. Without `repeat` there is one.
        source_id = open_run.order.names.index(name)
        copies = open_run.sources[source_id].index.copies_of(document)
        if not copies:
            return replace(match, left_out=LeftOut("not_repeated", "repeat serves it 0 times."))
        match = self._trace_copies(match, source_id, copies, most)
        # 3. Mark the rows in which a phase blanks it.
        since = int(open_run.blanks[name].since(np.array([document]))[0]) if name in open_run.blanks else NEVER
        return match if since == NEVER else _blanked(match, since, self._first)

    def _trace_copies(self, match: Match, source_id: int, copies: list[int], most: int) -> Match:
        traced = [self._trace_copy(match, source_id, copy, most) for copy in copies]
        if len(traced) == 1:
            return traced[0]
        rows = sorted((row for one in traced for row in one.rows), key=_in_order_of_the_run)
        return replace(
            traced[0],
            rows=rows[:most],
            more_rows=len(rows) > most or any(one.more_rows for one in traced),
            notes=[*traced[0].notes, f"repeat serves it {len(copies):,} times in each pass."],
            left_out=None if rows else traced[0].left_out,
        )

    def _trace_copy(self, match: Match, source_id: int, document: int, most: int) -> Match:
        """Adds the rows that have the match's tokens of a document, as the source's index numbers it."""
        open_run = self._open_run
        source = open_run.sources[source_id]
        # 1. Turn the tokens into positions of the source.
        begin, length = (int(column[0]) for column in source.index.spans(np.array([document])))
        has_tokens = bool(open_run.kind.shape().sides)
        start, stop = match.tokens or (0, length)
        wanted = Wanted.in_document(source_id, source, begin, start, stop)
        match = replace(match, tokens=(start, stop) if has_tokens else None)
        # 2. Check that the layout puts them in any row.
        held = source.layout.rows_holding(0, wanted.first_input, wanted.stop)
        if held is None:
            why = "layout: random draws its rows with replacement, so it has no inverse. Any step may have it."
            return replace(match, left_out=LeftOut("no_inverse", why))
        longest = int(open_run.kind.row_lengths(source.index, np.array([document]))[0])
        if not len(held):
            return replace(match, left_out=_why_in_no_row(source, begin, length, longest))
        # 3. Trace those rows through the shuffle and the mix.
        rows, more = self._tracer.appearances(wanted, most)
        notes = []
        cut = source.layout.setting.cut
        fits = cut.longest(open_run.order.seq_len)
        if source.options.overflow == "truncate" and has_tokens and longest > fits:
            notes.append(f"overflow: truncate keeps the first {fits - cut.room_if_cut:,} of its {longest:,} tokens.")
        if source.options.overflow == "turns" and longest > fits:
            assert isinstance(source.index, Conversations)
            kept = int(source.index.last_answer_ends(np.array([document]), fits)[0])
            notes.append(f"overflow: turns keeps the first {kept:,} of its {longest:,} tokens, which end an answer.")
        if (objective := source.objective) is not None:
            notes.append(f"objective: {objective.name} rewrites it anew in each pass. The counts are of stored tokens.")
        steps = f"steps {self._first:,} to {self._end - 1:,}"
        left_out = None if rows else LeftOut("not_reached", f"Its turn does not come in {steps}.")
        return replace(match, rows=rows, more_rows=more, notes=notes, left_out=left_out)


def _blanked(match: Match, since: int, first_step: int) -> Match:
    """The match of a document that is blanked from a step on. It keeps its rows, which then have none of its tokens."""
    why = f"A phase excludes it, so it is not trained from step {since:,} on."
    rows = [
        replace(row, fate="blanked", inputs=0, targets=0) if row.step is not None and row.step >= since else row
        for row in match.rows
    ]
    if match.left_out is not None and since <= first_step:  # which is certain also where the layout has no inverse
        return replace(match, blanked_from=since, left_out=LeftOut("blanked", why))
    return replace(match, blanked_from=since, rows=rows, notes=[*match.notes, why])


def _is_undecided(match: Match) -> bool:
    """Whether none of the rows that were traced is served, and a later one may be."""
    return match.more_rows and not any(row.fate in ("served", "blanked") for row in match.rows)


def _in_order_of_the_run(row: Appearance) -> tuple[int, int]:
    return (FOREVER, 0) if row.step is None else (row.step, row.global_row or 0)


def _why_in_no_row(source: RunSource, begin: int, length: int, longest: int) -> LeftOut:
    """Explains why the layout puts some tokens of a document in no row."""
    seq_len = source.layout.setting.seq_len
    overflow = source.options.overflow
    if longest > source.layout.setting.cut.longest(seq_len):
        size = f"The document has {longest:,} tokens and seq_len is {seq_len:,}"
        if overflow == "drop":
            return LeftOut("too_long", f"{size}, so overflow: drop leaves it out.")
        whole = source.layout.rows_holding(0, begin, begin + length)
        kept = whole is not None and len(whole) > 0
        if overflow == "turns":
            fate = "cuts it after an earlier answer" if kept else "leaves it out: no whole answer fits"
            return LeftOut("too_long", f"{size}, so overflow: turns {fate}.")
        if overflow == "truncate":
            return LeftOut("too_long", f"{size}, so overflow: truncate cuts {'this' if kept else 'its targets'} off.")
    return LeftOut("no_target", "It would lie in a row or a piece without a target, and those are left out.")


def _normalised(text: str) -> str:
    """The text without case, accents or whitespace."""
    letters = unicodedata.normalize("NFKD", text.casefold())
    return "".join(letter for letter in letters if not letter.isspace() and not unicodedata.combining(letter))
