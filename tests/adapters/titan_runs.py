"""Two ranks run torchtitan's trainer on a small Llama in each kind of parallelism, and save what they saw."""

import dataclasses
import datetime
import json
import os
import random
import sys
import warnings

import torch
import yaml

import tokenloom as tl

SEQ_LEN = 256  # the least that two context-parallel ranks take
STEPS = 4
SAVED = 2
PARALLEL = {
    "context": ["--parallelism.context_parallel_degree=2"],
    "tensor": ["--parallelism.tensor_parallel_degree=2"],
    "pipeline": ["--parallelism.pipeline_parallel_degree=2", "--parallelism.pipeline_parallel_schedule=1F1B"],
}
GROWING = {
    "steps": 4,
    "skip_steps": [],
    "batch_size": 2,
    "phases": [{"from_step": 1, "batch_size": 5}, {"from_step": 2, "batch_size": 8}],
}
LONGER = {"steps": 2, "skip_steps": [], "seq_len": 192, "phases": [{"from_step": 1, "seq_len": SEQ_LEN}]}
BLANKED = {"phases": [{"from_step": 1, "exclude": [{"file": "train.jsonl", "line": n} for n in range(1, 101)]}]}
# For each mistake: the command line, the recipe's keys, and what the error says.
MISTAKES = {
    "batch size": (["--training.global_batch_size=16"], {}, "training.global_batch_size is 16"),
    "local batch size": (["--training.local_batch_size=3"], {}, "training.local_batch_size is 3"),
    "one batch size": (["--training.global_batch_size=8", "--training.steps=4"], GROWING, "batch_size is 2 at step 1"),
    "length": (["--training.seq_len=64"], {}, "training.seq_len is 64"),
    "two lengths": (["--training.steps=2", *PARALLEL["pipeline"]], LONGER, "all rows need one length"),
    "steps": (["--training.steps=5"], {}, "Set training.steps to 4"),
    "vocabulary": ([], {"tokenizer": "bytes"}, "vocab_size is 32"),
    "dataset": (["--dataloader.dataset=c4"], {}, "dataloader.dataset has no effect"),
    "split": (["--validator.enable", "--validator.dataloader.split=test"], {}, '"test"'),
    "tokenizer": (["--hf_assets_path=other"], {}, "hf_assets_path (other) have different vocabularies"),
    "past": (["--dump_folder=saved", "--checkpoint.enable"], {"seed": 5}, "seed"),
}


def write_data(folder):
    """Packed rows with unequal numbers of targets, and a tokenizer of one id for each letter."""
    import tokenizers

    for name, letters in {"tokenizer": "_abcdefghijklmnop", "other": "_ponmlkjihgfedcba"}.items():
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({letter: n for n, letter in enumerate(letters)}, []))
        (folder / name).mkdir()
        tokenizer.save(str(folder / name / "tokenizer.json"))
    rng = random.Random(0)
    for split, count in {"train": 100, "validation": 28}.items():
        texts = ("".join(rng.choices("abcdefghijklmnop", k=rng.randint(20, 170))) for _ in range(count))
        (folder / f"{split}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    source = {"files": {"train": "train.jsonl", "validation": "validation.jsonl"}, "layout": "pack"}
    keys = {"tokenizer": "./tokenizer/tokenizer.json", "seq_len": SEQ_LEN, "batch_size": 8, "cache_dir": "cache"}
    keys |= {"steps": STEPS + 1, "skip_steps": [3], "sources": {"words": source}}
    (folder / "recipe.yaml").write_text(yaml.safe_dump(keys))
    for split in ("train", "validation"):
        tl.Loader(folder / "recipe.yaml", split=split).close()


KEYS = {}


def small_llama():
    """The function that --config names: torchtitan's debug model, made smaller still."""
    from torchtitan.components.optimizer import default_adamw
    from torchtitan.models import llama3
    from torchtitan.models.llama3.config_registry import llama3_debugmodel

    from tokenloom.adapters import with_recipe

    config = llama3_debugmodel()
    model = config.model_spec.model
    rope = dataclasses.replace(model.first_attention.rope, dim=8)
    sizes = {"n_layers": 2, "dim": 16, "n_heads": 2, "hidden_dim": 32}
    model.layers = llama3._build_llama3_layers(fuse_qkv=True, rope=rope, attn_backend="flex", **sizes)
    model.dim = model.tok_embeddings.embedding_dim = model.norm.normalized_shape = model.lm_head.in_features = 16
    model.vocab_size = model.tok_embeddings.num_embeddings = model.lm_head.out_features = 32
    config.loss.loss_fn.global_vocab_size = 32
    config.loss.num_chunks = 2
    # With the usual small weights, attention would hardly show in the loss.
    config.optimizer = default_adamw(lr=0.05)
    config.hf_assets_path = "tokenizer"
    config.activation_checkpoint = None
    config.training.mixed_precision_param = "float32"
    config.training.disable_cuda_graphs = True
    config.training.seq_len, config.training.local_batch_size, config.training.steps = SEQ_LEN, 2, STEPS
    config.validator.freq, config.validator.steps = STEPS, -1
    config.checkpoint.interval = SAVED
    config.checkpoint.keep_latest_k = 0
    config.debug.seed = 0
    config.parallelism.spmd_backend = "partial_dtensor"  # the default needs a later torch than 2.13
    return with_recipe(config, "recipe.yaml", **KEYS)


def train(*flags, **keys):
    """Runs the trainer as torchtitan.train does. Returns it, and the rows and losses of each step."""
    from torchtitan.config import ConfigManager

    KEYS.clear()
    KEYS.update(keys)
    trainer = ConfigManager().parse_args(["--module=__main__", "--config=small_llama", *flags]).build()
    seen = {"rows": {}, "losses": {}, "validation": {}}
    prepare = trainer.post_dataloading_process

    def watch(inputs, labels):
        seen["rows"].setdefault(trainer.step, []).extend(zip(inputs["input"].tolist(), labels.tolist(), strict=True))
        return prepare(inputs, labels)

    trainer.post_dataloading_process = watch
    trainer.metrics_processor.log = lambda step, loss, *rest, **more: seen["losses"].update({step: loss})
    trainer.metrics_processor.log_validation = lambda loss, step: seen["validation"].update({step: loss})
    trainer.train()
    trainer.close()
    return trainer, seen


@torch.no_grad()
def loss_of_documents_alone(trainer, **keys):
    """The validation loss of the trainer's model, with each document in a row of its own."""
    (model,) = trainer.model_parts
    model._skip_lm_head = False
    total, targets = 0.0, 0
    for batch in tl.Loader("recipe.yaml", split="validation", format="padded", rank=0, world_size=1, **keys):
        positions = torch.arange(batch["input_ids"].shape[1]).repeat(len(batch["input_ids"]), 1)
        with trainer.train_context():
            logits = model(
                batch["input_ids"], positions=positions, attention_masks=model.get_attention_masks(positions)
            )
        total += torch.nn.functional.cross_entropy(
            logits.transpose(1, 2), batch["shift_labels"], reduction="sum"
        ).item()
        targets += batch.num_targets
    return total / targets


def run_rank(rank):
    warnings.simplefilter("ignore")
    torch.autograd.set_multithreading_enabled(False)
    torch.distributed.init_process_group("gloo", rank=rank, world_size=2, timeout=datetime.timedelta(minutes=2))
    found = {}
    saving = ["--dump_folder=saved", "--checkpoint.enable", "--validator.enable"]
    trainer, found["data"] = train(*saving)
    found["alone"] = loss_of_documents_alone(trainer)
    resuming = [*saving, f"--checkpoint.load_step={SAVED}", "--checkpoint.load_only"]
    for name, flags in PARALLEL.items():
        found[name] = train(*resuming, *flags)[1]
    found["growing"] = train("--training.steps=4", **GROWING)[1]
    trainer, found["longer"] = train("--training.steps=2", "--validator.enable", "--validator.freq=2", **LONGER)
    found["longer"]["alone"] = loss_of_documents_alone(trainer, **LONGER)
    trainer, found["blanked"] = train("--training.steps=2", **BLANKED)
    found["blanked"]["is_finite"] = all(one.to_local().isfinite().all() for one in trainer.model_parts[0].parameters())
    for name, (flags, keys, _) in MISTAKES.items():
        try:
            train(*flags, **keys)
        except tl.TokenloomError as error:
            found[name] = str(error)
    torch.save(found, f"rank-{rank}.pt")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    import titan_on_cpu  # noqa: F401

    # The ranks are forked, since importing takes as long as training.
    os.chdir(sys.argv[1])
    small_llama()
    torch.multiprocessing.start_processes(run_rank, nprocs=2, start_method="fork")
