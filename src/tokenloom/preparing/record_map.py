"""Applies a source's `map` to the records of a chunk, and runs it twice on some of them."""

import contextlib
import functools
import os
import pickle
import socket
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field

from tokenloom.errors import BadFile, BadRecord, TokenloomError
from tokenloom.read import LongText
from tokenloom.user_code.chain import Chain
from tokenloom.user_code.map_calls import (
    Argument,
    Record,
    Results,
    Summary,
    copy_of,
    difference,
    map_records,
    map_records_to_send,
    two_results,
)
from tokenloom.user_code.map_process import Died, MapProcess, question

MOST_CHARACTERS = 256_000_000
"""In a text file that is one record. A function gets it as one str."""
CHECKED_IN = 128
"""One record in this many is mapped again."""
# Every worker maps the source's first records, unless they have more bytes than this.
_LARGEST_SENT = 1 << 20
_NEEDS = "Its source files are sent along. Every node needs the packages and the data files that it uses."


@dataclass(frozen=True)
class Sample:
    """A record as it was before the map, and what the map made of it."""

    line: int
    record: bytes
    summary: Summary


@dataclass
class Mapped:
    """What became of some records. Problems and drops are (line, why)."""

    values: list[Record] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)
    """For each value, the line of the record that gave it."""
    numbers: list[int] = field(default_factory=list)
    """For each value, the number of that record."""
    problems: list[tuple[int, str]] = field(default_factory=list)
    dropped: list[tuple[int, str]] = field(default_factory=list)
    added: int = 0
    """The results beyond the first of each record."""
    samples: list[Sample] = field(default_factory=list)
    seconds: float = 0
    """What the second run of the samples took."""


def ended(death: Died, which: str) -> str:
    """Cause and remedy. `which` names the record or the records."""
    return (
        f"map ended its process {which}: {death}. Mend the function, or free memory if that ran out. To debug it in "
        "your own process, set TOKENLOOM_WORKERS=1. Finished shards are kept."
    )


class RecordMap:
    """Runs the user's functions in a process of their own, if they can be sent to one.

    It can be pickled, and used from several threads, of which one at a time has its records mapped.
    """

    def __init__(self, chain: Chain | None) -> None:
        self._chain = chain
        """None in a worker, which only passes the pickled functions on."""
        self._lock = threading.Lock()
        self._process: MapProcess | None = None
        self._runs_here: bool | None = None
        self._is_stopping = False
        self.opening: list[tuple[str, Sample]] = []
        """The source's first records, each with its file. Any other process has to give the same results."""
        self.seconds_per_byte = 0.0

    def __getstate__(self) -> tuple[bytes | None, list[tuple[str, Sample]]]:
        opening = [(file, sample) for file, sample in self.opening if len(sample.record) <= _LARGEST_SENT]
        return self.pickled_chain, opening

    def __setstate__(self, state: tuple[bytes | None, list[tuple[str, Sample]]]) -> None:
        RecordMap.__init__(self, None)
        self.pickled_chain, self.opening = state

    @functools.cached_property
    def pickled_chain(self) -> bytes | None:
        """None for functions that cannot leave this process: those that hold a torch module, or a lock."""
        assert self._chain
        try:
            return None if any(one.torch_modules for one in self._chain.functions) else pickle.dumps(self._chain)
        except Exception:  # a user's object can fail to be pickled in any way
            return None

    def __call__(self, values: list[Record], lines: list[int], borrowed: bool, checked_in: int = CHECKED_IN) -> Mapped:
        """`borrowed` records are copied first, since a function may change its argument.

        Raises BadFile, with the number of a value, if the functions give two results for it or end their process.
        """
        if not values:
            return Mapped()
        # The sample follows from the data, and does not favour the first records of files.
        salt = lines[0] + sum(len(value) for value in values[0].values() if isinstance(value, str))
        checked = range(-salt % checked_in, len(values), checked_in)
        try:
            results = self._run([_argument(record, borrowed) for record in values], checked)
        except Died as death:
            some = f"while it was given this record and the next {len(values) - 1:,}"
            is_known = death.record is not None or len(values) == 1
            raise BadFile(ended(death, "on this record" if is_known else some), death.record or 0) from None
        if results.refusal:
            raise BadFile(results.refusal[1], results.refusal[0])
        samples = [Sample(lines[number], before, summary) for number, before, summary in results.samples]
        mapped = Mapped(samples=samples, seconds=results.seconds)
        for number, (line, outcome) in enumerate(zip(lines, results.outcomes, strict=True)):
            if isinstance(outcome, list):
                mapped.values += outcome
                mapped.lines += [line] * len(outcome)
                mapped.numbers += [number] * len(outcome)
                mapped.added += len(outcome) - 1
            else:
                (mapped.dropped if isinstance(outcome, str) else mapped.problems).append((line, str(outcome)))
        return mapped

    def close(self) -> None:
        """Ends the functions' process. A later call starts another."""
        if self._process:
            self._process.close()

    @contextlib.contextmanager
    def stopping(self) -> Iterator[None]:
        """Fails the calls that other threads are in, or make during the block, and then closes."""
        self._is_stopping = True
        if self._process and self._lock.locked():
            self._process.kill()
        try:
            yield
        finally:
            self.close()
            self._is_stopping = False

    def _run(self, records: list[Argument], checked: range) -> Results:
        if self._runs_here is None:
            with self._lock:
                if self._runs_here is None:
                    self._runs_here = not self._try_to_send()
        if self._chain and self._runs_here:
            with self._lock, self._chain.running():
                return map_records(self._chain.steps, lambda _: None, records, checked)
        # Other threads pickle and unpickle while the process works.
        try:
            asked = question(map_records_to_send, records, checked)
        except (RecursionError, pickle.PicklingError):  # one is nested too deeply
            asked = question(map_records_to_send, list(map(copy_of, records)), checked)
        with self._lock:
            answer = self._open_process().ask(asked)
        try:
            results: Results = pickle.loads(answer)
        except Exception as error:  # a user's object can fail to be loaded in any way
            why = f"map returned a value that cannot leave its process ({error}), for this record or a later one."
            raise BadFile(f"{why} Return only plain data.") from None
        return results

    def _try_to_send(self) -> bool:
        """A function is sent only if it arrives as it is here. The program may have set a global of its module."""
        if self._chain is None:
            return True
        if os.environ.get("TOKENLOOM_WORKERS") == "1" or self.pickled_chain is None:
            return False
        for function in self._chain.functions:
            function.create_cache_folder()
        self._process = MapProcess(self.pickled_chain)
        with contextlib.suppress(Died, TokenloomError):
            if self._process.load():
                return True
        self.close()
        return False

    def _open_process(self) -> MapProcess:
        if self._is_stopping:
            raise TokenloomError("The map was stopped.")
        if self._process is None or not self._process.is_open:
            assert self.pickled_chain
            self._process = MapProcess(self.pickled_chain)
            try:
                self._load(self._process)
            except BaseException:
                self.close()
                raise
        return self._process

    def _load(self, process: MapProcess) -> None:
        """Loads the functions. In a worker, they also have to give the known results for the first records."""
        where = f"a worker on {socket.gethostname()}"
        try:
            process.load()
        except (Died, TokenloomError) as error:
            raise TokenloomError(f"map cannot be loaded by {where} ({str(error).rstrip('.')}). {_NEEDS}") from None
        for file, sample in () if self._chain else self.opening:
            try:
                summary, failure = process.summarize(sample.record)
            except Died as death:
                raise TokenloomError(f"{file}:{sample.line}: {ended(death, f'on this record, in {where}')}") from None
            if what := difference(sample.summary, summary):
                why = f"only in {where}, {failure} {_NEEDS}" if failure else two_results(f"in {where}", what)
                raise TokenloomError(f"{file}:{sample.line}: {why}")


def _argument(record: Record, borrowed: bool) -> Argument:
    """The record as `map_records` takes it."""
    try:
        if type(record.get("text")) is LongText:
            record = record | {"text": _whole(record["text"])}
    except BadRecord as error:
        return error
    return copy_of(record) if borrowed else record


def _whole(text: LongText) -> str:
    pieces = []
    size = 0
    for piece in text.pieces():
        pieces.append(piece)
        size += len(piece)
        if size > MOST_CHARACTERS:
            raise BadRecord(
                f"map gets a text file as one string, of at most {MOST_CHARACTERS:,} characters, and this has more. "
                "Set document to paragraph or line, or divide the file."
            )
    return "".join(pieces)
