"""A loader that meets Ctrl-C or a fork at any moment goes on with the same batches."""

import gc
import inspect
import itertools
import sys

import pytest
from counting import plain
from faults import forks
from faults.children import in_new_python

import tokenloom as tl

TEXTS = [{"text": "word " * (n % 7 + 1) + str(n)} for n in range(40)]
CHATS = [{"prompt": f"Say {n}", "completion": "so " * (n % 5 + 1)} for n in range(40)]
SOURCES = {
    "text": {"a": {"records": TEXTS, "layout": "pack"}},
    "chat": {"a": {"records": CHATS}},
    "pairs": {"a": {"records": [{"prompt": f"Say {n}", "chosen": "so", "rejected": "no"} for n in range(40)]}},
    "choices": {"a": {"records": [{"question": f"{n}?", "choices": ["so", "no"], "answer": 0} for n in range(40)]}},
    "a mix": {"a": {"records": TEXTS, "isolate": True}, "b": {"records": CHATS, "share": 0.5}},
}


def interrupted_at(moment, function):
    """Raises as Ctrl-C does, on entering that Python function. False if there are fewer."""
    calls = itertools.count()

    def watch(frame, event, argument):
        # Python ignores what a generator raises while it is collected.
        if event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR and next(calls) == moment:
            raise KeyboardInterrupt

    sys.setprofile(watch)
    try:
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    assert next(calls) <= moment, "the interrupt was swallowed"
    return False


@pytest.mark.filterwarnings("ignore:.*is repeated")
@pytest.mark.parametrize(
    ("kind", "format"), [*((kind, "shifted") for kind in SOURCES), ("chat", "hf"), ("chat", "flat"), ("chat", "padded")]
)
def test_ctrl_c_at_any_call_is_a_keyboard_interrupt_and_changes_no_batch(kind, format, no_collector):
    keys = {"tokenizer": "bytes", "seq_len": 128, "batch_size": 2, "steps": 999, "sources": SOURCES[kind]}
    loader = tl.Loader(keys, format=format, tensors="numpy")
    expected = plain(loader[0])
    for moment in itertools.count():
        loader[20], loader[40]  # so that step 0 is planned again
        if not interrupted_at(moment, lambda: loader[0]):
            break
        assert plain(loader[0]) == expected
    assert moment > 50


@pytest.fixture
def no_collector():
    """It would run the finalizers of other tests' objects, and Python ignores what those raise."""
    gc.disable()
    yield
    gc.enable()


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_a_fork_hangs_neither_the_child_nor_the_parent(tmp_path):
    found = in_new_python(forks.all_forks, tmp_path)
    assert found == dict.fromkeys(["during a prefetch", "during a compilation", "between two locks"], 0)
