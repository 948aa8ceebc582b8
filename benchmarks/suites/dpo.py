"""Raw pairs to the first batch of a DPOTrainer, with SmolLM2's tokenizer and template: all cores, a cold cache.

The input is dpo_en_demo.json as JSONL with roles and contents, repeated. Loading the tokenizer and making the trainer
are timed, and imports are not. Both sides make the same DPOTrainer around tiny models that are built beforehand.
"""

import importlib
import json
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.stopwatch import Sample, Stopwatch
from benchmarks.suite import Contestant, Suite
from benchmarks.suites.chat import LAZY_IMPORTS, against_trl, tokenizer_folder
from benchmarks.workspace import Workspace

FILE = "dpo_en_demo.json"
COPIES = 40
# No side is longer, so neither contestant drops or cuts any.
SEQ_LEN = 8192
BATCH_SIZE = 8
ROLES = {"system": "system", "human": "user", "gpt": "assistant"}


def pairs_file(workspace: Workspace) -> Path:
    return workspace.shared / "pairs.jsonl"


def message(turn: dict[str, str]) -> dict[str, str]:
    return {"role": ROLES[turn["from"]], "content": turn["value"]}


def write_pairs(workspace: Workspace, copies: int = COPIES) -> None:
    """Each starts with the number of its copy, so no cache of documents can skip it. The words do repeat."""
    assert workspace.data is not None
    records = json.loads((workspace.data / FILE).read_bytes())
    with pairs_file(workspace).open("w", encoding="utf-8") as file:
        for copy in range(copies):
            for record in records:
                prompt = [message(turn) for turn in record["conversations"]]
                prompt[0]["content"] = f"Copy {copy}. {prompt[0]['content']}"
                sides = {side: [message(record[side])] for side in ("chosen", "rejected")}
                file.write(json.dumps({"prompt": prompt} | sides) + "\n")


def trainer_arguments(**settings: Any) -> dict[str, Any]:
    # LitData brings a torchvision that may not fit a CPU build of torch, and transformers imports it if it is there.
    sys.modules["torchvision"] = None  # type: ignore[assignment]
    from transformers import LlamaConfig, LlamaForCausalLM
    from trl import DPOConfig

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    models = {name: LlamaForCausalLM(LlamaConfig(vocab_size=49152, **sizes)) for name in ("model", "ref_model")}
    settings |= {"max_length": SEQ_LEN, "per_device_train_batch_size": BATCH_SIZE, "num_train_epochs": 1}
    return models | {"args": DPOConfig("output", use_cpu=True, bf16=False, report_to="none", **settings)}


def with_tokenloom(workspace: Workspace) -> Sample:
    """Also checks that the template lost nothing, hashes each pair, records origins and syncs to disk."""
    arguments = trainer_arguments()
    from transformers import PreTrainedTokenizerFast
    from trl import DPOTrainer

    from tokenloom import Loader, prepare
    from tokenloom.adapters import with_loader

    for module in LAZY_IMPORTS:
        importlib.import_module(module)
    adapted = with_loader(DPOTrainer)
    recipe = {
        "tokenizer": str(tokenizer_folder(workspace)),
        "seq_len": SEQ_LEN,
        "batch_size": BATCH_SIZE,
        "cache_dir": str(Path("cache").resolve()),
        "sources": {"pairs": {"files": str(pairs_file(workspace)), "kind": "pairs", "overflow": "error"}},
    }
    with Stopwatch() as watch, Loader(recipe) as loader:
        tokenizer = PreTrainedTokenizerFast.from_pretrained(tokenizer_folder(workspace))
        trainer = adapted(**arguments, train_dataset=loader, processing_class=tokenizer)
        next(iter(trainer.get_train_dataloader()))
    store = prepare(recipe)["pairs"]["train"]
    return watch.sample(store.num_tokens, pairs=len(store))


def compile_kernels(workspace: Workspace) -> None:
    """numba compiles once for each installation, which is no part of preparing a corpus."""
    small = replace(workspace, shared=Path.cwd())
    write_pairs(small, copies=1)
    with_tokenloom(small)


def with_trl(workspace: Workspace, num_proc: int | None) -> Sample:
    arguments = trainer_arguments(dataset_num_proc=num_proc)
    import datasets
    import pyarrow.compute
    from transformers import PreTrainedTokenizerFast
    from trl import DPOTrainer

    datasets.disable_progress_bars()
    os.environ["TOKENIZERS_PARALLELISM"] = "false" if num_proc else "true"
    with Stopwatch() as watch:
        tokenizer = PreTrainedTokenizerFast.from_pretrained(tokenizer_folder(workspace))
        records = datasets.Dataset.from_json(str(pairs_file(workspace)), cache_dir="cache")
        trainer = DPOTrainer(**arguments, train_dataset=records, processing_class=tokenizer)
        next(iter(trainer.get_train_dataloader()))
    parts = ("prompt_ids", "chosen_ids", "prompt_ids", "rejected_ids")
    lengths = (pyarrow.compute.list_value_length(trainer.train_dataset.data[part]) for part in parts)
    return watch.sample(sum(pyarrow.compute.sum(one).as_py() for one in lengths), pairs=len(records))


def build(workspace: Workspace) -> Suite:
    ours = Contestant("tokenloom", with_tokenloom, [write_pairs, compile_kernels])
    return against_trl(workspace, FILE, ours, with_trl, "pairs", least=8)
