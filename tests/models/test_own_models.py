"""What `Loader(model=)` makes of a model in plain PyTorch."""

import torch
from tiny_gpt import TinyGPT

import tokenloom as tl


class Unmasked(TinyGPT):
    def forward(self, input_ids):
        return super().forward(input_ids, torch.zeros_like(input_ids), torch.ones_like(input_ids))


def test_a_model_gets_shifted_unless_it_ignores_the_segments(data):
    assert tl.Loader(data, model=TinyGPT(256, 32)).format == "shifted"
    assert tl.Loader(data, model=Unmasked(256, 32)).format == "padded"


def test_a_head_of_zeros_hides_no_leak_and_is_left_as_it_was(data):
    model = Unmasked(256, 32)
    torch.nn.init.zeros_(model.head[1].weight)
    assert tl.Loader(data, model=model).format == "padded"
    assert not model.head[1].weight.any()
