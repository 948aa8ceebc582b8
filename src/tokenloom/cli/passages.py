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

from rich.cells import cell_len

from tokenloom.cli.output import one_line

if TYPE_CHECKING:
    from tokenloom.inspect.show import Passage

_TRAINED = "\x1b[32m"
_UNTRAINED = "\x1b[2m"
_NOTE = "\x1b[7m"
_RESET = "\x1b[0m"
_MARKERS = ("⟦", "⟧")
_ASCII_MARKERS = ("\\{", "\\}")
# A passage of over _LONG_CHARACTERS keeps only its head and its tail.
_HEAD_CHARACTERS = 180
_TAIL_CHARACTERS = 100
_LONG_CHARACTERS = 340
_WIDEST = 120

# A piece of text that is never broken across lines, such as one character's escape, with its colour.
Atom = tuple[str, str]


@dataclass(frozen=True)
class Style:
    """Formats text for one output stream. With `full`, long passages are not shortened."""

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
            hanging = "  " if number else ""
            yield indent + hanging + "".join(text for text, _ in line).rstrip()

    def passages(self, passages: "Iterable[Passage]", gutter: str) -> Iterator[str]:
        atoms = [atom for passage in passages for atom in self._atoms(passage)]
        for line in _wrap(atoms, self.width - len(gutter), break_after="\\n" if self.full else None):
            shown = gutter
            current = ""
            for text, colour in line:
                if self.colour and colour != current:
                    shown += _RESET + colour
                    current = colour
                shown += text
            yield shown + _RESET if self.colour else shown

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
        text = passage.text
        colour = _TRAINED if passage.trained else _UNTRAINED

        def spelled(part: str) -> list[Atom]:
            return [(self._escaped(letter), colour) for letter in part]

        if self.full or len(text) <= _LONG_CHARACTERS:
            atoms = spelled(text)
        else:
            note = f"\\[... {len(text) - _HEAD_CHARACTERS - _TAIL_CHARACTERS:,} characters ...]"
            atoms = [*spelled(text[:_HEAD_CHARACTERS]), (note, _NOTE), *spelled(text[-_TAIL_CHARACTERS:])]
        if passage.trained and not self.colour:
            return [(self._markers[0], ""), *atoms, (self._markers[1], "")]
        return atoms


def _wrap(atoms: list[Atom], width: int, break_after: str | None = None) -> Iterator[list[Atom]]:
    """Breaks after a space where the line's later half has one. Nothing is dropped, spaces included."""
    line: list[Atom] = []
    used = 0
    for atom in atoms:
        needed = cell_len(atom[0])
        while line and used + needed > width:
            spaces = [at for at in range(len(line) // 2, len(line)) if re.fullmatch(r" |\\n", line[at][0])]
            cut = spaces[-1] + 1 if spaces else len(line)
            yield line[:cut]
            line = line[cut:]
            used = sum(cell_len(text) for text, _ in line)
        line.append(atom)
        used += needed
        if atom[0] == break_after:
            yield line
            line = []
            used = 0
    if line:
        yield line
