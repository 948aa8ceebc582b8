"""MegatronData with megatron-core's parallel state, batch functions, iterator wrapper and count of micro-batches.

The adapter never communicates, so one process plays each rank in turn, in torch's fake process group.
"""

import contextlib
import itertools
from argparse import Namespace
from types import SimpleNamespace

import pytest
import torch
from megatron.core import num_microbatches_calculator as calculator
from megatron.core import parallel_state, utils
from megatron.core.rerun_state_machine import RerunDataIterator, RerunMode, get_rerun_state_machine
from plain_runs import recipe
from torch.testing._internal.distributed.fake_pg import FakeStore

import tokenloom as tl
from tokenloom.adapters import MegatronData

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]


def arguments(**changes):
    """What megatron.training.get_args returns. That package is not part of megatron-core."""
    sizes = {"seq_length": 32, "global_batch_size": 8, "micro_batch_size": 1, "padded_vocab_size": 256}
    place = {"iteration": 0, "consumed_train_samples": 0, "train_iters": 6, "eval_iters": 0, "save_interval": 2}
    unset = "rampup_batch_size exit_interval load save skip_train full_validation create_attention_mask_in_dataloader"
    needed = {"dataloader_type": "external", "calculate_per_token_loss": True}
    return Namespace(**sizes | place | dict.fromkeys(unset.split()) | needed | changes)


@contextlib.contextmanager
def as_rank(rank, data, dp=1, tp=1, pp=1, cp=1, **changes):
    """Sets up one rank as `pretrain` does."""
    args = arguments(data_parallel_size=dp, context_parallel_size=cp, **changes)
    torch.distributed.init_process_group("fake", rank=rank, world_size=dp * tp * pp * cp, store=FakeStore())
    try:
        parallel_state.initialize_model_parallel(tp, pp, context_parallel_size=cp, create_gloo_process_groups=False)
        sizes = args.rampup_batch_size, args.global_batch_size, args.micro_batch_size
        calculator.init_num_microbatches_calculator(1, *sizes, dp)
        provider = MegatronData(data, lambda: args)
        feeds = provider([0, 0, 0])
        iterators = [feed and RerunDataIterator(feed) for feed in feeds]
        yield SimpleNamespace(args=args, provider=provider, feeds=feeds, train=iterators[0], validation=iterators[1])
    finally:
        calculator.destroy_num_microbatches_calculator()
        parallel_state.destroy_model_parallel()
        torch.distributed.destroy_process_group()


def iteration(rank, iterator=None):
    """The results of get_batch in one iteration."""
    calculator.update_num_microbatches(rank.args.consumed_train_samples)
    if iterator is None:
        rank.args.consumed_train_samples += calculator.get_current_global_batch_size()
    return [rank.provider.get_batch(iterator or rank.train) for _ in range(calculator.get_num_microbatches())]


def joined(micros):
    """Tokens, targets and positions, as a loader has them."""
    tokens, labels, mask, positions = (torch.cat([micro[at] for micro in micros]) for at in (0, 1, 2, 4))
    assert labels.min() >= 0
    return torch.stack([tokens, torch.where(mask == 1, labels, -100), positions]).tolist()


def steps_of(data, rank=0, world_size=1, **keys):
    loader = tl.Loader(data, rank=rank, world_size=world_size, **keys)
    return [[batch[key].tolist() for key in ("input_ids", "targets", "position_ids")] for batch in loader]


def with_source(data, **keys):
    return data | {"sources": {"words": data["sources"]["words"] | keys}}


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    return recipe(tmp_path_factory.mktemp("megatron"), steps=7)


@pytest.fixture(scope="module")
def concat(packed):
    return with_source(packed, layout="concat")


def test_tensor_and_pipeline_ranks_get_the_steps_of_their_data_parallel_rank_and_then_the_data_ends(packed):
    for number in range(8):
        with as_rank(number, packed, dp=2, tp=2, pp=2) as rank:
            expected = steps_of(packed, parallel_state.get_data_parallel_rank(), 2)
            assert [joined(iteration(rank)) for _ in range(6)] == expected
            with pytest.raises(StopIteration):
                iteration(rank)


def test_the_bounds_of_packed_documents_are_the_loaders(packed):
    with as_rank(0, packed) as rank:
        rows = tl.Loader(packed, format="hf")[0].split(8)
        assert max(len(row["cu_seq_lens_q"]) for row in rows) > 3
        for micro, row in zip(iteration(rank), rows, strict=True):
            params = micro[5]
            assert (params.qkv_format, params.max_seqlen_q) == ("thd", row["max_length_q"])
            torch.testing.assert_close(params.cu_seqlens_q, row["cu_seq_lens_q"])


def test_packed_documents_are_refused_to_a_get_batch_that_would_lose_their_bounds(packed):
    with as_rank(0, packed) as rank, pytest.raises(tl.TokenloomError, match=r"Set pretrain_gpt\.get_batch"):
        next(rank.train)


def test_context_parallel_ranks_get_the_head_and_the_tail_of_the_same_rows(concat):
    for number in range(4):
        with as_rank(number, concat, dp=2, cp=2, micro_batch_size=2) as rank:
            whole = torch.tensor(steps_of(concat, parallel_state.get_data_parallel_rank(), 2)[0]).chunk(4, dim=2)
            own = parallel_state.get_context_parallel_rank()
            assert joined(iteration(rank)) == torch.cat([whole[own], whole[3 - own]], dim=2).tolist()


def parts_of_documents(bounds, length, size, rank):
    """Stands in for Transformer Engine's CUDA kernel: a rank gets one early and one late part of each document."""
    assert bounds[-1] == length
    parts = [torch.arange(start, end).view(2 * size, -1) for start, end in itertools.pairwise(bounds.tolist())]
    return torch.cat([part[[rank, -1 - rank]].flatten() for part in parts])


def test_context_parallel_ranks_share_each_aligned_document(packed, monkeypatch):
    monkeypatch.setattr(utils, "tex", SimpleNamespace(thd_get_partitioned_indices=parts_of_documents), raising=False)
    monkeypatch.setattr(utils, "is_te_min_version", lambda version: True)
    aligned = packed | {"align": 4}
    batch = tl.Loader(aligned)[0]
    found = torch.zeros(3, 8, 32, dtype=torch.int64)
    for number in range(2):
        with as_rank(number, aligned, cp=2) as rank:
            for row, micro in enumerate(iteration(rank)):
                bounds = micro[5].cu_seqlens_q_padded
                documents = batch["segment_ids"][row]
                assert documents[bounds[:-1]].tolist()[: documents.max()] == list(range(1, documents.max() + 1))
                found[:, row, parts_of_documents(bounds, 32, 2, number)] = torch.tensor(joined([micro]))[:, 0]
    assert found.tolist() == steps_of(aligned)[0]


def test_a_rerun_gets_the_same_micro_batches_after_later_ones_were_read(concat):
    machine = get_rerun_state_machine()
    mode = machine.get_mode()
    machine.set_mode(RerunMode.VALIDATE_RESULTS)
    try:
        with as_rank(0, concat, micro_batch_size=4) as rank:
            first = [joined(iteration(rank)) for _ in range(4)]
            rank.train.rewind()
            assert [joined(iteration(rank)) for _ in range(4)] == first == steps_of(concat)[:4]
    finally:
        machine.set_mode(mode)


@pytest.mark.parametrize("saved", [2, 3, 5])
def test_a_resume_on_another_data_parallel_size_goes_on_and_refuses_another_past(packed, tmp_path, saved):
    with as_rank(0, packed, dp=2, save=tmp_path) as rank:
        for _ in range(5):
            iteration(rank)
    assert sorted(int(path.stem[5:]) for path in (tmp_path / "tokenloom").iterdir()) == [0, 2, 4, 5]
    place = {"load": tmp_path, "iteration": saved, "consumed_train_samples": 8 * saved}
    with as_rank(3, packed, dp=4, **place) as rank:
        assert [joined(iteration(rank)) for _ in range(saved, 6)] == steps_of(packed, 3, 4)[saved:]
    with pytest.raises(tl.TokenloomError, match="seed"), as_rank(0, packed | {"seed": 5}, **place):
        pass


def test_a_ramp_that_matches_the_recipes_phases_is_served(packed):
    phases = [{"from_step": 2, "batch_size": 6}, {"from_step": 4, "batch_size": 8}]
    growing = packed | {"batch_size": 4, "skip_steps": [], "phases": phases}
    with as_rank(1, growing, dp=2, rampup_batch_size=[4, 2, 16]) as rank:
        assert [joined(iteration(rank)) for _ in range(6)] == steps_of(growing, 1, 2)[:6]
    with pytest.raises(tl.TokenloomError, match=r"--rampup-batch-size gives 4, .* 6 after 2 iterations"):
        as_rank(0, growing, rampup_batch_size=[4, 2, 24]).__enter__()


def test_a_phase_of_another_batch_size_is_served_by_a_new_launch(packed, tmp_path):
    growing = packed | {"phases": [{"from_step": 4, "batch_size": 12}]}
    with pytest.raises(tl.TokenloomError, match="--exit-interval 3, and resume with --global-batch-size 12"):
        as_rank(0, growing).__enter__()
    with as_rank(0, growing, exit_interval=3, save=tmp_path) as rank:
        seen = [joined(iteration(rank)) for _ in range(3)]
    with as_rank(0, growing, global_batch_size=12, load=tmp_path, iteration=3, consumed_train_samples=24) as rank:
        assert seen + [joined(iteration(rank)) for _ in range(3)] == steps_of(growing)


def test_a_phase_of_longer_rows_is_served_by_a_new_launch_that_pads_the_held_out_ones(packed, tmp_path):
    longer = packed | {"phases": [{"from_step": 4, "seq_len": 64}]}
    with pytest.raises(tl.TokenloomError, match="--exit-interval 3, and resume with --seq-length 64"):
        as_rank(0, longer).__enter__()
    with as_rank(0, longer, exit_interval=3, save=tmp_path) as rank:
        seen = [joined(iteration(rank)) for _ in range(3)]
    with as_rank(0, longer, seq_length=64, eval_iters=1, load=tmp_path, iteration=3, consumed_train_samples=24) as rank:
        assert seen + [joined(iteration(rank)) for _ in range(3)] == steps_of(longer)
        held_out = torch.tensor(joined(iteration(rank, rank.validation)))
    assert held_out[:, :, :32].tolist() == steps_of(longer, split="validation")[0]
    assert held_out[1, :, 32:].tolist() == [[-100] * 32] * 8


def test_each_evaluation_has_the_same_rows(packed):
    expected = steps_of(packed, 1, 2, split="validation")
    with as_rank(1, packed, dp=2, full_validation=True) as rank:
        assert len(rank.feeds[1]) == len(expected) > 2
        assert [joined(iteration(rank, rank.validation)) for _ in expected * 2] == expected * 2
        assert rank.feeds[2] is None
    with as_rank(1, packed, dp=2, eval_iters=2) as rank:
        assert [joined(iteration(rank, rank.validation)) for _ in range(4)] == expected[:2] * 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dataloader_type": "single"}, "Set --dataloader-type external"),
        ({"seq_length": 64}, "Set --seq-length 32"),
        ({"global_batch_size": 16}, "Set --global-batch-size 8"),
        ({"micro_batch_size": 2}, "--micro-batch-size is 2"),
        ({"padded_vocab_size": 128}, "padded_vocab_size is 128"),
        ({"train_iters": 7}, "ends after 6 iterations"),
        ({"eval_iters": 100}, "--eval-iters is 100"),
        ({"calculate_per_token_loss": False}, "Set --calculate-per-token-loss"),
        ({"create_attention_mask_in_dataloader": True}, "Set --no-create-attention-mask-in-dataloader"),
        ({"data_path": ["web"]}, "--data-path does not apply"),
        ({"iterations_to_skip": [3]}, "a recipe has skip_steps"),
        ({"iteration": 2, "load": "elsewhere"}, "has no state of the loader for iteration 2"),
        ({"cp": 2}, "align: 4"),
    ],
)
def test_an_argument_that_disagrees_is_refused_by_name(packed, changes, message):
    with pytest.raises(tl.TokenloomError, match=message):
        as_rank(0, packed, **changes).__enter__()


def test_a_recipe_that_the_trainer_would_misread_is_refused(packed):
    pairs = {"records": [{"prompt": "a", "chosen": "b", "rejected": "c"}] * 9, "kind": "pairs"}
    for data, message in [
        (with_source(packed, weigh="documents"), 'Source "words" has loss weights'),
        (with_source(packed, layout="windows") | {"bucket": 2}, "bucket narrows batches"),
        (packed | {"seq_len": 64, "sources": {"pairs": pairs}}, "takes rows of tokens"),
    ]:
        with pytest.raises(tl.TokenloomError, match=message):
            as_rank(0, data).__enter__()
