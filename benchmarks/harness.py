"""Runs a suite: every trial in a new process, the contestants taking turns."""

import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from benchmarks.stopwatch import LAUNCHED_AT, Sample
from benchmarks.suite import Contestant, Setup
from benchmarks.workspace import Workspace

NO_NETWORK = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_UPDATE_CHECK": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
}
POLL_SECONDS = 0.05
# Finding workers walks the process table, on the cores that the trial is using.
POLLS_PER_SEARCH = 10
TIMEOUT_SECONDS = 1800


class TrialFailed(Exception):
    """Holds the end of what the process printed."""


@dataclass
class Result:
    contestant: Contestant
    samples: list[Sample] = field(default_factory=list)
    error: str | None = None


def measure(
    contestants: Sequence[Contestant], workspace: Workspace, *, one_core: bool, repeat: int, budget_seconds: float
) -> list[Result]:
    """Runs `repeat` rounds. A contestant drops out when it fails or its trials add up to `budget_seconds`."""
    results = [Result(contestant) for contestant in contestants]
    finished_setups: set[Setup] = set()
    for turn in range(1, repeat + 1):
        for result in results:
            if result.error is not None or sum(sample.seconds for sample in result.samples) >= budget_seconds:
                continue
            print(f"  round {turn}: {result.contestant.name} ... ", end="", file=sys.stderr, flush=True)
            try:
                _set_up(result.contestant, workspace, finished_setups)
                result.samples.append(_run_trial(result.contestant, workspace, one_core=one_core))
                print(f"{result.samples[-1].seconds:.2f} s", file=sys.stderr)
            except TrialFailed as failure:
                result.error = str(failure)
                print(f"failed\n{failure}", file=sys.stderr)
    return results


def _set_up(contestant: Contestant, workspace: Workspace, finished: set[Setup]) -> None:
    for setup in contestant.setup:
        if setup not in finished:
            _call_in_new_process(partial(setup, workspace), one_core=False)
            # Otherwise the kernel writes these files back during somebody's trial.
            os.sync()
            finished.add(setup)


def _run_trial(contestant: Contestant, workspace: Workspace, *, one_core: bool) -> Sample:
    sample, readings = _call_in_new_process(partial(contestant.run, workspace), one_core=one_core)
    tree_peak = max((size for moment, size in readings if moment <= sample.stopped_at), default=0)
    return replace(sample, peak_bytes=max(sample.peak_bytes, tree_peak))


def _call_in_new_process(call: Callable[[], Any], *, one_core: bool) -> tuple[Any, list[tuple[float, int]]]:
    """What `call` returned, and readings of (time, resident bytes of its process tree)."""
    with tempfile.TemporaryDirectory(prefix="trial-") as name:
        folder = Path(name)
        call_file, result_file, log_file = folder / "call", folder / "result", folder / "log"
        call_file.write_bytes(pickle.dumps(call))
        (folder / "work").mkdir()
        environment = os.environ | NO_NETWORK | {"PYTHONPATH": str(Path(__file__).parents[1]), "TMPDIR": name}
        with log_file.open("wb") as log:
            process = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.trial", call_file, result_file],
                cwd=folder / "work",
                env=environment | {LAUNCHED_AT: repr(time.monotonic())},
                stdout=log,
                stderr=log,
                preexec_fn=_pin_to_one_core if one_core and can_pin() else None,
            )
        readings = _watch_memory(process)
        if process.returncode:
            last_lines = log_file.read_text(errors="replace").splitlines()[-20:]
            raise TrialFailed("\n".join(last_lines).strip() or f"exit status {process.returncode}")
        return pickle.loads(result_file.read_bytes()), readings


def can_pin() -> bool:
    return hasattr(os, "sched_setaffinity")


def _pin_to_one_core() -> None:
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


def _watch_memory(process: subprocess.Popen[bytes]) -> list[tuple[float, int]]:
    root = psutil.Process(process.pid)
    deadline = time.monotonic() + TIMEOUT_SECONDS
    tree: list[psutil.Process] = []
    readings: list[tuple[float, int]] = []
    while process.poll() is None:
        if len(readings) % POLLS_PER_SEARCH == 0:
            with suppress(psutil.NoSuchProcess):
                tree = [root, *root.children(recursive=True)]
        size = sum(map(_resident_bytes, tree))
        readings.append((time.monotonic(), size))
        if time.monotonic() > deadline:
            for member in tree:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
            process.wait()
            raise TrialFailed(f"stopped after {TIMEOUT_SECONDS} s")
        time.sleep(POLL_SECONDS)
    return readings


def _resident_bytes(process: psutil.Process) -> int:
    try:
        return process.memory_info().rss
    except psutil.NoSuchProcess:
        return 0
