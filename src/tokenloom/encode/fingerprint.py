"""Names a user's function or object by what it would do, so that what it made can be cached."""

import functools
import hashlib
import os
import re
import sys
import sysconfig
import types
from collections.abc import Mapping
from typing import Any

import numpy as np

from tokenloom.errors import TokenloomError

_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_PLAIN = (type(None), type(...), bool, int, float, complex, str, bytes, range, slice, re.Pattern, np.dtype, os.PathLike)


def fingerprint(thing: object, key: str) -> str:
    """Its own `fingerprint` attribute if it has one. Else a hash of its code, all that the code refers to, and its data.

    Installed libraries count by name and version, and a torch module by its weights. `key` is for messages.
    """
    hasher = _Hasher(key)
    try:
        hasher.add(thing)
    except RecursionError:
        raise hasher.refusal(thing) from None
    return hasher.hash.hexdigest()[:32]


def _is_installed(thing: Any) -> bool:
    module = thing if isinstance(thing, types.ModuleType) else sys.modules.get(getattr(thing, "__module__", "") or "")
    if module is None or module.__name__ == "__main__":
        return False
    return str(getattr(module, "__file__", None) or _INSTALLED[0]).startswith(_INSTALLED)


class _Hasher:
    def __init__(self, key: str) -> None:
        self.hash, self._key = hashlib.sha256(), key
        self._seen: dict[int, tuple[int, object]] = {}

    def refusal(self, thing: object) -> TokenloomError:
        return TokenloomError(
            f"{self._key}: a {type(thing).__name__} in it cannot be hashed, so a cached result could go stale unseen. "
            'Give it an attribute such as fingerprint = "v1", and change that whenever its results change.'
        )

    def _note(self, *parts: object) -> None:
        self.hash.update(repr(parts).encode(errors="backslashreplace"))

    def add(self, thing: Any) -> None:
        if isinstance(thing, _PLAIN) or type(thing).__name__ in ("dtype", "device"):
            self._note(thing)
        elif isinstance(thing, tuple):
            self._each("tuple", thing)
        elif id(thing) in self._seen:
            self._note("again", self._seen[id(thing)][0])
        else:
            self._seen[id(thing)] = len(self._seen), thing  # held, so that its id is not used again
            self._add_new(thing)

    def _each(self, label: str, things: Any) -> None:
        self._note(label, len(things))
        for thing in things:
            self.add(thing)

    def _add_new(self, thing: Any) -> None:
        torch = sys.modules.get("torch")
        if not isinstance(thing, types.ModuleType) and isinstance(getattr(thing, "fingerprint", None), str | int):
            self._note("own", thing.fingerprint)
        elif isinstance(thing, list | set | frozenset):
            self._each("items", thing if isinstance(thing, list) else sorted(thing, key=repr))
        elif isinstance(thing, Mapping):
            self._each("map", list(thing.items()))
        elif isinstance(thing, np.ndarray | np.generic):
            self._note(thing.dtype.str, thing.shape)
            self._each("objects", thing.tolist()) if thing.dtype.hasobject else self.hash.update(thing.tobytes())
        elif torch and isinstance(thing, torch.Tensor):
            self._note(str(thing.dtype), tuple(thing.shape))
            self.hash.update(thing.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy())
        elif torch and isinstance(thing, torch.nn.Module):
            self._add_module(thing)
        elif isinstance(thing, functools.partial):
            self.add((thing.func, thing.args, thing.keywords))
        elif isinstance(thing, types.MethodType | types.BuiltinMethodType):
            self.add((getattr(thing, "__func__", thing.__name__), thing.__self__))
        elif isinstance(thing, types.CodeType):
            self.add((thing.co_code, thing.co_consts, thing.co_names))
        elif isinstance(thing, types.ModuleType | type | types.FunctionType):
            self._add_code(thing)
        elif isinstance(thing, staticmethod | classmethod | property):
            self.add(thing.fget if isinstance(thing, property) else thing.__func__)
        elif hasattr(thing, "backend_tokenizer"):  # its truncation and padding change with each call
            self._note(thing.backend_tokenizer.model.__getstate__(), thing.get_added_vocab())
        else:
            try:
                reduced = thing.__reduce_ex__(2)
            except Exception:  # pickling fails in many ways
                raise self.refusal(thing) from None
            parts = (reduced,) if isinstance(reduced, str) else (*reduced[:3], *(list(it or ()) for it in reduced[3:5]))
            self.add((type(thing), *parts))

    def _add_module(self, module: Any) -> None:
        """By its weights, classes and settings: not by its mode, its device or where it was loaded from."""
        config = module.config.to_dict() if hasattr(getattr(module, "config", None), "to_dict") else {}
        self._note(repr(module), sorted((k, repr(v)) for k, v in config.items() if not k.startswith("_")))
        for part in module.modules():
            own = {k: v for k, v in vars(part).items() if k[0] != "_" and k != "training"}
            self.add((type(part), {} if _is_installed(type(part)) else own))
        self.add((dict(module.named_parameters()), dict(module.named_buffers())))

    def _add_code(self, thing: Any, names: tuple[str, ...] = ()) -> None:
        home = thing.__name__ if isinstance(thing, types.ModuleType) else thing.__module__ or ""
        if _is_installed(thing):
            version = getattr(sys.modules.get(home.partition(".")[0]), "__version__", None)
            self._note(home, getattr(thing, "__qualname__", None), str(version))
            self.add(getattr(thing, "__wrapped__", None) if isinstance(thing, types.FunctionType) else None)
        elif isinstance(thing, types.ModuleType):
            self.add({name: vars(thing)[name] for name in names if name in vars(thing)})
        elif isinstance(thing, type):
            members = {k: v for k, v in vars(thing).items() if isinstance(v, types.FunctionType) or k[:1] != "_"}
            self.add((thing.__bases__, {k: v for k, v in members.items() if type(v).__name__ != "member_descriptor"}))
        else:
            names = _names(thing.__code__)
            referred = [thing.__globals__[name] for name in names if name in thing.__globals__]
            referred += [cell.cell_contents for cell in thing.__closure__ or ()]
            self.add((thing.__code__, thing.__defaults__, thing.__kwdefaults__))
            for value in referred:
                self._add_code(value, names) if isinstance(value, types.ModuleType) else self.add(value)


def _names(code: types.CodeType) -> tuple[str, ...]:
    inner = (name for constant in code.co_consts if isinstance(constant, types.CodeType) for name in _names(constant))
    return tuple(dict.fromkeys((*code.co_names, *inner)))
