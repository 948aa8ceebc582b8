"""Pickles a user's tokenizer for worker processes, and tries it in one. No such pickle is ever stored."""

import contextlib
import copyreg
import functools
import os
import pickle
import subprocess
import sys
import threading
from typing import Any

from tokenloom.errors import TokenloomError
from tokenloom.user_code.source_files import is_library_file

_PROBES = ("the cat sat on the mat", "Hello, world. It is 1 or 2.\n", "a b c", "abc", "ACGT", "0 1 2", "01")
_OTHER_IDS = 86
"""The exit status of a trial in which the tokenizer ran, and differed."""
_TRIAL_SECONDS = 120
_CACHED_FUNCTION: Any = type(functools.cache(len))
_packing = threading.Lock()


def pack(value: object) -> bytes | None:
    """A pickle that has the code of the user's own modules in it, or None if there can be none."""
    import cloudpickle  # type: ignore[import-untyped, unused-ignore]

    with _packing, contextlib.ExitStack() as stack:
        registered = set(cloudpickle.list_registry_pickle_by_value())
        for name, module in list(sys.modules.items()):
            names = getattr(module, "__dict__", {})
            file = names.get("__file__")
            is_users = isinstance(file, str) and file.endswith(".py") and not is_library_file(file)
            if is_users and names.get("__name__") == name and name not in registered:
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        if _CACHED_FUNCTION not in copyreg.dispatch_table:
            copyreg.pickle(_CACHED_FUNCTION, _reduce_cached)
            stack.callback(copyreg.dispatch_table.pop, _CACHED_FUNCTION)
        try:
            return bytes(cloudpickle.dumps(value))
        except Exception:  # a user's object can fail in any way
            return None


def _reduce_cached(function: Any) -> Any:
    """A function under `lru_cache` is otherwise pickled by its name, which another process may not know."""
    code = getattr(function.__wrapped__, "__code__", None)
    if code is None or is_library_file(code.co_filename):
        return function.__reduce__()
    return _cached, (function.__wrapped__, function.cache_parameters())


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def probe(tokenizer: Any) -> list[list[int] | None]:
    """The ids of a few texts, and None for each that it cannot take."""
    found: list[list[int] | None] = []
    for text in _PROBES:
        try:
            found.append(list(map(int, tokenizer.encode(text))))
        except Exception:  # a user's object can fail in any way
            found.append(None)
    return found


def runs_elsewhere(name: str, packed: bytes, expected: list[list[int] | None]) -> bool:
    """Whether a new process can unpickle the tokenizer. Raises if it gives other ids there than `expected`."""
    try:
        trial = subprocess.run(
            [sys.executable, "-c", f"import {__name__} as shipping; shipping.run_trial()"],
            input=pickle.dumps((packed, expected)),
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            capture_output=True,
            timeout=_TRIAL_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired):
        return False
    if trial.returncode == _OTHER_IDS:
        raise TokenloomError(
            f"{name}.encode is not deterministic: it gives other ids in another process. Python's hash() of a text "
            "and the order of a set differ in each, so use zlib.crc32 or sorted(), and turn off any sampling."
        )
    return trial.returncode == 0


def run_trial() -> None:
    """The new process's side of `runs_elsewhere`."""
    packed, expected = pickle.load(sys.stdin.buffer)
    found = probe(pickle.loads(packed).function.func.tokenizer)
    if any(None not in pair and pair[0] != pair[1] for pair in zip(found, expected, strict=True)):
        sys.exit(_OTHER_IDS)
    sys.exit(found != expected)
