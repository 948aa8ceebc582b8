"""Prints pyproject.toml's core dependencies as pip requirements, each pinned to its lower bound."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
for requirement in project["dependencies"]:
    pinned, found = re.subn(r"^([\w.-]+)>=", r"\1==", requirement)
    if not found:
        raise SystemExit(f'pyproject.toml: "{requirement}" has no lower bound. Write it as name>=version.')
    print(pinned)
