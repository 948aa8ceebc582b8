"""Applies a source's `map` to the records of a chunk, and runs it twice on some of them."""

import pickle
import socket
import threading
import time
from dataclasses import dataclass, field

from tokenloom.errors import BadFile, BadRecord, TokenloomError
from tokenloom.read import LongText
from tokenloom.user_code.chain import Chain
from tokenloom.user_code.map_calls import (
    Outcome,
    Record,
    Steps,
    Summary,
    difference,
    outcome_of,
    summary_of,
    summary_of_pickled,
)

MOST_CHARACTERS = 256_000_000
"""In a text file that is one record. A function gets it as one str."""
CHECKED_IN = 128
"""One record in this many is mapped again."""
# Every worker maps the source's first records, unless they have more bytes than this.
_LARGEST_SENT = 1 << 20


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
    problems: list[tuple[int, str]] = field(default_factory=list)
    dropped: list[tuple[int, str]] = field(default_factory=list)
    added: int = 0
    """The results beyond the first of each record."""
    samples: list[Sample] = field(default_factory=list)
    seconds: float = 0
    """What the second run of the samples took."""


def two_results(how: str, what: str) -> str:
    return (
        f"map gives two results for this record: {how}, {what}. A cached store would then depend on the run that made "
        "it. Make the result follow from the record and args alone: seed a random generator from the record, sort "
        "sets, use hashlib in place of hash(), and keep no state between calls. To remove copies, set dedupe: true."
    )


class RecordMap:
    """Can be pickled, and used from several threads, of which one at a time runs the user's functions."""

    def __init__(self, chain: Chain) -> None:
        self._chain: Chain | bytes = chain
        """Pickled until it is first used, so that a failure to load it is an ordinary error."""
        self._lock = threading.Lock()
        self.opening: list[tuple[str, Sample]] = []
        """The source's first records, each with its file. Any other process has to give the same results."""
        self.seconds_per_byte = 0.0

    def __getstate__(self) -> tuple[bytes, list[tuple[str, Sample]]]:
        chain = self._chain if isinstance(self._chain, bytes) else pickle.dumps(self._chain)
        return chain, [(file, sample) for file, sample in self.opening if len(sample.record) <= _LARGEST_SENT]

    def __setstate__(self, state: tuple[bytes, list[tuple[str, Sample]]]) -> None:
        self._chain, self.opening = state
        self._lock = threading.Lock()
        self.seconds_per_byte = 0.0

    @property
    def chain(self) -> Chain:
        if isinstance(self._chain, bytes):
            self._chain = self._received(self._chain)
        return self._chain

    def _received(self, pickled: bytes) -> Chain:
        where = f"a worker on {socket.gethostname()}"
        needs = "Its source files are sent along. Every node needs the packages and the data files that it uses."
        try:
            chain: Chain = pickle.loads(pickled)
        except Exception as error:  # loading runs the user's code
            raise TokenloomError(f"map cannot be loaded by {where} ({str(error).rstrip('.')}). {needs}") from None
        with chain.running():
            for file, sample in self.opening:
                outcome = outcome_of(_steps(chain), pickle.loads(sample.record))
                if what := difference(sample.summary, summary_of(outcome)):
                    failed = isinstance(outcome, BadRecord)
                    why = f"only in {where}, {outcome} {needs}" if failed else two_results(f"in {where}", what)
                    raise TokenloomError(f"{file}:{sample.line}: {why}")
        return chain

    def __call__(self, values: list[Record], lines: list[int], borrowed: bool, checked_in: int = CHECKED_IN) -> Mapped:
        """`borrowed` records are copied first, since a function may change its argument.

        Raises BadFile, with the number of a value, if the functions give two results for it.
        """
        mapped = Mapped()
        if not values:
            return mapped
        # The sample follows from the data, and does not favour the first records of files.
        salt = lines[0] + sum(len(value) for value in values[0].values() if isinstance(value, str))
        with self._lock, self.chain.running():
            steps = _steps(self.chain)
            # 1. Map each record.
            firsts: list[tuple[int, bytes, Outcome]] = []
            for number, (record, line) in enumerate(zip(values, lines, strict=True)):
                try:
                    if type(record.get("text")) is LongText:
                        record = record | {"text": _whole(record["text"])}
                    is_checked = not (number + salt) % checked_in
                    before = _pickled(record) if borrowed or is_checked else b""
                    outcome = outcome_of(steps, pickle.loads(before) if borrowed else record)
                    if is_checked:
                        firsts.append((number, before, outcome))
                except BadRecord as error:
                    outcome = error
                except TokenloomError as error:
                    raise BadFile(str(error), number) from None
                if isinstance(outcome, list):
                    mapped.values += outcome
                    mapped.lines += [line] * len(outcome)
                    mapped.added += len(outcome) - 1
                else:
                    (mapped.dropped if isinstance(outcome, str) else mapped.problems).append((line, str(outcome)))
            # 2. Sum up the sample only now, which shows a function that fills one dict again and again.
            mapped.samples = [Sample(lines[number], before, summary_of(outcome)) for number, before, outcome in firsts]
            # 3. Map the sample again.
            began = time.perf_counter()
            for (number, _, _), sample in zip(firsts, mapped.samples, strict=True):
                if what := difference(sample.summary, summary_of_pickled(steps, sample.record)):
                    raise BadFile(two_results("when it is called again", what), number)
            mapped.seconds = time.perf_counter() - began
        return mapped


def _steps(chain: Chain) -> Steps:
    return [(function.label, function.function) for function in chain.functions]


def _pickled(record: Record) -> bytes:
    try:
        return pickle.dumps(record, pickle.HIGHEST_PROTOCOL)
    except (TypeError, AttributeError, RecursionError, pickle.PicklingError) as error:
        raise BadRecord(f"the record cannot be copied for map ({error}). Keep only plain data in it.") from None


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
