"""One pair of processes runs everything, since importing the frameworks takes longer than training."""

import re
import shutil
from types import SimpleNamespace

import accelerate_loop
import example_runs
import grpo_runs
import pytest
import source_runs
import torch
import torchrun_loop
import two_ranks
import weighted_runs
from plain_runs import assert_identical, assert_like, plain, recipe
from tiny_llama import tiny_llama
from trainer_runs import with_accelerate, with_trainer
from two_ranks import EVERY, STEPS

import tokenloom as tl

KINDS = ["Trainer", "SFTTrainer", "Accelerate"]


@pytest.fixture(scope="module")
def pair(launch, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    result = launch(two_ranks.__file__, folder)
    assert "SIGKILL" in result.stderr and (folder / "killed" / "checkpoint.pt").exists(), result.stderr
    ranks = [torch.load(folder / f"rank-{rank}.pt", weights_only=False) for rank in range(2)]
    data = recipe(folder)
    return SimpleNamespace(folder=folder, data=data, ranks=ranks, log=result.stdout, plain=plain(tiny_llama(256), data))


def figures(log):
    """For each step, the loss and any bits per byte that were first printed."""
    lines = re.findall(r"^step (\d+)  (.*)", log, re.MULTILINE)
    return {int(step): [float(number) for number in re.findall(r"\d+\.\d+", rest)] for step, rest in reversed(lines)}


def weights(folder):
    return torch.load(folder / "checkpoint.pt")["model"]


def test_the_data_has_a_rank_with_only_empty_rows_in_a_micro_batch(pair):
    for split in ("train", "validation"):
        assert not tl.Loader(pair.data, split=split, rank=1, world_size=2)[-1].split(2)[1].lengths.any()


def test_gradients_on_two_ranks_equal_those_on_one(pair):
    for rank in pair.ranks:
        torch.testing.assert_close(rank["gradients"], two_ranks.gradients(pair.data, 1), rtol=1e-4, atol=1e-6)


def test_trainers_apply_loss_weights_on_two_ranks(pair):
    expected = weighted_runs.obvious(tiny_llama(256), weighted_runs.recipe(pair.folder))
    for rank in pair.ranks:
        for kind in ("Trainer", "SFTTrainer"):
            weighted_runs.assert_same(rank["weights", kind], expected)


def test_a_killed_loop_resumes_to_identical_weights(pair, launch, tmp_path):
    folder = shutil.copytree(pair.folder / "killed", tmp_path / "run")
    result = launch(torchrun_loop.__file__, folder, "--steps", STEPS, "--every", EVERY)
    assert result.returncode == 0, result.stderr
    assert figures(result.stdout) == {step: found for step, found in figures(pair.log).items() if step >= EVERY}
    torch.testing.assert_close(weights(folder), weights(pair.folder / "whole"), rtol=0, atol=0)


def test_a_loop_killed_on_two_ranks_resumes_on_one_with_the_same_losses(pair, tmp_path, capsys):
    torchrun_loop.train(shutil.copytree(pair.folder / "killed", tmp_path / "run"), STEPS, EVERY, 4)
    found, expected = figures(capsys.readouterr().out), figures(pair.log)
    assert found == {step: pytest.approx(expected[step], abs=1e-4) for step in range(EVERY, STEPS)}
    assert found[STEPS - 1][1] < expected[EVERY - 1][1] < 8.5


def test_grpo_groups_hold_one_prompt_across_ranks_and_after_a_resume(pair):
    grpo_runs.assert_two_ranks([rank["grpo"] for rank in pair.ranks], pair.folder)


def test_ranks_of_one_tensor_parallel_group_get_the_same_rows(pair):
    whole = two_ranks.rows(tl.Loader(pair.data))
    for number, rank in enumerate(pair.ranks):
        assert rank[1, 2] == whole
        assert rank[2, 1] == [rows[number::2] for rows in whole]


@pytest.mark.parametrize("kind", KINDS)
def test_two_ranks_with_accumulation_train_and_evaluate_as_one_does_without(pair, kind):
    assert_like([rank[kind] for rank in pair.ranks], pair.plain)


@pytest.mark.parametrize("kind", KINDS)
def test_a_resume_is_exact_and_replays_nothing(pair, kind):
    for rank in pair.ranks:
        assert_identical(rank[kind, "resumed"], rank[kind], first=2)


@pytest.mark.parametrize("kind", KINDS)
def test_a_checkpoint_of_two_ranks_resumes_on_one(pair, kind, tmp_path):
    checkpoint = pair.folder / kind / "checkpoint-2"
    if kind == "Accelerate":
        run = with_accelerate(tmp_path, pair.data, checkpoint)
    else:
        run = with_trainer(kind, tmp_path, pair.data, checkpoint, gradient_accumulation_steps=3)
    assert_like([run], pair.plain, first=2)


def test_ranks_with_unequal_numbers_of_padded_rows_train_and_predict_as_one_does(pair):
    batches = tl.Loader(pair.data, split="validation", format="padded")
    firsts = sorted(first for batch in batches for first in batch["shift_labels"][:, 0].tolist() if first >= 0)
    for run, predicted in (rank["padded"] for rank in pair.ranks):
        torch.testing.assert_close(run.weights, pair.plain.weights, rtol=1e-3, atol=2e-5)
        assert run.validation == pytest.approx(pair.plain.validation, abs=1e-4)
        assert sorted(first for first in predicted[:, 1].tolist() if first >= 0) == firsts


@pytest.mark.parametrize(("kind", "format"), source_runs.ON_TWO_RANKS)
def test_two_ranks_log_each_source_as_a_slow_loop_does(pair, kind, format):
    expected = source_runs.slow_logs(pair.folder)
    for rank in pair.ranks:
        source_runs.assert_same_logs(rank["by source", kind, format], expected)


@pytest.mark.parametrize("task", example_runs.TRAINERS)
def test_pairs_and_classes_train_and_evaluate_on_two_ranks_as_on_one_that_resumes_them(pair, task, tmp_path):
    for resume in (None, pair.folder / task / "checkpoint-2"):
        expected = example_runs.outcome(task, tmp_path, resume, gradient_accumulation_steps=1)
        for rank in pair.ranks:
            torch.testing.assert_close(rank[task], expected, rtol=1e-4, atol=1e-5)


def test_a_transform_that_drops_targets_trains_on_two_ranks_as_on_one(pair):
    expected = plain(tiny_llama(256), pair.data, transform=source_runs.thin_out)
    assert_like([rank["transform"] for rank in pair.ranks], expected)


def test_the_accelerate_example_has_the_same_validation_loss_on_one_rank(pair, tmp_path):
    expected = accelerate_loop.train(tmp_path, 3, every=3)
    assert [rank["accelerate example"] for rank in pair.ranks] == pytest.approx([expected] * 2, abs=1e-4)
    assert accelerate_loop.train(tmp_path, 3) == expected


@pytest.mark.parametrize("way", ["sampler", "prepared"])
def test_a_dataset_is_divided_as_the_loader_is(pair, way):
    for number, rank in enumerate(pair.ranks):
        assert rank[way] == two_ranks.rows(tl.Loader(pair.data, rank=number, world_size=2))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("no sampler", "DistributedSampler"),
        ("whole batches", "doubled or lost"),
        ("own average", "average_tokens_across_devices"),
    ],
)
def test_what_would_double_or_misweigh_rows_is_refused_on_both_ranks(pair, mistake, message):
    for rank in pair.ranks:
        assert message in rank[mistake]
