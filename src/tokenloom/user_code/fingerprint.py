"""Names a user's function or object by what it would do, so that what it made can be cached."""

import contextlib
import dis
import functools
import importlib.util
import inspect
import os
import re
import sys
import sysconfig
import threading
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import xxhash

from tokenloom.errors import TokenloomError
from tokenloom.user_code import tallies

_LIBRARIES = tuple({sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")})
_PLAIN = (type(None), type(...), bool, int, float, complex, str, bytes, range, slice, re.Pattern, np.dtype, os.PathLike)
_IDLE = (type(threading.Lock()), type(threading.RLock()), types.MemberDescriptorType, types.GetSetDescriptorType)
# For the hash of a thing that changed itself while it ran for us, the hash that it had before.
_BEFORE_USE: dict[str, str] = {}


def fingerprint(thing: object, key: str) -> str:
    """Its own `fingerprint` attribute if it has one. Else a hash of its code, all that this refers to, and its data.

    Installed libraries count by name and version, and a torch module by its weights. Counters and logs that the code
    only adds to do not count. `key` is for messages.
    """
    hasher = _Hasher()
    hasher.walk(thing)
    if ignored := tallies.tallies(hasher.codes):
        hasher = _Hasher(ignored)
        hasher.walk(thing)
    for kind in hasher.unhashable:
        raise TokenloomError(
            f"{key}: a {kind} in it cannot be hashed, so a cached result could go stale unseen. "
            'Give it an attribute such as fingerprint = "v1", and change that whenever its results change.'
        )
    found = hasher.hash.hexdigest()
    return _BEFORE_USE.get(found, found)


@contextlib.contextmanager
def in_use(thing: object, key: str) -> Iterator[None]:
    """What the thing does to itself inside the block, such as filling a memo, leaves its fingerprint as it was."""
    before = fingerprint(thing, key)
    try:
        yield
    finally:
        with contextlib.suppress(TokenloomError):
            if (after := fingerprint(thing, key)) != before:
                _BEFORE_USE[after] = before


def torch_modules(thing: object) -> list[Any]:
    """Those that it is, holds or refers to, parents before their children."""
    finder = _Hasher(data=False)
    finder.walk(thing)
    return finder.modules


def _is_library(file: str) -> bool:
    return file.startswith((*_LIBRARIES, "<frozen")) or not {"site-packages", "dist-packages"}.isdisjoint(
        file.split(os.sep)
    )


def _is_installed(thing: Any) -> bool:
    if isinstance(thing, types.FunctionType):  # a decorator's wrapper takes the __module__ of what it wraps
        return _is_library(thing.__code__.co_filename)
    module = thing if isinstance(thing, types.ModuleType) else sys.modules.get(getattr(thing, "__module__", "") or "")
    if module is None or module.__name__ == "__main__":
        return False
    file = vars(module).get("__file__") or next(iter(vars(module).get("__path__") or ()), None)
    return _is_library(file) if file else module.__name__.partition(".")[0] in sys.stdlib_module_names


class _Hasher:
    """Without `data` it only looks for torch modules, also behind a `fingerprint` attribute."""

    def __init__(self, ignored: frozenset[str] = frozenset(), data: bool = True) -> None:
        self.hash, self._ignored, self._data = xxhash.xxh3_128(), ignored, data
        self.codes: list[types.CodeType] = []
        self.modules: list[Any] = []
        self.unhashable: list[str] = []
        self._seen: dict[int, tuple[int, object]] = {}

    def walk(self, thing: object) -> None:
        try:
            self._add(thing)
        except RecursionError:
            self.unhashable.append(type(thing).__name__)

    def _note(self, *parts: object) -> None:
        self.hash.update(repr(parts).encode(errors="backslashreplace"))

    def _add(self, thing: Any) -> None:
        if isinstance(thing, _PLAIN) or type(thing).__name__ in ("dtype", "device"):
            self._note(thing)
        elif isinstance(thing, tuple):
            self._each("tuple", thing)
        elif id(thing) in self._seen:
            self._note("again", self._seen[id(thing)][0])
        elif not isinstance(thing, _IDLE):
            self._seen[id(thing)] = len(self._seen), thing  # held, so that its id is not used again
            self._add_new(thing)

    def _each(self, label: str, things: Any) -> None:
        self._note(label, len(things))
        for thing in things:
            self._add(thing)

    def _add_named(self, values: Mapping[str, Any], names: tuple[str, ...] = ()) -> None:
        """Variables or attributes. Of a module among them, only `names` count."""
        for name, value in list(values.items()):
            if name not in self._ignored or not isinstance(value, tallies.KINDS):
                self._note(name)
                self._add_import(value, names) if isinstance(value, types.ModuleType) else self._add(value)

    def _add_new(self, thing: Any) -> None:
        torch = sys.modules.get("torch")
        if isinstance(thing, types.ModuleType):
            self._add_import(thing, tuple(name for name in vars(thing) if not name.startswith("__")))
        elif self._data and isinstance(getattr(thing, "fingerprint", None), str | bytes | int):
            self._note("own", thing.fingerprint)
        elif isinstance(thing, list | set | frozenset):
            self._each("items", thing if isinstance(thing, list) else sorted(thing, key=repr))
        elif isinstance(thing, Mapping) and _is_installed(type(thing)):
            self._each("map", [*thing.items(), getattr(thing, "default_factory", None)])
        elif isinstance(thing, np.ndarray | np.generic):
            self._note(thing.dtype.str, thing.shape)
            if thing.dtype.hasobject:
                self._add(thing.tolist())
            elif self._data:
                self.hash.update(np.ascontiguousarray(thing).reshape(-1).view(np.uint8).data)
        elif torch and isinstance(thing, torch.Tensor):
            self._note(str(thing.dtype), tuple(thing.shape))
            if self._data:
                self.hash.update(thing.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy())
        elif torch and isinstance(thing, torch.nn.Module):
            self._add_module(thing, vars(torch.nn.Module()))
        elif type(thing).__module__ == "unittest.mock" and (spied := _spied(thing)) is not None:
            self._add(spied)
        elif isinstance(thing, functools.partial):
            self._add((thing.func, thing.args, thing.keywords))
        elif isinstance(thing, types.MethodType | types.BuiltinMethodType):
            self._add((getattr(thing, "__func__", thing.__name__), thing.__self__))
        elif isinstance(thing, types.CodeType):
            self.codes.append(thing)
            self._add((thing.co_code, thing.co_consts, thing.co_names))
        elif isinstance(thing, types.FunctionType):
            self._add_function(thing)
        elif isinstance(thing, type):
            self._add_class(thing)
        elif isinstance(thing, staticmethod | classmethod | property):
            self._add(thing.fget if isinstance(thing, property) else thing.__func__)
        elif "__wrapped__" in getattr(thing, "__dict__", ()) and _is_installed(type(thing)):  # lru_cache, numba
            self._add((type(thing), thing.__wrapped__))
        elif hasattr(type(thing), "backend_tokenizer"):  # its truncation and padding change with each call
            parts = msgspec.json.decode(thing.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
            self._note(msgspec.json.encode(parts, order="deterministic"), thing.model_max_length)
        else:
            self._add_object(thing)

    def _add_object(self, thing: Any) -> None:
        try:
            reduced = thing.__reduce_ex__(2)
        except Exception:  # pickling fails in many ways
            self.unhashable.append(type(thing).__name__)
            return
        if isinstance(reduced, str):
            self._add((type(thing), reduced))
            return
        make, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
        self._add((type(thing), make, arguments, list(items or ()), list(pairs or ())))
        self._add_named(state) if type(state) is dict else self._add(state)

    def _add_module(self, module: Any, usual: dict[str, Any]) -> None:
        """By its weights, classes and settings: not by its mode, its device, its hooks or where it was loaded from."""
        self.modules.append(module)
        if _is_installed(type(module)):
            config = vars(module).get("config")
            settings = config.to_dict() if config is not None and hasattr(config, "to_dict") else {}
            kept = sorted((k, repr(v)) for k, v in settings.items() if k[0] != "_" and k != "transformers_version")
            self._note(type(module).__qualname__, module.extra_repr(), kept)
        else:
            self._add(type(module))
            self._add_named({name: value for name, value in vars(module).items() if name not in usual})
        for parts in (module._parameters, module._buffers, module._modules):
            self._add_named(parts)

    def _add_library(self, module: str, name: str) -> None:
        self._note(module, name, str(getattr(sys.modules.get(module.partition(".")[0]), "__version__", None)))

    def _add_import(self, module: types.ModuleType, names: tuple[str, ...]) -> None:
        if _is_installed(module):
            self._add_library(module.__name__, "")
        else:
            used = {name: vars(module)[name] for name in names if name in vars(module)}
            self._add_named(used, tuple(name for name in names if not inspect.ismodule(used.get(name))))

    def _add_class(self, kind: type) -> None:
        if _is_installed(kind):
            self._add_library(kind.__module__, kind.__qualname__)
            return
        self._add(kind.__bases__)
        own = vars(kind).items()
        self._add_named({k: v for k, v in own if inspect.isfunction(v) or not k.startswith(("__", "_abc_"))})

    def _add_function(self, function: types.FunctionType) -> None:
        code, referred = function.__code__, {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # not assigned yet
                referred[name] = cell.cell_contents
        if _is_installed(function):
            self._add_library(function.__globals__.get("__name__", ""), code.co_qualname)
            wrapped = getattr(function, "__wrapped__", None)
            self._add_named(referred) if wrapped is None else self._add(wrapped)
            return
        steps = [step for inner in _nested(code) for step in dis.get_instructions(inner)]
        for step in steps:
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval in function.__globals__:
                referred[step.argval] = function.__globals__[step.argval]
            elif step.opname == "IMPORT_NAME":
                self._note(_own_source(step.argval))
        self._add((code, function.__defaults__, function.__kwdefaults__))
        self._add_named(referred, tuple(dict.fromkeys(name for inner in _nested(code) for name in inner.co_names)))
        self._add_named(vars(function))


def _spied(mock: Any) -> Any:
    """What a `unittest.mock` object hands its calls on to, if anything."""
    return getattr(mock, "side_effect", None) or getattr(mock, "_mock_wraps", None)


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _own_source(name: str) -> bytes | None:
    """Of a module that is imported inside a function, and so may not be loaded yet. None for a library's."""
    with contextlib.suppress(ImportError, ValueError, OSError):
        for part in (name.partition(".")[0], name):
            spec = importlib.util.find_spec(part)
            if spec is None or (spec.origin and (not spec.has_location or _is_library(spec.origin))):
                return None
        return Path(spec.origin).read_bytes() if spec and spec.origin else None
    return None
