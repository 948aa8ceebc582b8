"""Reading and writing corpora: JSONL files with a `text` field."""

import json
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec


class _Record(msgspec.Struct):
    text: str


def read_texts(path: Path) -> Iterator[str]:
    """The texts that are not empty, parsed as fast as tokenloom parses them."""
    decode = msgspec.json.Decoder(_Record).decode
    with path.open("rb") as file:
        for line in file:
            if not line.isspace() and (text := decode(line).text):
                yield text


def write_texts(path: Path, texts: Iterable[str]) -> Path:
    with path.open("w", encoding="utf-8") as file:
        for text in texts:
            print(json.dumps({"text": text}, ensure_ascii=False), file=file)
    return path


def standard_library_texts() -> Iterator[str]:
    """The source files of this Python's standard library, without the tests that some builds leave out."""
    root = Path(sysconfig.get_path("stdlib"))
    left_out = {"site-packages", "dist-packages", "test", "tests", "idle_test"}
    for path in sorted(root.rglob("*.py")):
        if left_out.isdisjoint(path.relative_to(root).parts):
            text = path.read_text(encoding="utf-8", errors="replace")
            if text.strip():
                yield text
