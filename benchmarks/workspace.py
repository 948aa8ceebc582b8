"""The files that a trial may use."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Workspace:
    corpus: Path
    """JSONL with a `text` field."""
    data: Path | None
    """A folder of real sample data, if one was given."""
    gpt2: Path
    """A folder with the tokenizer's files."""
    shared: Path
    """Where set-up writes. It lasts as long as the suite."""
    lasting: Path
    """Where set-up writes what several suites need. It lasts as long as the run."""
    cores: int

    def recipe(self, **overrides: Any) -> dict[str, Any]:
        """The corpus as GPT-2 tokens in batches of 32 x 2048, with a cache that the suite's trials share."""
        return {
            "tokenizer": str(self.gpt2),
            "seq_len": 2048,
            "batch_size": 32,
            "cache_dir": str(self.shared / "tokenloom"),
            "sources": {"corpus": {"files": str(self.corpus)}},
        } | overrides
