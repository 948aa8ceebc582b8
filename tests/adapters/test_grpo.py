import json

import pytest
import torch
import trl_grpo
from grpo_runs import assert_evaluated, expected_calls, make_trainer, recipe, run
from tiny_llama import tiny_llama

import tokenloom as tl


def test_gsm8k_prompts_get_their_own_answers_and_a_resume_ends_alike(samples, tmp_path):
    records = list(map(json.loads, (samples / "gsm8k_test.jsonl").read_text().splitlines()))
    data = recipe(tmp_path, records, repeats=2)
    whole = run(tmp_path / "whole", data)
    assert whole.trained == expected_calls(data)
    seen = {pair for call in whole.trained for pair in call}
    assert seen == {(record["question"], record["answer"]) for record in records[:11]}
    assert_evaluated(whole.evaluated, whole.metrics, records)
    assert not torch.equal(whole.weights["lm_head.weight"], tiny_llama(257).lm_head.weight)
    resumed = run(tmp_path / "again", data, tmp_path / "whole" / "checkpoint-2")
    assert resumed.trained == whole.trained[2:]
    torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("settings", "steps", "first"),
    [
        ({"num_iterations": 3}, 12, 0),
        ({"gradient_accumulation_steps": 2, "steps_per_generation": 3}, 6, 1),
        ({"gradient_accumulation_steps": 5, "steps_per_generation": 3}, 3, 3),
    ],
)
def test_a_resume_within_a_generation_goes_on_with_its_prompts(tmp_path, settings, steps, first):
    data = recipe(tmp_path)
    whole = run(tmp_path / "whole", data, **settings)
    assert whole.trained == expected_calls(data)
    assert_evaluated(whole.evaluated, whole.metrics)
    resumed = run(tmp_path / "again", data, tmp_path / "whole" / "checkpoint-2", **settings)
    assert resumed.trained == whole.trained[first:]
    assert resumed.steps == whole.steps == steps


def test_an_endless_run_with_a_skipped_step_starts_over_at_each_call(tmp_path):
    data = recipe(tmp_path, steps="forever", skip_steps=[1])
    trainer, calls = make_trainer(tmp_path, data, max_steps=3, num_iterations=2, save_strategy="no")
    trainer.train()
    trainer.train()
    assert calls == expected_calls(data | {"steps": 3}) * 2


def test_epoch_strategies_follow_the_recipe(tmp_path):
    trainer, _ = make_trainer(tmp_path, recipe(tmp_path, epochs=2), num_iterations=2, save_strategy="epoch")
    with pytest.warns(tl.TokenloomWarning, match="2 of 3 prompts, so 1 of its groups"):
        trainer.train()
    assert {path.name for path in tmp_path.glob("checkpoint-*")} == {"checkpoint-8", "checkpoint-16"}


@pytest.mark.parametrize(
    ("keys", "settings", "message"),
    [
        ({"batch_size": 4}, {}, "Set batch_size: 3"),
        ({"repeats": 3}, {}, "repeats: 3, and num_generations is 2"),
        ({}, {"shuffle_dataset": False}, "shuffle_dataset"),
        ({}, {"remove_unused_columns": True}, "remove_unused_columns"),
        ({}, {"num_train_epochs": 3}, "num_train_epochs is 3"),
        ({}, {"max_steps": 5}, "the recipe gives 4 steps"),
        ({"keep": {"completion": "answer"}}, {}, 'its own use for "completion"'),
        ({"keep": {"completions": "answer"}}, {}, 'its own use for "completions"'),
        ({"keep": {"prompts": "answer"}}, {}, 'its own use for "prompts"'),
        ({"kind": "chat"}, {}, "Set kind: prompts"),
    ],
)
def test_refusals(tmp_path, keys, settings, message):
    data = recipe(tmp_path, seq_len=128)
    (data["sources"]["s"] if keys.keys() & {"keep", "kind"} else data).update(keys)
    with pytest.raises(tl.TokenloomError, match=message):
        make_trainer(tmp_path, data, **settings)[0].train()


def test_the_example_learns(tmp_path):
    assert trl_grpo.train(tmp_path, 25)["eval_reward"] > 0.3  # chance gives about 0.04
