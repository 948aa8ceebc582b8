"""Whatever the model, a step's loss and gradients are those of its documents taken one by one."""

import contextlib
import itertools

import lightning
import pytest
import torch
import transformers
from lightning_runs import SETTINGS as LIGHTNING
from plain_runs import recipe
from tiny_models import (
    LEAKING,
    OWN_MEAN,
    PACKING,
    PAIRS,
    assert_same_gradients,
    documents,
    gradients,
    one_by_one,
    summed_loss,
    tiny,
)
from trainer_runs import make_trainer
from transformers import modeling_flash_attention_utils as flash

import tokenloom as tl
from tokenloom.adapters import DataModule, check_isolation


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return recipe(tmp_path_factory.mktemp("data"), batch_size=4)


def first_gradients(model, optimizer):
    """Filled at the first step of the optimizer."""
    found = {}

    def keep(*arguments):
        found.update({name: one.grad.clone() for name, one in model.named_parameters() if one.grad is not None})

    optimizer.register_step_pre_hook(keep)
    return found


def one_step(kind, folder, data, model, prepare=lambda trainer: None, **settings):
    """The loss that a trainer logs for its first step, and that step's gradients."""
    trainer, _ = make_trainer(kind, folder, data, model=model, max_steps=1, save_strategy="no", **settings)
    found = first_gradients(model, trainer.optimizer)
    prepare(trainer)
    return trainer.train().training_loss, found


def assert_same(found, expected):
    assert found[0] == pytest.approx(expected[0], rel=1e-4)
    assert_same_gradients(found[1], expected[1])


@pytest.mark.parametrize("name", PACKING | LEAKING)
def test_a_loader_and_a_trainer_give_each_model_what_it_can_read(name, data, tmp_path):
    model = tiny(name)
    expected = one_by_one(model, data)
    with pytest.warns(tl.TokenloomWarning, match="own loss") if name in OWN_MEAN else contextlib.nullcontext():
        loader = tl.Loader(data, model=model)
    assert loader.format == ("hf" if name in PACKING else "padded")
    micros = loader[0].split(2)
    if name in OWN_MEAN:
        assert "labels" not in micros[0]
        summed = sum(summed_loss(model(**micro.inputs).logits, micro["shift_labels"]) for micro in micros)
        loss = summed / loader[0].num_targets
    else:
        loss = sum(model(**micro).loss for micro in micros)
    assert_same((loss.item(), gradients(model, loss)), expected)
    with pytest.warns(tl.TokenloomWarning, match='format="padded"') if name in LEAKING else contextlib.nullcontext():
        assert_same(one_step("Trainer", tmp_path, data, model), expected)


@pytest.mark.filterwarnings("ignore::tokenloom.TokenloomWarning")
@pytest.mark.parametrize(("kind", "name"), [("Trainer", "bart"), ("SFTTrainer", "lfm2")])
@pytest.mark.parametrize("parts", [1, 4])
def test_accumulation_does_not_change_the_loss(kind, name, parts, data, tmp_path):
    model = tiny(name)
    expected = one_by_one(model, data)
    assert_same(one_step(kind, tmp_path, data, model, gradient_accumulation_steps=parts), expected)


@pytest.mark.filterwarnings("ignore::tokenloom.TokenloomWarning")
@pytest.mark.parametrize("name", ["bart", "bloom"])
def test_the_validation_loss_is_that_of_the_documents_one_by_one(name, data, tmp_path):
    model = tiny(name)
    steps = range(len(tl.Loader(data, split="validation")))
    each = [one for step in steps for one in documents(data, step, "validation")]
    summed = sum(summed_loss(model(input_ids=ids).logits, targets).item() for ids, targets in each)
    trainer, _ = make_trainer("Trainer", tmp_path, data, model=model)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(summed / sum(ids.numel() for ids, _ in each), rel=1e-4)


class Wrapper(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = tiny("llama")


class OnlyLoss(Wrapper):
    def forward(self, **inputs):
        return (self.model(**inputs).loss,)


class WithPenalty(Wrapper):
    def forward(self, input_ids, position_ids=None, shift_labels=None, labels=None, use_cache=False, **rest):
        logits = self.model(input_ids, position_ids=position_ids, use_cache=False).logits
        return {"loss": 3 * summed_loss(logits, shift_labels) / rest.get("num_items_in_batch", 1), "logits": logits}


class NoPositions(Wrapper):
    def forward(self, input_ids, labels, shift_labels, num_items_in_batch=1, attention_mask=None, use_cache=False):
        logits = self.model(input_ids, attention_mask=attention_mask).logits
        return {"loss": summed_loss(logits, shift_labels) / num_items_in_batch}


class OwnMean(Wrapper):
    def forward(self, input_ids, labels=None, position_ids=None, **rest):
        return self.model(input_ids, labels=labels, position_ids=position_ids, use_cache=False)


@pytest.mark.filterwarnings("ignore::tokenloom.TokenloomWarning")
@pytest.mark.parametrize(
    ("kind", "format", "scale"), [(OnlyLoss, "hf", 1), (WithPenalty, "hf", 3), (NoPositions, "padded", 1)]
)
def test_a_module_around_a_transformers_model_is_judged_as_a_whole(kind, format, scale, data, tmp_path):
    model, expected = kind(), one_by_one(tiny("llama"), data)[0]
    assert tl.Loader(data, model=model).format == format
    assert one_step("Trainer", tmp_path, data, model)[0] == pytest.approx(scale * expected, rel=1e-4)


def test_a_module_that_takes_a_mean_around_a_right_model_is_refused(data, tmp_path):
    with pytest.raises(tl.TokenloomError, match="OwnMean does not take num_items_in_batch"):
        one_step("Trainer", tmp_path, data, OwnMean())


def test_a_router_loss_counts_once_in_a_step(data, tmp_path):
    def loss(weight, parts):
        model = tiny("mixtral", output_router_logits=True, router_aux_loss_coef=weight)
        return one_step("Trainer", tmp_path, data, model, gradient_accumulation_steps=parts)[0]

    # Both experts get every token, so the router's loss is 2.
    assert [loss(0.5, 1), loss(0.5, 4)] == pytest.approx([loss(0.0, 1) + 1] * 2, rel=1e-4)


def test_a_loss_that_a_subclass_has_changed_is_kept_or_refused_and_never_replaced(data, tmp_path):
    class Doubled(transformers.LlamaForCausalLM):
        def forward(self, **inputs):
            output = super().forward(**inputs)
            return output if output.loss is None else type(output)(2 * output.loss, output.logits)

    class Mean(transformers.LlamaForCausalLM):
        def forward(self, num_items_in_batch=None, **inputs):
            return super().forward(**inputs)

    doubled = Doubled(tiny("llama").config)
    expected = 2 * one_by_one(doubled, data)[0]
    assert one_step("Trainer", tmp_path, data, doubled)[0] == pytest.approx(expected, rel=1e-4)
    with pytest.raises(tl.TokenloomError, match="Mean does not take num_items_in_batch"):
        one_step("Trainer", tmp_path, data, Mean(doubled.config))


def attend(q, k, v, softmax_scale=None, causal=False):
    """FlashAttention's kernel, slowly. Each is (rows, positions, heads, size)."""
    heads_first = (one.transpose(1, 2) for one in (q, k, v))
    found = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=causal, scale=softmax_scale)
    return found.transpose(1, 2)


def attend_within(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale=None, causal=False):
    """Its kernel for sequences of several lengths. Each is (positions, heads, size)."""
    assert cu_seqlens_q.dtype == torch.int32 and cu_seqlens_q[-1] == len(q)
    assert max_seqlen_q == max_seqlen_k == cu_seqlens_k.diff().max()
    spans = itertools.pairwise(cu_seqlens_q.tolist())
    return torch.cat([attend(*(x[None, a:b] for x in (q, k, v)), softmax_scale, causal)[0] for a, b in spans])


@pytest.fixture
def flash_llama(monkeypatch):
    kernels = (attend, attend_within, None, flash._pad_input, flash._unpad_input)
    keys = flash._lazy_define_process_function(attend_within)
    monkeypatch.setattr(flash, "lazy_import_flash_attention", lambda *given, **named: (kernels, (keys, dict)))
    model = tiny("llama")
    model.config._attn_implementation_internal = "flash_attention_2"
    return model


@pytest.mark.parametrize("format", ["hf", "flat", "padded"])
def test_flash_attention_keeps_the_documents_of_several_rows_apart(format, flash_llama, data):
    loader, expected = tl.Loader(data, format=format), one_by_one(tiny("llama"), data)
    for parts in (1, 2):
        loss = sum(flash_llama(**micro).loss for micro in loader[0].split(parts))
        assert_same((loss.item(), gradients(flash_llama, loss)), expected)
    check_isolation(flash_llama, loader)


def test_flash_attention_leaks_without_the_bounds(flash_llama, data):
    batch = {key: value for key, value in tl.Loader(data, format="hf")[0].items() if not key.startswith("cu_seq")}
    assert flash_llama(**batch).loss.item() != pytest.approx(one_by_one(tiny("llama"), data)[0], rel=1e-3)


def test_a_reward_model_scores_each_answer_as_it_would_alone():
    data, model = PAIRS, tiny("llama", transformers.AutoModelForSequenceClassification, num_labels=1, pad_token_id=2)
    with pytest.raises(tl.TokenloomError, match="would score the padding"):
        fit(model, data)
    with pytest.raises(tl.TokenloomError, match='format="padded"'):
        tl.Loader(data, model=model, format="hf")
    batch = tl.Loader(data, model=model)[0]
    for side in ("chosen_", "rejected_"):
        ids, mask = batch[f"{side}input_ids"], batch[f"{side}attention_mask"]
        alone = [model(input_ids=row[kept == 1][None]).logits[0] for row, kept in zip(ids, mask, strict=True)]
        torch.testing.assert_close(model(input_ids=ids, attention_mask=mask).logits, torch.stack(alone))
        assert len({round(score.item(), 4) for score in alone}) == 4


def test_a_processing_class_with_another_vocabulary_is_refused(hub, data, tmp_path):
    theirs = transformers.AutoTokenizer.from_pretrained(hub("HuggingFaceTB/SmolLM2-135M-Instruct"))
    model, given = tiny("llama", vocab_size=50304), {"processing_class": theirs}
    with pytest.raises(tl.TokenloomError, match="different vocabularies"):
        one_step("Trainer", tmp_path, data | {"tokenizer": hub("openai-community/gpt2")}, model, given=given)
    # AutoTokenizer rebuilds this tokenizer without its split at digits.
    with pytest.warns(tl.TokenloomWarning, match="split text differently"):
        one_step("Trainer", tmp_path, data | {"tokenizer": theirs.name_or_path}, model, given=given)


class OnOneCpu(torch.nn.DataParallel):
    """torch's own division of the inputs, with the replicas run one after another."""

    dim = 0

    def forward(self, **inputs):
        _, parts = self.scatter((), inputs, [0, 1, 2])
        outputs = [self.module(**part) for part in parts]
        return type(outputs[0])({key: torch.cat([torch.atleast_1d(one[key]) for one in outputs]) for key in outputs[0]})


@pytest.mark.filterwarnings("ignore::tokenloom.TokenloomWarning")
@pytest.mark.parametrize(("name", "format"), [("llama", "hf"), ("llama", "flat"), ("bart", "hf"), ("flash", "hf")])
def test_data_parallel_trains_as_one_device_does(name, format, flash_llama, data, tmp_path, monkeypatch):
    def chunks(devices, sizes, dim, tensor):
        return tensor.chunk(len(devices), dim)

    monkeypatch.setattr(torch.nn.parallel._functions.Scatter, "apply", chunks)
    monkeypatch.setattr(torch.nn, "DataParallel", OnOneCpu)
    model = flash_llama if name == "flash" else tiny(name)
    expected = one_by_one(model, data)

    def on_three_devices(trainer):
        trainer.args._n_gpu = 3

    # Two rows in a micro-batch, so one device gets none.
    assert_same(one_step("Trainer", tmp_path, data, model, on_three_devices, loader={"format": format}), expected)


def test_context_parallelism_is_refused_for_packed_rows(data, tmp_path):
    def with_two_parts(trainer):
        trainer.get_cp_size = lambda: 2

    with pytest.raises(tl.TokenloomError, match="Context parallelism"):
        one_step("Trainer", tmp_path, data, tiny("llama"), with_two_parts)


class Holder(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        if "labels" in batch:
            return self.model(**batch).loss
        return summed_loss(self.model(**batch.inputs).logits, batch["shift_labels"]) / batch["num_items_in_batch"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

    def on_before_optimizer_step(self, optimizer):
        self.found = {name: one.grad.clone() for name, one in self.model.named_parameters() if one.grad is not None}


def fit(model, data, **arguments):
    settings = LIGHTNING | {"max_steps": 1, "enable_checkpointing": False}
    lightning.Trainer(**settings).fit(holder := Holder(model), datamodule=DataModule(data, **arguments))
    return holder.found


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["llama", "lfm2", "bart"])
def test_lightning_gives_the_model_inside_what_it_can_read(name, data):
    assert_same_gradients(fit(tiny(name), data, format="hf"), one_by_one(tiny(name), data)[1])


def test_lightning_refuses_shifted_rows_for_a_model_that_cannot_pack(data):
    with pytest.raises(tl.TokenloomError, match='Pass format="padded"'):
        fit(tiny("mamba"), data)
