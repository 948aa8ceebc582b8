"""The README and the pages of docs/, divided into their prose and their fenced blocks."""

import re
import textwrap
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*/*.md"))]
FENCED = re.compile(r"^(?: *<!-- ([^\n]*) -->\n+)? *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class Block:
    page: str
    line: int
    mark: str
    """The HTML comment above the block. test_examples.py lists what it may say."""
    language: str
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}"

    @property
    def file(self):
        """The name under which the reader saves the block, if any."""
        found = re.match(r"file: (\S+)", self.mark) or re.match(r"# ([\w/-]+\.(?:yaml|py))\b", self.text)
        return found[1] if found else None


def blocks(page):
    text = page.read_text(encoding="utf-8")
    return [
        Block(page.name, text.count("\n", 0, found.start(3)), found[1] or "", found[2], textwrap.dedent(found[3]))
        for found in FENCED.finditer(text)
    ]


def prose(page):
    return FENCED.sub("", page.read_text(encoding="utf-8"))
