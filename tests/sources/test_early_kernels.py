"""A loader that has to prepare loads the kernels of its first batch meanwhile."""

import json
import runpy
import subprocess
import sys

import pytest
from numba.core import config

from tokenloom import Loader, compiled, prepare
from tokenloom.sources import open_run

LOADED_BY_FIRST_BATCH = """
import json, sys
from numba.core import event
from tokenloom import Loader

loader = Loader(json.loads(sys.argv[1]), tensors="numpy")
with event.install_recorder("numba:compiler_lock") as recorder:
    next(iter(loader))
print(len(recorder.buffer))
"""


@pytest.fixture
def define(tmp_path, monkeypatch):
    """Makes the only early kernel as a new process would, with numba's cache beside its file."""
    monkeypatch.setattr(config, "CACHE_DIR", "")
    path = tmp_path / "code.py"
    path.write_text("def double(number):\n    return 2 * number\n")

    def define():
        monkeypatch.setattr(compiled, "_early_kernels", [])
        return compiled.early_kernel(runpy.run_path(str(path), run_name="__main__")["double"])

    return define


@pytest.fixture
def recipe(tmp_path):
    path = tmp_path / "texts.jsonl"
    path.write_text("".join(json.dumps({"text": f"Document number {number}."}) + "\n" for number in range(50)))
    return {"tokenizer": "bytes", "seq_len": 8, "batch_size": 2, "sources": {"texts": {"files": str(path)}}}


def test_what_the_disk_has_is_loaded_and_nothing_is_compiled(define):
    first = define()
    compiled.load_early_kernels()
    assert not first.signatures
    assert first(2) == 4
    again = define()
    compiled.load_early_kernels()
    assert again.signatures == first.signatures and not again.stats.cache_misses


@pytest.mark.parametrize("ending", ["nbi", "nbc"])
def test_a_file_that_is_cut_short_stops_nothing(define, tmp_path, ending):
    define()(2)
    path = next(tmp_path.rglob(f"*.{ending}"))
    path.write_bytes(path.read_bytes()[:30])
    again = define()
    compiled.load_early_kernels()
    assert again(3) == 6


def test_only_a_loader_that_prepares_loads_them(recipe, monkeypatch, tmp_path):
    calls = []
    monkeypatch.setattr(open_run, "load_early_kernels", lambda: calls.append("loaded"))
    prepare(recipe)
    Loader(recipe, tensors="numpy").close()
    assert not calls
    Loader(recipe, tensors="numpy", cache_dir=str(tmp_path / "empty")).close()
    assert calls == ["loaded"]


@pytest.mark.slow
def test_the_first_batch_then_needs_no_other_kernel(recipe, tmp_path):
    with Loader(recipe, tensors="numpy") as loader:  # fills numba's cache
        next(iter(loader))
    cold = json.dumps(recipe | {"cache_dir": str(tmp_path / "empty")})
    assert subprocess.check_output([sys.executable, "-c", LOADED_BY_FIRST_BATCH, cold], text=True).strip() == "0"
