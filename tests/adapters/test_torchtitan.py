"""torchtitan's own trainer, validator and checkpoints, on two ranks over gloo."""

import importlib.machinery
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import titan_runs
import torch
from titan_runs import GROWING, LONGER, MISTAKES, PARALLEL, SAVED, STEPS

import tokenloom as tl


@pytest.fixture(scope="module")
def pair(launch, tmp_path_factory):
    if not importlib.machinery.PathFinder.find_spec("torchtitan", [*sys.path, str(Path(sys.prefix) / "torchtitan")]):
        pytest.skip("torchtitan is not installed. `make test` installs it.")
    folder = tmp_path_factory.mktemp("titan")
    titan_runs.write_data(folder)
    result = launch(titan_runs.__file__, folder, torchrun=False)
    assert result.returncode == 0, result.stderr
    return SimpleNamespace(recipe=folder / "recipe.yaml", ranks=[torch.load(folder / f"rank-{n}.pt") for n in range(2)])


def steps_of(recipe, rank=0, world_size=1, **keys):
    """The rows of each step, numbered as torchtitan does."""
    loader = tl.Loader(recipe, rank=rank, world_size=world_size, **keys)
    rows = (list(zip(batch["input_ids"].tolist(), batch["targets"].tolist(), strict=True)) for batch in loader)
    return dict(enumerate(rows, 1))


def with_targets(rows):
    return [(inputs, labels) for inputs, labels in rows if max(labels) >= 0]


def test_an_optimizer_step_is_a_step_of_the_recipe(pair):
    for rank, found in enumerate(pair.ranks):
        assert found["data"]["rows"] == steps_of(pair.recipe, rank, 2)


def test_the_validation_loss_is_that_of_each_document_alone(pair):
    assert not tl.Loader(pair.recipe, split="validation")[-1].lengths.all()
    for found in pair.ranks:
        assert found["data"]["validation"][STEPS] == pytest.approx(found["alone"], rel=1e-5)


@pytest.mark.parametrize("kind", PARALLEL)
def test_two_data_parallel_ranks_resume_as_one_with_the_same_rows_and_losses(pair, kind):
    rest = {step: rows for step, rows in steps_of(pair.recipe).items() if step > SAVED}
    for found in pair.ranks:
        assert found[kind]["rows"] == rest
    last = pair.ranks[1]  # the last stage of a pipeline has the loss
    assert last[kind]["losses"] == pytest.approx({step: last["data"]["losses"][step] for step in rest}, rel=1e-4)
    assert last[kind]["validation"] == pytest.approx({STEPS: last["data"]["validation"][STEPS]}, rel=1e-4)


@pytest.mark.filterwarnings("ignore:batch_size 5 is no multiple")
def test_accumulation_follows_a_growing_batch_size(pair):
    for rank, found in enumerate(pair.ranks):
        seen = found["growing"]["rows"]
        assert [len(rows) for rows in seen.values()] == [2, 4, 4, 4]
        expected = steps_of(pair.recipe, rank, 2, **GROWING)
        assert [with_targets(rows) for rows in seen.values()] == [with_targets(rows) for rows in expected.values()]


def test_a_phase_lengthens_the_rows_and_the_held_out_ones_keep_their_loss(pair):
    for rank, found in enumerate(pair.ranks):
        seen = found["longer"]
        assert [len(rows[0][0]) for rows in seen["rows"].values()] == [192, 256]
        assert seen["rows"] == steps_of(pair.recipe, rank, 2, **LONGER)
        assert seen["validation"][2] == pytest.approx(seen["alone"], rel=1e-5)


def test_a_step_without_a_target_has_a_loss_of_0(pair):
    for found in pair.ranks:
        assert not with_targets(found["blanked"]["rows"][2])
        assert found["blanked"]["losses"][2] == 0
        assert found["blanked"]["is_finite"]


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_setting_that_disagrees_is_refused_by_name(pair, mistake):
    for found in pair.ranks:
        assert MISTAKES[mistake][2] in found[mistake]
