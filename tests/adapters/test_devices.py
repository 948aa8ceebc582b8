import pytest
import torch
from plain_runs import recipe
from tiny_llama import tiny_llama

import tokenloom as tl
from tokenloom.adapters import check_isolation


@pytest.fixture(params=["cuda", "mps"])
def device(request):
    if not getattr(torch, request.param).is_available():
        pytest.skip(f"torch finds no {request.param} device on this machine")
    return request.param


@pytest.mark.parametrize("format", ["shifted", "hf", "flat"])
def test_batches_that_are_held_while_the_device_is_busy_arrive_whole(tmp_path, device, format):
    data, held = recipe(tmp_path, steps=30), []
    work = torch.eye(4096, device=device)
    for batch in tl.Loader(data, format=format, device=device):
        work = work @ work  # copies queue behind this, while the loader goes on
        held += [batch, *batch.split(2)]
    expected = [part for batch in tl.Loader(data, format=format) for part in (batch, *batch.split(2))]
    torch.testing.assert_close(held, expected, rtol=0, atol=0, check_device=False)
    assert {value.device.type for batch in held for value in batch.values() if torch.is_tensor(value)} == {device}


def test_the_isolation_check_follows_the_model_to_its_device(tmp_path, device):
    check_isolation(tiny_llama(256).to(device), tl.Loader(recipe(tmp_path), format="hf"))
