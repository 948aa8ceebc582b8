"""Lets torchtitan's own trainer run on the CPU. Import it before torchtitan.

It replaces what needs a GPU: the device's memory figures, the kernels for experts, and FlexAttention's kernel, which
has no backward pass on the CPU. The dense attention in its place takes torchtitan's own mask. It also adds two calls
that torchtitan expects of a later torch than 2.13.
"""

import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

os.environ["TORCHDYNAMO_DISABLE"] = "1"
sys.path.append(str(Path(sys.prefix) / "torchtitan"))  # where the Makefile installs it

import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.pipelining.schedules import PipelineScheduleSingle
from torch.nn.attention.flex_attention import create_mask


class Device:
    """The part of torch.cuda's interface that torchtitan asks of a device."""

    def get_device_properties(self, device):
        return SimpleNamespace(total_memory=1 << 30)

    def get_device_name(self, device):
        return "CPU"

    def memory_stats(self, device):
        return {}

    def device_count(self):
        return 1

    def __getattr__(self, name):
        return lambda *arguments: 0


def dense_attention(q, k, v, *, block_mask, scale, enable_gqa, **unused):
    mask = create_mask(block_mask.mask_mod, q.shape[0], 1, q.shape[2], k.shape[2], device="cpu")
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(q, k, v, attn_mask=mask, scale=scale, enable_gqa=enable_gqa), None


def divide_after_summing(module, factor, set_factor=FSDPModule.set_gradient_divide_factor):
    """FSDP would scale gradients as it sums them, with an operation that gloo lacks."""
    set_factor(module, factor)
    module.set_force_sum_reduction_for_comms(True)


def step_of_micro_batches(
    schedule, arg_mbs, kwarg_mbs, target_mbs, target=None, step=PipelineScheduleSingle.step, **rest
):
    """torchtitan hands over micro-batches, and the schedules of torch 2.13 only split a whole batch."""
    schedule._split_inputs = lambda *whole: (arg_mbs, kwarg_mbs)
    return step(schedule, target=target_mbs and torch.cat(target_mbs), **rest)


def adapt():
    from torchtitan.tools import utils

    utils.device_type, utils.device_module = "cpu", Device()
    utils.GarbageCollection = mock.MagicMock()  # a collection for each trainer would take most of the time
    utils.get_local_device = lambda: torch.device("cpu")
    sys.modules["torchtitan.distributed.minimal_async_ep.kernels"] = mock.MagicMock()  # imports Triton, which is 1 GB
    from torchtitan import trainer
    from torchtitan.models.common.attention import FlexAttention

    FSDPModule.set_gradient_divide_factor = divide_after_summing
    PipelineScheduleSingle.step = step_of_micro_batches
    torch.distributed.set_timeout = lambda timeout, group: None
    FlexAttention._compiled_flex_attn = dense_attention
    trainer.time = SimpleNamespace(perf_counter=trainer.time.perf_counter, sleep=lambda seconds: None)


adapt()
