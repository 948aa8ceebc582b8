"""Checks that a source's `map` gives the same results in another process, while the shards are being built."""

from concurrent.futures import Future, ThreadPoolExecutor

from tokenloom.errors import TokenloomError
from tokenloom.preparing.record_map import RecordMap, Sample, ended
from tokenloom.user_code.map_calls import difference, two_results
from tokenloom.user_code.map_process import Died, MapProcess

Fault = tuple[Sample, str]
"""A sample, and the cause and remedy."""


class MapCheck:
    """Checks nothing for a function that cannot leave this process: one that holds a torch module, or a lock."""

    def __init__(self, record_map: RecordMap) -> None:
        self._map = record_map
        chain = record_map.pickled_chain
        self._process = MapProcess(chain, is_check=True) if chain else None
        self._thread = ThreadPoolExecutor(1, "tokenloom-map-check")
        self._loaded = self._thread.submit(self._load)
        self.opening = self.submit([sample for _, sample in record_map.opening])

    @property
    def can_be_sent(self) -> bool:
        """Whether another process can load the functions. It waits for the answer."""
        return self._loaded.result()

    def submit(self, samples: list[Sample]) -> Future[Fault | None]:
        return self._thread.submit(self._first_fault, samples)

    def finish_opening(self) -> None:
        """Waits for the check of the source's first records, and raises if it fails."""
        if fault := self.opening.result():
            file = next(file for file, sample in self._map.opening if sample is fault[0])
            raise TokenloomError(f"{file}:{fault[0].line}: {fault[1]}")

    def _load(self) -> bool:
        if self._process is None:
            return False
        try:
            self._process.load()
        except (Died, TokenloomError):
            return False
        return True

    def _first_fault(self, samples: list[Sample]) -> Fault | None:
        if self._process is None or not self.can_be_sent:
            return None
        for sample in samples:
            try:
                summary, _ = self._process.summarize(sample.record)
            except Died as death:
                return sample, ended(death, "when it was given this record again")
            if what := difference(sample.summary, summary):
                hint = "If your program sets up or has an older copy of its module, restart it, or pass values as args."
                return sample, f"{two_results('in a fresh process', what)} {hint}"
        return None

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
        if self._process is not None:
            self._process.kill()
        self._thread.shutdown()
