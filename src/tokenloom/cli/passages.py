r"""Lays out decoded text for a terminal: escaped, marked as trained or not, shortened and wrapped.

A backslash in the text is doubled and a marker in it is escaped, so no document can imitate what is added here.
"""

import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tokenloom.cli.output import cells, one_line

if TYPE_CHECKING:
    from tokenloom.inspect.show import Passage

_TRAINED, _UNTRAINED, _NOTE, _RESET = "\x1b[32m", "\x1b[2m", "\x1b[7m", "\x1b[0m"
_MARKERS, _ASCII_MARKERS = ("⟦", "⟧"), ("\\{", "\\}")
# A passage of over _LONG characters keeps only its head and its tail.
_HEAD, _TAIL, _LONG = 180, 100, 340
_WIDEST = 120

# What is never broken across lines, with its colour.
Atom = tuple[str, str]


@dataclass(frozen=True)
class Style:
    width: int
    colour: bool
    encoding: str
    full: bool

    @classmethod
    def of_stdout(cls, full: bool) -> "Style":
        terminal = sys.stdout.isatty()
        colour = terminal and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        width = max(40, min(shutil.get_terminal_size().columns, _WIDEST)) if terminal else 80
        return cls(width, colour, sys.stdout.encoding or "utf-8", full)

    def legend(self) -> str:
        if self.colour:
            return f"{_TRAINED}Trained text is green,{_RESET} {_UNTRAINED}and the rest is dim.{_RESET}"
        return "Trained text is {}between these marks{}.".format(*self._markers)

    def heading(self, text: str, indent: str) -> Iterator[str]:
        atoms = [(self._encodable(one_line(letter)), "") for letter in text]
        for number, line in enumerate(_wrap(atoms, self.width - len(indent) - 2)):
            yield indent + "  " * (number > 0) + "".join(text for text, _ in line).rstrip()

    def passages(self, passages: "Iterable[Passage]", gutter: str) -> Iterator[str]:
        atoms = [atom for passage in passages for atom in self._atoms(passage)]
        for line in _wrap(atoms, self.width - len(gutter), break_after="\\n" if self.full else None):
            shown, current = gutter, ""
            for text, colour in line:
                if self.colour and colour != current:
                    shown, current = shown + _RESET + colour, colour
                shown += text
            yield shown + _RESET * self.colour

    @property
    def _markers(self) -> tuple[str, str]:
        return _MARKERS if self._encodable(_MARKERS[0]) == _MARKERS[0] else _ASCII_MARKERS

    def _encodable(self, text: str) -> str:
        return text.encode(self.encoding, "backslashreplace").decode(self.encoding)

    def _escaped(self, letter: str) -> str:
        if letter == "\\" or letter in _MARKERS:
            return letter.encode("unicode_escape").decode()
        return self._encodable(one_line(letter))

    def _atoms(self, passage: "Passage") -> list[Atom]:
        text, colour = passage.text, _TRAINED if passage.trained else _UNTRAINED

        def spelled(part: str) -> list[Atom]:
            return [(self._escaped(letter), colour) for letter in part]

        if self.full or len(text) <= _LONG:
            atoms = spelled(text)
        else:
            note = f"\\[... {len(text) - _HEAD - _TAIL:,} characters ...]"
            atoms = [*spelled(text[:_HEAD]), (note, _NOTE), *spelled(text[-_TAIL:])]
        if passage.trained and not self.colour:
            return [(self._markers[0], ""), *atoms, (self._markers[1], "")]
        return atoms


def _wrap(atoms: list[Atom], width: int, break_after: str | None = None) -> Iterator[list[Atom]]:
    """Breaks after a space where the line's later half has one. Nothing is dropped, spaces included."""
    line: list[Atom] = []
    used = 0
    for atom in atoms:
        needed = cells(atom[0])
        while line and used + needed > width:
            spaces = [at for at in range(len(line) // 2, len(line)) if re.fullmatch(r" |\\n", line[at][0])]
            cut = spaces[-1] + 1 if spaces else len(line)
            yield line[:cut]
            line = line[cut:]
            used = sum(cells(text) for text, _ in line)
        line.append(atom)
        used += needed
        if atom[0] == break_after:
            yield line
            line, used = [], 0
    if line:
        yield line
