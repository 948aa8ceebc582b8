"""Training steps of `examples/chooser.py` on banking77, with all-MiniLM-L6-v2 frozen, on the CPU.

A batch has 64 questions and all 77 choices. "Pooled tables" gets their vectors from the loader. "Encoding in every
step" gets ids, runs the encoder without gradients on the batch's distinct questions and on its distinct choices, each
trimmed to their longest, and pools. Both then take the same optimizer step. The start is the time from the recipe to
the loader, with the libraries imported and the model downloaded. With tables, it builds them for the 10,003 training
questions, once for all trials.
"""

import itertools
import json
import runpy
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.stopwatch import Sample, Stopwatch
from benchmarks.suite import Contestant, Goal, Suite, counted
from benchmarks.workspace import Workspace

FILE = "banking77_train.csv"
MODEL = "sentence-transformers/all-MiniLM-L6-v2"
EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "chooser.py"
WARM_STEPS, STEPS = 2, 20
RATE = counted("steps/s", "rate", max, digits=1)
START = counted("s to start, cold", "start", min, digits=1)


def recipe(workspace: Workspace, tables: bool) -> dict[str, Any]:
    source = {"files": str(workspace.data / FILE), "kind": "choices", "labels": lambda label: label.replace("_", " ")}
    return workspace.recipe(
        tokenizer=MODEL,
        sources={"banking77": source},
        seq_len=None,
        batch_size=64,
        encoder={"model": MODEL, "pooled_only": True} if tables else None,
        cache_dir=str(workspace.shared / f"tables-{tables}"),
    )


def load_model() -> Any:
    # A peer installs torchvision, which transformers imports if it can, and whose build may not fit this torch.
    sys.modules.setdefault("torchvision", None)
    from transformers import AutoModel

    return AutoModel.from_pretrained(MODEL)


def start(workspace: Workspace, tables: bool) -> None:
    import tokenloom as tl

    load_model()
    began = time.monotonic()
    tl.Loader(recipe(workspace, tables))
    (workspace.shared / f"start-{tables}").write_text(json.dumps(time.monotonic() - began))


def encode(model: Any, ids: Any, mask: Any) -> Any:
    """The mean of the token states of each text. Each distinct one is encoded once."""
    import numpy as np
    import torch

    texts = ids.flatten(end_dim=-2)
    keys = np.ascontiguousarray(texts.numpy()).view(f"V{8 * texts.shape[1]}").ravel()
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    attended = mask.flatten(end_dim=-2)[first]
    with torch.no_grad():
        states = model(input_ids=texts[first], attention_mask=attended).last_hidden_state
    pooled = (states * attended[..., None]).sum(dim=1) / attended.sum(dim=1, keepdim=True)
    return pooled[inverse].reshape(*ids.shape[:-1], -1)


def train(workspace: Workspace, tables: bool) -> Sample:
    import torch

    import tokenloom as tl

    model = load_model()
    chooser = runpy.run_path(str(EXAMPLE))["Chooser"](model.config.hidden_size)
    optimizer = torch.optim.AdamW(chooser.parameters(), fused=True)

    def step(batch: Any) -> int:
        pooled = [
            batch[f"{name}_pooled"] if tables else encode(model, batch[f"{name}_ids"], batch[f"{name}_mask"])
            for name in ("question", "choice")
        ]
        torch.nn.functional.cross_entropy(chooser(*pooled, batch["choice_present"]), batch["target"]).backward()
        optimizer.step()
        optimizer.zero_grad()
        return int(batch["target"].sum())

    with tl.Loader(recipe(workspace, tables), prepare=False) as loader:
        batches = iter(loader)
        sum(map(step, itertools.islice(batches, WARM_STEPS)))
        with Stopwatch() as watch:
            checksum = sum(map(step, itertools.islice(batches, STEPS)))
    started = json.loads((workspace.shared / f"start-{tables}").read_text())
    return watch.sample(checksum, rate=STEPS / watch.sample(0).seconds, start=started)


def build(workspace: Workspace) -> Suite:
    names = {True: "pooled tables", False: "encoding in every step"}
    contestants = [
        Contestant(name, partial(train, tables=tables), [partial(start, tables=tables)])
        for tables, name in names.items()
    ]
    found = workspace.data is not None and (workspace.data / FILE).is_file()
    return Suite(
        contestants=contestants,
        metrics=[RATE, START],
        goals=[Goal("Steps with pooled tables", names[True], RATE, "at least", 10, [names[False]])],
        skipped=None if found else f"it needs {FILE}. Name the folder that has it with --data, or DATA= for make.",
    )
