"""Calls the functions of a `map` on records, and sums up the results so that two runs can be compared.

The process that runs a map imports this module, so it imports nothing heavy.
"""

import contextlib
import itertools
import json
import os
import pickle
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import cloudpickle  # type: ignore[import-untyped, unused-ignore]
import xxhash

from tokenloom.errors import BadRecord, TokenloomError, printable

Record = dict[str, Any]
Argument = Record | bytes | BadRecord
"""A record, or its pickle, or the reason that it is bad."""
Steps = list[tuple[str, Callable[[Record], Any]]]
"""The functions of a map, each with its name."""
Outcome = list[Record] | str | BadRecord
"""The records that one became, or the reason that there are none, or the error."""
Summary = dict[str, int]
"""A hash of each field of an outcome."""
Note = Callable[[int], object]
"""Is told the number of each record before the functions get it."""

MOST_RESULTS = 1_000_000
_FRAMES = 8
_RETURNS = "Return a dict, a list of dicts, or None to drop the record."


@dataclass
class Results:
    """What a map made of some records, which are known by their numbers."""

    outcomes: list[Outcome] = field(default_factory=list)
    samples: list[tuple[int, bytes, Summary]] = field(default_factory=list)
    """The number of each checked record, itself as it was before the map, and what the map made of it."""
    refusal: tuple[int, str] | None = None
    """A record at which the source has to stop, with cause and remedy."""
    seconds: float = 0
    """What the second run of the samples took."""


def map_records(steps: Steps, note: Note, records: list[Argument], checked: range) -> Results:
    """The records in `checked` are mapped twice."""
    results = Results()
    firsts = []
    number = 0
    try:
        # 1. Map each record.
        for number, record in enumerate(records):
            note(number)
            if number in checked and isinstance(before := copy_of(record), bytes):
                firsts.append((number, before))
            results.outcomes.append(_outcome_of_any(steps, record))
        # 2. Sum up the sample only now, which shows a function that fills one dict again and again.
        results.samples = [(number, before, summary_of(results.outcomes[number])) for number, before in firsts]
        # 3. Map the sample again.
        began = time.perf_counter()
        for number, before, summary in results.samples:
            note(number)
            if what := difference(summary, summary_of(_outcome_of_any(steps, before))):
                return Results(refusal=(number, two_results("when it is called again", what)))
        results.seconds = time.perf_counter() - began
    except TokenloomError as error:
        return Results(refusal=(number, str(error)))
    return results


def map_records_to_send(steps: Steps, note: Note, records: list[Argument], checked: range) -> bytes:
    """The pickled results of `map_records`. A record whose results cannot be pickled is a bad one."""
    results = map_records(steps, note, records, checked)
    with contextlib.suppress(Exception):  # a user's object can fail to be pickled in any way
        return pickled(results)
    for number, outcome in enumerate(results.outcomes):
        try:
            pickled(outcome)
        except Exception as error:
            why = f"map returned a value that cannot leave its process ({error!s:.200}). Return only plain data."
            results.outcomes[number] = BadRecord(printable(why))
    return pickled(results)


def summarize_to_send(steps: Steps, note: Note, record: bytes) -> bytes:
    """The summary for a pickled record, and the error if there is one, pickled as a pair."""
    note(0)
    try:
        outcome = _outcome_of_any(steps, record)
    except TokenloomError as error:
        outcome = BadRecord(str(error))
    return pickled((summary_of(outcome), str(outcome) if isinstance(outcome, BadRecord) else None))


def pickled(value: object) -> bytes:
    """Unlike pickle, it takes objects of a script's or a notebook's classes to another process."""
    data: bytes = cloudpickle.dumps(value)
    return data


def copy_of(record: Argument) -> bytes | BadRecord:
    """The pickled record, or why it cannot be pickled."""
    try:
        return record if isinstance(record, bytes | BadRecord) else pickled(record)
    except (TypeError, AttributeError, RecursionError, pickle.PicklingError) as error:
        return _not_copied(error)


def _not_copied(error: Exception) -> BadRecord:
    return BadRecord(f"the record cannot be copied for map ({error}). Keep only plain data in it.")


def two_results(how: str, what: str) -> str:
    return (
        f"map gives two results for this record: {how}, {what}. A cached store would then depend on the run that made "
        "it. Make the result follow from the record and args alone: seed a random generator from the record, sort "
        "sets, use hashlib in place of hash(), and keep no state between calls. To remove copies, set dedupe: true."
    )


def _outcome_of_any(steps: Steps, record: Argument) -> Outcome:
    if isinstance(record, bytes):
        try:
            record = pickle.loads(record)
        except Exception as error:  # a user's object can fail to be loaded in any way
            return _not_copied(error)
    assert not isinstance(record, bytes)
    return record if isinstance(record, BadRecord) else outcome_of(steps, record)


def outcome_of(steps: Steps, record: Record) -> Outcome:
    """Raises only for what is no fault of the record."""
    records = [record]
    for name, function in steps:
        results = []
        for one in records:
            try:
                result = function(one)
                if type(result) is dict:
                    results.append(result)
                elif result is not None:
                    results += _as_records(name, result)
            except _BadResult as error:
                return BadRecord(str(error))
            except (MemoryError, SystemExit) as error:
                raise TokenloomError(f"{_explained(name, error)} Finished shards are kept.") from None
            except Exception as error:  # the user's code can fail in any way
                return BadRecord(_explained(name, error))
        if not results:
            return f"the map {name} returned {'None' if result is None else 'no record'}"
        records = results
    return records


class _BadResult(Exception):
    """The function returned something that is no record."""


def _as_records(name: str, result: Any) -> list[Record]:
    """Each is copied as it comes, since a generator may change one dict and yield it again."""
    items = result if isinstance(result, list | tuple | Iterator) else [result]
    records = []
    for number, item in enumerate(itertools.islice(items, MOST_RESULTS + 1)):
        if number == MOST_RESULTS:
            raise _BadResult(f"the map {name} made over {MOST_RESULTS:,} records of this one. Divide it beforehand.")
        if isinstance(item, Mapping):
            records.append(dict(item))
        elif isinstance(item, str):
            records.append({"text": item})
        elif item is not None:
            what = "a value" if item is result else "a list with an item"
            raise _BadResult(f"the map {name} returned {what} of type {type(item).__name__}. {_RETURNS}")
    return records


def _explained(name: str, error: BaseException) -> str:
    """The traceback has no frame of ours, and no folder, since a shard may keep it."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
    lines = [f"the map {name} raised {type(error).__name__}:"]
    for frame in frames[-_FRAMES:]:
        lines.append(f'  File "{os.path.basename(frame.filename)}", line {frame.lineno}, in {frame.name}')
        if frame.line:
            lines.append(f"    {frame.line[:200]}")
    lines.append(f"  {type(error).__name__}: {str(error)[:300]}")
    return printable("\n".join([*lines, "Mend the function or the record."]))


def summary_of(outcome: Outcome) -> Summary:
    if not isinstance(outcome, list):
        return {"error" if isinstance(outcome, BadRecord) else "None": 0}
    summary: Summary = {"number of records": len(outcome)}
    for number, record in enumerate(outcome):
        for name, value in record.items():
            key = f'"{name!s:.60}"'
            written = f"{summary.get(key)} {number} {_written(value)}"
            summary[key] = xxhash.xxh3_64_intdigest(written.encode(errors="surrogatepass"))
    return summary


def difference(one: Summary, other: Summary) -> str | None:
    """In words, or None if they are equal."""
    if one == other:
        return None
    for fate, words in (("error", "only one run raised an error"), ("None", "only one run dropped it")):
        if fate in one or fate in other:
            return words
    return printable(f"the {next(name for name in one | other if one.get(name) != other.get(name))} differs")


def _written(value: Any) -> str:
    if type(value) is str:
        return f"'{value}"
    try:
        return json.dumps(value, default=_plain, skipkeys=True)
    except (ValueError, RecursionError):  # it holds itself
        return type(value).__name__


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist") and type(plain := value.tolist()) is not type(value):
        return plain
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    written = repr(value)
    return type(value).__name__ if " at 0x" in written and not isinstance(value, bytes) else written
