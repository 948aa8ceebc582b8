"""Calls the functions of a `map` on one record, and sums up the results so that two runs can be compared.

The process that checks a map imports this module, so it imports nothing heavy.
"""

import itertools
import json
import os
import pickle
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import xxhash

from tokenloom.errors import BadRecord, TokenloomError, printable

Record = dict[str, Any]
Steps = list[tuple[str, Callable[[Record], Any]]]
"""The functions of a map, each with its name."""
Outcome = list[Record] | str | BadRecord
"""The records that one became, or the reason that there are none, or the error."""
Summary = dict[str, int]
"""A hash of each field of an outcome."""

MOST_RESULTS = 1_000_000
_FRAMES = 8
_RETURNS = "Return a dict, a list of dicts, or None to drop the record."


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
            field = f'"{name!s:.60}"'
            written = f"{summary.get(field)} {number} {_written(value)}"
            summary[field] = xxhash.xxh3_64_intdigest(written.encode(errors="surrogatepass"))
    return summary


def summary_of_pickled(steps: Steps, record: bytes) -> Summary:
    return summary_of(outcome_of(steps, pickle.loads(record)))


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
