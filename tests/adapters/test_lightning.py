import lightning
import lightning_fit
import lightning_runs
import pytest
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning_runs import SETTINGS, Model, with_lightning
from plain_runs import assert_identical, assert_like, plain, recipe

import tokenloom as tl
from tokenloom.adapters import DataModule

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


@pytest.fixture
def data(tmp_path):
    return recipe(tmp_path)


def expected(data):
    return plain(lightning_fit.Model().gpt, data)


@pytest.mark.filterwarnings("error::tokenloom.TokenloomWarning")
def test_a_transform_reaches_every_split_and_steps_only_training(tmp_path):
    def drop_some(batch):
        return batch | {"targets": batch["targets"].masked_fill(batch["targets"] % 3 == 0, -100)}

    run = with_lightning(tmp_path, recipe(tmp_path, steps=9), arguments={"transform": drop_some, "steps": 1})
    assert run.validation is not None
    assert_like([run], plain(lightning_fit.Model().gpt, recipe(tmp_path, steps=1), transform=drop_some))


def test_two_ranks_that_lightning_starts_train_and_resume_as_one_does(launch, tmp_path, data):
    result = launch(lightning_runs.__file__, tmp_path, torchrun=False)
    assert result.returncode == 0, result.stderr
    ranks = [torch.load(tmp_path / f"rank-{rank}.pt", weights_only=False) for rank in range(2)]
    assert_like([rank["whole"] for rank in ranks], expected(data))
    for rank in ranks:
        assert rank["whole"].validation is not None
        assert_identical(rank["resumed"], rank["whole"], first=2)
        assert "rows would be doubled or lost" in rank["early"]
    alone = with_lightning(tmp_path / "alone", data, tmp_path / "whole" / "batch-4.ckpt", accumulate_grad_batches=3)
    assert_like([alone], expected(data), first=2)


@pytest.mark.parametrize("schedule", [False, True])
def test_a_resume_from_any_checkpoint_is_exact_even_within_a_step(tmp_path, data, schedule):
    settings = {"schedule": schedule, "val_check_interval": 3, "limit_val_batches": 1}
    whole = with_lightning(tmp_path / "whole", data, **settings)
    steps = len(whole.steps)
    names = {f"batch-{count}": count // 2 for count in (1, 2, 3, 6, 2 * steps - 1, 2 * steps)}
    for name, first in (names | {"validation-1": 1, "validation-3": 3, "end": steps}).items():
        resumed = with_lightning(tmp_path / "again", data, tmp_path / "whole" / f"{name}.ckpt", **settings)
        assert_identical(resumed, whole, first)


def test_a_run_that_is_resumed_twice_keeps_its_place(tmp_path, data):
    with_lightning(tmp_path / "first", data)
    with_lightning(tmp_path / "second", data, tmp_path / "first" / "batch-3.ckpt", accumulate_grad_batches=4)
    assert_like([with_lightning(tmp_path, data, tmp_path / "second" / "batch-14.ckpt")], expected(data), first=3)


@pytest.mark.parametrize("name", ["end", "last batch"])
def test_a_finished_run_goes_on_when_the_recipe_grows(tmp_path, data, name):
    done = len(with_lightning(tmp_path, data | {"epochs": 1}).steps)
    checkpoint = tmp_path / ("end.ckpt" if name == "end" else f"batch-{2 * done}.ckpt")
    assert_like([with_lightning(tmp_path, data, checkpoint)], expected(data), first=done)


@pytest.mark.parametrize("max_epochs", [None, 1])
def test_an_endless_run_stops_at_max_steps_and_can_go_on(tmp_path, max_epochs):
    data, settings = recipe(tmp_path, steps="forever"), {"max_epochs": max_epochs, "limit_val_batches": 0}
    with_lightning(tmp_path, data, max_steps=2, **settings)
    run = with_lightning(tmp_path, data, tmp_path / "end.ckpt", max_steps=5, **settings)
    assert_like([run], expected(recipe(tmp_path, steps=6)), first=2)


def test_a_recipe_without_validation_trains_and_says_why_it_cannot_be_validated(tmp_path, data):
    del data["sources"]["words"]["records"]["validation"]
    assert with_lightning(tmp_path, data).validation is None
    with pytest.raises(tl.TokenloomError, match="holdout"):
        lightning.Trainer(**SETTINGS).validate(Model(False), DataModule(data))


def test_a_changed_past_is_refused(tmp_path, data):
    with_lightning(tmp_path, data, max_steps=2)
    with pytest.raises(tl.TokenloomError, match="seed was 0 and is 1"):
        with_lightning(tmp_path, data | {"seed": 1}, tmp_path / "end.ckpt")


def test_a_checkpoint_without_a_place_in_the_data_is_refused(tmp_path, data):
    with_lightning(tmp_path, data, max_steps=1)
    checkpoint = torch.load(tmp_path / "end.ckpt")
    del checkpoint["DataModule"]
    torch.save(checkpoint, tmp_path / "end.ckpt")
    with pytest.raises(tl.TokenloomError, match="no place in the data"):
        with_lightning(tmp_path, data, tmp_path / "end.ckpt")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_epochs": 2}, "max_epochs=1"),
        ({"max_epochs": None}, "max_epochs=1"),
        ({"max_epochs": None, "max_steps": 4, "limit_train_batches": 2}, "max_epochs=1"),
        ({"max_epochs": None, "max_steps": 99}, "serve them again"),
        ({"accumulate_grad_batches": 9}, "only 8 rows"),
        ({"accumulate_grad_batches": 1, "callbacks": [GradientAccumulationScheduler({0: 2})]}, "phases"),
    ],
)
def test_settings_that_would_go_wrong_silently_are_refused(tmp_path, data, settings, message):
    with pytest.raises(tl.TokenloomError, match=message):
        with_lightning(tmp_path, data, **settings)


def test_the_rank_is_lightnings_to_give(data):
    with pytest.raises(tl.TokenloomError, match="takes its rank from Lightning"):
        DataModule(data, rank=0)


def test_the_example_goes_on_from_its_checkpoint(tmp_path):
    for steps in (2, 4):
        lightning_fit.train(tmp_path, steps, every=2)
        assert torch.load(tmp_path / "last.ckpt")["DataModule"]["loader"]["step"] == steps
