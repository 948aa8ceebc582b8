"""Jobs whose memory could grow far past the size of their files, for the `growth` suite."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.stopwatch import Sample, Stopwatch
from benchmarks.workspace import Workspace

TOKENIZERS = {"BERT": "google-bert/bert-base-multilingual-cased", "XLM-R": "FacebookAI/xlm-roberta-base"}
SEQ_LENS = (32_768, 131_072)
TEXTS, CHATS = "c4_demo.jsonl", "fastchat_dummy_conversation.json"
EQUAL_TEXTS, EQUAL_TEXT = 30_000, "0123 text " * 1000
ARABIC_WORDS = 2_000_000  # of 10 bytes on average


def write_parquet(workspace: Workspace) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    pq.write_table(pa.table({"text": [EQUAL_TEXT] * EQUAL_TEXTS}), workspace.shared / "equal.parquet")


def write_arabic(workspace: Workspace) -> None:
    """Random words of Arabic letters, as one JSONL record, which takes more memory than a text file."""
    random = np.random.default_rng(0)
    letters = [chr(code) for code in (*range(0x627, 0x63B), *range(0x641, 0x64B))]
    words = ["".join(random.choice(letters, size)) for size in random.integers(2, 8, 50_000)]
    text = " ".join(random.choice(words, ARABIC_WORDS))
    (workspace.shared / "arabic.jsonl").write_text(json.dumps({"text": text}, ensure_ascii=False) + "\n", "utf-8")


def fetch_tokenizer(repository: str) -> Path | None:
    """Called before the trials, which have no network. None if the Hub cannot be reached."""
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, "tokenizer.json"))
    except OSError:
        return None


def prepare_file(workspace: Workspace, file: str, tokenizer: Path) -> int:
    from tokenloom import prepare

    sources = {"one": {"files": str(workspace.shared / file)}}
    recipe = workspace.recipe(tokenizer=str(tokenizer), cache_dir="cache", sources=sources)
    return prepare(recipe)["one"]["train"].num_tokens


def prepare_parquet(workspace: Workspace) -> Sample:
    with Stopwatch() as watch:
        tokens = prepare_file(workspace, "equal.parquet", workspace.gpt2)
    return watch.sample(tokens)


def prepare_arabic(workspace: Workspace, tokenizer: Path) -> Sample:
    with Stopwatch() as watch:
        tokens = prepare_file(workspace, "arabic.jsonl", tokenizer)
    return watch.sample(tokens)


def has_samples(workspace: Workspace) -> bool:
    return workspace.data is not None and all((workspace.data / name).is_file() for name in (TEXTS, CHATS))


def mix(workspace: Workspace, seq_len: int) -> dict[str, Any]:
    assert workspace.data is not None
    sources = {
        "web": {"files": str(workspace.data / TEXTS), "share": 0.9},
        "chat": {"files": str(workspace.data / CHATS), "share": 0.1},
    }
    return workspace.recipe(seq_len=seq_len, batch_size=8, steps="forever", sources=sources)


def seek(workspace: Workspace, seq_len: int) -> Sample:
    import tokenloom as tl

    with Stopwatch() as watch, tl.Loader(mix(workspace, seq_len), tensors="numpy") as loader:
        tokens = loader[1000]["input_ids"].size
    return watch.sample(tokens)


def jobs(workspace: Workspace) -> dict[str, tuple[Any, list[Any]]]:
    """For each job's name, its trial and its set-up."""
    found: dict[str, tuple[Any, list[Any]]] = {"equal texts in Parquet": (prepare_parquet, [write_parquet])}
    for name, repository in TOKENIZERS.items():
        if tokenizer := fetch_tokenizer(repository):
            found[f"Arabic, {name}"] = (partial(prepare_arabic, tokenizer=tokenizer), [write_arabic])
    if has_samples(workspace):
        compile_kernels = partial(seek, seq_len=2048)  # which also prepares the files
        for seq_len in SEQ_LENS:
            found[f"seek, rows of {seq_len}"] = (partial(seek, seq_len=seq_len), [compile_kernels])
    return found
