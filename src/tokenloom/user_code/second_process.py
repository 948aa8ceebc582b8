"""Runs a map on sampled records in a fresh process, where `hash()`, the order of sets and all state are different."""

import contextlib
import functools
import io
import os
import pickle
import subprocess
import sys
from pathlib import Path

from tokenloom.errors import TokenloomError
from tokenloom.user_code.map_calls import Steps, Summary, summary_of_pickled
from tokenloom.user_code.parcel import Parcel
from tokenloom.user_code.references import import_reference

_PROGRAM = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); "
    "from tokenloom.user_code.second_process import serve; serve()"
)


class Died(Exception):
    """The process ended while it ran the map."""


class SecondProcess:
    """For one thread at a time. Only `close` may be called from another."""

    def __init__(self) -> None:
        seed = "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _PROGRAM],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONHASHSEED": seed, "PYTHONBREAKPOINT": "0"},
            start_new_session=True,  # the parent decides what Ctrl-C means
        )

    def load(self, parcels: list[Parcel]) -> bool:
        """Whether the process could load these functions."""
        try:
            self._ask(sys.path, parcels)
        except Died:
            return False
        return True

    def summary(self, record: bytes) -> Summary:
        """Of the results for a pickled record."""
        return self._ask(record)

    def _ask(self, *messages: object) -> Summary:
        assert self._process.stdin and self._process.stdout
        try:
            for message in messages:
                pickle.dump(message, self._process.stdin)
            self._process.stdin.flush()
            answer: Summary = pickle.load(self._process.stdout)
        except (OSError, EOFError, ValueError, pickle.UnpicklingError):
            raise Died from None
        return answer

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        for pipe in filter(None, (self._process.stdin, self._process.stdout)):
            with contextlib.suppress(OSError):
                pipe.close()


def serve() -> None:
    """Answers until its parent is gone. What the functions print is discarded."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    questions = sys.stdin.detach()  # type: ignore[union-attr]
    sys.stdin = io.StringIO()
    steps: Steps = []
    for parcel in pickle.load(questions):
        spec = parcel.open()
        function = spec["function"]
        if isinstance(function, str):
            function = import_reference(function, Path.cwd())
        steps.append(("", functools.partial(function, **(spec.get("args") or {}))))
    answer: Summary = {}
    while True:
        pickle.dump(answer, answers)
        answers.flush()
        try:
            answer = summary_of_pickled(steps, pickle.load(questions))
        except TokenloomError:
            answer = {"error": 0}
