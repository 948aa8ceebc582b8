"""Batches reach their device whole, while it is busy and the loader reuses its buffers."""

import contextlib

import pytest
import torch

import tokenloom as tl


@pytest.mark.parametrize("format", ["shifted", "hf", "flat"])
@pytest.mark.parametrize("stream", ["default", "own"])
def test_batches_that_are_held_while_the_device_is_busy_arrive_whole(recipe, any_device, format, stream, monkeypatch):
    monkeypatch.setattr("tokenloom.batch.prefetch.AWAY_SECONDS", -1)  # every batch is made ahead, on the thread
    is_cuda = any_device == "cuda"
    held = []
    with torch.cuda.stream(torch.cuda.Stream()) if is_cuda and stream == "own" else contextlib.nullcontext():
        work = torch.eye(8 if any_device == "cpu" else 8192, device=any_device)
        for batch in tl.Loader(recipe, steps=30, format=format, device=any_device):
            work = work @ work  # copies queue behind this, while the loader goes on
            held += [batch, *batch.split(2)]
    if is_cuda:
        torch.cuda.synchronize()
    expected = [part for batch in tl.Loader(recipe, steps=30, format=format) for part in (batch, *batch.split(2))]
    torch.testing.assert_close(held, expected, rtol=0, atol=0, check_device=False)
    assert {value.device.type for batch in held for value in batch.values() if torch.is_tensor(value)} == {any_device}


def test_a_batch_is_pinned_before_it_is_sent_to_cuda(recipe, device):
    batch = tl.Loader(recipe, device=device).cursor.builder.build(0)
    assert {(value.is_cpu, value.is_pinned()) for value in batch.values()} == {(True, device == "cuda")}


def test_a_loader_and_the_isolation_check_follow_the_model_to_its_device(recipe, any_device):
    pytest.importorskip("transformers")
    from tiny_llama import tiny_llama

    from tokenloom.adapters import check_isolation

    model = tiny_llama(256).to(any_device)
    loader = tl.Loader(recipe, model=model)
    assert loader[0]["input_ids"].device.type == any_device
    check_isolation(model, loader)
