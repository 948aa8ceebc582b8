"""The data of the preference examples: a built-in's own summary is preferred to the same words in capitals."""

from pathlib import Path
from typing import Any

from offline_recipe import SEQ_LEN, summaries


def pairs_recipe(folder: Path, steps: int, **source: Any) -> dict[str, Any]:
    records = [
        {"prompt": f"{name}?", "chosen": answer, "rejected": answer.upper(), "margin": len(answer) / 50}
        for name, answer in summaries().items()
    ]
    return {
        "tokenizer": "bytes",
        "seq_len": SEQ_LEN,
        "batch_size": 8,
        "steps": steps,
        "cache_dir": folder / "cache",
        "sources": {"pairs": {"records": records, "kind": "pairs", "holdout": 0.2} | source},
    }
