"""DPOTrainer and RewardTrainer on a loader, against the same trainers on TRL's own collators."""

import json
import math

import datasets
import pytest
import torch
import trl_dpo
import trl_reward
from example_runs import make, outcome, recipe, records
from tiny_llama import tiny_classifier, tiny_llama

import tokenloom as tl

pytestmark = pytest.mark.slow
TASKS = ["dpo", "reward"]
REFERENCE = ["ref_chosen_logps", "ref_rejected_logps"]
LOGGED = {"logging_strategy": "steps", "logging_steps": 1, "save_strategy": "no"}
STOP = 255  # <|bos|>, the one control token of the bytes tokenizer
# Ends with a token that is not trained, which a reward model must see all the same.
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|bos|>"
    "{% endgeneration %}{% else %}{{ m.content }}{% endif %}#{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def losses(trainer):
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def losses_of_trl(task, folder, steps):
    """Plain SGD on the loss of an unadapted trainer, with each step collated whole by its own collator."""
    dataset = datasets.Dataset.from_list([{"prompt": "a", "chosen": "b", "rejected": "c"}])
    trainer = make(task, folder, adapted=False, given={"train_dataset": dataset}, max_length=None)
    found = []
    for rows in steps:
        loss = trainer.compute_loss(trainer.model, trainer.data_collator(rows))
        loss.backward()
        trainer.optimizer.step()
        trainer.optimizer.zero_grad()
        found.append(loss.item())
    return found


def as_trl_has_it(task, prompt, chosen, rejected, margin):
    prompt, chosen, rejected = (list(text.encode()) for text in (prompt, chosen, rejected))
    chosen, rejected = [*chosen, STOP], [*rejected, STOP]
    if task == "dpo":
        return {"prompt_ids": prompt, "chosen_ids": chosen, "rejected_ids": rejected}
    return {"chosen_ids": [*prompt, *chosen, *b"#"], "rejected_ids": [*prompt, *rejected, *b"#"], "margin": margin}


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("data", ["made up", "dpo_en_demo.json"])
def test_each_loss_is_that_of_trls_own_collator(task, data, tmp_path, request):
    if data == "made up":
        rows = records(task)
    else:
        found = json.loads((request.getfixturevalue("samples") / data).read_bytes())
        rows = [
            {"prompt": one["conversations"][0]["value"], "margin": number / 300}
            | {side: one[side]["value"] for side in ("chosen", "rejected")}
            for number, one in enumerate(found)
            if len(one["conversations"]) == 1
        ]
        rows = sorted(rows, key=lambda row: len(str(row)))[:26]
    (tmp_path / "chat.jinja").write_text(TEMPLATE)
    keys = {"template": str(tmp_path / "chat.jinja"), "keep": ["margin", "prompt", "chosen", "rejected"]}
    data = recipe(task, tmp_path, rows, **keys) | {"seq_len": 2048}
    steps = []
    for batch in tl.Loader(data, tensors="numpy"):
        pairs = zip(*(batch.columns[name][::2] for name in ("prompt", "chosen", "rejected", "margin")), strict=True)
        steps.append([as_trl_has_it(task, f"<user>{p}#<assistant>", c, r, float(m)) for p, c, r, m in pairs])
    assert [len(rows) for rows in steps] == [8, 8, 1]
    found = losses(make(task, tmp_path, data, gradient_accumulation_steps=3, **LOGGED))
    assert found == pytest.approx(losses_of_trl(task, tmp_path, steps), abs=1e-5)
    assert task != "dpo" or found[0] == pytest.approx(math.log(2), abs=1e-6)


@pytest.mark.parametrize("task", TASKS)
def test_metrics_are_over_pairs_however_they_are_batched_and_a_resume_is_exact(task, tmp_path):
    whole = outcome(task, tmp_path, gradient_accumulation_steps=1, per_device_eval_batch_size=8)
    parts = outcome(task, tmp_path, gradient_accumulation_steps=3)
    assert len(whole["metrics"]) > 2
    torch.testing.assert_close(parts, whole, rtol=1e-4, atol=1e-5)
    resumed = outcome(task, tmp_path, tmp_path / "checkpoint-2", gradient_accumulation_steps=3)
    torch.testing.assert_close(resumed, parts, rtol=0, atol=0)


def with_reference(rows):
    model = tiny_llama(256)
    for row in rows:
        for side, name in zip(("chosen", "rejected"), REFERENCE, strict=True):
            ids = torch.tensor([STOP, *(row["prompt"] + row[side]).encode()])
            logps = model(ids[None]).logits[0, :-1].log_softmax(1).gather(1, ids[1:, None])
            row[name] = logps[len(row["prompt"]) :].sum().item()
    return rows


def test_reference_columns_train_as_a_reference_model_does(tmp_path):
    rows = with_reference(records("dpo"))
    data = recipe("dpo", tmp_path, rows, keep=REFERENCE)
    trainer = make("dpo", tmp_path, data, {"ref_model": None}, **LOGGED)
    assert trainer.ref_model is None and not trainer.args.precompute_ref_log_probs
    expected = make("dpo", tmp_path, **LOGGED)
    assert losses(trainer) == pytest.approx(losses(expected), abs=1e-5)
    found = trainer.evaluate({"again": tl.Loader(data, split="validation")})
    assert found["eval_again_loss"] == pytest.approx(expected.evaluate()["eval_loss"], abs=1e-5)
    with pytest.raises(tl.TokenloomError, match="the same reference"):
        trainer.evaluate(expected.eval_dataset)
    with pytest.raises(tl.TokenloomError, match="ref_model has no effect"):
        make("dpo", tmp_path, data)


def test_beside_reference_columns_a_dataset_may_have_its_own(tmp_path):
    data = recipe("dpo", tmp_path, with_reference(records("dpo")), keep=REFERENCE)
    row = {"prompt": "a", "chosen": "b", "rejected": "c", "ref_chosen_logps": -30.0, "ref_rejected_logps": -1.0}
    trainer = make("dpo", tmp_path, data, {"ref_model": None, "eval_dataset": datasets.Dataset.from_list([row])})
    found = trainer.evaluate()
    assert found["eval_rewards/chosen"] == pytest.approx(trainer.beta * (found["eval_logps/chosen"] + 30), abs=1e-5)


def test_lora_needs_no_reference_model(tmp_path):
    peft = pytest.importorskip("peft")
    given = {"ref_model": None, "peft_config": peft.LoraConfig(target_modules="all-linear"), "optimizers": (None, None)}
    trainer = make("dpo", tmp_path, recipe("dpo", tmp_path) | {"steps": 8}, given, learning_rate=0.02, **LOGGED)
    assert losses(trainer)[0] == pytest.approx(math.log(2), abs=1e-6)
    assert trainer.ref_model is None and trainer.evaluate()["eval_loss"] < 0.68


def test_a_missing_margin_is_named_by_its_line(tmp_path):
    rows = records("reward")
    rows[4]["margin"] = None
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = recipe("reward", tmp_path)
    data["sources"]["data"] = {"files": str(tmp_path / "pairs.jsonl"), "keep": ["margin"], "template": "none"}
    trainer = make("reward", tmp_path, given={"train_dataset": tl.Loader(data)})
    with pytest.raises(tl.TokenloomError, match=r"pairs.jsonl:5: margin should be a finite number"):
        trainer.train()


@pytest.mark.parametrize(
    ("task", "keys", "message"),
    [
        ("dpo", {"max_length": 16}, "max_length is 16"),
        ("dpo", {"truncation_mode": "keep_end"}, "truncation_mode"),
        ("dpo", {"padding_free": True}, "padding_free"),
        ("dpo", {"precompute_ref_log_probs": True}, "cannot add columns"),
        ("dpo", {"num_train_epochs": 2}, "the recipe decides"),
        ("reward", {"eos_token": "\0"}, "eos_token"),
        ("reward", {"given": {"data_collator": print}}, "data_collator"),
        ("reward", {"per_device_train_batch_size": 3}, "per_device_train_batch_size"),
    ],
)
def test_a_setting_that_the_loader_would_make_void_is_refused(task, keys, message, tmp_path):
    with pytest.raises(tl.TokenloomError, match=message):
        make(task, tmp_path, **keys).train()


def test_a_loader_of_another_kind_is_refused(tmp_path):
    with pytest.raises(tl.TokenloomError, match="RewardTrainer takes a loader of kind: pairs"):
        make("reward", tmp_path, recipe("classifier", tmp_path))
    with pytest.raises(tl.TokenloomError, match="Pairs go to TRL's DPOTrainer"):
        make("classifier", tmp_path, recipe("dpo", tmp_path), model=tiny_classifier(256, 1)).train()


@pytest.mark.parametrize(("example", "metric"), [(trl_dpo, "eval_rewards/accuracies"), (trl_reward, "eval_accuracy")])
def test_the_example_learns(example, metric, tmp_path):
    assert example.train(tmp_path, 10)[metric] > 0.9


@pytest.mark.parametrize("task", TASKS)
def test_evaluations_within_training_change_nothing(task, tmp_path):
    trainer = make(task, tmp_path, eval_strategy="steps", eval_steps=1, **LOGGED)
    assert losses(trainer) == losses(make(task, tmp_path, **LOGGED))
    logs = trainer.state.log_history
    assert [entry["eval_loss"] for entry in logs if "eval_loss" in entry][2] == trainer.evaluate()["eval_loss"]
    tokens = sum(len(row["prompt"] + row[side]) + 1 for row in records(task)[:17] for side in ("chosen", "rejected"))
    assert max(entry.get("num_tokens", 0) for entry in logs) == tokens


def test_the_rate_of_an_evaluation_counts_no_empty_rows(tmp_path):
    trainer = make("dpo", tmp_path)
    assert trainer.evaluation_loop(trainer.get_eval_dataloader(), "Evaluation", True).num_samples == 9


def test_a_reward_model_predicts_each_side_of_each_pair(tmp_path):
    trainer = make("reward", tmp_path, recipe("reward", tmp_path) | {"shuffle": False})
    texts = [row["prompt"] + row[side] for row in records("reward")[17:] for side in ("chosen", "rejected")]
    expected = [trainer.model(torch.tensor([[STOP, *text.encode()]])).logits.item() for text in texts]
    found = trainer.predict(trainer.eval_dataset).predictions
    assert sorted(found[:, 0]) == pytest.approx(sorted(expected), abs=1e-6)


def test_a_transform_and_a_cut_reach_the_trainer(tmp_path):
    def untrain_first(batch):
        targets = batch["chosen_shift_labels"]
        targets[targets == ord("y")] = -100
        return batch

    data = recipe("dpo", tmp_path, overflow="truncate") | {"seq_len": 16, "shuffle": False}
    given = {"train_dataset": tl.Loader(data, format="padded", transform=untrain_first)}
    batch = next(iter(make("dpo", tmp_path, data, given, gradient_accumulation_steps=1).get_train_dataloader()))
    for row, ids, mask in zip(records("dpo"), batch["input_ids"][:8], batch["completion_mask"], strict=False):
        assert bytes(ids[mask == 1].tolist()).decode() == row["chosen"][1 : 16 - len(row["prompt"])]
