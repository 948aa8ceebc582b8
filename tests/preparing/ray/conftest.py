import json
import random

import pytest
import yaml

from tokenloom.cli import main


@pytest.fixture
def run(capsys):
    """Runs `tokenloom prepare` in this process: its status, its JSON if it printed any, and its stderr."""

    def run(*arguments):
        capsys.readouterr()
        status = main(["prepare", *map(str, arguments), "--json"])
        out, err = capsys.readouterr()
        return status, out and json.loads(out), err

    return run


@pytest.fixture
def make_recipe(tmp_path):
    def make(sources, **keys):
        (tmp_path / "recipe.yaml").write_text(yaml.safe_dump({"tokenizer": "bytes", "sources": sources} | keys))
        return tmp_path / "recipe.yaml"

    return make


@pytest.fixture
def corpus(tmp_path, make_recipe):
    """A recipe with a file of several portions, a task of several shards, copies, every selection, and chats."""
    import gzip

    from corpora import jsonl, sentences

    documents = sentences(600)
    jsonl(tmp_path / "web/a.jsonl", documents)
    copies = jsonl(tmp_path / "copies.jsonl", random.Random(0).choices(documents, k=200) + sentences(100, 1))
    (tmp_path / "web/b.jsonl.gz").write_bytes(gzip.compress(copies.read_bytes()))
    turns = [[{"role": "user", "content": text}, {"role": "assistant", "content": text[::-1]}] for text in documents]
    jsonl(tmp_path / "chat.jsonl", [{"messages": messages} for messages in turns[:60]])
    web = {"files": "web", "dedupe": True, "holdout": 0.1, "sample": 400}
    return make_recipe({"web": web, "chat": {"files": "chat.jsonl"}}, shard_bytes=4000)


@pytest.fixture
def contents():
    """Every file of the shards and stores in a cache, which is a folder or a URL."""
    import fsspec

    def contents(cache):
        system, root = fsspec.url_to_fs(str(cache))
        system.invalidate_cache()
        paths = [path for area in ("shards", "stores") for path in system.find(f"{root}/{area}")]
        assert paths
        return {path[len(root) :]: data for path, data in system.cat(paths).items()}

    return contents
