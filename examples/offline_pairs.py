"""The data of the preference examples: a built-in's own summary is preferred to the same words in capitals."""

import builtins
from pathlib import Path
from typing import Any

from offline_recipe import SEQ_LEN


def pairs_recipe(folder: Path, steps: int, **source: Any) -> dict[str, Any]:
    answers = {name: (getattr(builtins, name).__doc__ or "").split("\n")[0] for name in dir(builtins)}
    records = [
        {"prompt": f"{name}?", "chosen": answer, "rejected": answer.upper(), "margin": len(answer) / 50}
        for name, answer in answers.items()
        if 0 < len(answer) < 50 and not name.startswith("_")
    ]
    return {
        "tokenizer": "bytes",
        "seq_len": SEQ_LEN,
        "batch_size": 8,
        "steps": steps,
        "cache_dir": folder / "cache",
        "sources": {"pairs": {"records": records, "kind": "pairs", "holdout": 0.2} | source},
    }
