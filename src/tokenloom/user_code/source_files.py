"""Tells the user's own source files from installed libraries, and follows the imports among them."""

import dis
import importlib.util
import os
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import CodeType

_LIBRARY_FOLDERS = (
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")),
    str(Path(__file__).parents[1]) + os.sep,  # tokenloom itself, also where it runs from a checkout
)


def is_library_file(path: str) -> bool:
    """Whether the file belongs to Python or to an installed package."""
    if path.startswith((*_LIBRARY_FOLDERS, "<frozen")):
        return True
    return not {"site-packages", "dist-packages"}.isdisjoint(path.split(os.sep))


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """The code object, and those of all functions, classes and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def read_with_imports(files: Iterable[str], fileless_code: Iterable[CodeType]) -> dict[Path, bytes]:
    """The content of `files`, and of every module of the user's that they import, directly or not. Runs none of them.

    `fileless_code` is code from a notebook or `exec`. Only its imports are followed.
    """
    pending = [Path(file) for file in files]
    for code in fileless_code:
        pending += _imported_files(code, importer=None)
    contents: dict[Path, bytes] = {}
    while pending:
        path = pending.pop().resolve()
        if path in contents or not path.is_file():
            continue
        contents[path] = path.read_bytes()
        try:
            code = compile(contents[path], path, "exec", dont_inherit=True)
        except (SyntaxError, ValueError):  # an extension module, or a file that is being edited
            continue
        pending += _imported_files(code, importer=path)
    return contents


def _imported_files(code: CodeType, importer: Path | None) -> Iterator[Path]:
    for inner in nested_code(code):
        steps = [step for step in dis.get_instructions(inner) if step.opname != "EXTENDED_ARG"]
        # An import statement compiles to three steps: the number of leading dots, the names after `import`, the module.
        for dots, members, module in zip(steps, steps[1:], steps[2:], strict=False):
            if module.opname != "IMPORT_NAME":
                continue
            if not dots.argval:
                folders = None
            elif importer is not None and dots.argval <= len(importer.parents):
                folders = [str(importer.parents[dots.argval - 1])]
            else:
                continue
            package = module.argval.split(".") if module.argval else []
            yield from _files_along(package, folders)
            for member in members.argval or ():  # each may be a submodule
                yield from _files_along([*package, member], folders)


def _files_along(dotted_name: list[str], folders: Sequence[str] | None) -> Iterator[Path]:
    """For a.b.c, the files of a, a.b and a.b.c. A relative import gives the `folders` in which to look for a."""
    for name in dotted_name:
        spec = _find_top_level(name) if folders is None else PathFinder.find_spec(name, folders)
        if spec is None:
            return
        if spec.has_location and spec.origin:
            if is_library_file(spec.origin):
                return
            yield Path(spec.origin)
        if spec.submodule_search_locations is None:
            return
        if folders is None:
            folders = list(spec.submodule_search_locations)
        else:
            folders = [os.path.join(folder, name) for folder in folders]


def _find_top_level(name: str) -> ModuleSpec | None:
    try:
        return importlib.util.find_spec(name)
    except (ImportError, ValueError):  # a module that was made at run time has no spec
        return None
