"""The data of the trainer examples, from text that Python ships: pydoc's topics, mixed with chats about built-ins."""

import builtins
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

SEQ_LEN = 128


def summaries() -> dict[str, str]:
    """By the name of a built-in, the first line of its docstring, where that is short."""
    lines = {name: (getattr(builtins, name).__doc__ or "").split("\n")[0] for name in dir(builtins)}
    return {name: line for name, line in lines.items() if 0 < len(line) < 50 and not name.startswith("_")}


def recipe(folder: Path, steps: int) -> dict[str, Any]:
    paragraphs = [paragraph for text in topics.values() for paragraph in text.split("\n\n") if paragraph.strip()]
    chats = [
        {"messages": [{"role": "user", "content": f"{name}?"}, {"role": "assistant", "content": answer}]}
        for name, answer in summaries().items()
    ]
    return {
        "tokenizer": "bytes",
        "seq_len": SEQ_LEN,
        "batch_size": 8,
        "steps": steps,
        "cache_dir": folder / "cache",
        "sources": {
            "pydoc": {
                "records": [{"text": text} for text in paragraphs],
                "bos": True,
                "isolate": True,
                "holdout": 0.01,
            },
            "chat": {"records": chats, "share": 0.1},
        },
    }
