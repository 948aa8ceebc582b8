"""Hashes a Python object with all that it holds and refers to, in the same way in every process.

A pickle will not do: it names an importable function without its globals, and its bytes vary with line numbers, the
order of sets and which strings are shared.

The process that runs a map imports this module, so it imports nothing heavy.
"""

import contextlib
import copyreg
import dis
import sys
import threading
import types
from collections.abc import Iterable, Mapping
from typing import Any

import xxhash

from tokenloom.user_code.source_files import is_library_file, nested_code

_SCALARS = (type(None), type(...), bool, int, float, complex, str, bytes)
_STATELESS = (type(threading.Lock()), type(threading.RLock()), types.MemberDescriptorType, types.GetSetDescriptorType)


def own_fingerprint(value: object) -> str | bytes | int | None:
    """The `fingerprint` attribute by which an object replaces its hash, if it has one."""
    fingerprint = getattr(value, "fingerprint", None)
    return fingerprint if isinstance(fingerprint, str | bytes | int) else None


def find_torch_modules(value: object) -> list[Any]:
    """The torch modules that the value is, holds or refers to, parents before their children."""
    if "torch" not in sys.modules:
        return []
    hasher = ObjectHasher(search_only=True)
    hasher.hash(value)
    return hasher.torch_modules


def imported_globals(value: object) -> list[tuple[str, str]]:
    """(module, name) of the globals of the user's imported modules that the value refers to. No pickle has them."""
    hasher = ObjectHasher(search_only=True)
    hasher.hash(value)
    return sorted(hasher.user_globals)


def hash_of_globals(names: list[tuple[str, str]]) -> str:
    """Of the values that they have in this process."""
    return ObjectHasher().hash([getattr(sys.modules.get(module), name, None) for module, name in names])


class ObjectHasher:
    """Hashes object graphs, and collects the functions, libraries and torch modules that it meets in them.

    With `search_only` it reads no array's data, and also looks behind `fingerprint` attributes.
    """

    def __init__(self, search_only: bool = False) -> None:
        self._search_only = search_only
        self.user_code: list[types.CodeType] = []
        self.user_files: set[str] = set()
        self.user_globals: set[tuple[str, str]] = set()
        """(module, name) of each global that it has met in a module which another process would import."""
        self.library_versions: dict[str, str] = {}
        self.torch_modules: list[Any] = []
        self.unhashable_types: list[str] = []

    def hash(self, root: object) -> str:
        # 1. Take the next value, depth first. A scalar goes into the hash as it is.
        # 2. An object that was met before goes in as its number, which ends cycles.
        # 3. Any other is replaced by the list of its contents.
        state = xxhash.xxh3_128()
        seen: dict[int, tuple[int, object]] = {}  # holds each object, so that its id is not reused
        pending = [root]
        while pending:
            value = pending.pop()
            if type(value) in _SCALARS:
                state.update(f"{value!a},".encode())
            elif id(value) in seen:
                state.update(f"@{seen[id(value)][0]},".encode())
            else:
                if type(value) not in (tuple, frozenset):  # whether equal constants are shared is up to the compiler
                    seen[id(value)] = (len(seen), value)
                try:
                    contents = list(self._contents(value))
                except Exception:  # a user's object can fail in any way
                    self.unhashable_types.append(type(value).__name__)
                    contents = [type(value)]
                state.update(f"({len(contents)},".encode())
                pending += reversed(contents)
        return state.hexdigest()

    def _contents(self, value: Any) -> Iterable[object]:
        """The values that together stand for this one."""
        torch = sys.modules.get("torch")
        np = sys.modules.get("numpy")
        if type(value) in (tuple, list):
            return type(value).__name__, *value
        if type(value) in (set, frozenset):
            return "set", *sorted(value, key=repr)
        if type(value) in (dict, types.MappingProxyType):
            return "dict", *value.items()
        if isinstance(value, _STATELESS):
            return ()
        if isinstance(value, types.ModuleType):
            return self._module_contents(value, [name for name in vars(value) if not name.startswith("__")])
        if not self._search_only and (fingerprint := own_fingerprint(value)) is not None:
            return "fingerprint", fingerprint
        if isinstance(value, types.FunctionType):
            return self._function_contents(value)
        if isinstance(value, types.CodeType):
            signature = (value.co_argcount, value.co_kwonlyargcount, value.co_varnames)
            return "code", value.co_code, value.co_exceptiontable, value.co_consts, value.co_names, signature
        if isinstance(value, type):
            return self._class_contents(value)
        if isinstance(value, types.MethodType):
            return "method", value.__func__, value.__self__
        if isinstance(value, types.BuiltinFunctionType):
            return "builtin", value.__qualname__, value.__self__
        if isinstance(value, staticmethod | classmethod):
            return type(value), value.__func__
        if isinstance(value, property):
            return "property", value.fget
        if np and type(value) in (np.ndarray, np.memmap):
            return "array", repr(value.dtype), value.shape, self._array_data(value)
        if torch and isinstance(value, torch.Tensor):
            return "tensor", str(value.dtype), tuple(value.shape), self._tensor_data(value)
        if torch and isinstance(value, torch.nn.Module):
            return self._torch_module_contents(value)
        if "__wrapped__" in getattr(value, "__dict__", ()) and _is_library_class(type(value)):  # lru_cache, numba
            return type(value), value.__wrapped__
        if hasattr(type(value), "backend_tokenizer"):  # transformers sets its truncation and padding on each call
            import msgspec

            content = msgspec.json.decode(value.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
            sides = (value.padding_side, value.truncation_side)
            return msgspec.json.encode(content, order="deterministic"), value.model_max_length, sides
        return _pickle_contents(value)

    def _array_data(self, array: Any) -> object:
        import numpy as np

        if array.dtype.hasobject:
            return array.tolist()
        if self._search_only:
            return None
        return xxhash.xxh3_128_digest(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)

    def _tensor_data(self, tensor: Any) -> object:
        if self._search_only:
            return None
        flat = tensor.detach().cpu().contiguous().reshape(-1)
        return self._array_data(flat.view(sys.modules["torch"].uint8).numpy())

    def _library_name(self, module: str, name: str) -> tuple[str, ...]:
        package = module.partition(".")[0]
        if version := getattr(sys.modules.get(package), "__version__", None):
            self.library_versions[package] = str(version)
        return "library", module, name

    def _function_contents(self, function: types.FunctionType) -> Iterable[object]:
        code = function.__code__
        captured = {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # not assigned yet
                captured[name] = cell.cell_contents
        # Judged by its file, because a decorator's wrapper takes the __module__ of what it wraps.
        if is_library_file(code.co_filename):
            library_name = self._library_name(function.__globals__.get("__name__", ""), code.co_qualname)
            return library_name, getattr(function, "__wrapped__", captured)
        self.user_code.append(code)
        steps = [step for inner in nested_code(code) for step in dis.get_instructions(inner)]
        for step in steps:
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval in function.__globals__:
                captured[f"global {step.argval}"] = function.__globals__[step.argval]
                self._note_globals(function.__globals__, [step.argval])
        used_names = sorted({name for inner in nested_code(code) for name in inner.co_names})
        variables = self._variables(captured, used_names)
        return "function", code, function.__defaults__, function.__kwdefaults__, variables, vars(function)

    def _note_globals(self, namespace: dict[str, Any], names: Iterable[str]) -> None:
        module = str(namespace.get("__name__"))
        is_imported = getattr(sys.modules.get(module), "__dict__", None) is namespace
        if is_imported and not module.startswith(("__", "tokenloom_user_")):
            values = (name for name in names if not isinstance(namespace[name], types.ModuleType))
            self.user_globals.update((module, name) for name in values)

    def _variables(self, variables: Mapping[str, object], used_names: list[str]) -> dict[str, object]:
        """The variables, with each module among them narrowed to the attributes in `used_names`."""
        narrowed = dict(variables)
        for name, value in variables.items():
            if isinstance(value, types.ModuleType):
                narrowed[name] = self._module_contents(value, used_names)
        return narrowed

    def _module_contents(self, module: types.ModuleType, used_names: list[str]) -> tuple[object, ...]:
        if _is_library_module(module):
            return self._library_name(module.__name__, "")
        if file := vars(module).get("__file__"):
            self.user_files.add(file)
        used = {name: vars(module)[name] for name in used_names if name in vars(module)}
        self._note_globals(vars(module), used)
        # A submodule's name is followed once, so that modules which import each other do not recurse for ever.
        deeper_names = [name for name in used_names if not isinstance(used.get(name), types.ModuleType)]
        return "module", self._variables(used, deeper_names)

    def _class_contents(self, cls: type) -> Iterable[object]:
        if _is_library_class(cls):
            return self._library_name(cls.__module__, cls.__qualname__)
        if getattr(module := sys.modules.get(cls.__module__), cls.__name__, None) is cls:
            self._note_globals(vars(module), [cls.__name__])
        members = {
            name: member
            for name, member in vars(cls).items()
            if isinstance(member, types.FunctionType | staticmethod | classmethod)
            or not name.startswith(("__", "_abc_"))
        }
        return "class", cls.__name__, cls.__bases__, members

    def _torch_module_contents(self, module: Any) -> Iterable[object]:
        """Its class, settings and weights, but not its mode, its device, its hooks or where it was loaded from."""
        self.torch_modules.append(module)
        cls = type(module)
        bookkeeping = vars(sys.modules["torch"].nn.Module())
        settings = {name: value for name, value in vars(module).items() if name not in bookkeeping}
        weights = (dict(module._parameters), dict(module._buffers), dict(module._modules))
        if not _is_library_class(cls):
            return cls, settings, weights
        public: dict[str, object]
        if cls.__module__.startswith("transformers."):
            # The config decides all of its attributes, and changes less from release to release than they do.
            config = settings["config"].to_dict() if "config" in settings else {}
            public = {name: repr(value) for name, value in config.items() if name != "transformers_version"}
        else:
            simple = (*_SCALARS, tuple, types.FunctionType, types.BuiltinFunctionType)
            public = {name: value for name, value in settings.items() if isinstance(value, simple)}
        kept = [(name, public[name]) for name in sorted(public) if not name.startswith("_")]
        return cls.__qualname__, module.extra_repr(), kept, weights


def _pickle_contents(value: Any) -> Iterable[object]:
    """What pickle would save of an object."""
    reducer = copyreg.dispatch_table.get(type(value))
    reduced: Any = reducer(value) if reducer else value.__reduce_ex__(2)
    if isinstance(reduced, str):  # the name of a global
        return type(value), reduced
    constructor, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
    return type(value), constructor, arguments, state, list(items or ()), list(pairs or ())


def _is_library_class(cls: type) -> bool:
    module = sys.modules.get(cls.__module__)
    return module is not None and _is_library_module(module)


def _is_library_module(module: types.ModuleType) -> bool:
    if module.__name__ == "__main__":  # in a notebook its file is the kernel's launcher
        return False
    location = vars(module).get("__file__") or next(iter(vars(module).get("__path__") or ()), None)
    if location:
        return is_library_file(location)
    return module.__name__.partition(".")[0] in sys.stdlib_module_names
