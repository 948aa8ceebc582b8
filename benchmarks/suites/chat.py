"""Conversations to a first packed batch with SmolLM2's tokenizer and template: all cores, a cold cache, imports aside.

The input is kto_en_demo.json without its labels, repeated as JSONL. Loading the tokenizer is timed. tokenloom also
finds the loss masks; TRL is spared that, and trains on every token.
"""

import importlib
import json
import os
import shutil
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.stopwatch import Sample, Stopwatch
from benchmarks.suite import PEAK_MEMORY, SECONDS, Contestant, Goal, Metric, Suite
from benchmarks.workspace import Workspace

FILE = "kto_en_demo.json"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COPIES = 100
# No conversation is longer, so neither side drops or cuts any.
SEQ_LEN = 8192
BATCH_SIZE = 8
# What the loader would otherwise import on its way, under the stopwatch.
LAZY_IMPORTS = ("fastokens", "filelock", "jinja2", "loky", "numba", "tokenizers")


def conversations_file(workspace: Workspace) -> Path:
    return workspace.shared / "conversations.jsonl"


def tokenizer_folder(workspace: Workspace) -> Path:
    return workspace.lasting / "smollm2"


def write_conversations(workspace: Workspace, copies: int = COPIES) -> None:
    """Each starts with the number of its copy, so no cache of documents can skip it. The words do repeat."""
    assert workspace.data is not None
    records = json.loads((workspace.data / FILE).read_bytes())
    with conversations_file(workspace).open("w", encoding="utf-8") as file:
        for copy in range(copies):
            for record in records:
                first, *others = record["messages"]
                messages = [first | {"content": f"Copy {copy}. {first['content']}"}, *others]
                file.write(json.dumps({"messages": messages}) + "\n")


def fetch_tokenizer(workspace: Workspace) -> None:
    """In the harness's own process, since trials and their set-up run offline."""
    from huggingface_hub import hf_hub_download

    tokenizer_folder(workspace).mkdir(parents=True, exist_ok=True)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(MODEL, name), tokenizer_folder(workspace) / name)


def with_tokenloom(workspace: Workspace) -> Sample:
    """Also checks that the template lost nothing, hashes each document, records origins and syncs to disk."""
    from tokenloom import Loader, prepare

    for module in LAZY_IMPORTS:
        importlib.import_module(module)
    recipe = {
        "tokenizer": str(tokenizer_folder(workspace)),
        "seq_len": SEQ_LEN,
        "batch_size": BATCH_SIZE,
        "cache_dir": str(Path("cache").resolve()),
        "sources": {"chat": {"files": str(conversations_file(workspace)), "overflow": "error"}},
    }
    with Stopwatch() as watch, Loader(recipe, format="hf", tensors="numpy") as loader:
        next(iter(loader))
    store = prepare(recipe)["chat"]["train"]
    return watch.sample(store.num_tokens, conversations=len(store))


def compile_kernels(workspace: Workspace) -> None:
    """numba compiles once for each installation, which is no part of preparing a corpus."""
    small = replace(workspace, shared=Path.cwd())
    write_conversations(small, copies=1)
    with_tokenloom(small)


def with_trl(workspace: Workspace, num_proc: int | None) -> Sample:
    """`SFTTrainer` with `packing=True`, which packs best-fit too, around a tiny model that is built beforehand."""
    # LitData brings a torchvision that may not fit a CPU build of torch, and transformers imports it if it is there.
    sys.modules["torchvision"] = None  # type: ignore[assignment]
    import datasets
    import pyarrow.compute
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
    from trl import SFTConfig, SFTTrainer

    datasets.disable_progress_bars()
    os.environ["TOKENIZERS_PARALLELISM"] = "false" if num_proc else "true"
    model = LlamaForCausalLM(
        LlamaConfig(vocab_size=49152, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)
    )
    settings = SFTConfig(
        "output",
        packing=True,
        max_length=SEQ_LEN,
        per_device_train_batch_size=BATCH_SIZE,
        dataset_num_proc=num_proc,
        use_cpu=True,
        bf16=False,
        report_to="none",
    )
    with Stopwatch() as watch:
        # AutoTokenizer leaves out this tokenizer's split at digits, and so gives other ids.
        tokenizer = PreTrainedTokenizerFast.from_pretrained(tokenizer_folder(workspace))
        records = datasets.Dataset.from_json(str(conversations_file(workspace)), cache_dir="cache")
        trainer = SFTTrainer(model, settings, train_dataset=records, processing_class=tokenizer)
        next(iter(trainer.get_train_dataloader()))
    lengths = pyarrow.compute.list_value_length(trainer.train_dataset.data["input_ids"])
    return watch.sample(pyarrow.compute.sum(lengths).as_py(), conversations=len(records))


def against_trl(
    workspace: Workspace, file: str, ours: Contestant, trl: Callable[..., Sample], unit: str, least: float
) -> Suite:
    """`trl` takes `num_proc`, and needs only the first of our set-ups. Both sides count a figure named `unit`."""
    peers = [
        Contestant(f"TRL, num_proc={num_proc}", partial(trl, num_proc=num_proc), ours.setup[:1])
        for num_proc in (None, workspace.cores)
    ]
    rate = Metric(f"{unit}/s", lambda _, sample: sample.figures[unit] / sample.seconds, max)
    found = workspace.data is not None and (workspace.data / file).is_file()
    if found:
        fetch_tokenizer(workspace)
    names = [peer.name for peer in peers]
    return Suite(
        contestants=[ours, *peers],
        metrics=[rate, SECONDS, PEAK_MEMORY],
        goals=[Goal("Speed against TRL at its best num_proc", ours.name, rate, "at least", least, names)],
        skipped=None if found else f"it needs {file}. Name the folder that has it with --data, or DATA= for make.",
    )


def build(workspace: Workspace) -> Suite:
    ours = Contestant("tokenloom", with_tokenloom, [write_conversations, compile_kernels])
    return against_trl(workspace, FILE, ours, with_trl, "conversations", least=15)
