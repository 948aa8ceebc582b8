"""Imports the function that a recipe names as `file.py:function` or `package.module:function`."""

import functools
import importlib
import sys
import types
from pathlib import Path
from typing import Any

from tokenloom.errors import TokenloomError, nearest
from tokenloom.hashing import digest

FORMS = "Give file.py:function, package.module:function, {function, args, version} or, from Python, any callable."


def import_reference(reference: str, base: Path) -> Any:
    """The object that the reference names. A file is relative to `base`, and is run afresh on each call."""
    location, _, name = reference.rpartition(":")
    if not location or not name:
        raise TokenloomError(f'"{reference}" names no function. {FORMS}')
    path = base / Path(location).expanduser()
    if location.endswith(".py") and not path.is_file():
        raise TokenloomError(f"{path} was not found. Give its path from the recipe's folder.")
    try:
        module = _run_file(path.resolve()) if location.endswith(".py") else importlib.import_module(location)
    except Exception as error:  # importing runs the user's code
        raise TokenloomError(f"{location} cannot be imported ({type(error).__name__}: {error}).") from error
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        public = [known for known, value in vars(module).items() if callable(value) and not known.startswith("_")]
        raise TokenloomError(f'{location} has no "{name}". {nearest(name, public)}') from None


def _run_file(path: Path) -> types.ModuleType:
    """Compiles from source, because a .pyc file can miss an edit made within the same second."""
    if str(path.parent) not in sys.path:  # so that it can import its neighbours, as a script can
        sys.path.append(str(path.parent))
    module = types.ModuleType(f"tokenloom_user_{digest(str(path))}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module
