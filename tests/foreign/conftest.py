import json
from types import SimpleNamespace

import pytest
import yaml

from tokenloom.cli import main
from tokenloom.foreign import file


@pytest.fixture
def small_pieces(monkeypatch):
    """So that small files cross every edge that large ones do."""
    monkeypatch.setattr(file, "TOKENS_AT_ONCE", 20)
    monkeypatch.setattr(file, "ENTRIES_AT_ONCE", 5)


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs a command in the test's folder. A dict among the arguments is a recipe."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        for recipe in (argument for argument in arguments if isinstance(argument, dict)):
            (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
        capsys.readouterr()
        status = main(["recipe.yaml" if isinstance(argument, dict) else str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err, json=json.loads(out) if out[:1] == "{" else None)

    return run


@pytest.fixture
def text(tmp_path):
    """A recipe of text that we tokenize, in several shards."""
    lines = [json.dumps({"text": f"document {number} " + "ab" * (number % 23)}) for number in range(60)]
    (tmp_path / "web.jsonl").write_text("\n".join(lines))
    source = {"files": str(tmp_path / "web.jsonl")}
    return {"tokenizer": "bytes", "seq_len": 16, "batch_size": 4, "shard_bytes": 1024, "sources": {"web": source}}
