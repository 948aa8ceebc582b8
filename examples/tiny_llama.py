"""A small transformers model with random weights, so that the examples download nothing."""

import torch
from offline_recipe import SEQ_LEN
from transformers import LlamaConfig, LlamaForCausalLM


def tiny_llama(vocab_size: int) -> LlamaForCausalLM:
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=vocab_size, max_position_embeddings=SEQ_LEN, **sizes))
