"""Packed rows give each target the loss that it has in its document alone, with SDPA and with FlashAttention."""

import itertools

import pytest
import torch
from torch.nn import functional

import tokenloom as tl

# The mean difference of a target's loss. A leak makes it over LEAK.
TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 3e-2}
LEAK = 0.1


def losses(logits, targets):
    each = functional.cross_entropy(logits.flatten(0, -2).float(), targets.flatten(), reduction="none")
    return each[targets.flatten() != -100]


def one_by_one(model, batch):
    """In float32, and in the order of the batch's targets."""
    found = []
    for ids, targets, segments in zip(batch["input_ids"], batch["targets"], batch["segment_ids"], strict=True):
        for number in range(1, int(segments.max()) + 1):
            own = ids[segments == number][None]
            positions = torch.arange(own.shape[1], device=own.device)[None]
            found.append(losses(model(own, positions, torch.ones_like(own)), targets[segments == number]))
    return torch.cat(found)


def distance(found, expected):
    return float((found - expected).detach().abs().mean())


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("step", [0, -1])
def test_sdpa_with_the_mask_of_segments(recipe, model, device, dtype, step):
    batch = tl.Loader(recipe, device=device)[step]
    ids, positions, segments = batch["input_ids"], batch["position_ids"], batch["segment_ids"]
    with torch.autocast(device, torch.bfloat16, enabled=dtype == torch.bfloat16):
        packed = losses(model(ids, positions, segments), batch["targets"])
        leaking = losses(model(ids, positions, torch.ones_like(segments)), batch["targets"])
    expected = one_by_one(model, batch)
    assert distance(packed, expected) < TOLERANCE[dtype] < LEAK < distance(leaking, expected)
    packed.sum().backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


def attend_within(queries, keys, values, bounds, longest):
    """Each is (positions, heads, size). CUDA runs torch's variable-length FlashAttention, and the CPU a loop."""
    if queries.is_cuda:
        from torch.nn.attention.varlen import varlen_attn

        return varlen_attn(queries, keys, values, bounds, bounds, longest, longest, window_size=(-1, 0))
    assert bounds.dtype == torch.int32 and (bounds[0], bounds[-1], bounds.diff().max()) == (0, len(queries), longest)
    parts = []
    for start, stop in itertools.pairwise(bounds.tolist()):
        own = (one[start:stop].transpose(0, 1) for one in (queries, keys, values))
        parts.append(functional.scaled_dot_product_attention(*own, is_causal=True).transpose(0, 1))
    return torch.cat(parts)


def flash_logits(model, batch):
    states = model.tokens(batch["input_ids"].flatten()) + model.positions(batch["position_ids"].flatten())
    for block in model.blocks:
        parts = [one.contiguous() for one in block.project(states).unflatten(-1, (3, block.heads, -1)).unbind(1)]
        states = states + block.merge(attend_within(*parts, batch["cu_seq_lens_q"], batch["max_length_q"]).flatten(1))
        states = states + block.mlp(states)
    return model.head(states)


@pytest.mark.parametrize("format", ["hf", "flat"])
@pytest.mark.parametrize("parts", [1, 2])
def test_flash_attention_with_the_bounds_of_documents(recipe, model, device, format, parts):
    with torch.autocast(device, torch.bfloat16):
        micros = tl.Loader(recipe, format=format, device=device)[0].split(parts)
        packed = torch.cat([losses(flash_logits(model, micro), micro["shift_labels"]) for micro in micros])
    assert distance(packed, one_by_one(model, tl.Loader(recipe, device=device)[0])) < TOLERANCE[torch.bfloat16]
    packed.sum().backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())
