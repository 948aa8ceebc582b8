"""Gradients under weights equal those of the slow, obvious loop. test_two_ranks.py has the trainers on two ranks."""

import pytest
import torch
import transformers
import weighted_loop
from tiny_gpt import summed_loss
from tiny_llama import tiny_llama
from trainer_runs import SETTINGS, make_trainer, with_trainer
from weighted_runs import assert_same, obvious, recipe, weighted_mean

import tokenloom as tl
from tokenloom.adapters import with_loader


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return recipe(tmp_path_factory.mktemp("weights"))


@pytest.fixture(scope="module")
def expected(data):
    return obvious(tiny_llama(256), data)


@pytest.mark.parametrize(
    ("form", "ranks", "parts"), [("hf", 1, 1), ("hf", 3, 2), ("flat", 2, 4), ("padded", 4, 2), ("flat", 8, 1)]
)
def test_a_loop_has_the_obvious_gradient_on_any_ranks_and_micro_batches(data, form, ranks, parts):
    model = tiny_llama(256)
    for step in (0, -1):
        documents = [segment.document for segment in tl.Loader(data)[step].segments]
        wanted = torch.autograd.grad(weighted_mean(model, "train", documents), list(model.parameters()))
        model.zero_grad()
        for rank in range(ranks):
            for micro in tl.Loader(data, format=form, rank=rank, world_size=ranks)[step].split(parts):
                summed = summed_loss(model(**micro.inputs).logits, micro["shift_labels"], micro["loss_weights"])
                (summed / micro["num_items_in_batch"] / ranks).backward()  # DDP takes the mean
        torch.testing.assert_close([one.grad for one in model.parameters()], list(wanted), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("kind", "form", "parts"),
    [("Trainer", "shifted", 1), ("Trainer", "padded", 3), ("SFTTrainer", "flat", 4), ("SFTTrainer", "hf", 1)],
)
def test_trainers_end_as_the_obvious_loop_does(data, expected, tmp_path, kind, form, parts):
    run = with_trainer(kind, tmp_path, data, loader={"format": form}, gradient_accumulation_steps=parts)
    assert_same(run, expected)


def test_a_loss_of_ones_own_must_say_that_it_applies_the_weights(data, expected, tmp_path):
    class Own(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            logits = model(inputs["input_ids"], position_ids=inputs["position_ids"], use_cache=False).logits
            return summed_loss(logits, inputs["shift_labels"], inputs["loss_weights"]) / num_items_in_batch

    model = tiny_llama(256)
    optimizers = type(expected)().watch(model), None
    args = transformers.TrainingArguments(str(tmp_path), **SETTINGS)
    trainer = with_loader(Own)(model, args, train_dataset=tl.Loader(data), optimizers=optimizers)
    with pytest.raises(tl.TokenloomError, match="Own's own compute_loss may ignore them"):
        trainer.train()
    trainer.applies_loss_weights = True
    trainer.train()
    torch.testing.assert_close(dict(model.named_parameters()), expected.weights, rtol=1e-3, atol=2e-5)


def test_a_loss_that_cannot_apply_the_weights_is_refused(data, tmp_path):
    with pytest.raises(tl.TokenloomError, match='loss_type="dft" cannot apply them'):
        make_trainer("SFTTrainer", tmp_path, data, loss_type="dft")[0].train()


def test_a_models_own_loss_is_missing_and_not_wrong(data):
    model = tiny_llama(256)
    assert model(**tl.Loader(data, model=model)[0]).loss is None


def test_the_example_learns(tmp_path):
    losses = weighted_loop.train(tmp_path, 15)
    assert losses[-1] < 0.8 * losses[0]
