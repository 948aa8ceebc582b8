"""All that needs a GPU. Each test also runs on the CPU, which checks the test itself wherever there is no GPU."""

import os
import random
import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "examples"))


def available(name):
    import torch

    if name != "cpu" and not getattr(torch, name).is_available():
        stop = pytest.fail if name == "cuda" and os.environ.get("TOKENLOOM_TEST_GPU") else pytest.skip
        stop(f"torch finds no {name} device on this machine")
    return name


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return available(request.param)


@pytest.fixture(params=["cpu", "mps", pytest.param("cuda", marks=pytest.mark.gpu)])
def any_device(request):
    return available(request.param)


@pytest.fixture
def recipe():
    """Packed rows with padding. The epoch ends on a step with empty rows."""
    rng = random.Random(0)
    records = ["".join(rng.choices("abcdefghijklmnop", k=rng.randint(3, 40))) for _ in range(230)]
    sources = {"words": {"records": records, "layout": "pack"}}
    return {"tokenizer": "bytes", "seq_len": 64, "batch_size": 8, "sources": sources}


@pytest.fixture
def model(device):
    """With large weights, so that attention across documents would change the loss by far more than rounding does."""
    import torch
    from tiny_gpt import TinyGPT

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = TinyGPT(256, 64, width=64, heads=2)
    for block in model.blocks:
        torch.nn.init.normal_(block.merge.weight, std=0.5)
    yield model.to(device)
    torch.set_num_threads(threads)
