"""Reads the records at the start of a source, from which its kind and its fields are detected."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

from tokenloom.errors import BadFile, BadRecord, TokenloomError
from tokenloom.preparing.inputs import Input, Reader
from tokenloom.preparing.record_map import RecordMap
from tokenloom.read import Where
from tokenloom.recipe import Source

_SAMPLE_BYTES = 1 << 16
_SAMPLE_RECORDS = 100
# The results of a map are enough once there are this many, or else any after so many bytes.
_ENOUGH_RESULTS = 20
_ENOUGH_BYTES = 1 << 18
# With on_error: skip, a map that has failed this often, and never worked, is taken to be broken.
_HOPELESS = 10_000


def first_records(source: Source, reader: Reader, inputs: dict[str, list[Input]]) -> list[Any]:
    """A few records: those that pass `where`, if any do."""
    where = Where(source.where) if source.where else None
    reader = Reader(reader.options, _SAMPLE_BYTES)
    for item in itertools.chain.from_iterable(inputs.values()):
        for chunk in reader.chunks(item):
            if records := chunk.parse().values[:_SAMPLE_RECORDS]:
                try:
                    kept = [record for record in records if where is None or where.keeps(record)]
                except BadRecord:
                    kept = []
                return list(kept or records)[: source.limit]
    return []


def first_results(source: Source, reader: Reader, inputs: dict[str, list[Input]], record_map: RecordMap) -> list[Any]:
    """The first records that the map returns, however many it drops before them. Also sets the map's `opening`."""
    results: list[Any] = []
    failures = records = 0
    size = seconds = 0.0
    for item, lines, values, borrowed, own_size in _batches(source, reader, inputs):
        try:
            mapped = record_map(values, lines, borrowed, checked_in=1)
        except BadFile as error:
            raise TokenloomError(f"{item.name}:{lines[error.record]}: {error}") from None
        results += mapped.values
        failures += len(mapped.problems)
        records += len(values)
        size += own_size
        seconds += mapped.seconds
        if mapped.problems and not results and (source.on_error == "stop" or failures == records >= _HOPELESS):
            line, why = mapped.problems[0]
            every = f" It failed on each of the first {failures:,} records." if failures == records > 1 else ""
            raise TokenloomError(f"{item.name}:{line}: {why}{every}")
        if mapped.values:
            record_map.opening += [(item.name, sample) for sample in mapped.samples]
            record_map.seconds_per_byte = seconds / max(size, 1)
        if len(results) >= _ENOUGH_RESULTS or (results and size >= _ENOUGH_BYTES):
            break
    return results[:_SAMPLE_RECORDS]


def _batches(
    source: Source, reader: Reader, inputs: dict[str, list[Input]]
) -> Iterator[tuple[Input, list[int], list[Any], bool, float]]:
    """(input, lines, records, whether they are borrowed, bytes) of the records within `where` and `limit`."""
    where = Where(source.where or {})
    reader = Reader(reader.options, _SAMPLE_BYTES)
    for items in inputs.values():
        remaining = source.limit
        for item, chunk in ((one, chunk) for one in items for chunk in reader.chunks(one)):
            parsed = chunk.parse()
            kept = []
            for number, record in enumerate(parsed.values):
                with contextlib.suppress(BadRecord):  # reported when the chunk is encoded
                    kept += [number] if where.keeps(record) else []
            kept = kept[:remaining]
            for start in range(0, len(kept), _SAMPLE_RECORDS):
                some = kept[start : start + _SAMPLE_RECORDS]
                lines = [int(parsed.lines[number]) for number in some]
                values = [parsed.values[number] for number in some]
                yield item, lines, values, parsed.borrowed, chunk.size * len(some) / len(parsed.values)
            if remaining is not None and not (remaining := remaining - len(kept)):
                break
