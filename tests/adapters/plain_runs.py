"""What every trainer is compared with: plain SGD on whole batches in one process.

SGD without clipping, because Adam would hide a loss that is scaled wrongly.
"""

import random
from dataclasses import dataclass, field

import torch

import tokenloom as tl

RATE = 0.3


def recipe(folder, **keys):
    """Packed rows with unequal numbers of targets. Both splits end on a step with empty rows."""
    rng = random.Random(0)
    records = [{"text": "".join(rng.choices("abcdefghijklmnop", k=rng.randint(3, 22)))} for _ in range(110)]
    source = {"records": {"train": records[:62], "validation": records[62:110]}, "layout": "pack"}
    found = {"tokenizer": "bytes", "seq_len": 32, "batch_size": 8, "cache_dir": folder / "cache", "skip_steps": [1]}
    return found | {"sources": {"words": source}} | ({} if "steps" in keys else {"epochs": 2}) | keys


@dataclass
class Run:
    steps: list = field(default_factory=list)
    """The rows that the model was given before each optimizer step."""
    weights: dict = field(default_factory=dict)
    validation: float | None = None
    _rows: list = field(default_factory=list)

    def watch(self, model):
        """Returns an optimizer."""
        embedding = next(module for module in model.modules() if isinstance(module, torch.nn.Embedding))
        embedding.register_forward_pre_hook(self._see)
        optimizer = torch.optim.SGD(model.parameters(), lr=RATE, momentum=0.5)
        optimizer.register_step_post_hook(self._stepped)
        return optimizer

    def _see(self, embedding, inputs):
        self._rows += inputs[0].tolist() if embedding.training else []

    def _stepped(self, *arguments):
        self.steps.append(self._rows)
        self._rows = []

    def end(self, model, validation=None):
        self.weights = {name: value.detach().clone() for name, value in model.named_parameters()}
        self.validation = validation
        return self


def plain(model, data, **arguments):
    """For a transformers model or the examples' TinyGPT."""
    format, targets = ("hf", "shift_labels") if hasattr(model, "config") else ("shifted", "targets")

    def loss(batch, reduction):
        logits = model(**batch.inputs)
        logits = getattr(logits, "logits", logits).flatten(0, 1)
        return torch.nn.functional.cross_entropy(logits, batch[targets].flatten(), reduction=reduction)

    run = Run()
    optimizer = run.watch(model)
    for batch in tl.Loader(data, format=format, world_size=1, **arguments):
        loss(batch, "mean").backward()
        optimizer.step()
        optimizer.zero_grad()
    model.eval()
    batches = list(tl.Loader(data, format=format, world_size=1, split="validation", **arguments))
    total = sum(loss(batch, "sum").item() for batch in batches)
    return run.end(model, total / sum(batch.num_targets for batch in batches))


def assert_like(ranks, expected, first=0):
    """Together the ranks saw the rows of each step from `first` on, and each ends as the plain run does."""
    seen = [sorted(row for rows in step for row in rows) for step in zip(*(run.steps for run in ranks), strict=True)]
    assert seen == [sorted(rows) for rows in expected.steps[first:]]
    for run in ranks:
        torch.testing.assert_close(run.weights, expected.weights, rtol=1e-3, atol=2e-5)
        assert run.validation is None or abs(run.validation - expected.validation) < 1e-4


def assert_identical(resumed, whole, first):
    assert resumed.steps == whole.steps[first:]
    torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=0)


def refusal(action, *arguments, **keys):
    """The message of the error, for a rank to report."""
    try:
        action(*arguments, **keys)
    except tl.TokenloomError as error:
        return str(error)
    return "nothing was refused"
