import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml


@pytest.fixture
def write(tmp_path):
    """Writes texts as a JSONL file."""

    def write(name, texts):
        (tmp_path / name).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        return name

    return write


@pytest.fixture
def make_recipe(tmp_path):
    def make(sources, name="recipe.yaml", **keys):
        keys = {"tokenizer": "bytes", "seq_len": 32, "batch_size": 2, "sources": sources} | keys
        (tmp_path / name).write_text(yaml.safe_dump(keys))
        return name

    return make


@pytest.fixture
def web(write, make_recipe):
    """A recipe of two files, so of two shards, with a holdout."""
    files = [write(f"{name}.jsonl", [f"{name} document {number}" for number in range(20)]) for name in "ab"]
    return make_recipe({"web": {"files": files, "holdout": 0.2}})


@pytest.fixture
def flip():
    def flip(path: Path, at: int = -1, bits: int = 1):
        data = bytearray(path.read_bytes())
        data[at] ^= bits
        path.write_bytes(data)

    return flip


@pytest.fixture
def job(tmp_path):
    """Runs code in a second process until it calls pause(). Writing a line lets it go on."""

    @contextmanager
    def job(code):
        start = "import tokenloom as tl\ndef pause():\n    print('paused', flush=True)\n    input()\n"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-c", start + code], cwd=tmp_path, text=True, **pipes) as process:
            try:
                assert process.stdout.readline() == "paused\n"
                yield process
            finally:
                process.kill()

    return job
