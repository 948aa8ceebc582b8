"""What `Loader(model=)` makes of a transformers model. tests/adapters/test_architectures.py trains each one."""

import pickle

import pytest
import torch
from tiny_gpt import TinyGPT
from tiny_models import PAIRS, summed_loss, tiny

import tokenloom as tl


def test_a_format_that_would_leak_is_refused(data):
    with pytest.raises(tl.TokenloomError, match=r'BloomForCausalLM does not read .* format="padded"'):
        tl.Loader(data, model=tiny("bloom"), format="hf")


def test_a_model_that_cannot_be_run_is_judged_by_its_structure(data):
    with torch.device("meta"):
        assert [tl.Loader(data, model=tiny(name)).format for name in ("llama", "mamba", "bloom")] == [
            "hf",
            "padded",
            "padded",
        ]


def test_the_trial_leaves_the_model_and_the_random_state_alone(data):
    model = tiny("rwkv")  # which rescales its weights whenever it is run in eval mode
    model.rwkv.blocks[0].eval()
    before = [one.training for one in model.modules()], torch.get_rng_state().tolist()
    tl.Loader(data, model=model)
    now = torch.get_rng_state()
    torch.testing.assert_close(model.state_dict(), tiny("rwkv").state_dict(), rtol=0, atol=0)
    torch.set_rng_state(now)
    assert ([one.training for one in model.modules()], torch.get_rng_state().tolist()) == before


def test_the_labels_of_pairs_are_those_that_the_model_reads_rightly():
    batch, model = tl.Loader(PAIRS, model=tiny("bart"))[0], tiny("bart")
    output = model(batch["chosen_input_ids"], labels=batch["chosen_labels"])
    targets = batch["chosen_shift_labels"]
    assert output.loss.item() == pytest.approx((summed_loss(output.logits, targets) / (targets >= 0).sum()).item())


def test_a_pickled_loader_keeps_the_format_and_not_the_model(data):
    loader = tl.Loader(data, model=tiny("bloom"))
    saved = pickle.dumps(loader)
    assert b"transformers" not in saved
    torch.testing.assert_close(dict(pickle.loads(saved)[0]), dict(loader[0]))


def test_an_embedding_that_is_too_small_is_refused(data):
    with pytest.raises(tl.TokenloomError, match="has 256 ids, and LlamaForCausalLM embeds 100"):
        tl.Loader(data, model=tiny("llama", vocab_size=100))


def test_a_teacher_that_is_never_called_does_not_decide_the_format(data):
    taught = TinyGPT(256, 32)
    taught.teacher = tiny("bloom")
    assert tl.Loader(data, model=taught).format == "shifted"
