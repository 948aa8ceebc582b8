"""A plain loop trains alike when it is compiled, and when it is sharded by FSDP in a process group."""

import copy
import sys

import pytest
import torch
from tiny_gpt import summed_loss
from torch import distributed

import tokenloom as tl


def train(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    losses = []
    for batch in batches:
        logits = model(batch["input_ids"], batch["position_ids"], batch["segment_ids"])
        loss = summed_loss(logits, batch["targets"]) / batch.num_targets
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def test_a_compiled_model_is_compiled_once_for_a_whole_run(recipe, model, device):
    expected = train(copy.deepcopy(model), tl.Loader(recipe, epochs=2, device=device))
    torch.compiler.reset()
    compiled = torch.compile(model, backend="inductor" if device == "cuda" else "eager", fullgraph=True, dynamic=False)
    loader = tl.Loader(recipe, epochs=2, device=device)
    assert None in loader[-1].sources
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert train(compiled, loader) == pytest.approx(expected, rel=5e-3)
        with pytest.raises(torch._dynamo.exc.RecompileError):
            train(compiled, [tl.Loader(recipe, batch_size=3, device=device)[0]])


@pytest.fixture
def group(device, tmp_path, monkeypatch):
    """Of this one process, on loopback: NCCL for CUDA, and gloo for the CPU."""
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo0" if sys.platform == "darwin" else "lo")
    if device == "cuda":
        torch.cuda.set_device(0)
    store = distributed.FileStore(str(tmp_path / "store"), 1)
    distributed.init_process_group("nccl" if device == "cuda" else "gloo", store=store, rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


def test_fsdp_trains_and_resumes_as_a_plain_model_does(recipe, model, device, group):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    expected = train(copy.deepcopy(model), tl.Loader(recipe, device=device))
    mesh = init_device_mesh(device, (1,))
    for module in [*model.blocks, model]:
        fully_shard(module, mesh=mesh)
    loader = tl.Loader(recipe, device=device)
    losses = train(model, (batch for _, batch in zip(range(4), loader, strict=False)))
    states = [None]
    distributed.all_gather_object(states, loader.state_dict())
    resumed = tl.Loader(recipe, device=device)
    resumed.load_state_dict(states[0])
    assert losses + train(model, resumed) == pytest.approx(expected, rel=5e-3)
    assert expected[-2] < expected[0]
