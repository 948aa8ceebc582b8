"""A user's function with its source files, packed for a process or a machine that may lack them."""

import atexit
import functools
import os
import pickle
import shutil
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenloom.hashing import digest
from tokenloom.user_code.imported import content_of, import_from, note_sources
from tokenloom.user_code.references import file_of


@dataclass(frozen=True)
class Parcel:
    """It goes only from a process to the workers that it has started or connected to, and is never stored."""

    spec: bytes
    """The pickled map of `function`, `args` and `version`."""
    sources: dict[Path, bytes]
    folders: list[Path]
    """Those from which the sources are imported."""

    @classmethod
    def pack(cls, spec: dict[str, Any], base: Path, sources: dict[Path, bytes]) -> "Parcel":
        # Unlike pickle, it takes lambdas, closures and a notebook's functions.
        import cloudpickle  # type: ignore[import-untyped, unused-ignore]

        reference = spec["function"]
        if isinstance(reference, str) and (file := file_of(reference, base)):
            spec = spec | {"function": f"{file}:{reference.rpartition(':')[2]}"}
        entries = [Path(entry).resolve() for entry in sys.path]
        folders = [entry for entry in entries if any(path.is_relative_to(entry) for path in sources)]
        # An editable install need not be on the path.
        packages = {path.parent for path in sources if path.name == "__init__.py"}
        folders += sorted({package.parent for package in packages} - packages)
        return cls(cloudpickle.dumps(spec), sources, list(dict.fromkeys(folders)))

    def open(self) -> dict[str, Any]:
        """The spec, whose function runs the packed sources: in place if they are here, and else from a copy."""
        is_here = all(content_of(path) == content for path, content in self.sources.items())
        root = None if is_here else self._copy()

        def here(path: Path) -> Path:
            return path if root is None else root / path.relative_to(path.anchor)

        import_from([str(here(folder)) for folder in self.folders], first=True)
        note_sources({here(path): content for path, content in self.sources.items()})
        spec: dict[str, Any] = pickle.loads(self.spec)
        reference = spec["function"]
        if isinstance(reference, str) and (file := Path(reference.rpartition(":")[0])) in self.sources:
            spec["function"] = f"{here(file)}:{reference.rpartition(':')[2]}"
        return spec

    def _copy(self) -> Path:
        root = _private_folder() / digest([[str(path), content.hex()] for path, content in self.sources.items()])
        for path, content in self.sources.items():
            copy = root / path.relative_to(path.anchor)
            if not copy.exists():
                os.makedirs(copy.parent, exist_ok=True)
                copy.write_bytes(content)
        return root


@functools.cache
def _private_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="tokenloom-code-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder).resolve()
