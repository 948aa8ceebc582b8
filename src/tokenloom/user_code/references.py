"""Imports the function that a recipe names as `file.py:function` or `package.module:function`."""

import functools
import importlib
import sys
import types
from pathlib import Path
from typing import Any

from tokenloom.errors import TokenloomError, nearest
from tokenloom.hashing import digest
from tokenloom.user_code import FORMS
from tokenloom.user_code.imported import import_from, importing
from tokenloom.user_code.source_files import is_library_file


def import_reference(reference: str, base: Path) -> Any:
    """The object that the reference names. A file is relative to `base`, and is run afresh on each call."""
    location, _, name = reference.rpartition(":")
    if not location or not name:
        raise TokenloomError(f'"{reference}" names no function. {FORMS}')
    if "://" in reference:
        raise TokenloomError(
            f'"{reference}" is a URL, and code runs only from this machine. Save the file, and name it.'
        )
    path = file_of(reference, base)
    if path and not path.is_file():
        raise TokenloomError(f"{path} was not found. Give its path from the recipe's folder.")
    # A file can import its neighbours, as a script can. A module may lie beside the recipe.
    top = location.partition(".")[0]
    is_beside = path is None and top and ((base / top).is_dir() or (base / f"{top}.py").is_file())
    import_from([str(path.parent)] if path else [str(base.resolve())] if is_beside else [])
    try:
        with importing():
            module = _run_file(path) if path else importlib.import_module(location)
    except Exception as error:  # importing runs the user's code
        raise TokenloomError(f"{location} cannot be imported ({type(error).__name__}: {error}).") from error
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        public = [known for known, value in vars(module).items() if callable(value) and not known.startswith("_")]
        raise TokenloomError(f'{location} has no "{name}". {nearest(name, public)}') from None


def file_of(reference: str, base: Path) -> Path | None:
    """The file that the reference names. None if it names a module."""
    location = reference.rpartition(":")[0]
    return (base / Path(location).expanduser()).resolve() if location.endswith(".py") else None


def own_files(reference: str, base: Path) -> set[str]:
    """The file of a reference that has been imported, if it is the user's. The function may be defined elsewhere."""
    file = file_of(reference, base) or getattr(sys.modules.get(reference.rpartition(":")[0]), "__file__", None)
    return {str(file)} if file and not is_library_file(str(file)) else set()


def _run_file(path: Path) -> types.ModuleType:
    """Compiles from source, because a .pyc file can miss an edit made within the same second."""
    module = types.ModuleType(f"tokenloom_user_{digest(str(path))}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module
