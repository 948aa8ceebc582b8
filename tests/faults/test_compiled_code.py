"""Kernels run whatever happens to numba's cache, and Ctrl-C while one compiles is a KeyboardInterrupt."""

import errno
import os
import runpy
import signal

import pytest
from llvmlite import binding
from numba.core import caching, config

from tokenloom.compiled import kernel


@pytest.fixture
def define(tmp_path, monkeypatch):
    """Makes a kernel as a new process would, with numba's cache beside its file."""
    monkeypatch.setattr(config, "CACHE_DIR", "")
    path = tmp_path / "code.py"

    def define(result):
        source = f"def answer():\n    return {result}\n"
        if not path.exists() or path.read_text() != source:
            path.write_text(source)
        return kernel(runpy.run_path(str(path), run_name="__main__")["answer"])

    return define


@pytest.mark.parametrize("part", ["_save_index", "_save_data"])
def test_a_failed_write_stops_nothing_and_leaves_no_old_code_in_use(define, monkeypatch, part):
    def full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    assert define(1)() == 1
    with monkeypatch.context() as patch:
        patch.setattr(caching.IndexDataCacheFile, part, full)
        assert define(22)() == 22
    assert define(22)() == 22


@pytest.mark.parametrize("ending", ["nbi", "nbc"])
def test_a_file_that_is_cut_short_is_written_again(define, tmp_path, ending):
    define(1)()
    path = next(tmp_path.rglob(f"*.{ending}"))
    path.write_bytes(path.read_bytes()[:30])
    assert define(1)() == 1
    again = define(1)
    assert again() == 1 and again.stats.cache_hits


def test_ctrl_c_inside_a_callback_of_llvm_is_not_lost(define, monkeypatch):
    find = binding.ExecutionEngine._find_module_ptr

    def interrupted(*arguments):
        signal.raise_signal(signal.SIGINT)
        return find(*arguments)

    answer, usual = define(1), signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(binding.ExecutionEngine, "_find_module_ptr", interrupted)
            answer()
        assert answer() == 1 and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, usual)
