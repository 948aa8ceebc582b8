"""Real models take the batches of each objective, and learn from them."""

import random

import numpy as np
import pytest
from objective_cases import FIRST_WORD, MID, SIZE, make_recipe

import tokenloom as tl

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::tokenloom.TokenloomWarning")]
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}


def make_model(name, **keys):
    import torch
    import transformers

    torch.manual_seed(0)
    model = getattr(transformers, name)
    tokens = {"vocab_size": SIZE, "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
    if "Modern" in name:
        tokens |= {"cls_token_id": 8, "sep_token_id": 9}
    elif "Llama" not in name:
        tokens |= {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    return model(model.config_class(**SIZES | tokens | keys))


def repeated_words():
    """Each text is one of eight words again and again, so only its context tells a hidden one."""
    rng = random.Random(0)
    return [f"{FIRST_WORD + n % 8} " * rng.randint(6, 12) for n in range(400)]


@pytest.mark.parametrize(("objective", "name"), [("fim", "LlamaForCausalLM"), ("mlm", "BertForMaskedLM")])
def test_the_loss_falls(tmp_path, objective, name):
    import torch

    model = make_model(name)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    losses = []
    has_middles = False
    for batch in tl.Loader(make_recipe(tmp_path, objective, repeated_words(), batch_size=16, steps=200), model=model):
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        has_middles |= bool((batch["input_ids"] == MID).any())
    assert has_middles == (objective == "fim")
    assert losses[0] > 7
    assert np.mean(losses[-20:]) < 0.7 * np.log(8)  # which no model reaches without the context


@pytest.mark.parametrize("name", ["BertForMaskedLM", "RobertaForMaskedLM", "ModernBertForMaskedLM"])
def test_a_masked_model_reads_each_piece_as_it_would_alone(tmp_path, name):
    import torch

    model = make_model(name).eval()
    recipe = make_recipe(tmp_path, "mlm", layout="pack")
    batch = tl.Loader(recipe, model=model)[0]
    summed = 0
    for inputs, labels, length in zip(batch["input_ids"], batch["labels"], batch.lengths, strict=True):
        logits = model(input_ids=inputs[None, :length]).logits[0]
        summed += torch.nn.functional.cross_entropy(logits, labels[:length], reduction="sum").item()
    assert model(**batch).loss.item() == pytest.approx(summed / batch.num_targets, rel=1e-5)
    # Some releases of some models follow position_ids. A packed format is served just where it gives the same logits.
    expected = model(**batch).logits[batch["labels"] != -100]
    for format in ("hf", "flat"):
        packed = tl.Loader(recipe, format=format)[0]
        if torch.allclose(model(**packed).logits[packed["labels"] != -100], expected, atol=1e-5):
            assert tl.Loader(recipe, model=model, format=format).format == format
        else:
            with pytest.raises(tl.TokenloomError, match="does not read each document"):
                tl.Loader(recipe, model=model, format=format)


def test_labels_are_withheld_where_a_mean_would_misweigh_them(tmp_path):
    recipe = make_recipe(tmp_path, "mlm")
    bert = make_model("BertForMaskedLM")
    assert "labels" not in tl.Loader(recipe, model=bert)[0].split(2)[0]
    with pytest.warns(tl.TokenloomWarning, match="Sum the loss on shift_labels yourself"):
        assert "labels" not in tl.Loader(recipe, model=bert, rank=0, world_size=2)[0]
    modern = make_model("ModernBertForMaskedLM").eval()
    batch = tl.Loader(recipe, model=modern)[0]
    assert sum(modern(**micro).loss.item() for micro in batch.split(3)) == pytest.approx(modern(**batch).loss.item())


def test_a_model_that_cannot_learn_the_objective_is_refused(tmp_path):
    with pytest.raises(tl.TokenloomError, match="needs a masked language model"):
        tl.Loader(make_recipe(tmp_path, "mlm"), model=make_model("LlamaForCausalLM"))
    with pytest.raises(tl.TokenloomError, match="Use a causal model"):
        tl.Loader(make_recipe(tmp_path, "fim"), model=make_model("BertForMaskedLM"))
    recipe = make_recipe(tmp_path, {"name": "fim", "tokens": [5, 6, SIZE]})
    np.arange(FIRST_WORD, 99, dtype=np.uint16).tofile(tmp_path / "tokens.bin")
    del recipe["tokenizer"], recipe["sources"]["s"]["files"]
    recipe["sources"]["s"]["tokens"] = {"files": str(tmp_path / "tokens.bin"), "dtype": "uint16"}
    with pytest.raises(tl.TokenloomError, match="an embedding of 2,001"):
        tl.Loader(recipe, model=make_model("LlamaForCausalLM"))
    assert tl.Loader(recipe, model=make_model("LlamaForCausalLM", vocab_size=SIZE + 1))[0].num_targets


@pytest.mark.parametrize(
    ("objective", "name"), [("fim", "LlamaForCausalLM"), ("mlm", "BertForMaskedLM"), ("mlm", "ModernBertForMaskedLM")]
)
def test_a_trainer_with_micro_batches_takes_the_steps_of_a_plain_loop(tmp_path, objective, name):
    import torch
    import transformers

    from tokenloom.adapters import with_loader

    recipe = make_recipe(tmp_path, objective, steps=3, holdout=0.2)
    expected = make_model(name)
    optimizer = torch.optim.SGD(expected.parameters(), lr=0.1)
    for batch in tl.Loader(recipe, model=expected):
        expected(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model = make_model(name)
    settings = {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    arguments = transformers.TrainingArguments(
        tmp_path / "out", num_train_epochs=1, gradient_accumulation_steps=3, use_cpu=True, report_to=[], **settings
    )
    loaders = {"train_dataset": tl.Loader(recipe), "eval_dataset": tl.Loader(recipe, split="validation")}
    trainer = with_loader(transformers.Trainer)(model, arguments, **loaders)
    trainer.train()
    for one, other in zip(model.parameters(), expected.parameters(), strict=True):
        torch.testing.assert_close(one, other, atol=1e-5, rtol=1e-4)
    validation = list(tl.Loader(recipe, split="validation", model=expected))
    summed = sum(expected(**batch).loss.item() * batch.num_targets for batch in validation)
    mean = summed / sum(batch.num_targets for batch in validation)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(mean, rel=1e-4)


def test_a_trainer_does_not_teach_a_masked_model_the_next_token(tmp_path):
    import transformers

    from tokenloom.adapters import with_loader

    arguments = transformers.TrainingArguments(tmp_path / "out", num_train_epochs=1, use_cpu=True, report_to=[])
    loader = tl.Loader(make_recipe(tmp_path, None))
    with pytest.raises(tl.TokenloomError, match="BertForMaskedLM does not take"):
        with_loader(transformers.Trainer)(make_model("BertForMaskedLM"), arguments, train_dataset=loader).train()
