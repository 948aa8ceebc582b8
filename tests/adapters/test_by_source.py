"""The loss of each source, and a loader's transform, through the trainers."""

import pytest
import source_runs
import torch
import transformers
import yaml
from docs.pages import ROOT, blocks
from objective_cases import SIZE, make_recipe
from plain_runs import Run, assert_like, plain, recipe
from source_runs import of_sources, thin_out
from tiny_llama import tiny_llama
from trainer_runs import make_trainer, with_trainer

import tokenloom as tl
from tokenloom.adapters import with_loader

pytestmark = pytest.mark.slow
EACH_STEP = {"logging_strategy": "steps", "logging_steps": 1}


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return source_runs.slow_logs(tmp_path_factory.mktemp("slow"))


@pytest.mark.parametrize("format", ["shifted", "flat", "padded"])
@pytest.mark.parametrize("kind", ["Trainer", "SFTTrainer"])
def test_each_source_is_logged_as_a_slow_loop_finds_it(kind, format, expected, tmp_path):
    assert set(expected[0]) == {"loss/books", "loss/web", "bits_per_byte/books", "bits_per_byte/web"}
    assert set(expected[1]) == {"eval_loss/late", "eval_loss/web", "eval_bits_per_byte/late", "eval_bits_per_byte/web"}
    source_runs.assert_same_logs(source_runs.logged(kind, tmp_path, format), expected)


@pytest.mark.parametrize("format", ["hf", "padded"])
def test_the_plain_loop_of_the_docs_finds_the_same(format, expected, tmp_path, monkeypatch):
    (block,) = (block for block in blocks(ROOT / "docs/guides/trainers.md") if "np.add.at" in block.text)
    monkeypatch.chdir(tmp_path)
    data = source_runs.recipe(tmp_path) | {"steps": source_runs.EVERY, "cache_dir": "cache"}
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(data))
    model = tiny_llama(256)
    names = {"tl": tl, "model": model, "optimizer": Run().watch(model)}
    exec(block.text.replace("model=model", f"model=model, format={format!r}"), names)
    found = [names["metrics"](names["training"], ""), names["metrics"](names["held_out"], "eval_")]
    source_runs.assert_same_logs(found, expected[:2])


def test_sources_are_logged_only_on_request(tmp_path):
    trainer, _ = make_trainer("Trainer", tmp_path, source_runs.recipe(tmp_path), **EACH_STEP)
    trainer.train()
    trainer.evaluate()
    assert not of_sources(trainer.state.log_history)
    once = with_loader(transformers.Trainer)
    assert with_loader(once) is once is not with_loader(once, by_source=True)


@pytest.mark.parametrize("kind", ["Trainer", "SFTTrainer"])
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_one_source_alone_has_the_loss_of_the_whole_evaluation(kind, tmp_path):
    data = source_runs.recipe(tmp_path)
    trainer, _ = make_trainer(kind, tmp_path, data, by_source=True)
    web = tl.Loader(data, split="validation", only="web", steps=1, batch_size=4)
    metrics = trainer.evaluate({"few": web})
    assert metrics["eval_few_loss/web"] == pytest.approx(metrics["eval_few_loss"])
    assert trainer.predict(web).metrics["test_loss/web"] == pytest.approx(metrics["eval_few_loss"])


def test_bits_per_byte_are_left_out_where_the_bytes_are_not_known(tmp_path):
    synthetic = {"synthetic": {"tokens": 999, "id": 200, "validation": 99}}
    timing = {"seq_len": 32, "batch_size": 8, "steps": 1, "sources": {"words": synthetic}}
    for data, arguments in ((timing, {}), (recipe(tmp_path, steps=1), {"transform": thin_out})):
        trainer, _ = make_trainer("Trainer", tmp_path, data, arguments, by_source=True, **EACH_STEP)
        trainer.train()
        loss = trainer.evaluate()["eval_loss"]
        assert of_sources(trainer.state.log_history) == [
            {"loss/words": pytest.approx(trainer.state.log_history[0]["loss"], rel=1e-3)},
            {"eval_loss/words": pytest.approx(loss)},
        ]


@pytest.mark.parametrize(("objective", "format"), [("fim", "flat"), ("mlm", "padded")])
def test_sources_with_an_objective_are_logged(objective, format, tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = tiny_llama(SIZE)
    if objective == "mlm":
        model = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=SIZE, **sizes))
    data = make_recipe(tmp_path, objective, holdout=0.3)
    metrics = make_trainer("Trainer", tmp_path, data, {"format": format}, model=model, by_source=True)[0].evaluate()
    assert metrics["eval_loss/s"] == pytest.approx(metrics["eval_loss"])
    assert ("eval_bits_per_byte/s" in metrics) == (objective == "fim")


def test_rows_that_a_transform_added_are_refused(tmp_path):
    def twice(batch):
        return {key: value.repeat(2, 1) if getattr(value, "ndim", 0) == 2 else value for key, value in batch.items()}

    arguments = {"format": "padded", "transform": twice}
    trainer, _ = make_trainer(
        "Trainer", tmp_path, recipe(tmp_path), arguments, by_source=True, per_device_eval_batch_size=8
    )
    with pytest.raises(tl.TokenloomError, match="Step 0: by_source follows the batch's rows"):
        trainer.evaluate()


def test_a_model_without_logits_is_refused(tmp_path):
    trainer, _ = make_trainer("Trainer", tmp_path, recipe(tmp_path), by_source=True)
    trainer.evaluate()
    trainer.model.register_forward_hook(lambda module, given, output: {"loss": output.loss})
    with pytest.raises(tl.TokenloomError, match="by_source needs a model that returns logits"):
        trainer.evaluate()


def test_a_synthetic_id_that_the_model_lacks_is_refused(tmp_path):
    data = {"seq_len": 8, "batch_size": 8, "sources": {"s": {"synthetic": {"tokens": 99, "id": 256, "validation": 9}}}}
    with pytest.raises(tl.TokenloomError, match="synthetic has id 256"):
        with_trainer("Trainer", tmp_path, data)


@pytest.mark.parametrize("kind", ["Trainer", "SFTTrainer"])
@pytest.mark.parametrize("arguments", [{"format": "hf"}, {"format": "shifted", "tensors": "numpy"}])
def test_a_transform_trains_and_evaluates_as_in_a_plain_loop(kind, arguments, tmp_path):
    data = recipe(tmp_path)
    run = with_trainer(kind, tmp_path, data, loader=arguments | {"transform": thin_out})
    assert_like([run], plain(tiny_llama(256), data, transform=thin_out))


def test_a_transform_keeps_its_format_where_the_model_gets_padded_rows(tmp_path):
    def bloom():
        torch.manual_seed(0)
        return transformers.BloomForCausalLM(transformers.BloomConfig(vocab_size=256, hidden_size=16, n_head=2))

    def without_vowels(key):
        return lambda batch: batch | {key: batch[key].masked_fill(batch[key] % 4 == 1, -100)}

    data = recipe(tmp_path, steps=3)
    runs = [
        with_trainer("Trainer", tmp_path, data, model=bloom(), loader={"format": format, "transform": transform})
        for format, transform in (("shifted", without_vowels("targets")), ("padded", without_vowels("shift_labels")))
    ]
    assert_like(runs[:1], runs[1])
