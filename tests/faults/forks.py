"""Forks while another thread is at work. Each scene gives its child's status, and an alarm ends one that hangs."""

import signal
import threading
import time

from counting import served
from faults.children import fork

import tokenloom as tl
from tokenloom.batch import prefetch
from tokenloom.compiled import inlined
from tokenloom.forks import fork_safe_lock

_PAUSE, _HANG = 0.05, 20


def _in_child(function):
    def run():
        signal.alarm(_HANG)
        return function()

    return fork(run)()["status"]


def _during_a_prefetch():
    keys = {"tokenizer": "bytes", "seq_len": 8, "batch_size": 2, "steps": 5, "sources": {"a": {"records": ["abc"] * 9}}}
    expected = served(tl.Loader(keys, tensors="numpy"))
    loader, ahead = tl.Loader(keys, tensors="numpy"), threading.Event()
    make, half_done = loader.cursor.builder.build, set()

    def slowly(step):
        if step:
            half_done.add(step)
            ahead.set()
            time.sleep(_PAUSE)
            half_done.discard(step)
        return make(step)

    loader.cursor.builder.build, prefetch.AWAY_SECONDS = slowly, -1
    batches = iter(loader)
    next(batches)
    ahead.wait()
    status = _in_child(lambda: bool(half_done) or served(batches) != expected[1:])
    assert served(batches) == expected[1:]
    return status


def _during_a_compilation():
    from numba.core.compiler_lock import global_compiler_lock

    begun = threading.Event()

    def compile_slowly():
        with global_compiler_lock:
            begun.set()
            time.sleep(_PAUSE)

    threading.Thread(target=compile_slowly).start()
    begun.wait()
    return _in_child(lambda: inlined(lambda: 0)())


def _between_two_locks():
    """The fork cannot know which of two locks a thread takes first."""
    locks, status = [fork_safe_lock(), fork_safe_lock()], 0

    def nested(outer, inner, begun):
        with outer:
            begun.set()
            time.sleep(_PAUSE)
            with inner:
                pass

    for order in (locks, locks[::-1]):
        threading.Thread(target=nested, args=(*order, begun := threading.Event())).start()
        begun.wait()
        status |= _in_child(lambda: any(lock.locked() for lock in locks))
    return status


def all_forks():
    found = {"during a prefetch": _during_a_prefetch(), "during a compilation": _during_a_compilation()}
    signal.alarm(_HANG)
    return found | {"between two locks": _between_two_locks()}
