"""Reads the tables of keys in docs/reference/recipe.md. Run as a module, it copies them for the schema."""

import json
import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGE = ROOT / "docs/reference/recipe.md"
COPY = ROOT / "src/tokenloom/recipe/descriptions.json"
PREFIXES = {"Top-level keys": "", "Source keys": "sources."}


def without_links(text):
    return re.sub(r"\[([^]]*)\]\([^)]*\)", r"\1", text)


def rows():
    """The path, the default and the meaning of each key."""
    for section in PAGE.read_text(encoding="utf-8").split("\n## "):
        prefix = PREFIXES.get(section.partition("\n")[0])
        for table in re.findall(r"(?m)^\| Key \| Default \| Meaning \|\n.*\n((?:\|.*\n)+)", section):
            for line in table.splitlines():
                key, default, meaning = (cell.strip() for cell in without_links(line).strip("|").split("|"))
                yield prefix + key.strip("`"), default, meaning


def description(default, meaning):
    if default in ("", "none"):
        return f"{meaning}."
    remark = default.capitalize() if default.startswith("required") else f"Default: {default}"
    return f"{meaning}.\n\n{remark}."


def descriptions():
    return {path: description(default, meaning) for path, default, meaning in rows()}


if __name__ == "__main__":
    COPY.write_text(json.dumps(descriptions(), indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
