"""Inspects a torch model's modules, signature and config, without running it."""

import inspect
import sys
from dataclasses import dataclass
from typing import Any

from tokenloom.errors import TokenloomError

_ATTENTION = {"full_attention", "sliding_attention", "chunked_attention"}
_ROUTER_WEIGHTS = ("router_aux_loss_coef", "aux_loss_coef")
_WRAPPERS = ("peft.", "deepspeed.", "torch.distributed.")


@dataclass(frozen=True)
class Model:
    """A user's torch module, and what its structure says about the batches that it can take."""

    module: Any
    """Without the wrappers of DDP and torch.compile."""
    inner: Any
    """The transformers model that it is, or that a library's wrapper passes its calls on to. None for a user's own."""
    predicts_next: bool = True
    """Whether the targets that it is given are next tokens, and not about their own positions."""

    @classmethod
    def of(cls, module: Any) -> "Model":
        """Unwraps a module, and finds the transformers model that it stands for. Raises for anything but torch."""
        torch = sys.modules.get("torch")
        if torch is None or not isinstance(module, torch.nn.Module):
            raise TokenloomError(
                f"model should be a torch module (got {type(module).__name__}). For any other, choose a format, and "
                "try it with tokenloom.adapters.check_isolation."
            )
        parallel = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)
        while isinstance(module, parallel) or "_orig_mod" in module._modules:
            module = module.module if isinstance(module, parallel) else module._orig_mod
        is_wrapper = type(module).__module__.startswith(_WRAPPERS)
        held = transformers_models(module)
        return cls(module, held[0] if held and (held[0] is module or is_wrapper) else None)

    @property
    def held(self) -> "Model | None":
        """The transformers model inside a user's own module, or None.

        A module that takes `segment_ids` and no `labels` reads batches itself, so one inside it is only a teacher or a
        scorer.
        """
        found = [] if self.inner is not None else transformers_models(self.module)
        if not found or (self.takes("segment_ids", by_name=True) and not self.takes("labels", by_name=True)):
            return None
        return Model(found[0], found[0])

    def takes(self, key: str, by_name: bool = False) -> bool:
        """Whether `forward` takes this keyword: as a named parameter, or unless `by_name` through **kwargs."""
        parameters = inspect.signature(self.module.forward).parameters
        return key in parameters or (not by_name and any(one.kind is one.VAR_KEYWORD for one in parameters.values()))

    @property
    def name(self) -> str:
        return type(self.module if self.inner is None else self.inner).__name__

    @property
    def config(self) -> Any:
        """The text config of the transformers model that it is or holds, or None."""
        if self.inner is not None:
            return self.inner.config.get_text_config()
        return None if self.held is None else self.held.config

    @property
    def embedding(self) -> Any:
        """The embedding of the input ids. In a model of the user's own, the largest embedding."""
        if self.inner is not None:
            return self.inner.get_input_embeddings()
        tables = [one for one in self.module.modules() if isinstance(one, sys.modules["torch"].nn.Embedding)]
        return max(tables, key=lambda table: table.num_embeddings, default=None)

    @property
    def vocab_size(self) -> int | None:
        return getattr(self.embedding, "num_embeddings", None) or getattr(self.config, "vocab_size", None)

    @property
    def device(self) -> Any:
        """The device for its input ids. None if it has no parameters, or they are on the meta device."""
        first = next((self.module if self.embedding is None else self.embedding).parameters(), None)
        return None if first is None or first.is_meta else first.device

    @property
    def accelerator(self) -> Any:
        """Its device, unless that is the CPU, where batches are anyway."""
        return None if self.device is None or self.device.type == "cpu" else self.device

    @property
    def pad_id(self) -> int | None:
        """The config's pad id, if the embedding has it. A classifier pools at the last input that is not this."""
        found = getattr(self.config, "pad_token_id", None)
        return found if isinstance(found, int) and 0 <= found < (self.vocab_size or 0) else None

    @property
    def is_causal(self) -> bool:
        """Whether it is a transformers model that predicts the next token."""
        return self.inner is not None and self.inner.can_generate() and not self.inner.config.is_encoder_decoder

    @property
    def is_masked(self) -> bool:
        """Whether it is a transformers model that predicts the token at each position from both sides."""
        return self.inner is not None and any(one.__name__.endswith("ForMaskedLM") for one in type(self.inner).__mro__)

    @property
    def predicts_its_targets(self) -> bool:
        """Whether it is the sort of transformers language model that its targets call for."""
        return self.is_causal if self.predicts_next else self.is_masked

    @property
    def has_stock_loss(self) -> bool:
        """Whether it is such a model as transformers ships it, whose loss is meant as plain cross-entropy."""
        shipped = type(self.inner).__module__.startswith("transformers.")
        return self.predicts_its_targets and shipped and "_loss_function" not in vars(self.inner)

    @property
    def router_weight(self) -> float | None:
        """What a mixture of experts multiplies its `aux_loss` by."""
        found = (getattr(owner, key, None) for owner in (self.inner, self.config) for key in _ROUTER_WEIGHTS)
        return next((weight for weight in found if weight is not None), None)

    @property
    def is_classifier(self) -> bool:
        """Whether it is a transformers model that gives a class or a score to a whole sequence."""
        return any(one.__name__.endswith("ForSequenceClassification") for one in type(self.inner).__mro__)

    @property
    def pools_at_last_token(self) -> bool:
        """Whether it is a classifier that reads the last input that is not its pad id."""
        return hasattr(self.inner, "score") and self.name.endswith("ForSequenceClassification")

    @property
    def is_whole(self) -> bool:
        """Whether this process can run it alone: FSDP, ZeRO and tensor parallelism would wait for the others."""
        is_sharded = any(
            one.is_meta or not one.numel() or any(hasattr(one, mark) for mark in ("device_mesh", "_fsdp_flattened"))
            for one in self.module.parameters()
        )
        if is_sharded:
            return False
        return not any(type(one).__name__ == "FullyShardedDataParallel" for one in self.module.modules())

    @property
    def is_recurrent(self) -> bool:
        """Whether any layer carries something along a row other than by attention."""
        nn = sys.modules["torch"].nn
        layers = set(getattr(self.config, "layer_types", None) or ())
        return bool(layers - _ATTENTION) or any(
            isinstance(one, nn.Conv1d | nn.RNNBase) for one in self.module.modules()
        )

    @property
    def counts_from_pad(self) -> bool:
        """Whether its positions start after the pad id, as those of RoBERTa and its kin do."""
        return any(
            name.endswith("position_embeddings") and getattr(one, "padding_idx", None) is not None
            for name, one in self.module.named_modules()
        )

    @property
    def looks_able_to_pack(self) -> bool:
        """Whether its attention is transformers' shared code, which follows `position_ids`."""
        shared = getattr(self.inner, "_supports_attention_backend", False)
        return shared and not self.counts_from_pad and not self.is_recurrent

    @property
    def looks_to_share_the_loss(self) -> bool:
        """Whether it calls transformers' shared loss, which takes `shift_labels` and `num_items_in_batch`."""
        code = getattr(inspect.unwrap(type(self.inner).forward), "__code__", None)
        calls = code is not None and "loss_function" in code.co_names
        return calls and getattr(self.inner, "accepts_loss_kwargs", True)


def transformers_models(module: Any) -> list[Any]:
    """The outermost transformers models among a module and its descendants."""
    modeling = sys.modules.get("transformers.modeling_utils")
    if modeling is None:
        return []
    if isinstance(module, modeling.PreTrainedModel):
        return [module]
    return [found for child in module.children() for found in transformers_models(child)]
