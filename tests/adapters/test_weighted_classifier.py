"""The Trainer of a sequence classifier on records with weights."""

import pytest
import torch
import transformers
from example_runs import TRAINERS, make, recipe, records
from plain_runs import Run
from tiny_llama import tiny_classifier

import tokenloom as tl

pytestmark = pytest.mark.slow
TASK = "classifier"
# They are small, so that a step's sum is below 1.
ROWS = [row | {"sample_weight": (1 + n % 5) / 100} for n, row in enumerate(records(TASK))]


def mean_loss(model, rows, smoothing):
    rows = [row for row in rows if row["label"]]
    total = 0
    for row in rows:
        scores = model(torch.tensor([[255, *row["text"].encode()]])).logits[0].log_softmax(0)
        loss = -(1 - smoothing) * scores["xyz".index(row["label"])] - smoothing * scores.mean()
        total += row["sample_weight"] * loss
    return total / sum(row["sample_weight"] for row in rows)


class OwnLoss(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(inputs["input_ids"], inputs["attention_mask"])
        losses = torch.nn.functional.cross_entropy(outputs.logits, inputs["labels"], reduction="none")
        loss = (losses * inputs["loss_weights"]).sum() / inputs["loss_weights"].sum()
        return (loss, outputs) if return_outputs else loss


@pytest.mark.parametrize(("parts", "smoothing", "is_own"), [(1, 0.2, False), (3, 0, False), (2, 0, True)])
def test_training_is_that_of_a_loop_over_single_rows(parts, smoothing, is_own, tmp_path, monkeypatch):
    data = recipe(TASK, tmp_path, ROWS)
    model = tiny_classifier(256, 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)
    for batch in tl.Loader(data):
        mean_loss(model, [ROWS[segment.line - 1] for segment in batch.segments], smoothing).backward()
        optimizer.step()
        optimizer.zero_grad()

    settings = {"gradient_accumulation_steps": parts, "label_smoothing_factor": smoothing}
    if is_own:
        monkeypatch.setitem(TRAINERS, TASK, (OwnLoss, transformers.TrainingArguments))
        with pytest.raises(tl.TokenloomError, match="applies_loss_weights = True"):
            make(TASK, tmp_path, data, **settings).train()
        monkeypatch.setattr(OwnLoss, "applies_loss_weights", True, raising=False)
    trainer = make(TASK, tmp_path, data, **settings)
    trainer.train()
    torch.testing.assert_close(Run().end(trainer.model).weights, Run().end(model).weights, rtol=1e-4, atol=1e-6)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(mean_loss(model, ROWS[17:], smoothing).item(), abs=1e-5)
