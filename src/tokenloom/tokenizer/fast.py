"""Wraps a fast engine so that it gives the reference's ids: risky texts bypass it, and samples are compared."""

import importlib
import os
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

import numpy as np

from tokenloom.arrays import bounds
from tokenloom.errors import TokenloomWarning
from tokenloom.threads import aside
from tokenloom.tokenizer.base import Encoded
from tokenloom.tokenizer.guards import Risks

# Building takes 0.3 s for GPT-2, in which the reference encodes 600,000 characters. The engine is built once a
# third of that has been seen, since more usually follows.
WORTH_BUILDING = 200_000
# The reference is 60 times as slow, so checking one character in this many costs under 3%.
_CHECK_ONE_IN = 2500
_THREADS_VARIABLE = "FASTOKENS_BPE_THREADS"
_SAMPLE = 200  # characters
_PROBES = [
    "It's 12345.6 km, isn't it?  I'LL SAY  so:\r\n\n\tdef f(x_y):\n        return x/2  # ok \n",
    " naïve cafe\u0301 Привет 你好，世界。こんにちは 안녕 مرحبا नमस्ते ٣²\u00a0\u2003🙂\u200d\x00\x04\x7f",
    "",
]


class FastEngine:
    """Encodes on a fast engine where it can, and else by `reference`. Both give the same ids.

    `build` makes the engine from the package named `package`, which is also the engine's name. `risks` is a reason
    in words if it must not run at all.
    """

    def __init__(
        self,
        name: str,
        build: Callable[[Any], Any],
        reference: Callable[[list[str], bool], Encoded],
        risks: Risks | str,
        package: str = "fastokens",
    ) -> None:
        self.package = package
        self.refusal = risks if isinstance(risks, str) else ""
        """Why the fast engine is not used. Empty if it is."""
        self._risks = risks if isinstance(risks, Risks) else Risks()
        self._name = name
        self._build = build
        self._reference = reference
        self._engine: Any = None
        self._building: Future[Any] | None = None
        self._characters_seen = 0
        self._lock = threading.RLock()

    def encode_batch(self, texts: list[str], parse_special: bool) -> Encoded:
        # 1. Blank out the risky texts.
        # 2. Encode the rest on the fast engine, with samples that are compared with the reference.
        # 3. Insert the reference's ids for the risky texts. If step 2 failed, the reference encodes all.
        size = sum(map(len, texts))
        if self._is_ready(size, parse_special):
            risky = self._risks.find(texts)
            safe = list(texts)
            for place in risky:
                safe[place] = ""
            if encoded := self._run(safe, _samples(safe, size), parse_special):
                if risky:
                    return _insert(encoded, risky, self._reference([texts[place] for place in risky], parse_special))
                return encoded
        return self._reference(texts, parse_special)

    def _is_ready(self, size: int, parse_special: bool) -> bool:
        if self._engine is None and not self.refusal:
            with self._lock:
                self._characters_seen += size
                if self._engine is None and not self.refusal and self._characters_seen >= WORTH_BUILDING:
                    self._start(parse_special)
        return self._engine is not None and not self.refusal

    def begin_building(self) -> Future[Any] | None:
        """Builds the engine on another thread. fastokens releases the GIL for that, so the caller can go on."""
        with self._lock:
            if self._building is None and not self.refusal:
                self._building = aside("engine", self._build_single_threaded)
                wait([self._building], timeout=0.02)  # lets it through the part that needs the GIL
            return self._building

    def _build_single_threaded(self) -> Any:
        """Callers run a thread on each core already, and a thread pool in the engine would slow them by 10%."""
        set_by_user = _THREADS_VARIABLE in os.environ
        os.environ.setdefault(_THREADS_VARIABLE, "1")
        try:
            engine = self._build(importlib.import_module(self.package))
            if self.package == "fastokens":  # the word engine would load the reference for a mode that may go unused
                engine.encode_batch_flat(["a " * 40_000] * 2, split_special_tokens=True)  # reads the setting, once
            return engine
        finally:
            if not set_by_user:
                os.environ.pop(_THREADS_VARIABLE, None)

    def _start(self, parse_special: bool) -> None:
        """Waits for the engine, and puts it to use if it agrees with the reference on the probes."""
        building = self.begin_building()
        assert building is not None
        self._reference([""], parse_special)
        if error := building.exception():
            self.refusal = f"{self.package} cannot load it ({error})"
        elif self._run([], _PROBES, parse_special, building.result()):
            self._engine = building.result()
        elif not self.refusal:
            self.refusal = f"{self.package} fails on ordinary text with it"

    def _run(self, texts: list[str], samples: list[str], parse_special: bool, engine: Any = None) -> Encoded | None:
        """Encodes the texts, or gives None on failure. Samples share the call, so that they test the same caches."""
        risky = self._risks.find(samples)
        samples = [sample for place, sample in enumerate(samples) if place not in risky]
        try:
            buffers = (engine or self._engine).encode_batch_flat(
                texts + samples, split_special_tokens=not parse_special
            )
            expected = self._reference(samples, parse_special) if samples else None
        except UnicodeEncodeError:
            raise
        except Exception as error:
            # A text has a byte or a word without a token, or meets a limit of the regex engine. `tokenizers` has no
            # class of its own for that, and a probe or a sample may meet it where the user's texts do not.
            if isinstance(error, ValueError) or type(error) is Exception:
                return None
            raise
        ids = np.frombuffer(buffers[0], "<u4")
        offsets = np.frombuffer(buffers[1], "<i8")
        end = offsets[len(texts)]
        found = ids[end:], offsets[len(texts) :] - end
        if expected is not None and not (
            np.array_equal(found[0], expected[0]) and np.array_equal(found[1], expected[1])
        ):
            self._disable()
            return None
        return ids[:end], offsets[: len(texts) + 1]

    def _disable(self) -> None:
        with self._lock:
            if self.refusal:
                return
            self.refusal = f"{self.package} gave other ids than the reference on a sample"
        warnings.warn(
            f'Tokenizer "{self._name}": {self.refusal}, so the slower reference runs from here on. Text that was '
            "encoded earlier passed its own samples. Please report this, with the tokenizer and the data.",
            TokenloomWarning,
            stacklevel=2,
        )


def _samples(texts: list[str], size: int) -> list[str]:
    """Excerpts to compare, chosen by a hash of the texts' sizes. Small calls are sampled only now and then."""
    draw = (size * 0x9E3779B97F4A7C15 + len(texts)) % (1 << 64) >> 16
    count = (size + draw % (_CHECK_ONE_IN * _SAMPLE)) // (_CHECK_ONE_IN * _SAMPLE)
    samples = []
    for number in range(count):
        text = texts[(draw + number * len(texts) // count) % len(texts)]
        start = draw * (number + 1) % max(1, len(text) - _SAMPLE + 1)
        samples.append(text[start : start + _SAMPLE])
    return samples


def _insert(encoded: Encoded, places: list[int], rows: Encoded) -> Encoded:
    """Puts rows in the places of texts that were left empty."""
    ids, offsets = encoded
    sizes = np.diff(offsets)
    sizes[places] = np.diff(rows[1])
    return np.insert(ids, np.repeat(offsets[places], sizes[places]), rows[0]), bounds(sizes)
