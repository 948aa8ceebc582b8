"""A user's function as a recipe gives it, with the cache key of its results."""

import contextlib
import functools
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import xxhash

from tokenloom.errors import TokenloomError, nearest
from tokenloom.hashing import digest
from tokenloom.user_code import FORMS
from tokenloom.user_code.eval_mode import evaluating
from tokenloom.user_code.file_reads import ReadLog
from tokenloom.user_code.imported import import_from, note_sources
from tokenloom.user_code.object_hash import ObjectHasher, find_torch_modules, own_fingerprint
from tokenloom.user_code.parcel import Parcel
from tokenloom.user_code.references import import_reference, own_files
from tokenloom.user_code.source_files import read_with_imports

_SPEC_KEYS = ("function", "args", "version")
# For a function that changed its own state while it ran: from the digest of its parts afterwards, its parts before.
_parts_before_use: dict[str, dict[str, str]] = {}
# For each read log, the changed files when this process first ran its function.
_files_at_first_run: dict[Path, dict[str, str]] = {}


class UserFunction:
    """A user's callable, and the key under which its results may be cached. It can be pickled to a worker process.

    `spec` is `file.py:function`, `package.module:function`, any callable, or a map with one of these as `function`,
    keyword `args` for each call, and a `version`. `name` is the recipe's key, for messages. Files are relative to
    `base`. `read_logs` is a folder of the cache, for the lists of files that functions have read.

    The key cannot see environment variables, the network, or files that are opened by compiled code, by another thread
    or before tokenloom calls the function. `version` stands for those, and for objects that cannot be hashed.
    """

    def __init__(self, spec: object, name: str, base: Path, read_logs: Path) -> None:
        self._spec = dict(spec) if isinstance(spec, Mapping) and not callable(spec) else {"function": spec}
        self._name = name
        self._base = base.absolute()
        self._read_logs = read_logs
        for key in self._spec:
            if key not in _SPEC_KEYS:
                raise TokenloomError(f'{name}: "{key}" is unknown. {nearest(str(key), _SPEC_KEYS)}')
        args = self._spec.get("args") or {}
        if not isinstance(args, Mapping) or not all(isinstance(key, str) for key in args):
            raise TokenloomError(f"{name}: args is {args!r:.80}. Give a map of keyword arguments.")
        self._args = dict(sorted(args.items()))
        self._sources: dict[Path, bytes] | None = None
        """Its source files, as they were when they were first hashed."""
        self._callable = self._resolve(self._spec.get("function"))
        self.function: Callable[..., Any] = functools.partial(self._callable, **self._args)
        """With its `args` bound. Call it inside `running`, where one block serves many calls."""

    def _resolve(self, function: object) -> Callable[..., Any]:
        if isinstance(function, str):
            try:
                function = import_reference(function, self._base)
            except TokenloomError as error:
                raise TokenloomError(f"{self._name}: {error}") from error.__cause__
        else:
            import_from([])  # it may import a module when it is called
        if not callable(function):
            raise TokenloomError(f"{self._name}: {function!r:.80} is not a function. {FORMS}")
        return function

    @property
    def label(self) -> str:
        """The function's own name, for messages."""
        if isinstance(reference := self._spec["function"], str):
            return reference.rpartition(":")[2]
        function = getattr(self._callable, "func", self._callable)
        return str(getattr(function, "__name__", type(function).__name__))

    def __call__(self, *arguments: Any) -> Any:
        with self.running():
            return self.function(*arguments)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Logs the files that this thread reads, and keeps the function's torch modules in eval mode."""
        recording = self._read_log.recording() if self._read_log else contextlib.nullcontext()
        with evaluating(self.torch_modules), recording:
            yield

    @contextlib.contextmanager
    def keeping_key(self) -> Iterator[None]:
        """What the function does to itself inside the block, such as filling a memo, gives it no new key later."""
        before = self._code_parts
        if self._read_log:
            _files_at_first_run.setdefault(self._read_log.path, self._changed_files)
        try:
            yield
        finally:
            with contextlib.suppress(TokenloomError):
                _parts_before_use[digest(self._hash_code())] = before

    @functools.cached_property
    def torch_modules(self) -> list[Any]:
        """Those that the function is, holds or refers to, parents before their children."""
        return find_torch_modules(self.function)

    @property
    def key(self) -> str:
        return digest(self.parts)

    @functools.cached_property
    def parts(self) -> dict[str, str]:
        """The key's parts under names for messages, such as "file clean.py" and "argument min_words"."""
        hashes = [(os.path.basename(file), digest(file, content)) for file, content in self._changed_files.items()]
        parts = self._code_parts | _by_name("data file", hashes)
        # The function may still hold a file's earlier content in memory. No fresh process may be served its results.
        earlier = _files_at_first_run.get(self._read_log.path) if self._read_log else None
        if earlier is not None and earlier != self._changed_files:
            parts["data read earlier in this process"] = digest(earlier)
        return parts

    @functools.cached_property
    def _changed_files(self) -> dict[str, str]:
        return self._read_log.changed_files() if self._read_log else {}

    @property
    def behaviour_key(self) -> str:
        """The key without files and library versions, so an edit elsewhere in the function's script leaves it as is."""
        parts = self._code_parts
        return digest({name: part for name, part in parts.items() if not name.startswith(("file ", "library "))})

    @functools.cached_property
    def _code_parts(self) -> dict[str, str]:
        """All parts but the data files."""
        parts = self._hash_code()
        return _parts_before_use.get(digest(parts), parts)

    def _hash_code(self) -> dict[str, str]:
        hasher = ObjectHasher()
        parts = {"code or captured values": hasher.hash(self._callable)}
        parts |= {f"argument {name}": hasher.hash(value) for name, value in self._args.items()}
        if (version := self._spec.get("version")) is not None:
            parts["version"] = str(version)
        elif hasher.unhashable_types:
            raise TokenloomError(
                f"{self._name}: a {hasher.unhashable_types[0]} in it cannot be hashed, so a cached result could go "
                'stale unseen. Give it an attribute such as fingerprint = "v1", and change that whenever its results '
                "change."
            )
        files = hasher.user_files | {code.co_filename for code in hasher.user_code}
        if isinstance(reference := self._spec["function"], str) and own_fingerprint(self._callable) is None:
            files |= own_files(reference, self._base)
        fileless_code = [code for code in hasher.user_code if not os.path.isfile(code.co_filename)]
        sources = read_with_imports(files, fileless_code)
        if self._sources is None:
            self._sources = sources
        # Results of the older code that this process holds may not be served to a fresh one.
        for path in note_sources(sources):
            parts[f"file {path.name}, which was edited after this process imported it,"] = digest(os.getpid())
        parts |= _by_name("file", [(path.name, xxhash.xxh3_128_hexdigest(text)) for path, text in sources.items()])
        return parts | {f"library {name}": version for name, version in hasher.library_versions.items()}

    @functools.cached_property
    def _read_log(self) -> ReadLog | None:
        """None where a `fingerprint` attribute stands for all that the function reads."""
        if own_fingerprint(self._callable) is not None:
            return None
        return ReadLog(self._read_logs / f"{digest(self._code_parts)}.jsonl")

    def create_cache_folder(self) -> None:
        """A pickled copy logs what it reads only where it finds the cache, which may not exist yet."""
        with contextlib.suppress(OSError):  # reported when a shard is written
            self._read_logs.parent.mkdir(parents=True, exist_ok=True)

    def parcel(self) -> Parcel:
        """The function with the source files that its key stands for."""
        _ = self._code_parts
        sources = self._sources or {}
        if isinstance(reference := self._spec["function"], str) and not sources:  # a fingerprint stands for them
            sources = read_with_imports(own_files(reference, self._base), [])
        return Parcel.pack(self._spec, self._base, sources)

    def __getstate__(self) -> tuple[Any, ...]:
        return self.parcel(), (self._name, self._base, self._read_logs), self._code_parts, self.parts

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        parcel, arguments, code_parts, parts = state
        UserFunction.__init__(self, parcel.open(), *arguments)
        self._code_parts = code_parts
        self.parts = parts
        if self._read_log:
            self._read_log.may_create = False


def _by_name(label: str, hashes: list[tuple[str, str]]) -> dict[str, str]:
    """One part for each file name. Folders are left out, so that a project keeps its key when it is moved."""
    grouped = defaultdict(list)
    for name, content_hash in hashes:
        grouped[f"{label} {name}"].append(content_hash)
    return {name: digest(sorted(group)) for name, group in grouped.items()}
