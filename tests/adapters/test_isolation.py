import pytest
import torch
import transformers
from plain_runs import recipe
from tiny_gpt import TinyGPT
from tiny_llama import tiny_llama

import tokenloom as tl
from tokenloom.adapters import check_isolation


@pytest.fixture
def data(tmp_path):
    torch.manual_seed(0)
    return recipe(tmp_path)


@pytest.mark.parametrize("format", ["hf", "flat"])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_llama_keeps_documents_apart(data, format, attention, dtype):
    model = tiny_llama(256).to(dtype)
    model.set_attn_implementation(attention)
    check_isolation(model, tl.Loader(data, format=format))


def test_a_model_with_dropout_passes_and_is_left_as_it_was(data):
    config = transformers.GPT2Config(vocab_size=256, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    model, loader = transformers.GPT2LMHeadModel(config), tl.Loader(data, format="hf")
    model.transformer.drop.eval()
    check_isolation(model, loader)
    assert model.training and not model.transformer.drop.training and loader.step == 0
    with pytest.raises(tl.TokenloomError, match="dropout"):
        check_isolation(lambda **inputs: model(**inputs), loader)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_that_ignores_positions_fails(data, dtype):
    model = transformers.BloomForCausalLM(transformers.BloomConfig(vocab_size=256, hidden_size=16, n_layer=1, n_head=2))
    with pytest.raises(tl.TokenloomError, match="does not keep packed documents apart"):
        check_isolation(model.to(dtype), tl.Loader(data, format="hf"))


def test_an_attention_mask_or_a_cache_makes_llama_fail(data):
    model, loader = tiny_llama(256), tl.Loader(data, format="hf")
    for extra in ({"attention_mask": torch.ones(2, 32)}, {"use_cache": True}):
        with pytest.raises(tl.TokenloomError, match="no attention_mask and no cache"):
            check_isolation(lambda extra=extra, **inputs: model(**inputs | extra), loader)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("segment_ids", torch.ones(2, 32), "same segment_ids"),
        ("position_ids", torch.arange(32), "place in the row"),
        ("input_ids", torch.ones(2, 32, dtype=torch.int64), "do not follow"),
    ],
)
def test_a_model_of_ones_own_fails_when_it_ignores_an_input(data, name, value, message):
    model, loader = TinyGPT(256, 32), tl.Loader(data)
    check_isolation(model, loader)
    with pytest.raises(tl.TokenloomError, match=message):
        check_isolation(lambda **inputs: model(**inputs | {name: value}), loader)


def test_nothing_passes_for_want_of_anything_to_check(data):
    with pytest.raises(tl.TokenloomError, match="should return an array"):
        check_isolation(lambda **inputs: torch.zeros(()), tl.Loader(data))
    with pytest.raises(tl.TokenloomError, match="not finite"):
        check_isolation(lambda **inputs: torch.full((2, 32, 4), torch.nan), tl.Loader(data))
    data["sources"]["words"]["layout"] = "concat"
    with pytest.raises(tl.TokenloomError, match="nothing to check"):
        check_isolation(tiny_llama(256), tl.Loader(data, format="hf"))
