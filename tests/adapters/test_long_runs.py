"""Trainers on runs that ramp, change their length, set shares on the way and lose a source."""

import pytest
import transformers
from lightning_runs import with_lightning
from plain_runs import assert_identical, recipe
from trainer_runs import make_trainer, with_trainer

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::lightning")]
PHASES = [
    {"from_step": 0, "batch_size": 6, "ramp": 3},
    {"from_step": 3, "shares": {"old": 0}},
    {"from_step": 6, "seq_len": 64, "batch_size": 2},
]


def long_run(folder, has_old=True):
    data = recipe(folder, steps=8, batch_size=2, phases=PHASES)
    old = {"old": {"records": [{"text": "z" * count} for count in range(5, 40)], "layout": "pack", "share": 0.3}}
    return data | {"sources": data["sources"] | (old if has_old else {})}


def test_a_trainer_resumes_without_a_source_through_ramps_and_lengths(tmp_path):
    whole = with_trainer("Trainer", tmp_path, long_run(tmp_path))
    resumed = with_trainer("Trainer", tmp_path / "on", long_run(tmp_path, False), tmp_path / "checkpoint-4")
    assert_identical(resumed, whole, first=4)
    assert [len(rows) for rows in whole.steps] == [3, 5, 6, 6, 6, 2, 2]


def test_lightning_resumes_without_a_source_through_ramps_and_lengths(tmp_path):
    whole = with_lightning(tmp_path, long_run(tmp_path))
    resumed = with_lightning(tmp_path / "on", long_run(tmp_path, False), tmp_path / "batch-8.ckpt")
    assert_identical(resumed, whole, first=4)


def test_shares_that_are_set_after_an_evaluation_are_in_the_checkpoint_of_that_step(tmp_path):
    data = long_run(tmp_path)
    trainer, run = make_trainer("Trainer", tmp_path, data, eval_strategy="steps", eval_steps=4)

    class Mixer(transformers.TrainerCallback):
        def on_evaluate(self, args, state, control, **others):
            if state.global_step == 4:
                trainer.train_dataset.set_shares({"old": 0.9}, from_step=6)

    trainer.add_callback(Mixer())
    trainer.train()
    resumed = with_trainer("Trainer", tmp_path / "on", data, tmp_path / "checkpoint-4")
    assert resumed.steps == run.steps[4:]
    assert ord("z") in resumed.steps[-1][0]
