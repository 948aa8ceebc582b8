"""The first batch at step 1,000,000 of a run of 10 trillion tokens, on one rank of 128.

Ten synthetic sources, half of them with `share: auto`. Before that step the batch size has ramped up, the shares have
ramped twice, a source has joined the pool, and `seq_len` has risen twice. The time runs from the launch of a new
process, imports included, and the loader is given a saved state.
"""

import json
from functools import partial
from typing import Any

from benchmarks.stopwatch import Sample, Stopwatch
from benchmarks.suite import PEAK_MEMORY, SECONDS, Contestant, Goal, Suite, counted
from benchmarks.workspace import Workspace

STEP = 1_000_000
SOURCES: dict[str, dict[str, Any]] = {
    "web": {"synthetic": 5 * 10**12},
    "crawl": {"synthetic": 10**12, "from_step": 400_000},
    **{f"fixed{number}": {"synthetic": 10**11 * number, "share": 0.03 * number} for number in (1, 2, 3)},
    **{f"auto{number}": {"synthetic": 10**11 * number + 7, "share": "auto"} for number in (1, 2, 3, 4, 5)},
}
KEYS = {
    "seq_len": 4096,
    "batch_size": 256,
    "total_tokens": 10**13,
    "temperature": 2,
    "phases": [
        {"from_step": 0, "batch_size": 2048, "ramp": 20_000, "batch_multiple": 128},
        {"from": "30%", "shares": {"fixed1": 0.1}, "ramp": "10%"},
        {"from": "60%", "shares": {"fixed2": 0, "fixed3": 0.3}, "ramp": "10%"},
        {"from": "70%", "seq_len": 8192, "batch_size": 1024},
        {"from": "80%", "seq_len": 32768, "batch_size": 256},
    ],
}
STATE_SIZE = counted("KB of state", "state", max, digits=1)


def loader_of(workspace: Workspace) -> Any:
    from tokenloom import Loader

    return Loader(workspace.recipe(tokenizer=None, sources=SOURCES, **KEYS), rank=5, world_size=128, tensors="numpy")


def save_state(workspace: Workspace, step: int) -> None:
    """Also fills numba's cache."""
    with loader_of(workspace) as loader:
        loader[step]
        loader.seek(step)
        (workspace.shared / f"state-{step}.json").write_text(json.dumps(loader.state_dict()))


def first_batch(workspace: Workspace, step: int) -> Sample:
    with Stopwatch(since_launch=True) as watch:
        state = (workspace.shared / f"state-{step}.json").read_text()
        loader = loader_of(workspace)
        loader.load_state_dict(json.loads(state))
        batch = next(iter(loader))
    loader.close()
    assert (batch.step, batch["input_ids"].shape) == (step, (2, 32768 if step else 4096))
    return watch.sample(batch["input_ids"].size, state=len(state) / 1000)


def build(workspace: Workspace) -> Suite:
    late, early = (
        Contestant(f"step {step:,}", partial(first_batch, step=step), [partial(save_state, step=step)], work=str(step))
        for step in (STEP, 0)
    )
    return Suite(
        contestants=[late, early],
        metrics=[SECONDS, PEAK_MEMORY, STATE_SIZE],
        goals=[
            Goal("Time at step 1,000,000", late.name, SECONDS, "at most", 1.5),
            Goal("Memory at step 1,000,000", late.name, PEAK_MEMORY, "at most", 400),
            Goal("State at step 1,000,000", late.name, STATE_SIZE, "at most", 20),
        ],
    )
