"""Tiny transformers models of many architectures, and the loss of a step's documents taken one by one."""

import torch
import transformers

import tokenloom as tl

_SIZES = {
    "vocab_size": 256,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "pad_token_id": 1,
    "bos_token_id": 2,
    "eos_token_id": 3,
    "initializer_range": 0.2,
}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 4, "mamba_chunk_size": 8}
_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}
PACKING = {
    "llama": {},
    "gpt2": {},
    "qwen3": {"head_dim": 16},
    "gemma2": {"head_dim": 16, "sliding_window": 8},
    "mixtral": _EXPERTS,
}
LEAKING = {
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 32,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
    },
    "mamba": {"state_size": 4},
    "mamba2": {"state_size": 4, "num_heads": 4, "head_dim": 16, "n_groups": 1, "chunk_size": 8},
    "falcon_mamba": {"state_size": 4},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 64},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2, "use_mamba_kernels": False},
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "granitemoehybrid": _MAMBA | _EXPERTS | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 32},
    "nemotron_h": {
        "layers_block_type": ["mamba", "attention"],
        "mamba_num_heads": 4,
        "mamba_head_dim": 16,
        "ssm_state_size": 4,
        "n_groups": 1,
        "chunk_size": 8,
        "head_dim": 16,
    },
    "recurrent_gemma": {"block_types": ["recurrent", "attention"], "lru_width": 32},
    "rwkv": {"rescale_every": 1},
    "mpt": {},
    "bloom": {},
    "bart": {"decoder_layers": 2, "decoder_attention_heads": 2, "decoder_ffn_dim": 32, "init_std": 0.2},
    "roberta": {"is_decoder": True},
}
OWN_MEAN = ("bart",)
"""Their loss ignores num_items_in_batch."""

_RECORDS = [{"prompt": f"{n}+1?", "chosen": str(n + 1), "rejected": "no idea" * (n + 1)} for n in range(4)]
PAIRS = {"tokenizer": "bytes", "seq_len": 192, "batch_size": 4, "sources": {"pairs": {"records": _RECORDS}}}


def tiny(name, auto=transformers.AutoModelForCausalLM, **keys):
    config = transformers.AutoConfig.for_model(name, **_SIZES | (PACKING | LEAKING)[name] | keys)
    for key, value in config.to_dict().items():
        if ("dropout" in key or key.endswith("pdrop")) and isinstance(value, float):
            setattr(config, key, 0.0)
    torch.manual_seed(0)
    return auto.from_config(config).train()


def summed_loss(logits, targets):
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="sum")


def gradients(model, loss):
    loss.backward()
    found = {name: one.grad.clone() for name, one in model.named_parameters() if one.grad is not None}
    model.zero_grad()
    return found


def documents(data, step, split="train"):
    """The inputs and targets of each, cut from the format `shifted`."""
    batch = tl.Loader(data, split=split, world_size=1)[step]
    for ids, targets, segments in zip(batch["input_ids"], batch["targets"], batch["segment_ids"], strict=True):
        for number in range(1, int(segments.max()) + 1):
            yield ids[segments == number][None], targets[segments == number][None]


def one_by_one(model, data, step=0):
    """The loss per target of a step, and its gradients."""
    each = list(documents(data, step))
    summed = sum(summed_loss(model(input_ids=ids, use_cache=False).logits, targets) for ids, targets in each)
    loss = summed / sum(int((targets != -100).sum()) for _, targets in each)
    return loss.item(), gradients(model, loss)


def assert_same_gradients(found, expected):
    scale = max(float(one.abs().max()) for one in expected.values())
    torch.testing.assert_close({name: found[name] for name in expected}, expected, rtol=2e-3, atol=2e-4 * scale)
