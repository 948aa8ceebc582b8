import json

import datasets
import pytest
import torch
import transformers
import transformers_trainer
import trl_sft
from plain_runs import assert_identical, assert_like, plain, recipe
from tiny_llama import tiny_llama
from trainer_runs import SETTINGS, make_trainer, with_trainer

import tokenloom as tl
from tokenloom.adapters import check_isolation, with_loader

both = pytest.mark.parametrize("kind", ["Trainer", "SFTTrainer"])


@pytest.fixture
def data(tmp_path):
    return recipe(tmp_path)


@both
def test_flat_batches_train_as_padded_ones_do(kind, tmp_path, data):
    run, expected = with_trainer(kind, tmp_path, data, loader={"format": "flat"}), plain(tiny_llama(256), data)
    torch.testing.assert_close(run.weights, expected.weights, rtol=1e-3, atol=2e-5)
    assert run.validation == pytest.approx(expected.validation, abs=1e-4)


def test_phases_may_change_the_batch_size(tmp_path):
    data = recipe(tmp_path, steps=5, phases=[{"from_step": 3, "batch_size": 5}])
    assert_like([with_trainer("Trainer", tmp_path, data)], plain(tiny_llama(256), data))


def test_an_endless_run_stops_at_max_steps_and_can_go_on(tmp_path):
    data = recipe(tmp_path, steps="forever")
    with_trainer("Trainer", tmp_path, data, max_steps=2, num_train_epochs=3)
    run = with_trainer("Trainer", tmp_path, data, tmp_path / "checkpoint-2", max_steps=5)
    assert_like([run], plain(tiny_llama(256), recipe(tmp_path, steps=6)), first=2)


def test_a_resume_with_dropout_is_exact_and_makes_no_earlier_batch(tmp_path, data, monkeypatch):
    def run(resume=None):
        model = tiny_llama(256)
        for layer in model.model.layers:
            layer.self_attn.attention_dropout = 0.3
        trainer, run = make_trainer(
            "Trainer", tmp_path, data, model=model, restore_callback_states_from_checkpoint=True
        )
        builder, made = trainer.train_dataset.cursor.builder, []
        monkeypatch.setattr(builder, "build", lambda step, build=builder.build: made.append(step) or build(step))
        trainer.train(resume)
        return run.end(model), made

    (whole, _), (resumed, made) = run(), run(str(tmp_path / "checkpoint-4"))
    assert_identical(resumed, whole, first=4)
    assert min(made) == 5


def test_a_finished_run_trains_nothing_until_the_recipe_grows(tmp_path):
    short, longer = recipe(tmp_path, epochs=1), recipe(tmp_path, epochs=2, skip_steps=[1, 6])
    done = len(with_trainer("Trainer", tmp_path, short).steps)
    assert not with_trainer("Trainer", tmp_path, short, tmp_path / f"checkpoint-{done}").steps
    trainer, run = make_trainer("Trainer", tmp_path, longer)
    trainer.train(resume_from_checkpoint=True)
    assert_like([run.end(trainer.model)], plain(tiny_llama(256), longer), first=done)


def test_a_second_call_trains_on_the_same_batches(tmp_path, data):
    trainer, run = make_trainer("Trainer", tmp_path, data, max_steps=2)
    trainer.train()
    trainer.train()
    assert len(run.steps) == 4 and run.steps[:2] == run.steps[2:]


def test_epoch_strategies_follow_the_recipes_epochs(tmp_path, data):
    trainer, _ = make_trainer("Trainer", tmp_path, data, save_strategy="epoch", eval_strategy="epoch")
    trainer.train()
    epochs = [batch.epoch for batch in tl.Loader(data)]
    ends = [epochs.count(0), len(epochs)]
    assert [entry["step"] for entry in trainer.state.log_history if "eval_loss" in entry] == ends
    assert sorted(int(path.name.split("-")[1]) for path in tmp_path.glob("checkpoint-*")) == ends


def test_a_changed_past_is_refused_unless_a_step_is_chosen(tmp_path, data):
    with_trainer("Trainer", tmp_path, data, max_steps=2)
    checkpoint, other = tmp_path / "checkpoint-2", data | {"seed": 1}
    with pytest.raises(tl.TokenloomError, match="seed was 0 and is 1"):
        with_trainer("Trainer", tmp_path, other, checkpoint)
    with pytest.raises(tl.TokenloomError, match="first batches again"):
        with_trainer("Trainer", tmp_path, data, checkpoint, ignore_data_skip=True)
    trainer, run = make_trainer("Trainer", tmp_path, other, ignore_data_skip=True)
    trainer.train_dataset.seek(5)
    trainer.train(str(checkpoint))
    assert run.steps == [batch["input_ids"].tolist() for batch in tl.Loader(other) if batch.step >= 5]


def test_a_checkpoint_without_a_place_in_the_data_is_refused(tmp_path, data):
    (tmp_path / "trainer_state.json").write_text(json.dumps({"global_step": 3}))
    with pytest.raises(tl.TokenloomError, match="made without a loader"):
        with_trainer("Trainer", tmp_path, data, tmp_path)


@both
def test_several_loaders_are_evaluated_under_their_names(kind, tmp_path, data):
    splits = {str(size): tl.Loader(data, split="validation", format="hf", batch_size=size) for size in (2, 7)}
    settings = {"dataset_kwargs": {"skip_prepare_dataset": True}} if kind == "SFTTrainer" else {}
    trainer, _ = make_trainer(kind, tmp_path, data, given={"eval_dataset": splits}, **settings)
    found = trainer.evaluate()
    assert found["eval_2_loss"] == pytest.approx(found["eval_7_loss"], abs=1e-5)
    assert trainer.evaluate(splits["2"])["eval_loss"] == found["eval_2_loss"]


def test_predictions_cover_each_row_once(tmp_path, data):
    trainer, _ = make_trainer("Trainer", tmp_path, data)
    found = trainer.predict(trainer.eval_dataset)
    assert found.label_ids.tolist() == [row for batch in trainer.eval_dataset for row in batch["labels"].tolist()]
    assert found.predictions.shape == (*found.label_ids.shape, 256)


def test_other_datasets_are_left_to_the_trainer(tmp_path, data):
    rows = datasets.Dataset.from_dict({"input_ids": [[1, 2, 3]] * 4, "labels": [[1, 2, 3]] * 4})
    assert with_trainer("Trainer", tmp_path, data, given={"eval_dataset": rows}).validation > 0
    assert with_trainer("Trainer", tmp_path, data, given={"train_dataset": rows}).steps == [[[1, 2, 3]] * 4]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"num_train_epochs": 3}, "num_train_epochs=1"),
        ({"max_steps": 99}, "serve them again"),
        ({"gradient_accumulation_steps": 9}, "only 8 rows"),
        ({"per_device_train_batch_size": 2}, "batch_size: 4"),
        ({"auto_find_batch_size": True}, "auto_find_batch_size"),
        ({"label_smoothing_factor": 0.1}, "last target"),
        ({"batch_eval_metrics": True, "max_steps": 1}, "batch_eval_metrics"),
        ({"given": {"compute_loss_func": print}}, "last target"),
        ({"given": {"data_collator": list}}, "no effect"),
        ({"loader": {"split": "validation"}}, 'split="train"'),
        ({"loader": {"rank": 0, "world_size": 2}}, "doubled or lost"),
        ({"kind": "SFTTrainer", "packing": True}, "layout: pack"),
        ({"kind": "SFTTrainer", "assistant_only_loss": True}, "loss: assistant"),
    ],
)
def test_settings_that_would_go_wrong_silently_are_refused(tmp_path, data, keys, message):
    with pytest.raises(tl.TokenloomError, match=message):
        with_trainer(**{"kind": "Trainer", "folder": tmp_path, "data": data} | keys)


def test_a_loader_of_any_format_and_tensors_is_taken(tmp_path, data):
    run = with_trainer("Trainer", tmp_path, data, loader={"format": None, "tensors": "numpy"})
    assert_like([run], plain(tiny_llama(256), data))


def test_a_loss_of_ones_own_is_scaled_as_the_models_is(tmp_path, data):
    class Own(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            outputs = model(**{name: value for name, value in inputs.items() if "labels" not in name})
            targets = inputs["shift_labels"].flatten()
            loss = torch.nn.functional.cross_entropy(outputs.logits.flatten(0, 1), targets, reduction="sum")
            loss = loss / num_items_in_batch * self.args.world_size
            return (loss, outputs) if return_outputs else loss

    args = transformers.TrainingArguments(str(tmp_path), **SETTINGS)
    validation = tl.Loader(data, split="validation", format="hf")
    own, usual = (with_loader(base)(tiny_llama(256), args) for base in (Own, transformers.Trainer))
    assert own.evaluate(validation)["eval_loss"] == pytest.approx(usual.evaluate(validation)["eval_loss"])


def test_an_unwrapped_trainer_is_refused(tmp_path, data):
    args = transformers.TrainingArguments(str(tmp_path), **SETTINGS)
    with pytest.raises(tl.TokenloomError, match=r"with_loader\(Trainer\)"):
        transformers.Trainer(tiny_llama(256), args, train_dataset=tl.Loader(data, format="hf")).train()


def test_only_a_trainer_class_is_wrapped_and_only_once():
    assert with_loader(with_loader(transformers.Trainer)) is with_loader(transformers.Trainer)
    with pytest.raises(tl.TokenloomError, match="subclass"):
        with_loader(dict)


def test_a_transformers_that_would_replay_batches_is_refused(monkeypatch):
    monkeypatch.delattr(transformers.Trainer, "get_resumed_dataloader")
    with pytest.raises(tl.TokenloomError, match="too old"):
        with_loader(transformers.Trainer)


def test_the_examples_learn_alike(tmp_path):
    losses = [example.train(tmp_path / example.__name__, 4)["eval_loss"] for example in (transformers_trainer, trl_sft)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-3) and losses[0] < 5.4


def test_chats_in_a_real_template_train_as_in_a_plain_loop(hub, tmp_path):
    name = hub("HuggingFaceTB/SmolLM2-135M-Instruct")
    turns = [[("user", f"What follows {n}?"), ("assistant", f"{n + 1}.")] for n in range(12)]
    chats = [{"messages": [{"role": role, "content": text} for role, text in turn]} for turn in turns]
    source = {"records": {"train": chats[:8], "validation": chats[8:]}}
    data = {"tokenizer": name, "seq_len": 96, "batch_size": 2, "sources": {"chat": source}}
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = tiny_llama(len(tokenizer))
    check_isolation(model, tl.Loader(data, format="hf"))
    run = with_trainer("SFTTrainer", tmp_path, data, model=model, given={"processing_class": tokenizer})
    assert_like([run], plain(tiny_llama(len(tokenizer)), data))
