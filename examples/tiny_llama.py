"""Small transformers models with random weights, so that the examples download nothing."""

import torch
from offline_recipe import SEQ_LEN
from transformers import LlamaConfig, LlamaForCausalLM, LlamaForSequenceClassification

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}


def tiny_llama(vocab_size: int) -> LlamaForCausalLM:
    torch.manual_seed(0)
    return LlamaForCausalLM(LlamaConfig(vocab_size=vocab_size, max_position_embeddings=SEQ_LEN, **SIZES))


def tiny_classifier(vocab_size: int, num_labels: int) -> LlamaForSequenceClassification:
    torch.manual_seed(0)
    config = LlamaConfig(vocab_size=vocab_size, num_labels=num_labels, pad_token_id=0, use_cache=False, **SIZES)
    return LlamaForSequenceClassification(config)
