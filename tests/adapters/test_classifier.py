"""The Trainer of a sequence classifier on a loader of choices."""

import json

import pytest
import torch
import transformers
import transformers_classifier
from example_runs import make, outcome, recipe, records
from plain_runs import Run
from tiny_llama import SIZES, tiny_classifier, tiny_llama

import tokenloom as tl
from tokenloom.cli import main

pytestmark = pytest.mark.slow
TASK = "classifier"
BOS = 255


def alone(model, text):
    return model(torch.tensor([[BOS, *text.encode()]])).logits[0]


def tiny(name, **keys):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **SIZES | {"vocab_size": 256, "num_labels": 3} | keys)
    return transformers.AutoModelForSequenceClassification.from_config(config)


def test_training_is_that_of_a_loop_over_single_rows_and_resumes_exactly(tmp_path):
    model = tiny_classifier(256, 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)

    def loss(rows):
        rows = [row for row in rows if row["label"]]
        return sum(-alone(model, row["text"]).log_softmax(0)["xyz".index(row["label"])] for row in rows) / len(rows)

    for batch in tl.Loader(recipe(TASK, tmp_path, keep=["text", "label"])):
        loss(
            [{"text": t, "label": c} for t, c in zip(batch.columns["text"], batch.columns["label"], strict=True)]
        ).backward()
        optimizer.step()
        optimizer.zero_grad()
    found = outcome(TASK, tmp_path, gradient_accumulation_steps=3)
    torch.testing.assert_close(found["weights"], Run().end(model).weights, rtol=1e-4, atol=1e-6)
    assert found["metrics"]["loss"] == pytest.approx(loss(records(TASK)[17:]).item(), abs=1e-5)
    resumed = outcome(TASK, tmp_path, tmp_path / "checkpoint-2", gradient_accumulation_steps=3)
    torch.testing.assert_close(resumed, found, rtol=0, atol=0)


@pytest.mark.parametrize(("name", "pad_id"), [("llama", 7), ("bert", 0), ("roberta", 1)])
def test_each_row_is_predicted_once_in_order_and_as_it_is_alone(name, pad_id, tmp_path):
    model = tiny(name, pad_token_id=pad_id, use_cache=False)
    trainer = make(TASK, tmp_path, recipe(TASK, tmp_path) | {"shuffle": False}, model=model)
    logits, labels, _ = trainer.predict(trainer.eval_dataset)
    rows = records(TASK)[17:]
    assert [model.config.id2label.get(label) for label in labels] == [row["label"] for row in rows]
    expected = torch.stack([alone(model, row["text"]) for row in rows])
    torch.testing.assert_close(torch.from_numpy(logits), expected, rtol=0, atol=1e-6)


def test_listed_choices_give_the_classes_their_order_also_in_a_copied_store(tmp_path):
    data = recipe(TASK, tmp_path, choices=["z", "x", "y"], answer_as="text") | {"shuffle": False}
    (tmp_path / "recipe.yaml").write_text(json.dumps(data, default=str))
    assert main(["prepare", str(tmp_path / "recipe.yaml"), "--out", str(tmp_path / "store")]) == 0
    trainer = make(TASK, tmp_path, data | {"sources": {"data": {"store": str(tmp_path / "store")}}})
    labels = trainer.predict(trainer.eval_dataset).label_ids
    assert labels[:3].tolist() == [0, 1, 2] and trainer.model.config.label2id == {"z": 0, "x": 1, "y": 2}


@pytest.mark.parametrize(
    ("model", "source", "message"),
    [
        (lambda: tiny_llama(256), {}, "AutoModelForSequenceClassification"),
        (lambda: tiny_classifier(256, 2), {}, "num_labels=3"),
        (lambda: tiny("llama"), {}, "Set model.config.pad_token_id"),
        (lambda: tiny("bert", id2label=dict(enumerate("zyx"))), {}, "numbers the classes otherwise"),
        (None, {"choice_dropout": 0.5}, "choice_dropout"),
        (None, {"question": "Which?"}, "also have a state"),
        (None, {"rows": [row | {"choices": [*"xyz", row["text"]]} for row in records(TASK)]}, "differ in their"),
        (None, {"rows": [row | {"score": 1} for row in records(TASK)]}, "also have score"),
    ],
)
def test_what_a_classifier_would_get_wrong_or_ignore_is_refused(model, source, message, tmp_path):
    with pytest.raises(tl.TokenloomError, match=message):
        make(TASK, tmp_path, recipe(TASK, tmp_path, **source), model=model and model()).train()


def test_the_remedy_for_a_score_works(tmp_path):
    rows = [row | {"score": 1} for row in records(TASK)]
    assert make(TASK, tmp_path, recipe(TASK, tmp_path, rows, fields={"score": None})).evaluate()["eval_loss"] > 0


def test_it_learns_banking77(samples, hub, tmp_path):
    files = {"train": str(samples / "banking77_train.csv"), "validation": str(samples / "banking77_test.csv")}
    data = {
        "tokenizer": hub("sentence-transformers/all-MiniLM-L6-v2"),
        "batch_size": 64,
        "cache_dir": tmp_path,
    }
    data["sources"] = {"intents": {"files": files, "kind": "choices", "max_length": {"question": 24}}}
    model = tiny(
        "bert",
        vocab_size=30522,
        num_labels=77,
        num_hidden_layers=1,
        initializer_range=0.1,
        attention_probs_dropout_prob=0.0,
    )
    given = {
        "optimizers": (None, None),
        "compute_metrics": lambda found: {"accuracy": (found.predictions.argmax(1) == found.label_ids).mean()},
    }
    settings = {"gradient_accumulation_steps": 1, "per_device_eval_batch_size": 64, "save_strategy": "no"}
    with pytest.warns(tl.TokenloomWarning, match="longer than 24"):
        trainer = make(TASK, tmp_path, data, given, model, learning_rate=5e-3, **settings)
    trainer.train()
    assert trainer.evaluate()["eval_accuracy"] > 0.2  # chance is 1.3%


def test_the_example_learns(tmp_path):
    assert transformers_classifier.train(tmp_path, 20)["eval_accuracy"] > 0.9


def test_label_smoothing_is_a_mean_over_the_labelled_rows(tmp_path):
    trainer = make(TASK, tmp_path, recipe(TASK, tmp_path), label_smoothing_factor=0.5)
    logits, labels, metrics = trainer.predict(trainer.eval_dataset)
    expected = torch.nn.functional.cross_entropy(torch.tensor(logits), torch.tensor(labels), label_smoothing=0.5)
    assert metrics["test_loss"] == pytest.approx(expected.item(), abs=1e-6)


def test_numbered_classes_get_the_names_of_labels(tmp_path):
    rows = [{"text": f"text {n}", "label": n % 3} for n in range(26)]
    trainer = make(TASK, tmp_path, recipe(TASK, tmp_path, rows, labels=["bad", "fair", "good"]), max_steps=1)
    trainer.train()
    assert trainer.model.config.id2label == {0: "bad", 1: "fair", 2: "good"}
